"""The passes. `--a-b` is the module `a_b`, or the package `a_b` with the helpers that only it needs."""

from __future__ import annotations

import importlib
import pkgutil

from xdsl.passes import ModulePass

# What several passes share.
_NOT_PASSES = ("framework", "editing")


def pass_names() -> list[str]:
    """The built-in passes, without importing them."""
    modules = (found.name for found in pkgutil.iter_modules(__path__))
    return sorted(name.replace("_", "-") for name in modules if name not in _NOT_PASSES)


def pass_named(name: str) -> type[ModulePass] | None:
    """A built-in pass, or one that the user's code has defined."""
    # Every run of xdsl-opt lists the passes, and must not pay for the dialects.
    from .framework.base import PASSES

    if name not in PASSES and name in pass_names():
        importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return PASSES.get(name)
