"""The packages that only some commands need."""

from importlib.util import find_spec

from .diagnostics import PirError

_NAMES = {"torch": "PyTorch", "transformers": "transformers"}


def has_extra(package: str) -> bool:
    return bool(find_spec("torch") and find_spec(package))


def require_extra(package: str) -> None:
    if not has_extra(package):
        raise PirError(f"this needs {_NAMES[package]}", hint=f"install the extra: pip install '.[{package}]'")
