"""Calls of users' own kernels."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class ResultType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _as_list(results: Any) -> list[Any]:
    if torch.is_tensor(results):
        return [results]
    return list(results)


def conformed(name: str, found: Any, kinds: Sequence[Any]) -> Any:
    """Copies of the declared types. A later op may write over a result, which the kernel may have shared."""
    found = _as_list(found)
    if len(found) != len(kinds):
        raise ValueError(f"the kernel of {name} yields {len(found)} tensors, not {len(kinds)}")
    for tensor, kind in zip(found, kinds):
        if kind and tuple(tensor.shape) != kind[0]:
            raise ValueError(f"the kernel of {name} yields shape {list(tensor.shape)}, not {list(kind[0])}")
    copies = [kind and x.to(kind[1], copy=True, memory_format=torch.contiguous_format) for x, kind in zip(found, kinds)]
    if len(copies) == 1:
        return copies[0]
    return copies


def by_autograd(kernel: Callable[..., Any], wanted: Sequence[Any], grads: Sequence[Any], /, **arguments: Any) -> Any:
    """The gradients of the arguments that `wanted` names. The kernel runs again."""
    inputs: dict[str, Tensor] = {name: arguments[name].detach().requires_grad_() for name in wanted if name}
    with torch.enable_grad():
        results = _as_list(kernel(**arguments | inputs))
        outs = [out for out, grad in zip(results, grads) if grad is not None]
        incoming = [grad.to(out.dtype) for out, grad in zip(results, grads) if grad is not None]
        found = torch.autograd.grad(outs, list(inputs.values()), incoming, materialize_grads=True)
    by_name = dict(zip(inputs, found))
    return [by_name.get(name) for name in wanted]
