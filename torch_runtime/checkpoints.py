"""A folder of numbered checkpoints. One counts only once it is whole, and a damaged one is never loaded.

A checkpoint holds the files of `torch.distributed.checkpoint`, `extra.pt`, and `about.json`. That has the position of
the run, the name of the job that wrote it, and each file's checksum.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import atexit
import io
import json
import os
import pickle
import shutil
import sys
import uuid
import warnings
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .manifest import listed
from .unpickling import CarefulReader, unpickled
from .world import World

_PREFIX = "checkpoint-"
_ABOUT = "about.json"
_EXTRA = "extra.pt"
# The second format kept `extra` in a plain pickle. The first had neither that nor `about.json`.
_PICKLED_EXTRA = "extra.pickle"


class Contents(NamedTuple):
    about: dict[str, Any]
    tensors: dict[str, Any]


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def _number(path: Path) -> int:
    return int(path.name.removeprefix(_PREFIX))


def _numbered(folder: Path) -> list[Path]:
    """In their order. Other tools name their folders so too."""
    return sorted((path for path in folder.glob(f"{_PREFIX}*") if path.name[len(_PREFIX) :].isdecimal()), key=_number)


def is_checkpoint(path: Path) -> bool:
    """Whether the folder is one of ours, or what is left of one."""
    return any(path.glob("*.distcp")) or any((path / name).exists() for name in (".metadata", _EXTRA, _PICKLED_EXTRA))


def _about(path: Path) -> dict[str, Any]:
    if not any((path / name).exists() for name in (_ABOUT, _EXTRA, _PICKLED_EXTRA)):
        return {}
    return json.loads((path / _ABOUT).read_text("utf-8"))


def _stamp(path: Path) -> object:
    """It changes if a file of the checkpoint is written to, or removed."""
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in path.iterdir())


@contextmanager
def _as_one_error() -> Iterator[None]:
    """PyTorch wraps the ranks' errors in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise OSError(f"{type(error).__name__}: {error}") from error


class _Writer(dcp.FileSystemWriter):
    """Writes into an unfinished folder. Once all ranks have, rank 0 gives that its name and removes the old ones."""

    def __init__(self, unfinished: Path, about: Mapping[str, Any], extra: bytes, keep: int, owner: Checkpoints) -> None:
        super().__init__(unfinished)
        self.unfinished = unfinished
        self.about = about
        self.extra = extra
        self.keep = keep
        self.owner = owner

    def stage(self, state_dict: Any) -> Any:
        """A copy on the host, in which a DTensor keeps its mesh."""
        self.per_thread_copy_ahead = 0
        copies: dict[str, Any] = {}
        for name, tensor in state_dict.items():
            copies[name] = local_part(tensor).to(torch.device("cpu"), copy=True)
            if hasattr(tensor, "to_local"):
                copies[name] = type(tensor)(copies[name], tensor._spec, requires_grad=False)
        return copies

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = super().write_data(plan, planner)
        for name in {result.storage_data.relative_path for result in written.wait()}:
            (self.unfinished / f"{name}.checksum").write_text(str(_checksum(self.unfinished / name)))
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        (self.unfinished / _EXTRA).write_bytes(self.extra)
        checksums = {name: _checksum(self.unfinished / name) for name in (".metadata", _EXTRA)}
        for name in sorted({result.storage_data.relative_path for own in results for result in own}):
            note = self.unfinished / f"{name}.checksum"
            checksums[name] = int(note.read_text())
            note.unlink()
        about = {**self.about, "format": 3, "job": self.owner.job, "checksums": checksums}
        (self.unfinished / _ABOUT).write_text(json.dumps(about), "utf-8")
        self.owner.publish(self.unfinished, self.keep)


