"""What the families share."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Shape = Sequence[int]
Wanted = Sequence[bool]
Function = TypeVar("Function", bound=Callable[..., Any])
# From a function to itself, or to what `torch.compile` makes of it.
Compiled = Callable[..., Any]
LOW = (torch.float16, torch.bfloat16)


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in LOW else x


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype in LOW else x.dtype


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def filled(shape: Shape, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not to be written to, since its elements share their memory."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def capability(x: Tensor) -> int:
    """The generation of the tensor's GPU, or 0."""
    return torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else 0


def opaque(results: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A compiled function calls this one as it stands. `results` makes empty tensors like those that it returns."""

    def wrap(function: Function) -> Function:
        # Each program that a process loads has ops of its own.
        names = (f"{function.__name__}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.pir, name))
        op = torch.library.custom_op(f"pir::{name}", function, mutates_args=mutates)
        op.register_fake(results)

        def call(*operands: Any, **named: Any) -> Any:
            return (op if torch.compiler.is_compiling() else function)(*operands, **named)

        return cast(Function, call)

    return wrap
