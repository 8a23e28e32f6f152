from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...analysis.slots import result_slots
from ...analysis.training import batch_feeds
from ...core.diagnostics import PirError, require
from ...core.sizes import Symbol, divides, example, size_of
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.calls import flops_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import clone_module, meshes_in, new_module, set_body, without_dead_ops
from ..cse import merge_equal_ops
from ..editing.normal_form import normalize
from ..framework.base import Pass, option
from .liveness import Liveness
from .packing import Packer
from .positions import Masks

PLACES = "live_places_"
SLOTS = "slots"


def _prepared(block: Block) -> list[Op]:
    normalize(block)
    # The layers then share their masks, and so their live positions.
    merge_equal_ops(block)
    return normalize(block)


def _batch_first(ops: Sequence[Op], liveness: Liveness) -> list[Op]:
    """The labels decide what the first layer computes, but a model reads them last."""
    early: set[Op] = set()
    pending = [getattr(atom, name, None) for atom in liveness.order for name in ("value", "indices", "mask")]
    while pending:
        value = pending.pop()
        if value is not None and value.owner not in early:
            early.add(value.owner)
            pending += value.owner.operand_values
    for op in early:
        # They now stand before the first layer, which a pipeline must not take for a later one.
        op.set_attr("struct_name", None)
    return [*(op for op in ops if op in early), *(op for op in ops if op not in early)]


@dataclass
class LiveSets:
    """What `--unpad` would do to a program."""

    # A program that yields the mask of each set, as `0`, `1` and so on, from the batch alone.
    masks: ModuleOp
    # The FLOPs that one live position of each set costs.
    costs: list[float]
    # Whether no tensor with a vector for each position is left padded, so that padding costs next to nothing.
    is_complete: bool


def _works_on_padding(op: Op, liveness: Liveness, tokens: int) -> bool:
    if not op.definition.is_product or op in liveness.packed or op.results[0] not in liveness.learnt:
        return False
    spec = spec_of(op.results[0])
    # One row of position embeddings serves all rows, and costs little.
    is_shared = op.definition.looks_up and spec.shape[0] == 1
    return example(spec.size) >= tokens and not is_shared


def live_sets(fused: ModuleOp, attention: str) -> LiveSets:
    ops = _prepared(clone_module(fused).body.block)
    liveness = Liveness(ops, attention)
    b = Emitter()
    masks = Masks(b, liveness.rows, liveness.order)
    costs = dict.fromkeys(liveness.sets, 0.0)
    for op, packed in liveness.packed.items():
        costs[packed.positions] += flops_of(op) / example(masks.of(packed.positions).spec.size)
    for number, positions in enumerate(liveness.sets):
        b.raw("pir.shadow_output", [masks.of(positions).value], [], {"output_name": str(number)})
    tokens = min((example(masks.of(positions).spec.size) for positions in liveness.sets), default=0)
    is_complete = not any(_works_on_padding(op, liveness, tokens) for op in ops)
    given = [op for op in ops if op.definition.is_plumbing or liveness.given.issuperset(result_slots(op) or [None])]
    module = new_module([*given, *b.ops])
    needed = set(b.ops)
    for op in reversed([*given, *b.ops]):
        if op in needed:
            needed.update(map(producer, op.operand_values))
    set_body(module.body.block, [op for op in (*given, *b.ops) if op in needed])
    return LiveSets(clone_module(module), list(costs.values()), is_complete)


@dataclass(frozen=True)
class Unpad(Pass):
    """Runs each op that treats all positions alike on the live positions alone, packed into one row for each rank.

    A position is live if a counted label or an output reads it, or a live query sees it. Attention gets the rows as
    segments, and any other op its padded tensor back. So the numbers do not change. Run it after `--fuse`, and before
    `--shard-layers`.

    By itself it keeps a slot for every position, and sorts the live ones to the front. With `fed`, the inputs
    `live_places_0` and so on say which position each slot has, as the host works them out for `parallelize`.
    """

    name = "unpad"
    accepts_scheduled = False

    ranks: int = option(1, "the data-parallel degree")
    attention: str = option(
        "all", "which attention is packed too: all, none, or masked for that with a mask and no dropout"
    )
    fed: bool = option(False, "take the slots' positions from inputs, whose lengths are symbols")
    multiple: int = option(1, "what the count of a rank's slots is a multiple of")

    def __post_init__(self) -> None:
        self.check(self.ranks > 0 and self.multiple > 0, "ranks and multiple start at 1")
        self.check(self.attention in ("all", "masked", "none"), "attention is all, masked or none")

    def _places(self, mask: Term, number: int) -> Term:
        tokens = mask.shape[1]
        require(divides(self.multiple, tokens), f"a rank's {tokens} positions are no multiple of {self.multiple}")
        if not self.fed:
            return mask.logical_not().to("int32").argsort(axis=1, stable=True)[1]
        slots = size_of(Symbol(f"{SLOTS}{number}", example=example(tokens) // self.multiple))
        spec = Spec((self.ranks, self.multiple * slots), "int64")
        attrs = {"name": f"{PLACES}{number}", "is_stacked": True}
        return Term(mask.b, mask.b.raw("pd_op.data", [], [spec], attrs).results[0])

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        ops = _prepared(block)
        if found := next((op for op in ops if op.role != "forward"), None):
            raise PirError("--unpad needs a forward program", found, "run it before --backward")
        if not batch_feeds(ops):
            return
        if meshes_in(ops):
            raise PirError("--unpad needs a program without placements", ops[0], "run it before --shard-layers")
        liveness = Liveness(ops, self.attention)
        if not divides(self.ranks, liveness.rows):
            raise PirError(f"{self.ranks} ranks do not divide the {liveness.rows} rows", batch_feeds(ops)[0])
        packed = Packer(liveness, self.ranks, self._places).run(_batch_first(ops, liveness))
        set_body(block, without_dead_ops(packed))
