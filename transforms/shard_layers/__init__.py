from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.layers import repeated_layers
from ...analysis.training import batch_feeds, maker_of, readers_of
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import MAX_RANKS, Mesh
from ...dialects.dist.placement import OPEN, REPLICATE, Placement, Shard, TensorDistAttr
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, retype, spec_of
from ...dialects.pd_op import AddOp, CastOp, EmbeddingOp, ExpandOp, ReshapeOp, TakeAlongAxisOp
from ...dialects.pir import LinearCrossEntropyOp
from ...dialects.pir.module import body_ops, is_variable, is_weight, layout_of, meshes_in, name_of
from ...dialects.pir.routed import RoutedOp
from ..canonicalize import FoldReshapes, RemoveIdentityOp
from ..dce import remove_unused_ops
from ..editing.editor import Editor, redirect
from ..editing.meshes import stage_mesh
from ..editing.normal_form import normalize
from ..framework.base import Pass, option
from ..framework.patterns import rewrite_block
from ..shard import apply_plan, strip_placements
from ..shard.plans import Plan
from ..unpad import PLACES
from .styles import matrix_of, megatron_styles, weight_behind
from .tokens import UnflattenTokens


def _along(mesh: Mesh, **given: Placement | str) -> tuple:
    """A placement for each axis of the mesh. The axes that are not given replicate."""
    return tuple(given.get(axis, REPLICATE) for axis in mesh.names)


def _bias_after(matmul: Op) -> Op | None:
    if isinstance(matmul, LinearCrossEntropyOp):
        bias = matmul.operand("bias")
        return bias and weight_behind(bias)
    width = spec_of(matmul.results[0]).shape[-1:]
    for reader in readers_of(matmul.results[0]):
        if isinstance(reader, AddOp) and spec_of(reader.y).shape == width and is_weight(producer(reader.y)):
            return producer(reader.y)
    return None


def _plan(ops: Sequence[Op], mesh: Mesh, styles: Mapping[Op, str]) -> Plan:
    """Every input and variable gets its placement here, so programs for other shapes hold the weights alike."""
    tensors = {name_of(op): _along(mesh) for op in ops if is_variable(op)}
    feeds = batch_feeds(ops)
    rows = layout_of(feeds[0]).shape[0]
    lengths = [layout_of(feed).shape[1] for feed in feeds if layout_of(feed).ndim > 1]
    for feed in feeds:
        shape = layout_of(feed).shape
        if shape[0] != rows and not feed.flag("is_stacked"):
            continue
        positions = REPLICATE
        if shape[1:2] == tuple(lengths[:1]) and lengths:
            positions = Shard(1)
        tensors[name_of(feed)] = _along(mesh, dp=Shard(0), ep=Shard(0), cp=positions)
    for op, style in styles.items():
        weight = matrix_of(op)
        assert weight is not None
        tensors[name_of(weight)] = _along(mesh, tp=style)
        if style == "colwise" and (bias := _bias_after(op)) and layout_of(bias).ndim == 1:
            tensors[name_of(bias)] = _along(mesh, tp=style)
    for op in ops:
        if not isinstance(op, RoutedOp):
            continue
        for operand, style in zip(op.operand_values[2:], ("colwise", "rowwise", "colwise")):
            if weight := weight_behind(operand):
                tensors[name_of(weight)] = _along(mesh, ep=Shard(0), tp=style)
    return Plan([mesh], tensors)


def _resharded(b: Emitter, value: SSAValue, dist: TensorDistAttr, **attrs: object) -> SSAValue:
    return b.raw("dist.reshard", [value], [spec_of(value).with_dist(dist)], attrs).results[0]


class _Activations:
    """Places what enters and leaves each tensor-parallel pair of matmuls, as Megatron does."""

    def __init__(self, block: Block, mesh: Mesh, splits_sequence: bool) -> None:
        self.editor = Editor(block)
        self.splits_sequence = splits_sequence
        feeds = [feed for feed in batch_feeds(self.editor.ops) if layout_of(feed).ndim > 1]
        # After `--unpad`, the tokens have the shape of an input that says where they come from.
        packed = [feed for feed in feeds if name_of(feed).startswith(PLACES)]
        self.rows_and_positions = {layout_of(feed).shape[:2] for feed in packed or feeds[:1]}
        tokens = {"dp": Shard(0), "ep": Shard(0), "cp": Shard(1)}
        # A pair of matmuls takes all positions. Between the pairs, sequence parallelism splits them.
        self.gathered = TensorDistAttr(mesh, _along(mesh, **tokens))
        self.residual = self.gathered
        if splits_sequence:
            self.residual = TensorDistAttr(mesh, _along(mesh, **tokens, tp=Shard(1)))

    def _is_stream(self, value: SSAValue) -> bool:
        """Whether the value has a vector for each token."""
        spec = spec_of(value)
        return spec.ndim == 3 and spec.shape[:2] in self.rows_and_positions and not is_overwritten(value)

    def gather_inputs(self, readers: Sequence[Op], head: Op) -> None:
        """All readers of one input share its gather. Backward comes to the head at once, so that one is kept."""
        by_input: dict[SSAValue, list[Op]] = {}
        for op in readers:
            by_input.setdefault(op.operand_values[0], []).append(op)
        for value, own in by_input.items():
            if not self._is_stream(value):
                continue
            first = min(own, key=self.editor.position.__getitem__)
            b = self.editor.before(first)
            is_dropped = self.splits_sequence and head not in own
            split = _resharded(b, value, self.residual)
            whole = _resharded(b, split, self.gathered, regather=is_dropped or None)
            for op in own:
                op.set_operand(0, whole)

    def reduce_result(self, op: Op) -> None:
        value = op.results[0]
        if self._is_stream(value):
            redirect(value, _resharded(self.editor.after(op), value, self.residual), lambda _: True)

    def place_between_layers(self) -> None:
        """A pipeline may be cut there, and it can only scatter a tensor whose placement it knows."""
        layer_of = repeated_layers(self.editor.ops)
        for op in self.editor.ops:
            if not isinstance(op, AddOp) or not self._is_stream(op.out) or not spec_of(op.out).is_float:
                continue
            layer = layer_of(op.attr("struct_name", ""))
            if any(layer_of(reader.attr("struct_name", "")) != layer for reader in readers_of(op.out)):
                retype(op.out, spec_of(op.out).with_dist(self.residual))


