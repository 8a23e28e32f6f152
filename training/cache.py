"""Keeps compiled programs on disk, under a digest of all that they follow from."""

from __future__ import annotations

import hashlib
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..codegen.torch.embedded.collectives import as_bytes
from ..core.diagnostics import PirError, warn
from ..core.replacing import replacing
from ..formats.torch.holding import held_by

T = TypeVar("T")
_LAYERS = (
    "analysis",
    "checking",
    "codegen",
    "core",
    "dialects",
    "formats",
    "kernels",
    "planning",
    "training",
    "transforms",
)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pir-opt")
    return Path(os.environ.get("PIR_OPT_CACHE") or usual)


@cache
def _compiler() -> str:
    folders = (Path(importlib.import_module(f"..{name}", __package__).__path__[0]) for name in _LAYERS)
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return (
        hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest() + version("torch") + version("xdsl")
    )


def _plain(value: Any) -> str:
    """Without addresses, which differ from run to run."""
    if isinstance(value, dict):
        return repr({str(key): _plain(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set):
        return repr(sorted(map(_plain, value)) if isinstance(value, set) else list(map(_plain, value)))
    if isinstance(value, bool | int | float | str | torch.dtype | None):
        return repr(value)
    if hasattr(value, "to_json_string"):
        return value.to_json_string() + str(getattr(value, "_attn_implementation", ""))
    code = getattr(value, "__code__", None)
    return code.co_code.hex() + _plain(code.co_consts) if code else type(value).__qualname__


def described(model: Any) -> Iterator[str | bytes]:
    """Its classes with their files, its settings, its tensors' types, and the values that no checkpoint holds."""
    files: dict[str, None] = {}
    for name, module in model.named_modules():
        # The keys of hooks count all hooks of the process.
        hooks = {
            key: [*own.values()]
            for key, own in vars(module).items()
            if key.endswith("_hooks") and isinstance(own, dict)
        }
        yield name + type(module).__qualname__ + _plain(vars(module) | hooks)
        files.update(
            dict.fromkeys(
                getattr(sys.modules.get(kind.__module__), "__file__", None) or "" for kind in type(module).__mro__
            )
        )
    yield from (Path(file).read_bytes() for file in files if Path(file).is_file())
    for one in held_by(model):
        yield f"{one.name} {one.tensor.shape} {one.tensor.dtype} {one.tensor.requires_grad} {one.is_saved}"
        if not (one.is_saved or one.tensor.is_meta):
            yield as_bytes(one.tensor.detach().cpu().resolve_conj()).numpy().tobytes()


def digest(*parts: object) -> str:
    total = hashlib.sha256(_compiler().encode())
    for part in parts:
        total.update(hashlib.sha256(part if isinstance(part, bytes) else str(part).encode()).digest())
    return total.hexdigest()[:32]


def cached(key: str, make: Callable[[], T]) -> T:
    """A damaged entry is made anew."""
    path = cache_folder() / f"{key}.pickle"
    with suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return pickle.loads(data[32:])
    made = make()
    data = pickle.dumps(made)
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
    except (OSError, PirError) as error:
        warn(f"the program cannot be cached: {error}", hint="set PIR_OPT_CACHE to a folder that you can write")
    return made
