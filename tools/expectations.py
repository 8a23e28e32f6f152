"""`--verify-diagnostics`: compares what was reported with the input's `expected-error` comments."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..core.diagnostics import PirError, PirWarning, Position

_EXPECTATION = re.compile(
    r"//\s*expected-(error|warning|remark)(-re)?\s*(?:@\s*([-+]\d{1,9}|above|below))?\s*\{\{(.*)\}\}"
)


def _target(lines: Sequence[str], index: int, where: str | None) -> int:
    if where not in ("above", "below"):
        return index + int(where or 0)
    step = 1 if where == "below" else -1
    while 0 <= index < len(lines) and lines[index].lstrip().startswith("//"):
        index += step
    return index


def _pattern(text: str, has_regex: bool) -> str:
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regex else [text]
    return "".join(part if index % 2 else re.escape(part) for index, part in enumerate(parts))


def unmet_expectations(text: str, file: str, reported: Sequence[PirError | PirWarning]) -> list[PirError | PirWarning]:
    """Each expectation that nothing met, and each diagnostic that nothing expected."""
    lines, left, unmet = text.split("\n"), list(reported), []
    met: set[str] = set()
    for index, line in enumerate(lines):
        found = _EXPECTATION.search(line)
        if found is None:
            continue
        severity, at, pattern = found[1], _target(lines, index, found[3]) + 1, _pattern(found[4], bool(found[2]))
        matching = [
            one
            for one in left
            if one.severity == severity
            and (not one.position or one.position.line == at)
            and re.search(pattern, one.message)
        ]
        if matching:
            left.remove(matching[0])
        else:
            unmet.append(
                PirError(
                    f"the expected {severity} '{found[4]}' was not reported",
                    Position(file, index + 1, found.start() + 1),
                )
            )
            continue
        met.add(str(matching[0]))
    # Several passes may give the same warning.
    unexpected = {str(one): one for one in left if str(one) not in met}
    for one in unexpected.values():
        if isinstance(one, PirWarning):
            one = PirError(f"unexpected {one.severity}: {one.message}", one.position)
        unmet.append(one)
    return unmet
