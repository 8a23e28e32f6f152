"""Sharding rules, as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..dist.placement import REDUCE_TYPES

WHOLE = "."
ADDITIVE = ("sum", "avg")
ANY_REDUCTION = REDUCE_TYPES
_LETTERS = "abcdefghijlopqrstuwxyz"


@dataclass(frozen=True)
class Rule:
    """How an op can run on pieces of its tensors.

    `dims` gives each named operand and result one factor, a letter, for each dimension, as einsum does.
    A list has one string for all its members, or one for each. `.` marks a dimension that must stay whole,
    and a tensor that is left out is replicated. A mesh axis may split one factor: every tensor that has it
    is sharded there, an operand without it is replicated, and a result without it is partial, by `reduce`.
    Dimensions of different sizes may share a factor, as in a reshape: then only even splits are used.
    """

    dims: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    reduce: str = "sum"
    # Each entry names operands, joined by `+`, that may all be partial while the rest are replicated.
    # The results in `dims` are then partial too.
    linear: Sequence[str] = ()
    # The reduce types that may pass in that way.
    carries: Sequence[str] = ADDITIVE
    # Factors that the op's `localize` reduces over by itself, so that no result is partial. The number says
    # how many tensors it all-reduces, each of the first result's shape without the factor.
    exchanged: Mapping[str, int] = field(default_factory=dict)
    # A partial must pass rather than be reduced first, as through the cast that widens a gradient.
    keeps_partial: bool = False
    # A mesh axis that splits the key, evenly, splits the value too: experts, and the tokens that travel to them.
    along: Mapping[str, str] = field(default_factory=dict)
    # The results that an `exchanged` factor leaves partial even so.
    unreduced: Sequence[str] = ()
    # These tensors have the others' elements in another shape, in the same order. Any placements will then do under
    # which each rank holds the same elements of all.
    regrouped: Sequence[str] = ()


def factors(count: int) -> str:
    """Letters for `count` dimensions. They leave `k`, `m`, `n`, `v` and the capitals free for other uses."""
    return _LETTERS[:count]


def whole_at(dims: str, positions: Sequence[int]) -> str:
    """`dims` with the given positions, which may be negative, marked whole."""
    marked = {position % len(dims) for position in positions} if dims else ()
    return "".join(WHOLE if i in marked else factor for i, factor in enumerate(dims))


def broadcast_dims(shape: Sequence[int], out_shape: Sequence[int], out_dims: str) -> str:
    """The factors of an operand that is broadcast, as in NumPy, to a result with `out_dims`."""
    skipped = len(out_shape) - len(shape)
    return "".join(
        WHOLE if size == 1 and out_shape[skipped + i] != 1 else out_dims[skipped + i] for i, size in enumerate(shape)
    )
