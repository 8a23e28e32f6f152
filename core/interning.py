"""Value objects that exist once, so that hashing and comparing them costs a pointer."""

from __future__ import annotations

from abc import ABCMeta
from collections import deque
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self
from weakref import ref

# Cost estimates make and drop the same few objects again and again, so the newest are kept alive.
_RECENT = 512


class QuickMeta(ABCMeta):
    """xDSL's classes are abstract ones, for which a failing `isinstance` runs Python code. These skip that."""

    __instancecheck__ = type.__instancecheck__


class _Interning(QuickMeta):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls._instances: dict[tuple[object, ...], ref[Any]] = {}
        cls._recent: deque[object] = deque(maxlen=_RECENT)

    if not TYPE_CHECKING:

        def __call__(cls, *args, **kwargs):
            try:
                found = None if kwargs else cls._instances[args]()
            except (KeyError, TypeError):
                found = None
            return cls._intern(super().__call__(*args, **kwargs), None if kwargs else args) if found is None else found

    def _intern(cls, made: Interned, given: tuple[object, ...] | None) -> object:
        canonical = made.arguments()
        found = cls._instances[canonical]() if canonical in cls._instances else None
        if found is None:
            found = made
            cls._remember(canonical, made)
            cls._recent.append(made)
        if given is not None:
            with suppress(TypeError):
                cls._remember(given, found)
        return found

    def _remember(cls, key: tuple[object, ...], value: object) -> None:
        instances = cls._instances
        instances[key] = ref(value, lambda dead: instances.get(key) is dead and instances.pop(key))


class Interned(metaclass=_Interning):
    """Base of frozen dataclasses declared with `eq=False`. Equal arguments give the same object, while it lives."""

    def arguments(self) -> tuple[object, ...]:
        this: Any = self
        return tuple([getattr(self, field.name) for field in fields(this)])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), self.arguments()
