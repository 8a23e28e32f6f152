"""A call of a model as the user's own loop makes it, with positional arguments and a result of any structure."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves

from ...core.diagnostics import PirError, nearest
from .python_state import Change

# The key under which a batch holds the positional arguments.
POSITIONAL = "_positional"
# Among the fields that are read, this stands for `loss`, or for the first member of a tuple.
LOSS = "<loss>"


class NotReturned:
    """Stands for a part of the model's result that the program does not yield. Any use of it is an error."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<not returned: {self._reason}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this output is not returned: {vars(self).get('_reason')}")


def is_constant(value: Any) -> bool:
    """Whether the value is all that its `repr` says."""
    if isinstance(value, tuple | list):
        return all(map(is_constant, value))
    if isinstance(value, Mapping):
        return all(map(is_constant, value.items()))
    return value is None or isinstance(value, int | float | str | Enum | torch.dtype | torch.device)


class Output(NamedTuple):
    name: str
    is_scalar: bool


class Container(NamedTuple):
    kind: type
    # A list or a tuple has its positions for keys.
    members: dict[Any, Any]

    def built(self, members: Mapping[Any, Any]) -> Any:
        if issubclass(self.kind, list | tuple) and not hasattr(self.kind, "_fields"):
            return self.kind(members.values())
        if issubclass(self.kind, Mapping) and not dataclasses.is_dataclass(self.kind):
            return self.kind(members)  # pyright: ignore[reportCallIssue]
        return self.kind(**members)


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return None


class Skeleton(NamedTuple):
    """A result without its tensors."""

    root: Any

    def filled(self, tensors: Mapping[str, Tensor]) -> Any:
        def fill(node: Any) -> Any:
            if isinstance(node, Container):
                return node.built({key: fill(member) for key, member in node.members.items()})
            if isinstance(node, Output) and node.is_scalar:
                return tensors[node.name].view(())
            if isinstance(node, Output):
                return tensors[node.name]
            return node

        return fill(self.root)


class Calling:
    def __init__(
        self, forward: Callable[..., Any], read: Collection[str] | None, differentiable: Collection[str]
    ) -> None:
        """Only the result's fields that are `read` are outputs. The `differentiable` inputs take gradients."""
        self.forward = forward
        self.read = read
        self.differentiable = differentiable
        # That of the latest trace.
        self.result: Skeleton

    def outputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Calls the model. Each tensor of its result is named by its path."""
        keywords = dict(arguments)
        result = self.forward(*keywords.pop(POSITIONAL, ()), **keywords)
        found: dict[str, Tensor] = {}

        def skeleton(value: Any, name: str) -> Any:
            if isinstance(value, Tensor):
                found[name] = value
                return Output(name, value.ndim == 0)
            if (members := _members(value)) is not None:
                return Container(type(value), {key: skeleton(x, f"{name}.{key}") for key, x in members.items()})
            if is_constant(value):
                return value
            return NotReturned(f"it is a {type(value).__name__}; call the model inside `with model.gathered():`")

        fields = _members(result)
        if self.read is not None and fields is not None:
            read: list[Any] = list(self.read)
            if read == [LOSS]:
                read = ["loss"] if isinstance(result, Mapping) else list(fields)[:1]
            for name in read:
                if name not in fields:
                    raise PirError(f"the model has no output '{name}'", hint=nearest(name, map(str, fields)))
            unread = NotReturned("distribute's outputs= does not name it")
            members = {key: skeleton(x, f"out.{key}") if key in read else unread for key, x in fields.items()}
            self.result = Skeleton(Container(type(result), members))
        else:
            self.result = Skeleton(skeleton(result, "out"))
        if not found:
            raise PirError(f"the model's result, a {type(result).__name__}, has no tensor that can be returned")
        return found


def _node_of(x: Tensor) -> Any:
    """In the graph that is being traced."""
    mode: Any = get_proxy_mode()
    slot = get_proxy_slot(x, mode.tracer, None)
    return slot and slot.proxy.node


def refuse_stored_activations(changes: Iterable[Change], inputs: Iterable[Tensor]) -> None:
    """The loop might read one after the call, as an auxiliary loss, but a program runs none of the model's Python."""
    following = {node for node in map(_node_of, inputs) if node is not None}
    pending = list(following)
    while pending:
        new = pending.pop().users.keys() - following
        following |= new
        pending += new
    for change in changes:
        floats = (x for x in tree_leaves(change.new) if isinstance(x, Tensor) and x.is_floating_point())
        if not following.isdisjoint(map(_node_of, floats)):
            message = f"the forward pass stores a tensor in '{change.label}', which a compiled program would not do"
            raise PirError(message, hint="return it among the model's outputs")
