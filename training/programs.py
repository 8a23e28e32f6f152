"""The programs of one run: one for each state of the model, and for each way that its code takes with the sizes."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.diagnostics import PirError, require
from ..torch_runtime.manifest import listed
from ..torch_runtime.program import BaseProgram, program_in
from .batches import Request, Shapes, longest_of
from .compiling import Compiler, Executable
from .live import LiveModel
from .settings import say
from .shaping import Misfit, ShapedBatch, shaped_for
from .unpadding import LivePositions

# A model that goes through more states than this is compiled again, or read from the cache, when one comes back.
_MOST_STATES = 8


class Programs:
    def __init__(self, live: LiveModel, options: Mapping[str, Any], has_negatives: bool) -> None:
        # As in a `Request`.
        self.has_negatives = has_negatives
        self.live = live
        self.world = live.world
        self.options = options
        # By the keys of the model's and the optimizers' state, the one that was last used coming last.
        self._states: dict[tuple[str, str], dict[Compiler, list[Executable]]] = {}
        self._started: dict[str, BaseProgram] = {}
        self._live_positions: dict[str, LivePositions] = {}
        self._classes: dict[str, type[BaseProgram]] = {}
        # A program's functions need their file for as long as they may be compiled.
        self._folder = tempfile.TemporaryDirectory(prefix="pir-opt-")

    def _executables(self, compiler: Compiler) -> list[Executable]:
        """Those for the present state. Each form of a batch has its own compiler."""
        key = (self.live.watch.key, self.live.optimizers.key)
        by_compiler = self._states[key] = self._states.pop(key, {})
        return by_compiler.setdefault(compiler, [])

    def forget(self, compiler: Compiler) -> None:
        for by_compiler in self._states.values():
            by_compiler.pop(compiler, None)

    @property
    def all(self) -> list[Executable]:
        return [one for by_compiler in self._states.values() for own in by_compiler.values() for one in own]

    def add(self, compiler: Compiler, executable: Executable) -> None:
        watch = self.live.watch
        if watch.differs_between_ranks:
            own = self.world.together(lambda: compiler.fingerprint(executable.request, self.live.optimizers.groups))
            if len(set(self.world.all_gather(own))) > 1:
                hint = "put what differs into the batch, with a value for each row"
                raise PirError("the model reads a Python value that differs between the ranks", hint=hint)
        self._executables(compiler).append(executable)
        watch.keep()
        for key in list(self._states)[:-_MOST_STATES]:
            del self._states[key]
        watch.forget_all_but(key for key, _ in self._states)
        kept = {one.key for one in self.all}
        for made in (self._started, self._classes, self._live_positions):
            for key in made.keys() - kept:
                del made[key]

    def _candidates(self, compiler: Compiler, trains: bool) -> list[Executable]:
        """The latest first."""
        numbers = self.live.watch.changing.values()
        kind = (trains, self.live.finds_anomalies)
        found = [
            one
            for one in reversed(self._executables(compiler))
            if (one.request.trains, one.request.finds_anomalies) == kind
        ]
        if self.has_negatives:
            found = [one for one in found if not one.is_for_full_batches]
        holding = [one.dependence.holds(numbers) for one in found]
        if numbers and found:
            least, most = self.world.ranges(holding)
            require(least == most, f"{' or '.join(numbers)} differs between the ranks, but they run one program")
        return list(compress(found, holding))

    def _shaped(
        self, executable: Executable, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes]
    ) -> ShapedBatch | None:
        shaped = shaped_for(executable, everyones, shows=False)
        if shaped and (doubtful := [size for size, _ in shaped.targets if size.finite_masks]):
            _, (shows,) = self.world.ranges([any(size.shows_in(tensors) for size in doubtful)])
            if shows:
                return shaped_for(executable, everyones, shows=True)
        return shaped

    def _find(
        self, compiler: Compiler, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes], trains: bool
    ) -> tuple[ShapedBatch, Executable] | Request:
        """A program for the batches, or else what to compile."""
        request = None
        for executable in self._candidates(compiler, trains):
            try:
                if shaped := self._shaped(executable, tensors, everyones):
                    return shaped, executable
            except Misfit as misfit:
                request = request or misfit.request
        varying = compiler.form.varying(everyones, [one.request.varying for one in self.all])
        request = request or Request(longest_of(everyones), trains, varying, finds_anomalies=self.live.finds_anomalies)
        return request._replace(has_negatives=self.has_negatives)

    def _compile(self, compiler: Compiler, request: Request) -> None:
        live = self.live
        if live.changes and self.world.leads:
            say(f"tracing again, since this has changed: {listed(live.changes[:3])}")
        live.changes = []
        self.add(compiler, self.world.from_rank_0(lambda: compiler.compile(request, live.optimizers.groups)))

    def executable_for(
        self, compiler: Compiler, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes], trains: bool
    ) -> tuple[ShapedBatch, Executable]:
        """All ranks call this, and rank 0 compiles if it must."""
        compiled: list[Request] = []
        while isinstance(found := self._find(compiler, tensors, everyones, trains), Request):
            if found in compiled:
                # The usual count of micro-batches gives sizes that the model's code treats differently.
                found = found._replace(has_own_cut=True)
                require(found not in compiled, "no program takes the ranks' batches as they are")
            try:
                self._compile(compiler, found)
                compiled.append(found)
            except PirError:
                if not self.live.watch.put_back():
                    raise
                compiled.clear()
        return found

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
