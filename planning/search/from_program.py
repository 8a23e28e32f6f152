"""A model that is given as a forward program. Its products take turns at being split by columns and by rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, UsageError, without_warnings
from ...dialects.dist.placement import REPLICATE, Shard
from ...dialects.dist.tensors import DYNAMIC
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import CastOp, EmbeddingOp, MatmulOp, ReshapeOp, TransposeOp
from ...dialects.pir import ExpertFfnOp, LinearCrossEntropyOp
from ...dialects.pir.module import body_ops, clone_module, is_variable, is_weight, layout_of, name_of, programs_of
from ...transforms.backward import Backward
from ...transforms.framework.driver import transform
from ...transforms.fuse import Fuse
from ...transforms.master_weights import MasterWeights
from ...transforms.recompute.segments import layer_spans, marked_spans
from ...transforms.set_shapes import set_shapes
from ...transforms.shard import apply_plan, strip_placements
from ...transforms.shard.plans import Plan, tensor_names
from ...transforms.split_stages import SplitStages
from .layout import Layout
from .model import Model
from .sketch import Sketch, tallies
from .training import TRAINING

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


def _styles(ops: Sequence[Op]) -> dict[Op, str]:
    """Megatron's plan: a product that reads the result of a `colwise` one is `rowwise`, and so is a vocabulary."""
    styles, split = dict[Op, str](), set[SSAValue]()
    for op in ops:
        is_split = not split.isdisjoint(op.operand_values)
        weight = (
            producer(op.operand_values[1]) if isinstance(op, MatmulOp | LinearCrossEntropyOp | EmbeddingOp) else None
        )
        if weight and is_weight(weight) and _is_worth_splitting(layout_of(weight).shape):
            styles[op] = "rowwise" if is_split or isinstance(op, EmbeddingOp) else "colwise"
            is_split = styles[op] == "colwise"
        if is_split and not isinstance(op, ExpertFfnOp):
            split.update(op.results)
    return styles


class Program(Model):
    def __init__(self, module: ModuleOp, seq: int | None, cluster: Cluster, global_batch: int) -> None:
        super().__init__(cluster, global_batch)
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
        self.seq = seq or next((shape[1] for shape in shapes if len(shape) > 1 and shape[1] != DYNAMIC), None)
        if seq and not any(shape[1:2] in ((seq,), (DYNAMIC,)) for shape in shapes):
            raise UsageError(f"the program's inputs have no sequence of {seq}", hint="leave --seq out")
        ops = body_ops(self._forward(1, Layout()).body.block)
        self.styles = Counter(_styles(ops).values())
        self.layers = len(marked_spans(ops) or layer_spans(ops)) or max(self.styles["colwise"], 1)
        self.has_layers, self.budget = bool(marked_spans(ops) or layer_spans(ops)), max(_OPS_IN_A_SEARCH // len(ops), 3)
        self.budget = min(self.budget, 40)
        self.experts = {spec_of(op.up).shape[0] for op in ops if isinstance(op, ExpertFfnOp)}
        self.has_sequence = any(spec_of(op.results[0]).shape[1:-1] == (self.seq,) for op in _styles(ops))
        self.tokens = self.seq if seq or self.has_sequence else None

    def _forward(self, batch: int, layout: Layout) -> ModuleOp:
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
        return transform(module, Fuse(attention=bool(layout.fused_attention), loss=bool(layout.fused_loss)))

    def objection(self, layout: Layout) -> str | None:
        if self.batch not in (DYNAMIC, layout.dp * layout.micro_batch):
            return f"dp times micro-batch is not the program's batch of {self.batch}"
        if layout.tp > 1 and not self.styles:
            return "the program has no product with a weight for tp to split"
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
        for op in (op for op in feeds if layout_of(op).shape[0] == layout_of(feeds[0]).shape[0]):
            has_sequence = layout_of(op).shape[1:2] == (self.seq,)
            tensors[name_of(op)] = placed(**rows, cp=Shard(1) if has_sequence else REPLICATE)
        names = {value: name for name, ((_, value), *_) in tensor_names(ops).items()}
        for op, style in _styles(ops).items() if layout.tp > 1 else ():
            tensors[name_of(producer(op.operand_values[1]))] = placed(tp=style)
            if layout.sp and style == "rowwise" and spec_of(op.results[0]).shape[1:-1] == (self.seq,):
                tensors[names[op.results[0]]] = placed(**rows, cp=Shard(1), tp=Shard(1))
        for op in (op for op in ops if isinstance(op, ExpertFfnOp)):
            for value, style in ((op.up, "colwise"), (op.down, "rowwise")):
                if value and (weight := _weight_behind(value)):
                    tensors[name_of(weight)] = placed(
                        ep=Shard(0), tp=style if layout_of(weight).ndim == 3 else REPLICATE
                    )
        return Plan([layout.mesh], tensors)

    def step(self, layout: Layout) -> ModuleOp:
        module = self._forward(layout.dp * layout.micro_batch, layout)
        block = module.body.block
        apply_plan(block, self._plan(body_ops(block), layout))
        ops = body_ops(block)
        spans = {} if layout.recompute == "none" else marked_spans(ops) or layer_spans(ops)
        segments = {op: number for number, (first, last) in spans.items() for op in ops[first : last + 1]}
        for op in ops:
            op.set_attr("fwd_recompute_id", None if op.definition.declares else segments.get(op))
        stages = [SplitStages(stages=layout.pp, chunks=layout.vpp)] if layout.pp > 1 else []
        return transform(module, *stages, *TRAINING, MasterWeights())

    def new_sketch(self, layout: Layout) -> Sketch:
        forward = self._forward(1, layout)
        ops, batch = body_ops(forward.body.block), 1 if self.batch == DYNAMIC else self.batch
        with without_warnings():
            step = transform(forward, Backward(), *TRAINING[1:], MasterWeights())
        whole = tallies(step, self.cluster, bool(layout.compiled), lambda op: op.role.replace("backward", "forward"))[
            "forward"
        ]
        is_shared = {"weights", "tensors", "experts", "forward launches", "backward launches"}
        layer = Counter({key: n / self.layers / (1 if key in is_shared else batch) for key, n in whole.items()})
        widths = [spec_of(op.results[0]).size for op, style in _styles(ops).items() if style == "rowwise"]
        return Sketch(self.cluster, 2 * max(widths, default=0) / batch, layer, Counter(), Counter())
