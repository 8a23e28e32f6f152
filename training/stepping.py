"""Lets any optimizer take its step on weights that are split over the ranks, as if they were whole."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .hosting import state_on_host
from .split_tensors import Shards, SplitTensor, written_by


def _placed_like(shards: Shards, whole: Tensor) -> Tensor:
    whole = whole.to(shards.parts[0].local.device)
    if shards.dtensor is None or whole.shape != shards.shape:
        return shards.replicated(whole)
    own = next((part.clone(memory_format=torch.contiguous_format) for _, part in shards.own_parts(whole)), whole[:0])
    like = shards.dtensor
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _place_state(optimizer: Any) -> None:
    """Splits the state that an optimizer has loaded whole, or has made before its weights were split."""
    for weight, state in optimizer.state.items():
        if type(weight) is SplitTensor:
            for key, value in state.items():
                if type(value) is Tensor and value.ndim and key != "step":
                    state[key] = _placed_like(weight._shards, value)


def _reduced(x: DTensor) -> DTensor:
    if not any(placement.is_partial() for placement in x.placements):
        return x
    return x.redistribute(placements=[Replicate() if one.is_partial() else one for one in x.placements])


class _AsIfWhole(TorchFunctionMode):
    """A `DTensor` refuses to meet a plain tensor, and to change a sum in place that the ranks have yet to add up.

    Adafactor does both with its statistics of rows and columns.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        split = [x for x in tensors if isinstance(x, DTensor)]
        if split and any(x.ndim and not isinstance(x, DTensor) for x in tensors):
            written = tree_leaves(written_by(func, args, kwargs))
            if any(type(x) is Tensor for x in written):
                args, kwargs = tree_map_only(DTensor, lambda x: x.full_tensor(), (args, kwargs))
            else:
                mesh = split[0].device_mesh
                args, kwargs = tree_map_only(_is_plain, lambda x: DTensor.from_local(x, mesh), (args, kwargs))
        result = func(*args, **kwargs)
        if not split or written_by(func, args, kwargs) is not None:
            return result
        return tree_map_only(lambda x: type(x) is DTensor, _reduced, result)


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and x.ndim > 0


def _has_split_weights(optimizer: Any) -> bool:
    return any(type(weight) is SplitTensor for group in optimizer.param_groups for weight in group["params"])


def _begin(optimizer: Any, *_: Any) -> None:
    stack = ExitStack()
    _STEPS.append(stack)
    if _has_split_weights(optimizer):
        _place_state(optimizer)
        stack.enter_context(_AsIfWhole())
    stack.enter_context(state_on_host(optimizer))


def _end(optimizer: Any, *_: Any) -> None:
    # The hooks may have been registered during this very step, in its closure.
    if _STEPS:
        _STEPS.pop().close()


# An optimizer's step may call another's.
_STEPS: list[ExitStack] = []
OWN_HOOKS = (_begin, _end)


@cache
def follow_all_optimizers() -> None:
    """The user may make one at any time. Those without split weights or state on the host are left alone."""
    register_optimizer_step_pre_hook(_begin)
    register_optimizer_step_post_hook(_end)
