"""Works out what a startup program sets, and which part of it must run again when some variables are loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...analysis.execution.order import read_values
from ...analysis.execution.storage import Buffer, Storage
from ...dialects.opdef.operation import Op, producer
from ...dialects.pir.module import layout_of, name_of
from ...transforms.propagate.startup import ops_that_set
from .tables import Tables


class StartupPlan:
    def __init__(self, ops: Sequence[Op], program: Op, keys: Mapping[SSAValue, str], tables: Tables) -> None:
        """`keys` has the key of each variable of the main program. It notes in `tables` which it sets from what."""
        self.ops = ops
        self.storage = Storage(ops)
        by_name: dict[str, list[SSAValue]] = {}
        for value in keys:
            by_name.setdefault(name_of(producer(value)), []).append(value)
        # For each op that reads or sets a variable: the main program's declaration, and the keys that it stands for.
        self.declarations: dict[Op, Op] = {}
        self.targets: dict[Op, list[str]] = {}
        for op in ops:
            if op.definition.declares or op.definition.publishes:
                values = by_name.get(name_of(op), [])
                alike = [value for value in values if op.attr("layout") in (None, layout_of(producer(value)))]
                self.targets[op] = list(dict.fromkeys(keys[value] for value in alike))
                if values:
                    self.declarations[op] = producer(values[0])
        # The variables that startup reads.
        self.read: dict[Buffer, str] = {}
        for op in ops:
            if op.definition.declares:
                self.read[op.results[0]] = (self.targets[op] or [tables.key(op, program)])[0]

        setters = [op for op in ops if op.definition.publishes and self.targets[op]]
        variables = {self.storage.of(op.operand_values[0]): self.targets[op][0] for op in reversed(setters)} | self.read
        sources = self._sources(variables)
        derived: set[Op] = set()
        for op in setters:
            own = sources.get(self.storage.of(op.operand_values[0]), ())
            names = sorted({tables.variables[key].name for key in own})
            if names:
                derived.add(op)
            for key in self.targets[op]:
                tables.variables[key].is_set_by_startup = True
                tables.variables[key].sources = names
        # To derive a master from a loaded weight, the ops that drew the weight are left out, and the variable is read.
        self.loaded = {buffer: key for buffer, key in variables.items() if not sources.get(buffer)}
        self.deriving_ops = [
            op
            for op in ops_that_set(ops, derived)
            if op.definition.is_plumbing or self.loaded.keys().isdisjoint(self.storage.flat(op.results))
        ]

    def _sources(self, variables: Mapping[Buffer, str]) -> dict[Buffer, set[str]]:
        """For each buffer, the keys of the variables that it is computed from."""
        sources: dict[Buffer, set[str]] = {}
        for op in self.ops:
            if op.definition.is_plumbing or op.definition.publishes:
                continue
            found: set[str] = set()
            for buffer in self.storage.flat(read_values(op)):
                if buffer in self.storage.written_by(op):
                    continue
                if buffer in variables:
                    found.add(variables[buffer])
                else:
                    found.update(sources.get(buffer, ()))
            for buffer in self.storage.flat(op.results):
                sources.setdefault(buffer, set()).update(found)
        return sources
