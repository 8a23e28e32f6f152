"""Grows a region around a matmul, for as long as the ops let one factor pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.execution.buckets import is_linear_layer
from ...analysis.execution.order import job_of
from ...analysis.execution.storage import Accesses, Buffer
from ...analysis.execution.tiles import Cut, common_units, cut_along, factor_at
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import members_of, operand_slots, result_slots
from ...analysis.training import content_inputs, maker_of, readers_of
from ...core.sizes import example
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import FlashAttnGradOp, FlashAttnOp
from ...dialects.pir import TiledOp, WaitOp
from ...dialects.pir.module import inputs_of


def _size(value: SSAValue) -> int:
    spec = spec_of(value)
    if spec is None:
        return 0
    return example(spec.nbytes)


def _is_attention(op: Op) -> bool:
    return isinstance(op, FlashAttnOp | FlashAttnGradOp)


def content_readers(value: SSAValue) -> list[Op]:
    """Without those that need only its shape."""
    return [op for op in readers_of(value) if value in content_inputs(op)]


def read_slots(op: Op, cut: Cut) -> list[tuple[SSAValue, int | None]]:
    """Each operand whose elements the op reads, with the dimension that is cut."""
    slots = zip(operand_slots(op), space_of(op).operands, cut.operands)
    return [(value, dim) for value, slot, dim in slots if slot.spec and not slot.port.shape_only]


class Region:
    """The ops of one loop, and the layer's other ops before and after it."""

    def __init__(self, seed: Op, most: int, along_heads: bool) -> None:
        self.seed = seed
        self.most = most
        self.along_heads = along_heads
        self.before: list[Op] = []
        self.members: dict[Op, Cut] = {}
        self.after: list[Op] = []
        # By the dimension that is cut: what the members make in pieces, and what they take pieces of.
        self.pieces: dict[SSAValue, int] = {}
        self.inputs: dict[SSAValue, int] = {}
        self.wholes: set[SSAValue] = set()
        self.sums: set[SSAValue] = set()
        self.units: Any = 0

    def cut_for(self, op: Op, factor: str) -> Cut | None:
        """How the op would run as a member, if it can."""
        if (op.role, job_of(op)) != (self.seed.role, job_of(self.seed)):
            return None
        cut = cut_along(op, factor)
        if cut is None or common_units(self.units, cut.units) in (None, 1):
            return None
        # To add up a projection over the heads would take a whole tensor in float32.
        if self.along_heads and (is_linear_layer(op) or (any(cut.sums) and not _is_attention(op))):
            return None
        read = read_slots(op, cut)
        if any(value in self.sums or self.pieces.get(value, dim) != dim for value, dim in read):
            return None
        # The loop sees each tensor in one way.
        if any(self.inputs.get(value, dim) != dim or (dim is not None and value in self.wholes) for value, dim in read):
            return None
        if all(dim is None for _, dim in read) or len(set(read)) > len(dict(read)):
            return None
        return cut

    def add(self, op: Op, cut: Cut) -> None:
        self.members[op] = cut
        self.units = common_units(self.units, cut.units)
        for value, dim in read_slots(op, cut):
            if dim is None:
                self.wholes.add(value)
            elif value not in self.pieces:
                self.inputs[value] = dim
        for value, dim, is_sum in zip(result_slots(op), cut.results, cut.sums):
            if dim is not None:
                self.pieces[value] = dim
            elif is_sum:
                self.sums.add(value)

    def is_inner(self, value: SSAValue) -> bool:
        return all(reader in self.members for reader in content_readers(value))

    @property
    def count(self) -> int:
        """Equal tiles need only one compiled function, so a count that divides is taken if it is near."""
        if not isinstance(self.units, int):
            return self.most
        most = min(self.most, self.units)
        even = next(count for count in range(most, 0, -1) if self.units % count == 0)
        if self.along_heads or 2 * even > most:
            return even
        return most

    @property
    def saving(self) -> float:
        """The bytes that are never whole. Attention's kernels have tensors like their queries for themselves."""
        size = 0
        for op in self.members:
            if _is_attention(op):
                size += _size(op.operand_values[0])
            elif not op.definition.strides:
                size += sum(_size(value) for value in result_slots(op) if value in self.pieces and self.is_inner(value))
        return size * (1 - 1 / self.count)


class _Accessed:
    """What some ops make, read and write, which decides whether a later op may go before them."""

    def __init__(self, accesses: Accesses) -> None:
        self.accesses = accesses
        self.ops: set[Op] = set()
        self.read: set[Buffer] = set()
        self.written: set[Buffer] = set()
        self.has_effect = False

    @staticmethod
    def _keeps_order(op: Op) -> bool:
        definition = op.definition
        return bool(definition.communicates or definition.has_effect) and not isinstance(op, WaitOp)

    def add(self, op: Op) -> None:
        self.ops.add(op)
        self.read.update(self.accesses.flat(inputs_of(op)))
        self.written.update(self.accesses.written_by(op))
        self.has_effect |= self._keeps_order(op)

    def holds_back(self, op: Op) -> bool:
        """A loop's edge cuts no operand that gives only a shape, since that becomes a constant."""
        read = content_inputs(op)
        if any(maker_of(value) in self.ops for value in read) or (self.has_effect and self._keeps_order(op)):
            return True
        is_read_early = not self.written.isdisjoint(self.accesses.flat(read))
        return is_read_early or not self.read.isdisjoint(self.accesses.written_by(op))

    def makes_an_operand_of(self, op: Op) -> bool:
        return any(maker_of(member) in self.ops for value in inputs_of(op) for member in members_of(value))