class Checkpoints:
    """The checkpoints of one job. A job that resumes is the same job as the one that saved."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.job: str = world.from_rank_0(lambda: uuid.uuid4().hex)
        self._options: dict[str, Any] = {"process_group": world.host_group("checkpoints"), "no_dist": world.is_alone}
        # One process is meant to work alone. A thread that writes in the background warns too, so the filter stays.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        self._writing: Future[Any] | None = None
        # The checkpoints that are known to be whole, with their stamps.
        self._whole: dict[Path, object] = {}
        # Earlier formats name no job. Such checkpoints are this job's in the folders where it has resumed from one.
        self._inherited: set[Path] = set()

    def wait(self) -> None:
        """Raises the error of a save in the background."""
        if self._writing is None:
            return
        writing, self._writing = self._writing, None
        atexit.unregister(self._wait_at_exit)
        with _as_one_error():
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def _wait_at_exit(self) -> None:
        """Python ignores an error that is raised here, but the job must not look as if it had succeeded."""
        try:
            self.wait()
        except Exception as error:
            print(f"pir-opt: the last checkpoint was not written: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    def _new_folder(self, folder: Path) -> Path:
        """Each save has a folder of its own, so that no two can mix their files."""

        def make() -> str:
            for left_over in folder.glob(f"unfinished-{self.job}-*"):
                shutil.rmtree(left_over, ignore_errors=True)
            name = f"unfinished-{self.job}-{uuid.uuid4().hex[:8]}"
            (folder / name).mkdir(parents=True)
            return name

        unfinished = folder / self.world.from_rank_0(make)
        apart = [str(rank) for rank, sees_it in enumerate(self.world.all_gather(unfinished.exists())) if not sees_it]
        if apart:
            if self.world.leads:
                unfinished.rmdir()
            raise ValueError(f"all ranks must share the folder {folder}, but not ranks {listed(apart)}")
        return unfinished

    def save(self, folder: Path, state: dict[str, Any], about: Any, extra: Any, keep: int | None, wait: bool) -> None:
        self.wait()
        if self.world.is_dry_run:
            raise ValueError("a dry run has no values to save")
        stream = io.BytesIO()
        self.world.from_rank_0(lambda: torch.save(extra, stream))
        writer = _Writer(self._new_folder(folder), about, stream.getvalue(), keep or 0, self)
        with _as_one_error():
            if wait:
                dcp.save(state, storage_writer=writer, **self._options)
            else:
                writing: Any = dcp.async_save(state, storage_writer=writer, **self._options)
                self._writing = writing
                atexit.register(self._wait_at_exit)

    def publish(self, unfinished: Path, keep: int) -> None:
        """Rank 0 calls this once all files are there."""
        folder = unfinished.parent
        while True:
            path = folder / f"{_PREFIX}{max(map(_number, _numbered(folder)), default=0) + 1}"
            try:
                unfinished.rename(path)
                break
            except OSError:
                # Another job may just have taken the number.
                if not path.exists():
                    raise
        self._whole[path] = _stamp(path)
        if keep <= 0:
            return
        own = [path for path in reversed(_numbered(folder)) if self._is_own(path)]
        # A damaged checkpoint does not count as one that is kept.
        kept = 0
        for index, path in enumerate(own):
            if kept >= keep:
                self._remove(path)
            elif len(own) - index <= keep - kept:
                return
            elif self._is_whole(path):
                kept += 1

    def _is_own(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            about = _about(path)
            is_inherited = "checksums" in about and "job" not in about and path.parent in self._inherited
            return about.get("job") == self.job or is_inherited
        return False

    def _is_whole(self, path: Path) -> bool:
        with suppress(OSError):
            is_unchanged = self._whole.get(path) == _stamp(path)
            return is_unchanged or all(_checksum(path / name) == n for name, n in _about(path)["checksums"].items())
        return False

    def _remove(self, path: Path) -> None:
        """Files that someone else has put into the checkpoint stay."""
        ours = {*_about(path)["checksums"], _ABOUT} & set(os.listdir(path))
        if ours == set(os.listdir(path)):
            shutil.rmtree(path.rename(path.with_name(f"unfinished-{self.job}-{path.name}")))
        else:
            for name in ours:
                (path / name).unlink()

    def latest(self, folder: Path) -> Path | None:
        """`folder` may be a checkpoint itself."""
        self.wait()
        found = next(filter(is_checkpoint, [folder, *reversed(_numbered(folder))]), None)
        if len(set(self.world.all_gather(found and found.name))) > 1:
            raise ValueError(f"all ranks must share the folder {folder}, but they see different checkpoints")
        return found

    @staticmethod
    def _damaged(path: Path, what: object) -> ValueError:
        message = f"{path} is damaged: {what}"
        others = list(filter(is_checkpoint, _numbered(path.parent)))
        if path in others[1:]:
            message += f"; you can resume from {others[others.index(path) - 1]}"
        return ValueError(message)

    def contents(self, path: Path) -> Contents:
        """The ranks share the checking of the files."""
        contents = Contents({}, {})
        fault = None
        try:
            about = _about(path)
            for name, expected in list(about.get("checksums", {}).items())[self.world.rank :: self.world.size]:
                if _checksum(path / name) != expected:
                    raise ValueError(f"{name} has changed")
            entries = CarefulReader(path).read_metadata().state_dict_metadata
            contents = Contents(about, {name: entry for name, entry in entries.items() if hasattr(entry, "size")})
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            fault = str(error)
        for found in filter(None, self.world.all_gather(fault)):
            raise self._damaged(path, found)
        self._whole[path] = _stamp(path)
        return contents

    def extra(self, path: Path, trust: bool) -> Any:
        try:
            if (path / _EXTRA).exists():
                return torch.load(path / _EXTRA, "cpu", weights_only=not trust)
            if not (path / _PICKLED_EXTRA).exists():
                return None
            if trust:
                return pickle.loads((path / _PICKLED_EXTRA).read_bytes())
            return unpickled(path / _PICKLED_EXTRA)
        except pickle.UnpicklingError as error:
            message = f"the extra of {path} holds more than plain data, and loading it could run any code"
            raise ValueError(f"{message}; pass trust=True if you trust whoever wrote it") from error

    def load(self, path: Path, state: dict[str, Tensor]) -> None:
        try:
            with _as_one_error():
                dcp.load(state, storage_reader=CarefulReader(path), **self._options)
        except OSError as error:
            raise self._damaged(path, error) from None

    def go_on_from(self, path: Path, contents: Contents) -> None:
        self.job = contents.about.get("job", self.job)
        if "job" not in contents.about:
            self._inherited.add(path.parent)


def local_part(tensor: Any) -> Tensor:
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return tensor
