"""Forms the functions of the jobs: one for each kind of layer, and loops that call those.

A tensor that leaves its layer's function goes through the dict `saved`, under its layer's number, until its last use.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...analysis.layers import OUTSIDE
from .loops import STATEMENT_VARIABLES, Template, counted, rolled
from .regions import Regions
from .statements import LayerPart, Statement
from .syntax import (
    Assign,
    Block,
    Code,
    Comment,
    Function,
    Items,
    Names,
    Number,
    Temporary,
    call,
    code,
    deletion,
    inlined,
    listed,
    numbered,
    replaced,
    text,
)

# More results than this, from more than one layer, are stored by a loop.
_MOST_TARGETS = 4
JobParts = Mapping[str, Sequence[LayerPart]]


def _cause(statement: Statement) -> Comment:
    """Why a collective is there, without the numbers of layers, so that it holds for all of them."""
    cause = statement.op.attr("cause") or f"{statement.op.definition.short_name}, as in the source"
    return Comment(re.sub(r"(?<=[._])\d+(?=[._,])", "*", cause))


def _spans_layers(statement: Statement) -> bool:
    """Whether it unpacks a long list for several layers, as the split of a bucket does."""
    node = statement.nodes[0]
    if not isinstance(node, Assign) or not node.unpacks or len(node.targets) != len(statement.makes):
        return False
    return len(statement.makes) > _MOST_TARGETS and len({tensor.layer for tensor in statement.makes}) > 1


def _shared_tensors(jobs: JobParts) -> set[Temporary]:
    """The tensors that are not local to one part."""
    shared: set[Temporary] = set()
    parts = [part for own in jobs.values() for part in own]
    makers = {tensor: part for part in parts for statement in part.statements for tensor in statement.makes}
    for part in parts:
        for statement in part.statements:
            shared.update(tensor for tensor in statement.reads if makers.get(tensor, part) is not part)
            if _spans_layers(statement):
                shared.update(statement.makes)
    return shared


class _Bodies:
    """Gives the tensors of the jobs that share one `saved` their places, and frees each after its last use."""

    def __init__(self, jobs: JobParts, orders: Sequence[Sequence[str]]) -> None:
        """`orders` are the orders in which the jobs may run."""
        self.orders = orders
        self.shared = _shared_tensors(jobs)
        self.keys: dict[Temporary, tuple[str, Number]] = {}
        self.counts: Counter[tuple[str, int | None]] = Counter()
        self.made: set[Temporary] = set()
        # For each tensor, the last statement of each job that mentions it.
        self.last_mentions: dict[Temporary, dict[str, Statement]] = {}
        for job, parts in jobs.items():
            for statement in (statement for part in parts for statement in part.statements):
                self.made.update(statement.makes)
                for tensor in (*statement.reads, *statement.makes):
                    self.last_mentions.setdefault(tensor, {})[job] = statement

    def _ends_at(self, tensor: Temporary, statement: Statement) -> bool:
        """If the jobs that read it come in several orders, a tensor is freed only with its micro-batch."""
        by_job = self.last_mentions[tensor]
        if tensor not in self.made or statement not in by_job.values():
            return False
        last_jobs = {next(job for job in reversed(order) if job in by_job) for order in self.orders}
        return len(last_jobs) == 1 and by_job[last_jobs.pop()] is statement

    def _key(self, tensor: Temporary) -> tuple[str, Number]:
        if tensor not in self.keys:
            if tensor.layer == OUTSIDE:
                # Here a loop runs over the count, as it does over buckets.
                self.counts[tensor.stem, None] += 1
                self.keys[tensor] = (f"{tensor.stem}_", Number(self.counts[tensor.stem, None]))
            else:
                number = tensor.layer.number
                self.counts[tensor.stem, number] += 1
                self.keys[tensor] = (f"{tensor.stem}_{self.counts[tensor.stem, number]}", Number(number))
        return self.keys[tensor]

    def _place(self, tensor: Temporary, local_names: Names) -> Code:
        if tensor in self.shared:
            return code("saved[{key}]", key=listed(self._key(tensor)))
        return text(local_names.of(tensor))

    def _placed(self, statement: Statement, local_names: Names) -> list[Any]:
        done = [t for t in dict.fromkeys((*statement.reads, *statement.makes)) if self._ends_at(t, statement)]
        node, *others = inlined(statement.nodes)
        nodes: list[Any]
        if others or not isinstance(node, Assign) or not all(t is None or t in statement.makes for t in node.targets):
            nodes = list(replaced((node, *others), Temporary, lambda tensor: self._place(tensor, local_names)))
            freed = done
        else:
            # What is taken out of `saved` for a call can be freed inside that call.
            taken = {tensor for tensor in done if tensor in self.shared and statement.reads.count(tensor) == 1}

            def read(tensor: Temporary) -> Code:
                if tensor in taken:
                    return call("saved.pop", self._key(tensor))
                return self._place(tensor, local_names)

            value = replaced(node.value, Temporary, read)
            freed = [tensor for tensor in done if tensor not in taken]
            if _spans_layers(statement):
                keys = Items(code("({key})", key=listed(self._key(tensor))) for tensor in statement.makes)
                nodes = [call("saved.update", call("zip", keys, value))]
            else:
                kept = {t: self._place(t, local_names) for t in statement.makes if t not in done}
                nodes = [Assign(tuple(map(kept.get, node.targets)), value, node.unpacks)]
                freed = [tensor for tensor in freed if tensor not in statement.makes]
        if statement.op.definition.communicates:
            nodes.insert(0, _cause(statement))
        if freed:
            nodes.append(deletion([self._place(tensor, local_names) for tensor in freed]))
        return nodes

    def of(self, part: LayerPart) -> tuple[Any, ...]:
        local_names = Names()
        nodes = tuple(node for statement in part.statements for node in self._placed(statement, local_names))
        if part.condition:
            return (Block(text(f"if {part.condition}"), nodes),)
        return nodes


class _LayerFunction:
    """The layers whose code differs only in its numbers. Those numbers become the function's parameters."""

    def __init__(self, name: str, template: Template) -> None:
        self.name = name
        self.template = template
        # For each call, the numbers in its code.
        self.calls: list[tuple[int, ...]] = []
        # For each parameter, its value in each call.
        self.parameters: dict[str, Sequence[int]] = {}

    def _expression_for(self, values: Sequence[int]) -> Any:
        """For a number that has these values in the calls. It makes a new parameter only if none will do."""
        if len(set(values)) == 1:
            return Number(values[0])
        for name, known in self.parameters.items():
            other = next(index for index, value in enumerate(known) if value != known[0])
            factor = (values[other] - values[0]) // (known[other] - known[0])
            constant = values[0] - factor * known[0]
            if all(factor * a + constant == b for a, b in zip(known, values)):
                return counted(factor, name, constant)
        name = f"number{len(self.parameters)}"
        if len(self.parameters) < len(STATEMENT_VARIABLES):
            name = STATEMENT_VARIABLES[len(self.parameters)]
        self.parameters[name] = values
        return counted(1, name, 0)

    def definition(self) -> Function:
        columns = list(zip(*self.calls))
        expressions = {column: self._expression_for(column) for column in dict.fromkeys(columns)}
        body = self.template.filled(expressions[column] for column in columns)
        return Function(self.name, ("rank", "saved", *self.parameters), (body,))

    def call(self, index: int) -> tuple[Code]:
        numbers = [Number(values[index]) for values in self.parameters.values()]
        return (call(self.name, text("rank"), text("saved"), *numbers),)


