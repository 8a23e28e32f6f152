"""What statements refer to. A statement holds ⟪7⟫ for the seventh of these, until its place in the program is known."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...analysis.layers import OUTSIDE, Layer
from ...dialects.opdef.operation import Op
from .literals import Code

_REFERENCE = re.compile(r"⟪(\d+)⟫")


class Value(NamedTuple):
    """A tensor that a statement makes, or else an `expression` that reads the rank, which a pure function cannot."""

    stem: str
    # Two functions are one only if their parameters have equal kinds.
    kind: object
    layer: Layer = OUTSIDE
    expression: str | None = None


class Statement(NamedTuple):
    op: Op
    # It is assigned to the targets, if there are any. None stands for a result that nothing keeps.
    text: str
    targets: tuple[int | None, ...] = ()
    unpacks: bool = False
    # It may be part of a function that `torch.compile` takes whole.
    is_pure: bool = False

    @property
    def makes(self) -> list[int]:
        return [target for target in self.targets if target is not None]


class Values:
    def __init__(self) -> None:
        self.all: list[Value] = []
        self._expressions: dict[str, Code] = {}

    def __getitem__(self, number: int) -> Value:
        return self.all[number]

    def new(self, value: Value) -> int:
        self.all.append(value)
        return len(self.all) - 1

    def outer(self, expression: str, stem: str, kind: object = None) -> Code:
        if expression not in self._expressions:
            self._expressions[expression] = reference(self.new(Value(stem, kind, expression=expression)))
        return self._expressions[expression]

    def inlined(self, text: str) -> str:
        """With the expressions in place, so that only tensors are left."""
        return substituted(text, lambda n: self.inlined(found) if (found := self[n].expression) else reference(n))


def reference(number: int) -> Code:
    return Code(f"⟪{number}⟫")


def references(text: str) -> Iterator[int]:
    return map(int, _REFERENCE.findall(text))


def substituted(text: str, name: Callable[[int], str]) -> str:
    return _REFERENCE.sub(lambda found: name(int(found[1])), text)


class LocalNames(dict[int, str]):
    """The variables of one Python function. A number keeps each apart from the others, and from every function."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values, self._counts = values, dict[str, int]()

    def __missing__(self, number: int) -> str:
        stem = self._values[number].stem
        self._counts[stem] = self._counts.get(stem, 0) + 1
        return self.setdefault(number, f"{stem}_{self._counts[stem]}")


def assignment(targets: list[str], unpacks: bool, text: str) -> str:
    if not set(targets) - {"_"}:
        return text
    listed = ",¶".join(targets) + ("," if unpacks and len(targets) == 1 else "")
    return f"({listed}) = {text}" if len(targets) > 1 else f"{listed} = {text}"
