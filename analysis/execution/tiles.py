"""How a `pir.tiled` runs. A tile is a shard that runs later instead of elsewhere, so the sharding rules say it all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ...core.sizes import divides
from ...dialects.dist.tensors import Spec, wide
from ...dialects.opdef.definition import localizer_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, ops_of, producer, set_ops, spec_of, users_of
from ...dialects.opdef.rule import WHOLE
from ...dialects.opdef.terms import Term
from ...dialects.pir import CombineOp, SplitOp, YieldOp
from ...dialects.pir.module import clone_op, draws, has_effect, inputs_of, inside, without_dead_ops
from ..copying import copy_op
from ..sharding.strategies import Slot, Space, space_of
from ..slots import operand_slots, result_slots
from .host import needs_host

# `localize` adapts these only along a factor that they reduce or count along. Others may need it along any.
_LOCAL_ALONG_OTHERS = ("softmax", "log_softmax", "mean", "max", "min", "amax", "amin")


class Cut(NamedTuple):
    """How one op runs on a tile. For each of its slots, that is the dimension that is cut, if there is one."""

    operands: list[int | None]
    results: list[int | None]
    # For each result, whether it is the sum of the tiles' results.
    sums: list[bool]
    # All cut dimensions are multiples of this, and a tile has a whole number of these units.
    units: int


def common_units(first: Any, second: Any) -> Any:
    """None if two symbolic sizes have nothing in common."""
    if divides(first, second):
        return first
    if divides(second, first):
        return second
    if isinstance(first, int) and isinstance(second, int):
        return math.gcd(first, second)
    return None


def factor_at(slot: Slot, dim: int) -> str:
    if slot.dims is None:
        return WHOLE
    return slot.dims[dim]


def _dim_of(slot: Slot, factor: str) -> int | None:
    if slot.dims is None or factor not in slot.dims:
        return None
    return slot.dims.index(factor)


def _is_reshape(op: Op) -> bool:
    return op.definition.strides == "regrouped"


def _needs_its_place(op: Op, space: Space, factor: str) -> bool:
    """Whether the op would have to be told which tile it has."""
    forward = op.definition.forward or op.definition
    slots = [slot for slot in (*space.operands, *space.results) if slot.dims is not None]
    port, dim = forward.counts_along(space.call) or ("", 0)
    if any(slot.port.name in (port, f"{port}_grad") and factor_at(slot, dim) == factor for slot in slots):
        return True
    if localizer_of(op.definition) is None or _is_reshape(op) or op.name in ("pd_op.expand", "pd_op.take_along_axis"):
        return False
    if forward.name == "pd_op.flash_attn":
        return space.call.in_blocks
    return forward.short_name not in _LOCAL_ALONG_OTHERS or any(_dim_of(slot, factor) is None for slot in slots)


def cut_along(op: Op, factor: str) -> Cut | None:
    """None if the op cannot run in pieces along that factor. Its lists are in normal form."""
    definition = op.definition
    if not definition.is_known or op.regions or has_effect(op) or definition.communicates or definition.declares:
        return None
    # A random op would draw other numbers.
    if draws(op) or needs_host(op):
        return None
    space = space_of(op)
    rule = space.rule
    if factor not in space.sizes or factor in (*rule.exchanged, *rule.along, *rule.along.values()):
        return None
    slots = [slot for slot in (*space.operands, *space.results) if slot.spec]
    if any(not slot.spec.is_known or (slot.dims or "").count(factor) > 1 for slot in slots if slot.spec):
        return None
    if _needs_its_place(op, space, factor):
        return None

    sums = [slot.dims is not None and factor not in slot.dims for slot in space.results]
    for slot, is_sum in zip(space.results, sums):
        if is_sum and not (rule.reduce == "sum" and slot.spec and slot.spec.is_float):
            return None
    units, *others = space.sizes[factor]
    for size in others:
        units = units and common_units(units, size)
    if units in (None, 0):
        return None
    operands = [_dim_of(slot, factor) for slot in space.operands]
    return Cut(operands, [_dim_of(slot, factor) for slot in space.results], sums, units)


class Passed(NamedTuple):
    """A tensor that passes between a loop and the program for one of its tiles."""

    outer: SSAValue
    inner: SSAValue
    # The dimension that is cut, if there is one.
    dim: int | None


class TileProgram(NamedTuple):
    """Its feeds are the loop's inputs. It writes or adds to a variable for each result, which is zero at first."""

    block: Block
    inputs: list[Passed]
    results: list[Passed]


