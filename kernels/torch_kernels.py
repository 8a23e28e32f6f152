"""Kernels that users write on PyTorch's tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..dialects.opdef.schema import OpSchema

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)
_KERNELS: dict[str, Kernel] = {}


def torch_kernel(*names: str) -> Callable[[K], K]:
    """As `kernel`, on torch tensors. Its source goes into the emitted program, with the functions that it calls.

    The parameters pick from the op's operands, settings and attributes, `attrs` and `results`. Operands keep their
    dtype and device. A gradient op without a kernel gets autograd's gradient of this one. It also serves where the op
    has no NumPy kernel.
    """

    def register(function: K) -> K:
        _KERNELS.update({name if "." in name else f"pd_op.{name}": function for name in names})
        return function

    return register


def torch_kernel_for(definition: OpSchema) -> Kernel | None:
    return _KERNELS.get(definition.name) or _KERNELS.get((definition.pure_form or definition).name)


def differentiated_kernel(definition: OpSchema) -> Kernel | None:
    """For a gradient op, the forward op's kernel, if it has all that this takes."""
    function = definition.forward and torch_kernel_for(definition.forward)
    if function is None or definition.has_lists:
        return None
    known = {*definition.attrs, *(port.name for port in definition.operands if not port.shape_only)}
    return function if known.issuperset(inspect.signature(function).parameters) else None


def incoming_names(definition: OpSchema) -> list[str | None]:
    """For each result of the forward op, the gradient op's operand that holds its gradient."""
    assert definition.forward is not None
    names = (f"{port.name}_grad" for port in definition.forward.results)
    return [name if name in definition.operand_index else None for name in names]


def on_arrays(definition: OpSchema) -> Kernel | None:
    """A NumPy kernel that runs the op's PyTorch one."""
    own = torch_kernel_for(definition)
    function = own or differentiated_kernel(definition)
    if function is None:
        return None
    names = list(inspect.signature(function).parameters)

    def run(**arguments: Any) -> Any:
        import torch
        from torch.utils._pytree import tree_leaves, tree_map_only

        given = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), arguments)
        if own:
            results = function(**given)
        else:
            inputs = [given[port.name.removesuffix("_grad")] for port in definition.results]
            with torch.enable_grad():
                inputs = [x if x is None else x.requires_grad_() for x in inputs]
                outs = tree_leaves(function(**{name: given[name] for name in names}))
                pairs = zip(outs, map(given.get, incoming_names(definition)))
                sum((out * grad).sum() for out, grad in pairs if grad is not None).backward()  # pyright: ignore[reportAttributeAccessIssue]
            grads = [x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
            results = grads if grads[1:] else grads[0]
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().numpy(), results)

    taken = names if own else [*names, *filter(None, incoming_names(definition))]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in taken]
    run.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    return run
