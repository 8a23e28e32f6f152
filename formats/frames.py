"""Where in a model's code an op comes from."""

from __future__ import annotations

import re

from ..core.diagnostics import Position


def last_frame(traceback: str, outside: str | None = None) -> Position | None:
    """The innermost line of a traceback's text, leaving out the files under any folder named `outside`."""
    frames = [Position(file, int(line), 1) for file, line in re.findall(r'File "(.*)", line (\d+)', traceback)]
    own = [frame for frame in frames if outside not in re.split(r"[\\/]", frame.file)[:-1]]
    return own[-1] if own else None
