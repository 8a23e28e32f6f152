"""Finds the loops in lines that repeat but for some numbers.

Until it is `finished`, a program's text holds marks. None is ASCII, and `literal` lets nothing else through.

    «3»      a number that may change from one repeat to the next
    ƒ"..."   a string with such numbers, as in ƒ"layers.{«3»}.bias"
    ⟦a¦b⟧    a list whose items may repeat
    ¶        a space at which a long line may be broken
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"«(-?\d+)»")
_LIST = re.compile(r"⟦([^⟦⟧]*)⟧")
_STRING = re.compile(r'ƒ"([^"]*)"')
_NAMES = "ijklmnpqrstuvw"
# How many of a line's later twins are tried as the start of the next repeat.
_MOST_PERIODS = 40
_WIDTH = 120


class Template(NamedTuple):
    pieces: tuple[str, ...]
    numbers: tuple[int, ...]

    @staticmethod
    def of(text: str) -> Template:
        found = _NUMBER.split(text)
        return Template(tuple(found[::2]), tuple(map(int, found[1::2])))

    def filled(self, expressions: Sequence[str]) -> str:
        return "".join(piece + expression for piece, expression in zip(self.pieces, [*expressions, ""]))


def affine(factor: int, name: str, constant: int) -> str:
    term = name if abs(factor) == 1 else f"{abs(factor)} * {name}"
    return f"«{constant}»" if not factor else f"{term} + «{constant}»" if factor > 0 else f"«{constant}» - {term}"


def free_names(text: str, taken: str = "") -> list[str]:
    """For variables around the text's own loops."""
    return [name for name in _NAMES if name not in taken and f" {name} in range(" not in text]


class _Repeats:
    def __init__(self, items: Sequence[str]) -> None:
        self.items, self.templates = items, list(map(Template.of, items))
        kinds: dict[tuple[str, ...], int] = {}
        self.kinds = [kinds.setdefault(template.pieces, len(kinds)) for template in self.templates]
        self.next_twin, latest = [len(items)] * len(items), dict[int, int]()
        for index in reversed(range(len(items))):
            self.next_twin[index], latest[self.kinds[index]] = latest.get(self.kinds[index], len(items)), index

    def strides(self, index: int, period: int) -> list[int]:
        return [b - a for a, b in zip(self.templates[index].numbers, self.templates[index + period].numbers)]

    def _count(self, start: int, period: int) -> int:
        end = start + period
        while end < len(self.items) and self.kinds[end] == self.kinds[end - period]:
            if end >= start + 2 * period and self.strides(end - period, period) != self.strides(
                end - 2 * period, period
            ):
                break
            end += 1
        return (end - start) // period

    def best(self, start: int) -> tuple[int, int]:
        """The period and the count that save the most items. Any two look like a loop, so two single items are none."""
        found, twin = (1, 1), start
        for _ in range(_MOST_PERIODS):
            twin = self.next_twin[twin]
            period, saved = twin - start, found[0] * (found[1] - 1)
            if 2 * period > len(self.items) - start or saved >= len(self.items) - start - period:
                break
            count = self._count(start, period)
            if period * (count - 1) > saved and period * count > 2:
                found = period, count
        return found

    def loop(self, start: int, period: int, count: int, name: str) -> tuple[str, list[str]]:
        """Its range and its body. The variable is one of the numbers, if all others follow from that."""
        rows = [(self.templates[index], self.strides(index, period)) for index in range(start, start + period)]
        moving = [pair for template, strides in rows for pair in zip(strides, template.numbers) if pair[0]]
        step, first = min(moving, key=lambda pair: abs(pair[0]), default=(1, 0))
        step, first = (1, 0) if any(stride % step for stride, _ in moving) else (step, first)
        body = [
            template.filled([affine(s // step, name, n - s // step * first) for s, n in zip(strides, template.numbers)])
            for template, strides in rows
        ]
        stop = first + step * (count - 1) + (1 if step > 0 else -1)
        return f"range(«{first}», «{stop}»{'' if step == 1 else f', {step}'})", body


def _rolled(items: Sequence[str], write: Callable[[str, list[str]], str], taken: str) -> Iterator[str]:
    repeats, start = _Repeats(items), 0
    while start < len(items):
        period, count = repeats.best(start)
        names = free_names("".join(items[start : start + period]), taken) if count > 1 else []
        if names:
            bounds, body = repeats.loop(start, period, count, names[0])
            yield write(f"for {names[0]} in {bounds}", list(_rolled(body, write, taken + names[0])))
        else:
            yield from items[start : start + period * count]
        start += period * count


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def rolled_lines(statements: Sequence[str]) -> list[str]:
    return list(_rolled(statements, lambda head, body: "\n".join([f"{head}:", *map(indented, body)]), ""))


def _comprehension(head: str, body: list[str]) -> str:
    if len(body) == 1 and not body[0].startswith("*"):
        return f"*[{body[0]}¶{head}]"
    return f"*[item {head}¶for item in [{',¶'.join(body)}]]"


def with_rolled_lists(text: str) -> str:
    def roll(found: re.Match[str]) -> str:
        items = list(_rolled(found[1].split("¦"), _comprehension, ""))
        return items[0][1:] if len(items) == 1 and items[0].startswith("*") else f"[{',¶'.join(items)}]"

    while "⟦" in text:
        text = _LIST.sub(roll, text)
    return text


def _plain_string(found: re.Match[str]) -> str:
    text = re.sub(r"\{(\d+)\}", r"\1", found[1])
    return f'f"{text}"' if "{" in text else f'"{text}"'


def _broken(line: str) -> str:
    first, *rest = line.split("¶")
    lines, indent = [first], " " * (len(first) - len(first.lstrip()) + 4)
    for piece in rest:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(indent + piece)
        else:
            lines[-1] += piece if lines[-1].endswith("(") else f" {piece}"
    return "\n".join(lines)


def finished(text: str) -> str:
    """Python, without marks."""
    text = with_rolled_lists(text).replace(" + «0»", "").replace(" + «-", " - «")
    text = _STRING.sub(_plain_string, text.replace("«", "").replace("»", ""))
    return "\n".join(map(_broken, text.split("\n")))
