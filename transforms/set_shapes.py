import re
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError, nearest
from ..dialects.dist.tensors import is_fixed
from ..dialects.pir.module import body_ops, layout_of, name_of
from .editing.sizes import set_shapes
from .framework.base import Pass, option

_SHAPE = re.compile(r"(.+):(\d{1,12}(?:x\d{1,12})*)")


@dataclass(frozen=True)
class SetShapes(Pass):
    """Gives dynamic dimensions a size, and infers every other shape from them. Such a size may be split unevenly."""

    name = "set-shapes"
    names_sizes = False

    batch: int | None = option(None, "the size of each input's first dimension, where that is dynamic")
    inputs: str | None = option(None, "whole shapes by name, as in x:4x128,mask:4x128")

    def __post_init__(self) -> None:
        self.check(self.batch is not None or self.inputs, "give batch=N or inputs=NAME:SHAPE")
        self.check(self.batch is None or self.batch > 0, "batch must be positive")
        self.check(not self.inputs or all(map(_SHAPE.fullmatch, self.inputs.split(","))), "write inputs as x:4x128,y:4")

    def run(self, module: ModuleOp) -> None:
        declared = {name_of(op): layout_of(op).shape for op in body_ops(module.body.block) if op.definition.declares}
        shapes: dict[str, Sequence[int]] = {}
        if self.batch is not None:
            for name, shape in declared.items():
                if shape and not is_fixed(shape[0]):
                    shapes[name] = (self.batch, *shape[1:])
            if not shapes:
                raise PirError("no input has a dynamic first dimension", hint="drop --set-shapes")
        for name, _, sizes in (entry.rpartition(":") for entry in (self.inputs.split(",") if self.inputs else ())):
            if name not in declared:
                raise PirError(f"the program has no input '{name}'", hint=nearest(name, declared))
            shapes[name] = list(map(int, sizes.split("x")))
        set_shapes(module, shapes)
