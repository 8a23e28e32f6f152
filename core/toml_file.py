"""TOML files, with errors that point at a line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

from .diagnostics import PirError, Position, nearest, position_in
from .reading import read_text


class TomlFile:
    """A file of settings, with errors that point at a key's line."""

    def __init__(self, path: str | PathLike[str]) -> None:
        import tomllib

        self.name, self.text = read_text(path)
        try:
            self.data: dict[str, Any] = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            message, _, where = str(error).partition(" (at ")
            numbers = list(map(int, re.findall(r"\d+", where))) or [self.text.rstrip().count("\n") + 1, 1]
            raise PirError(f"malformed TOML: {message}", Position(self.name, *numbers[:2])) from None

    def position(self, key: str) -> Position:
        found = re.search(
            rf"""^[ \t]*\[*["']?{re.escape(key)}["']?[ \t]*[=\]]|["']{re.escape(key)}["']""",
            self.text,
            re.MULTILINE,
        )
        return position_in(self.name, self.text, found.start() if found else 0)

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except PirError as error:
            raise PirError(error.message, error.position or self.position(key), error.hint) from None

    def table(self, value: Any, name: str, keys: Collection[str] | None = None) -> dict[str, Any]:
        """Checks that `value` is a table, with no keys but `keys`."""
        if not isinstance(value, dict):
            raise PirError(f"'{name}' should be a table", self.position(name), f"begin it with [{name}]")
        for key in value if keys is not None else ():
            if key not in (keys or ()):
                raise PirError(f"unknown key '{key}'", self.position(key), nearest(key, keys or ()))
        return value
