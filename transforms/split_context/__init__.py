from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import space_of, treats_alike
from ...analysis.slots import operand_places, operand_slots, result_slots
from ...analysis.training import maker_of, readers_of
from ...core.diagnostics import PirError, nearest
from ...dialects.dist.placement import REPLICATE
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of, unknown_attribute
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, retype, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import FlashAttnOp, FullOp
from ...dialects.pd_op.attention import numbers_queries_apart
from ...dialects.pir.module import body_ops, clone_module, is_variable
from ..dce import remove_unused_ops
from ..editing.editor import Editor
from ..framework.base import Pass, option
from ..propagate import propagate
from .order import KEPT, Order


def is_balanceable(op: Op, ways: int) -> bool:
    if not isinstance(op, FlashAttnOp) or unknown_attribute(op, "causal", "window_size_left", *KEPT):
        return False
    c = call_of(op)
    is_plain = not c.fixed_seed_offset and not any(result.first_use for result in op.results[1:])
    hides_keys = c.attn_mask is None or c.attn_mask.shape[2] == 1 or numbers_queries_apart(c)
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
    if not treats_alike(op, factor):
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
    def __init__(self, editor: Editor, order: Order) -> None:
        self.editor, self.order = editor, order
        self.copies: dict[tuple[SSAValue, int | None], SSAValue] = {}

    def reordered(self, value: SSAValue, has: int | None, wants: int | None, b: Emitter) -> SSAValue:
        """`has` and `wants` are the dimensions that are in the ranks' order."""
        if has != wants and (value, wants) not in self.copies:
            x = Term(b, value) if has is None else self.order.in_text_order(Term(b, value), value, has)
            self.copies[value, wants] = (x if wants is None else self.order.dealt(x, value, wants)).value
        return self.copies.get((value, wants), value)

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
                outputs[op.results[0]] = self.order.attention(op, given, editor.before(op)).value
        for op in attentions:
            replace_uses(op.results[0], outputs[op.results[0]])


@dataclass(frozen=True)
class SplitContext(Pass):
    """Splits the sequence over a mesh axis, so that all ranks have equal work in causal attention.

    Each rank takes an early and a late chunk. It gathers the keys and values in two groups of heads, and `--overlap`
    hides one. Under a window, it gets only those that it sees, from its neighbours. All ops around attention that treat
    the positions alike work in that order too, so usually only ids and labels are dealt out. Inputs and outputs keep
    the order of the text. Run it on a placed forward program, after `--fuse`.
    """

    name = "split-context"
    accepts_scheduled = False

    axis: str = option("cp", "the mesh axis")
    strict: bool = option(True, "refuse a program without causal attention, which is otherwise left as it is")

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        if not self.strict and not any(isinstance(op, FlashAttnOp) for op in editor.ops):
            return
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
        if not attentions and not self.strict:
            return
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
        _Dealer(editor, Order(axis, mesh.shape[axis], placed)).run(attentions)
        editor.finish()
        remove_unused_ops(module.body.block)
