"""Splits one rank's program into a program for each job, which pass values by name as in Paddle's pipelines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.execution.order import Execution
from ...analysis.execution.storage import Accesses
from ...analysis.training import maker_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pd_op import FullIntArrayOp, FullOp
from ...dialects.pir import StartupOp
from ...dialects.pir.module import body_ops, clone_op, holder, inputs_of, is_variable, name_of


class _Job:
    """A program that copies ops, and first whatever they read that it lacks."""

    def __init__(self, is_remade: Callable[[Op], bool], passed_in: Callable[[SSAValue], str]) -> None:
        self.is_remade, self.passed_in = is_remade, passed_in
        self.b, self.values = Emitter(), dict[SSAValue, SSAValue]()

    def add(self, op: Op) -> None:
        for value in inputs_of(op):
            self.get(value)
        self.b.ops.append(clone_op(op, self.values))

    def get(self, value: SSAValue) -> SSAValue:
        maker = producer(value)
        if value not in self.values:
            listed = maker.operand_values[0] if maker.definition.unpacks else None
            is_elsewhere = listed and listed not in self.values and not self.is_remade(producer(listed))
            if self.is_remade(maker) and not is_elsewhere:
                self.add(maker)
            else:
                self.declare(value, self.passed_in(value))
        return self.values[value]

    def declare(self, value: SSAValue, name: str, **attrs: object) -> None:
        self.values[value] = self.b.raw("pd_op.data", [], [spec_of(value)], {"name": name, **attrs}).results[0]

    def publish(self, value: SSAValue, name: str) -> None:
        self.b.raw("pir.shadow_output", [value], [], {"output_name": name})


class MainJobs:
    """`programs` and `kept` are by job. `kept` names the values that must outlive it."""

    def __init__(self, block: Block) -> None:
        execution, accesses = Execution(block), Accesses(body_ops(block))
        self.order = execution.jobs_for()
        names = [job.name for job in self.order if job.micro_batch == execution.micro_batches - 1]
        # For each output, the name under which Paddle holds it. Its own may be that of an input too.
        self.outputs: dict[str, str] = {}
        self.crossing: dict[SSAValue, str] = {}

        def is_remade(op: Op) -> bool:
            is_constant = isinstance(op, FullOp | FullIntArrayOp) and not accesses.is_written(op.results[0])
            return bool(op.definition.declares or op.definition.is_plumbing or is_constant)

        def passed_in(value: SSAValue) -> str:
            root = execution.storage.of(value)
            root = root if isinstance(root, SSAValue) and spec_of(root) is spec_of(value) else value
            if producer(root).definition.declares:
                return name_of(producer(root))
            return self.crossing.setdefault(root, f"@value{len(self.crossing)}")

        jobs = {name: _Job(is_remade, passed_in) for name in names}
        for name, job in jobs.items():
            for op in execution.parts[name]:
                if op.definition.publishes:
                    held = self.outputs.setdefault(name_of(op), f"@output{len(self.outputs)}")
                    job.publish(job.b.assign(job.get(op.operand_values[0])), held)
                elif not is_remade(op):
                    job.add(op)
        makers = {op: jobs[name] for name, ops in execution.parts.items() for op in ops if name in jobs}
        for value, name in self.crossing.items():
            job = makers[maker_of(value)]
            job.publish(job.get(value), name)
        self.programs = {name: job.b.ops for name, job in jobs.items()}
        self.kept: dict[str, list[str]] = {}
        needed = set(self.outputs.values())
        for name in reversed(names):
            self.kept[name] = sorted(needed)
            needed |= {name_of(op) for op in self.programs[name] if op.definition.declares and not is_variable(op)}


def _cone(op: Op) -> Iterator[Op]:
    """The op, and all that it depends on."""
    seen, waiting = {op}, [op]
    while waiting:
        yield (current := waiting.pop())
        fresh = set(map(producer, inputs_of(current))) - seen
        seen |= fresh
        waiting += fresh


def startup_jobs(ops: Sequence[Op]) -> dict[str, list[Op]]:
    """`initialize` sets variables from nothing. `derive` sets the rest, and runs once given weights are in place."""
    roots: dict[SSAValue, Op] = {}
    needed: set[Op] = set()
    for setter in (op for op in ops if op.definition.publishes):
        cone = list(_cone(setter))
        if not any(op.definition.declares or op.definition.communicates or roots.keys() & op.results for op in cone):
            roots[setter.operand_values[0]] = setter
            needed.update(cone)
    needed.update(op for op in ops if op.definition.may_write and needed.issuperset(map(producer, inputs_of(op))))
    first, second = (_Job(lambda op: True, str) for _ in range(2))
    for op in ops:
        if op in needed:
            first.add(op)
    for value, setter in roots.items():
        second.declare(value, name_of(setter), persistable=(True,))
    for op in ops:
        if op.definition.publishes and op not in needed:
            # Naming a value renames its variable, which another name may hold already.
            copy = second.b.assign(second.get(op.operand_values[0]))
            second.b.ops.append(clone_op(op, {op.operand_values[0]: copy}))
        elif op not in needed:
            second.add(op)
    derived = [op for op in second.b.ops if not op.definition.declares or op.results[0].first_use]
    for job in (first.b.ops, derived):
        # An op's place tells the writer that what it names is a variable.
        holder(StartupOp, job)
    return {"initialize": first.b.ops, "derive": derived}
