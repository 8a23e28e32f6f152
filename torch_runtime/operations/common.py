"""What the families share."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Shape = Sequence[int]
Wanted = Sequence[bool]
Function = TypeVar("Function", bound=Callable[..., Any])
# From a function to itself, or to what `torch.compile` makes of it.
Compiled = Callable[..., Any]
LOW = (torch.float16, torch.bfloat16)


def _emulated_types() -> set[torch.dtype]:
    """The 16-bit types for which this processor has no matmul. PyTorch then takes some twenty times as long."""
    has = torch.cpu.get_capabilities()
    native: set[torch.dtype] = set()
    if torch.backends.mkldnn.is_available():
        if torch.ops.mkldnn._is_mkldnn_bf16_supported() and any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16"))):
            native.add(torch.bfloat16)
        if torch.ops.mkldnn._is_mkldnn_fp16_supported():
            native.add(torch.float16)
    return set(LOW) - native


EMULATED = _emulated_types()


def is_emulated(x: Tensor) -> bool:
    if not x.is_cpu or x.dtype not in LOW:
        return False
    # A compiler cannot follow the question whether oneDNN is switched off.
    return x.dtype in EMULATED or not (torch.compiler.is_compiling() or torch.backends.mkldnn.enabled)


def widened_where_emulated(function: Function) -> Function:
    """The function then computes in float32, and its results are rounded to the type of its first tensor."""

    @functools.wraps(function)
    def call(*operands: Any, **named: Any) -> Any:
        first = next(x for x in (*operands, *named.values()) if isinstance(x, Tensor))
        if not is_emulated(first):
            return function(*operands, **named)
        operands, named = tree_map_only(Tensor, wide, (operands, named))
        return tree_map_only(Tensor, lambda x: x.to(first.dtype), function(*operands, **named))

    return cast(Function, call)


def wide(x: Tensor) -> Tensor:
    if x.dtype in LOW:
        return x.float()
    return x


def wide_dtype(x: Tensor) -> torch.dtype:
    if x.dtype in LOW:
        return torch.float32
    return x.dtype


def rows_of(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def filled(shape: Shape, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not to be written to, since its elements share their memory."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def capability(x: Tensor) -> int:
    """The generation of the tensor's GPU, or 0."""
    if not x.is_cuda:
        return 0
    return torch.cuda.get_device_capability(x.device)[0]


def opaque(results: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A compiled function calls this one as it stands. `results` makes empty tensors like those that it returns."""

    def wrap(function: Function) -> Function:
        # Each copy of the runtime that a process loads has ops of its own.
        names = (f"{function.__name__}_{number}" for number in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.pir, name))
        op = torch.library.custom_op(f"pir::{name}", function, mutates_args=mutates)
        op.register_fake(results)

        def call(*operands: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling():
                return op(*operands, **named)
            return function(*operands, **named)

        return cast(Function, call)

    return wrap


def version_of(x: Tensor) -> int:
    """How often it has been written. Inference mode does not count that."""
    if x.is_inference():
        return 0
    return x._version