class TileLoop:
    def __init__(self, op: Op) -> None:
        """It raises an error at the first op that would give other numbers in pieces."""
        self.op = op
        if len(op.regions) != 1 or len(op.regions[0].blocks) != 1 or inside(op).args:
            raise PirError("pir.tiled holds one block, which has no arguments", op)
        *self.ops, last = ops_of(inside(op)) or [op]
        self.yielded = last.operand_values
        if not isinstance(last, YieldOp) or not _have_same_types(self.yielded, op.results):
            raise PirError("the region of pir.tiled should end by yielding its results", op)
        if len(set(op.operand_values)) < len(op.operand_values) or not set(map(producer, self.yielded)) <= set(
            self.ops
        ):
            raise PirError("pir.tiled cuts each operand once, and yields only what its region makes", op)

        # For each tensor of which the region has only a piece, the dimension that is cut.
        self.dims: dict[SSAValue, int] = dict(zip(op.operand_values, op.attr("dims")))
        self.sums: set[SSAValue] = set()
        self.cuts: dict[Op, Cut] = {}
        self.units: Any = 0
        for operand, dim in self.dims.items():
            self._share_units(op, spec_of(operand).shape[dim])
        for inner in self.ops:
            _require_normal_lists(inner)
        for inner in self.ops:
            if not inner.definition.is_plumbing:
                self._follow(inner)

    def _share_units(self, op: Op, units: Any) -> None:
        self.units = common_units(self.units, units)
        if self.units in (None, 0):
            raise PirError(f"the sizes that {op.name} has cannot be cut alike", op)

    def _follow(self, op: Op) -> None:
        if has_effect(op) or op.regions or op.definition.declares or op.definition.communicates or draws(op):
            raise PirError(f"{op.name} cannot run once for each tile", op)
        slots = list(zip(operand_slots(op), space_of(op).operands))
        read = [(index, value, slot) for index, (value, slot) in enumerate(slots) if not slot.port.shape_only]
        if any(value in self.sums for _, value, _ in read):
            raise PirError(f"{op.name} reads a sum over the tiles before the last of them", op)
        factors = [factor_at(slot, self.dims[value]) for _, value, slot in read if value in self.dims]
        if not factors:
            return
        cut = cut_along(op, factors[0])
        if cut is None or any(cut.operands[index] != self.dims.get(value) for index, value, _ in read):
            raise PirError(f"{op.name} would give other numbers on these tiles", op)
        self.cuts[op] = cut
        self._share_units(op, cut.units)
        for value, dim, is_sum in zip(result_slots(op), cut.results, cut.sums):
            if dim is not None:
                self.dims[value] = dim
            elif is_sum:
                self.sums.add(value)

    @property
    def count(self) -> int:
        """For a loop without symbols."""
        return min(self.op.attr("count"), self.units)

    def _piece_of(self, spec: Spec, dim: int | None, units: Any) -> Spec:
        if dim is None:
            return spec
        shape = list(spec.shape)
        shape[dim] = shape[dim] // self.units * units
        return spec.with_shape(shape)

    def _copy(self, b: Emitter, op: Op, values: dict[SSAValue, SSAValue], units: Any) -> None:
        slots = operand_slots(op)
        results = result_slots(op)
        cut = self.cuts.get(op) or Cut([None] * len(slots), [None] * len(results), [], units)
        operands: list[SSAValue] = []
        for value, slot, dim in zip(slots, space_of(op).operands, cut.operands):
            if slot.spec and slot.port.shape_only:
                spec = self._piece_of(slot.spec, dim, units)
                operands.append(b.constant(0, spec.dtype, spec.shape))
            else:
                operands.append(values[value])
        specs = [
            spec_of(value) and self._piece_of(spec_of(value), dim, units) for value, dim in zip(results, cut.results)
        ]
        if _is_reshape(op):
            source = operands[op.definition.operand_index["out_grad" if op.definition.forward else "x"]]
            values[results[0]] = Term(b, source).view(*specs[0].shape).value
        else:
            values.update(zip(results, copy_op(b, op, operands, specs)))

    def tile_program(self, units: Any) -> TileProgram:
        """For a tile of so many units. It reads stand-ins, so that the program's values get no new users."""
        b = Emitter().like(self.op, job=None)
        values: dict[SSAValue, SSAValue] = {}

        def declared(spec: Spec, is_variable: bool) -> SSAValue:
            attrs = {"name": str(len(b.ops)), "persistable": (is_variable,)}
            return b.raw("pd_op.data", [], [spec], attrs).results[0]

        inputs: list[Passed] = []
        for value in dict.fromkeys(inputs_of(self.op)):
            maker = producer(value)
            if value not in self.dims and maker.name in ("pir.null", "pd_op.full", "pd_op.full_int_array"):
                b.ops.append(clone_op(maker, values))
                continue
            values[value] = declared(self._piece_of(spec_of(value), self.dims.get(value), units), False)
            inputs.append(Passed(value, values[value], self.dims.get(value)))
        results: list[Passed] = []
        for value, result in zip(self.yielded, self.op.results):
            spec = self._piece_of(spec_of(value), self.dims.get(value), units)
            if value in self.sums:
                spec = spec.with_dtype(wide(spec.dtype))
            results.append(Passed(result, declared(spec, True), self.dims.get(value)))

        waiting = list(zip(self.yielded, results))
        for op in [*self.ops, None]:
            # A result is put away as soon as it is there, so that its memory is free again.
            for value, result in [pair for pair in waiting if pair[0] in values]:
                waiting.remove((value, result))
                if value in self.sums:
                    b.add_(result.inner, b.as_dtype(values[value], spec_of(result.inner).dtype))
                else:
                    b.assign_out_(values[value], result.inner)
            if op is not None and op.name == "pir.null":
                b.ops.append(clone_op(op, values))
            elif op is not None and not op.definition.is_plumbing:
                self._copy(b, op, values, units)
        block = Block()
        set_ops(block, without_dead_ops(b.ops))
        return TileProgram(block, inputs, results)


def _have_same_types(first: Sequence[SSAValue], second: Sequence[SSAValue]) -> bool:
    specs = list(map(spec_of, first))
    return specs == list(map(spec_of, second)) and all(isinstance(spec, Spec) for spec in specs)


def _require_normal_lists(op: Op) -> None:
    if op.definition.is_plumbing:
        is_normal = isinstance(op, CombineOp | SplitOp) or not op.operand_values
    else:
        makers = [producer(value) for value in op.operand_values if is_list(value)]
        is_normal = all(isinstance(maker, CombineOp) and maker.parent is op.parent for maker in makers)
        is_normal &= all(list(map(type, users_of(result))) == [SplitOp] for result in op.results if is_list(result))
    if not is_normal:
        raise PirError("in pir.tiled, a list comes from a pir.combine, or goes to one pir.split", op)
