"""A model that is given as a forward program. Its products take turns at being split by columns and by rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, UsageError
from ...dialects.dist.placement import REPLICATE, Placement, Shard
from ...dialects.dist.tensors import DYNAMIC
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import CastOp, EmbeddingOp, FlashAttnOp, MatmulOp, ReshapeOp, TransposeOp
from ...dialects.pir import ExpertFfnOp, LinearCrossEntropyOp
from ...dialects.pir.module import body_ops, clone_module, is_variable, is_weight, layout_of, name_of, programs_of
from ...transforms.framework.base import Pass
from ...transforms.framework.driver import transform
from ...transforms.fuse import Fuse
from ...transforms.propagate import propagate
from ...transforms.recompute.segments import layer_spans, marked_spans
from ...transforms.set_shapes import set_shapes
from ...transforms.shard import apply_plan, strip_placements
from ...transforms.shard.plans import Plan, tensor_names
from ...transforms.split_context import SplitContext, is_balanceable
from ...transforms.split_stages import SplitStages
from .layout import Layout
from .model import Model
from .sampling import layers_of

# The forward ops that can be lowered in the time that a search may take.
_OPS_IN_A_SEARCH = 20_000


def _feeds(ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if op.definition.declares and not is_variable(op) and layout_of(op).ndim]


def _weight_behind(value: SSAValue) -> Op | None:
    maker = producer(value)
    if isinstance(maker, CastOp | ReshapeOp | TransposeOp):
        return _weight_behind(maker.operand_values[0])
    return maker if is_weight(maker) else None


def _is_worth_splitting(shape: Sequence[int]) -> bool:
    """Not the few columns that a router or a classifier has."""
    return len(shape) == 2 and (min(shape) >= 256 or 32 * min(shape) > max(shape))


def _alternating(ops: Sequence[Op], given: Mapping[str, str] = {}) -> dict[Op, str]:
    """Megatron's plan: a product that reads the result of a `colwise` one is `rowwise`, and so is a vocabulary.

    `given` has the styles of some weights.
    """
    styles, split = dict[Op, str](), set[SSAValue]()
    for op in ops:
        is_split = not split.isdisjoint(op.operand_values)
        weight = (
            producer(op.operand_values[1]) if isinstance(op, MatmulOp | LinearCrossEntropyOp | EmbeddingOp) else None
        )
        if weight and is_weight(weight):
            usual = "rowwise" if is_split or isinstance(op, EmbeddingOp) else "colwise"
            style = given.get(name_of(weight), usual if _is_worth_splitting(layout_of(weight).shape) else "replicate")
            styles |= {} if style == "replicate" else {op: style}
            is_split = style == "colwise"
        if is_split and not isinstance(op, ExpertFfnOp):
            split.update(op.results)
    return styles


class Program(Model):
    # The model's own tensor-parallel plan, by the names of its weights.
    own_styles: Mapping[str, str] = {}

    def __init__(self, module: ModuleOp, seq: int | None, cluster: Cluster, global_batch: int, optimizer: Pass) -> None:
        super().__init__(cluster, global_batch, optimizer)
        # For each kind of split, the placements along `tp` that each weight has got.
        self._followers: dict[object, dict[str, Placement]] = {}
        if programs_of(module) or any(op.role != "forward" for op in body_ops(module.body.block)):
            raise PirError("planning needs a forward program, but this one has a backward pass or is lowered")
        self.module = clone_module(module)
        strip_placements(self.module.body.block)
        shapes = [layout_of(op).shape for op in _feeds(body_ops(self.module.body.block))]
        if not shapes:
            raise PirError("the program has no input with a batch")
        outputs = [op for op in body_ops(self.module.body.block) if op.definition.publishes]
        if not any(layout_of(op).size == 1 for op in outputs):
            raise PirError("the program has no loss to train", hint="give it a scalar output named loss")
        # It is DYNAMIC where the search may choose it.
        self.batch = shapes[0][0]
        self.has_free_rows = self.batch == DYNAMIC
        self.seq = seq or next((shape[1] for shape in shapes if len(shape) > 1 and shape[1] != DYNAMIC), None)
        if seq and not any(shape[1:2] in ((seq,), (DYNAMIC,)) for shape in shapes):
            raise UsageError(f"the program's inputs have no sequence of {seq}", hint="leave --seq out")
        ops = body_ops(self._fused(self.fewest_rows(), Layout(), is_sample=True).body.block)
        self.styles, self.fused_layers = Counter(self._styles(ops).values()), layers_of(ops)
        self.layers = len(marked_spans(ops) or layer_spans(ops)) or max(self.styles["colwise"], 1)
        self.has_layers, self.budget = bool(marked_spans(ops) or layer_spans(ops)), max(_OPS_IN_A_SEARCH // len(ops), 3)
        self.budget = min(self.budget, 40)
        self.experts = {spec_of(op.up).shape[0] for op in ops if isinstance(op, ExpertFfnOp)}
        self.has_sequence = any(spec_of(op.results[0]).shape[1:-1] == (self.seq,) for op in _alternating(ops))
        self.heads = math.gcd(*(spec_of(op.k).shape[2] for op in ops if isinstance(op, FlashAttnOp)))
        self.tokens = self.seq if seq or self.has_sequence else None

    def fewest_rows(self) -> int:
        return 1 if self.batch == DYNAMIC else self.batch

    def _styles(self, ops: Sequence[Op]) -> dict[Op, str]:
        return _alternating(ops, self.own_styles)

    def _with_rows(self, batch: int, is_sample: bool) -> ModuleOp:
        module = clone_module(self.module)
        shapes = {name_of(op): layout_of(op).shape for op in _feeds(body_ops(module.body.block))}
        sizes = (batch if self.batch == DYNAMIC else self.batch, self.seq or DYNAMIC, *[DYNAMIC] * 16)
        dynamic = {name: shape for name, shape in shapes.items() if DYNAMIC in shape}
        fixed = {
            n: [size if own == DYNAMIC else own for own, size in zip(shape, sizes)] for n, shape in dynamic.items()
        }
        for name in (name for name, shape in fixed.items() if DYNAMIC in shape):
            raise PirError(f"'{name}' has a dynamic size", hint="give --seq, or fix it with pir-opt --set-shapes")
        if fixed:
            set_shapes(module, fixed)
        return module

    def _fused(self, batch: int, layout: Layout, is_sample: bool) -> ModuleOp:
        return transform(
            self._with_rows(batch, is_sample),
            Fuse(attention=bool(layout.fused_attention), loss=bool(layout.fused_loss)),
        )

    def objection(self, layout: Layout) -> str | None:
        if self.batch not in (DYNAMIC, layout.dp * layout.micro_batch):
            return f"dp times micro-batch is not the program's batch of {self.batch}"
        if layout.tp > 1 and not self.styles:
            return "the program has no product with a weight for tp to split"
        if self.heads > 1 and self.heads % layout.tp:
            return f"tp does not divide the {self.heads} heads of keys"
        if layout.cp > 1 and (not self.has_sequence or (self.seq or 1) % layout.cp):
            return "cp needs a sequence that it divides"
        if layout.sp and layout.tp > 1 and not self.has_sequence:
            return "sp needs a sequence"
        if layout.ep > 1 and (not self.experts or any(count % layout.ep for count in self.experts)):
            return "ep does not divide the experts"
        if layout.recompute != "none" and not self.has_layers:
            return "the program has no repeated layers or marked segments to recompute"
        return None

    def _plan(self, ops: Sequence[Op], layout: Layout) -> Plan:
        def placed(**given: Any) -> Any:
            return tuple(given.get(axis, REPLICATE) for axis in layout.mesh.names)

        tensors: dict[str, Any] = {}
        feeds, rows = _feeds(ops), {"dp": Shard(0), "ep": Shard(0)}
        seq = next((layout_of(op).shape[1] for op in feeds if layout_of(op).ndim > 1), None)
        for op in (op for op in feeds if layout_of(op).shape[0] == layout_of(feeds[0]).shape[0]):
            has_sequence = layout_of(op).shape[1:2] == (seq,)
            tensors[name_of(op)] = placed(**rows, cp=Shard(1) if has_sequence else REPLICATE)
        names = {value: name for name, ((_, value), *_) in tensor_names(ops).items()}
        for op, style in self._styles(ops).items() if layout.tp > 1 else ():
            tensors[name_of(producer(op.operand_values[1]))] = placed(tp=style)
            if layout.sp and style == "rowwise" and spec_of(op.results[0]).shape[1:-1] == (seq,):
                tensors[names[op.results[0]]] = placed(**rows, cp=Shard(1), tp=Shard(1))
        for op in (op for op in ops if isinstance(op, ExpertFfnOp)):
            for value, style in ((op.up, "colwise"), (op.down, "rowwise")):
                if value and (weight := _weight_behind(value)):
                    tensors[name_of(weight)] = placed(
                        ep=Shard(0), tp=style if layout_of(weight).ndim == 3 else REPLICATE
                    )
        return Plan([layout.mesh], tensors)

    def _pinned(self, module: ModuleOp, plan: Plan, layout: Layout) -> Plan:
        """Also places the other weights, such as biases, as their users want. Programs of any shape then agree."""
        names = [
            name_of(op) for op in body_ops(module.body.block) if is_variable(op) and name_of(op) not in plan.tensors
        ]
        known = self._followers.setdefault((layout.tp, layout.sp, layout.ep), {})
        if layout.tp > 1 and not known.keys() >= set(names):
            trial = clone_module(module).body.block
            apply_plan(trial, plan)
            propagate(trial)
            for op in (op for op in body_ops(trial) if is_variable(op)):
                known.setdefault(
                    name_of(op), layout_of(op).placed.reduced.placements[-1] if is_weight(op) else REPLICATE
                )
        others = (REPLICATE,) * (layout.mesh.ndim - 1)
        return Plan(plan.stages, {name: (*others, known.get(name, REPLICATE)) for name in names} | plan.tensors)

    @staticmethod
    def mark_segments(module: ModuleOp, layout: Layout) -> None:
        ops = body_ops(module.body.block)
        spans = {} if layout.recompute == "none" else marked_spans(ops) or layer_spans(ops)
        segments = {op: number for number, (first, last) in spans.items() for op in ops[first : last + 1]}
        for op in ops:
            op.set_attr("fwd_recompute_id", None if op.definition.declares else segments.get(op))

    def placed(self, module: ModuleOp, layout: Layout) -> ModuleOp:
        """Takes a fused program, and uses it up."""
        block = module.body.block
        apply_plan(block, self._pinned(module, self._plan(body_ops(block), layout), layout))
        self.mark_segments(module, layout)
        ops = body_ops(block)
        passes: list[Pass] = (
            [SplitContext()] if layout.cp > 1 and any(is_balanceable(op, layout.cp) for op in ops) else []
        )
        if layout.pp > 1:
            runs = ",".join(map(str, self.runs(layout))) if self.stand_ins else None
            passes.append(SplitStages(stages=layout.pp, chunks=layout.vpp, layers=runs, v_shape=layout.v_shape))
        return transform(module, *passes) if passes else module

    def forward(self, layout: Layout, is_sample: bool = False) -> ModuleOp:
        return self.placed(self._fused(layout.dp * layout.micro_batch, layout, is_sample), layout)
