"""The table from PyTorch's `aten` ops to ours."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ...core.diagnostics import Position
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])


class Out(NamedTuple):
    """Where a converter adds its ops, and the type that PyTorch gives the first result."""

    b: Emitter
    spec: Spec

    def term(self, x: Any, dtype: str | None = None) -> Term:
        """A tensor or a number, in the result's dtype unless another is given."""
        dtype = dtype or self.spec.dtype
        return x.to(dtype) if isinstance(x, Term) else Term(self.b, self.b.constant(x + 0, dtype))

    def filled(self, value: float) -> Term:
        return Term(self.b, self.b.constant(value + 0, self.spec.dtype, self.spec.shape))


CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[Function], Function]:
    """A converter takes an `Out`, and the op's arguments in the order of its schema, with the defaults filled in.

    It may leave out the last ones only if they do not bear on the numbers. A name without an overload stands for all.
    """

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def own_line(frames: Sequence[Position]) -> Position | None:
    """The innermost line that is the model's own, rather than PyTorch's or this folder's."""
    own = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame.file)] or frames
    return own[-1] if own else None
