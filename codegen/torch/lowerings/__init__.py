"""How each op is written in PyTorch.

A lowering is a template, or a function of the op's `Arguments`. It gives one expression for all results, or a list with
one for each. An op that has none here is a call of the function of its name in the runtime's `operations`.
"""

from . import elementwise, matmuls, movement, reductions, update
from .table import LOWERINGS, InPlace, Lowered
from .update import has_steady_betas

__all__ = [
    "LOWERINGS",
    "InPlace",
    "Lowered",
    "elementwise",
    "has_steady_betas",
    "matmuls",
    "movement",
    "reductions",
    "update",
]
