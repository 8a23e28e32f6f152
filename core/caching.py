"""Caches that cannot grow without bound, and a pause for the garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

# A model repeats its layers, so even a large one has far fewer distinct types, calls and reshards than this.
LIMIT = 1024

bounded_cache = lru_cache(maxsize=LIMIT)


class Memo(dict[K, V]):
    """A cache for a key that is cheaper to make than the function's arguments are to hash."""

    def keep(self, key: K, value: V) -> V:
        if len(self) >= LIMIT:
            self.clear()
        self[key] = value
        return value


@contextmanager
def without_collection() -> Iterator[None]:
    """The IR is one large graph that stays alive. Collecting would scan it again and again, for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """For long work that leaves garbage. A full collection would scan all of PyTorch's objects each time."""
    if gc.get_freeze_count():
        # The caller has its own frozen objects, which must stay so.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
