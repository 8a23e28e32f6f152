"""`Tensor`: a value of a program that is being built, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from ..core.diagnostics import PirError
from ..dialects.dist.mesh import Mesh
from ..dialects.dist.placement import Placement
from ..dialects.opdef.operation import producer, spec_of

Axis = int | Sequence[int] | None
GivenPlacements = Sequence[Placement | str] | Mapping[str, Placement | str]
_END = (1 << 31) - 1


class OpBuilder(Protocol):
    """What a tensor needs of its `Builder`: a method for each op."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


def _binary(name: str, swapped: bool = False) -> Any:
    def method(self: Tensor, other: Any) -> Tensor:
        pair = _promoted(self, other, is_fractional=name == "divide")
        if name.startswith("logical"):
            _require_bool(pair[0])
        return self.builder.op(name, *(pair[::-1] if swapped else pair))

    return method


def _require_bool(x: Tensor) -> None:
    if x.dtype != "bool":
        raise PirError(f"&, | and ~ take tensors of bool, not {x.dtype}", hint="compare first, as in (x != 0)")


def _promoted(x: Tensor, other: Any, is_fractional: bool = False) -> tuple[Tensor, Tensor]:
    """As in NumPy, bool gives way to integers, and integers to floats. Two tensors of one kind must agree."""

    def kind(dtype: str) -> int:
        return 0 if dtype == "bool" else 1 if "int" in dtype else 2

    tensors = [x, other] if isinstance(other, Tensor) else [x]
    highest = max(
        2 if is_fractional else 0,
        *(kind(t.dtype) for t in tensors),
        0 if tensors[1:] else kind(np.asarray(other).dtype.name),
    )
    dtype = next((t.dtype for t in tensors if kind(t.dtype) == highest), ("bool", "int64", "float32")[highest])
    tensors = [t if kind(t.dtype) == highest else t.astype(dtype) for t in tensors]
    return tensors[0], tensors[1] if tensors[1:] else x.builder.constant(other, dtype)


def _reduction(name: str) -> Any:
    def method(self: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
        x = self._as_float() if name == "mean" else self
        if axis in ((), []):
            x, axis, keepdims = x[None], 0, False
        return self.builder.op(name, x, axis=_listed([] if axis is None else [axis]), keepdim=keepdims)

    return method


def _listed(arguments: Sequence[Any]) -> list[int]:
    """`f(1, 2)` and `f((1, 2))` are the same."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments)


class Tensor:
    # Makes NumPy leave `array + tensor` to this class.
    __array_ufunc__ = None

    def __init__(self, builder: OpBuilder, value: SSAValue) -> None:
        self.builder, self.value = builder, value

    @property
    def shape(self) -> tuple[int, ...]:
        return spec_of(self.value).shape

    @property
    def dtype(self) -> str:
        return spec_of(self.value).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor({spec_of(self.value)})"

    def __bool__(self) -> bool:
        raise PirError("a tensor has no value while the program is built", hint="select with b.where")

    def __len__(self) -> int:
        return self.shape[0]

    def _as_float(self) -> Tensor:
        return self if spec_of(self.value).is_float else self.astype("float32")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("less_than"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater_than"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __and__, __or__ = _binary("logical_and"), _binary("logical_or")
    __hash__ = object.__hash__
    sum, mean, max, min, prod, any, all = map(_reduction, ("sum", "mean", "max", "min", "prod", "any", "all"))

    def __neg__(self) -> Tensor:
        return self.builder.scale(self, -1.0)

    def __pos__(self) -> Tensor:
        return self

    def __invert__(self) -> Tensor:
        _require_bool(self)
        return self.builder.logical_not(self)

    def __abs__(self) -> Tensor:
        return self.builder.abs(self)

    def __pow__(self, exponent: float | Tensor) -> Tensor:
        if isinstance(exponent, Tensor):
            return self.builder.elementwise_pow(*_promoted(self, exponent))
        return self.builder.pow(
            self if isinstance(exponent, int) and exponent >= 0 else self._as_float(), y=float(exponent)
        )

    __rpow__ = _binary("elementwise_pow", True)

    def _rows(self, indices: Tensor) -> Tensor:
        if self.ndim == 2:
            return self.builder.embedding(indices, self)
        if indices.ndim < 2:
            return self.builder.gather(self, indices, 0)
        return self.builder.gather(self, indices.reshape(-1), 0).reshape(*indices.shape, *self.shape[1:])

    def __getitem__(self, key: Any) -> Tensor:
        """Integers, slices, `None` and `...`, or one tensor of indices, from 0 up, into the first dimension."""
        b = self.builder
        if isinstance(key, Tensor):
            return self._rows(key)
        keys = [int(k) if isinstance(k, np.integer) else k for k in (key if isinstance(key, tuple) else [key])]
        named = len([k for k in keys if k is not None and k is not Ellipsis])
        if named > self.ndim or not all(
            k is None or k is Ellipsis or type(k) is int or (type(k) is slice and k.step != 0) for k in keys
        ):
            raise PirError(f"{key!r} is not an index into {self}")
        keys = [k for one in keys for k in ([slice(None)] * (self.ndim - named) if one is Ellipsis else [one])]
        picks = {dim: k for dim, k in enumerate(k for k in keys if k is not None) if k != slice(None)}
        for dim, k in picks.items():
            if isinstance(k, int) and self.shape[dim] >= 0 and not -self.shape[dim] <= k < self.shape[dim]:
                raise IndexError(f"index {k} is out of range for dimension {dim} of {self}")
        ranges = [k if isinstance(k, slice) else slice(k, k + 1 or None) for k in picks.values()]
        steps = [r.step or 1 for r in ranges]
        starts = [r.start if r.start is not None else 0 if step > 0 else -1 for r, step in zip(ranges, steps)]
        ends = [r.stop if r.stop is not None else _END if step > 0 else -_END for r, step in zip(ranges, steps)]
        x = self
        if set(steps) == {1}:
            x = b.slice(x, starts, ends, axes=list(picks))
        elif picks:
            x = b.strided_slice(x, starts, ends, steps, axes=list(picks))
        dropped = [dim for dim, k in picks.items() if isinstance(k, int)]
        added = [dim for dim, k in enumerate(k for k in keys if not isinstance(k, int)) if k is None]
        x = b.squeeze(x, dropped) if dropped else x
        return b.unsqueeze(x, added) if added else x

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return self.builder.reshape(self, _listed(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return self.builder.transpose(self, perm=_listed(axes) or list(reversed(range(self.ndim))))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def swapaxes(self, first: int, second: int) -> Tensor:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def split(self, parts: int, axis: int = 0) -> list[Tensor]:
        return self.builder.split_with_num(self, axis, num=parts)

    def argmax(self, axis: int | None = None) -> Tensor:
        return self.builder.argmax(self, axis or 0, flatten=axis is None)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self if dtype == self.dtype else self.builder.cast(self, dtype=dtype)

    def detach(self) -> Tensor:
        """The same values, through which no gradient flows."""
        copy = self.builder.assign(self)
        producer(copy.value).set_attr("stop_gradient", (True,))
        return copy

    def reshard(self, placements: GivenPlacements, mesh: Mesh | None = None) -> Tensor:
        return self.builder.reshard(self, placements, mesh)
