from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.training import batch_feeds
from ...core.diagnostics import PirError, require
from ...core.sizes import Symbol, divides, example, size_of
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir.module import body_ops, meshes_in, set_body, without_dead_ops
from ..cse import merge_equal_ops
from ..editing.normal_form import normalize
from ..framework.base import Pass, option
from ..framework.patterns import LoweringRewriter, rewrite_block
from .folding import FOLDING_PATTERNS
from .liveness import Liveness
from .packing import packing_patterns
from .slots import Packing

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
    pending = [producer(value) for atom in liveness.order for value in atom.tensors]
    while pending:
        op = pending.pop()
        if op not in early:
            early.add(op)
            pending += map(producer, op.operand_values)
    for op in early:
        # They now stand before the first layer, which a pipeline must not take for a later one.
        op.set_attr("struct_name", None)
    return [*(op for op in ops if op in early), *(op for op in ops if op not in early)]


@dataclass(frozen=True)
class Unpad(Pass):
    """Runs each op that treats all positions alike on the live positions alone, packed into one row for each rank.

    A position is live if a counted label or an output reads it, or a live query sees it. Attention gets the rows as
    segments, and any other op its padded tensor back. So the numbers do not change, which `pir-check --prove` shows.
    Run it after `--fuse`, and before `--shard-layers`.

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
    live: str = option("", "with fed, fix the slots of each set at a percentage of its positions, as in 46,39")

    def __post_init__(self) -> None:
        self.check(self.ranks > 0 and self.multiple > 0, "ranks and multiple start at 1")
        self.check(self.attention in ("all", "masked", "none"), "attention is all, masked or none")
        are_percentages = all(word.isdecimal() and int(word) <= 100 for word in self.live.split(","))
        self.check(not self.live or are_percentages, "live is percentages, with commas between them")

    def _places(self, b: Emitter, live: SSAValue, number: int) -> SSAValue:
        tokens = spec_of(live).size // self.ranks
        require(divides(self.multiple, tokens), f"a rank's {tokens} positions are no multiple of {self.multiple}")
        fed: list[SSAValue] = []
        if self.fed:
            slots = size_of(Symbol(f"{SLOTS}{number}", example=example(tokens) // self.multiple))
            if self.live:
                percentage = dict(enumerate(self.live.split(","))).get(number, 100)
                slots = max(example(slots) * int(percentage) // 100, 1)
            spec = Spec((self.ranks, self.multiple * slots), "int64")
            fed += b.raw("pd_op.data", [], [spec], {"name": f"{PLACES}{number}", "is_stacked": True}).results
        return b.emit("pir.live_places", live, *fed, ranks=self.ranks)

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
        set_body(block, _batch_first(ops, liveness))

        rewrite_block(block, packing_patterns(Packing(liveness, self._places)), LoweringRewriter)
        # The lists that now stand between an unpack and a pack go.
        normalize(block, decomposes=False)
        rewrite_block(block, FOLDING_PATTERNS, LoweringRewriter)
        set_body(block, without_dead_ops(body_ops(block)))
        # The layers each pack the tables that they share.
        merge_equal_ops(block)
