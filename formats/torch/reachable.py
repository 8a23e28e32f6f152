"""Finds the Python values that a model's forward pass can read: its attributes, and what its code names."""

from __future__ import annotations

import dis
import logging
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

MISSING: Any = object()
# These take a model's settings from its objects. Their globals are caches, which change without changing any result.
_LIBRARIES = {"torch", "transformers", "peft", "numpy", "pir_opt", *sys.stdlib_module_names} - {"__main__"}
# A longer container is a data set. It is watched itself, but not what its items hold.
_MOST_ITEMS = 10_000
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks", "_global_backward_hooks")


class Holder:
    """Something in which values can be replaced. It has the entries of a dict, or those with these `keys`."""

    def __init__(self, label: str, target: Any, keys: Collection[Any] | None = None, owner: Any = None) -> None:
        """`owner` is the object whose attributes the entries are."""
        self.label = label
        self.target = target
        self.keys = keys
        self.owner = owner
        # Whether code reads an entry by its name. Otherwise `root` is the nearest entry above that it reads so.
        self.has_names = owner is not None or keys is not None
        self.root: str | None = None

    def label_of(self, key: Any) -> str:
        if self.has_names:
            return f"{self.label}.{key}".lstrip(".")
        return f"{self.label}[{key!r}]"

    def entries(self) -> dict[Any, Any]:
        if self.keys is None:
            return dict(self.target)
        return {key: self.get(key) for key in self.keys}

    def values(self) -> Iterable[Any] | None:
        """A view that follows the values, if Python has one."""
        if self.keys is None:
            return self.target.values()
        return None

    def get(self, key: Any) -> Any:
        return self.target.get(key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.target.pop(key, None)
        else:
            self.target[key] = value

    def restore(self, entries: Mapping[Any, Any]) -> None:
        for key in self.entries().keys() - entries.keys():
            self.put(key, MISSING)
        for key, value in entries.items():
            if self.get(key) is not value:
                self.put(key, value)


class _Items(Holder):
    """A list, a deque or a set."""

    def entries(self) -> dict[Any, Any]:
        if isinstance(self.target, set):
            return dict(enumerate(sorted(self.target, key=repr)))
        return dict(enumerate(self.target))

    def values(self) -> Iterable[Any]:
        return self.target

    def get(self, key: Any) -> Any:
        return self.entries().get(key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        self.restore(self.entries() | {key: value})

    def restore(self, entries: Mapping[Any, Any]) -> None:
        self.target.clear()
        if isinstance(self.target, set):
            self.target.update(entries.values())
        else:
            self.target.extend(entries.values())


class _Attributes(Holder):
    """Those of a class, or the slots of an object."""

    def get(self, key: Any) -> Any:
        if isinstance(self.target, type):
            return vars(self.target).get(key, MISSING)
        return getattr(self.target, key, MISSING)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self.target, key)
        else:
            setattr(self.target, key, value)


class _Class(_Attributes):
    def entries(self) -> dict[Any, Any]:
        return {key: value for key, value in vars(self.target).items() if key not in ("__slotnames__", "_abc_impl")}

    def values(self) -> Iterable[Any]:
        return vars(self.target).values()


class _Cell(Holder):
    """A variable of an enclosing function."""

    def get(self, key: Any) -> Any:
        with suppress(ValueError):
            return self.target.cell_contents
        return MISSING

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@cache
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code uses, and all its names."""
    used = [one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used += _names_in(inner)[0]
            names += _names_in(inner)[1]
    return tuple(dict.fromkeys(used)), tuple(dict.fromkeys(names))


@cache
def _slots_of(kind: type) -> tuple[str, ...]:
    own = (base for base in kind.__mro__ if not _is_library(base.__module__))
    return tuple(key for base in own for key, value in vars(base).items() if type(value) is MemberDescriptorType)


class _Walk:
    """Breadth first, so that each value gets its shortest label."""

    def __init__(self, skipped: Collection[str]) -> None:
        self.skipped = skipped
        self.holders: list[Holder] = []
        self.pending: deque[tuple[str, str | None, Any]] = deque()
        self.seen: dict[object, Any] = {}

    def is_new(self, value: Any, part: object = None) -> bool:
        if (id(value), part) in self.seen:
            return False
        self.seen[id(value), part] = value
        return True

    def add(self, holder: Holder, root: str | None) -> None:
        holder.root = root
        self.holders.append(holder)
        entries = holder.entries()
        if len(entries) > _MOST_ITEMS:
            return
        for key, value in entries.items():
            if value is None or type(value) in (bool, int, float, str):
                continue
            label = holder.label_of(key)
            if label in self.skipped:
                continue
            if holder.has_names:
                root = label
            self.pending.append((label, root, value))

    def add_names(self, module: dict[str, Any], names: Iterable[str]) -> None:
        new = [name for name in names if self.is_new(module, name)]
        if new:
            self.add(Holder(str(module.get("__name__")), module, new), None)

    def visit_function(self, label: str, root: str | None, function: FunctionType) -> None:
        self.pending.append((label, root, vars(function).get("__wrapped__")))
        if _is_library(function.__globals__.get("__name__")):
            return
        used, names = _names_in(function.__code__)
        self.add_names(function.__globals__, used)
        for name in used:
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and not _is_library(module.__name__):
                self.add_names(vars(module), names)
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells):
            if self.is_new(cell):
                self.add(_Cell(label, cell, [name]), None)
        self.pending.append((f"{label}.__defaults__", root, function.__defaults__))
        self.pending.append((f"{label}.__kwdefaults__", root, function.__kwdefaults__))

    def visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not self.is_new(base, "class"):
                continue
            label = f"{base.__module__}.{base.__qualname__}"
            if not _is_library(base.__module__):
                self.add(_Class(label, base, ()), None)
            elif "forward" in vars(base):
                self.add(_Attributes(label, base, ["forward"]), None)

    def visit_object(self, label: str, root: str | None, value: Any) -> None:
        self.visit_class(type(value))
        if slots := _slots_of(type(value)):
            self.add(_Attributes(label, value, slots), root)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is not dict:
            return
        keys = None
        if type(value).__module__.startswith("pir_opt."):
            # A model may read a trainer's count of steps.
            keys = [key for key in attributes if not key.startswith("_")]
        self.add(Holder(label, attributes, keys, owner=value), root)

    def visit(self, label: str, root: str | None, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor | ModuleType | logging.Logger) or not self.is_new(value):
            return
        if issubclass(kind, dict):
            self.add(Holder(label, value), root)
        elif issubclass(kind, list | deque | set):
            self.add(_Items(label, value), root)
        elif issubclass(kind, tuple):
            self.pending.extend((f"{label}[{index}]", root, item) for index, item in enumerate(value[:_MOST_ITEMS]))
        elif kind is FunctionType:
            self.visit_function(label, root, value)
        elif kind is MethodType:
            self.pending += [(label, root, value.__func__), (f"{label}.__self__", root, value.__self__)]
        elif kind in (staticmethod, classmethod):
            self.pending.append((label, root, value.__func__))
        elif kind is property:
            self.pending.append((label, root, value.fget))
        elif kind is partial:
            self.pending.append((label, root, (value.func, value.args, value.keywords)))
        elif issubclass(kind, type):
            self.visit_class(value)
        else:
            self.visit_object(label, root, value)


def holders_of(model: torch.nn.Module, skipped: Collection[str] = ()) -> Iterator[Holder]:
    """What lies under a `skipped` label is left out."""
    walk = _Walk(skipped)
    # The modules come first, so that their labels are their own paths.
    modules = list(model.named_modules(prefix="model"))
    for _, module in modules:
        walk.is_new(module)
    for path, module in modules:
        walk.visit_object(path, None, module)
    walk.add_names(vars(sys.modules["torch.nn.modules.module"]), _GLOBAL_HOOKS)
    while walk.pending:
        walk.visit(*walk.pending.popleft())
    return iter(walk.holders)
