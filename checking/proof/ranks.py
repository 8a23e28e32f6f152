"""Relates each value of one program to the source, op by op."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.execution.storage import Buffer, Storage
from ...core.diagnostics import PirError
from ...core.sizes import Size
from ...dialects.dist.mesh import Group
from ...dialects.dist.tensors import FLOATS, Spec
from ...dialects.dist.tiles import Offset, resolved
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.rule import WHOLE
from ...dialects.pir.experts import runs_experts
from ...dialects.pir.module import body_ops, inside, layout_of, ranks_of, specs_in
from .algebra import OWN_RULES, note_moves
from .blocks import relate_by_blocks
from .experts import run_at_experts
from .forms import Form, copied_operand, fill_of, form_of, regrouped_operand, require_rule, stream_of, verify_settings
from .matching import Told, counts_from, identity_of, matched, regrouped
from .packing import BoxMove
from .relations import Held, HeldTile, Loss, PerRank, SourceTensor, describe_held, each, per_rank, same_for
from .source import Source


def _as_number(number: Any) -> Any:
    if isinstance(number, Size):
        return number
    return float(number)


def _copy(held: Held, spec: Spec) -> Held:
    """Only a constant changes its shape in a copy."""
    if (held.shape, held.dtype) == (spec.shape, spec.dtype):
        return held
    packing = held.packing if held.shape == spec.shape else None
    return replace(held, shape=spec.shape, dtype=spec.dtype, tiles=dict(held.tiles), packing=packing)


def _are_tame(form: Form, inputs: Sequence[Held]) -> bool:
    """Whether an op that the source lacks cannot make a NaN of zeros."""
    if form.name.startswith("pd_op.divide") and not (inputs[1].numbers and all(inputs[1].numbers.items)):
        return False
    floats = (held.numbers for held in inputs if held.dtype in FLOATS)
    return all(numbers and all(abs(number) < math.inf for number in numbers.items) for numbers in floats)


class Relations:
    """For the ranks that share a program."""

    def __init__(self, source: Source, program: Op, ops: Sequence[Op], windows: Mapping[Op, tuple[Any, int]]) -> None:
        self.source, self.program, self.windows = source, program, windows
        self.ranks, self.storage = ranks_of(program), Storage(ops)
        self.count = len(self.ranks)
        self.state: dict[Buffer, Held] = {}
        self._by_rank: dict[object, PerRank] = {}

    def by_rank(self, value: Any) -> PerRank:
        """An attribute's value, with each `Offset` resolved."""
        if value not in self._by_rank:
            self._by_rank[value] = per_rank(tuple(resolved(value, rank) for rank in self.ranks))
        return self._by_rank[value]

    def get(self, buffer: Buffer) -> Held:
        # A constant is related only if something reads it as a tensor.
        if buffer not in self.state:
            self.compute(producer(buffer[0] if isinstance(buffer, tuple) else buffer))
        return self.state[buffer]

    def of(self, value: SSAValue) -> Held:
        return self.get(self.storage.of(value))

    def filled(self, spec: Spec, number: Any) -> Held:
        held = Held(spec.shape, spec.dtype)
        if isinstance(number, Offset):
            held.numbers = each(_as_number, (), self.by_rank(number))
            number = held.numbers.items[0] if held.numbers and len(set(held.numbers.items)) == 1 else None
        if isinstance(number, Size):
            held.tiles[self.source.constant(number)] = same_for(self.count, HeldTile(()))
        elif number is not None:
            self.fill(held, float(bool(number)) if spec.dtype == "bool" else number)
        return held

    def fill(self, held: Held, number: float) -> None:
        held.numbers = same_for(self.count, float(number))
        held.tiles[self.source.constant(number)] = same_for(self.count, HeldTile(()))

    def put(self, buffer: Buffer, held: Held) -> None:
        """Adds what follows from the relations."""
        for symbol in list(held.tiles) if self.source.bridges else ():
            self._bridge(held, symbol)
        for symbol, tiles in list(held.tiles.items()) if held.numbers is None else ():
            if symbol.number is not None and tiles is same_for(self.count, HeldTile(())):
                self.fill(held, symbol.number)
        self.state[buffer] = held

    def _bridge(self, held: Held, symbol: SourceTensor) -> None:
        for other, function, (mesh, *settings) in self.source.bridges.get(symbol, ()):
            if (
                other not in held.tiles
                and (mesh is None or self.ranks[0] in mesh)
                and len(held.shape) == len(other.shape or ())
            ):
                tiles = each(function, (None, *settings, held.shape), held.tiles[symbol])
                if tiles:
                    held.tiles[other] = tiles
                    self._bridge(held, other)

    def compute(self, op: Op) -> None:
        if op.definition.views or op.definition.is_plumbing:
            return
        verify_settings(op)
        buffers, specs = self.storage.flat(op.results), specs_in(op.results)
        if (number := fill_of(op)) is not None:
            self.put(buffers[0], self.filled(spec_of(op.results[0]), number))
        elif copied := copied_operand(op):
            self.put(buffers[0], _copy(self.of(copied), spec_of(op.results[0])))
        else:
            results = {index: Held(spec.shape, spec.dtype) for index, spec in enumerate(specs) if spec}
            inputs = self._relate(op, results)
            for index, held in results.items():
                if not (held.tiles or held.is_empty or held.routed or held.numbers):
                    held.loss = self._loss(op, inputs, held)
                self.put(buffers[index], held)

    def _over(self, held: Held) -> str:
        """The mesh axes along which the first rank's neighbours hold other parts of its box."""
        tiles = dict(zip(self.ranks, next(iter(held.tiles.values())).items)) if held.tiles else {}
        layouts = (layout_of(op).dist for op in body_ops(inside(self.program)) if op.definition.declares)
        mesh = next((dist.mesh for dist in layouts if dist and self.ranks[0] in dist.mesh), None)
        own, names = tiles.get(self.ranks[0]), list[str]()
        for axis, name in enumerate(mesh.names) if mesh and own and own.share else ():
            assert mesh is not None and own is not None
            others = (tiles.get(rank, own) for rank in Group(mesh, (axis,)).members(self.ranks[0]))
            if any(other.start == own.start and other is not own for other in others):
                names.append(name)
        return f" over {' and '.join(names)}" if names else ""

    def _explained(self, op: Op, inputs: Sequence[Held]) -> str:
        form = form_of(op)
        ports = [side.port for side in form.inputs]
        holds = "; ".join(
            f"'{port}' holds {describe_held(held)}{self._over(held)}" for port, held in zip(ports, inputs)
        )
        first = next((symbol for held in inputs for symbol in held.tiles if symbol.shape is not None), None)
        readers = {name for name, symbol in self.source.readers if symbol is first}
        needed = "the source has no such op"
        if form.name in readers:
            needed = "the source's settings, and tiles that fit each other, with their reductions complete"
        elif readers:
            needed = f"the source applies {' and '.join(sorted(readers))} to that"
        return f"{holds}\n  needed: {needed}" if holds else needed

    def _loss(self, op: Op, inputs: Sequence[Held], result: Held) -> Loss | None:
        """Elements that are only on their way to a collective are not lost."""
        earlier = next((held.loss for held in inputs if held.loss), None)
        if earlier or (result.packing and any(held.tiles or held.packing for held in inputs)):
            return earlier
        return Loss(op, self.ranks[0], lambda: self._explained(op, inputs))

    def _relate(self, op: Op, results: Mapping[int, Held]) -> list[Held]:
        require_rule(op)
        if op.definition.has_effect and not op.results:
            raise PirError(f"{op.name} is unknown, so the proof has no rule for it", op)
        if operand := regrouped_operand(op):
            held = self.of(operand)
            results[0].tiles = {} if held.is_empty else regrouped(held, results[0].shape, self.count)
            results[0].numbers = held.numbers
            note_moves(self, results[0], [BoxMove(held)])
            return [held]
        form, buffers = form_of(op), self.storage.flat(op.operand_values)
        inputs = [self.get(buffers[side.at]) for side in form.inputs]
        own = [results[side.at] for side in form.results]
        if all(held.is_empty for held in own) and form.name != "pd_op.slice":
            return inputs
        if runs_experts(op) and inputs[1].routed:
            run_at_experts(self.source, form, inputs, self.by_rank(call_of(op).first_expert), own)
            return inputs
        if op.definition.is_optimizer and not self.source.scales_loss:
            form, inputs = self._never_skipped(form, inputs)
        told = self._told(op)

        def relate(form: Form, inputs: Sequence[Held]) -> list[dict[SourceTensor, PerRank]]:
            return matched(self.source, op, form, inputs, told, self.count)

        for held, tiles in zip(own, relate(form, inputs)):
            held.tiles = tiles
        self._fold(op, form, inputs, own)
        rule = OWN_RULES.get(form.name)
        if rule:
            rule(self, op, inputs, own)
        is_lost = not any(held.tiles or held.packing for held in own)
        if is_lost and told.stream is None and any(held.is_packed and not held.tiles for held in inputs):
            relate_by_blocks(form, inputs, own, self.count, relate)
        return inputs

    @staticmethod
    def _never_skipped(form: Form, inputs: list[Held]) -> tuple[Form, list[Held]]:
        """An update that is never skipped is one without that operand."""
        kept = [side.port != "skip_update" or not held.is_filled_with(0) for side, held in zip(form.inputs, inputs)]
        if all(kept):
            return form, inputs
        return replace(form, inputs=tuple(itertools.compress(form.inputs, kept))), [*itertools.compress(inputs, kept)]

    def _told(self, op: Op) -> Told:
        start, size = self.windows.get(op) or (counts_from(op), None)
        counted_from, stream = None if start is None else self.by_rank(start), stream_of(op)
        if stream is None:
            return Told(counted_from, size)
        origin = (0,) * len(form_of(op).results[0].shape)
        offset = op.attr("rng_offset", origin)
        if not isinstance(offset, tuple) or len(offset) != len(origin):
            raise PirError("rng_offset needs an entry for each dimension", op)
        return Told(counted_from, size, self.by_rank(offset), stream)

    def _fold(self, op: Op, form: Form, inputs: Sequence[Held], results: Sequence[Held]) -> None:
        """A reduction over nothing gives its identity, and a linear op takes zeros to zeros."""
        lacking = {f for side in form.inputs for f, size in zip(side.dims, side.shape) if size == 0} - {
            WHOLE,
            *form.whole,
        }
        groups = (
            [held for side, held in zip(form.inputs, inputs) if side.port in entry.split("+")]
            for entry in form.rule.linear
        )
        is_zero = "sum" in form.rule.carries and any(
            g and all(h.is_filled_with(0) or h.is_empty for h in g) for g in groups
        )
        for side, held in zip(form.results, results):
            if side.at not in form.whole_results and not (form.rule.reduce == "avg" and lacking):
                if lacking - set(side.dims):
                    self.fill(held, identity_of(form.rule.reduce, held.dtype))
                elif is_zero and not any(one.is_empty for one in inputs) and (held.tiles or _are_tame(form, inputs)):
                    self.fill(held, 0)
