"""Keeps what a model tells autograd, which `torch.export` forgets: `no_grad`, `.data`, and a `Function`'s own backward.

Each is traced as ordinary ops around `detach`. What cannot be is refused, since the gradients would differ in silence.
This module imports PyTorch, so it is itself imported late.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor
from torch._higher_order_ops.cond import CondOp
from torch._higher_order_ops.while_loop import WhileLoopOp
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import CheckpointFunction

from ...core.diagnostics import PirError, require
from ..frames import last_frame
from .table import converts

# Stands for the gradient that reaches a `Function`. The program needs it only if that backward is not linear.
torch.library.define("pir_opt::incoming_gradient", "(Tensor like) -> Tensor")
torch.library.register_fake("pir_opt::incoming_gradient", lambda like: torch.empty_like(like))
INCOMING_GRADIENT: Any = torch.ops.pir_opt.incoming_gradient.default
converts("pir_opt::incoming_gradient")(lambda o: o.filled(0))

_DATA: Any = Tensor.data
_DETACH = "say what the gradient is with detach(), as in x + (y - x).detach()"
_REFUSED = {
    Tensor.register_hook: ("the model puts a hook on a gradient", _DETACH),
    Tensor.backward: ("the model calls backward itself", "return the loss instead"),
    torch.autograd.backward: ("the model calls backward itself", "return the loss instead"),
    _DATA.__set__: ("the model assigns to .data", "update a buffer with copy_()"),
}
_FORGOTTEN = {
    "_set_grad_enabled": "no_grad",
    "_enter_inference_mode": "inference_mode",
    "autograd_function_apply": "an autograd.Function",
}


def _refuse(message: str, hint: str = _DETACH) -> NoReturn:
    # This folder is named as PyTorch's is, so its lines are left out too.
    raise PirError(message, last_frame("".join(traceback.format_stack()), outside="torch"), hint)


def _has_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


class _Detaching(TorchFunctionMode):
    """Detaches what is computed while gradients are off."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, tuple[Tensor, int, object]] = {}

    def follow(self, x: Tensor) -> None:
        """A write that autograd does not see lets the gradient pass as if it had not happened."""
        base = x if x._base is None else x._base
        _, version, history = self.seen.get(id(base), (base, base._version, None))
        if version != base._version and history is base.grad_fn and torch.is_grad_enabled():
            _refuse("the model reads a tensor that it changed in place behind autograd's back")
        if id(base) not in self.seen or history is not base.grad_fn:
            self.seen[id(base)] = base, base._version, base.grad_fn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _REFUSED:
            _refuse(*_REFUSED[func])
        func = Tensor.detach if func == _DATA.__get__ else func
        operands = tree_leaves((args, kwargs))
        tracked = list(filter(_has_gradient, operands))
        # Dynamo traces branches and loops. It cannot compare versions, and refuses writes there itself.
        for x in () if torch.compiler.is_dynamo_compiling() else tracked:
            self.follow(x)
        if tracked and not torch.is_grad_enabled() and args and not _has_gradient(args[0]):
            # What is written into a buffer must not bring a gradient along.
            args, kwargs = tree_map(lambda x: x.detach() if _has_gradient(x) else x, (args, kwargs))
        result = func(*args, **kwargs or {})
        if not all(x.requires_grad or isinstance(x, torch.nn.Parameter) for x in tracked):
            _refuse("the model turns a tensor's gradient off in place")
        if torch.is_grad_enabled() or not tracked:
            return result
        given = set(map(id, operands))
        return tree_map(lambda y: y.detach() if isinstance(y, Tensor) and id(y) not in given else y, result)


def _adds_a_constant(gradients: Sequence[Tensor]) -> bool:
    nodes, visited = [gradient.grad_fn for gradient in gradients], set[Any]()
    while nodes:
        node = nodes.pop()
        if node is None:
            return True
        if node not in visited:
            visited.add(node)
            is_sum = node.name().startswith(("AddBackward", "SubBackward", "RsubBackward"))
            if is_sum and len(node.next_functions) < 2:
                return True
            nodes += [child for child, _ in node.next_functions if is_sum or child is not None]
    return False


