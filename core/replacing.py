"""Replaces an output file or folder whole, or not at all."""

from __future__ import annotations

import os
import re
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .diagnostics import PirError, Position

MARKER = ".pir-opt"
_OUR_FILE = re.compile(
    r"rank\d+(\.startup|\.groups)?\.(pir|json)|job\.\w+\.rank\d+\.json|(train|program)\.py|__pycache__"
    r"|pir_runtime_[0-9a-f]{8}"
)


def _default_mode(full: int) -> int:
    mask = os.umask(0)
    os.umask(mask)
    return full & ~mask


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PirError(f"cannot write the output: {error.strerror}", Position(str(path))) from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once the block has ended without an error."""
    given = Path(path)
    with _reported(given):
        if given.exists() and not given.is_file():
            # A device or a pipe cannot be replaced, and holds nothing to lose.
            with given.open("wb") as file:
                yield file
            return
        target = given.resolve()
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else _default_mode(0o666)
        handle, temporary = tempfile.mkstemp(prefix=".pir-opt-", dir=target.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                yield file
            os.chmod(temporary, mode)
            os.replace(temporary, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)


def write_file(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def _uninterrupted() -> Iterator[None]:
    can_block = hasattr(signal, "pthread_sigmask") and threading.current_thread() is threading.main_thread()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM}) if can_block else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _check_ours(folder: Path) -> None:
    names = sorted(entry.name for entry in folder.iterdir())
    foreign = [name for name in names if name != MARKER and not (MARKER in names and _OUR_FILE.fullmatch(name))]
    if foreign:
        message = f"the folder holds files that pir-opt did not write, such as {foreign[0]}"
        raise PirError(message, Position(str(folder)), "name a new or empty folder")


def write_folder(path: str | os.PathLike[str], files: Iterable[tuple[str, str]]) -> None:
    """Writes the named files as a folder. One that exists is replaced only if it is empty or we wrote all of it."""
    with _reported(Path(path)):
        target = Path(path).resolve()
        if target.exists():
            _check_ours(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".pir-opt-", dir=target.parent))
        try:
            new = scratch / "new"
            new.mkdir()
            (new / MARKER).write_text("pir-opt wrote this folder, and replaces it when asked to write here again.\n")
            for name, text in files:
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(text.encode(errors="replace"))
            with _uninterrupted():
                _swap(new, target, scratch / "old")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _swap(new: Path, target: Path, old: Path) -> None:
    if target.exists():
        target.rename(old)
    try:
        new.rename(target)
    except OSError:
        if old.exists():
            old.rename(target)
        raise
