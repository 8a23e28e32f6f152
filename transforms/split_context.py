from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.sharding.strategies import space_of
from ..analysis.slots import operand_places, operand_slots, result_slots
from ..analysis.training import maker_of, readers_of
from ..core.diagnostics import PirError, nearest
from ..dialects.dist.placement import REPLICATE, Placement, Shard, TensorDistAttr
from ..dialects.opdef.buffers import is_overwritten
from ..dialects.opdef.calls import call_of, unknown_attribute
from ..dialects.opdef.definition import localizer_of
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, replace_uses, retype, spec_of
from ..dialects.opdef.terms import Term
from ..dialects.pd_op import FlashAttnOp, FullOp
from ..dialects.pir.module import body_ops, clone_module, is_variable
from .dce import remove_unused_ops
from .editing.editor import Editor
from .framework.base import Pass, option
from .propagate import propagate

_KEPT = ("dropout", "is_test", "rng_name", "softmax_scale", "soft_cap", "mask_value")


def is_balanceable(op: Op, ways: int) -> bool:
    if not isinstance(op, FlashAttnOp) or unknown_attribute(op, "causal", "window_size_left", *_KEPT):
        return False
    c = call_of(op)
    is_plain = not c.fixed_seed_offset and not any(result.first_use for result in op.results[1:])
    hides_keys = c.attn_mask is None or c.attn_mask.shape[2] == 1
    return is_plain and hides_keys and c.causal and c.q.shape[1] == c.k.shape[1] > 0 and c.q.shape[1] % (2 * ways) == 0


def _dims_along(op: Op, slot: int, dim: int) -> list[int | None] | None:
    """For an op that treats all positions of one tensor's dimension alike: where each operand and result has those."""
    definition, space = op.definition, space_of(op)
    slots, values = (*space.operands, *space.results), (*operand_slots(op), *result_slots(op))
    if definition.is_reshard:
        return [dim, dim]
    if not op.operand_values or definition.has_effect or op.regions or any(map(is_overwritten, values)):
        return [dim] if isinstance(op, FullOp) and not is_overwritten(op.out) else None
    factor = (slots[slot].dims or "")[dim : dim + 1]
    if (
        factor not in space.splits
        or len(space.sizes[factor]) > 1
        or factor in (*space.rule.exchanged, *space.rule.along)
    ):
        return None
    port, axis = definition.counts_along(space.call) or ("", 0)
    is_counted = any(one.port.name == port and one.dims and one.dims[axis] == factor for one in slots)
    if is_counted or (localizer_of(definition) and not (definition.is_proved_split or definition.is_fused)):
        return None
    return [one.dims.index(factor) if one.dims and factor in one.dims else None for one in slots]


def _dealt_dims(attentions: Sequence[Op]) -> dict[Op, list[int | None]]:
    """The ops that can work on the positions in the ranks' order, from attention outwards in both directions."""
    found: dict[Op, list[int | None]] = {op: [1, 1, 1, *[None] * (len(op.operand_values) - 3), 1] for op in attentions}
    pending = list(attentions)
    while pending:
        op = pending.pop()
        for value, dim in zip((*operand_slots(op), *result_slots(op)), found[op]):
            for other in (maker_of(value), *readers_of(value)) if dim is not None else ():
                if other not in found and not other.definition.is_plumbing and dim is not None:
                    dims = _dims_along(other, [*operand_slots(other), *result_slots(other)].index(value), dim)
                    if dims is not None:
                        found[other] = dims
                        pending.append(other)
    return found


