"""Counts the bytes that a running program holds. A view keeps its owner's memory, and has none of its own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from ..analysis.execution.storage import Buffer


class HeldBytes:
    def __init__(self, owners: Mapping[Buffer, Buffer | None]) -> None:
        self.owners, self.total = owners, 0
        # For each owner in each table of values: its bytes, and the buffers that keep it.
        self._sizes: dict[Hashable, int] = {}
        self._names: dict[Hashable, set[Buffer]] = {}

    def put(self, table: int, buffer: Buffer, size: int) -> None:
        owner = self.owners.get(buffer, buffer)
        if buffer not in self.owners:
            self.total += size - self._sizes.get((table, owner), 0)
            self._sizes[table, owner] = size
        if (table, owner) in self._sizes:
            self._names.setdefault((table, owner), set()).add(buffer)

    def drop(self, table: int, buffer: Buffer) -> None:
        key = table, self.owners.get(buffer, buffer)
        self._names.get(key, set()).discard(buffer)
        if key in self._names and not self._names[key]:
            del self._names[key]
            self.total -= self._sizes.pop(key)
