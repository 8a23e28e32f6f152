"""The emitted program as a tree of Python's expressions and statements. Only `printing.py` makes text of it.

Each node is a tuple of its parts, so two nodes are equal if they would print alike. What is decided late is a leaf of
its own: a `Temporary` has no name yet, and a `Number` may still become a loop's variable.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from string import Formatter
from typing import Any, NamedTuple, TypeVar

from ...analysis.layers import OUTSIDE, Layer
from ...core.diagnostics import PirError, require
from ...core.sizes import Size
from ...dialects.dist.tensors import DTYPES

Node = TypeVar("Node", bound=tuple[Any, ...])
# A list of up to so many items is never written as a comprehension.
_SHORT_LIST = 4
_NUMBER_IN_NAME = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


class Code(tuple[Any, ...]):
    """An expression. Its parts are Python's own text, other nodes and leaves. Names from a file are never text."""


class Name(tuple[Any, ...]):
    """A string with numbers in it, such as a layer's. Its parts are text and numbers, and include the quotes."""


class Items(tuple[Any, ...]):
    """A list, whose items may be rolled into a comprehension."""


class Number(int):
    """An integer that may change from one repeat of a loop to the next."""


class Counted(NamedTuple):
    """A `Number` that follows from a variable: `factor * variable + constant`."""

    factor: int
    variable: str
    constant: Number


class Break:
    """A space at which a long line may be broken."""


BREAK = Break()


@dataclass(eq=False, frozen=True)
class Temporary:
    """What a statement makes. Two functions are one only if their parameters have equal kinds."""

    stem: str
    kind: object
    layer: Layer = OUTSIDE


@dataclass(eq=False, frozen=True)
class Outer:
    """An expression that reads the rank. A compiled region cannot, so it takes the value as a parameter."""

    stem: str
    kind: object
    code: Code


class Assign(NamedTuple):
    """Without targets, the value is a statement by itself. With `unpacks`, even a single target takes a list's item."""

    targets: tuple[Any, ...]
    value: Any
    unpacks: bool = False


class Comment(NamedTuple):
    text: str


class Block(NamedTuple):
    """A statement with a body. The head is what precedes the colon, as in `with scope("a")`."""

    head: Code
    body: tuple[Any, ...]


class Loop(NamedTuple):
    """A `for` statement, or among the items of a list a comprehension."""

    variable: str
    range: Code
    body: tuple[Any, ...]


class Function(NamedTuple):
    name: str
    parameters: tuple[Any, ...]
    body: tuple[Any, ...]


def leaves(node: Any, kinds: Any) -> list[Any]:
    """The leaves of these types, in the order in which they are printed."""
    found: list[Any] = []

    def visit(parts: tuple[Any, ...]) -> None:
        for part in parts:
            if isinstance(part, tuple):
                visit(part)
            elif isinstance(part, kinds):
                found.append(part)

    visit((node,))
    return found


def replaced(node: Node, kinds: Any, replacement: Callable[[Any], Any]) -> Node:
    """A copy in which each leaf of these types is what `replacement` gives for it."""
    parts = []
    for part in node:
        if isinstance(part, tuple):
            parts.append(replaced(part, kinds, replacement))
        elif isinstance(part, kinds):
            parts.append(replacement(part))
        else:
            parts.append(part)
    return tuple.__new__(type(node), parts)


def inlined(node: Node) -> Node:
    """With the code of each `Outer` in its place."""
    return replaced(node, Outer, lambda outer: inlined(outer.code))


def tensors_in(node: Any) -> list[Temporary]:
    """Also those that an `Outer` reads. A tensor that is read twice is listed twice."""
    found: list[Temporary] = []
    for leaf in leaves(node, (Temporary, Outer)):
        if isinstance(leaf, Outer):
            found += tensors_in(leaf.code)
        else:
            found.append(leaf)
    return found


def text(python: str) -> Code:
    return Code((python,))


@cache
def _parsed(template: str) -> list[tuple[str, str | None]]:
    return [(before, field) for before, field, _, _ in Formatter().parse(template)]


