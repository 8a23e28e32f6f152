"""Prints the tree of a program, once every tensor has its name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...core.sizes import Size, size_of, text_of
from .loops import rolled_items
from .syntax import BREAK, Assign, Block, Code, Comment, Counted, Function, Items, Loop, Name, listed

_WIDTH = 120
_INDENT = "    "


def _counted(number: Counted) -> str:
    term = number.variable
    if abs(number.factor) != 1:
        term = f"{abs(number.factor)} * {term}"
    if number.factor < 0:
        return f"{_flat(number.constant)} - {term}"
    if isinstance(number.constant, Counted) or number.constant > 0:
        return f"{term} + {_flat(number.constant)}"
    if number.constant < 0:
        return f"{term} - {-number.constant}"
    return term


def _size(size: Size) -> str:
    expression = text_of(size, lambda symbol: f'rank.sizes["{symbol.name}"]')
    if size == size_of(size.atoms[0]):
        return expression
    return f"({expression})"


def _string(name: Name) -> str:
    pieces: list[str] = []
    for part in name:
        if isinstance(part, Counted):
            pieces.append(f"{{{_counted(part)}}}")
        else:
            pieces.append(str(part))
    if any(isinstance(part, Counted) for part in name):
        pieces.insert(0, "f")
    return "".join(pieces)


def _list(items: Iterable[Any]) -> Code:
    """Some of the items are loops."""
    items = list(items)
    if len(items) == 1 and isinstance(items[0], Loop):
        return _comprehension(items[0])
    for index, item in enumerate(items):
        if isinstance(item, Loop):
            items[index] = Code(("*", _comprehension(item)))
    return Code(("[", listed(items), "]"))


def _comprehension(loop: Loop) -> Code:
    head = Code((f"for {loop.variable} in ", loop.range))
    if len(loop.body) == 1 and not isinstance(loop.body[0], Loop):
        return Code(("[", loop.body[0], BREAK, head, "]"))
    return Code(("[item ", head, BREAK, "for item in ", _list(loop.body), "]"))


def _add_words(parts: Iterable[Any], words: list[str]) -> None:
    """A line may be broken between two words."""
    for part in parts:
        if isinstance(part, str):
            words[-1] += part
        elif part is BREAK:
            words.append("")
        elif isinstance(part, Code):
            _add_words(part, words)
        elif isinstance(part, Items):
            _add_words(_list(rolled_items(part)), words)
        elif isinstance(part, Name):
            words[-1] += _string(part)
        elif isinstance(part, Size):
            words[-1] += _size(part)
        elif isinstance(part, Counted):
            words[-1] += _counted(part)
        else:
            assert isinstance(part, int), f"{part} has no name yet"
            words[-1] += str(part)


def _flat(node: Any) -> str:
    words = [""]
    _add_words([node], words)
    return " ".join(words)


def _wrapped(parts: Iterable[Any], indent: str) -> list[str]:
    words = [""]
    _add_words(parts, words)
    lines = [indent + words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) >= _WIDTH:
            lines.append(indent + _INDENT + word)
        elif lines[-1].endswith("("):
            lines[-1] += word
        else:
            lines[-1] += f" {word}"
    return lines


def _assignment(statement: Assign) -> list[Any]:
    if all(target is None for target in statement.targets):
        return [statement.value]
    targets = listed(Code((target or "_",)) for target in statement.targets)
    if len(statement.targets) > 1:
        return ["(", targets, ") = ", statement.value]
    if statement.unpacks:
        return ["(", targets, ",) = ", statement.value]
    return [targets, " = ", statement.value]


def _is_empty(statement: Any) -> bool:
    if type(statement) is tuple:
        return all(map(_is_empty, statement))
    return isinstance(statement, Comment)


def _lines(statement: Any, indent: str) -> Iterator[str]:
    if type(statement) is tuple:
        # Some statements that repeat only together.
        for inner in statement:
            yield from _lines(inner, indent)
        return
    if isinstance(statement, Comment):
        yield f"{indent}# {re.sub('[^ -~]', '?', statement.text)}"
        return
    if isinstance(statement, Assign):
        yield from _wrapped(_assignment(statement), indent)
        return
    if isinstance(statement, Function):
        parameters = listed(Code((parameter,)) for parameter in statement.parameters)
        head = [f"def {statement.name}(", parameters, ")"]
    elif isinstance(statement, Loop):
        head = [f"for {statement.variable} in ", statement.range]
    elif isinstance(statement, Block):
        head = [statement.head]
    else:
        yield from _wrapped(statement, indent)
        return
    yield from _wrapped([*head, ":"], indent)
    yield from _lines(statement.body, indent + _INDENT)
    if _is_empty(statement.body):
        yield f"{indent}{_INDENT}pass"


def printed(statements: Iterable[Any]) -> str:
    return "\n".join(line for statement in statements for line in _lines(statement, ""))
