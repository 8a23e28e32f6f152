"""The table of decompositions."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Decomposition(NamedTuple):
    function: Callable[..., Any]
    # It runs in float32 where its operands have 16 bits, as the op's own kernel does.
    widens: bool


DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(*names: str, widens: bool = False) -> Callable[[Function], Function]:
    """Defines ops by others. Their sharding rules, gradients, FLOPs and kernels follow from those.

    The function takes the op's operands in order, as `Term`s. Its keyword-only parameters name the attributes that it
    needs, `results` for the results' types, or `op` for the op itself. It returns a term for each result, or None for
    one that is of no use.
    """

    def register(function: Function) -> Function:
        for name in names:
            DECOMPOSITIONS[name if "." in name else f"pd_op.{name}"] = Decomposition(function, widens)
        return function

    return register


@cache
def load_decompositions() -> None:
    """Only a program with an unknown op pays for these."""
    for family in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{family.name}")
