"""The sizes of a micro-batch that are known only when it runs. In the program, a prime stands for each."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class RuntimeSizes:
    def __init__(self, values: Mapping[int, int]) -> None:
        """By their primes."""
        self.values = values
        self._tensors: dict[int, Tensor] = {}

    def of(self, value: Any) -> Any:
        """A number, or all those in nested tuples and lists, with each prime's value in its place."""
        if isinstance(value, tuple | list):
            return type(value)(map(self.of, value))
        for prime, size in self.values.items():
            if value and value % prime == 0:
                return self.of(value // prime) * size
        return value

    def tensor(self, size: int) -> Tensor:
        """It has that length, and no elements."""
        if size not in self._tensors:
            self._tensors[size] = torch.empty(self.of(size), 0)
        return self._tensors[size]


def marking(compiled: Callable[..., Any], varying: Sequence[tuple[int, int]]) -> Callable[..., Any]:
    """Tells the compiler which dimensions of which operands will change, so that it compiles once."""

    def call(*operands: Any) -> Any:
        for index, dim in varying:
            if operands[index] is not None:
                torch._dynamo.maybe_mark_dynamic(operands[index], dim)
        return compiled(*operands)

    return call
