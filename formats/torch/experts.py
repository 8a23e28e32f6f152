"""Takes the routed layers of `transformers` whole, since their own code sorts the tokens of the whole batch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from ...dialects.opdef.terms import Term
from .changing import Changing
from .gates import Attributes, gate_of
from .numbers import Numbers, TracedNumber
from .python_state import left_as_it_is
from .table import Out, converts


@converts("pir_opt::expert_ffn")
def expert_ffn(o: Out, x: Term, ids: Term, up: Term, down: Term | None, up_bias: Term | None, gate: str) -> Term:
    operands = [term and term.value for term in (x, ids, up, down)]
    if up_bias is None:
        return Term(o.b, o.b.emit("pir.expert_ffn", *operands, **json.loads(gate)))
    return Term(o.b, o.b.emit("pir.biased_expert_ffn", *operands, up_bias.value, **json.loads(gate)))


@cache
def _routed_op(torch: Any) -> Any:
    schema = "(Tensor x, Tensor ids, Tensor up, Tensor? down, Tensor? up_bias, str gate) -> Tensor"
    torch.library.define("pir_opt::expert_ffn", schema)

    @torch.library.register_fake("pir_opt::expert_ffn")
    def result(x: Any, ids: Any, up: Any, down: Any, up_bias: Any, gate: str) -> Any:
        if down is None:
            return x.new_empty(*ids.shape, up.shape[2])
        return x.new_empty(*ids.shape, down.shape[1])

    return torch.ops.pir_opt.expert_ffn


def _between_matmuls(layer: Any) -> Any:
    if layer.has_gate:
        return layer._apply_gate
    return layer.act_fn


def _forward(
    torch: Any, layer: Any, gate: Attributes | None, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    """With a `gate` that the op knows, it is one op. Otherwise the tokens return from each matmul."""
    routed = _routed_op(torch)
    ids = top_k_index
    x = hidden_states[:, None].expand(*ids.shape, -1)
    up_name = "up_proj"
    if layer.has_gate:
        up_name = "gate_up_proj"
    up = getattr(layer, up_name)
    down = layer.down_proj
    if layer.is_transposed:
        up = up.transpose(1, 2)
        down = down.transpose(1, 2)
    up_bias = None
    if layer.has_bias:
        up_bias = getattr(layer, f"{up_name}_bias")

    if gate is None:
        inner = routed(x, ids, up[:, None], None, None, "{}")
        if up_bias is not None:
            inner = inner + torch.nn.functional.embedding(ids, up_bias)
        inner = _between_matmuls(layer)(inner.flatten(0, 1))
        y = routed(inner.unflatten(0, ids.shape), ids, down[:, None], None, None, "{}")
    else:
        parts = 1
        if layer.has_gate and not gate.get("interleaved"):
            parts = 2
        if up_bias is not None:
            up_bias = up_bias.unflatten(1, (parts, -1))
        y = routed(x, ids, up.unflatten(1, (parts, -1)), down, up_bias, json.dumps(gate))
    if layer.has_bias:
        y = y + torch.nn.functional.embedding(ids, layer.down_proj_bias)
    if getattr(layer, "has_post_expert_norm", False):
        y = layer._apply_post_expert_norm(y.flatten(0, 1), ids.flatten()).unflatten(0, ids.shape)
    return (y * top_k_weights[..., None].to(y.dtype)).sum(1, dtype=y.dtype).to(hidden_states.dtype)


def _fixed_gate(layer: Any, changing: Changing) -> Attributes | None:
    """None also if it reads a number that keeps changing, or has an effect. The model's own trace must see those."""
    numbers = Numbers(changing.values())
    with changing.taken_out(numbers), left_as_it_is(layer) as state:
        gate = gate_of(_between_matmuls(layer), layer.has_gate)
        if gate is None or state.changes():
            return None
    if numbers.dependence.conditions or TracedNumber in map(type, gate.values()):
        return None
    return gate


@contextmanager
def experts_kept_whole(torch: Any, model: Any, changing: Changing) -> Iterator[None]:
    """For the layers that `transformers` gives a choice of implementations, which it marks with these fields."""
    with ExitStack() as stack:
        for layer in model.modules():
            if all(hasattr(layer, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj")):
                gate = _fixed_gate(layer, changing)
                stack.enter_context(patch.object(layer, "forward", partial(_forward, torch, layer, gate)))
        yield
