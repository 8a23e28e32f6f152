"""The table from PyTorch's `aten` ops to ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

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

    def counted(self, count: int, dtype: str = "int64") -> Term:
        """0, 1, 2, ..."""
        return Term(self.b, self.b.arange(0, count, 1, dtype=dtype))

    def filled(self, value: float) -> Term:
        return Term(self.b, self.b.constant(value + 0, self.spec.dtype, self.spec.shape))


CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[Function], Function]:
    """A converter takes an `Out`, and the op's arguments in the order of its schema, with the defaults filled in.

    It may leave out the last ones only if they do not bear on the numbers. A name without an overload stands for all,
    and one without a namespace is of `aten`.
    """

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register
