"""`Term`: a value with operators, in which decompositions and importers are written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import Spec
from .calls import constant_of
from .emit import Emitter
from .operation import spec_of


class Term:
    """A value, on which operators add ops. `x.softmax(axis=-1)` adds the op of that name."""

    def __init__(self, b: Emitter, value: SSAValue) -> None:
        self.b, self.value, self.spec = b, value, spec_of(value).plain
        self.shape, self.ndim, self.dtype = self.spec.shape, self.spec.ndim, self.spec.dtype

    def _wrapped(self, result: Any) -> Any:
        return (
            [self._wrapped(r) for r in result] if isinstance(result, list | tuple) else result and Term(self.b, result)
        )

    def call(self, name: str, *operands: Any, **attrs: Any) -> Any:
        def plain(x: Any) -> Any:
            return x.value if isinstance(x, Term) else list(map(plain, x)) if isinstance(x, list) else x

        return self._wrapped(self.b.emit(name if "." in name else f"pd_op.{name}", *map(plain, operands), **attrs))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *operands, **attrs: self.call(name, self, *operands, **attrs)

    def like(self, other: Term | float) -> Term:
        return other if isinstance(other, Term) else Term(self.b, self.b.constant(other, self.dtype))

    def table(self, values: Sequence[float], shape: Sequence[int], dtype: str) -> Term:
        return self.call("assign_value", values=list(values), shape=list(shape), dtype=dtype)

    def known(self) -> list[Any]:
        """The elements of an operand that must be a constant."""
        elements = constant_of(self.value)
        require(elements is not None, "one of its settings is computed at run time")
        return list(elements or ())

    def __add__(self, other: Term | float) -> Term:
        return self.add(self.like(other))

    def __sub__(self, other: Term | float) -> Term:
        return self.subtract(self.like(other))

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.multiply(self.like(other))

    def __truediv__(self, other: Term | float) -> Term:
        return self.divide(self.like(other))

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self * -1

    def __gt__(self, other: Term | float) -> Term:
        return self.greater_than(self.like(other))

    def __lt__(self, other: Term | float) -> Term:
        return self.less_than(self.like(other))

    __radd__, __rmul__ = __add__, __mul__

    def choose(self, yes: Term | float, no: Term | float) -> Term:
        """For a condition. One of the two is a term."""
        typed = yes if isinstance(yes, Term) else no
        assert isinstance(typed, Term)
        return self.where(typed.like(yes), typed.like(no))

    def to(self, dtype: str) -> Term:
        return self if dtype == self.dtype else self.cast(dtype=dtype)

    def detached(self) -> Term:
        return self.assign(stop_gradient=(True,))

    def view(self, *shape: int) -> Term:
        if -1 in shape:
            shape = tuple(self.spec.size // -math.prod(shape) if size == -1 else size for size in shape)
        return self if shape == self.shape else self.reshape(list(shape))

    def along(self, axis: int, ndim: int) -> Term:
        """A vector, shaped to broadcast along `axis`."""
        return self.view(-1, *[1] * (ndim - axis % ndim - 1))

    def broadcast(self, shape: Sequence[int]) -> Term:
        return self if tuple(shape) == self.shape else self.expand(list(shape))

    def permuted(self, *perm: int) -> Term:
        return self if list(perm) == sorted(perm) else self.transpose(perm=list(perm))

    def part(self, axis: int, start: int, count: int, step: int = 1) -> Term:
        axes, end = [axis % self.ndim], start + (count - 1) * step + 1
        if count == self.shape[axis]:
            return self
        return (
            self.slice([start], [end], axes=axes)
            if step == 1
            else self.strided_slice([start], [end], [step], axes=axes)
        )

    def pick(self, axis: int, positions: Sequence[int]) -> Term:
        if list(positions) == list(range(self.shape[axis])):
            return self
        return self.gather(self.table(positions, [len(positions)], "int64"), axis % self.ndim)

    def raw(self, name: str, operands: Sequence[Term | None], results: Sequence[Spec], **attrs: object) -> Term:
        """The first result of an op without a definition, which `--decompose` spells out later."""
        values = [x.value if x else self.b.raw("pir.null", [], [None]).results[0] for x in operands]
        return Term(self.b, self.b.raw(f"pd_op.{name}", values, results, attrs).results[0])
