"""The tables of an exported program: layouts, variables, groups, and what differs from rank to rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...analysis.execution.order import job_of
from ...analysis.execution.timeline import UPDATE_JOBS
from ...analysis.training import readers_of
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import Shard, TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op
from ...dialects.pd_op import FillInplaceOp
from ...dialects.pir.module import (
    LEARNING_RATE,
    MASTER_SUFFIX,
    body_ops,
    inside,
    is_variable,
    is_weight,
    layout_of,
    name_of,
    ranks_of,
)
from .literals import Code, dtype_literal, index, indexed, literal, ranks_literal
from .loops import rolled_lines


def _kind(op: Op) -> str:
    """A buffer is what the model itself reads. An accumulator is what the update clears."""
    users = readers_of(op.results[0])
    if op.flag("is_constant") or name_of(op).startswith(LEARNING_RATE.removesuffix("0")):
        return "constant" if op.flag("is_constant") else "rate"
    if is_weight(op) or any(isinstance(user, FillInplaceOp) and user.role == "optimize" for user in users):
        return "weight" if is_weight(op) else "accumulator"
    return "buffer" if any(user.role == "forward" for user in users) else "state"


def _variable(name: str, layout: Code, kind: str, is_set: bool = False, sources: Sequence[str] = ()) -> str:
    rest = [True, tuple(map(indexed, sources))] if sources else [True] if is_set else []
    return f"Variable(¶{literal((indexed(name), layout, kind, *rest))[1:]}"


class Tables:
    def __init__(self, programs: Sequence[Op]) -> None:
        self.layouts: dict[Spec, Code] = {}
        self.groups: dict[object, tuple[str, Sequence[Sequence[int]]]] = {}
        self.by_rank: dict[str, Code] = {}
        # For variables, feeds and outputs: the key of each name and layout, and its row.
        self.keys: dict[tuple[str, str, Spec], str] = {}
        self.rows: dict[str, dict[str, list[Any]]] = {"variables": {}, "feeds": {}, "outputs": {}}
        self.constants: dict[tuple[str, Spec], int] = {}
        self._holders: dict[str, list[int]] = {}
        # By a variable's name: what `Plan` has of the same name.
        self.notes: dict[str, dict[str, object]] = {"aliases": {}, "stored": {}, "masters": {}}
        for program in programs:
            for op in body_ops(inside(program)):
                self._note(op)
                if (op.definition.declares or op.definition.publishes) and layout_of(op).dist is None:
                    self._holders.setdefault(name_of(op), []).extend(ranks_of(program))

    def _note(self, op: Op) -> None:
        if is_variable(op):
            name = name_of(op)
            if aliases := op.attr("aliases"):
                self.notes["aliases"][name] = tuple(map(indexed, aliases))
            if ways := op.attr("stored_as"):
                self.notes["stored"][name] = tuple(tuple((indexed(key), *rest) for key, *rest in way) for way in ways)
            if name.endswith(MASTER_SUFFIX):
                self.notes["masters"][name.removesuffix(MASTER_SUFFIX)] = indexed(name)

    def layout(self, op: Op, program: Op) -> Spec:
        """A tensor that has no placements is whole on the ranks that name it."""
        spec = layout_of(op)
        if not spec.is_static:
            raise PirError(f"'{name_of(op)}' has a dynamic size", op, "fix it with --set-shapes")
        ranks = sorted(set(self._holders.get(name_of(op), ranks_of(program))))
        return spec if spec.dist else spec.with_dist(TensorDistAttr.replicated(Mesh.unnamed([len(ranks)], ranks)))

    def key(self, op: Op, program: Op) -> str:
        """Enters what an op of a main program declares or publishes."""
        section = "outputs" if op.definition.publishes else "variables" if is_variable(op) else "feeds"
        name, layout, rows = name_of(op), self.layout(op, program), self.rows[section]
        if (section, name, layout) not in self.keys:
            key = next(k for k in (name, *(f"{name}@{i}" for i in range(2, len(rows) + 3))) if k not in rows)
            is_update = "jobs" in program.attributes and job_of(op) in UPDATE_JOBS
            kind = _kind(op) if section == "variables" else "update" if is_update else "micro-batch"
            self.keys[section, name, layout] = key
            rows[key] = [name, self.layouts.setdefault(layout, Code(f"LAYOUT_{len(self.layouts)}")), kind]
        return self.keys[section, name, layout]

    def constant(self, elements: str, spec: Spec) -> Code:
        return index(self.constants.setdefault((elements, spec), len(self.constants)))

    def group(self, identity: object, label: str, rings: Callable[[], Sequence[Sequence[int]]]) -> str:
        if identity not in self.groups:
            taken = {name for name, _ in self.groups.values()}
            names = (label, *(f"{label} {number}" for number in range(2, len(taken) + 3)))
            self.groups[identity] = next(name for name in names if name not in taken), rings()
        return f"rank.groups[{literal(self.groups[identity][0])}]"

    def per_rank(self, stem: str, values: Mapping[int, object]) -> Code:
        """An expression for the running rank's value."""
        texts = set(map(literal, values.values()))
        if len(texts) == 1:
            return Code(texts.pop())
        return Code(
            f"{self.by_rank.setdefault(literal(dict(values)), Code(f'{stem}_{len(self.by_rank)}'))}[rank.number]"
        )

    def lines(self) -> Iterator[str]:
        for spec, name in self.layouts.items():
            dist = spec.placed
            placements = tuple(
                p.dim if isinstance(p, Shard) else getattr(p, "reduce_type", None) for p in dist.placements
            )
            fields = (
                spec.shape,
                dtype_literal(spec.dtype),
                ranks_literal(dist.mesh.ranks),
                dist.mesh.shape,
                placements,
            )
            yield f"{name} = Layout{literal(fields)}"
        yield from (f"{name} = {table}" for table, name in self.by_rank.items())
        yield "GROUPS = {"
        yield from (
            f"    {literal(name)}: {literal(list(map(ranks_literal, rings)))}," for name, rings in self.groups.values()
        )
        yield "}"
        for section, rows in self.rows.items():
            yield f"{section.upper()} = {{}}"
            yield from rolled_lines(
                [f"{section.upper()}[{indexed(key)}] = {_variable(*row)}" for key, row in rows.items()]
            )
        for section, notes in self.notes.items():
            yield f"{section.upper()} = {{}}"
            yield from rolled_lines(
                [f"{section.upper()}[{indexed(name)}] = {literal(note)}" for name, note in notes.items()]
            )
        entries = (
            f"({elements}, {literal(spec.shape)}, {dtype_literal(spec.dtype)})" for elements, spec in self.constants
        )
        yield "\n\ndef constants(rank):"
        yield f"    return ⟦{'¦'.join(entries)}⟧"
