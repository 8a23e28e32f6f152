"""How a checkpoint holds a weight that it has renamed, transposed, cut up or joined with others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """An entry of a weight's `stored_as`. The exported program's `Piece` says what the fields mean."""

    key: str
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    stored_strides: tuple[int, ...]
    stored_offset: int
    strides: tuple[int, ...]
    offset: int
    copies: int = 1
    step: int = 0


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def whole_piece(key: str, shape: tuple[int, ...], offset: int = 0, copies: int = 1, step: int = 0) -> Piece:
    """All of a stored tensor, in its own order."""
    return Piece(key, shape, shape, strides_of(shape), 0, strides_of(shape), offset, copies, step)


def as_attribute(*ways: Sequence[Piece]) -> tuple[object, ...]:
    return tuple(tuple(map(tuple, way)) for way in ways)
