"""Keeps the results of searching and compiling on disk, as JSON, under a digest of all that they follow from."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..core.diagnostics import PirError, warn
from ..core.replacing import replacing

_PACKAGES = (
    *("analysis", "checking", "codegen", "core", "dialects", "formats", "kernels", "planning", "torch_runtime"),
    *("training", "transforms"),
)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pir-opt")
    return Path(os.environ.get("PIR_OPT_CACHE") or usual)


@cache
def _compiler() -> str:
    folders = (Path(importlib.import_module(f"..{name}", __package__).__path__[0]) for name in _PACKAGES)
    files = sorted(path for folder in folders for path in folder.rglob("*.py"))
    source = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return source + version("torch") + version("xdsl")


def digest(*parts: object) -> str:
    total = hashlib.sha256(_compiler().encode())
    for part in parts:
        total.update(hashlib.sha256(str(part).encode()).digest())
    return total.hexdigest()[:32]


def read_entry(key: str) -> Any:
    """None if there is no such entry, or if it is damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((cache_folder() / f"{key}.json").read_bytes())
        if stored["checksum"] == digest(key, json.dumps(stored["entry"])):
            return stored["entry"]
    return None


def write_entry(key: str, entry: Any) -> None:
    stored = {"checksum": digest(key, json.dumps(entry)), "entry": entry}
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(cache_folder() / f"{key}.json") as file:
            file.write(json.dumps(stored).encode())
    except (OSError, PirError) as error:
        warn(f"the program is not cached: {error}", hint="set PIR_OPT_CACHE to a folder that can be written")
