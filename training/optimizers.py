"""Reads `torch.optim`'s optimizers as groups of our update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..core.diagnostics import PirError, require
from ..dialects.opdef.operation import Op
from ..dialects.pir.module import is_weight, name_of
from ..transforms.optimizer import Optimizer
from ..transforms.optimizer.update import HAND_OVER, ParamGroup
from .stepping import OWN_HOOKS, follow_all_optimizers

# PyTorch's keys for the state that has a weight's shape, by ours.
STATE_KEYS = {
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moment2_max": "max_exp_avg_sq",
    "velocity": "momentum_buffer",
}
_UNSUPPORTED = ("maximize", "dampening", "differentiable")


def _muon_group(group: ParamGroup, options: Mapping[str, Any]) -> ParamGroup:
    adjustment = options["adjust_lr_fn"]
    require(adjustment in (None, "original", "match_rms_adamw"), f"Muon's adjust_lr_fn={adjustment} is not supported")
    iteration = {
        "steps": options["ns_steps"],
        "coefficients": tuple(options["ns_coefficients"]),
        "epsilon": options["eps"],
    }
    return group._replace(
        kind="muon",
        momentum=float(options["momentum"]),
        nesterov=options["nesterov"],
        matches_adamw=adjustment == "match_rms_adamw",
        iteration=tuple(iteration.items()),
    )


def _group(optimizer: Any, options: Mapping[str, Any], number: int) -> ParamGroup:
    kind = type(optimizer)
    for name in _UNSUPPORTED:
        if options.get(name):
            raise PirError(f"{kind.__name__}'s option {name}={options[name]} was off when the step was compiled")
    decay = float(options.get("weight_decay", 0))
    group = ParamGroup("sgd", 0.0, weight_decay=decay, rate_variable=f"learning_rate_{number}")
    if kind is torch.optim.SGD:
        if options["momentum"]:
            return group._replace(kind="momentum", momentum=float(options["momentum"]), nesterov=options["nesterov"])
        return group
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        beta1, beta2 = map(float, options["betas"])
        group = group._replace(
            kind="adam", beta1=beta1, beta2=beta2, epsilon=options["eps"], amsgrad=options["amsgrad"]
        )
        if options["decoupled_weight_decay"]:
            return group._replace(kind="adamw")
        return group
    return _muon_group(group, options)


def _can_be_fused(optimizer: Any) -> bool:
    """A subclass may have another `step`."""
    known = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Muon)
    has_rare_option = any(options.get(name) for options in optimizer.param_groups for name in _UNSUPPORTED)
    return type(optimizer) in known and not has_rare_option


def _momentum(group: ParamGroup) -> float:
    if group.kind in ("adam", "adamw"):
        return group.beta1
    return group.momentum


def _refuse_hooks(optimizer: Any) -> None:
    """The gradients exist only inside the step."""
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    for hooks in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        for hook in hooks.values():
            if hook in OWN_HOOKS:
                continue
            name = getattr(hook, "__name__", type(hook).__name__)
            hint = "the weights are always current, so change them before or after trainer.step"
            raise PirError(f"the optimizer's step hook '{name}' cannot run inside a compiled step", hint=hint)


def _listed(given: Any) -> list[Any]:
    optimizers = [given]
    if isinstance(given, list | tuple):
        optimizers = list(given)
    for optimizer in optimizers:
        require(
            isinstance(optimizer, torch.optim.Optimizer), f"{type(optimizer).__name__} is no optimizer of torch.optim"
        )
    return optimizers


def can_be_fused(given: Any) -> bool:
    """For an optimizer or a list of them."""
    return all(map(_can_be_fused, _listed(given)))


class Optimizers:
    """The user's optimizers. A rate is an input of the step, and so is a momentum or a decay once it has changed."""

    # Whether the step only leaves the gradients, for the optimizers' own `step`.
    hands_over = False

    def __init__(self, model: torch.nn.Module, given: Any) -> None:
        self.model = model
        self.optimizers: Sequence[Any] = _listed(given)
        # The numbers of the groups whose momentum, and whose decay, follows a schedule.
        self._momenta = {number for number, options in enumerate(self._options()) if "max_momentum" in options}
        self._decays: set[int] = set()
        self.settings = self._read_settings()
        self._seen: Any = None
        self.groups: dict[str, ParamGroup] = {}
        self.look()

    def _options(self) -> list[dict[str, Any]]:
        return [options for optimizer in self.optimizers for options in optimizer.param_groups]

    def _read_settings(self) -> list[ParamGroup]:
        owned = ((optimizer, options) for optimizer in self.optimizers for options in optimizer.param_groups)
        return [_group(*pair, number) for number, pair in enumerate(owned)]

    def _compiled(self, number: int) -> ParamGroup:
        """The group without the numbers that are inputs."""
        group = self.settings[number]
        if number in self._momenta and group.kind in ("adam", "adamw"):
            group = group._replace(beta1=0.9, momentum_variable=f"learning_rate_momentum_{number}")
        elif number in self._momenta and group.kind == "momentum" and not group.nesterov:
            group = group._replace(momentum=0.9, momentum_variable=f"learning_rate_momentum_{number}")
        if number in self._decays:
            group = group._replace(weight_decay=0.0, decay_variable=f"learning_rate_decay_{number}")
        return group

    def _structure(self) -> Any:
        return [(self._compiled(number), *map(id, options["params"])) for number, options in enumerate(self._options())]

    def is_current(self) -> bool:
        """Reads this step's settings, and says whether the last `look` still holds. It does not see a frozen weight."""
        for optimizer in () if self.hands_over else self.optimizers:
            _refuse_hooks(optimizer)
        before, self.settings = self.settings, self._read_settings()
        for number, (old, new) in enumerate(zip(before, self.settings)):
            if _momentum(old) != _momentum(new):
                self._momenta.add(number)
            if old.weight_decay != new.weight_decay:
                self._decays.add(number)
        return self._structure() == self._seen

    def look(self) -> None:
        """Sets `groups`, by the names of the trained weights."""
        self.is_current()
        names = {id(weight): name for name, weight in self.model.named_parameters()}
        groups: dict[str, ParamGroup] = {}
        self._owners: dict[int, tuple[Any, int]] = {}
        owners = [optimizer for optimizer in self.optimizers for _ in optimizer.param_groups]
        for number, options in enumerate(self._options()):
            for weight in options["params"]:
                if id(weight) not in names:
                    hint = "put a new parameter into the optimizer too, or assign to the old one's .data"
                    message = f"the optimizer holds a weight that the model lacks, of the shape {list(weight.shape)}"
                    raise PirError(message, hint=hint)
                require(id(weight) not in self._owners, "two groups of the optimizers hold the same weight")
                self._owners[id(weight)] = (owners[number], number)
                if weight.requires_grad:
                    groups[names[id(weight)]] = self._compiled(number)
        require(groups, "the optimizer has no weight that requires a gradient")
        self.groups = groups
        self.key = repr(groups)
        self._seen = self._structure()

    def holds(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._owners

    def state_of(self, weight: torch.Tensor) -> dict[str, Any]:
        return self._owners[id(weight)][0].state[weight]

    def kept_for(self, weight: torch.Tensor) -> Mapping[str, Any]:
        """Its state, without making an entry for one that has none."""
        return self._owners[id(weight)][0].state.get(weight, {})

    def keep_for(self, weight: torch.Tensor, state: Mapping[str, Any]) -> None:
        if state or self.kept_for(weight):
            self.state_of(weight).clear()
            self.state_of(weight).update(state)

    def number_of(self, weight: torch.Tensor) -> int:
        """That of its group."""
        return self._owners[id(weight)][1]

    def state_values(self) -> list[Any]:
        states = chain.from_iterable(optimizer.state.values() for optimizer in self.optimizers)
        return list(chain.from_iterable(map(dict.values, states)))

    def inputs(self) -> dict[str, float]:
        """For this step, by their variables."""
        numbers: dict[str, float] = {}
        for number, (group, options) in enumerate(zip(self.settings, self._options())):
            numbers[group.rate_variable] = float(options["lr"])
            numbers[f"learning_rate_momentum_{number}"] = _momentum(group)
            numbers[f"learning_rate_decay_{number}"] = group.weight_decay
        return numbers

    @property
    def cycles_momentum(self) -> bool:
        return bool(self._momenta)

    def note_step(self) -> None:
        # Schedulers look at this to warn of the order of calls.
        for optimizer in self.optimizers:
            optimizer._opt_called = True

    def scheduled(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps of each group."""
        found: list[dict[str, Any]] = []
        for number, options in enumerate(self._options()):
            found.append({"lr": float(options["lr"])})
            if number in self._momenta and "betas" in options:
                found[-1]["betas"] = tuple(map(float, options["betas"]))
            elif number in self._momenta:
                found[-1]["momentum"] = float(options["momentum"])
            if number in self._decays:
                found[-1]["weight_decay"] = float(options["weight_decay"])
        return found

    def restore(self, scheduled: Sequence[Mapping[str, Any]]) -> None:
        require(len(scheduled) == len(self._options()), "the checkpoint is of an optimizer with other groups")
        for options, saved in zip(self._options(), scheduled):
            options.update(saved)


class ForeignOptimizers(Optimizers):
    """Optimizers that the compiler cannot fuse. Their state is their own, and no variable of the step."""

    hands_over = True

    def _read_settings(self) -> list[ParamGroup]:
        return [ParamGroup(HAND_OVER, 0.0) for _ in self._options()]

    def state_values(self) -> list[Any]:
        return []

    def inputs(self) -> dict[str, float]:
        return {}

    def step(self) -> None:
        follow_all_optimizers()
        for optimizer in self.optimizers:
            optimizer.step()

    def scheduled(self) -> list[dict[str, Any]]:
        """Such an optimizer may count in its groups too."""
        return [{key: value for key, value in options.items() if key != "params"} for options in self._options()]


class NoOptimizers(ForeignOptimizers):
    """For the user's own loop, in which each weight that requires a gradient gets one, as the mean over the ranks."""

    def __init__(self, model: torch.nn.Module, ranks: int) -> None:
        self._group = ParamGroup(HAND_OVER, 0.0, scale=1 / ranks)
        super().__init__(model, [])

    def look(self) -> None:
        self.groups = {name: self._group for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.key = repr(list(self.groups))
        self._owners = {}
        self._seen = self._structure()


@dataclass(frozen=True)
class GroupedOptimizer(Optimizer):
    """With a given group for each trained weight."""

    given: Mapping[str, ParamGroup] = field(default_factory=dict)

    def groups(self, ops: Sequence[Op]) -> dict[str, ParamGroup]:
        found: dict[str, ParamGroup] = {}
        for name in (name_of(op) for op in ops if is_weight(op) and op.flag("trainable")):
            # A packed weight may be declared in parts, `<name>:<start>`.
            found[name] = self.given.get(name) or self.given[name.rpartition(":")[0]]
        return found
