"""Runs a forward program on each data-parallel rank's rows alone, in one program for all of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.copying import copy_op
from ..analysis.sharding.strategies import space_of
from ..analysis.slots import members_of, operand_slots, result_slots
from ..core.diagnostics import PirError
from ..core.sizes import example, sliced_range
from ..dialects import pd_op
from ..dialects.dist.tensors import Spec
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.opdef.rule import WHOLE
from ..dialects.opdef.terms import Term
from ..dialects.pd_op.elementwise import Elementwise
from ..dialects.pd_op.reduction import reduced_axes
from ..dialects.pir.module import has_effect, inputs_of, is_random, is_variable, name_of, set_body, without_dead_ops
from .editing.normal_form import normalize
from .framework.base import Pass, option

_REDUCTIONS = pd_op.SumOp | pd_op.MeanOp | pd_op.MaxOp | pd_op.MinOp | pd_op.AnyOp | pd_op.AllOp


class _Joined(NamedTuple):
    """The ranks' values, one after the other along a dimension. A mesh axis can then split them again.

    Scalars make a vector.
    """

    value: SSAValue
    dim: int


def _resized(shape: Sequence[int], dim: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


class _Stacker:
    def __init__(self, ranks: int, has_own_scalars: bool, shared: Collection[str]) -> None:
        self.ranks = ranks
        self.has_own_scalars = has_own_scalars
        self.shared = shared
        self.b = Emitter()
        # The forms in which the new program has each value that differs between the ranks.
        self.joined: dict[SSAValue, _Joined] = {}
        self.apart: dict[SSAValue, list[SSAValue]] = {}

    def differs(self, value: SSAValue) -> bool:
        return value in self.joined or value in self.apart

    def each(self, value: SSAValue) -> list[SSAValue]:
        if not self.differs(value):
            return [value] * self.ranks
        if value not in self.apart:
            parts = self.b.split_with_num(*self.joined[value], num=self.ranks)
            self.apart[value] = [Term(self.b, part).view(*spec_of(value).shape).value for part in parts]
        return self.apart[value]

    def by_rank(self, value: SSAValue) -> Term:
        """With a new first dimension for the ranks."""
        shape = spec_of(value).shape
        if not self.differs(value):
            return Term(self.b, value).view(1, *shape).broadcast((self.ranks, *shape))
        if value not in self.joined:
            return Term(self.b, self.b.stack(self.each(value), axis=0))
        joined, dim = self.joined[value]
        opened = Term(self.b, joined).view(*shape[:dim], self.ranks, *shape[dim:])
        return opened.permuted(dim, *range(dim), *range(dim + 1, opened.ndim))

    def merged(self, by_rank: Term, dim: int) -> Term:
        """The reverse, joined along a dimension."""
        shape = by_rank.shape[1:]
        if not shape:
            return by_rank
        opened = by_rank.permuted(*range(1, dim + 1), 0, *range(dim + 1, by_rank.ndim))
        return opened.view(*_resized(shape, dim, self.ranks * shape[dim]))

    def join(self, value: SSAValue, dim: int) -> Term:
        if value in self.joined and self.joined[value].dim == dim:
            return Term(self.b, self.joined[value].value)
        if value in self.apart and value not in self.joined and spec_of(value).ndim:
            return Term(self.b, self.b.concat(self.each(value), dim))
        return self.merged(self.by_rank(value), dim)

    def stacked(self, spec: Spec, dim: int) -> Spec:
        shape = spec.shape or (1,)
        return spec.with_shape(_resized(shape, dim, self.ranks * shape[dim]))

    def run_for_each(self, op: Op) -> None:
        specs = list(map(spec_of, result_slots(op)))
        columns = [self.each(value) for value in operand_slots(op)]
        results = [copy_op(self.b, op, [column[rank] for column in columns], specs) for rank in range(self.ranks)]
        for index, value in enumerate(result_slots(op)):
            self.apart[value] = [own[index] for own in results]

    def run_by_rule(self, op: Op, lead: SSAValue, dim: int) -> bool:
        """Once for all ranks, if a mesh could split the op along that dimension of that operand."""
        space = space_of(op)
        operands = list(zip(operand_slots(op), space.operands))
        factor = (next(slot.dims for value, slot in operands if value is lead) or WHOLE * (dim + 1))[dim]
        needed = [slot for value, slot in operands if self.differs(value)]
        # Attention also yields a seed, which has no rows, and which only its gradient reads.
        outputs = list(zip(result_slots(op), space.results))
        needed += [slot for value, slot in outputs if slot.spec is not None and value.first_use]
        if factor == WHOLE or factor in space.rule.exchanged or not all(factor in (s.dims or "") for s in needed):
            return False
        slots: list[SSAValue] = []
        for value, slot in operands:
            if slot.dims and factor in slot.dims:
                value = self.join(value, slot.dims.index(factor)).value
            slots.append(value)
        dims = {value: slot.dims.index(factor) for value, slot in outputs if slot.dims and factor in slot.dims}
        specs = [spec_of(value) for value, _ in outputs]
        for index, (value, slot) in enumerate(outputs):
            if slot.spec is not None and value in dims:
                specs[index] = self.stacked(slot.spec, dims[value])
        for (value, slot), result in zip(outputs, copy_op(self.b, op, slots, specs)):
            if slot.spec is not None and value in dims:
                self.joined[value] = _Joined(result, dims[value])
        return True

    def run_elementwise(self, op: Op, lead: SSAValue, dim: int) -> bool:
        """Once for all ranks, where an operand that differs is broadcast, or is a scalar."""
        out = spec_of(op.results[0])
        ports = zip(op.definition.operands, op.operand_values)
        tensors = [value for port, value in ports if spec_of(value) and not port.is_setting]
        if any(self.differs(value) and value not in tensors for value in op.operand_values):
            return False
        dim = min(dim + out.ndim - spec_of(lead).ndim, max(out.ndim - 1, 0)) if spec_of(lead).ndim else 0
        slots: list[SSAValue] = []
        for value in op.operand_values:
            if value in tensors:
                shape = (1,) * (out.ndim - spec_of(value).ndim) + spec_of(value).shape
                if self.differs(value) or shape[dim : dim + 1] not in ((), (1,)):
                    by_rank = self.by_rank(value).view(self.ranks, *shape)
                    spread = by_rank.broadcast((self.ranks, *_resized(shape, dim, *out.shape[dim : dim + 1])))
                    value = self.merged(spread, dim).value
            slots.append(value)
        (result,) = copy_op(self.b, op, slots, [self.stacked(out, dim)])
        self.joined[op.results[0]] = _Joined(result, dim)
        return True

    def reshape(self, x: SSAValue, out: SSAValue, dim: int) -> bool:
        old = spec_of(x).shape
        new = spec_of(out).shape
        dims = [index for index in range(len(new)) if math.prod(new[:index]) == math.prod(old[:dim])]
        if not dims or not old:
            by_rank = self.by_rank(x).view(self.ranks, *new)
            self.joined[out] = _Joined(self.merged(by_rank, 0).value, 0)
            return True
        # Of several, the one that is no mere 1 for broadcasting.
        target = next((index for index in dims if new[index] == old[dim]), dims[-1])
        stacked = self.join(x, dim).view(*self.stacked(spec_of(out), target).shape)
        self.joined[out] = _Joined(stacked.value, target)
        return True

    def rearrange(self, op: Op, dim: int) -> bool:
        """Cuts, joins or reorders along the dimension, once the ranks have a dimension of their own in front of it."""

        def opened(value: SSAValue) -> Term:
            shape = spec_of(value).shape
            return self.join(value, dim).view(*_resized(shape, dim, self.ranks, shape[dim]))

        c = call_of(op)
        ndim = spec_of(result_slots(op)[0]).ndim
        if isinstance(op, pd_op.SliceOp) and [axis % ndim for axis in c.axes] == [dim] and not c.decrease_axis:
            start = sliced_range(c.input.shape[dim], slice(c.starts[0], None))[0]
            results = [opened(op.input).part(dim + 1, start, c.out.shape[dim])]
        elif isinstance(op, pd_op.SplitOp | pd_op.SplitWithNumOp) and c.axis % ndim == dim:
            results = opened(op.x).split([spec.shape[dim] for spec in c.out], dim + 1)
        elif isinstance(op, pd_op.ConcatOp) and c.axis % ndim == dim:
            results = [Term(self.b, self.b.concat([opened(x).value for x in members_of(op.x)], dim + 1))]
        elif isinstance(op, pd_op.GatherOp) and c.axis == dim and c.index.ndim == 1 and not self.differs(op.index):
            results = [opened(op.x).gather(Term(self.b, op.index), dim + 1)]
        elif isinstance(op, pd_op.GatherOp) and c.axis == dim == 0 and c.index.ndim == 1:
            places = opened(op.index).view(self.ranks, -1, *[1] * (ndim - 1)).broadcast((self.ranks, *c.out.shape))
            results = [opened(op.x).take_along_axis(places, axis=1)]
        elif isinstance(op, pd_op.TakeAlongAxisOp) and c.axis % ndim == dim:
            results = [opened(op.arr).take_along_axis(opened(op.indices), axis=dim + 1)]
        elif isinstance(op, pd_op.CumsumOp) and c.axis % ndim == dim and not c.flatten:
            results = [opened(op.x).cumsum(dim + 1, exclusive=c.exclusive, reverse=c.reverse)]
        else:
            return False
        for value, result in zip(result_slots(op), results):
            self.joined[value] = _Joined(result.view(*self.stacked(spec_of(value), dim).shape).value, dim)
        return True

    def reduce(self, op: Op) -> bool:
        """Each rank reduces its own part, so that only the results travel."""
        if not isinstance(op, _REDUCTIONS) or spec_of(op.x).dtype != spec_of(op.out).dtype:
            return False
        c = call_of(op)
        axes = [axis + 1 for axis in reduced_axes(c.x.ndim, c.axis)]
        reduced = self.by_rank(op.x)
        if axes:
            reduced = reduced.call(op.name, reduced, axis=axes)
        self.joined[op.out] = _Joined(self.merged(reduced.view(self.ranks, *c.out.shape), 0).value, 0)
        return True

    def run_once(self, op: Op) -> bool:
        operands = [value for value in operand_slots(op) if self.differs(value)]
        if not operands:
            return False
        # The largest says along which dimension the ranks follow each other.
        lead = max(operands, key=lambda value: (value in self.joined, example(spec_of(value).size)))
        dim = 0
        if lead in self.joined:
            dim = self.joined[lead].dim
        if op.definition.strides == "regrouped":
            return not op.stops_gradient(0) and self.reshape(op.operand_values[0], op.results[0], dim)
        has_scalars = any(not spec_of(value).ndim for value in operands)
        if not has_scalars and self.run_by_rule(op, lead, dim):
            return True
        if isinstance(op.definition, Elementwise) or isinstance(op, pd_op.FullLikeOp):
            return len(op.results) == 1 and self.run_elementwise(op, lead, dim)
        return not op.stops_gradient(0) and (self.reduce(op) or (not has_scalars and self.rearrange(op, dim)))

    def output(self, value: SSAValue) -> SSAValue:
        spec = spec_of(value)
        numbers = self.join(value, 0)
        if spec.ndim or self.has_own_scalars:
            return numbers.value
        if not spec.is_float:
            numbers = numbers.to("float32")
        return numbers.mean([0]).value

    def is_own(self, feed: Op) -> bool:
        return bool(spec_of(feed.results[0]).ndim) or (self.has_own_scalars and name_of(feed) not in self.shared)

    def visit(self, op: Op) -> None:
        self.b.like(op)
        if op.definition.declares and not is_variable(op) and self.is_own(op):
            feed = self.b.raw(op.name, [], [self.stacked(spec_of(op.results[0]), 0)], op.attributes)
            feed.set_attr("shape", None)
            feed.set_attr("is_stacked", True)
            self.joined[op.results[0]] = _Joined(feed.results[0], 0)
            return
        reads_rows = any(self.differs(member) for value in inputs_of(op) for member in members_of(value))
        if op.definition.publishes:
            op.set_operand(0, self.output(op.operand_values[0]))
        elif reads_rows and (op.regions or not op.definition.is_known) and not op.definition.is_plumbing:
            raise PirError(f"{op.name} cannot run on each rank's rows alone", op, "use dp=1")
        elif reads_rows and has_effect(op):
            # As under DDP, the buffers are those of rank 0.
            for index, value in enumerate(op.operand_values):
                op.set_operand(index, self.each(value)[0])
        elif op.definition.is_plumbing:
            pass
        elif (reads_rows or (op.definition.may_be_random and is_random(op))) and not self.run_once(op):
            self.run_for_each(op)
        self.b.ops.append(op)


@dataclass(frozen=True)
class StackRanks(Pass):
    """Turns a forward program for one rank's rows into one for the rows of several, which each see only their own.

    That is what DDP computes. It matters where a model picks its rows by position, as when the first half of a rank's
    batch is paired with the second. Scalar outputs become the mean over the ranks. Run it before `--shard-layers`.
    """

    name = "stack-ranks"
    accepts_scheduled = False

    ranks: int = option(2, "the data-parallel degree")
    own_scalars: bool = option(False, "give each rank its own scalar inputs and outputs, as the entries of vectors")
    shared: str = option("", "the scalar inputs that all ranks share even so, with commas between them")

    def __post_init__(self) -> None:
        self.check(self.ranks > 0, "ranks starts at 1")

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        ops = normalize(block)
        if found := next((op for op in ops if op.role != "forward"), None):
            raise PirError("--stack-ranks needs a forward program", found, "run it before --backward")
        if self.ranks == 1:
            return
        stacker = _Stacker(self.ranks, self.own_scalars, self.shared.split(","))
        for op in ops:
            stacker.visit(op)
        set_body(block, without_dead_ops(stacker.b.ops))
