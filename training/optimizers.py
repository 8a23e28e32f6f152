"""Reads `torch.optim`'s optimizers as groups of our update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..core.diagnostics import PirError, require
from ..dialects.opdef.operation import Op
from ..dialects.pir.module import is_weight, name_of
from ..transforms.optimizer import Optimizer
from ..transforms.optimizer.update import Group

_OFF = ("maximize", "dampening", "differentiable")


def owner_of(name: str) -> str:
    """A packed weight is declared in parts, `<name>:<start>`."""
    return name.partition(":")[0]


def _group(optimizer: Any, options: Mapping[str, Any], number: int) -> Group:
    kind = type(optimizer)
    for name in (name for name in _OFF if options.get(name)):
        raise PirError(f"{kind.__name__}'s option {name}={options[name]} is not supported")
    group = Group(
        "sgd", 0.0, weight_decay=float(options.get("weight_decay", 0)), rate_variable=f"learning_rate_{number}"
    )
    if kind is torch.optim.SGD:
        momentum = float(options["momentum"])
        return group._replace(kind="momentum" if momentum else "sgd", momentum=momentum, nesterov=options["nesterov"])
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        name, (beta1, beta2) = "adamw" if options["decoupled_weight_decay"] else "adam", map(float, options["betas"])
        return group._replace(kind=name, beta1=beta1, beta2=beta2, epsilon=options["eps"], amsgrad=options["amsgrad"])
    if kind is torch.optim.Muon:
        adjustment = options["adjust_lr_fn"]
        require(
            adjustment in (None, "original", "match_rms_adamw"), f"Muon's adjust_lr_fn={adjustment} is not supported"
        )
        iteration = {
            "steps": options["ns_steps"],
            "coefficients": tuple(options["ns_coefficients"]),
            "epsilon": options["eps"],
        }
        group = group._replace(kind="muon", momentum=float(options["momentum"]), nesterov=options["nesterov"])
        return group._replace(matches_adamw=adjustment == "match_rms_adamw", iteration=tuple(iteration.items()))
    hint = "use torch.optim's SGD, Adam, AdamW or Muon"
    raise PirError(f"the optimizer {kind.__module__}.{kind.__name__} is not supported", hint=hint)


def momentum_of(options: Mapping[str, Any]) -> float:
    return float(options["betas"][0] if "betas" in options else options["momentum"])


class Optimizers:
    """The user's optimizers. Their rates are read at each step, and so is a momentum that a schedule cycles."""

    def __init__(self, model: Any, given: Any) -> None:
        self.optimizers: Sequence[Any] = list(given) if isinstance(given, list | tuple) else [given]
        self.names = {id(weight): name for name, weight in model.named_parameters()}
        for optimizer in self.optimizers:
            require(
                isinstance(optimizer, torch.optim.Optimizer),
                f"{type(optimizer).__name__} is no optimizer of torch.optim",
            )
            require(not optimizer.state, "the optimizer has taken steps already, and its state would be lost")
        self.cycled = {number for number, options in enumerate(self.options()) if "max_momentum" in options}
        self.first = self._settings()
        self.members = [self._names(options) for options in self.options()]
        every = [name for names in self.members for name in names]
        require(every, "the optimizer has no weight that requires a gradient")
        require(len(every) == len(set(every)), "two groups of the optimizers hold the same weight")

    def options(self) -> list[dict[str, Any]]:
        return [options for optimizer in self.optimizers for options in optimizer.param_groups]

    def _names(self, options: Mapping[str, Any]) -> list[str]:
        require(
            all(id(weight) in self.names for weight in options["params"]),
            "the optimizer holds a weight that the model lacks",
        )
        return [self.names[id(weight)] for weight in options["params"] if weight.requires_grad]

    def _settings(self) -> list[Group]:
        owned = ((optimizer, options) for optimizer in self.optimizers for options in optimizer.param_groups)
        return [_group(*pair, number) for number, pair in enumerate(owned)]

    def check(self) -> None:
        """Notes the momenta that have changed, and refuses any other change."""
        now = self._settings()
        require(len(now) == len(self.first), "the optimizer has got another group since it was parallelized")
        if list(map(self._names, self.options())) != self.members:
            hint = "copy_to the model, and call parallelize again"
            raise PirError("a weight has been frozen, unfrozen or added since it was parallelized", hint=hint)
        for number, (old, new) in enumerate(zip(self.first, now)):
            for name in (name for name, before, after in zip(Group._fields, old, new) if before != after):
                if name not in ("momentum", "beta1") or new.kind == "muon":
                    raise PirError(
                        f"{name} has changed in group {number} of the optimizer, but only its rate and momentum may"
                    )
                self.cycled.add(number)

    def groups(self) -> dict[str, Group]:
        return {
            name: group._replace(
                momentum_variable=f"learning_rate_momentum_{number}" if number in self.cycled else None
            )
            for number, (group, names) in enumerate(zip(self.first, self.members))
            for name in names
        }

    def numbers(self) -> dict[str, float]:
        """For this step, by their variables."""
        options = self.options()
        rates = {group.rate_variable: float(own["lr"]) for group, own in zip(self.first, options)}
        return rates | {f"learning_rate_momentum_{number}": momentum_of(options[number]) for number in self.cycled}

    def cycled_betas(self) -> dict[str, float]:
        """By the names of the weights."""
        options = self.options()
        return {name: momentum_of(options[n]) for n in self.cycled if "betas" in options[n] for name in self.members[n]}

    def note_step(self) -> None:
        # Schedulers look at this to warn of the order of calls.
        for optimizer in self.optimizers:
            optimizer._opt_called = True

    def scheduled(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps."""
        keys = [("lr", "betas", "momentum") if number in self.cycled else ("lr",) for number in range(len(self.first))]
        return [{key: options[key] for key in own if key in options} for own, options in zip(keys, self.options())]

    def restore(self, scheduled: Sequence[Mapping[str, Any]]) -> None:
        require(len(scheduled) == len(self.first), "the checkpoint is of an optimizer with other groups")
        for options, saved in zip(self.options(), scheduled):
            options.update(saved)


@dataclass(frozen=True)
class GroupedOptimizer(Optimizer):
    """With a given group for each trained weight."""

    given: Mapping[str, Group] = field(default_factory=dict)

    def groups(self, ops: Sequence[Op]) -> dict[str, Group]:
        names = (name_of(op) for op in ops if is_weight(op))
        return {name: self.given[owner_of(name)] for name in names if owner_of(name) in self.given}
