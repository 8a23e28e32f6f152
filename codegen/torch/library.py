"""The runtime's files, which an export copies. They are read as text, so that writing a program needs no PyTorch."""

from __future__ import annotations

import ast
import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ... import torch_runtime

_FOLDER = Path(torch_runtime.__file__).parent


class Signature(NamedTuple):
    parameters: list[str]
    defaults: dict[str, Any]


@cache
def runtime_files() -> dict[str, str]:
    """By their paths within the package."""
    return {path.relative_to(_FOLDER).as_posix(): path.read_text("utf-8") for path in sorted(_FOLDER.rglob("*.py"))}


@cache
def exported_package() -> str:
    """The name of the runtime's copy. It tells versions apart, since one process may load the exports of several."""
    return f"pir_runtime_{hashlib.sha256(repr(runtime_files()).encode()).hexdigest()[:8]}"


@cache
def operations() -> dict[str, ast.arguments]:
    """The parameters of each function in the runtime's `operations`."""
    found: dict[str, ast.arguments] = {}
    for path, source in runtime_files().items():
        if path.startswith("operations/"):
            found |= {node.name: node.args for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    return found


@cache
def signature_of(name: str) -> Signature:
    arguments = operations()[name]
    parameters = [argument.arg for argument in arguments.args]
    defaults = map(ast.literal_eval, reversed(arguments.defaults))
    return Signature(parameters, dict(zip(reversed(parameters), defaults)))
