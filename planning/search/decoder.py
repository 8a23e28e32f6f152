"""Builds the forward program of a decoder, placed for a layout, with Megatron's tensor parallelism."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.sharding.stages import stage_at
from ...dialects.dist.placement import REPLICATE, Shard, TensorDistAttr
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import spec_of
from ...dialects.opdef.terms import Term
from ...dialects.opdef.values import to_attribute
from ...dialects.pd_op.attention import UNBOUNDED
from ...dialects.pir.module import extend_startup, new_module
from ...formats.decoder_config import DecoderConfig
from ...formats.decoder_weights import in_checkpoints
from ...transforms.framework.driver import transform
from ...transforms.fuse import fuse
from ...transforms.split_context import SplitContext
from .layout import Layout

EMBEDDING, LAYER, HEAD = "/embedding/", "/layers.", "/head/"
_IGNORED = -100


class _Decoder:
    def __init__(self, config: DecoderConfig, layout: Layout, seq: int, dtype: str) -> None:
        self.config, self.layout, self.seq, self.dtype = config, layout, seq, dtype
        self.b, self.startup, self.mesh = Emitter(), Emitter(), layout.mesh
        self.batch, self.segments = layout.dp * layout.micro_batch, 0
        self.inputs: dict[str, Term] = {}
        self.weights: dict[str, Term] = {}
        # What the layers of a chunk share: the tables of the rotary embedding, and a mask.
        self.tables: list[Term] = []
        self.mask: Term | None = None

    def mark(self, **attrs: object) -> None:
        common = self.b.common | {name: to_attribute(value) for name, value in attrs.items() if value is not None}
        self.b.common = {name: value for name, value in common.items() if attrs.get(name, True) is not None}

    def placed(self, spec: Spec, **dims: int | None) -> Spec:
        """`dims` gives the dimension that each axis splits."""
        row = (REPLICATE if (dim := dims.get(axis)) is None else Shard(dim) for axis in self.mesh.names)
        return spec.with_dist(TensorDistAttr(self.mesh, tuple(row)))

    def spread(self, x: Term, cp: int | None = 1, tp: int | None = None) -> Term:
        spec = self.placed(x.spec, dp=0, ep=0, cp=cp, tp=tp)
        return Term(self.b, self.b.raw("dist.reshard", [x.value], [spec]).results[0])

    def residual(self, x: Term) -> Term:
        return self.spread(x, tp=1 if self.layout.sp else None)

    def ids(self, name: str) -> Term:
        spec = self.placed(Spec((self.batch, self.seq), "int64"), dp=0, ep=0)
        return Term(self.b, self.b.raw("pd_op.data", [], [spec], {"name": name}).results[0])

    def drawn(self, name: str, shape: Sequence[int]) -> SSAValue:
        """As in `transformers`, GPT-2's branches start smaller, and the padding's row as zeros."""
        c = self.config
        is_smaller = c.kind == "gpt2" and name.endswith(("o_proj.weight", "down_proj.weight"))
        deviation = c.deviation / math.sqrt(2 * c.layers) if is_smaller else c.deviation
        initial = Term(self.startup, self.startup.gaussian(list(shape), std=deviation, dtype=self.dtype))
        if name == "model.embed_tokens.weight" and c.padding is not None:
            rows = initial.call("arange", 0, shape[0], 1, dtype="int64").view(-1, 1)
            initial = rows.equal(rows.like(c.padding)).choose(0, initial)
        return initial.value

    def weight(self, name: str, *shape: int, fill: float | None = None, **dims: int | None) -> Term:
        known = self.weights.get(name)
        if known is None:
            initial = self.drawn(name, shape) if fill is None else self.startup.constant(fill, self.dtype, shape)
            self.startup.raw("pir.set_parameter", [initial], [], {"parameter_name": name})
        if known is None or spec_of(known.value).placed.mesh is not self.mesh:
            spec = self.placed(Spec(shape, self.dtype), **dims)
            attrs = {"parameter_name": name, **in_checkpoints(self.config, name, shape)}
            known = Term(self.b, self.b.raw("pir.parameter", [], [spec], attrs).results[0])
        self.weights[name] = known
        return known

    def linear(self, x: Term, layer: str, kind: str, width: int) -> Term:
        is_last, name = kind in ("o", "down"), f"{layer}.{kind}_proj"
        y = x.matmul(self.weight(f"{name}.weight", width, x.shape[-1], tp=int(is_last)), transpose_y=True)
        y = self.residual(y) if is_last else y
        if kind in self.config.biased:
            return y + self.weight(f"{name}.bias", width, fill=0, tp=None if is_last else 0)
        return y

    def norm(self, x: Term, name: str) -> Term:
        scale, epsilon = self.weight(f"{name}.weight", x.shape[-1], fill=1), self.config.epsilon
        if self.config.kind != "gpt2":
            return x.rms_norm(scale, normalized_shape=x.shape[-1:], epsilon=epsilon)[0]
        bias = self.weight(f"{name}.bias", x.shape[-1], fill=0)
        return x.layer_norm(scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1)[0]

    def dropped(self, x: Term, probability: float) -> Term:
        return x.dropout(None, probability, mode="upscale_in_train")[0] if probability else x

    def positions(self) -> Term:
        return Term(self.b, self.b.arange(0, self.seq, 1, dtype="int64"))

    def begin_chunk(self) -> None:
        speeds, window = self.config.speeds, self.config.window or self.seq
        if speeds:
            positions = self.positions().to("float32").view(-1, 1)
            angles = positions * positions.table([*speeds, *speeds], [2 * len(speeds)], "float32")
            self.tables = [angles.sin().to(self.dtype), angles.cos().to(self.dtype)]
        if not self.layout.fused_attention:
            positions = self.positions().to("int32")
            back = positions.view(-1, 1) - positions
            self.mask = (back < 0).logical_or(back > window - 1).to(self.dtype) * -1e30

    def written_out(self, q: Term, k: Term, v: Term) -> Term:
        assert self.mask is not None
        batch, seq, groups, width = k.shape
        q = q.scale(width**-0.5).view(batch, seq, groups, -1, width).permuted(0, 2, 3, 1, 4)
        k, v = (x.view(batch, seq, groups, 1, width).permuted(0, 2, 3, 1, 4) for x in (k, v))
        weights = self.dropped((q.matmul(k, transpose_y=True) + self.mask).softmax(axis=-1), self.config.dropouts[1])
        return weights.matmul(v).permuted(0, 3, 1, 2, 4)

    def fused(self, q: Term, k: Term, v: Term) -> Term:
        window, dropout = self.config.window, self.config.dropouts[1]
        reach = window - 1 if window and window < self.seq else UNBOUNDED
        return q.flash_attn(k, v, None, None, causal=True, window_size_left=reach, dropout=dropout)[0]

    def projections(self, x: Term, layer: str, **widths: int) -> list[Term]:
        """Under sequence parallelism, the gathered input is not kept: backward gathers it again."""
        regathers = self.layout.sp and self.layout.tp > 1 and self.layout.recompute == "none"
        x = self.residual(x)
        if regathers:
            self.begin_segment()
        x = self.spread(x)
        results = [self.linear(x, layer, kind, width) for kind, width in widths.items()]
        if regathers:
            self.mark(fwd_recompute_id=None)
        return results

    def begin_segment(self) -> None:
        self.mark(fwd_recompute_id=self.segments)
        self.segments += 1

    def attention(self, x: Term, name: str) -> Term:
        c = self.config
        keys = c.kv_heads * c.head_width
        parts = self.projections(x, name, q=c.heads * c.head_width, k=keys, v=keys)
        q, k, v = (part.view(self.batch, self.seq, -1, c.head_width) for part in parts)
        if c.kind == "qwen3":
            q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        if self.tables:
            q, k, _ = q.fused_rotary_position_embedding(k, None, *self.tables, None, use_neox_rotary_style=False)
        if self.layout.cp > 1 and not self.layout.fused_attention:
            k, v = (self.spread(part, cp=None, tp=2) for part in (k, v))
        mixed = (self.fused if self.layout.fused_attention else self.written_out)(q, k, v)
        return self.linear(mixed.view(self.batch, self.seq, -1), name, "o", c.width)

    def activated(self, x: Term) -> Term:
        name = self.config.activation
        return x.gelu(approximate=True) if name == "gelu_tanh" else x.call(name, x)

    def feed_forward(self, x: Term, name: str) -> Term:
        c = self.config
        if c.kind == "gpt2":
            inner = self.activated(*self.projections(x, name, up=c.ffn))
        else:
            gate, up = self.projections(x, name, gate=c.ffn, up=c.ffn)
            inner = self.activated(gate) * up
        return self.linear(inner, name, "down", c.width)

    def experts(self, x: Term, name: str) -> Term:
        c, x = self.config, self.spread(self.residual(x))
        scores = x.matmul(self.weight(f"{name}.gate.weight", c.experts, c.width), transpose_y=True).to("float32")
        ranked = scores.argsort(axis=-1, descending=True, stable=True)
        best, ids = (part.part(2, 0, c.experts_per_token) for part in ranked)
        rows = x.view(*x.shape[:2], 1, c.width).broadcast((*ids.shape, c.width))
        up = self.weight(f"{name}.experts.gate_up_proj", c.experts, 2, c.ffn, c.width, ep=0, tp=2)
        down = self.weight(f"{name}.experts.down_proj", c.experts, c.width, c.ffn, ep=0, tp=2)
        out = self.b.emit("pir.expert_ffn", rows.value, ids.value, up.value, down.value, activation=c.activation)
        return self.residual((Term(self.b, out) * best.softmax(axis=-1).to(self.dtype).view(*ids.shape, 1)).sum([2]))

    def layer(self, x: Term, index: int) -> Term:
        name, dropout = f"model.layers.{index}", self.config.dropouts[2]
        self.mark(struct_name=f"{LAYER}{index}/")
        if self.layout.recompute != "none":
            self.begin_segment()
        x += self.dropped(self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn"), dropout)
        mlp = self.experts if self.config.experts else self.feed_forward
        x += self.dropped(mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"), dropout)
        self.mark(fwd_recompute_id=None)
        return x

    def vocabulary(self, name: str) -> Term:
        return self.weight(f"{name}.weight", self.config.vocab, self.config.width, tp=0)

    def embedding(self) -> Term:
        c = self.config
        self.mark(struct_name=EMBEDDING)
        ids, padding = self.spread(self.ids("input_ids")), c.padding
        table = self.vocabulary("model.embed_tokens")
        x = self.residual(ids.embedding(table))
        if padding is not None:
            # The row is read, but not trained.
            x = ids.equal(ids.like(padding)).view(*ids.shape, 1).choose(x.detached(), x)
        if not c.speeds:
            table = self.weight("model.embed_positions.weight", max(c.positions, self.seq), c.width)
            x += self.positions().embedding(table)
        return self.residual(self.dropped(x, c.dropouts[0]))

    def loss(self, x: Term) -> Term:
        """As in `transformers`, each position predicts the next label."""
        self.mark(struct_name=HEAD)
        x = self.spread(self.residual(self.norm(x, "model.norm")))
        logits = x.matmul(self.vocabulary("model.embed_tokens" if self.config.is_tied else "lm_head"), transpose_y=True)
        labels = self.ids("labels")
        ends = Term(self.b, self.b.constant(_IGNORED, "int64", (self.batch, 1)))
        labels = self.spread(x.call("concat", [labels.part(1, 1, self.seq - 1), ends], 1))
        losses = logits.to(wide(self.dtype)).cross_entropy_with_softmax(
            labels.view(*labels.shape, 1), ignore_index=_IGNORED
        )[1]
        return losses.sum([]) / labels.not_equal(labels.like(_IGNORED)).to(losses.dtype).sum([])

    def handed_on(self, x: Term, stage: int) -> Term:
        """Each tensor-parallel rank sends a part, since the network is slower than gathering inside a node."""
        mesh = self.layout.mesh.shifted(stage * self.layout.stage_size)
        if mesh is self.mesh:
            return x
        x, self.mesh = self.spread(x, tp=1), mesh
        return self.spread(x, tp=1)


def decoder(config: DecoderConfig, layout: Layout, seq: int, runs: Sequence[int], dtype: str = "bfloat16") -> ModuleOp:
    """`runs` counts the layers of each chunk, in the order in which a micro-batch passes them."""
    built, first = _Decoder(config, layout, seq, dtype), 0
    built.mark(chunk_id=0 if layout.vpp > 1 else None)
    x = built.embedding()
    for place, count in enumerate(runs):
        built.mark(struct_name=None)
        if place:
            x = built.handed_on(x, stage_at(place, layout.pp, layout.v_shape))
            built.mark(chunk_id=place // layout.pp if layout.vpp > 1 else None)
            x = built.residual(x)
        if count:
            built.begin_chunk()
        for index in range(first, first + count):
            x = built.layer(x, index)
        first += count
    built.b.raw("pir.shadow_output", [built.loss(x).value], [], {"output_name": "loss"})
    module = new_module(built.b.ops)
    extend_startup(module.body.block, built.startup.ops)
    fuse(module.body.block, bool(layout.fused_loss))
    return transform(module, SplitContext()) if layout.cp > 1 and layout.fused_attention else module
