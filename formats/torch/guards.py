"""What a model's Python code assumes of the sizes of its batch, such as that a length is below some threshold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from .sizes import input_tensors


@cache
def _compiled(expression: str) -> Any:
    return compile(expression, "<guards>", "eval")


class Guards(NamedTuple):
    """A condition on some dimensions, in the Python that PyTorch writes for it."""

    dims: Sequence[tuple[str, int]]
    expression: str

    @staticmethod
    def of(program: Any, inputs: Sequence[str], dims: Sequence[tuple[str, int]]) -> Guards:
        """From a trace in which those dimensions are symbols."""
        if not dims:
            return Guards((), "True")
        tensors = input_tensors(program, inputs)
        sizes = [tensors[key].shape[dim] for key, dim in dims]
        shape_env = tensors[dims[0][0]].fake_mode.shape_env
        return Guards(dims, shape_env.produce_guards_expression(sizes, ignore_static=False) or "True")

    def hold(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        sizes = {f"t{index}": shapes[key][dim] for index, (key, dim) in enumerate(self.dims)}
        return bool(eval(_compiled(self.expression), SYMPY_INTERP, {"L": sizes}))
