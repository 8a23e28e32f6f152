"""The time that each op of a dense program computes for, given its neighbours: views are free, and chains may fuse."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from ...dialects.dist.tiles import Offset, resolved
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import Call
from ...dialects.opdef.work import Kernel
from ...dialects.pd_op import ConcatOp, FlashAttnGradOp, FlashAttnOp, FullIntArrayOp
from ...dialects.pir import Float8ScaleOp, TiledOp
from ...dialects.pir.module import is_random
from ..execution.bucket_copies import anchors_of_copies
from ..execution.buckets import Buckets
from ..execution.fused_collectives import fused_collectives
from ..execution.order import Execution
from ..execution.runs import Layers, is_models_own
from ..execution.storage import Buffer, buffer_spec
from ..execution.tiles import TileLoop
from ..execution.views import is_elementwise, is_view
from ..layers import layer_names
from ..slots import members_of
from .cluster import Cluster
from .kernels import kernel_seconds, kernels_of, op_seconds
from .launches import launches_of

# A compiler splits a sum over more elements than this into two kernels.
_LONG_SUM = 256
# The copies of a bucket share one kernel, but for those with more elements than Inductor's `LARGE_NUMELS`.
_LARGE_COPY = 51_200_000
# A compiled update has a kernel for the weight and one for each power of a beta. Several updates share theirs.
_KERNELS_OF_AN_UPDATE = 3
_KERNELS_OF_MANY_UPDATES = 5


def is_priced(op: Op) -> bool:
    """How often a region runs is not known."""
    return op.definition.is_known and (not op.regions or isinstance(op, TiledOp))


def _runs(op: Op) -> bool:
    definition = op.definition
    is_named = definition.declares or definition.publishes
    is_move = definition.communicates or definition.moves_to
    return not (is_named or definition.views or is_move or isinstance(op, FullIntArrayOp))


def _fuses(op: Op) -> bool:
    """A compiler writes its own kernels for all but products. A scale needs a pass of its own over its tensor."""
    definition = op.definition.forward or op.definition
    is_product = definition.is_product and not definition.looks_up
    is_barrier = (
        definition.communicates or definition.moves_to or definition.views or isinstance(op, Float8ScaleOp | TiledOp)
    )
    return is_priced(op) and not is_product and not is_barrier


def _size(buffer: Buffer | None) -> int:
    spec = buffer and buffer_spec(buffer)
    return abs(spec.nbytes) if spec else 0


def call_on(op: Op, rank: int) -> Call:
    """Under a causal mask, the work of attention depends on where the rank's queries lie."""
    call = call_of(op)
    if isinstance(op, FlashAttnOp | FlashAttnGradOp) and isinstance(call.query_offset, Offset):
        return call.with_arguments(query_offset=resolved(call.query_offset, rank))
    return call


