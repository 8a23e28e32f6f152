from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..dialects.pir.adoption import adopt
from .framework.base import Pass


@dataclass(frozen=True)
class Inline(Pass):
    """Replaces each `func.call` by its function's ops. Every other pass and command does so by itself."""

    name = "inline"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        adopt(module)