class _Dealer:
    """A rank holds a chunk of the sequence's first half, and then the mirrored chunk of its second half, backwards.

    So each half is split in order, and every rank has equal work under a causal mask.
    """

    def __init__(self, editor: Editor, axis: int, ways: int, placed: Mapping[SSAValue, TensorDistAttr | None]) -> None:
        self.editor, self.axis, self.ways, self.placed = editor, axis, ways, placed
        self.copies: dict[tuple[SSAValue, int | None], SSAValue] = {}

    def spread(self, x: Term, like: SSAValue, dim: int, placement: Placement) -> Term:
        """Only our axis splits `dim` then, if any does."""
        dist = self.placed[like]
        assert dist is not None
        others = tuple(REPLICATE if p is Shard(dim) else p for p in dist.reduced.placements)
        spec = x.spec.with_dist(TensorDistAttr(dist.mesh, others).with_axis(self.axis, placement))
        return Term(x.b, x.b.raw("dist.reshard", [x.value], [spec]).results[0])

    @staticmethod
    def backwards(x: Term, dim: int, count: int) -> Term:
        """The last `count` positions."""
        return x.gather(x.call("arange", x.shape[dim] - 1, x.shape[dim] - 1 - count, -1, dtype="int64"), dim)

    def chunks(self, x: Term, dim: int) -> Term:
        return x.view(*x.shape[:dim], self.ways, -1, *x.shape[dim + 1 :])

    def paired(self, early: Term, late: Term, dim: int) -> Term:
        joined = early.call("concat", [self.chunks(early, dim), self.chunks(late, dim)], dim + 1)
        return joined.view(*early.shape[:dim], -1, *early.shape[dim + 1 :])

    def halves(self, x: Term, dim: int) -> list[Term]:
        parts = self.chunks(x, dim).split_with_num(dim + 1, num=2)
        return [part.view(*x.shape[:dim], -1, *x.shape[dim + 1 :]) for part in parts]

    def joined(self, halves: Sequence[Term], dim: int) -> Term:
        first, second = halves
        return first.call("concat", [first, self.backwards(second, dim, second.shape[dim])], dim)

    def reordered(self, value: SSAValue, has: int | None, wants: int | None, b: Emitter) -> SSAValue:
        """`has` and `wants` are the dimensions that are in the ranks' order."""
        if has != wants and (value, wants) not in self.copies:
            x = Term(b, value)
            if has is not None:
                x = self.joined(self.halves(self.spread(x, value, has, REPLICATE), has), has)
                x = self.spread(x, value, has, Shard(has))
            if wants is not None:
                x, half = self.spread(x, value, wants, REPLICATE), x.shape[wants] // 2
                x = self.paired(x.part(wants, 0, half), self.backwards(x, wants, half), wants)
                x = self.spread(x, value, wants, Shard(wants))
            self.copies[value, wants] = x.value
        return self.copies.get((value, wants), value)

    def attention(self, op: Op, given: Sequence[SSAValue], b: Emitter) -> Term:
        q, k, v = (Term(b, value) for value in op.operand_values[:3])
        kept, reach = {name: op.attr(name) for name in _KEPT}, op.attr("window_size_left")
        mask = (value := op.operand("attn_mask")) and Term(b, value)
        early, late = self.halves(q, 1)
        keys = [self.halves(self.spread(x, like, 1, REPLICATE), 1) for x, like in zip((k, v), given[1:])]
        # A query that sees no key may take the mean of all, so behind a mask none can be left out.
        seen = [self.joined(halves, 1) if mask else halves[0] for halves in keys]
        first = early.flash_attn(*seen, None, mask, causal=True, window_size_left=reach, query_offset=0, **kept)
        seen = [self.joined(halves[::-1], 1) for halves in keys]
        mask = mask and (self.backwards(mask, 3, mask.shape[3]) if mask.shape[3] > 1 else mask)
        second = late.flash_attn(*seen, None, mask, window_size_left=0, window_size_right=reach, query_offset=0, **kept)
        return self.paired(first[0], second[0], 1)

    def run(self, attentions: Sequence[Op]) -> None:
        dims, editor = _dealt_dims(attentions), self.editor
        has = {r: dim for op in dims for r, dim in zip(result_slots(op), dims[op][len(operand_slots(op)) :])}
        outputs: dict[SSAValue, SSAValue] = {}
        for op in (op for op in editor.ops if not op.definition.is_plumbing):
            given = list(operand_slots(op))
            for value, (holder, index), wants in zip(given, operand_places(op), dims.get(op) or [None] * len(given)):
                if has.get(value) != wants:
                    b = editor.after(maker_of(value))
                    holder.set_operand(index, self.reordered(value, has.get(value), wants, b))
            if op in attentions:
                outputs[op.results[0]] = self.attention(op, given, editor.before(op)).value
        for op in attentions:
            replace_uses(op.results[0], outputs[op.results[0]])


@dataclass(frozen=True)
class SplitContext(Pass):
    """Splits the sequence over a mesh axis, so that all ranks have equal work in causal attention.

    Each rank takes an early and a late chunk, and gathers the keys and values. All ops around attention that treat the
    positions alike work in that order too, so usually only ids and labels are dealt out. Inputs and outputs keep the
    order of the text. Run it on a placed forward program, after `--fuse`.
    """

    name = "split-context"
    accepts_scheduled = False

    axis: str = option("cp", "the mesh axis")

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        for op in (op for op in editor.ops if op.role != "forward" or op.regions):
            raise PirError("--split-context needs a forward program without regions", op, "run it before --backward")
        meshes = set(editor.meshes.values())
        mesh = next(iter(meshes), None)
        if mesh is None or any(
            (other.names, other.shape) != (mesh.names, mesh.shape) or self.axis not in other.names for other in meshes
        ):
            hint = nearest(self.axis, mesh.names) if mesh else "run --shard first"
            raise PirError(
                f"the program is not on one kind of mesh with an axis '{self.axis}'", next(iter(editor.ops), None), hint
            )
        axis = mesh.names.index(self.axis)
        attentions = [op for op in editor.ops if is_balanceable(op, mesh.shape[axis])]
        if not attentions:
            message = (
                f"no causal attention has a sequence that {2 * mesh.shape[axis]} divides, and at most a mask of keys"
            )
            raise PirError(message, editor.ops[0], "run --fuse first, or split the inputs in order with shard(1)")
        trial = clone_module(module)
        twins = [result_slots(op) for op in body_ops(trial.body.block) if not op.definition.is_plumbing]
        propagate(trial.body.block)
        own = (result_slots(op) for op in editor.ops if not op.definition.is_plumbing)
        placed = {value: spec_of(twin).dist for pair in zip(own, twins) for value, twin in zip(*pair) if spec_of(twin)}
        for op in (op for op in editor.ops if op.definition.declares and not is_variable(op)):
            # Each rank picks its own positions out of a feed.
            spec = spec_of(op.results[0])
            retype(op.results[0], spec.with_dist(spec.dist and spec.dist.with_axis(axis, REPLICATE)))
        _Dealer(editor, axis, mesh.shape[axis], placed).run(attentions)
        editor.finish()
        remove_unused_ops(module.body.block)
