"""The functions of `embedded/`, read as text so that writing a program needs no PyTorch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("embedded")
_RUNTIME = ("../../../core/tiles", "collectives", "plan", "rank", "graphs", "weights", "checkpoints", "trainer")


class _Definition(NamedTuple):
    node: ast.stmt
    text: str


@cache
def _statements(name: str) -> list[_Definition]:
    """Each with its decorators and the comment above it."""
    text, found = (FOLDER / f"{name}.py").read_text("utf-8"), list[_Definition]()
    lines = text.splitlines()
    for node in ast.parse(text).body[1:]:
        start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        start -= lines[start - 1].startswith("# ")
        found.append(_Definition(node, "\n".join(lines[start : node.end_lineno])))
    return found


@cache
def _operations() -> dict[str, _Definition]:
    """In an order in which they can be defined."""
    families = sorted((path.stem for path in FOLDER.glob("operations/[a-z]*.py")), key=lambda stem: stem != "common")
    definitions = (found for family in families for found in _statements(f"operations/{family}"))
    return {name: found for found in definitions for name in _defined_by(found.node)}


def _defined_by(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Assign):
        yield from map(ast.unparse, node.targets)


@cache
def functions() -> dict[str, ast.FunctionDef]:
    return {name: found.node for name, found in _operations().items() if isinstance(found.node, ast.FunctionDef)}


def _imports() -> list[str]:
    plain, named = set[str](), dict[str, set[str]]()
    files = (*_RUNTIME, *(f"operations/{path.stem}" for path in FOLDER.glob("operations/[a-z]*.py")))
    for node, _ in (found for name in files for found in _statements(name)):
        if isinstance(node, ast.Import):
            plain.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module != "__future__":
            named.setdefault(node.module or "", set()).update(alias.name for alias in node.names)
    lines = [*sorted(plain), *(f"from {module} import {', '.join(sorted(named[module]))}" for module in sorted(named))]
    return sorted(lines, key=lambda line: "torch" in line)


def prelude(jobs: str) -> str:
    """The imports, the runtime, and the operations that the jobs call."""
    operations = _operations()
    needed, pending = set[str](), operations.keys() & re.findall(r"(?<![\w.])(\w+)\(", jobs)
    while pending:
        needed |= pending
        nodes = (node for name in pending for node in ast.walk(operations[name].node))
        pending = (operations.keys() & {node.id for node in nodes if isinstance(node, ast.Name)}) - needed
    runtime = (
        text
        for name in _RUNTIME
        for node, text in _statements(name)
        if not isinstance(node, ast.Import | ast.ImportFrom)
    )
    header = "\n".join(["from __future__ import annotations", "", *_imports()])
    return "\n\n\n".join([header, *runtime, *(found.text for name, found in operations.items() if name in needed)])
