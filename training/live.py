"""Keeps the user's module and optimizers, and the program that trains them, in step with each other."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from ..core.diagnostics import PirError, require
from ..formats.torch.changing import Changing
from ..formats.torch.holding import held_by
from ..formats.torch.numbers import Dependence
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.world import World
from .adam_steps import AdamSteps
from .binding import Binding
from .loading import Loader
from .masters import Masters
from .optimizers import Optimizers
from .split_tensors import become
from .watching import Watch


class Noticed(NamedTuple):
    """What a rank has noticed since the last step. All ranks then act on what any has noticed."""

    # Something that a trace reads has changed, so another program may be needed.
    is_changed: bool
    # A tensor is no longer the program's memory.
    is_unbound: bool
    masters_are_exposed: bool
    # PyTorch's `detect_anomaly` is on.
    finds_anomalies: bool


class LiveModel:
    def __init__(self, model: nn.Module, optimizers: Optimizers, world: World, device: torch.device) -> None:
        self.model = model
        self.optimizers = optimizers
        self.world = world
        self.binding = Binding(model, optimizers, world, device)
        # The program that has made the last update, and whose memory the module has.
        self.program: BaseProgram
        self.watch: Watch
        self.masters: Masters
        self.adam_steps: AdamSteps
        # What has changed since the last program was compiled.
        self.changes: list[str] = []
        self.finds_anomalies = False
        self._fits_program = True
        self._gathered = 0
        # The programs that are known to have the module's memory.
        self._sharers: WeakSet[BaseProgram] = WeakSet()
        self._copied: WeakKeyDictionary[BaseProgram, list[str]] = WeakKeyDictionary()
        forms = [(one.name, tuple(one.tensor.shape)) for one in held_by(model) if one.is_registered]
        require(all(other == forms for other in world.all_gather(forms)), "the ranks have built different models")
        for one in held_by(model):
            # The device needs its memory for the program.
            if (
                type(one.tensor) in (Tensor, nn.Parameter)
                and one.is_saved
                and one.tensor.device.type not in ("cpu", "meta")
            ):
                become(one.tensor, one.tensor.detach().cpu())

    def start(self, program: BaseProgram, loader: Loader, seed: int, changing: Changing) -> None:
        empty = self.binding.bind(program)
        if not self.world.is_dry_run:
            self.world.together(lambda: loader.load(self.binding, empty, seed))
        self._settle(is_first=True)
        changing.tensors.update(name for name in self.binding.links if isinstance(name, str))
        self.watch = Watch(self.model, self.world, changing)

    def _settle(self, is_first: bool = False) -> None:
        """Follows a `bind`. What the step does not read is whole on the device, and at first rank 0's."""
        self.program = self.binding.program
        unbound = list(self.binding.unbound())
        are_empty = self.world.from_rank_0(lambda: [one.tensor.is_meta for one in unbound])
        for one, is_empty in zip(unbound, are_empty):
            if not is_empty and (is_first or hasattr(one.tensor, "device_mesh")):
                become(one.tensor, self.binding.value_of(one.tensor).to(self.binding.device))
        self.adam_steps = AdamSteps(self.program, self.optimizers)
        self.adam_steps.follow_betas()
        self.masters = Masters(self.binding)
        # Only the masters have been given their values.
        self.masters.round(are_exposed=True)
        self.binding.remember()
        self._sharers = WeakSet([self.program])

    def _bind(self, program: BaseProgram) -> None:
        old = self.program
        if program is not old:
            # These belong to no tensor of the user's, as the loss scale does not.
            common = set(program.plan.names("state")) & set(old.plan.names("state"))
            scalars = [name for name in sorted(common) if program.plan.variables[name].layout.shape == (1,)]
            program.take_variables(old, scalars)
            program.take_position(old)
        if empty := self.binding.bind(program):
            raise PirError(f"'{min(empty)}' is on the meta device, and so has no values")
        self._settle()
        self.watch.note_variables(name for name in self.binding.links if isinstance(name, str))

    def check(self) -> Noticed:
        """It involves no other rank and no device."""
        is_changed = not (self.optimizers.is_current() and self.watch.is_current())
        is_unbound = not (self.binding.is_current() and self.adam_steps.is_current())
        finds_anomalies = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        return Noticed(is_changed, is_unbound, self.masters.are_exposed, finds_anomalies)

    def catch_up(self, findings: Noticed) -> None:
        self.finds_anomalies = findings.finds_anomalies
        if findings.is_changed:
            self.world.together(self.optimizers.look)
            self.changes += self.watch.look()
        if findings.is_changed or findings.is_unbound:
            # A module with other shapes or other weights than the program's is adopted by the next program.
            self._fits_program = all(self.world.all_gather(self.binding.fits()))
            is_intact = not findings.is_unbound and all(self.world.all_gather(self.binding.is_intact()))
            if self._fits_program and not is_intact:
                self._bind(self.program)
            elif not is_intact:
                self._sharers.clear()
        self.masters.round(findings.masters_are_exposed)

    def _write_live_constants(self, program: BaseProgram) -> None:
        """Those that keep changing, and complex buffers, are not the program's memory."""
        if program not in self._copied:
            constants = self.watch.changing.tensors.intersection(program.plan.names("constant"))
            complex_ones = (name for name in program.plan.names("buffer") if self._tensor(name).is_complex())
            self._copied[program] = [*constants, *complex_ones]
        for name in self._copied[program]:
            self._copy_in(program, name)

    def _tensor(self, name: str) -> Tensor:
        path, _, key = name.rpartition(".")
        return getattr(self.model.get_submodule(path), key)

    def _copy_in(self, program: BaseProgram, name: str) -> None:
        origin = program.plan.origin(name)
        value = self._tensor(origin.name).detach()
        if hasattr(value, "device_mesh"):
            value = self.binding.value_of(value)
        program.write(name, origin.part_of(value.contiguous(), program.plan.variables[name].layout.shape))

    def train_with(self, program: BaseProgram) -> bool:
        """Readies the program for a step. Says whether the module had to move to other memory."""
        moves = False
        if program not in self._sharers:
            moves = not (self._sharers and all(self.world.all_gather(self.binding.shares_memory_with(program))))
            if moves:
                self._bind(program)
                self._fits_program = True
            program.unset.difference_update(program.plan.names("weight", "buffer"))
            self._sharers.add(program)
        if program is not self.program:
            program.take_position(self.program)
            program.rank.counts_steps = self.program.rank.counts_steps
            self.program = self.binding.program = self.masters.program = self.adam_steps.program = program
        self.adam_steps.follow_betas()
        self._write_live_constants(program)
        inputs = self.optimizers.inputs()
        for name in program.rates:
            if name in inputs and (key := program.own_key(name)) in program.rank.state:
                program.rank.state[key].fill_(inputs[name])
        return moves

    @contextmanager
    def lent_to(self, program: BaseProgram) -> Iterator[None]:
        """For an evaluation, which shares the variables that it places as the step does, and copies the others."""
        plan = program.plan
        names = plan.names("weight", "buffer")
        common: Collection[str] = ()
        if self._fits_program:
            common = dict.fromkeys(name for name in names if name in self.program.plan.variables)
        program.take_variables(self.program, common)
        for name in names:
            if name not in common:
                self._copy_in(program, name)
        self._write_live_constants(program)
        program.rank.seed = self.program.rank.seed
        yield
        # A model may write to a buffer in `eval()` mode too.
        buffers = plan.names("buffer")
        self.program.take_variables(program, [name for name in buffers if name in common])
        for name in buffers:
            if name not in common and not self._tensor(name).is_complex():
                self._tensor(name).copy_(program.whole(name))

    def numbers(self, dependence: Dependence) -> dict[str, Tensor]:
        """The feeds for the Python numbers that keep changing."""
        if not dependence.feeds:
            return {}
        values = self.watch.changing.values()
        numbers = {name: formula.value(values) for name, formula in dependence.feeds.items()}
        if len(set(map(tuple, self.world.ranges(list(numbers.values()))))) > 1:
            raise PirError(f"{' or '.join(values)} differs between the ranks, but they run one program")
        return {name: torch.from_numpy(np.array(number)) for name, number in numbers.items()}

    def unbound_state(self) -> dict[str, Any]:
        """What the module's `state_dict` has beyond the step's variables, such as a moving average."""
        return {
            one.name: one.tensor.detach() for one in self.binding.unbound() if one.is_saved and not one.tensor.is_meta
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The module is the program's meanwhile, even inside `gathered`."""
        self.binding.close()
        yield
        if self._gathered:
            self.binding.open()

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """The program has all that the user has written."""
        with self.in_use():
            findings = self.world.together(self.check)
            self.catch_up(findings._make(map(bool, self.world.ranges(findings)[1])))
            if not self._fits_program:
                raise PirError("the model has other weights than at its last step", hint="take a step first")
            yield

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self._gathered += 1
        try:
            with self.synchronized():
                pass
            yield
        finally:
            self._gathered -= 1
            if not self._gathered:
                self.binding.close()
