"""Follows each program through its startup, one micro-batch and the update."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, cast

from xdsl.ir import SSAValue

from ...analysis.execution.communication import Event
from ...analysis.execution.matching import Meetings
from ...analysis.execution.order import Execution, job_of
from ...analysis.execution.rendezvous import Process
from ...analysis.execution.storage import Buffer, buffer_spec
from ...analysis.execution.timeline import UPDATE_JOBS
from ...core.diagnostics import PirError
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, kind_of, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import AddInplaceOp, UpdateLossScalingInplaceOp, WhileOp
from ...dialects.pir import AllToAllVOp
from ...dialects.pir.module import (
    bodies_of,
    body_ops,
    inputs_of,
    inside,
    is_variable,
    layout_of,
    name_of,
    ranks_of,
    startup_of,
)
from .algebra import LOSS_SCALE
from .claims import Claim, seeded
from .collectives import Arrival, Network
from .experts import travelled
from .forms import form_of, kind_of_number
from .matching import regrouped
from .packing import unpack
from .ranks import Relations
from .regions import body_and_yield, counterpart, overwritten_by
from .relations import Held, HeldTile, Loss, SourceTensor, describe_held, each, ensure, open_tile, same_for
from .schedules import verify_schedule
from .shares import scaled
from .source import Source


@dataclass
class Findings:
    """What all programs claim, by what it is about, its symbol and its layout."""

    claims: dict[tuple[str, SourceTensor, Spec], list[Claim]] = field(default_factory=dict)
    # The names of what the programs yield and keep.
    named: set[tuple[str, str]] = field(default_factory=set)
    # All that decides a loss scale that the source lacks. It must be the same everywhere.
    loss_scaling: set[Hashable] = field(default_factory=set)

    def claim(self, what: str, symbol: SourceTensor, layout: Spec, claim: Claim) -> None:
        self.claims.setdefault((what, symbol, layout), []).append(claim)


class StepProof:
    def __init__(
        self, source: Source, program: Op, windows: Any, meetings: Meetings, network: Network, findings: Findings
    ) -> None:
        self.source, self.program, self.windows = source, program, windows
        self.meetings, self.network, self.findings = meetings, network, findings
        self.execution = Execution(inside(program))
        self.variables = self.execution.variables
        # For a variable that the source lacks: what startup gives it, and then the symbol that it always holds.
        self.first_values: dict[str, Held] = {}
        self.invariants: dict[Buffer, SourceTensor] = {}
        self.addends: dict[Buffer, Held | None] = {}
        self.regions_left = list(source.regions)

    def run(self) -> Process:
        yield from self._startup(body_ops(startup_of(inside(self.program))))
        relations = Relations(self.source, self.program, self.execution.ops, self.windows)
        for value, op in self.variables.items():
            relations.put(value, self._variable(relations, op))
        if len({(name_of(op), layout_of(op)) for op in self.variables.values()}) < len(self.variables):
            self._refuse_aliases()
        verify_schedule(self.execution, self.program, self.addends)
        # It raises if some micro-batch would run a job before the one that makes its operand.
        list(self.execution.step())
        last = self.execution.micro_batches - 1
        jobs = [job for job, _ in self.execution.step(range(last, last + 1))]
        for job in (job for job in jobs if job.name not in UPDATE_JOBS):
            yield from self._follow(relations, self.execution.parts[job.name])
        if last:
            self._claim_variables(relations, self.source.before_update, "after a micro-batch")
        for buffer in list(self.addends):
            relations.put(buffer, self._accumulated(relations, buffer, self.addends.pop(buffer)))
        for job in (job for job in jobs if job.name in UPDATE_JOBS):
            yield from self._follow(relations, self.execution.parts[job.name])
        self._claim_variables(relations, self.source.final, "after a step")

    def _refuse_aliases(self) -> None:
        """Two declarations of one variable share a buffer, which the proof would take for two."""
        counts = Counter((name_of(op), layout_of(op)) for op in self.variables.values())
        for value, op in self.variables.items():
            if counts[name_of(op), layout_of(op)] > 1 and is_overwritten(value):
                raise PirError(f"'{name_of(op)}' is declared twice, and written to", op)

    def _given(self, op: Op, symbol: SourceTensor, layout: Spec, spec: Spec) -> Held:
        tiles = seeded(layout, spec.shape, self.program)
        if tiles is None or symbol.shape != layout.shape or kind_of_number(symbol.dtype) != kind_of_number(spec.dtype):
            what = f"a value of {op.name}" if op.regions else f"'{name_of(op)}'"
            raise PirError(f"{what} is declared as {spec}, which is not each rank's tile of the source's", op)
        return Held(spec.shape, spec.dtype, {symbol: tiles})

    def _input(self, op: Op) -> Held:
        theirs = self.source.declarations.get(name_of(op))
        if name_of(op) not in self.source.inputs or (theirs and is_variable(theirs) != is_variable(op)):
            raise PirError(f"the source has no input '{name_of(op)}'", op)
        return self._given(op, self.source.inputs[name_of(op)], layout_of(op), spec_of(op.results[0]))

    def _startup(self, ops: Sequence[Op]) -> Process:
        relations = Relations(self.source, self.program, ops, self.windows)
        storage, setters = relations.storage, [op for op in ops if op.definition.publishes]
        declared = {name_of(op): op for op in self.variables.values()}
        given, first = {storage.of(op.operand_values[0]): op for op in setters}, dict[Buffer, Held]()
        for op in (op for op in ops if not op.definition.publishes):
            if op.definition.declares and name_of(op) not in self.source.given_to_startup:
                raise PirError(f"startup reads '{name_of(op)}', which is not there yet", op)
            relations.state.update({buffer: first[buffer] for buffer in storage.written_by(op) if buffer in first})
            yield from self._follow(relations, [op])
            for buffer in (buffer for buffer in storage.flat(op.results) if buffer in given):
                first[buffer], name = relations.get(buffer), name_of(given[buffer])
                # What is derived from a variable follows the value that the user may give it.
                if name in self.source.inputs and name in declared:
                    layout = self._set_as(given[buffer], declared[name])
                    relations.state[buffer] = self._given(
                        given[buffer], self.source.inputs[name], layout, buffer_spec(buffer) or layout
                    )
        for op in (op for op in setters if name_of(op) in declared):
            name, held = name_of(op), first[storage.of(op.operand_values[0])]
            self.first_values[name] = held
            if name in self.source.initial:
                layout = self._set_as(op, declared[name])
                self.findings.claim(
                    f"the first value of '{name}'", self.source.initial[name], layout, Claim(op, self.program, held)
                )
        for name in (declared.keys() & self.source.initial.keys()) - self.first_values.keys():
            raise PirError(f"startup does not set '{name}', as the source's does", declared[name])

    @staticmethod
    def _set_as(setter: Op, declaration: Op) -> Spec:
        """Paddle's per-rank startup yields whole tensors."""
        layout = setter.attr("layout") or layout_of(declaration)
        return (
            layout.plain
            if "layout" not in setter.attributes and spec_of(setter.operand_values[0]).shape == layout.shape
            else layout
        )

    def _variable(self, relations: Relations, op: Op) -> Held:
        """One that the source lacks is a master, an accumulator, or part of loss scaling."""
        if name_of(op) in self.source.declarations:
            return self._input(op)
        value, spec, first = op.results[0], spec_of(op.results[0]), self.first_values.get(name_of(op))
        loss = Loss(op, relations.ranks[0], lambda: "the source has no such variable")
        unrelated, writers = Held(spec.shape, spec.dtype, loss=loss), buffer_uses(value).writers
        if first is None:
            return unrelated
        updates = [writer for writer in writers if isinstance(writer, UpdateLossScalingInplaceOp)]
        if first.numbers and updates and len(updates) == len(writers):
            is_scale = len(updates) == 1 and self._is_loss_scale(value, updates[0])
            return (
                Held(spec.shape, spec.dtype, numbers=same_for(relations.count, LOSS_SCALE)) if is_scale else unrelated
            )
        if first.is_filled_with(0):
            self.invariants[value] = self.source.constant(0)
            if not self.source.merging:
                return relations.filled(spec, 0)
            self.addends[value] = None
            return unrelated
        weight = next((symbol for symbol in first.tiles if symbol in self.source.inputs.values()), None)
        if weight is None:
            return unrelated
        self.invariants[value] = weight
        self.findings.claim(
            f"the first value of '{name_of(op)}'", weight, layout_of(op), Claim(op, self.program, first)
        )
        return self._given(op, weight, layout_of(op), spec)

    def _is_loss_scale(self, value: SSAValue, update: Op) -> bool:
        """It must be positive, and change only once a step, in the update. Also notes all that decides its value."""
        state, c = (
            [update.operand(name) for name in ("prev_loss_scaling", "in_good_steps", "in_bad_steps")],
            call_of(update),
        )
        own = [op for one, op in self.variables.items() if one in state]
        firsts = [self.first_values.get(name_of(op)) for op in own if len(buffer_uses(op.results[0]).writers) == 1]
        numbers = [set(first.numbers.items) for first in firsts if first and first.numbers]
        is_alike = (
            len(numbers) == 3 and all(len(one) == 1 for one in numbers) and NotConstant not in c.arguments.values()
        )
        is_once = update.role == "optimize" and (job_of(update) in UPDATE_JOBS or not self.source.merging)
        if not (state[0] is value and is_alike and is_once and min(*numbers[0], c.incr_ratio) > 0):
            return False
        self.findings.loss_scaling.add((*map(min, numbers), *form_of(update).settings.items()))
        return True

    def _accumulated(self, relations: Relations, buffer: Any, addend: Held | None) -> Held:
        spec = spec_of(buffer)
        if addend is None or addend.is_filled_with(0):
            held = relations.filled(spec, 0)
        else:
            held = Held(spec.shape, spec.dtype, loss=addend.loss)
        for symbol, tiles in addend.tiles.items() if addend else ():
            for total, factor in self.source.sums.get(symbol, ()):
                assert addend is not None
                own = each(_summed, (addend.shape, total.shape, factor), tiles)
                summed = Held(addend.shape, addend.dtype, {total: own} if own else {})
                if addend.shape == spec.shape or math.prod(spec.shape) == 1:
                    held.tiles |= regrouped(summed, spec.shape, relations.count)
        return held

    def _claim_variables(self, relations: Relations, symbols: Mapping[str, SourceTensor], when: str) -> None:
        names = {symbol: name for name, symbol in self.source.inputs.items()} if self.invariants else {}
        for value, op in self.variables.items():
            invariant, name = self.invariants.get(value), name_of(op)
            symbol = symbols.get(name if invariant is None else names.get(invariant, ""), invariant)
            self.findings.named.add(("variable", name))
            if symbol is not None and value not in self.addends:
                layout = layout_of(op) if symbol.number != 0 or invariant is None else spec_of(value)
                self.findings.claim(f"'{name}' {when}", symbol, layout, Claim(op, self.program, relations.of(value)))

    def _follow(self, relations: Relations, ops: Sequence[Op]) -> Process:
        for op in ops:
            definition = op.definition
            if definition.declares:
                relations.put(op.results[0], self._input(op))
            elif definition.publishes:
                self._publish(relations, op)
            elif op.regions:
                yield from self._regions(relations, op)
            elif definition.may_write and not self.addends.keys().isdisjoint(relations.storage.written_by(op)):
                buffer = relations.storage.of(op.operand_values[0])
                if not isinstance(op, AddInplaceOp) or self.addends[buffer] is not None:
                    raise PirError("an accumulator can only be added to, once for each micro-batch", op)
                self.addends[buffer] = relations.of(op.y)
            elif definition.communicates:
                yield from self._communicate(relations, op)
            elif isinstance(op, UpdateLossScalingInplaceOp) and not self.source.scales_loss:
                if not relations.of(op.found_infinite).is_filled_with(0):
                    raise PirError("the loss scale depends on more than overflows", op)
                for buffer in relations.storage.written_by(op):
                    relations.state[buffer] = replace(relations.state[buffer], numbers=None, tiles={})
            elif op.operand_values:
                relations.compute(op)

    def _regions(self, relations: Relations, op: Op) -> Process:
        storage, rank = relations.storage, relations.ranks[0]
        written = overwritten_by(op, storage)
        layouts = [*(op.attr("layouts") or map(spec_of, op.results)), *map(self._layout, written)]
        read = {symbol for value in inputs_of(op) if spec_of(value) for symbol in relations.of(value).tiles}
        region = counterpart(op, layouts, read, self.regions_left)
        self.regions_left.remove(region)
        name = f"{op.definition.short_name} number {self.source.regions.index(region) + 1}"
        condition = [spec_of(op.operand_values[0])]
        is_loop = isinstance(op, WhileOp)
        given = layouts if is_loop else layouts[len(layouts) - len(written) :]

        def here(symbols: Sequence[SourceTensor], layouts: Sequence[Spec], buffers: Sequence[Buffer]) -> list[Any]:
            own = [pair for pair in enumerate(layouts) if not pair[1].dist or rank in pair[1].dist.mesh]
            if len(own) != len(buffers) or len(symbols) != len(layouts):
                raise PirError(f"{op.name} does not have the values that its layouts name", op)
            return [(index, symbols[index], layout, buffer) for (index, layout), buffer in zip(own, buffers)]

        def show(
            when: str, symbols: Sequence[SourceTensor], layouts: Sequence[Spec], values: Sequence[SSAValue]
        ) -> None:
            for index, symbol, layout, buffer in here(symbols, layouts, [*storage.flat(values), *written]):
                self.findings.claim(
                    f"value {index} {when}", symbol, layout, Claim(op, self.program, relations.get(buffer))
                )

        def assume(symbols: Sequence[SourceTensor], layouts: Sequence[Spec], values: Sequence[SSAValue]) -> None:
            for _, symbol, layout, buffer in here(symbols, layouts, [*values, *written]):
                relations.put(buffer, self._given(op, symbol, layout, buffer_spec(buffer) or layout))

        show(f"that enters {name}", region.entering, condition + given, op.operand_values)
        for index, (body, symbols) in enumerate(zip(bodies_of(op), region.yielded)):
            ops, yielded = body_and_yield(body)
            assume(region.given, given, body.args)
            yield from self._follow(relations, ops)
            show(f"that region {index} of {name} yields", symbols, condition + layouts if is_loop else layouts, yielded)
        assume(region.leaving, layouts, op.results)

    def _layout(self, buffer: Buffer) -> Spec:
        return next((layout_of(op) for value, op in self.variables.items() if value is buffer), None) or cast(
            Spec, buffer_spec(buffer)
        )

    def _publish(self, relations: Relations, op: Op) -> None:
        name = name_of(op)
        if name not in self.source.outputs:
            raise PirError(f"the source has no output '{name}'", op)
        if self.execution.micro_batches > 1 and (job_of(op) in UPDATE_JOBS) != (name in self.source.outputs_of_update):
            raise PirError(f"'{name}' is not yielded as often as in the source", op)
        self.findings.named.add(("output", name))
        claim = Claim(op, self.program, relations.of(op.operand_values[0]))
        self.findings.claim(f"the output '{name}'", self.source.outputs[name], layout_of(op), claim)

    def _communicate(self, relations: Relations, op: Op) -> Process:
        operands = [relations.of(value) for value in op.operand_values if kind_of(value)]
        arrival = Arrival(op, self.program, operands[0] if operands else None)
        members = self.meetings.among(op, self.program)
        if -1 in members:
            raise PirError(f"{op.name} needs a rank that has no program", op)
        spec = spec_of(op.results[0]) if op.results else None
        held = Held(spec.shape, spec.dtype) if spec else None
        if isinstance(op, AllToAllVOp) and held:
            if len(members) > 1:
                raise PirError("tokens travel between ranks whose programs differ", op)
            travelled(op, self.network.rings([arrival])[0], operands[0], operands[1], held)
            held.loss = next((one.loss for one in operands if one.loss), None)
        else:
            content, arrivals = yield Event(op, "all_reduce", members, Spec((), "bool")), arrival
            if held:
                unpack(held, content)
                if not held.tiles and not held.is_packed and not held.is_empty:
                    held.loss = _loss(op, arrivals)
        if held:
            relations.put(relations.storage.of(op.results[0]), held)


def _summed(shape: Shape, whole: Shape, factor: Fraction, tile: HeldTile) -> HeldTile:
    """A constant's tile has no start, and only parts of a sum commute with the sum over the micro-batches."""
    ensure((not tile.share or (tile.share.kind == "sum" and not tile.share.outer)) and len(shape) == len(whole))
    return HeldTile(tile.start or open_tile(shape, whole, None).start, scaled(tile.share, factor))


def _loss(op: Op, arrivals: Sequence[Arrival]) -> Loss:
    held = [(ranks_of(arrival.program), arrival.held) for arrival in arrivals if arrival.held]

    def reason() -> str:
        ends = ((ranks[at], describe_held(one, at)) for ranks, one in held[:2] for at in sorted({0, len(ranks) - 1}))
        brought = "; ".join(f"rank {rank} brings {what}" for rank, what in ends)
        return f"{brought}\n  needed: parts of one box of one value, for this reduction"

    return next((one.loss for _, one in held if one.loss), Loss(op, ranks_of(arrivals[0].program)[0], reason))
