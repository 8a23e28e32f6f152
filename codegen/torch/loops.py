"""Finds the loops among statements, or among a list's items, that repeat but for their numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .syntax import Code, Counted, Loop, Number, call, replaced

# Statements and comprehensions have variables of their own, so that neither hides the other's.
STATEMENT_VARIABLES = "ijklmn"
_ITEM_VARIABLES = "pqrstu"
# So many of a node's later twins are tried as the start of the next repeat.
_MOST_PERIODS = 40
_BLANK = Number(0)


class Template(NamedTuple):
    """A node, taken apart into its numbers and the rest."""

    form: Any
    numbers: tuple[int, ...]

    @staticmethod
    def of(node: Any) -> Template:
        numbers: list[int] = []

        def blank(number: Number) -> Number:
            numbers.append(int(number))
            return _BLANK

        return Template(replaced(node, Number, blank), tuple(numbers))

    def filled(self, numbers: Iterable[Any]) -> Any:
        remaining = iter(numbers)
        return replaced(self.form, Number, lambda _: next(remaining))


def counted(factor: int, variable: str, constant: int) -> Counted | Number:
    """`factor * variable + constant`. An inner loop may still count through the constant."""
    if factor == 0:
        return Number(constant)
    return Counted(factor, variable, Number(constant))


class _Repeats:
    def __init__(self, nodes: Sequence[Any]) -> None:
        self.templates = list(map(Template.of, nodes))
        self.length = len(nodes)
        numbers: dict[Any, int] = {}
        # Twins have the same form, and so the same number here.
        self.forms = [numbers.setdefault(template.form, len(numbers)) for template in self.templates]
        self.next_twin = [self.length] * self.length
        latest: dict[int, int] = {}
        for index in reversed(range(self.length)):
            self.next_twin[index] = latest.get(self.forms[index], self.length)
            latest[self.forms[index]] = index

    def strides(self, index: int, period: int) -> list[int]:
        """How much each of a node's numbers has grown one period later."""
        return [b - a for a, b in zip(self.templates[index].numbers, self.templates[index + period].numbers)]

    def _count(self, start: int, period: int) -> int:
        end = start + period
        while end < self.length and self.forms[end] == self.forms[end - period]:
            is_third_repeat = end >= start + 2 * period
            if is_third_repeat and self.strides(end - period, period) != self.strides(end - 2 * period, period):
                break
            end += 1
        return (end - start) // period

    def best(self, start: int) -> tuple[int, int]:
        """The period and the count of the loop that saves the most nodes."""
        best = (1, 1)
        saved = 0
        twin = start
        for _ in range(_MOST_PERIODS):
            twin = self.next_twin[twin]
            period = twin - start
            left = self.length - start
            if 2 * period > left or saved >= left - period:
                break
            count = self._count(start, period)
            # Any two twins look like a loop, so two single nodes are left as they are.
            if period * (count - 1) > saved and period * count > 2:
                best = (period, count)
                saved = period * (count - 1)
        return best

    def loop(self, start: int, period: int, count: int, variable: str) -> tuple[Code, list[Any]]:
        """Its range and its body. The variable is one of the numbers, if all others follow from that one."""
        templates = self.templates[start : start + period]
        strides = [self.strides(index, period) for index in range(start, start + period)]
        moving = [pair for own, template in zip(strides, templates) for pair in zip(own, template.numbers) if pair[0]]
        step, first = min(moving, key=lambda pair: abs(pair[0]), default=(1, 0))
        if any(stride % step for stride, _ in moving):
            step, first = 1, 0
        body = []
        for own, template in zip(strides, templates):
            factors = [stride // step for stride in own]
            numbers = [counted(f, variable, number - f * first) for f, number in zip(factors, template.numbers)]
            body.append(template.filled(numbers))
        last = first + step * (count - 1)
        if step == 1:
            return call("range", Number(first), Number(last + 1)), body
        return call("range", Number(first), Number(last + step // abs(step)), step), body


def _variables_in(node: Any) -> set[str]:
    if isinstance(node, Counted):
        return {node.variable} | _variables_in(node.constant)
    if isinstance(node, tuple):
        return set[str]().union(*map(_variables_in, node))
    return set()


def rolled_items(items: Sequence[Any]) -> list[Any]:
    """The list may itself be an item in a loop, whose variable it must not hide."""
    taken = _variables_in(tuple(items))
    return rolled(items, "".join(variable for variable in _ITEM_VARIABLES if variable not in taken))


def rolled(nodes: Sequence[Any], variables: str) -> list[Any]:
    """The same nodes, with a `Loop` in the place of each run of repeats."""
    if not variables:
        return list(nodes)
    repeats = _Repeats(nodes)
    result: list[Any] = []
    start = 0
    while start < len(nodes):
        period, count = repeats.best(start)
        if count == 1:
            result.append(nodes[start])
        else:
            bounds, body = repeats.loop(start, period, count, variables[0])
            result.append(Loop(variables[0], bounds, tuple(rolled(body, variables[1:]))))
        start += period * count
    return result
