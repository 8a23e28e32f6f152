"""Lets a command watch the passes that run on a module, and the stages inside them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from xdsl.ir import Operation

# It takes the name of a pass or a stage, and surrounds its run.
Watcher = Callable[[str], AbstractContextManager[None]]
_WATCHED: ContextVar[tuple[Operation, Watcher] | None] = ContextVar("watched", default=None)


@contextmanager
def watched(module: Operation, watcher: Watcher) -> Iterator[None]:
    token = _WATCHED.set((module, watcher))
    try:
        yield
    finally:
        _WATCHED.reset(token)


def stage(name: str, module: Operation | None) -> AbstractContextManager[None]:
    """What a pass tries out on a copy is not watched."""
    found = _WATCHED.get()
    if found is None or found[0] is not module:
        return nullcontext()
    return found[1](name)
