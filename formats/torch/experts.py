"""Takes the routed layers of `transformers` whole, since their own code sorts the tokens of the whole batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from ...dialects.opdef.terms import Term
from .table import Out, converts

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


@converts("pir_opt::expert_ffn")
def expert_ffn(o: Out, x: Term, ids: Term, up: Term, down: Term | None, activation: str) -> Term:
    operands = (term and term.value for term in (x, ids, up, down))
    return Term(o.b, o.b.emit("pir.expert_ffn", *operands, activation=activation))


@cache
def _routed_op(torch: Any) -> Any:
    schema = "(Tensor x, Tensor ids, Tensor up, Tensor? down, str activation) -> Tensor"
    torch.library.define("pir_opt::expert_ffn", schema)

    @torch.library.register_fake("pir_opt::expert_ffn")
    def result(x: Any, ids: Any, up: Any, down: Any, activation: str) -> Any:
        return x.new_empty(*ids.shape, up.shape[2] if down is None else down.shape[1])

    return torch.ops.pir_opt.expert_ffn


def _forward(torch: Any, layer: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    routed, ids, first = _routed_op(torch), top_k_index, "gate_up_proj" if layer.has_gate else "up_proj"
    x = hidden_states[:, None].expand(*ids.shape, -1)
    up, down = (w.transpose(1, 2) if layer.is_transposed else w for w in (getattr(layer, first), layer.down_proj))
    activation = _ACTIVATIONS.get(type(getattr(layer, "act_fn", None)).__name__)
    is_usual = not layer.has_gate or layer._apply_gate.__name__ == "_default_apply_gate"
    if activation and is_usual and not layer.has_bias:
        y = routed(x, ids, up.unflatten(1, (1 + layer.has_gate, -1)), down, activation)
    else:

        def product(rows: Any, weight: Any, name: str) -> Any:
            plain = routed(rows, ids, weight[:, None], None, "silu")
            return (
                plain + torch.nn.functional.embedding(ids, getattr(layer, f"{name}_bias")) if layer.has_bias else plain
            )

        inner = product(x, up, first).flatten(0, 1)
        inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
        y = product(inner.unflatten(0, ids.shape), down, "down_proj")
    if getattr(layer, "has_post_expert_norm", False):
        y = layer._apply_post_expert_norm(y.flatten(0, 1), ids.flatten()).unflatten(0, ids.shape)
    return (y * top_k_weights[..., None].to(y.dtype)).sum(1, dtype=y.dtype).to(hidden_states.dtype)


@contextmanager
def experts_kept_whole(torch: Any, model: Any) -> Iterator[None]:
    """For the layers that `transformers` gives a choice of implementations, which it marks with these fields."""
    with ExitStack() as stack:
        for layer in model.modules():
            if all(hasattr(layer, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj")):
                stack.enter_context(patch.object(layer, "forward", partial(_forward, torch, layer)))
        yield
