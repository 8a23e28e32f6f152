"""The table from PyTorch's `aten` ops to ours."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from ...dialects.dist.tensors import Spec, wide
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

    def filled(self, value: Term | float) -> Term:
        if isinstance(value, Term):
            return self.term(value).broadcast(self.spec.shape)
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


def widened(converter: Callable[..., Any]) -> Callable[..., Any]:
    """For a converter of several steps. As in PyTorch's kernel, only the result is rounded to 16 bits."""

    @wraps(converter)
    def convert(o: Out, *args: Any) -> Any:
        operands = (x.to(wide(x.dtype)) if isinstance(x, Term) and x.spec.is_float else x for x in args)
        return converter(Out(o.b, o.spec.with_dtype(wide(o.spec.dtype))) if o.spec.is_float else o, *operands)

    return convert


def along_a_dimension(converter: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch lets a scalar stand for a vector of one element, so that it has a dimension to name."""

    @wraps(converter)
    def convert(o: Out, *args: Any) -> Any:
        if all(x.ndim for x in args if isinstance(x, Term)):
            return converter(o, *args)
        vectors = (x.view(1) if isinstance(x, Term) and not x.ndim else x for x in args)
        result = converter(Out(o.b, o.spec.with_shape(o.spec.shape or [1])), *vectors)
        return [x.view(*o.spec.shape) for x in result] if isinstance(result, list) else result.view(*o.spec.shape)

    return convert


def with_slopes(value: Term, *pairs: tuple[Term, Term]) -> Term:
    """`value` with these derivatives by these operands, where those of its steps would meet as 0 * inf."""
    first, *rest = (x * slope.detached() for x, slope in pairs)
    return value.detached().straight_through(sum(rest, first))