class TileComputing:
    """That of the largest tile of a loop."""

    def __init__(self, op: Op, is_compiled: bool) -> None:
        loop = TileLoop(op)
        self.count = loop.count
        program = loop.tile_program(-(-loop.units // self.count))
        self.computing = Computing(Execution(program.block), is_compiled, [one.inner for one in program.inputs])
        sums = [one for one in program.results if one.dim is None]
        # The bytes of the sums, and of those among them that are wider than the loop's results.
        self.summed = sum(spec_of(one.inner).nbytes for one in sums)
        self.widened = sum(spec_of(one.inner).nbytes for one in sums if spec_of(one.inner) is not spec_of(one.outer))

    def seconds(self, cluster: Cluster, rank: int) -> float:
        """The sums are cleared before the first tile, and rounded after the last."""
        seconds = self.computing.with_host(self.computing.seconds(cluster, rank), cluster)
        return self.count * sum(seconds.values()) + kernel_seconds(Kernel(self.summed + 1.5 * self.widened), cluster)


class Computing:
    def __init__(self, execution: Execution, is_compiled: bool = False, borrowed: Collection[Buffer] = ()) -> None:
        """The `borrowed` feeds are views of what another program holds."""
        self.execution, self.views = execution, Buckets(execution).views()
        self.borrowed = set(borrowed)
        self.is_compiled = is_compiled
        loops: list[Op] = [op for op in execution.ops if isinstance(op, TiledOp)]
        self.loops = {op: TileComputing(op, is_compiled) for op in loops}
        # With a compiler: the chains of ops that become one kernel, and the results that never reach memory.
        self.chains: list[list[Op]] = []
        self.unstored: set[Buffer] = set()
        self._anchors: dict[Op, Op] = {}
        self.fused = {fused.collective: fused for fused in fused_collectives(execution.ops)}
        if is_compiled:
            self._fuse()

    def _fuse(self) -> None:
        views, parts = self.views, self.execution.parts
        per_update = self.execution.per_update
        self._anchors = anchors_of_copies(self.execution.ops)
        for ops in parts.values():
            runs = itertools.groupby(ops, lambda op: (_fuses(op), self._anchors.get(op), op in per_update))
            self.chains += [list(run) for (fuses, *_), run in runs if fuses]
        chain_of = {op: index for index, chain in enumerate(self.chains) for op in chain if _runs(op)}
        job_of = {op: name for name, ops in parts.items() for op in ops}
        readers: dict[Buffer | None, list[Op]] = {}
        for op in (op for op in job_of if not self._is_free(op) or not _runs(op)):
            for buffer in views.read_by(op):
                readers.setdefault(views.owner(buffer), []).append(op)
        for op in chain_of:
            for result in (
                b for b in views.made_by(op) if not (b in views.owners or b in views.written or b in views.lasting)
            ):
                chains = {chain_of.get(r) if job_of[r] == job_of[op] else None for r in readers.get(result, ())}
                large = {views.owner(b) for b in views.read_by(op) if 8 * _size(views.owner(b)) > _size(result)}
                if chains <= {chain_of[op]}:
                    self.unstored.add(result)
                elif any(_size(owner) > 8 * _size(result) for owner in large):
                    # It is the copy of a small part, which is there to free the rest.
                    continue
                elif None not in chains and len(large) == 1 and is_elementwise(op) and large.isdisjoint(views.written):
                    # Each reader works it out again, from the one tensor behind it.
                    views.owners[result] = large.pop()
                    self.unstored.discard(views.owners[result])
        for view, owner in views.owners.items():
            while owner is not None and owner in views.owners:
                owner = views.owners[view] = views.owners[owner]

    def _is_free(self, op: Op) -> bool:
        is_shared = is_view(op) and all(b in self.views.owners for b in self.views.made_by(op))
        return not _runs(op) or is_shared or op in self.views.absorbed

    def _traffic(self, chain: Iterable[Op]) -> int:
        views, ops = self.views, [op for op in chain if not self._is_free(op)]
        touched = {views.owner(b) for op in ops for b in (*views.read_by(op), *views.made_by(op))} - self.unstored
        return sum(_size(buffer) * (2 if buffer in views.written else 1) for buffer in touched)

    def seconds(self, cluster: Cluster, rank: int) -> dict[Op, float]:
        """A chain's time stands at its last op."""
        ops = (op for ops in self.execution.parts.values() for op in ops if not self._is_free(op))
        found = {op: op_seconds(call_on(op, rank), cluster, self._is_strided(op)) for op in ops if op not in self.loops}
        found |= {op: loop.seconds(cluster, rank) for op, loop in self.loops.items()}
        for chain in self.chains:
            apart = sum(found.pop(op, 0.0) for op in chain)
            arithmetic = sum(op.definition.flops(call_of(op)) for op in chain)
            found[chain[-1]] = min(apart, kernel_seconds(Kernel(self._traffic(chain), 0, arithmetic), cluster))
        return found

    def launches(self) -> dict[Op, int]:
        """The kernels of each op. A chain's stand at its last op."""
        ops = (op for ops in self.execution.parts.values() for op in ops)
        found = {op: self._kernels(op) for op in ops}
        for chain in self.chains:
            for op in chain:
                del found[op]
            found[chain[-1]] = self._fused_kernels(chain)
        return found

    def _kernels(self, op: Op) -> int:
        if op in self.loops:
            return self.loops[op].count * sum(self.loops[op].computing.launches().values())
        if op.flag("starts_with_next"):
            return 0
        if op.definition.communicates or op.definition.moves_to:
            return 1
        if self._is_free(op) or not op.operand_values or not op.definition.is_known:
            return 0
        return launches_of(call_of(op), self.is_compiled)

    def _fused_kernels(self, chain: Sequence[Op]) -> int:
        """One for each result that reaches memory, and two for a long sum. The weights' updates share a few."""
        if anchor := self._anchors.get(chain[0]):
            members = members_of(anchor.operand_values[0] if isinstance(anchor, ConcatOp) else anchor.results[0])
            return 1 + sum(spec_of(member).size > _LARGE_COPY for member in members)
        count = 0
        # Each layer's update is a function of its own.
        updates: Counter[object] = Counter()
        updated = {op.operand_values[0] for op in chain if op.definition.is_optimizer}
        for op in (op for op in chain if self._kernels(op)):
            if op.definition.is_optimizer:
                updates[self._layers.of(op)] += 1
            elif updated.isdisjoint(op.results):
                count += self._own_kernels(op)
        return count + sum(min(_KERNELS_OF_AN_UPDATE * own, _KERNELS_OF_MANY_UPDATES) for own in updates.values())

    @cached_property
    def _layers(self) -> Layers:
        return Layers.of_main(self.execution.ops, layer_names(self.execution.ops))

    def _own_kernels(self, op: Op) -> int:
        """Those that an op adds to its chain. Dropout's mask is drawn before the chain runs."""
        made = [buffer for buffer in self.views.made_by(op) if _size(buffer)]
        stored = sum(buffer not in self.unstored for buffer in made)
        if op.role == "forward" or "bwd_recompute_id" in op.attributes:
            return bool(stored or op.definition.inplace) + (op.definition.may_be_random and is_random(op))
        # The results of a gradient op are sums along different dimensions.
        largest = max(map(_size, self.views.read_by(op)), default=0)
        return max(stored, bool(op.definition.inplace)) + sum(_LONG_SUM * _size(buffer) < largest for buffer in made)

    def with_host(self, seconds: Mapping[Op, float], cluster: Cluster) -> Mapping[Op, float]:
        """A GPU's host runs ahead, so it counts only in a layer for which it takes longer than the device does."""
        rates, found = cluster.rates, dict(seconds)
        fused = {op for chain in self.chains for op in chain[:-1]}
        for ops in self._by_layers() if rates.host else ():
            calls = {op: self._calls(op) for op in ops if op not in fused}
            host, device = rates.host * sum(calls.values()), sum(seconds.get(op, 0.0) for op in ops)
            share = max(1 - device / host, 0) if rates.runs_ahead and host else 1
            found |= {op: seconds.get(op, 0.0) + share * rates.host * count for op, count in calls.items()}
        return found

    def _by_layers(self) -> Iterator[list[Op]]:
        named = layer_names(self.execution.ops)
        for ops in self.execution.parts.values():
            current, run = None, list[Op]()
            for op in ops:
                key = named(op.attr("struct_name", "")) if is_models_own(op) else current
                key = "update" if op.definition.is_optimizer else key
                if key != current and run:
                    yield run
                    run = []
                current = key
                run.append(op)
            yield run

    def _calls(self, op: Op) -> int:
        """A view is no kernel, but it is a call."""
        if op.definition.communicates or op.definition.moves_to or not op.definition.is_known or op in self.loops:
            return 1
        if not self._is_free(op):
            return len(kernels_of(call_of(op))) * bool(op.operand_values)
        return is_view(op) and op not in self.views.absorbed

    def _is_strided(self, op: Op) -> bool:
        return is_view(op) or (is_elementwise(op) and self.views.is_strided(op))