def _forward(function: Any, ctx: Any, args: Sequence[Any]) -> Any:
    if function.setup_context is _SingleLevelFunction.setup_context:
        return function.forward(ctx, *args)
    result = function.forward(*args)
    function.setup_context(ctx, args, result)
    return result


def _with_own_backward(function: Any, args: Sequence[Any]) -> Any:
    """`forward(x) + transpose(backward)(x - x.detach())`: the second term is zero, and has the gradient `backward`."""
    ctx: Any = FunctionCtx()
    ctx.to_save = ctx.non_differentiable = ()
    ctx.needs_input_grad = tuple(torch.is_grad_enabled() and _has_gradient(x) for x in args)
    with torch.no_grad():
        result = _forward(function, ctx, [x.detach() if isinstance(x, Tensor) else x for x in args])
    if not any(ctx.needs_input_grad):
        return result
    outputs, ctx.saved_tensors = list(result) if isinstance(result, tuple) else [result], ctx.to_save
    fixed = set(map(id, ctx.non_differentiable))
    seeds = {
        index: INCOMING_GRADIENT(y).requires_grad_()
        for index, y in enumerate(outputs)
        if isinstance(y, Tensor) and y.is_floating_point() and id(y) not in fixed
    }
    incoming = (
        seeds[index].clone() if index in seeds else torch.zeros_like(y) if isinstance(y, Tensor) else None
        for index, y in enumerate(outputs)
    )
    # Without `once_differentiable`, which would hide it from the transposition.
    gradients = inspect.unwrap(function.backward)(ctx, *incoming)
    gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
    pairs = [(x, g) for x, g, wanted in zip(args, gradients, ctx.needs_input_grad) if wanted and g is not None]
    if not pairs or not seeds:
        return result
    gradients = [g for _, g in pairs]
    if _adds_a_constant(gradients):
        _refuse(f"{function.__name__}.backward is not linear in the gradient that it gets")
    zeros = [(x - x.detach()).to(g.dtype).expand_as(g) for x, g in pairs]
    terms = torch.autograd.grad(gradients, list(seeds.values()), zeros, create_graph=True, allow_unused=True)
    for index, term in zip(seeds, terms):
        outputs[index] = outputs[index] if term is None else outputs[index] + term
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if function is CheckpointFunction:
        run, _keeps_random_state, *inputs = args
        return run(*inputs)
    if function.__module__.startswith("torch."):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # pyright: ignore[reportAttributeAccessIssue]
    if kwargs:
        _refuse(f"{function.__name__}.apply is given keyword arguments", "give them in order")
    return _with_own_backward(function, args)


def _has_hooks(weight: Any) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def refuse_hooks(model: torch.nn.Module, has_autograd: bool) -> None:
    """Where the weights' gradients go through autograd, that runs their hooks."""
    hooked = [name for name, weight in model.named_parameters() if _has_hooks(weight) and not has_autograd]
    hooked += [name or "the model" for name, m in model.named_modules() if m._backward_hooks or m._backward_pre_hooks]
    require(not hooked, f"backward hooks cannot be imported, so remove those on {', '.join(hooked)}")


def _checking_bodies(call: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has traced the bodies, past all of the above."""

    def checked(op: Any, *args: Any, **kwargs: Any) -> Any:
        bodies = (body for arg in args if isinstance(arg, GraphModule) for body in arg.modules())
        for node in (node for body in bodies if isinstance(body, GraphModule) for node in body.graph.nodes):
            if node.op == "call_function" and getattr(node.target, "__name__", "") in _FORGOTTEN:
                _refuse(f"a branch or a loop uses {_FORGOTTEN[node.target.__name__]}")
        return call(op, *args, **kwargs)

    return checked


@contextmanager
def autograd_kept() -> Iterator[None]:
    with ExitStack() as stack:
        # On the base class, since models often bind `Function.apply` when they are imported.
        stack.enter_context(patch.object(_SingleLevelFunction, "apply", classmethod(_apply), create=True))
        for kind in (CondOp, WhileLoopOp):
            stack.enter_context(patch.object(kind, "__call__", _checking_bodies(kind.__call__)))
        with _Detaching():
            yield
