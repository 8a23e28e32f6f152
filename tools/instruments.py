"""What `pir-opt` does around each pass: printing the IR, timing, and `--check-each`."""

from __future__ import annotations

import argparse
import gc
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError, PirWarning
from ..dialects.pir.module import clone_module
from ..formats.mlir.writer import write_mlir
from ..transforms.framework.stages import watched


def _check(before: ModuleOp, module: ModuleOp, name: str) -> None:
    from ..checking.check import check

    gc.enable()
    try:
        result = check(before, module)
    except PirError as error:
        raise PirError(f"the check after --{name} failed: {error.message}", error.position, error.hint) from None
    for line in result.not_made:
        if not line.startswith("communication"):
            print(PirWarning(f"not checked after --{name}: {line}"), file=sys.stderr)


class Instruments:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        # The pass that is running, followed by its stage.
        self.running: list[str] = []
        # The time that printing has taken so far.
        self.overhead = 0.0

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.process_time() - self.overhead
        yield
        if self.arguments.timing:
            print(f"{time.process_time() - self.overhead - began:9.3f} s  {phase}", file=sys.stderr)

    def _text(self, module: ModuleOp) -> str:
        began = time.process_time()
        text = write_mlir(module, self.arguments.print_debuginfo, self.arguments.print_op_generic)
        self.overhead += time.process_time() - began
        return text

    def _prints_after(self, name: str) -> bool:
        arguments = self.arguments
        if arguments.print_ir_after:
            return name in arguments.print_ir_after.split(",")
        return arguments.print_ir_after_all or arguments.print_ir_after_change

    @contextmanager
    def _printed(self, module: ModuleOp, name: str, label: str) -> Iterator[None]:
        arguments = self.arguments
        if arguments.print_ir_before_all or name in arguments.print_ir_before.split(","):
            print(f"// IR before {label}\n{self._text(module)}", file=sys.stderr)
        before = None
        if arguments.print_ir_after_change:
            before = self._text(module)
        yield
        if self._prints_after(name) and (text := self._text(module)) != before:
            print(f"// IR after {label}\n{text}", file=sys.stderr)

    @contextmanager
    def _around_pass(self, module: ModuleOp, name: str) -> Iterator[None]:
        before = None
        if self.arguments.check_each:
            before = clone_module(module)
        with self._printed(module, name, f"--{name}"), self.timed(f"--{name}"):
            yield
        if before is not None:
            with self.timed("check"):
                _check(before, module, name)

    @contextmanager
    def _around(self, module: ModuleOp, name: str) -> Iterator[None]:
        outer = self.running
        self.running = [*outer, name]
        try:
            if not outer:
                with self._around_pass(module, name):
                    yield
            elif name == outer[-1]:
                yield
            else:
                with self._printed(module, name, f"{name}, inside --{outer[0]}"), self.timed(f"  {name}"):
                    yield
        finally:
            self.running = outer

    def watching(self, module: ModuleOp) -> AbstractContextManager[None]:
        return watched(module, partial(self._around, module))
