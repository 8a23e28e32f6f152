"""What keeps changing in a model between its steps, and so must not become a constant of its trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

from .numbers import Numbers
from .reachable import MISSING, Holder


class Place(NamedTuple):
    holder: Holder
    key: Any

    @property
    def value(self) -> Any:
        return self.holder.get(self.key)


class WasRead(Exception):
    """The model has read an attribute that is hidden."""


@contextmanager
def _replaced(place: Place, value: Any) -> Iterator[None]:
    old = place.value
    place.holder.put(place.key, value)
    try:
        yield
    finally:
        place.holder.put(place.key, old)


def _hidden(place: Place) -> Any:
    """A global that is gone cannot be read. An attribute needs more, since `getattr` may have a default."""
    if place.holder.owner is None:
        return _replaced(place, MISSING)

    def read(_: Any) -> None:
        raise WasRead(place.key)

    def write(owner: Any, value: Any) -> None:
        vars(owner)[place.key] = value

    return patch.object(type(place.holder.owner), place.key, property(read, write), create=True)


@dataclass
class Changing:
    # The Python numbers that become inputs, by their labels.
    numbers: dict[str, Place] = field(default_factory=dict)
    # What the trace must do without, so that it need not be watched, as a list of past losses.
    hidden: dict[str, Place] = field(default_factory=dict)
    # The names of the module's tensors that are in no `state_dict`, but are no constants either.
    tensors: set[str] = field(default_factory=set)

    def values(self) -> dict[str, Any]:
        return {label: place.value for label, place in self.numbers.items()}

    @contextmanager
    def taken_out(self, numbers: Numbers) -> Iterator[None]:
        """For the call of the model."""
        with ExitStack() as stack:
            for label, place in self.numbers.items():
                stack.enter_context(_replaced(place, numbers.number(label)))
            for place in self.hidden.values():
                stack.enter_context(_hidden(place))
            yield
