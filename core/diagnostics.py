"""Errors and warnings that point at a place in the user's file."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, FusedLoc, NameLoc
from xdsl.ir import Attribute, Operation

_EXCERPT_WIDTH = 160


class SourceName(str):
    """A file's name, with its text. Positions keep it alive, so that a message can quote standard input too."""

    text: str


_SOURCES: WeakValueDictionary[str, SourceName] = WeakValueDictionary()


def source_named(name: str, text: str) -> SourceName:
    source = _SOURCES[name] = SourceName(name)
    source.text = text
    return source


class Position(NamedTuple):
    file: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file


def _position_at(location: Attribute) -> Position | None:
    """The first that has a file."""
    if isinstance(location, FileLineColLoc):
        return Position(location.filename.data, location.line.data, location.column.data)
    if isinstance(location, NameLoc):
        return _position_at(location.location)
    if isinstance(location, CallSiteLoc):
        return _position_at(location.callee) or _position_at(location.caller)
    if isinstance(location, FusedLoc):
        return next(filter(None, map(_position_at, cast("Iterable[Attribute]", location.locations))), None)
    return None


def position_of(op: Operation) -> Position | None:
    return _position_at(op.location)


def position_in(file: str, text: str, offset: int) -> Position:
    return Position(file, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def _excerpt(position: Position) -> list[str]:
    source = position.file if isinstance(position.file, SourceName) else _SOURCES.get(position.file)
    lines = source.text.split("\n") if source else []
    if not 0 < position.line <= len(lines) or not lines[position.line - 1].strip():
        return []
    line, column = lines[position.line - 1], max(position.column - 1, 0)
    start = max(0, column - _EXCERPT_WIDTH // 2) if len(line) > _EXCERPT_WIDTH else 0
    shown = "".join(c if c.isprintable() else " " for c in line[start : start + _EXCERPT_WIDTH])
    return [f"  {shown}", "  " + " " * (column - start) + "^"]


class _Diagnostic(Exception):
    severity = "error"

    def __init__(self, message: str, at: Operation | Position | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.position = position_of(at) if isinstance(at, Operation) else at
        self.hint = hint

    def __str__(self) -> str:
        where = f"{self.position}: " if self.position else ""
        lines = [f"{where}{self.severity}: {self.message}"]
        if self.position:
            lines += _excerpt(self.position)
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class PirError(_Diagnostic):
    """A fault in the input. `str()` gives the message that the commands print."""

    def located(self, at: Operation | Position | None) -> PirError:
        """Gives the error a position, unless it has one."""
        if self.position is None:
            self.position = position_of(at) if isinstance(at, Operation) else at
        return self


class UsageError(PirError):
    """A wrong option or argument."""


class PirWarning(_Diagnostic, UserWarning):
    """Something that the user should know, which does not change the numbers."""

    severity = "warning"


class PirRemark(PirWarning):
    """What a pass says of its work."""

    severity = "remark"


def remark(message: str, at: Operation | Position | None = None) -> None:
    """For a pass to say what it has done, or why it has not. `expected-remark` checks it."""
    warnings.warn(PirRemark(message, at), stacklevel=2)


def warn(message: str, at: Operation | Position | None = None, hint: str | None = None) -> None:
    warnings.warn(PirWarning(message, at, hint), stacklevel=2)


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a trial run of passes, whose warnings the real run gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PirWarning)
        yield


def counted(count: int, noun: str) -> str:
    """As in `1 rank`, `2 ranks` and `2 micro-batches`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('ch') else 's'}"


def tally(places: Mapping[str, Sequence[Position | None]]) -> str:
    """A line for each thing, with its count and its first place."""
    return "".join(
        f"\n  {len(found)} x {label}" + (f", first at {found[0].file}:{found[0].line}" if found[0] else "")
        for label, found in places.items()
    )


def refuse_ops(ops: Sequence[Operation], lack: str, hint: str) -> None:
    """Raises one error for all of `ops`, such as those that have no gradient."""
    places: dict[str, list[Position | None]] = {}
    for op in ops:
        places.setdefault(op.name, []).append(position_of(op))
    if len(ops) > 1:
        raise PirError(f"the program uses {counted(len(places), 'op')} with {lack}:{tally(places)}", ops[0], hint)


def require(condition: object, message: str) -> None:
    """Raises an error that the caller's caller will locate."""
    if not condition:
        raise PirError(message)


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint that lists the known names most like `name`."""
    names = sorted(set(known))
    close = difflib.get_close_matches(name, names, n=4, cutoff=0.4) or names[:6]
    return f"the nearest names are {', '.join(close)}" if close else "there are none to choose from"
