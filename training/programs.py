"""The programs of one run: one for each state of the model and each shape of a batch that has come."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.diagnostics import PirError, require
from ..torch_runtime.manifest import listed
from ..torch_runtime.program import BaseProgram, program_in
from .batches import Request, Shapes
from .compiling import Compiler, Executable, say
from .live import LiveModel
from .shaping import ShapedBatch, Shaper
from .unpadding import LivePositions

# A model that goes through more states than this is compiled again, or read from the cache, when one comes back.
_MOST_STATES = 8


@dataclass
class _State:
    executables: list[Executable] = field(default_factory=list)
    # For steps, and for evaluations.
    shapers: dict[bool, Shaper] = field(default_factory=dict)


class Programs:
    def __init__(self, compiler: Compiler, live: LiveModel, options: Mapping[str, Any]) -> None:
        self.compiler = compiler
        self.live = live
        self.world = live.world
        self.options = options
        # By the keys of the model's and the optimizers' state, the one that was last used coming last.
        self._states: dict[tuple[str, str], _State] = {}
        self._started: dict[str, BaseProgram] = {}
        self._live_positions: dict[str, LivePositions] = {}
        self._classes: dict[str, type[BaseProgram]] = {}
        # A program's functions need their file for as long as they may be compiled.
        self._folder = tempfile.TemporaryDirectory(prefix="pir-opt-")

    def _state(self) -> _State:
        key = (self.live.watch.key, self.live.optimizers.key)
        state = self._states[key] = self._states.pop(key, None) or _State()
        return state

    def shaper(self, trains: bool) -> Shaper:
        shapers = self._state().shapers
        if trains not in shapers or not shapers[trains].holds(self.live.watch.changing.values()):
            shapers[trains] = Shaper(self.compiler, self.world, trains, self.live.optimizers.groups)
        return shapers[trains]

    def add(self, executable: Executable) -> None:
        watch = self.live.watch
        if watch.differs_between_ranks:
            own = self.world.together(
                lambda: self.compiler.fingerprint(executable.request, self.live.optimizers.groups)
            )
            if len(set(self.world.all_gather(own))) > 1:
                hint = "put what differs into the batch, with a value for each row"
                raise PirError("the model reads a Python value that differs between the ranks", hint=hint)
        self._state().executables.append(executable)
        watch.keep()
        for key in list(self._states)[:-_MOST_STATES]:
            del self._states[key]
        watch.forget_all_but(key for key, _ in self._states)
        kept = {one.key for state in self._states.values() for one in state.executables}
        for made in (self._started, self._classes, self._live_positions):
            for key in made.keys() - kept:
                del made[key]

    def _find(self, request: Request) -> Executable | None:
        numbers = self.live.watch.changing.values()
        found = self._state().executables
        index = next(
            (index for index, one in enumerate(found) if one.serves(request) and one.dependence.holds(numbers)), -1
        )
        if numbers:
            least, most = self.world.ranges([index])
            require(least == most, f"{' or '.join(numbers)} differs between the ranks, but they run one program")
        if index < 0:
            return None
        return found[index]

    def _takes_as_it_is(self, shapes: Shapes) -> bool:
        """Whether a step has been compiled for just these lengths. Then so are later states and evaluations."""
        request = Request.of(shapes, trains=True).with_rows(0)
        return any(one.request.with_rows(0) == request for state in self._states.values() for one in state.executables)

    def _attempt(
        self, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes], trains: bool
    ) -> tuple[ShapedBatch, Executable | None]:
        live = self.live
        shaper = self.shaper(trains)
        shaped = shaper.shaped(tensors, everyones, self._takes_as_it_is)
        if executable := self._find(shaped.request):
            return shaped, executable
        if live.changes and self.world.leads:
            say(f"tracing again, since this has changed: {listed(live.changes[:3])}")
        live.changes = []
        try:
            self.add(self.world.from_rank_0(lambda: self.compiler.compile(shaped.request, live.optimizers.groups)))
        except PirError as error:
            if not shaped.request.is_unpadded:
                raise
            if self.world.leads:
                say(f"the step stays padded: {error.message}")
            shaper.stop_unpadding()
        return shaped, None

    def executable_for(
        self, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes], trains: bool
    ) -> tuple[ShapedBatch, Executable]:
        """All ranks call this, and rank 0 compiles if it must."""
        while True:
            try:
                shaped, executable = self._attempt(tensors, everyones, trains)
            except PirError:
                if not self.live.watch.put_back():
                    raise
            else:
                if executable is not None:
                    return shaped, executable

    def live_positions(self, executable: Executable) -> LivePositions:
        assert executable.unpadding is not None
        if executable.key not in self._live_positions:
            self._live_positions[executable.key] = LivePositions(
                executable.unpadding, self.world, executable.data_ranks
            )
        return self._live_positions[executable.key]

    def started(self, executable: Executable, like: BaseProgram | None) -> BaseProgram:
        """It shares with `like` the variables that the two place alike."""
        key = executable.key
        if key not in self._classes:
            path = Path(self._folder.name, f"program_{key}.py")
            path.write_text(executable.text, "utf-8")
            self._classes[key] = program_in(path)
        if key not in self._started:
            program = self._started[key] = self._classes[key](**self.options, like=like)
            for name in program.unset & executable.constants.keys():
                program.write(name, executable.constants[name])
        return self._started[key]

    def stop_all_but(self, program: BaseProgram) -> None:
        """The module has moved to this program's memory, so the others would hold a second copy of the weights."""
        self._started = {key: one for key, one in self._started.items() if one is program}
