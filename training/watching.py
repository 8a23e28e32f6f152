"""Checks before each step that nothing has changed which the model's trace may have read."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import hashlib
import operator
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formats.torch.changing import Changing, Place
from ..formats.torch.holding import held_by
from ..formats.torch.numbers import is_number
from ..formats.torch.python_state import is_plain
from ..formats.torch.reachable import Holder, holders_of
from ..torch_runtime.collectives import as_bytes
from ..torch_runtime.world import World

# A write through `.data` does not count as a version, so a tensor up to this size is compared by its elements.
_SMALL_TENSOR = 256
# An array has no version. A larger one than this is a data set.
_LARGEST_ARRAY = 1 << 20
# These differ between any two processes, and only loading and saving read them: the numbers of PyTorch's hooks, and a
# hash in the configs of `transformers`. Each rank would otherwise trace the model once more, to compare.
_OWN_TO_A_PROCESS = re.compile(r"\._load_state_dict_pre_hooks\[|\._original_object_hash$")
_AUTOGRAD = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def _has_elements(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and x.layout == torch.strided


def _mark(x: Any) -> object:
    """It changes when a tensor or an array does, and does not wait for a device."""
    if isinstance(x, np.ndarray):
        return x.tobytes()
    if x.is_cpu and x.numel() <= _SMALL_TENSOR:
        return x.tolist()
    return x.data_ptr(), x.is_inference() or x._version


class _Identity(NamedTuple):
    """For what can be told only by its address. Another process has other addresses, so they are not printed."""

    name: str
    address: int

    def __repr__(self) -> str:
        return self.name


class _Look:
    """All that the model can read, at one moment."""

    def __init__(self, model: torch.nn.Module, changing: Changing) -> None:
        held = held_by(model)
        # Their elements are variables of the program.
        self.variables = {
            id(one.tensor): one.name for one in reversed(held) if one.is_saved or one.name in changing.tensors
        }
        self.constants = {id(one.tensor): one.name for one in reversed(held) if id(one.tensor) not in self.variables}
        self.weights = list(model.parameters())
        holders = list(holders_of(model, changing.hidden))
        self.labels = {
            id(holder.owner if holder.owner is not None else holder.target): holder.label for holder in holders
        }
        self.places: dict[str, Place] = {}
        self.described: dict[str, object] = {}
        self.contents: dict[int, Any] = {}
        self.views: list[Iterable[Any]] = []
        self.readers: list[Callable[[], Iterable[Any]]] = []
        for holder in holders:
            self._add(holder, changing)
        self.values = self._values()
        self.marks = self._marks()

    def _add(self, holder: Holder, changing: Changing) -> None:
        ignored: set[Any] = set()
        for key, value in holder.entries().items():
            label = holder.label_of(key)
            self.places[label] = Place(holder, key)
            if label in changing.hidden or (label in changing.numbers and is_number(value)):
                ignored.add(key)
            else:
                self.described[label] = self._describe(value)
        view = holder.values()
        if view is None or ignored:
            self.readers.append(lambda: [value for key, value in holder.entries().items() if key not in ignored])
        else:
            self.views.append(view)

    def _describe(self, value: Any) -> object:
        if is_plain(value) or isinstance(value, torch.dtype | torch.device | Enum):
            return repr(value)
        if id(value) in self.variables:
            requires_grad, *hooks = _AUTOGRAD(value)
            return self.variables[id(value)], tuple(value.shape), requires_grad, any(hooks)
        if _has_elements(value):
            self.contents[id(value)] = value
            data = as_bytes(value.detach().cpu().resolve_conj()).numpy()
            return tuple(value.shape), str(value.dtype), zlib.crc32(data.data)
        if isinstance(value, np.ndarray) and value.size <= _LARGEST_ARRAY:
            self.contents[id(value)] = value
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, MethodType):
            return self._describe((value.__func__, value.__self__))
        if type(value) is partial:
            # `transformers` makes a new one each time that checkpointing is turned on.
            return self._describe((value.func, value.args, value.keywords))
        if id(value) in self.labels:
            # What it holds is described under that label.
            return type(value).__qualname__, self.labels[id(value)]
        return _Identity(getattr(value, "__qualname__", type(value).__qualname__), id(value))

    def _values(self) -> list[Any]:
        return [*chain.from_iterable(filter(None, self.views)), *chain.from_iterable(read() for read in self.readers)]

    def _marks(self) -> list[Any]:
        with torch._C.DisableTorchFunctionSubclass():
            autograd = [(wanted, bool(first or second)) for wanted, first, second in map(_AUTOGRAD, self.weights)]
        return [autograd, *map(_mark, self.contents.values())]

    def is_current(self) -> bool:
        values = self._values()
        return (
            len(values) == len(self.values)
            and all(map(operator.is_, values, self.values))
            and self._marks() == self.marks
        )


class Watch:
    """What changes a second time is taken out of the trace, if it can be, so that it may go on changing."""

    def __init__(self, model: torch.nn.Module, world: World, changing: Changing) -> None:
        self.model = model
        self.world = world
        self.changing = changing
        self._counts: Counter[str] = Counter()
        # What the trace could not do without.
        self._needed: set[str] = set()
        self._latest: list[str] = []
        # The states so far, by their keys. They hold the objects whose addresses the keys stand for.
        self._looks: dict[str, _Look] = {}
        self._look_again()

    def _look_again(self) -> None:
        self._look = look = _Look(self.model, self.changing)
        for places in (self.changing.numbers, self.changing.hidden):
            found = {
                label: look.places[label] for label in places if label in look.places and label not in look.described
            }
            places.clear()
            places.update(found)
        common = {label: value for label, value in look.described.items() if not _OWN_TO_A_PROCESS.search(label)}
        text = repr(common) + repr(sorted(self.changing.tensors))
        addresses = hash(tuple(look.described.values()))
        digests = self.world.all_gather((hashlib.sha256(text.encode()).hexdigest(), addresses))
        # All ranks have the same key, so they agree on whether a program exists for it.
        self.key = hashlib.sha256(repr(digests).encode()).hexdigest()
        self.differs_between_ranks = len({digest for digest, _ in digests}) > 1

    def keep(self) -> None:
        """A program is about to be compiled for this state."""
        self._looks.setdefault(self.key, self._look)

    def forget_all_but(self, keys: Iterable[str]) -> None:
        self._looks = {key: self._looks[key] for key in keys if key in self._looks}

    def is_current(self) -> bool:
        return self._look.is_current() and all(is_number(place.value) for place in self.changing.numbers.values())

    def look(self) -> list[str]:
        """All ranks call this. Returns the labels of what has changed, unless that leads to a state which is known."""
        before = self._look.described
        self._look_again()
        if self.key in self._looks:
            return []
        now = self._look.described
        own = [label for label in before | now if before.get(label) != now.get(label)]
        changed = list(dict.fromkeys(chain.from_iterable(self.world.all_gather(own))))
        causes = {self._cause(label, before): None for label in changed}
        self._counts.update(causes.keys())
        repeated = [label for label in causes if self._counts[label] > 1 and label not in self._needed]
        if taken := [label for label in repeated if self._take_out(label)]:
            self._latest = taken
            self._look_again()
        return list(causes)

    def _cause(self, label: str, before: Any) -> str:
        """A number stands for itself. Anything else that is in a container stands for the name of that."""
        place = self._look.places.get(label)
        if place is None or place.holder.has_names or (label in before and is_number(place.value)):
            return label
        return place.holder.root or label

    def _take_out(self, label: str) -> bool:
        place = self._look.places.get(label)
        if place is None:
            return False
        value = place.value
        if is_number(value):
            self.changing.numbers[label] = place
        elif id(value) in self._look.constants:
            self.changing.tensors.add(self._look.constants[id(value)])
        elif place.holder.has_names and not isinstance(place.holder.target, type):
            self.changing.hidden[label] = place
        else:
            return False
        return True

    def put_back(self) -> bool:
        """The trace has failed. Says whether there was anything to put back, with which it might not."""
        for places in (self.changing.hidden, self.changing.numbers):
            if labels := places.keys() & self._latest or set(places):
                self._needed.update(labels)
                for label in labels:
                    del places[label]
                self._look_again()
                return True
        return False

    def note_variables(self, names: Iterable[str]) -> None:
        """The program writes to these, though they are in no `state_dict`."""
        new = set(names) & set(self._look.constants.values())
        if new:
            self.changing.tensors |= new
            self._look_again()
