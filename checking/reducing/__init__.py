"""Shrinks a program for as long as a test still finds its fault. The test sees only programs that verify."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, without_warnings
from ...dialects.pir.module import programs_of
from ...dialects.pir.verify import verify_module
from ...formats.mlir.writer import write_mlir
from ...transforms.framework.driver import transform
from .cutting import count_of_steps, smaller_edges, with_steps, without_headers
from .shrinking import smaller_meshes, smaller_sizes

# A model repeats its layers, so one of a few parts mostly has the fault by itself.
_FIRST_PARTS = 8
# The sizes come down to this first, which most meshes still split evenly.
_FIRST_FLOOR = 8


class Reducer:
    def __init__(self, module: ModuleOp, has_fault: Callable[[str], bool]) -> None:
        """`has_fault` takes a program's text."""
        self.module = module
        self.has_fault = has_fault
        self.is_confirmed = False
        self._tried: set[str] = set()

    def _try(self, candidate: ModuleOp) -> bool:
        """Goes on from the candidate if it has the fault."""
        try:
            verify_module(candidate)
        except PirError:
            return False
        text = write_mlir(candidate)
        if text in self._tried:
            return False
        self._tried.add(text)
        if not self.has_fault(text):
            return False
        self.module = candidate
        self.is_confirmed = True
        return True

    def _confirm(self) -> None:
        """The whole program is the slowest to test, so that waits until its parts have failed to show the fault."""
        if not self.is_confirmed and not self._try(self.module):
            hint = "the command gets the file as its last argument, and must exit with 0 while the fault is there"
            raise PirError("the test does not find the fault in the program as it is", hint=hint)

    def _parts(self, count: int) -> list[range]:
        steps = count_of_steps(self.module)
        count = min(count, steps)
        return [range(steps * index // count, steps * (index + 1) // count) for index in range(count)]

    def _keep_one(self, parts: Sequence[range], source: ModuleOp) -> bool:
        return len(parts) > 1 and any(self._try(with_steps(source, set(part))) for part in parts)

    def _drop_one(self, parts: Sequence[range]) -> bool:
        steps = set(range(count_of_steps(self.module)))
        return any(self._try(with_steps(self.module, steps - set(part))) for part in reversed(parts))

    def _cut_steps(self) -> None:
        """Delta debugging: it keeps one part or drops one, and takes smaller parts when neither will do."""
        count = 2
        while (steps := count_of_steps(self.module)) > 1:
            parts = self._parts(count)
            if count <= _FIRST_PARTS and self._keep_one(parts, self.module):
                count = 2
            elif count > 2 and self._drop_one(parts):
                count -= 1
            elif count < steps:
                count *= 2
            else:
                return

    def _first_cut(self) -> None:
        """A value that becomes an input is split only if its type says so, which propagation sees to."""
        headless = without_headers(self.module)
        placed = headless
        if not programs_of(headless):
            with suppress(Exception):
                placed = transform(headless, "propagate")
        steps = count_of_steps(placed)
        size = max(-(-steps // _FIRST_PARTS), 1)
        parts = [range(first, min(first + size, steps)) for first in range(0, steps, size)]
        if not self._keep_one(parts, placed):
            self._confirm()
            self._try(headless)
            self._try(placed)

    def _take_all(self, candidates: Callable[[ModuleOp], Iterable[ModuleOp]]) -> None:
        while any(map(self._try, candidates(self.module))):
            pass

    def run(self) -> ModuleOp:
        with without_warnings():
            self._first_cut()
            self._try(next(smaller_sizes(self.module, _FIRST_FLOOR), self.module))
            before = None
            while before is not self.module:
                before = self.module
                self._cut_steps()
                self._take_all(smaller_edges)
                self._take_all(smaller_meshes)
                self._take_all(lambda module: smaller_sizes(module, 2))
        return self.module
