"""The `pd_op` dialect: Paddle's operators, defined in a module for each family.

Each op's class is made on first use, and `__init__.pyi` describes them all to editors and type checkers.
"""

from importlib import import_module


def __getattr__(name: str) -> object:
    if not name.endswith("Op"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return globals().setdefault(name, import_module("..opdef.classes", __name__).class_in("pd_op", name))


def __dir__() -> list[str]:
    return [*globals(), *import_module("..opdef.classes", __name__).class_names("pd_op")]
