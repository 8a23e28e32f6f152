"""What the commands share: exit statuses, messages instead of tracebacks, and progress."""

from __future__ import annotations

import argparse
import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.caching import without_collection
from ..core.diagnostics import PirError, PirWarning, UsageError


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        from importlib.metadata import version

        print(f"{parser.prog} {version('pir-opt')} (xDSL {version('xdsl')})")
        parser.exit()


def argument_parser(name: str, description: str, **settings: Any) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        name, description=description, allow_abbrev=False, formatter_class=formatter, **settings
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    parser.add_argument("--startup", metavar="FILE", help="the startup program, which sets the variables")
    parser.add_argument("--program", metavar="N", type=int, help="which program of a log that holds several, from 1")
    parser.add_argument(
        "--load", metavar="FILE.py", action="append", default=[], help="run a file that defines ops or passes"
    )
    return parser


def write_stdout(text: str) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()


class ProgressLine:
    """One line on a terminal, once a run has lasted a second."""

    def __init__(self, unit: str) -> None:
        self.unit, self.next_time, self.shown = unit, time.monotonic() + 1, False

    def __call__(self, done: int, total: int) -> None:
        if sys.stderr.isatty() and (time.monotonic() >= self.next_time or (self.shown and done == total)):
            self.next_time, self.shown = time.monotonic() + 0.2, True
            print(f"\r{done} of {total} {self.unit}", end="\n" if done == total else "", file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if isinstance(message, PirWarning):
        print(message, file=sys.stderr)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Python would stop at once, and leave temporary files and child processes behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def internal_fault(error: Exception, reducing: str = "pir-reduce IN --test COMMAND -o small.mlir") -> PirError:
    if os.environ.get("PIR_OPT_TRACEBACK"):
        raise error
    hint = f"for a bug report, set PIR_OPT_TRACEBACK=1, and shrink the input with\n    {reducing}"
    return PirError(f"internal fault: {type(error).__name__}: {error}", hint=hint)


def run_command(body: Callable[[], int | None]) -> int:
    """0 for success, 1 for a fault in the input or a failed check, 2 for wrong usage."""
    try:
        if sys.stdout is None:
            # Otherwise the next file that is opened would take its place.
            raise PirError("standard output is closed", hint="redirect it to /dev/null instead")
        with warnings.catch_warnings(), _unwinding_on_sigterm():
            warnings.showwarning = _show_warning
            warnings.simplefilter("default", PirWarning)
            status = body() or 0
        sys.stdout.flush()
        return status
    except PirError as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:
        # The reader has what it wants. Keep Python from complaining as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        message = "out of memory"
    except OSError as error:
        message = f"{error.filename or 'input or output failed'}: {error.strerror}"
        if error.filename is None and sys.stdout is sys.__stdout__:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except Exception as error:
        print(internal_fault(error), file=sys.stderr)
        return 1
    print(f"error: {message}", file=sys.stderr)
    return 1


def run_compiling_command(body: Callable[[], int | None], is_last: bool) -> int:
    """For a command that only builds IR. If it `is_last` in its process, the IR is not even scanned at exit."""
    with without_collection():
        status = run_command(body)
        if is_last:
            gc.freeze()
    return status
