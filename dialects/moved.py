"""Keeps the import paths working under which the first release had this package's modules."""

from __future__ import annotations

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Where each one's names are now.
_MOVED = {
    "catalog": (".opdef.catalog", ".registry"),
    "definition": (".opdef.definition", ".opdef.schema"),
    "diagnostics": ("..core.diagnostics",),
    "emit": (".opdef.emit",),
    "gradient": (".opdef.gradient",),
    "local": (".opdef.local",),
    "module": (".pir.module",),
    "operation": (".opdef.operation", ".opdef.calls", ".opdef.classes"),
    "rule": (".opdef.rule",),
    "tensors": (".dist.tensors",),
    "values": (".opdef.values", ".opdef.operation", ".pir.types"),
    "verify": (".pir.verify",),
}


class MovedModules:
    """An import hook, which is asked only for what no file answers."""

    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        return ModuleSpec(name, self) if package == __package__ and module in _MOVED else None  # pyright: ignore[reportArgumentType]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(_MOVED[module.__name__.rpartition(".")[2]]):
            names = vars(import_module(home, __package__))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
