"""The functions of `embedded/`, read as text so that writing a program needs no PyTorch."""

from __future__ import annotations

import ast
import re
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).with_name("embedded")
_RUNTIME = ("collectives", "rank", "trainer")


@cache
def _parsed(name: str) -> tuple[list[str], ast.Module]:
    text = (FOLDER / f"{name}.py").read_text("utf-8")
    return text.splitlines(), ast.parse(text)


@cache
def _families() -> list[str]:
    return [f"operations/{path.stem}" for path in sorted(FOLDER.glob("operations/[a-z]*.py"))]


@cache
def _operations() -> dict[str, tuple[str, ast.FunctionDef]]:
    """Each with its family."""
    nodes = ((family, node) for family in _families() for node in _parsed(family)[1].body)
    return {node.name: (family, node) for family, node in nodes if isinstance(node, ast.FunctionDef)}


@cache
def functions() -> dict[str, ast.FunctionDef]:
    return {name: node for name, (_, node) in _operations().items()}


def _called(code: str) -> set[str]:
    return functions().keys() & re.findall(r"(?<![\w.])(\w+)\(", code)


def _text_of(name: str, node: ast.stmt) -> str:
    return "\n".join(_parsed(name)[0][node.lineno - 1 : node.end_lineno])


def prelude(jobs: str) -> str:
    """The imports, the runtime, and the operations that the jobs call."""
    needed, pending = set[str](), _called(jobs)
    while pending:
        needed |= pending
        pending = {other for name in pending for other in _called(_text_of(*_operations()[name]))} - needed
    plain, named, parts = set[str](), dict[str, set[str]](), list[str]()
    for name in (*_RUNTIME, *_families()):
        for node in _parsed(name)[1].body[1:]:
            if isinstance(node, ast.Import):
                plain.add(ast.unparse(node))
            elif isinstance(node, ast.ImportFrom):
                if not node.level and node.module != "__future__":
                    named.setdefault(node.module or "", set()).update(alias.name for alias in node.names)
            elif name in _RUNTIME or getattr(node, "name", None) in (None, *needed):
                parts.append(_text_of(name, node))
    imports = [
        *sorted(plain),
        *(f"from {module} import {', '.join(sorted(named[module]))}" for module in sorted(named)),
    ]
    imports.sort(key=lambda line: "torch" in line)
    return "\n\n\n".join(["\n".join(["from __future__ import annotations", "", *imports]), *parts])
