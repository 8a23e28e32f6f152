"""Keeps Adam's count of steps in both its forms: PyTorch's `step`, and the program's powers of the betas."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..torch_runtime.program import BaseProgram
from ..transforms.optimizer.update import state_name
from .optimizers import Optimizers

POWERS = ("beta1_pow_acc", "beta2_pow_acc")


class AdamSteps:
    """Each weight's `step` is an element of one vector, so a step counts for all at once and a write to any shows."""

    def __init__(self, program: BaseProgram, optimizers: Optimizers) -> None:
        self.program = program
        self.optimizers = optimizers
        weights = dict(optimizers.model.named_parameters())
        # The program's names for the parts of each weight.
        self.parts: dict[str, list[str]] = {}
        for name in program.plan.names("weight"):
            if state_name(name, POWERS[0]) in program.plan.variables:
                self.parts.setdefault(program.plan.origin(name).name, []).append(name)
        self.numbers = [optimizers.number_of(weights[name]) for name in self.parts]
        states = [optimizers.state_of(weights[name]) for name in self.parts]
        self.counts = torch.tensor([float(state.get("step", 0)) for state in states], dtype=torch.float32)
        self.counts = self.counts.to(program.rank.device)
        for state, count in zip(states, self.counts):
            state["step"] = count
        self._version = self.counts._version
        self._betas: object = None

    def is_current(self) -> bool:
        return self.counts._version == self._version

    def follow_betas(self) -> None:
        """PyTorch corrects the bias as if the present betas had always held."""
        betas = [(group.beta1, group.beta2) for group in self.optimizers.settings]
        if betas == self._betas and not self.optimizers.cycles_momentum:
            return
        self._betas = betas
        self._set_powers()
        # The fused kernel works its powers out itself, from betas that are fixed.
        self.program.rank.counts_steps = not self.optimizers.cycles_momentum

    def _set_powers(self) -> None:
        state = self.program.rank.state
        exponents = self.counts.double() + 1
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        powers: dict[float, tuple[Tensor, ...]] = {}
        for index, (parts, number) in enumerate(zip(self.parts.values(), self.numbers)):
            group = self.optimizers.settings[number]
            for slot, beta in zip(POWERS, (group.beta1, group.beta2)):
                if beta not in powers:
                    powers[beta] = (beta**exponents).split(1)
                keys = [key for part in parts if (key := self.program.own_key(state_name(part, slot))) in state]
                targets += [state[key] for key in keys]
                sources += [powers[beta][index]] * len(keys)
        if targets:
            torch._foreach_copy_(targets, sources)

    def count(self, was_made: Tensor | int) -> None:
        self.counts += was_made
        self._version = self.counts._version

    def by_name(self) -> dict[str, float]:
        return dict(zip(self.parts, self.counts.tolist()))

    def _from_powers(self, name: str, number: int) -> float:
        power = self.program.whole(state_name(self.parts[name][0], POWERS[1])).item()
        beta = self.optimizers.settings[number].beta2
        if 1e-30 < power < 1 and 0 < beta < 1:
            return round(math.log(power, beta)) - 1
        return self.program.updates

    def resume(self, saved: Mapping[str, float]) -> None:
        """The program has loaded its powers. They give the counts that a checkpoint does not state."""
        counts = dict(saved)
        for name, number in zip(self.parts, self.numbers):
            if name not in counts:
                counts[name] = self._from_powers(name, number)
        self.counts.copy_(torch.tensor([counts[name] for name in self.parts]))
        self._version = self.counts._version
