"""The `pir` dialect: Paddle's structural ops, and how a module holds its programs.

Each op's class is made on first use, and `__init__.pyi` describes them all to editors and type checkers.
"""

from importlib import import_module

from .types import ListType as ListType
from .types import OpaqueType as OpaqueType
from .types import RawAttr as RawAttr


def __getattr__(name: str) -> object:
    if not name.endswith("Op"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return globals().setdefault(name, import_module("..opdef.classes", __name__).class_in("pir", name))


def __dir__() -> list[str]:
    return [*globals(), *import_module("..opdef.classes", __name__).class_names("pir")]
