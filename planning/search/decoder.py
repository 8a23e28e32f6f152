"""Builds the forward program of a common decoder from its config, so that planning one needs no PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.layers import Layer
from ...core.diagnostics import PirError, require, warn
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.classes import as_attributes
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.attention import UNBOUNDED
from ...dialects.pir.module import extend_startup, new_module
from ...formats.decoder_config import DecoderConfig
from ...formats.decoder_weights import in_checkpoints
from ...transforms.layout.keys import ParallelLayout
from .model import Model

_IGNORED_LABEL = -100
# The first and the last layer have other neighbours than the one in between, which stands in for the rest.
_PROXY_LAYERS = 3


class _Builder:
    def __init__(self, config: DecoderConfig, rows: int, seq: int, dtype: str, fuses_attention: bool) -> None:
        self.config = config
        self.rows = rows
        self.seq = seq
        self.dtype = dtype
        self.fuses_attention = fuses_attention
        self.b = Emitter()
        self.startup = Emitter()
        self.weights: dict[str, Term] = {}
        # All layers share the tables of the rotary embedding, and the mask of written-out attention.
        self.tables: list[Term] = []
        self.mask: Term | None = None

    def enter(self, struct_name: str, segment: int | None = None) -> None:
        """The ops that follow belong to this part of the model, and may be recomputed with that segment."""
        self.b.common = as_attributes({"struct_name": struct_name, "fwd_recompute_id": segment})

    def ids(self, name: str) -> Term:
        spec = Spec((self.rows, self.seq), "int64")
        return Term(self.b, self.b.raw("pd_op.data", [], [spec], {"name": name}).results[0])

    def drawn(self, name: str, shape: Sequence[int]) -> SSAValue:
        """As in `transformers`, GPT-2's branches start smaller, and the padding's row starts as zeros."""
        config = self.config
        deviation = config.deviation
        if config.kind == "gpt2" and name.endswith(("o_proj.weight", "down_proj.weight")):
            deviation /= math.sqrt(2 * config.layers)
        initial = Term(self.startup, self.startup.gaussian(list(shape), std=deviation, dtype=self.dtype))
        if name == "model.embed_tokens.weight" and config.padding is not None:
            tokens = initial.call("arange", 0, shape[0], 1, dtype="int64").view(-1, 1)
            initial = tokens.equal(tokens.like(config.padding)).choose(0, initial)
        return initial.value

    def weight(self, name: str, *shape: int, fill: float | None = None, style: str | None = None) -> Term:
        if name not in self.weights:
            if fill is None:
                initial = self.drawn(name, shape)
            else:
                initial = self.startup.constant(fill, self.dtype, shape)
            self.startup.raw("pir.set_parameter", [initial], [], {"parameter_name": name})
            attrs = {"parameter_name": name, "tp_style": style, **in_checkpoints(self.config, name, shape)}
            declaration = self.b.raw("pir.parameter", [], [Spec(shape, self.dtype)], attrs)
            self.weights[name] = Term(self.b, declaration.results[0])
        return self.weights[name]

    def linear(self, x: Term, layer: str, kind: str, width: int) -> Term:
        name = f"{layer}.{kind}_proj"
        style = "colwise"
        if kind in ("o", "down"):
            style = "rowwise"
        y = x.matmul(self.weight(f"{name}.weight", width, x.shape[-1], style=style), transpose_y=True)
        if kind in self.config.biased:
            y += self.weight(f"{name}.bias", width, fill=0)
        return y

    def norm(self, x: Term, name: str) -> Term:
        scale = self.weight(f"{name}.weight", x.shape[-1], fill=1)
        if self.config.kind != "gpt2":
            return x.rms_norm(scale, normalized_shape=x.shape[-1:], epsilon=self.config.epsilon)[0]
        bias = self.weight(f"{name}.bias", x.shape[-1], fill=0)
        return x.layer_norm(scale, bias, epsilon=self.config.epsilon, begin_norm_axis=x.ndim - 1)[0]

    def dropout(self, x: Term, probability: float) -> Term:
        if not probability:
            return x
        return x.dropout(None, probability, mode="upscale_in_train")[0]

    def positions(self) -> Term:
        return Term(self.b, self.b.arange(0, self.seq, 1, dtype="int64"))

    def make_tables(self) -> None:
        speeds = self.config.speeds
        if speeds:
            positions = self.positions().to("float32").view(-1, 1)
            angles = positions * positions.table([*speeds, *speeds], [2 * len(speeds)], "float32")
            self.tables = [angles.sin().to(self.dtype), angles.cos().to(self.dtype)]
        if not self.fuses_attention:
            window = self.config.window or self.seq
            positions = self.positions().to("int32")
            distance = positions.view(-1, 1) - positions
            self.mask = (distance < 0).logical_or(distance > window - 1).to(self.dtype) * -1e30

    def written_out_attention(self, q: Term, k: Term, v: Term) -> Term:
        assert self.mask is not None
        rows, seq, groups, width = k.shape
        q = q.scale(width**-0.5).view(rows, seq, groups, -1, width).permuted(0, 2, 3, 1, 4)
        k = k.view(rows, seq, groups, 1, width).permuted(0, 2, 3, 1, 4)
        v = v.view(rows, seq, groups, 1, width).permuted(0, 2, 3, 1, 4)
        probabilities = (q.matmul(k, transpose_y=True) + self.mask).softmax(axis=-1)
        return self.dropout(probabilities, self.config.dropouts[1]).matmul(v).permuted(0, 3, 1, 2, 4)

    def fused_attention(self, q: Term, k: Term, v: Term) -> Term:
        window = self.config.window
        reach = UNBOUNDED
        if window and window < self.seq:
            reach = window - 1
        return q.flash_attn(k, v, None, None, causal=True, window_size_left=reach, dropout=self.config.dropouts[1])[0]

    def attention(self, x: Term, name: str) -> Term:
        config = self.config
        q = self.linear(x, name, "q", config.heads * config.head_width)
        k = self.linear(x, name, "k", config.kv_heads * config.head_width)
        v = self.linear(x, name, "v", config.kv_heads * config.head_width)
        q, k, v = (part.view(self.rows, self.seq, -1, config.head_width) for part in (q, k, v))
        if config.kind == "qwen3":
            q = self.norm(q, f"{name}.q_norm")
            k = self.norm(k, f"{name}.k_norm")
        if self.tables:
            q, k, _ = q.fused_rotary_position_embedding(k, None, *self.tables, None, use_neox_rotary_style=False)
        if self.fuses_attention:
            mixed = self.fused_attention(q, k, v)
        else:
            mixed = self.written_out_attention(q, k, v)
        return self.linear(mixed.view(self.rows, self.seq, -1), name, "o", config.width)

    def activation(self, x: Term) -> Term:
        if self.config.activation == "gelu_tanh":
            return x.gelu(approximate=True)
        return x.call(self.config.activation, x)

    def feed_forward(self, x: Term, name: str) -> Term:
        config = self.config
        if config.kind == "gpt2":
            inner = self.activation(self.linear(x, name, "up", config.ffn))
        else:
            gate = self.linear(x, name, "gate", config.ffn)
            up = self.linear(x, name, "up", config.ffn)
            inner = self.activation(gate) * up
        return self.linear(inner, name, "down", config.width)

    def experts(self, x: Term, name: str) -> Term:
        config = self.config
        router = self.weight(f"{name}.gate.weight", config.experts, config.width, style="replicate")
        scores = x.matmul(router, transpose_y=True).to("float32")
        ranked_scores, ranked_ids = scores.argsort(axis=-1, descending=True, stable=True)
        best = ranked_scores.part(2, 0, config.experts_per_token)
        ids = ranked_ids.part(2, 0, config.experts_per_token)
        repeated = x.view(self.rows, self.seq, 1, config.width).broadcast((*ids.shape, config.width))
        up = self.weight(f"{name}.experts.gate_up_proj", config.experts, 2, config.ffn, config.width)
        down = self.weight(f"{name}.experts.down_proj", config.experts, config.width, config.ffn)
        results = x.call("pir.expert_ffn", repeated, ids, up, down, activation=config.activation)
        shares = best.softmax(axis=-1).to(self.dtype).view(*ids.shape, 1)
        return (results * shares).sum([2])

    def layer(self, x: Term, index: int) -> Term:
        name = f"model.layers.{index}"
        probability = self.config.dropouts[2]
        self.enter(f"/layers.{index}/", segment=index)
        x += self.dropout(self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn"), probability)
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        if self.config.experts:
            return x + self.dropout(self.experts(normed, f"{name}.mlp"), probability)
        return x + self.dropout(self.feed_forward(normed, f"{name}.mlp"), probability)

    def embedding(self) -> Term:
        config = self.config
        self.enter("/embedding/")
        ids = self.ids("input_ids")
        x = ids.embedding(self.weight("model.embed_tokens.weight", config.vocab, config.width))
        if config.padding is not None:
            # The padding's row is read, but not trained.
            x = ids.equal(ids.like(config.padding)).view(*ids.shape, 1).choose(x.detached(), x)
        if not config.speeds:
            length = max(config.positions, self.seq)
            table = self.weight("model.embed_positions.weight", length, config.width)
            x += self.positions().embedding(table)
        self.make_tables()
        return self.dropout(x, config.dropouts[0])

    def loss(self, x: Term) -> Term:
        """As in `transformers`, each position predicts the next label."""
        config = self.config
        self.enter("/head/")
        head = "lm_head.weight"
        if config.is_tied:
            head = "model.embed_tokens.weight"
        logits = self.norm(x, "model.norm").matmul(self.weight(head, config.vocab, config.width), transpose_y=True)
        ends = Term(self.b, self.b.constant(_IGNORED_LABEL, "int64", (self.rows, 1)))
        labels = x.call("concat", [self.ids("labels").part(1, 1, self.seq - 1), ends], 1)
        column = labels.view(*labels.shape, 1)
        losses = logits.to(wide(self.dtype)).cross_entropy_with_softmax(column, ignore_index=_IGNORED_LABEL)[1]
        count = labels.not_equal(labels.like(_IGNORED_LABEL)).to(losses.dtype).sum([])
        return losses.sum([]) / count

    def module(self, layers: int) -> ModuleOp:
        x = self.embedding()
        for index in range(layers):
            x = self.layer(x, index)
        self.b.raw("pir.shadow_output", [self.loss(x).value], [], {"output_name": "loss"})
        module = new_module(self.b.ops)
        extend_startup(module.body.block, self.startup.ops)
        return module


class DecoderModel(Model):
    """A model that is given by its config."""

    affordable_layers = 72

    def __init__(self, config: DecoderConfig, seq: int | None, arithmetic: ParallelLayout) -> None:
        """Of `arithmetic`, only the type and the kind of attention count."""
        self.config = config
        self.seq = seq or config.positions
        self.is_low = arithmetic.dtype == "bf16"
        self.fuses_attention = bool(arithmetic.fused_attention)
        require(self.seq > 1, f"a sequence of {self.seq} is too short")
        if config.layers > _PROXY_LAYERS:
            first, middle, last = (Layer("layers", number) for number in range(_PROXY_LAYERS))
            self.stand_ins = [(first, first), *[(middle, middle)] * (config.layers - 2), (last, last)]
        if not config.speeds and self.seq > config.positions:
            warn(f"the table of positions grows from {config.positions} to {self.seq} rows, to hold the sequence")

    def _built(self, rows: int, layers: int) -> ModuleOp:
        dtype = "float32"
        if self.is_low:
            dtype = "bfloat16"
        return _Builder(self.config, rows, self.seq, dtype, self.fuses_attention).module(layers)

    def forward(self, rows: int, micro_batches: int) -> ModuleOp:
        return self._built(rows, self.config.layers)

    def proxy(self, rows: int) -> ModuleOp:
        return self._built(rows, min(self.config.layers, _PROXY_LAYERS))

    def require_exact(self) -> None:
        if self.config.left_out:
            message = f"the program would leave out {' and '.join(self.config.left_out)}, which changes the numbers"
            raise PirError(message, hint="install the extra, which imports any model: pip install '.[transformers]'")
