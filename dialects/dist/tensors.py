"""`Spec`: the shape, dtype and distribution of a tensor, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...core.interning import Interned
from ...core.sizes import Size, example
from .placement import TensorDistAttr, describe
from .tiles import Shape, box_shape, tile

# A size that no symbol stands for, such as one that depends on the data.
DYNAMIC = -1
MAX_TENSOR_RANK = 16

# Paddle's name for each dtype: its spelling in MLIR, its spelling in Paddle's text, and its size.
DTYPES = {
    "bool": ("i1", "b", 1),
    "uint8": ("ui8", "u8", 1),
    "int8": ("i8", "i8", 1),
    "int16": ("i16", "i16", 2),
    "int32": ("i32", "i32", 4),
    "int64": ("i64", "i64", 8),
    "float8_e4m3fn": ("f8E4M3FN", "f8e4m3fn", 1),
    "float8_e5m2": ("f8E5M2", "f8e5m2", 1),
    "float16": ("f16", "f16", 2),
    "bfloat16": ("bf16", "bf16", 2),
    "float32": ("f32", "f32", 4),
    "float64": ("f64", "f64", 8),
    "complex64": ("complex<f32>", "c64", 8),
    "complex128": ("complex<f64>", "c128", 16),
}
LOW = ("float16", "bfloat16")
FLOATS = (*LOW, "float32", "float64")
# These hold only what `pir.quantize` has scaled.
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_SPELLINGS = {spelling: name for name, (mlir, paddle, _) in DTYPES.items() for spelling in (name, mlir, paddle)}


def dtype_named(spelling: str) -> str:
    if spelling not in _SPELLINGS:
        raise PirError(f"unknown dtype '{spelling}'", hint=f"use one of {', '.join(DTYPES)}")
    return _SPELLINGS[spelling]


def is_fixed(size: int) -> bool:
    """Whether it is a number."""
    return size != DYNAMIC and not isinstance(size, Size)


def wide(dtype: str) -> str:
    return "float32" if dtype in LOW else dtype


@dataclass(frozen=True, eq=False)
class Spec(Interned):
    """A tensor type. `shape` is global where there is a `dist`.

    A Paddle type that is no tensor has rank 0, and its text as `dtype`.
    """

    shape: Shape
    dtype: str
    dist: TensorDistAttr | None = None

    def __post_init__(self) -> None:
        require(len(self.shape) <= MAX_TENSOR_RANK, f"a tensor has at most {MAX_TENSOR_RANK} dimensions")
        object.__setattr__(self, "shape", tuple(map(self._checked, self.shape)))
        if self.dist is not None:
            object.__setattr__(self, "dist", self.dist.for_rank(len(self.shape)))

    def _checked(self, size: int) -> int:
        if isinstance(size, Size):
            return size
        if not DYNAMIC <= size < 1 << 62:
            raise PirError(f"{list(self.shape)} is not a shape")
        return int(size)

    @property
    def symbolic_parts(self) -> Shape:
        return self.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def is_static(self) -> bool:
        """Whether all sizes are numbers."""
        return all(map(is_fixed, self.shape))

    @cached_property
    def is_known(self) -> bool:
        """Whether each size is a number, or follows from the symbols."""
        return DYNAMIC not in self.shape

    @cached_property
    def is_float(self) -> bool:
        return self.dtype in FLOATS or self.dtype in FLOAT8

    @cached_property
    def size(self) -> int:
        """The number of elements, counting a dynamic dimension as 1."""
        return math.prod(size for size in self.shape if size != DYNAMIC)

    @cached_property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][2] if self.dtype in DTYPES else 0

    @cached_property
    def nbytes(self) -> int:
        """For estimates: symbols count with the example's values."""
        return example(self.size) * self.itemsize

    @cached_property
    def plain(self) -> Spec:
        """The global tensor, with no distribution."""
        return Spec(self.shape, self.dtype)

    @property
    def placed(self) -> TensorDistAttr:
        """`dist`, for code that runs once every tensor has one."""
        if self.dist is None:
            raise PirError(f"a tensor of type {self} has no placements", hint="run --propagate first")
        return self.dist

    def with_dist(self, dist: TensorDistAttr | None) -> Spec:
        return Spec(self.shape, self.dtype, dist)

    def with_dtype(self, dtype: str) -> Spec:
        return Spec(self.shape, dtype, self.dist)

    def with_shape(self, shape: Shape | list[int]) -> Spec:
        return Spec(tuple(shape), self.dtype)

    def local(self, rank: int) -> Spec:
        """The dense tensor that `rank` holds."""
        return self if self.dist is None else _local(self, rank)

    @cached_property
    def largest_tile(self) -> Spec:
        return self if self.dist is None else self.local(self.dist.mesh.ranks[0])

    @cached_property
    def is_even(self) -> bool:
        """Whether all ranks' tiles have one shape."""
        return self.dist is None or self.largest_tile is self.local(self.dist.mesh.ranks[-1])

    @cached_property
    def shape_text(self) -> str:
        sizes = (str(size) if is_fixed(size) else "?" for size in self.shape)
        return "x".join([*sizes, DTYPES[self.dtype][0] if self.dtype in DTYPES else self.dtype])

    def __repr__(self) -> str:
        text = self.shape_text
        if self.is_known and not self.is_static:
            text += f" of the shape {list(self.shape)}"
        if self.dist:
            text += f" {describe(self.dist.placements)}"
        return text

    @cached_property
    def counted_shape(self) -> Shape:
        """With 1 for each dynamic size."""
        return tuple(1 if size == DYNAMIC else size for size in self.shape)


@bounded_cache
def _local(spec: Spec, rank: int) -> Spec:
    sizes = box_shape(tile(spec.counted_shape, spec.placed, rank))
    return Spec(tuple(DYNAMIC if whole == DYNAMIC else n for whole, n in zip(spec.shape, sizes)), spec.dtype)


# A tensor, a list of tensors, or null.
Kind = Spec | tuple[Spec, ...] | None


def specs_of(kind: Kind) -> tuple[Spec, ...]:
    """The tensors that a kind stands for."""
    return tuple(filter(None, kind if isinstance(kind, tuple) else (kind,)))


def plain_kind(kind: Kind) -> Kind:
    """The same without any distribution."""
    if isinstance(kind, Spec):
        return kind.plain
    return kind and tuple(member and member.plain for member in kind)


def local_kind(kind: Kind, rank: int) -> Kind:
    """What `rank` holds of it."""
    if isinstance(kind, Spec):
        return kind.local(rank)
    return kind and tuple(member and member.local(rank) for member in kind)
