"""The ways in which an op can run on a mesh, which follow from its sharding rule.

Each mesh axis makes one choice: replicate, split one factor, or let a partial pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.caching import Memo, bounded_cache
from ...core.diagnostics import PirError, counted, require
from ...core.sizes import divides, example, symbols_in
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REPLICATE, OpDistAttr, Partial, Placement, Shard, TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import flat_cuts
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.definition import localizer_of
from ...dialects.opdef.operation import Op, kinds_of, spec_of, written_operands
from ...dialects.opdef.rule import WHOLE
from ...dialects.opdef.rule_text import RULE, given_rule
from ...dialects.opdef.schema import Port
from ..slots import port_at

# It stands in the place of a factor, for a choice that `Rule.regrouped` allows.
_REGROUPED = "regrouped"


class Slot(NamedTuple):
    """One tensor of an op. `spec` is None for a null, and `dims` for a tensor that is always replicated."""

    port: Port
    spec: Spec | None
    dims: str | None
    written: bool = False


@dataclass(frozen=True, eq=False)
class Choice:
    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    factor: str | None = None
    partial: Partial | None = None


class Space:
    """The choices of one call."""

    def __init__(self, op: Op) -> None:
        self.call = call_of(op)
        definition = op.definition
        self.rule = self.call.sharding_rule
        self.has_rule = definition.is_known or RULE in op.attributes
        operand_ports = [port_at(definition, index) for index in range(len(op.operand_values))]
        result_ports: Sequence[Port] = definition.results
        if definition.variadic:
            result_ports = [port_at(definition, 0)] * len(op.results)
        written = written_operands(op)
        try:
            if self.has_rule and not definition.is_known:
                self.rule, operand_ports, result_ports = given_rule(op)
            operands = [
                self._slots(port, spec_of(value), index in written)
                for index, (port, value) in enumerate(zip(operand_ports, op.operand_values))
            ]
            results = [self._slots(port, spec_of(value)) for port, value in zip(result_ports, op.results)]
        except PirError as error:
            raise PirError(f"the sharding rule of {op.name} {error.message}", op, error.hint) from None
        self.operands = [slot for group in operands for slot in group]
        self.results = [slot for group in results for slot in group]
        # For each result slot that is an operand slot's own buffer, that slot.
        self.aliases = {
            sum(map(len, results[:result])) + member: sum(map(len, operands[:operand])) + member
            for result, operand in definition.aliased_operands.items()
            if operand < len(operands)
            for member, slot in enumerate(operands[operand])
            if slot.spec is not None
        }
        self.sizes: dict[str, set[int]] = {}
        for slot in (*self.operands, *self.results):
            for factor, size in zip(slot.dims or "", slot.spec.shape if slot.spec else ()):
                if factor != WHOLE:
                    self.sizes.setdefault(factor, set()).add(size)
        self.replicate = Choice((REPLICATE,) * len(self.operands), (REPLICATE,) * len(self.results))
        splits = map(self._split, self.sizes)
        self.splits = {choice.factor: choice for choice in splits if self._keeps_buffers(choice)}
        self.regroupings = self._regroupings()
        self._passing: dict[Partial, list[Choice]] = {}

    def _slots(self, port: Port, kind: Spec | tuple[Spec, ...] | None, written: bool = False) -> list[Slot]:
        specs = kind if isinstance(kind, tuple) else (kind,)
        dims = None if port.is_setting else self.rule.dims.get(port.name)
        each = [dims] * len(specs) if dims is None or isinstance(dims, str) else dims
        require(len(each) == len(specs), f"names {len(each)} tensors for '{port.name}', which has {len(specs)}")
        for spec, own in zip(specs, each):
            if spec is not None and own is not None and len(own) != spec.ndim:
                raise PirError(f"gives '{port.name}' {counted(len(own), 'factor')}, but it is {spec.plain}")
        return [Slot(port, spec and spec.plain, d if spec else None, written) for spec, d in zip(specs, each)]

    def _split(self, factor: str) -> Choice:
        def placement(slot: Slot, otherwise: Placement) -> Placement:
            if slot.dims is None:
                return REPLICATE
            held = factor if factor in slot.dims else self.rule.along.get(factor, factor)
            return Shard(slot.dims.index(held)) if held in slot.dims else otherwise

        def left_over(slot: Slot) -> Placement:
            is_reduced = factor in self.rule.exchanged and slot.port.name not in self.rule.unreduced
            return REPLICATE if is_reduced else Partial(self.rule.reduce)

        operands = tuple(placement(slot, REPLICATE) for slot in self.operands)
        return Choice(operands, tuple(placement(slot, left_over(slot)) for slot in self.results), factor)

    def _regroupings(self) -> list[Choice]:
        """An axis splits a dimension of each shape, and the two have elements in common but do not begin together."""
        slots = (*self.operands, *self.results)
        shapes = {slot.port.name in self.rule.regrouped: slot.spec for slot in slots if slot.spec and slot.dims}
        if len(shapes) < 2 or self.aliases or not all(spec.is_static for spec in shapes.values()):
            return []

        def placements(side: Sequence[Slot], dims: Mapping[bool, int]) -> tuple[Placement, ...]:
            return tuple(Shard(dims[s.port.name in self.rule.regrouped]) if s.dims else REPLICATE for s in side)

        found: list[Choice] = []
        for old, new in itertools.product(range(shapes[False].ndim), range(shapes[True].ndim)):
            starts = math.prod(shapes[False].shape[:old]), math.prod(shapes[True].shape[:new])
            ends = starts[0] * shapes[False].shape[old], starts[1] * shapes[True].shape[new]
            if starts[0] != starts[1] and max(starts) < min(ends):
                dims = {False: old, True: new}
                found.append(Choice(placements(self.operands, dims), placements(self.results, dims), _REGROUPED))
        return found

    def regrouping(self, slot: Slot, placement: Placement) -> list[Choice]:
        """The further choices under which a sharded tensor stays as it is. They need the right ones on other axes."""
        if not self.regroupings or not isinstance(placement, Shard):
            return []
        index = next(index for index, own in enumerate((*self.operands, *self.results)) if own is slot)
        return [choice for choice in self.regroupings if (*choice.operands, *choice.results)[index] is placement]

    def _holds_same_elements(self, choices: Sequence[Choice], mesh: Mesh) -> bool:
        slots = (*self.operands, *self.results)
        rows = zip(*((*choice.operands, *choice.results) for choice in choices))
        cuts = {
            flat_cuts(slot.spec.shape, mesh.shape, row) for slot, row in zip(slots, rows) if slot.spec and slot.dims
        }
        return len(cuts) == 1 and None not in cuts

    def _keeps_buffers(self, choice: Choice) -> bool:
        return all(not self.results[r].spec or choice.results[r] is choice.operands[o] for r, o in self.aliases.items())

    def passing(self, partial: Partial) -> list[Choice]:
        """The choices that let `partial` through."""
        if partial not in self._passing:
            results = tuple(REPLICATE if slot.dims is None else partial for slot in self.results)
            groups = self.rule.linear if partial.reduce_type in self.rule.carries else ()
            choices = (
                Choice(
                    tuple(partial if s.spec and s.port.name in names else REPLICATE for s in self.operands),
                    results,
                    None,
                    partial,
                )
                for names in (group.split("+") for group in groups)
            )
            self._passing[partial] = [c for c in choices if partial in c.operands and self._keeps_buffers(c)]
        return self._passing[partial]

    def following(self, slot: Slot, placement: Placement) -> Choice | None:
        """The split under which a sharded tensor stays as it is."""
        return self.splits.get(slot.dims[placement.dim]) if slot.dims and isinstance(placement, Shard) else None

    def allows(self, choices: Sequence[Choice], mesh: Mesh) -> bool:
        """Whether the axes' choices can be combined."""
        factors = {choice.factor for choice in choices}
        if _REGROUPED in factors:
            if not self._holds_same_elements(choices, mesh):
                return False
            factors.clear()
        for factor in factors:
            if factor is not None and (len(self.sizes[factor]) > 1 or symbols_in([*self.sizes[factor]])):
                ways = math.prod(n for n, choice in zip(mesh.shape, choices) if choice.factor == factor)
                if not all(divides(ways, size) for size in self.sizes[factor]):
                    return False
        for factor, other in self.rule.along.items():
            ways = [math.prod(n for n, c in zip(mesh.shape, choices) if c.factor == f) for f in (factor, other)]
            needs = ((factor, ways[0]), (other, math.prod(ways)))
            if ways[0] > 1 and not all(divides(count, size) for f, count in needs for size in self.sizes[f]):
                return False
        kinds = [p for n, c in zip(mesh.shape, choices) for p in c.results if n > 1 and isinstance(p, Partial)]
        return all(kind.commutes_with(kinds[0]) for kind in kinds)

    def annotation(self, choices: Sequence[Choice], mesh: Mesh, chunk_id: int = -1) -> OpDistAttr:
        def dists(slots: Sequence[Slot], columns: Sequence[Sequence[Placement]]) -> tuple[TensorDistAttr | None, ...]:
            return tuple(slot.spec and TensorDistAttr(mesh, row) for slot, row in zip(slots, zip(*columns)))

        operands = dists(self.operands, [choice.operands for choice in choices])
        return OpDistAttr(mesh, operands, dists(self.results, [choice.results for choice in choices]), chunk_id)

    def exchange_bytes(self, choices: Sequence[Choice], annotation: OpDistAttr) -> float:
        """What the op all-reduces by itself."""
        total = 0.0
        for factor, count in self.rule.exchanged.items():
            ways = math.prod(n for n, choice in zip(annotation.mesh.shape, choices) if choice.factor == factor)
            slot, dist = next((s, d) for s, d in zip(self.results, annotation.results) if s.spec)
            if ways > 1 and slot.spec:
                sizes = slot.spec.with_dist(dist).largest_tile.shape
                rows = math.prod(n for n, f in zip(sizes, slot.dims or "") if f != factor)
                total += count * abs(example(rows)) * max(slot.spec.itemsize, 4) * 2 * (ways - 1) / ways
        return total