class RegionFinder:
    def __init__(self, accesses: Accesses, count: int) -> None:
        self.accesses = accesses
        self.count = count

    @staticmethod
    def _factor_in(region: Region, op: Op) -> str | None:
        """An op joins for a piece that it reads. A matmul also joins its sibling, as in a gated MLP."""
        if op.regions or not op.definition.is_known:
            return None
        slots = [pair for pair in zip(operand_slots(op), space_of(op).operands) if not pair[1].port.shape_only]
        for value, slot in slots:
            if value in region.pieces:
                return factor_at(slot, region.pieces[value])
        for value, slot in slots:
            if value in region.inputs and is_linear_layer(op):
                return factor_at(slot, region.inputs[value])
        return None

    def _grow_onwards(self, region: Region, later: Sequence[Op]) -> None:
        """An op that is no member goes before the loop if it can, and if a member follows it."""
        inside = _Accessed(self.accesses)
        inside.add(region.seed)
        deferred = _Accessed(self.accesses)
        passed: list[Op] = []
        for position, op in enumerate(later):
            if not op.definition.is_known or (op.regions and not isinstance(op, TiledOp)):
                passed += later[position:]
                break
            factor = self._factor_in(region, op)
            cut = factor and not deferred.holds_back(op) and region.cut_for(op, factor)
            if cut:
                region.add(op, cut)
                inside.add(op)
                region.before += [other for other in passed if other not in deferred.ops]
                region.after += [other for other in passed if other in deferred.ops]
                passed = []
                continue
            if inside.holds_back(op) or deferred.holds_back(op) or deferred.makes_an_operand_of(op):
                deferred.add(op)
            passed.append(op)
        region.after += passed

    def _grow_backwards(self, region: Region) -> None:
        """An earlier op moves into the loop if its largest result is then never whole."""
        crossed = _Accessed(self.accesses)
        for op in reversed(list(region.before)):
            cut = self._cut_to_take_in(region, op, crossed)
            if cut is None:
                crossed.add(op)
                continue
            later = region.members
            region.members = {}
            region.add(op, cut)
            region.members |= later
            region.before.remove(op)

    def _cut_to_take_in(self, region: Region, op: Op, crossed: _Accessed) -> Cut | None:
        if op.regions or not op.results or not op.operand_values or not op.definition.is_known:
            return None
        results = result_slots(op)
        largest = max(results, key=_size)
        if largest not in region.inputs or not region.is_inner(largest):
            return None
        if not crossed.written.isdisjoint(self.accesses.flat([*op.operand_values, *results])):
            return None
        if any(reader in crossed.ops for value in results if spec_of(value) for reader in content_readers(value)):
            return None
        # A sum of two tensors is better taken early, since it frees both.
        spent = (
            value for value in content_inputs(op) if content_readers(value) == [op] and maker_of(value).operand_values
        )
        if sum(map(_size, spent)) >= 2 * _size(largest):
            return None
        slot = space_of(op).results[list(results).index(largest)]
        cut = region.cut_for(op, factor_at(slot, region.inputs[largest]))
        if cut is None:
            return None
        made = {value: (dim, is_sum) for value, dim, is_sum in zip(results, cut.results, cut.sums)}
        for member, own in region.members.items():
            if any(made.get(value, (dim, False)) != (dim, False) for value, dim in read_slots(member, own)):
                return None
        return cut

    @staticmethod
    def _shed_views(region: Region) -> None:
        """A view at the edge would be copied out of the loop. It is free outside, unless it is only a part."""
        for op in reversed(list(region.members)):
            results = result_slots(op)
            readers = [reader for value in results if spec_of(value) for reader in content_readers(value)]
            is_all = sum(map(_size, results)) >= max(map(_size, content_inputs(op)))
            is_view = op.definition.strides and not any(region.members[op].sums)
            if is_view and is_all and region.members.keys().isdisjoint(readers):
                del region.members[op]
                region.after.insert(0, op)

    def around(self, ops: Sequence[Op], seed: Op, factor: str, along_heads: bool) -> Region | None:
        """None if no loop along that factor would save memory."""
        region = Region(seed, self.count, along_heads)
        cut = region.cut_for(seed, factor)
        if cut is None:
            return None
        region.add(seed, cut)
        position = ops.index(seed)
        region.before = list(ops[:position])
        self._grow_onwards(region, ops[position + 1 :])
        self._grow_backwards(region)
        self._shed_views(region)
        if not region.saving:
            return None
        return region
