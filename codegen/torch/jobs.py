"""Writes the ops of a job as a Python function, in which each tensor is freed after its last use."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Block, OpResult, SSAValue

from ...analysis.execution.order import job_of
from ...analysis.execution.storage import Buffer, buffer_spec
from ...analysis.execution.views import is_view, short_name
from ...core.diagnostics import PirError, require
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import Op, is_list, ops_of, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FlashAttnOp, FullIntArrayOp, FullLikeOp, FullOp, IfOp, WhileOp
from ...dialects.pir import WaitOp, YieldOp
from ...dialects.pir.module import name_of, ranks_of, specs_in
from ...kernels.dispatch import needs_kernel
from .arguments import Arguments, number_in
from .buffers import Buffers
from .communication import spelt_communication
from .library import functions
from .literals import Code, comment, identifier, literal
from .spellings import SPELLINGS
from .tables import Tables

_LOCAL = re.compile(r'"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)*\'|(?<![\w.])([a-z]\w*_\d+)\b')


class Statement(NamedTuple):
    op: Op
    lines: list[str]
    makes: list[str]

    @property
    def names(self) -> list[str]:
        code = (line for line in self.lines if not line.lstrip().startswith("#"))
        return list(dict.fromkeys(name for line in code for name in _LOCAL.findall(line) if name))


class Writer:
    """For one program. `variables` has the key of each buffer that is a variable, or that stands for one."""

    def __init__(
        self,
        program: Op,
        ops: Sequence[Op],
        jobs: Mapping[Op, str],
        variables: Mapping[Buffer, str],
        tables: Tables,
        ids: Mapping[Op, int],
    ) -> None:
        self.program, self.ops, self.variables, self.tables, self.ids = program, ops, variables, tables, ids
        self.buffers, self.position = Buffers(ops, jobs), {op: index for index, op in enumerate(ops)}
        self.names: dict[Buffer, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, value: SSAValue) -> Any:
        buffer = self.buffers.of(value)
        return list(map(self._name, buffer)) if isinstance(buffer, list) else self._name(buffer)

    def _name(self, buffer: Buffer) -> Code:
        if buffer in self.variables:
            return Code(f"state[{literal(self.variables[buffer])}]")
        if isinstance(buffer, SSAValue) and self._is_inlined(producer(buffer)):
            return Code(self._spelt(Arguments(producer(buffer), self)))
        return Code(self.names[buffer])

    def _is_inlined(self, op: Op | None) -> bool:
        is_constant = isinstance(op, FullIntArrayOp) or (
            isinstance(op, FullOp | FullLikeOp) and number_in(op.out) is not None
        )
        return op is not None and is_constant and not is_overwritten(op.results[0])

    def offset(self, offset: Offset) -> Code:
        return self.tables.per_rank("OFFSETS", {rank: offset.at(rank) for rank in ranks_of(self.program)})

    def may_overwrite(self, op: Op, value: SSAValue) -> bool:
        return (
            op in self.position
            and not op.definition.inplace
            and self.buffers.may_overwrite(op, self.position[op], value)
        )

    def random_id(self, op: Op) -> int:
        return self.ids.get(op, 0)

    def _new_name(self, op: Op, buffer: Buffer) -> str:
        """The innermost layer and the op, with a number that keeps it apart from every other name."""
        layer = op.attr("struct_name", "").strip("/").rpartition("/")[2]
        port = (
            op.definition.results[buffer.index].name
            if isinstance(buffer, OpResult) and len(op.definition.results) > 1
            else ""
        )
        what = (
            name_of(op)
            if op.definition.declares
            else f"{layer}_{short_name(op).removesuffix('_grad' * bool(port))}_{port}"
        )
        stem = identifier(what)
        self.counts[stem] += 1
        return self.names.setdefault(buffer, f"{stem}_{self.counts[stem]}")

    def _spelt(self, a: Arguments) -> Any:
        name = short_name(a.op)
        if a.op.definition.communicates:
            return spelt_communication(a, self.program, self.tables)
        spelling = SPELLINGS.get(name)
        if spelling is not None:
            return spelling(a) if callable(spelling) else str(spelling).format_map(a)
        return self._call(a, "adamw_" if name == "adam_" else name)

    def _call(self, a: Arguments, name: str) -> str:
        signature, ports = functions()[name].args, a.op.definition.operand_index
        defaults = dict(zip([p.arg for p in signature.args][::-1], map(ast.literal_eval, signature.defaults[::-1])))
        texts, is_positional = list[str](), True
        for parameter in (parameter.arg for parameter in signature.args):
            if parameter == "reuse":
                value = a.may_overwrite(signature.args[0].arg)
            elif parameter == "known":
                # What it has learnt of its state holds only while the betas stay as they are.
                value = None if NotConstant in (a.c.arguments["beta1"], a.c.arguments["beta2"]) else Code("rank.known")
            elif parameter in defaults and a.c.arguments.get(parameter, defaults[parameter]) == defaults[parameter]:
                continue
            else:
                value = a.value(parameter)
            is_tensor = parameter in ports and not a.op.definition.operands[ports[parameter]].is_setting
            is_positional = is_positional and is_tensor
            texts.append(literal(value) if is_positional else f"{parameter}={literal(value)}")
        return f"{name}({', '.join(texts)})"

    def _written(self, a: Arguments) -> list[str]:
        """An op that writes over an operand."""
        op, name = a.op, a.op.definition.short_name
        if name in ("add_", "subtract_", "multiply_"):
            return [f"{a['x']}.{name[:3]}_({a['y']})"]
        if name in ("fill_", "increment_"):
            return [f"{a['x']}.{'fill_' if name == 'fill_' else 'add_'}({a.element('value')})"]
        if name == "assign_out_":
            return [f"{a['output']}.copy_({a['x']})"]
        if name == "assign_value_" or op.definition.pure_form:
            target = op.operand_values[op.definition.aliased_operands[0]]
            text = self._spelt(a)
            return [
                f"{self.name(target)}.copy_({text})"
                if spec_of(target) is a.out
                else f"{self.name(target)} = ({text}).clone()"
            ]
        return [self._spelt(a)]

    def _assigned(self, op: Op, spelt: Any) -> Statement:
        own = [result for index, result in enumerate(op.results) if index not in op.definition.aliased_operands]
        buffers = [buffer if buffer_spec(buffer) else None for buffer in self.buffers.flat(own)]
        if isinstance(op, FlashAttnOp):
            buffers = [buffers[0], buffers[2]]
            self.names |= {result: "None" for result in (op.results[1], op.results[3])}
        names = [self._new_name(op, buffer) if buffer else "_" for buffer in buffers]
        if isinstance(spelt, tuple):
            lines = [f"{name} = {text}" for name, text in zip(names, spelt) if name != "_"]
        else:
            targets = ", ".join(names) + "," * (len(names) == 1 and any(map(is_list, own)))
            lines = [f"{targets} = {spelt}" if set(names) - {"_"} else spelt]
        for buffer, name in zip(buffers, names):
            if buffer is not None:
                copies = is_view(op) and (
                    op not in self.position or self.buffers.needs_copy(op, self.position[op], buffer)
                )
                lines += [f"{name} = {name}.clone(memory_format=torch.contiguous_format)"] * copies
                if not isinstance(op, FlashAttnOp) or buffer is op.results[0]:
                    self.buffers.note(op, buffer, is_view(op) and not copies)
        return Statement(op, lines, [name for name in names if name != "_"])

    def _wait(self, op: WaitOp) -> Statement:
        """A receive is started in another job. Its tensor gets a name of its own, under which later jobs find it."""
        started = self.name(op.x)
        if job_of(producer(op.x)) == job_of(op):
            return Statement(op, [f"{started} = {started}.wait()"], [])
        del self.names[op.x]
        name = self._new_name(producer(op.x), op.x)
        return Statement(op, [f"{name} = {started}.wait()"], [name])

    def _branch(self, op: Op) -> Statement:
        results = [self._new_name(op, result) for result in op.results]
        carried = [self._new_name(op, value) for value in (op.regions[0].block.args if isinstance(op, WhileOp) else ())]
        operands = [self.name(value) for value in op.operand_values]

        def assign(names: Sequence[str], values: Sequence[str]) -> list[str]:
            return [f"{', '.join(names)}, = {', '.join(f'{value}.clone()' for value in values)},"] if names else []

        def body(block: Block, names: Sequence[str]) -> list[str]:
            inner = [other for other in ops_of(block) if not isinstance(other, YieldOp)]
            lines = [line for other in inner if (statement := self.statement(other)) for line in statement.lines]
            yielded = [
                self.name(v) for other in ops_of(block) if isinstance(other, YieldOp) for v in other.operand_values
            ]
            return [f"    {line}" for line in [*lines, *assign(names, yielded)] or ["pass"]]

        if isinstance(op, WhileOp):
            loop = ["going_on", *carried]
            lines = [
                *assign(loop, operands),
                "while going_on:",
                *body(op.regions[0].block, loop),
                *assign(results, carried),
            ]
        else:
            lines = [f"if {operands[0]}:", *body(op.regions[0].block, results)]
            lines += ["else:", *body(op.regions[1].block, results)] if op.regions[1:] and op.regions[1].blocks else []
        return Statement(op, lines, results)

    def statement(self, op: Op, publish: Callable[[Op, str], list[str]] | None = None) -> Statement | None:
        definition = op.definition
        if definition.is_plumbing or self._is_inlined(op) or (definition.declares and op.results[0] in self.variables):
            return None
        try:
            if definition.publishes and publish:
                value = op.operand_values[0]
                return Statement(op, publish(op, self.name(value) + ".clone()" * self.buffers.is_written(value)), [])
            if definition.declares:
                return self._assigned(op, f"rank.feed({literal(self.tables.key(op, self.program))})")
            if isinstance(op, IfOp | WhileOp):
                return self._branch(op)
            if isinstance(op, WaitOp):
                return self._wait(op)
            if definition.views:
                return None
            is_routed = "rows" in op.attributes
            require(is_routed or all(spec.is_static for spec in specs_in(op.results) if spec), "its size is dynamic")
            a = Arguments(op, self)
            if definition.inplace and len(definition.inplace) == len(op.results):
                return Statement(op, self._written(a), [])
            sent = self.name(op.operand_values[0]) if definition.communicates == "send" else ""
            spelt = self._spelt(a)
            if sent and self.buffers.is_written(op.operand_values[0]):
                spelt = spelt.replace(sent, f"{sent}.clone()", 1)
            return self._assigned(op, spelt)
        except NotConstant as setting:
            raise PirError(f"{op.name} needs '{setting}' to be a constant", op) from None
        except PirError as error:
            raise PirError(f"{op.name} cannot be written in PyTorch: {error.message}", op, error.hint) from None


def can_be_written(op: Op) -> bool:
    name = short_name(op)
    is_special = not needs_kernel(op) or op.definition.views or name in ("adam_", "fill_", "increment_", "assign_out_")
    return bool(is_special) or (op.definition.is_known and (name in SPELLINGS or name in functions()))


def function_lines(jobs: Mapping[str, Sequence[Statement]]) -> dict[str, list[str]]:
    """The body of each job. A tensor that another job needs goes through `saved`, once for each such job."""
    makers = {name: job for job, statements in jobs.items() for statement in statements for name in statement.makes}
    mentions = {
        job: [[name for name in s.names if name in makers] for s in statements] for job, statements in jobs.items()
    }
    takers: dict[str, dict[str, None]] = {}
    for job, lists in mentions.items():
        for name in (name for names in lists for name in names if makers[name] != job):
            takers.setdefault(name, {})[job] = None

    def key(name: str, job: str) -> str:
        return literal(name if len(takers[name]) == 1 else f"{name} for {job}")

    bodies: dict[str, list[str]] = {}
    for job, statements in jobs.items():
        last = {name: index for index, names in enumerate(mentions[job]) for name in names}
        lines, held, layer = ["state = rank.state"], set[str](), None
        for index, (statement, names) in enumerate(zip(statements, mentions[job])):
            if (own := statement.op.attr("struct_name", layer)) != layer and (layer := own).strip("/"):
                lines += ["", comment(own.strip("/").replace("/", "."))]
            lines += [
                f"{name} = saved.pop({key(name, job)})" for name in names if makers[name] != job and name not in held
            ]
            held.update(names)
            if statement.op.definition.communicates:
                lines.append(
                    comment(statement.op.attr("cause") or f"{statement.op.definition.short_name}, as in the source")
                )
            lines += statement.lines
            done = [name for name in names if last[name] == index]
            for name in (name for name in done if makers[name] == job):
                lines += [f"saved[{key(name, other)}] = {name}" for other in takers.get(name, ())]
            lines += [f"del {', '.join(done)}"] if done else []
        bodies[job] = lines
    return bodies