_SPACES = Memo[object, Space]()


def space_of(op: Op) -> Space:
    # A setting may come as one tensor or as a list of them, and its call is the same.
    key: object = call_of(op)
    if not op.definition.is_known:
        key = (key, op.attr(RULE))
    kinds = kinds_of(op.operand_values) if op.definition.settings else ()
    if tuple in map(type, kinds):
        key = (key, *[len(kind) for kind in kinds if type(kind) is tuple])
    return _SPACES.get(key) or _SPACES.keep(key, Space(op))


@bounded_cache
def choices_behind(space: Space, annotation: OpDistAttr) -> tuple[Choice, ...] | None:
    """The choices that give an annotation, or None if the op's rule allows no such thing."""
    mesh = annotation.mesh
    sides = ((space.operands, annotation.operands), (space.results, annotation.results))
    if any(len(slots) != len(dists) for slots, dists in sides):
        return None
    given: list[tuple[int, int, TensorDistAttr]] = []
    for side, (slots, dists) in enumerate(sides):
        for index, (slot, dist) in enumerate(zip(slots, dists)):
            if slot.spec is not None and not slot.port.shape_only:
                if dist is None or dist.mesh is not mesh:
                    return None
                given.append((side, index, dist.for_rank(slot.spec.ndim)))
    found: list[Choice] = []
    for axis, ways in enumerate(mesh.shape):
        partials = {p: None for _, _, dist in given if isinstance(p := dist.placements[axis], Partial)}
        options = [space.replicate, *space.splits.values(), *(c for p in partials for c in space.passing(p))]
        options += space.regroupings
        matching = (
            choice
            for choice in options
            if all((choice.results if side else choice.operands)[i] is d.placements[axis] for side, i, d in given)
        )
        choice = next(matching, space.replicate if ways == 1 else None)
        if choice is None:
            return None
        found.append(choice)
    return tuple(found) if space.allows(found, mesh) else None


def treats_alike(op: Op, factor: str) -> bool:
    """Whether the op does the same at each index of that factor, by itself. The indices can then come in any order."""
    space = space_of(op)
    definition = op.definition
    if factor not in space.splits or len(space.sizes[factor]) > 1:
        return False
    if factor in space.rule.exchanged or factor in space.rule.along:
        return False
    if counted_along := definition.counts_along(space.call):
        port, axis = counted_along
        if any(slot.port.name == port and slot.dims and slot.dims[axis] == factor for slot in space.operands):
            return False
    return not localizer_of(definition) or definition.is_proved_split or definition.is_fused
