"""The optimizer's state of the weights that a step does not update, such as frozen ones, in a checkpoint.

A run may be resumed with other weights frozen than when it was saved, so such state moves between the step's variables
and the optimizer.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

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
