"""The optimizer's state of the weights that a step does not update, such as frozen ones, in a checkpoint.

A run may be resumed with other weights frozen than when it was saved, so such state moves between the step's variables
and the optimizer.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.diagnostics import require
from ..torch_runtime.resuming import Saved, other_name
from ..transforms.optimizer.update import state_name
from .adam_steps import POWERS
from .binding import Binding
from .optimizers import STATE_KEYS


class RestingState:
    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.optimizers = optimizers = binding.optimizers
        self.weights = {name: weight for name, weight in binding.model.named_parameters() if optimizers.holds(weight)}
        # The weights for which the step has state.
        self.active = {key[0] for key in binding.links if not isinstance(key, str)}
        self.kinds = [group.kind for group in optimizers.settings]

    def about(self) -> dict[str, Any]:
        return {"active": sorted(self.active), "kinds": self.kinds}

    def tensors(self) -> dict[str, Tensor]:
        """All ranks call this, and get them whole."""
        found: dict[str, Tensor] = {}
        for name, weight in self.weights.items():
            if name in self.active:
                continue
            state = self.optimizers.kept_for(weight)
            for key in ("step", *STATE_KEYS.values()):
                if state.get(key) is not None:
                    found[f"{name}@{key}"] = self.binding.value_of(torch.as_tensor(state[key])).clone()
        return found

    def _differing(self, about: Mapping[str, Any]) -> set[str]:
        """The weights that rest in just one of the checkpoint and the step."""
        if about.get("kinds") != self.kinds:
            return set()
        return self.active.symmetric_difference(about["active"]).intersection(self.weights)

    def unmatched(self, about: Mapping[str, Any]) -> set[str]:
        """The variables that only one of the two has."""
        require("optimizers" not in about, "the checkpoint is of other optimizers")
        return {state_name(name, slot) for name in self._differing(about) for slot in (*STATE_KEYS, *POWERS)}

    def restore(self, saved: Saved, about: Mapping[str, Any], steps: Mapping[str, float]) -> None:
        """Gives the optimizer what the step has not loaded. The next step adopts whatever it needs of that."""
        matched = self.active - self._differing(about)
        for name, weight in self.weights.items():
            if name in matched:
                continue
            state: dict[str, Tensor | None] = {"step": saved.whole(other_name(f"{name}@step"), ())}
            if name in steps:
                state["step"] = torch.tensor(steps[name])
            for slot, key in STATE_KEYS.items():
                state[key] = saved.whole(state_name(name, slot), weight.shape)
                if state[key] is None:
                    state[key] = saved.whole(other_name(f"{name}@{key}"), weight.shape)
            self.optimizers.keep_for(weight, {key: x for key, x in state.items() if x is not None})


class ForeignState(RestingState):
    """All the state of optimizers that the step does not fuse. Its tensors are saved whole."""

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        for name, weight in self.weights.items():
            for key, value in self.optimizers.kept_for(weight).items():
                yield name, key, value

    def about(self) -> dict[str, Any]:
        shapes = [(name, key, list(x.shape)) for name, key, x in self._entries() if torch.is_tensor(x)]
        others = [entry for entry in self._entries() if not torch.is_tensor(entry[2])]
        return {"optimizers": self._names(), "shapes": shapes, "others": others}

    def _names(self) -> list[str]:
        return [type(optimizer).__name__ for optimizer in self.optimizers.optimizers]

    def tensors(self) -> dict[str, Tensor]:
        entries = (entry for entry in self._entries() if torch.is_tensor(entry[2]))
        return {f"{name}@{key}": self.binding.value_of(x).clone() for name, key, x in entries}

    def unmatched(self, about: Mapping[str, Any]) -> set[str]:
        require(about.get("optimizers") == self._names(), "the checkpoint is of other optimizers")
        return set()

    def restore(self, saved: Saved, about: Mapping[str, Any], steps: Mapping[str, float]) -> None:
        states: dict[str, dict[str, Any]] = {name: {} for name in self.weights}
        for name, key, shape in about["shapes"]:
            states[name][key] = saved.whole(other_name(f"{name}@{key}"), shape)
        for name, key, value in about["others"]:
            states[name][key] = value
        for name, weight in self.weights.items():
            self.optimizers.keep_for(weight, states[name])
        for optimizer in self.optimizers.optimizers:
            # It knows which of its tensors belong on the device.
            optimizer.load_state_dict(optimizer.state_dict())


def state_outside(binding: Binding) -> RestingState:
    """What the optimizers hold beyond the step's variables."""
    if binding.optimizers.hands_over:
        return ForeignState(binding)
    return RestingState(binding)
