"""Finds what a forward pass changes in Python, which a trace would freeze, and undoes it."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .reachable import MISSING, Holder, holders_of

_Generator = random.Random | np.random.Generator | np.random.RandomState


def is_plain(value: Any) -> bool:
    """Whether equal values of this type cannot be told apart."""
    return value is None or issubclass(type(value), bool | int | float | str | bytes | np.generic)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if is_plain(first) and is_plain(second):
        return type(first) is type(second) and first == second
    if type(first) is type(second) and type(first) in (list, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return False


class Change(NamedTuple):
    holder: Holder
    key: Any
    new: Any

    @property
    def label(self) -> str:
        return self.holder.label_of(self.key).removeprefix("model.")

    @property
    def has_tensors(self) -> bool:
        return any(map(torch.is_tensor, tree_leaves(self.new)))

    def repeat(self) -> None:
        """For a later trace, in which blanks stand for the tensors of the earlier one."""
        blanked = tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), self.new)
        self.holder.put(self.key, blanked)


class PythonState:
    """The values that a model can reach, as they are when this is made."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.entries = {holder: holder.entries() for holder in holders_of(model)}
        generators: dict[str, Any] = {
            "Python's random numbers": random,
            "NumPy's random numbers": np.random.mtrand._rand,  # pyright: ignore[reportAttributeAccessIssue]
        }
        for holder, entries in self.entries.items():
            for key, value in entries.items():
                if issubclass(type(value), _Generator) and type(value) is not random.SystemRandom:
                    generators[f"the random numbers of '{Change(holder, key, value).label}'"] = value
        self.generators = {name: (generator, _state_of(generator)) for name, generator in generators.items()}

    def changes(self) -> list[Change]:
        found: list[Change] = []
        for holder, before in self.entries.items():
            now = holder.entries()
            if now or before:
                differing = (
                    key for key in before | now if not _is_same(before.get(key, MISSING), now.get(key, MISSING))
                )
                found += [Change(holder, key, now.get(key, MISSING)) for key in differing]
        return found

    def drawn_from(self) -> list[str]:
        """The generators of random numbers that have moved on."""
        found: list[str] = []
        for name, (generator, state) in self.generators.items():
            if not all(map(np.array_equal, tree_leaves(state), tree_leaves(_state_of(generator)))):
                found.append(name)
        return found

    def restore(self) -> None:
        for holder, before in self.entries.items():
            now = holder.entries()
            if now.keys() != before.keys() or any(now[key] is not value for key, value in before.items()):
                holder.restore(before)
        for generator, state in self.generators.values():
            _set_state(generator, state)


@contextmanager
def left_as_it_is(model: torch.nn.Module) -> Iterator[PythonState]:
    state = PythonState(model)
    try:
        yield state
    finally:
        state.restore()
