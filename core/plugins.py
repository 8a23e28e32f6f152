"""Runs the user's Python files that define ops, passes and schedules."""

from __future__ import annotations

import runpy
from pathlib import Path

from .caching import bounded_cache
from .diagnostics import PirError, Position


def load_plugin(path: str) -> dict[str, object]:
    """Returns the file's global names."""
    try:
        return _run_once(path, Path(path).resolve(), Path(path).read_bytes())
    except PirError as error:
        raise error.located(Position(path)) from None
    except MemoryError:
        raise
    except Exception as error:
        raise PirError(f"cannot load the file: {type(error).__name__}: {error}", Position(path)) from None


@bounded_cache
def _run_once(path: str, resolved: Path, content: bytes) -> dict[str, object]:
    """As with an import, a second run would define everything twice."""
    return runpy.run_path(path)
