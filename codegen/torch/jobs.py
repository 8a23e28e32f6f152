"""Writes jobs as Python: a function for each kind of layer, and loops that call those.

A tensor that leaves its layer's function goes through `saved`, under its layer's number, until its last use.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...analysis.layers import OUTSIDE, Layer
from ...dialects.opdef.traits import is_in_startup
from .literals import comment, identifier, index, indexed, literal
from .loops import Template, affine, free_names, indented, rolled_lines, with_rolled_lists
from .stretches import Stretches
from .values import LocalNames, Statement, Values, assignment, references, substituted

# More targets than this, from more than one layer, are stored by a loop.
_MOST_TARGETS = 4


class Part(NamedTuple):
    """The statements of one run."""

    layer: Layer
    statements: Sequence[Statement]
    # Whether it belongs to the update, and so only the last micro-batch runs it.
    is_early: bool = False

    @property
    def stem(self) -> str:
        """For the names of its functions."""
        op = self.statements[-1].op
        phase = "startup" if is_in_startup(op) else op.role.replace("optimize", "update")
        return identifier(f"{phase}_{self.layer.family.rpartition('.')[2]}")


class _Call(NamedTuple):
    pieces: tuple[str, ...]
    number: int


def _cause(statement: Statement) -> str:
    """Without the numbers of layers, so that it holds for all."""
    cause = statement.op.attr("cause") or f"{statement.op.definition.short_name}, as in the source"
    return comment(re.sub(r"(?<=[._])\d+(?=[._,])", "*", cause))


class _Bodies:
    """The lines of the jobs that share one `saved`. `orders` are the orders in which those run."""

    def __init__(self, values: Values, jobs: Mapping[str, Sequence[Part]], orders: Sequence[Sequence[str]]) -> None:
        self.values, self.keys, self.counts = values, dict[int, str](), Counter[tuple[str, int | None]]()
        self.homes = {n: part for parts in jobs.values() for part in parts for s in part.statements for n in s.makes}
        self.lasts: dict[int, dict[str, Statement]] = {}
        self.shared: set[int] = set()
        for job, parts in jobs.items():
            for part in parts:
                for statement in part.statements:
                    for number in self._mentions(statement):
                        self.lasts.setdefault(number, {})[job] = statement
                        if self.homes[number] is not part or self._is_wide(statement):
                            self.shared.add(number)
        self.orders = orders

    def _mentions(self, statement: Statement) -> list[int]:
        found = (*references(self.values.inlined(statement.text)), *statement.makes)
        return [number for number in dict.fromkeys(found) if number in self.homes]

    def _is_wide(self, statement: Statement) -> bool:
        made = statement.makes
        is_list = statement.unpacks and len(made) == len(statement.targets) > _MOST_TARGETS
        return is_list and len({self.values[number].layer for number in made}) > 1

    def _is_last(self, number: int, statement: Statement) -> bool:
        """If the jobs that read it come in several orders, it goes only with its micro-batch."""
        lasts = self.lasts[number]
        finals = {next(job for job in reversed(order) if job in lasts) for order in self.orders}
        return len(finals) == 1 and lasts[finals.pop()] is statement

    def _key(self, number: int) -> str:
        if number not in self.keys:
            stem, _, layer, _ = self.values[number]
            place = None if layer == OUTSIDE else layer.number
            self.counts[stem, place] += 1
            count = self.counts[stem, place]
            # Outside the layers, the count is what a loop runs over, as it does over buckets.
            name, at = (f"{stem}_", count) if place is None else (f"{stem}_{count}", place)
            self.keys[number] = f"({literal(name)}, {index(at)})"
        return self.keys[number]

    def lines(self, part: Part) -> list[str]:
        local, lines = LocalNames(self.values), list[str]()

        def name(number: int) -> str:
            return f"saved[{self._key(number).strip('()')}]" if number in self.shared else local[number]

        for statement in part.statements:
            text = self.values.inlined(statement.text)
            done = [number for number in self._mentions(statement) if self._is_last(number, statement)]
            uses = Counter(references(text))
            # What is taken out for a call can be freed inside it.
            taken = {n for n in done if n in self.shared and uses[n] == 1 and not re.search(r"\n|⟫ = ", text)}
            text = substituted(text, lambda n, taken=taken: f"saved.pop({self._key(n)})" if n in taken else name(n))
            if self._is_wide(statement):
                text = f"saved.update(zip(⟦{'¦'.join(map(self._key, statement.makes))}⟧,¶{text}))"
            else:
                targets = ["_" if n is None or n in done else name(n) for n in statement.targets]
                text, taken = assignment(targets, statement.unpacks, text), taken | {*statement.makes}
            lines += [_cause(statement)] if statement.op.definition.communicates else []
            lines.append(with_rolled_lists(text))
            freed = [name(number) for number in done if number not in taken]
            lines += [f"del {', '.join(freed)}"] if freed else []
        return lines


class Jobs:
    """For all programs of a module, since their stages share the layers' functions."""

    def __init__(self, values: Values) -> None:
        self.values, self.stretches = values, Stretches(values)
        # For each layer's text: the stem of its name, and the numbers in it, call by call.
        self._layers: dict[tuple[str, ...], tuple[str, list[tuple[int, ...]]]] = {}
        self._jobs: list[tuple[str, list[str | _Call]]] = []

    def with_stretches(self, jobs: Mapping[str, Sequence[Part]]) -> dict[str, list[Part]]:
        shared = _Bodies(self.values, jobs, []).shared
        return {
            job: [
                part._replace(statements=list(self.stretches.gathered(part.statements, part.stem, shared)))
                for part in parts
            ]
            for job, parts in jobs.items()
        }

    def add(
        self, heads: Mapping[str, str], jobs: Mapping[str, Sequence[Part]], orders: Sequence[Sequence[str]]
    ) -> None:
        """`heads` has the first lines of each job's function."""
        bodies = _Bodies(self.values, jobs, orders)
        for job, parts in jobs.items():
            items: list[str | _Call] = []
            for part in parts:
                text = "\n".join(bodies.lines(part))
                text = f"if rank.is_last:\n{indented(text)}" if part.is_early else text
                if part.layer == OUTSIDE:
                    items.append(text)
                else:
                    label = indexed(f"{part.layer.family}.{part.layer.number}")
                    template = Template.of(f"with scope({label}):\n{indented(text)}")
                    calls = self._layers.setdefault(template.pieces, (part.stem, []))[1]
                    calls.append(template.numbers)
                    items.append(_Call(template.pieces, len(calls) - 1))
            self._jobs.append((heads[job], items))

    def functions(self) -> list[str]:
        texts, calls, counts = list(self.stretches.functions), dict[_Call, str](), Counter[str]()
        for pieces, (stem, rows) in self._layers.items():
            counts[stem] += 1
            parameters, expressions = _parameters(rows, free_names("".join(pieces)))
            name, body = f"{stem}{counts[stem]}", Template(pieces, ()).filled(expressions)
            texts.append(f"def {name}({', '.join(['rank', 'saved', *parameters])}):\n{indented(_with_state(body))}")
            for number, arguments in enumerate(zip(*parameters.values()) if parameters else [()] * len(rows)):
                calls[_Call(pieces, number)] = f"{name}({', '.join(['rank', 'saved', *map(index, arguments)])})"
        for head, items in self._jobs:
            lines = rolled_lines([item if isinstance(item, str) else calls[item] for item in items])
            texts.append(head + "\n" + indented(_with_state("\n".join(lines) or "pass")))
        return texts


def _with_state(body: str) -> str:
    return f"state = rank.state\n{body}" if "state[" in body else body


def _parameters(rows: Sequence[Sequence[int]], names: list[str]) -> tuple[dict[str, Sequence[int]], list[str]]:
    """The fewest parameters, with their values by call, and each number of the text in terms of one of them."""
    parameters, expressions = dict[str, Sequence[int]](), dict[Sequence[int], str]()
    for column in dict.fromkeys(zip(*rows)):
        found = (text for name, base in parameters.items() if (text := _in_terms_of(name, base, column)))
        expressions[column] = index(column[0]) if len(set(column)) == 1 else next(found, "")
        if not expressions[column]:
            expressions[column] = names.pop(0) if names else f"number{len(parameters)}"
            parameters[expressions[column]] = column
    return parameters, [expressions[column] for column in zip(*rows)]


def _in_terms_of(name: str, base: Sequence[int], column: Sequence[int]) -> str | None:
    other = next(at for at, number in enumerate(base) if number != base[0])
    factor = (column[other] - column[0]) // (base[other] - base[0])
    constant = column[0] - factor * base[0]
    return affine(factor, name, constant) if all(factor * a + constant == b for a, b in zip(base, column)) else None
