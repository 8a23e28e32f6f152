"""Calls of users' own kernels."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def conformed(name: str, found: Any, kinds: Sequence[Any]) -> Any:
    """Copies of the declared types. A later op may write over a result, which the kernel may have shared."""
    found = [found] if torch.is_tensor(found) else list(found)
    if len(found) != len(kinds):
        raise ValueError(f"the kernel of {name} yields {len(found)} tensors, not {len(kinds)}")
    for tensor, kind in zip(found, kinds):
        if kind and tuple(tensor.shape) != kind[0]:
            raise ValueError(f"the kernel of {name} yields shape {list(tensor.shape)}, not {list(kind[0])}")
    copies = [kind and x.to(kind[1], copy=True, memory_format=torch.contiguous_format) for x, kind in zip(found, kinds)]
    return copies if copies[1:] else copies[0]


def by_autograd(kernel: Callable[..., Any], wanted: Sequence[Any], grads: Sequence[Any], /, **arguments: Any) -> Any:
    """The gradients of the arguments that `wanted` names. The kernel runs again."""
    inputs: dict[str, Tensor] = {name: arguments[name].detach().requires_grad_() for name in wanted if name}
    with torch.enable_grad():
        outs = kernel(**arguments | inputs)
        pairs = [pair for pair in zip([outs] if torch.is_tensor(outs) else outs, grads) if pair[1] is not None]
        outs, grads = [out for out, _ in pairs], [grad.to(out.dtype) for out, grad in pairs]
        found = dict(zip(inputs, torch.autograd.grad(outs, list(inputs.values()), grads, materialize_grads=True)))
    return [found.get(name) for name in wanted]
