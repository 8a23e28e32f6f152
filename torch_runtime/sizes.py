"""How sizes that change from batch to batch get into a function that is compiled once."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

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