class _LayerCall(NamedTuple):
    function: _LayerFunction
    number: int


class JobFunctions:
    """For all programs of a module, since their stages share the layers' functions."""

    def __init__(self) -> None:
        self.regions = Regions()
        self._names = Names("kind")
        self._layers: dict[Any, _LayerFunction] = {}
        # Each job's function, whose body is still a list of layers' calls and of what lies between them.
        self._jobs: list[Function] = []

    def with_regions(self, jobs: JobParts) -> JobParts:
        shared = _shared_tensors(jobs)
        return {job: [self.regions.outlined(part, shared) for part in parts] for job, parts in jobs.items()}

    def _call_of(self, part: LayerPart, body: tuple[Any, ...]) -> _LayerCall:
        label = numbered(f"{part.layer.family}.{part.layer.number}")
        template = Template.of(Block(code("with scope({label})", label=label), body))
        function = self._layers.get(template.form)
        if function is None:
            function = self._layers[template.form] = _LayerFunction(self._names.new(part.stem), template)
        function.calls.append(template.numbers)
        return _LayerCall(function, len(function.calls) - 1)

    def add(self, jobs: JobParts, orders: Sequence[Sequence[str]], heads: Mapping[str, tuple[str, str]]) -> None:
        """`heads` has the name of each job's function, and a comment on it."""
        bodies = _Bodies(jobs, orders)
        for job, parts in jobs.items():
            name, about = heads[job]
            items: list[Any] = [(Comment(about),)]
            for part in parts:
                if part.layer == OUTSIDE:
                    items.append(bodies.of(part))
                else:
                    items.append(self._call_of(part, bodies.of(part)))
            self._jobs.append(Function(name, ("rank", "saved"), tuple(items)))

    def functions(self) -> list[Function]:
        functions = [*self.regions.functions, *(layer.definition() for layer in self._layers.values())]
        for job in self._jobs:
            items = list(job.body)
            for index, item in enumerate(items):
                if isinstance(item, _LayerCall):
                    items[index] = item.function.call(item.number)
            functions.append(job._replace(body=tuple(rolled(items, STATEMENT_VARIABLES))))
        return functions