def _entry_of(experts: Op) -> Op:
    """The first of the ops that repeat each token for the experts that it goes to."""
    op = experts
    while isinstance(maker := maker_of(op.operand_values[0]), ExpandOp | ReshapeOp | CastOp):
        op = maker
    return op


def _place_activations(block: Block, mesh: Mesh, splits_sequence: bool) -> None:
    activations = _Activations(block, mesh, splits_sequence)
    ops = activations.editor.ops
    styles = megatron_styles(ops)
    entries = [op for op, style in styles.items() if style == "colwise" and not isinstance(op, EmbeddingOp)]
    entries += [_entry_of(op) for op in ops if isinstance(op, RoutedOp)]
    activations.place_between_layers()
    for op, style in styles.items():
        if style == "rowwise":
            activations.reduce_result(op)
    matmuls = [op for op in ops if op.definition.is_product]
    if matmuls:
        activations.gather_inputs(entries, head=matmuls[-1])
    activations.editor.finish()


def _split_repacked_slots(block: Block, mesh: Mesh) -> None:
    """Where `--unpad` goes on with fewer positions, as for the head, context parallelism splits those anew."""
    editor = Editor(block)
    slots = {layout_of(feed).shape for feed in batch_feeds(editor.ops) if name_of(feed).startswith(PLACES)}
    whole = TensorDistAttr(mesh, _along(mesh, dp=Shard(0), ep=Shard(0), tp=OPEN))
    split = TensorDistAttr(mesh, _along(mesh, dp=Shard(0), ep=Shard(0), cp=Shard(1), tp=OPEN))
    for op in editor.ops:
        if isinstance(op, TakeAlongAxisOp) and op.axis == 1 and spec_of(op.out).is_float:
            before = spec_of(op.arr).shape[:2]
            after = spec_of(op.out).shape[:2]
            if before != after and {before, after} <= slots:
                op.set_operand(0, _resharded(editor.before(op), op.arr, whole))
                redirect(op.out, _resharded(editor.after(op), op.out, split), lambda _: True)
    editor.finish()


def _unflatten_tokens(block: Block) -> None:
    shapes = [layout_of(feed).shape for feed in batch_feeds(normalize(block))]
    if rewrite_block(block, [UnflattenTokens({shape[:2] for shape in shapes if len(shape) > 1})]):
        remove_unused_ops(block)
        while rewrite_block(block, [FoldReshapes(), RemoveIdentityOp()]):
            remove_unused_ops(block)


@dataclass(frozen=True)
class ShardLayers(Pass):
    """Places any forward program as Megatron would, for given degrees of parallelism.

    The inputs' rows are split over `dp`, their positions over `cp`, and experts over `ep`. Over `tp`, the matmuls with
    weights take turns at being split by columns and by rows, unless a weight's `tp_style` says colwise, rowwise or
    replicate. With `sp`, the sequence is split between such pairs, and their gathers are marked for `--regather`. The
    result takes the place of any placements that the program had. Run it after `--fuse`.
    """

    name = "shard-layers"
    accepts_scheduled = False

    dp: int = option(1, "the data-parallel degree")
    tp: int = option(1, "the tensor-parallel degree")
    cp: int = option(1, "the context-parallel degree")
    ep: int = option(1, "the expert-parallel degree, which divides dp")
    sp: bool = option(False, "split the sequence over tp between the pairs of matmuls")

    def __post_init__(self) -> None:
        self.check(min(self.dp, self.tp, self.cp, self.ep) > 0, "every degree starts at 1")
        self.check(self.dp % self.ep == 0, "ep does not divide dp")
        self.check(self.dp * self.tp * self.cp <= MAX_RANKS, f"there can be at most {MAX_RANKS} ranks")

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        ops = body_ops(block)
        for op in ops:
            if op.role != "forward":
                raise PirError("--shard-layers needs a forward program", op, "run it before --backward")
        if not batch_feeds(ops):
            raise PirError("the program has no input with a batch", next(iter(ops), None))
        if meshes_in(ops):
            strip_placements(block)
        mesh = stage_mesh(self.dp, self.ep, self.cp, self.tp)
        styles: dict[Op, str] = {}
        if self.tp > 1 or self.cp > 1:
            _unflatten_tokens(block)
        if self.tp > 1:
            styles = megatron_styles(body_ops(block))
        apply_plan(block, _plan(body_ops(block), mesh, styles))
        if self.tp > 1:
            _place_activations(block, mesh, self.sp)
        if self.cp > 1:
            _split_repacked_slots(block, mesh)
