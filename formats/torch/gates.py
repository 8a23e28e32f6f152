"""Reads what an expert does between its two matmuls, and says it in the attributes of `pir.expert_ffn`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

# An expression is the name of a function with its arguments, a number, or "x" for the first matmul's result.
Expression = Any
Attributes = dict[str, Any]
_ROOT_OF_2_OVER_PI = math.sqrt(2 / math.pi)
# The arguments that follow the tensor, with their defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "chunk": {"chunks": None, "dim": 0},
    "clamp": {"min": None, "max": None},
    "gelu": {"approximate": "none"},
    "relu": {"inplace": False},
    "silu": {"inplace": False},
}


def _expression(node: Any) -> Expression:
    if not hasattr(node, "target"):
        return node
    if node.op == "placeholder":
        return "x"
    name = getattr(node.target, "__name__", node.target)
    defaults = _DEFAULTS.get(name, {})
    arguments = list(map(_expression, node.args))
    named = defaults | dict(zip(defaults, arguments[1:])) | node.kwargs
    if defaults:
        del arguments[1:]
    return name, *arguments, *map(_expression, named.values())


def _traced(function: Callable[[Any], Any]) -> Expression:
    """The stand-in has no sizes and no numbers, so code that would choose by them raises. That gives None."""
    from torch import fx
    from torch.fx.proxy import GraphAppendingTracer

    graph = fx.Graph()
    try:
        result = function(fx.Proxy(graph.placeholder("x"), GraphAppendingTracer(graph)))
        expression = _expression(result.node)
    except Exception:
        return None
    # A result that nothing reads may come from a write.
    if any(not node.users and node is not result.node for node in graph.nodes):
        return None
    return expression


def _activation(expression: Expression) -> tuple[Expression, Attributes] | None:
    """What is activated, and how."""
    match expression:
        case ("silu" | "relu" as name, x, _):
            return x, {"activation": name}
        case ("gelu", x, "none"):
            return x, {"activation": "gelu"}
        case ("gelu", x, "tanh"):
            return x, {"activation": "gelu_tanh"}
        case ("mul", x, ("sigmoid", ("mul", same, float() | int() as slope))) if same == x:
            return x, {"activation": "silu", "slope": slope}
        case ("mul", ("mul", 0.5, x), ("add", 1.0, ("tanh", inside))):
            if inside == ("mul", _ROOT_OF_2_OVER_PI, ("add", x, ("mul", 0.044715, ("pow", x, 3.0)))):
                return x, {"activation": "gelu_tanh"}
    return None


def _parts(gate: Expression, value: Expression) -> Attributes | None:
    halves = ("chunk", "x", 2, -1)
    if (gate, value) == (("getitem", halves, 0), ("getitem", halves, 1)):
        return {}
    even = ("getitem", "x", (..., slice(None, None, 2)))
    odd = ("getitem", "x", (..., slice(1, None, 2)))
    if (gate, value) == (even, odd):
        return {"interleaved": True}
    return None


def _gated(opening: Expression, value: Expression) -> Attributes | None:
    found = _activation(opening)
    if found is None:
        return None
    gate, attributes = found
    match value:
        case ("add", unshifted, float() | int() as shift):
            value = unshifted
            attributes["shift"] = shift
    match gate, value:
        case ("clamp", raw_gate, None, float() | int() as limit), ("clamp", raw_value, low, high):
            if (low, high) == (-limit, limit) and limit > 0:
                gate = raw_gate
                value = raw_value
                attributes["limit"] = limit
    parts = _parts(gate, value)
    if parts is None:
        return None
    return attributes | parts


def gate_of(function: Callable[[Any], Any], has_gate: bool) -> Attributes | None:
    """None if the op cannot do what the function does."""
    expression = _traced(function)
    if not has_gate:
        match _activation(expression):
            case ("x", attributes):
                return attributes
        return None
    match expression:
        case ("mul", first, second):
            return _gated(first, second) or _gated(second, first)
    return None
