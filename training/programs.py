"""The programs of one run: one for each state of the model and each shape of a batch that has come."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.diagnostics import PirError, require
from ..torch_runtime.manifest import listed
from ..torch_runtime.program import BaseProgram, program_in
from .batches import Request
from .compiling import Compiler, Executable, say
from .live import LiveModel

# A model that goes through more states than this is compiled again, or read from the cache, when one comes back.
_MOST_STATES = 8


class Programs:
    def __init__(self, compiler: Compiler, live: LiveModel, options: Mapping[str, Any]) -> None:
        self.compiler = compiler
        self.live = live
        self.world = live.world
        self.options = options
        # By the state of the model and of the optimizers, the one that was last used coming last.
        self._executables: dict[tuple[str, str], list[tuple[Request, Executable]]] = {}
        self._started: dict[str, BaseProgram] = {}
        self._classes: dict[str, type[BaseProgram]] = {}
        # A program's functions need their file for as long as they may be compiled.
        self._folder = tempfile.TemporaryDirectory(prefix="pir-opt-")

    def _of_this_state(self) -> list[tuple[Request, Executable]]:
        state = (self.live.watch.key, self.live.optimizers.key)
        found = self._executables[state] = self._executables.pop(state, [])
        return found

    def add(self, request: Request, executable: Executable) -> None:
        watch = self.live.watch
        if watch.differs_between_ranks:
            own = self.world.together(lambda: self.compiler.fingerprint(request, self.live.optimizers.groups))
            if len(set(self.world.all_gather(own))) > 1:
                hint = "put what differs into the batch, with a value for each row"
                raise PirError("the model reads a Python value that differs between the ranks", hint=hint)
        self._of_this_state().append((request, executable))
        watch.keep()
        for state in list(self._executables)[:-_MOST_STATES]:
            del self._executables[state]
        watch.forget_all_but(key for key, _ in self._executables)
        kept = {executable.key for found in self._executables.values() for _, executable in found}
        self._started = {key: program for key, program in self._started.items() if key in kept}
        self._classes = {key: kind for key, kind in self._classes.items() if key in kept}

    def _find(self, request: Request) -> Executable | None:
        numbers = self.live.watch.changing.values()
        found = self._of_this_state()
        fitting = (
            index
            for index, (other, one) in enumerate(found)
            if one.serves(request, other) and one.dependence.holds(numbers)
        )
        index = next(fitting, -1)
        if numbers:
            least, most = self.world.ranges([index])
            require(least == most, f"{' or '.join(numbers)} differs between the ranks, but they run one program")
        if index < 0:
            return None
        return found[index][1]

    def executable_for(self, request: Request) -> Executable:
        """All ranks call this, and rank 0 compiles if it must."""
        live = self.live
        while (executable := self._find(request)) is None:
            if live.changes and self.world.leads:
                say(f"tracing again, since this has changed: {listed(live.changes[:3])}")
            live.changes = []
            try:
                executable = self.world.from_rank_0(lambda: self.compiler.compile(request, live.optimizers.groups))
            except PirError:
                if not live.watch.put_back():
                    raise
            else:
                self.add(request, executable)
        return executable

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
