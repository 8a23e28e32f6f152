"""Under `offload=optimizer`, keeps the state of the user's own optimizer in the host's memory.

The optimizer sees CUDA tensors, and its kernels reach their memory over the host's link.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..torch_runtime.offloading import is_on_host, zeros_on_host

_HOSTED = WeakIdKeyDictionary()


def host_state_of(weights: Iterable[Tensor], share: int) -> None:
    """That of at least `share` percent of the weights' elements."""
    seen = hosted = 0
    for weight in weights:
        seen += weight.numel()
        if weight.is_cuda and 100 * hosted < share * seen:
            hosted += weight.numel()
            _HOSTED[weight] = True


def _moved(x: Tensor) -> Tensor:
    if isinstance(x, DTensor):
        local = x.to_local()
        if is_on_host(local):
            return x
        return DTensor.from_local(_moved(local), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    if type(x) is not Tensor or not x.is_cuda or is_on_host(x):
        return x
    return zeros_on_host(x.shape, x.dtype, x.device).copy_(x)


class _MadeOnHost(TorchFunctionMode):
    """All of the state may not fit the device, so each tensor leaves as soon as it is made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.zeros_like, torch.full_like) and args[0] in _HOSTED:
            return _moved(result)
        return result


@contextmanager
def state_on_host(optimizer: Any) -> Iterator[None]:
    """For the time of one step."""
    with ExitStack() as stack:
        is_new = False
        for group in optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight in _HOSTED]
            if weights and group.get("foreach", False) is None:
                # PyTorch's default would make a temporary tensor for all weights at once.
                group["foreach"] = False
                stack.callback(group.update, foreach=None)
            for weight in weights:
                state = optimizer.state.get(weight, {})
                is_new |= not state
                for key, value in state.items():
                    if torch.is_tensor(value) and value.shape == weight.shape and key != "step":
                        state[key] = _moved(value)
        if is_new:
            stack.enter_context(_MadeOnHost())
        yield
