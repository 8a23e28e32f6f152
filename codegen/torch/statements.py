"""Writes each op of a program as a Python statement."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from xdsl.ir import Block, OpResult, SSAValue

from ...analysis.execution.runs import Layers, Run, is_models_own
from ...analysis.execution.storage import Buffer, buffer_spec
from ...analysis.execution.views import is_scaled_by_reader, is_view, short_name
from ...analysis.layers import OUTSIDE
from ...core.diagnostics import PirError, require
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.definition import has_formula
from ...dialects.opdef.operation import Op, is_list, ops_of, producer, spec_of, users_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FullIntArrayOp, FullLikeOp, FullOp, IfOp, WhileOp
from ...dialects.pir import AllToAllVOp, ExpertFfnGradOp, ExpertFfnOp, WaitOp, YieldOp
from ...dialects.pir.module import has_effect, name_of, ranks_of, specs_in
from ...kernels.dispatch import needs_kernel
from .arguments import Arguments, number_in
from .buffers import Buffers
from .communication import spelt_communication
from .homes import Homes
from .jobs import Part
from .library import functions
from .literals import Code, identifier, index, indexed
from .loops import indented
from .plugins import plugin_for, spelt_plugin
from .spellings import SPELLINGS
from .tables import Tables
from .values import Statement, Value, Values, assignment, reference, references

# What reads a tensor on the host, or seeds a generator there. A CUDA graph cannot repeat that.
_NEEDS_HOST = re.compile(r"\.item\(\)|\.tolist\(\)|\bint\(|\brank\.(key|random)\(|\.all_to_all_v\(")
Publish = Callable[[Op, str], list[str]]


class Writer:
    """For a main or startup program."""

    def __init__(
        self, program: Op, buffers: Buffers, homes: Homes, layers: Layers, tables: Tables, ids: Mapping[Op, int]
    ) -> None:
        self.program, self.buffers, self.homes, self.layers = program, buffers, homes, layers
        self.tables, self.ids, self.values = tables, ids, homes.values
        self.names: dict[Buffer, Code] = {}
        # The tensors of the current stretch. To write over any other would change a compiled function's argument.
        self.fresh: set[Buffer] = set()
        self.needs_host: Op | None = None

    def name(self, value: SSAValue) -> Any:
        buffer = self.buffers.of(value)
        return list(map(self._name, buffer)) if isinstance(buffer, list) else self._name(buffer)

    def _name(self, buffer: Buffer) -> Code:
        if buffer in self.names:
            return self.names[buffer]
        if isinstance(buffer, SSAValue) and self._is_inlined(producer(buffer)) and not self.homes.is_at_home(buffer):
            return Code(self._spelt(Arguments(producer(buffer), self)))
        return self.homes.name(buffer)

    def _is_inlined(self, op: Op | None) -> bool:
        is_constant = isinstance(op, FullIntArrayOp) or (
            isinstance(op, FullOp | FullLikeOp) and number_in(op.out) is not None
        )
        return op is not None and is_constant and not is_overwritten(op.results[0])

    def offset(self, offset: Offset) -> Code:
        found = self.tables.per_rank("OFFSETS", {rank: offset.at(rank) for rank in ranks_of(self.program)})
        return self.values.outer(found, "offset") if "rank." in found else found

    def may_overwrite(self, op: Op, value: SSAValue) -> bool:
        is_own = bool(op.definition.communicates) or self.buffers.owners.get(self.buffers.of(value)) in self.fresh
        return is_own and not op.definition.inplace and self.buffers.may_overwrite(op, value)

    def is_spent(self, op: Op, value: SSAValue) -> bool:
        return self.buffers.may_overwrite(op, value) or self.homes.is_spent(op, value)

    def random_id(self, op: Op) -> Code:
        return index(self.ids.get(op, 0))

    def _new(self, op: Op, buffer: Buffer) -> int:
        """It is named after its module and its op."""
        module = op.attr("struct_name", "").strip("/").rpartition("/")[2] if is_models_own(op) else ""
        has_ports = isinstance(buffer, OpResult) and len(op.definition.results) > 1
        port = op.definition.results[buffer.index].name if isinstance(buffer, OpResult) and has_ports else ""
        what = short_name(op).removeprefix("fused_").removesuffix("_grad" if port else "")
        stem = name_of(op) if op.definition.declares else f"{'' if module[-1:].isdecimal() else module}_{what}_{port}"
        members = (
            (user.results[buffer[1]] for user in users_of(buffer[0]) if user.results[buffer[1] :])
            if isinstance(buffer, tuple)
            else [buffer]
        )
        layer = next(filter(None, map(self.layers.of_value, members)), OUTSIDE)
        number = self.values.new(Value(identifier(stem), buffer_spec(buffer), layer))
        self.names[buffer] = reference(number)
        return number

    def _spelt(self, a: Arguments) -> Any:
        name = short_name(a.op)
        if a.op.definition.communicates:
            return spelt_communication(a, self.program, self.tables)
        if plugin := plugin_for(a.op.definition):
            return spelt_plugin(a, *plugin)
        spelling = a.op.definition.in_torch or SPELLINGS.get(name)
        if spelling is not None:
            return spelling(a) if callable(spelling) else str(spelling).format_map(a)
        return a.call(name)

    def _statement(self, op: Op, text: str, targets: Sequence[int | None] = (), unpacks: bool = False) -> Statement:
        """A list from several layers would make a function that grows with the model."""
        if self.needs_host is None and _NEEDS_HOST.search(self.values.inlined(text)):
            self.needs_host = op
        is_wide = "⟦" in text and op.definition.has_lists and self.layers.of(op) == OUTSIDE
        # A user's kernel may do what a compiler cannot follow.
        is_pure = not (
            is_wide or plugin_for(op.definition) or "rank." in text or "⟫ = " in text or _NEEDS_HOST.search(text)
        )
        if not is_pure:
            self.fresh.clear()
        return Statement(op, text, tuple(targets), unpacks, is_pure)

    def _written(self, a: Arguments) -> str:
        """An op that writes over an operand."""
        op, name = a.op, a.op.definition.short_name
        if name in ("add_", "subtract_", "multiply_"):
            return f"{a['x']}.{name[:3]}_({a['y']})"
        if name in ("fill_", "increment_"):
            return f"{a['x']}.{'fill_' if name == 'fill_' else 'add_'}({a.element('value')})"
        if name == "assign_out_":
            return f"{a['output']}.copy_({a['x']})"
        if name == "assign_value_" or op.definition.pure_form:
            target, text = op.operand_values[op.definition.aliased_operands[0]], self._spelt(a)
            is_alike = spec_of(target) is a.out
            return f"{self.name(target)}.copy_({text})" if is_alike else f"{self.name(target)} = ({text}).clone()"
        return self._spelt(a)

    def _assigned(self, op: Op, spelt: Any) -> Iterator[Statement]:
        own = [result for index, result in enumerate(op.results) if index not in op.definition.aliased_operands]
        buffers = [buffer if buffer_spec(buffer) else None for buffer in self.buffers.flat(own)]
        if isinstance(spelt, tuple):
            for buffer, text in zip(buffers, spelt):
                if buffer is not None and op in self.homes.buckets.sinks and buffer is op.results[1]:
                    yield self._statement(op, text)
                elif buffer is not None:
                    yield self._statement(op, text, [self._new(op, buffer)])
                    yield from self._settled(op, [buffer])
        else:
            targets = [buffer and self._new(op, buffer) for buffer in buffers]
            yield self._statement(op, spelt, targets, any(map(is_list, own)))
            yield from self._settled(op, filter(None, buffers))

    def _settled(self, op: Op, buffers: Any) -> Iterator[Statement]:
        """A gradient goes into its bucket, and a view that a write would change is copied."""
        for buffer in buffers:
            made = self.names[buffer]
            if buffer in self.homes.gradients:
                del self.names[buffer]
                yield self._statement(op, f"{self.homes.name(buffer)}.copy_({made})")
                continue
            copies = is_view(op) and self.buffers.needs_copy(op, buffer)
            if copies:
                yield self._statement(
                    op, f"{made}.clone(memory_format=torch.contiguous_format)", [self._new(op, buffer)]
                )
            # The accumulators that hold their sums, and the constants of the program, are not free to be overwritten.
            if not self.homes.is_at_home(buffer):
                self.buffers.note(op, buffer, is_view(op) and not copies)
                self.fresh.add(buffer)

    def _wait(self, op: WaitOp) -> Statement:
        started = self.name(op.x)
        return self._statement(op, f"{started}.wait()", [self._new(op, op.x)])._replace(is_pure=False)

    def _branch(self, op: Op) -> Statement:
        """Its results are bound before it, so that it can assign to them wherever they are kept."""
        carried = [
            reference(self._new(op, value)) for value in (op.regions[0].block.args if isinstance(op, WhileOp) else ())
        ]
        results, operands = [self.names[result] for result in op.results], list(map(self.name, op.operand_values))

        def assign(names: Sequence[str], values: Sequence[str]) -> list[str]:
            return [f"{', '.join(names)}, = {', '.join(f'{value}.clone()' for value in values)},"] if names else []

        def body(block: Block, names: Sequence[str]) -> list[str]:
            inner = (s for other in ops_of(block) if not isinstance(other, YieldOp) for s in self._statements(other))
            lines = [
                assignment(["_" if n is None else reference(n) for n in s.targets], s.unpacks, s.text) for s in inner
            ]
            yielded = [self.name(v) for last in ops_of(block) if isinstance(last, YieldOp) for v in last.operand_values]
            return list(map(indented, [*lines, *assign(names, yielded)] or ["pass"]))

        if isinstance(op, WhileOp):
            loop = [reference(self.values.new(Value("going_on", None))), *carried]
            lines = [
                *assign(loop, operands),
                f"while {loop[0]}:",
                *body(op.regions[0].block, loop),
                *assign(results, carried),
            ]
        else:
            lines = [f"if {operands[0]}:", *body(op.regions[0].block, results)]
            lines += ["else:", *body(op.regions[1].block, results)] if op.regions[1:] and op.regions[1].blocks else []
        self.needs_host = self.needs_host or op
        return Statement(op, "\n".join(lines))

    def _statements(self, op: Op, publish: Publish | None = None) -> list[Statement]:
        try:
            return list(self._statements_of(op, publish))
        except NotConstant as setting:
            raise PirError(f"{op.name} needs '{setting}' to be a constant", op) from None
        except PirError as error:
            raise PirError(f"{op.name} cannot be written in PyTorch: {error.message}", op, error.hint) from None

    def _statements_of(self, op: Op, publish: Publish | None) -> Iterator[Statement]:
        definition = op.definition
        is_there = definition.declares and op.results[0] in self.homes.variables
        if definition.is_plumbing or is_there or self._is_inlined(op) or op in self.homes.buckets.absorbed:
            return
        if definition.publishes and publish:
            value = op.operand_values[0]
            texts = publish(op, f"{self.name(value)}.clone()" if self.buffers.is_written(value) else self.name(value))
            yield from (self._statement(op, text) for text in texts)
        elif definition.declares:
            yield from self._assigned(op, f"rank.feed({indexed(self.tables.key(op, self.program))})")
        elif isinstance(op, IfOp | WhileOp):
            yield from (Statement(op, "None", (self._new(op, result),)) for result in op.results)
            yield self._branch(op)
            self.fresh.clear()
        elif isinstance(op, WaitOp):
            yield self._wait(op)
            self.fresh.clear()
        elif not definition.views and not is_scaled_by_reader(op):
            is_routed = isinstance(op, AllToAllVOp | ExpertFfnOp | ExpertFfnGradOp)
            require(is_routed or all(spec.is_static for spec in specs_in(op.results) if spec), "its size is dynamic")
            a = Arguments(op, self)
            if definition.inplace and len(definition.inplace) == len(op.results):
                yield self._statement(op, self._written(a))
            else:
                yield from self._assigned(op, self._spelt(a))

    def jobs(
        self, jobs: Mapping[str, Sequence[Op]], publish: Publish, early: Collection[Op] = ()
    ) -> dict[str, list[Part]]:
        """Ops are written in the program's order, since the jobs may be listed in another."""
        runs = {name: self.layers.runs([op for op in ops if not self._is_inlined(op)]) for name, ops in jobs.items()}
        run_of = {op: run for own in runs.values() for run in own for op in run.ops}
        written, current = dict[Op, list[Statement]](), None
        for op in sorted(run_of, key=self.buffers.position.__getitem__):
            if run_of[op] is not current:
                self.fresh.clear()
            written[op], current = self._statements(op, publish), run_of[op]

        def part(run: Run) -> Part:
            """Its feeds come first, where they cut no stretch."""
            ordered = sorted(run.ops, key=lambda op: not op.definition.declares)
            return Part(run.layer, [statement for op in ordered for statement in written[op]], run.ops[0] in early)

        return _without_unused({name: list(map(part, own)) for name, own in runs.items()}, self.values)


def _without_unused(jobs: Mapping[str, Sequence[Part]], values: Values) -> dict[str, list[Part]]:
    """Drops the views that are left over where a bucket serves, and the runs that are then empty."""
    statements = [statement for parts in jobs.values() for part in parts for statement in part.statements]
    used = {number for statement in statements for number in references(values.inlined(statement.text))}

    def is_needed(statement: Statement) -> bool:
        return not (statement.is_pure and statement.makes and used.isdisjoint(statement.makes)) or has_effect(
            statement.op
        )

    kept = {
        job: [part._replace(statements=list(filter(is_needed, part.statements))) for part in parts]
        for job, parts in jobs.items()
    }
    return {job: [part for part in parts if part.statements] for job, parts in kept.items()}


def can_be_written(op: Op) -> bool:
    name = short_name(op)
    is_special = not needs_kernel(op) or op.definition.views or name in ("fill_", "increment_", "assign_out_")
    is_spelt = name in SPELLINGS or name in functions() or op.definition.in_torch or plugin_for(op.definition)
    return bool(is_special or (op.definition.is_known and (is_spelt or has_formula(op.definition))))
