"""How sizes that change from batch to batch, or from tile to tile, get into a function that is compiled once."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


@lru_cache(maxsize=1024)
def carrier(size: int) -> Tensor:
    """It has that length, and no elements."""
    return torch.empty(size, 0)


def marking(compiled: Callable[..., Any], varying: Sequence[tuple[int, int]]) -> Callable[..., Any]:
    """Tells the compiler which dimensions of which operands will change, so that it compiles once."""

    def call(*operands: Any) -> Any:
        for index, dim in varying:
            if operands[index] is not None:
                torch._dynamo.maybe_mark_dynamic(operands[index], dim)
        return compiled(*operands)

    return call


def nearly_equal(size: int, count: int) -> list[slice]:
    """So many pieces. A last one of a single row would be compiled apart."""
    return [slice(index * size // count, (index + 1) * size // count) for index in range(count)]


class Tile(NamedTuple):
    """Some of the units into which a loop cuts its tensors."""

    start: int
    stop: int
    units: int

    def of(self, x: Tensor, dim: int) -> Tensor:
        scale = x.shape[dim] // self.units
        return x.narrow(dim, self.start * scale, (self.stop - self.start) * scale)
