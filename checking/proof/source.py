"""Numbers the values of the source program, so that equal ops on equal tensors are one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...analysis.execution.order import read_values
from ...analysis.execution.storage import Buffer, Storage, buffer_spec
from ...core.diagnostics import PirError, position_of, require
from ...core.sizes import Size
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Box, Shape, box_shape, tile
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import ArangeOp, DataOp, TransposeOp, UpdateLossScalingInplaceOp
from ...dialects.pir import RotateOp
from ...dialects.pir.cuts import cut_of
from ...dialects.pir.module import (
    bodies_of,
    body_ops,
    draws,
    inputs_of,
    is_variable,
    name_of,
    schedule_of,
    specs_in,
    startup_of,
)
from .forms import Form, copied_operand, fill_of, form_of, regrouped_operand, require_rule, rounded, stream_of
from .lemmas import LEMMAS, emit_lemma
from .regions import Region, body_and_yield, overwritten_by
from .relations import HeldTile, SourceTensor, ensure
from .shares import nothing, scaled, side_by_side


class SourceOp(NamedTuple):
    """One way to compute some symbols. `way` is None for the op that defines them."""

    form: Form
    inputs: tuple[SourceTensor, ...]
    results: Mapping[int, SourceTensor]
    op: Op
    way: object = None


class Merging(NamedTuple):
    """How the update is to take the gradients of several micro-batches."""

    micro_batches: int
    avg: bool
    weight: str | None

    def __str__(self) -> str:
        kind = ("weighted " if self.weight else "") + ("mean" if self.avg else "sum")
        return f", with the {kind} of {self.micro_batches} gradients"


Bridge = tuple[SourceTensor, Callable[..., HeldTile], tuple[Any, ...]]


def _into_piece(_mesh: None, box: Box, shape: Shape, tile: HeldTile) -> HeldTile:
    ensure(
        all(
            (low if s is None else s) >= low and (low if s is None else s) + n <= high
            for s, n, (low, high) in zip(tile.start, shape, box)
        )
    )
    return HeldTile(tuple(None if s is None else s - low for s, (low, _) in zip(tile.start, box)), tile.share)


def _into_whole(
    _mesh: Mesh, box: Box, whole: Shape, place: tuple[int, int, Fraction], way: object, _: Shape, tile: HeldTile
) -> HeldTile:
    index, count, weight = place
    starts = zip(tile.start or [None] * len(box), box, whole)
    start = tuple(s if high - low == size else (s or 0) + low for s, (low, high), size in starts)
    shares = [tile.share if other == index else nothing("sum") for other in range(count)]
    return HeldTile(start, scaled(side_by_side("sum", shares, way), weight))


def _rotated(_mesh: None, axis: int, shift: int, size: int, shape: Shape, tile: HeldTile) -> HeldTile:
    start = list(tile.start)
    if start and (first := start[axis]) is not None:
        start[axis] = moved = (first + shift) % size
        ensure(moved + shape[axis] <= size)
    return HeldTile(tuple(start), tile.share)


class Source:
    def __init__(self, module: ModuleOp, merging: Merging | None) -> None:
        """`merging` is given where the lowered program merges micro-batches and the source does not."""
        self.merging, block = merging, module.body.block
        self.symbols: dict[Hashable, Any] = {}
        # The nodes that have a name, by a symbol that they read. Those that read nothing are under their settings.
        self.readers: dict[tuple[str, Hashable], list[SourceOp]] = {}
        self.definitions: dict[SourceTensor, SourceOp] = {}
        self.counts: list[SourceTensor] = []
        self.regions: list[Region] = []
        self.bridges: dict[SourceTensor, list[Bridge]] = {}
        # What the sum of a symbol over the micro-batches is, as a multiple of another.
        self.sums: dict[SourceTensor, list[tuple[SourceTensor, Fraction]]] = {}
        self.inputs: dict[str, SourceTensor] = {}
        self.declarations = {name_of(op): op for op in body_ops(block) if op.definition.declares}
        self.initial: dict[str, SourceTensor] = {}
        self.outputs: dict[str, SourceTensor] = {}
        self.state: dict[Buffer, SourceTensor] = {}
        self._number_startup(body_ops(startup_of(block)))
        # A variable that startup does not set comes from the user.
        self.given_to_startup = {
            name for name, op in self.declarations.items() if is_variable(op)
        } - self.initial.keys()
        self.given_to_startup |= {name_of(op) for op in body_ops(startup_of(block)) if op.definition.declares}
        ops = body_ops(block)
        self.scales_loss = any(isinstance(op, UpdateLossScalingInplaceOp) for op in ops)
        self.storage, is_scheduled = Storage(ops), merging or schedule_of(block)
        update = [op for op in ops if is_scheduled and op.role == "optimize" and op.operand_values]
        later = set(update)
        self._number([op for op in ops if op not in later])
        self.before_update = self._variables(ops)
        if merging:
            self._merge_gradients(ops, update, merging)
        self.outputs_of_update = {name_of(op) for op in update if op.definition.publishes}
        self._number(update)
        self.final = self._variables(ops)

    def _variables(self, ops: Sequence[Op]) -> dict[str, SourceTensor]:
        found: dict[str, SourceTensor] = {}
        for op in filter(is_variable, ops):
            if found.setdefault(name_of(op), self.state[op.results[0]]) is not self.state[op.results[0]]:
                raise PirError(f"the source's own copies of '{name_of(op)}' are updated differently", op)
        return found

    def input(self, name: str, spec: Spec) -> SourceTensor:
        return self.inputs.setdefault(name, SourceTensor(spec.shape, spec.dtype, f"'{name}'"))

    def constant(self, number: float | Size) -> SourceTensor:
        if isinstance(number, Size):
            return self.symbols.setdefault(("constant", number), SourceTensor(None, "", f"the size {number}"))
        key = ("constant", rounded(float(number)))
        return self.symbols.get(key) or self.symbols.setdefault(
            key, SourceTensor(None, "", f"the constant {number:g}", number)
        )

    def _new(self, spec: Spec, op: Op) -> SourceTensor:
        at = position_of(op)
        return SourceTensor(
            spec.shape, spec.dtype, f"a result of {op.definition.short_name}" + (f" ({at})" if at else "")
        )

    def _number_startup(self, ops: Sequence[Op]) -> None:
        """A value that the user gives takes the place of an initial one, for all that is derived from it."""
        self.storage = Storage(ops)
        setters = [op for op in ops if op.definition.publishes]
        given, first = {self.storage.of(op.operand_values[0]): op for op in setters}, dict[Buffer, SourceTensor]()
        for op in ops:
            for buffer in given.keys() & first.keys() & set(self.storage.written_by(op)):
                self.state[buffer] = first[buffer]
            self._number([] if op.definition.publishes else [op])
            for buffer in given.keys() & set(self.storage.flat(op.results)):
                first[buffer] = self.state[buffer]
                self.state[buffer] = self.input(name_of(given[buffer]), spec_of(given[buffer].operand_values[0]))
        self.initial = {name_of(op): first[self.storage.of(op.operand_values[0])] for op in setters}

    def _of(self, value: SSAValue) -> SourceTensor:
        return self.state[self.storage.of(value)]

    def _number(self, ops: Sequence[Op]) -> None:
        for op in ops:
            definition = op.definition
            if definition.publishes:
                self.outputs[name_of(op)] = self._of(op.operand_values[0])
            elif not definition.is_plumbing:
                try:
                    results = self._results(op)
                except PirError as error:
                    raise error.located(op) from None
                buffers = self.storage.flat(op.results)
                self.state.update((buffers[index], symbol) for index, symbol in results.items())

    def _results(self, op: Op) -> Mapping[int, SourceTensor]:
        require_rule(op)
        require(all(spec.is_known for spec in specs_in(op.results) if spec), f"{op.name} has a dynamic size")
        if op.definition.declares:
            return {0: self.input(name_of(op), spec_of(op.results[0]))}
        if op.definition.views:
            return {}
        if (number := fill_of(op)) is not None:
            return {0: self.constant(number)}
        if copied := copied_operand(op):
            return {0: self._of(copied)}
        if regrouped := regrouped_operand(op):
            return {0: self.reshaped(self._of(regrouped), spec_of(op.results[0]).shape)}
        if op.definition.cuts_mesh:
            return self._cut(op)
        if op.regions:
            return self._regions(op)
        return self._computed(op)

    def _regions(self, op: Op) -> Mapping[int, SourceTensor]:
        """What a body is given, and what the op yields, are new symbols."""
        written, bodies = overwritten_by(op, self.storage), bodies_of(op)
        specs = [cast(Spec, buffer_spec(buffer)).plain for buffer in (*op.results, *written)]
        region = Region(op, [self._of(value) for value in inputs_of(op) if spec_of(value)], specs)
        self.regions.append(region)
        region.entering = [self.state[buffer] for buffer in (*self.storage.flat(op.operand_values), *written)]
        given = [*(bodies[0].args if bodies else ()), *written]
        region.given = [self._new(cast(Spec, buffer_spec(buffer)), op) for buffer in given]
        for body in bodies:
            self.state.update(zip(given, region.given))
            ops, yielded = body_and_yield(body)
            self._number(ops)
            region.yielded.append([self.state[buffer] for buffer in (*self.storage.flat(yielded), *written)])
        region.leaving = [self._new(spec, op) for spec in specs]
        self.state.update(zip(written, region.leaving[len(op.results) :]))
        return dict(enumerate(region.leaving[: len(op.results)]))

    def reshaped(self, symbol: SourceTensor, shape: Shape) -> SourceTensor:
        if symbol.shape is None:
            return symbol
        symbol.family.setdefault(symbol.shape, symbol)
        return symbol.family.setdefault(shape, SourceTensor(shape, symbol.dtype, symbol.about, family=symbol.family))

    def _node(self, op: Op) -> tuple[Form, tuple[SourceTensor, ...]]:
        form, buffers = form_of(op), self.storage.flat(op.operand_values)
        return form, tuple(self.state[buffers[side.at]] for side in form.inputs)

    def _add(self, node: SourceOp) -> None:
        for key in set(node.inputs) or [(stream_of(node.op), rounded(tuple(node.form.settings.values())))]:
            self.readers.setdefault((node.form.name, key), []).append(node)

    def _computed(self, op: Op) -> Mapping[int, SourceTensor]:
        form, inputs = self._node(op)
        key = (form.key, op.attr("rng_id") if draws(op) else None, *inputs)
        if key not in self.symbols:
            specs = specs_in(op.results)
            folded = self._folded(op, inputs)
            results = folded or {side.at: self._new(cast(Spec, specs[side.at]), op) for side in form.results}
            self.symbols[key], node = results, SourceOp(form, inputs, results, op, op if folded else None)
            self.definitions.update({} if folded else dict.fromkeys(results.values(), node))
            self._add(node)
            if isinstance(op, ArangeOp) and (form.settings.get("start"), form.settings.get("step")) == (0, 1):
                self.counts.append(results[0])
            if isinstance(op, RotateOp):
                settings = None, op.axis, op.shift, spec_of(op.x).shape[op.axis]
                self.bridges.setdefault(inputs[0], []).append((results[0], _rotated, settings))
            if op.name in LEMMAS:
                self._add_lemma(op, results)
        return self.symbols[key]

    def _folded(self, op: Op, inputs: Sequence[SourceTensor]) -> Mapping[int, SourceTensor] | None:
        """Two transposes in a row are one."""
        inner = self.definitions.get(inputs[0]) if isinstance(op, TransposeOp) else None
        if inner is None or not isinstance(inner.op, TransposeOp) or inner.inputs[0].shape is None:
            return None
        b, perm = Emitter(), [inner.op.perm[axis] for axis in op.attr("perm")]
        return {0: self.emitted(b, b.transpose(self.stand_in(inner.inputs[0], spec_of(inner.op.x)), perm=perm))}

    def stand_in(self, symbol: SourceTensor, spec: Spec) -> SSAValue:
        value = DataOp.make([], [spec.plain], {}).results[0]
        self.state[value] = symbol
        return value

    def emitted(self, b: Emitter, value: SSAValue) -> SourceTensor:
        """Numbers the emitter's ops, and empties it."""
        ops, b.ops = b.ops, []
        self.storage.extend(ops)
        self._number(ops)
        return self._of(value)

    def _add_lemma(self, op: Op, results: Mapping[int, SourceTensor]) -> None:
        b = Emitter().like(op)
        for index, value in enumerate(emit_lemma(b, op)):
            self.emitted(b, value)
            if index in results:
                self._add(SourceOp(*self._node(producer(value)), {0: results[index]}, producer(value), producer(value)))

    def _cut(self, op: Op) -> Mapping[int, SourceTensor]:
        layout, inputs = cut_of(op).layout, [self._of(value) for value in op.operand_values]
        dist, partial = layout.placed, layout.placed.partial_status
        boxes = [tile(layout.shape, dist, index) for index in range(len(dist.mesh.ranks))]
        if op.definition.cuts_mesh == "split":
            require(not partial, "the terms of a partial tensor are not defined")
            pieces = [
                inputs[0]
                if inputs[0].shape in (None, box_shape(box))
                else self.symbols.setdefault((inputs[0], box), self._new(layout.with_shape(box_shape(box)), op))
                for box in boxes
            ]
            for piece, box in dict(zip(pieces, boxes)).items():
                if piece is not inputs[0]:
                    self.bridges.setdefault(inputs[0], []).append((piece, _into_piece, (None, box)))
            return dict(enumerate(pieces))
        places = [tuple(dist.mesh.coordinates[index][axis] for axis in partial) for index in range(len(boxes))]
        terms, firsts = sorted(set(places)), dict[object, SourceTensor]()
        for piece, *spot in zip(inputs, boxes, places):
            require(firsts.setdefault(tuple(spot), piece) is piece, "pieces that should be equal may differ")
        if len(firsts) == 1:
            return {0: inputs[0]}
        whole = self.symbols.setdefault((layout, *inputs), self._new(layout, op))
        weight = Fraction(math.prod(dist.mesh.shape[axis] for axis, kind in partial.items() if kind == "avg"))
        for index, (piece, box, place) in enumerate(zip(inputs, boxes, places)):
            settings = (
                box,
                layout.shape,
                (terms.index(place), len(terms), weight),
                (whole, box) if dist.is_split else whole,
            )
            ranks = cut_of(op).pieces[index].placed.mesh
            self.bridges.setdefault(piece, []).append((whole, _into_whole, (ranks, *settings)))
        return {0: whole}

    def _merge_gradients(self, ops: Sequence[Op], update: Sequence[Op], merging: Merging) -> None:
        """The update reads the mean, the sum or the weighted mean of each gradient over the micro-batches."""
        weight = None
        if merging.weight:
            published = next((op for op in ops if op.definition.publishes and name_of(op) == merging.weight), None)
            require(published, f"the source has no output '{merging.weight}' to weigh by")
            weight = published and published.operand_values[0]
        made = {
            b: op
            for op in ops
            if op.role == "backward" and op.operand_values and not op.definition.is_plumbing
            for b in self.storage.flat(op.results)
        }
        read = {
            buffer: None
            for op in update
            if not op.definition.is_plumbing
            for buffer in self.storage.flat(read_values(op))
        }
        for buffer in (b for b in read if b in made and not (isinstance(b, SSAValue) and is_variable(producer(b)))):
            spec = buffer_spec(buffer)
            if spec and spec.is_float:
                self.state[buffer] = self._merged(self.state[buffer], spec.plain, weight, merging)

    def _summed(self, symbol: SourceTensor, spec: Spec, factor: int = 1) -> SourceTensor:
        if ("sum", symbol, spec.shape) not in self.symbols:
            total = self.symbols["sum", symbol, spec.shape] = SourceTensor(
                spec.shape, spec.dtype, f"the merged {symbol.about.removeprefix('a ')}"
            )
            self.sums.setdefault(symbol, []).append((total, Fraction(factor)))
        return self.symbols["sum", symbol, spec.shape]

    def _merged(self, symbol: SourceTensor, spec: Spec, weight: SSAValue | None, merging: Merging) -> SourceTensor:
        if ("merged", symbol, spec.shape) in self.symbols:
            return self.symbols["merged", symbol, spec.shape]
        if weight is None:
            merged = self._summed(symbol, spec, merging.micro_batches if merging.avg else 1)
        else:
            b, spec = Emitter(), spec.with_dtype("float32")
            w, gradient = Term(b, weight).to("float32").view(), Term(b, self.stand_in(symbol, spec))
            weighed = w.to("bool").choose(gradient * w, gradient.full_like(0.0, dtype="float32"))
            merged = self._summed(self.emitted(b, weighed.value), spec)
            if merging.avg:
                total = Term(
                    b,
                    self.stand_in(self.reshaped(self._summed(self._of(w.value), w.spec), (1,)), Spec((1,), "float32")),
                )
                inverse = total.to("bool").choose(total.reciprocal(), total.full_like(0.0, dtype="float32"))
                merged = self.emitted(b, b.scale(self.stand_in(merged, spec), inverse.value))
        self.symbols["merged", symbol, spec.shape] = merged
        node = self.definitions.get(symbol)
        if node and node.form.name in ("pd_op.add_n", "pd_op.slice") and node.op.role == "backward":
            # These commute with merging, so a rank may leave them to the update.
            specs = (Spec(side.shape, spec.dtype) for side in node.form.inputs)
            if all(side.port in ("inputs", "input") for side in node.form.inputs):
                inputs = tuple(self._merged(*pair, weight, merging) for pair in zip(node.inputs, specs))
                self._add(SourceOp(node.form, inputs, {0: merged}, node.op, (node.op, "merged")))
        return merged