def code(template: str, values: Any = None, /, **named: object) -> Code:
    """Fills the fields of a template such as `{x}.sum({axes})` with the literals of `named`, or else of `values`."""
    parts: list[Any] = []
    for before, field in _parsed(template):
        if before:
            parts.append(before)
        if field in named:
            parts += literal(named[field])
        elif field is not None:
            parts += literal(values[field])
    return Code(parts)


def listed(values: Iterable[object]) -> Code:
    """The values with commas between them."""
    parts: list[Any] = []
    for value in values:
        if parts:
            parts += (",", BREAK)
        parts += literal(value)
    return Code(parts)


def call(function: str | Code, /, *arguments: object, **named: object) -> Code:
    if isinstance(function, str):
        function = text(function)
    keywords = [Code((f"{name}=", *literal(value))) for name, value in named.items()]
    return Code((*function, "(", *listed([*arguments, *keywords]), ")"))


def deletion(targets: Sequence[object]) -> Code:
    if len(targets) == 1:
        return code("del {target}", target=targets[0])
    return code("del ({targets})", targets=listed(targets))


def literal(value: object) -> Code:
    """The expression for plain data. Code and leaves within it stay as they are."""
    if isinstance(value, Code):
        return value
    if isinstance(value, Temporary | Outer | Number | Name | Items | Size):
        return Code((value,))
    if isinstance(value, list):
        if len(value) > _SHORT_LIST:
            return Code((Items(map(literal, value)),))
        return Code(("[", *listed(value), "]"))
    if isinstance(value, tuple):
        if len(value) == 1:
            return code("({item},)", item=value[0])
        if all(type(item) is int for item in value):
            return text(repr(tuple(value)))
        return Code(("(", *listed(value), ")"))
    if isinstance(value, dict):
        pairs = (code("{key}: {item}", key=key, item=item) for key, item in value.items())
        return Code(("{", *listed(pairs), "}"))
    return text(_scalar(value))


def _scalar(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"{value}".replace("inf", "math.inf").replace("nan", "math.nan")
    if isinstance(value, str) and value.isascii():
        return json.dumps(value)
    if isinstance(value, str):
        return ascii(str(value))
    if value is None or isinstance(value, int | float | range):
        return repr(value)
    raise PirError(f"{value!r} cannot be written into a PyTorch program")


def numbered(name: str) -> Code:
    """The string for a name whose numbers a loop may count through."""
    if not re.fullmatch(r"[\w.@/ :*-]*", name, re.ASCII):
        return literal(name)
    parts: list[Any] = _NUMBER_IN_NAME.split(f'"{name}"')
    parts[1::2] = map(Number, parts[1::2])
    return Code((Name(parts),))


def dtype_literal(dtype: str) -> Code:
    require(dtype in DTYPES, f"values of type {dtype} cannot be run")
    return text(f"torch.{dtype}")


def ranks_literal(ranks: Sequence[int]) -> Code:
    if len(ranks) > _SHORT_LIST:
        step = ranks[1] - ranks[0]
        evenly = range(ranks[0], ranks[-1] + step, step)
        if tuple(evenly) == tuple(ranks):
            return literal(evenly)
    return literal(tuple(ranks))


def identifier(words: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", words.lower())[-48:].lstrip("_0123456789").rstrip("_") or "x"


class Names:
    """Numbers the names of one scope. The number follows the last underscore, so no two stems give the same name."""

    def __init__(self, mark: str = "") -> None:
        """Scopes with different marks share no name."""
        self.mark = mark
        self.counts: dict[str, int] = {}
        self.of_leaf: dict[Temporary | Outer, str] = {}

    def new(self, stem: str) -> str:
        self.counts[stem] = self.counts.get(stem, 0) + 1
        return f"{stem}_{self.mark}{self.counts[stem]}"

    def of(self, leaf: Temporary | Outer) -> str:
        if leaf not in self.of_leaf:
            self.of_leaf[leaf] = self.new(leaf.stem)
        return self.of_leaf[leaf]
