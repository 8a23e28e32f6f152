"""A folder of numbered checkpoints. One counts only once it is whole, and a damaged one is never loaded."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import json
import pickle
import shutil
import uuid
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import job_timeout
from .weights import listed


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def numbered_checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[11:]))


class Checkpoints:
    """The ranks coordinate over gloo: NCCL would keep buffers on the first rank for every other."""

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=job_timeout()) if dist.is_initialized() else None
        self.index, self.size = (dist.get_rank(), dist.get_world_size()) if self.group else (0, 1)
        self.options: dict[str, Any] = {"process_group": self.group, "no_dist": self.group is None}
        self.writer, self.writing = ThreadPoolExecutor(1), list[Future[None]]()

    def everyones(self, own: Any) -> list[Any]:
        found = [own] * self.size
        if self.group:
            dist.all_gather_object(found, own, self.group)
        return found

    def wait(self) -> None:
        while self.writing:
            self.writing.pop().result()

    def _begin(self, unfinished: Path) -> None:
        token = uuid.uuid4().hex
        if self.index == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            (unfinished / token).mkdir(parents=True)
        token = self.everyones(token)[0]
        apart = [str(rank) for rank, sees in enumerate(self.everyones((unfinished / token).exists())) if not sees]
        if self.index == 0:
            (unfinished / token).rmdir()
        if apart:
            raise ValueError(f"all ranks must share the folder {unfinished.parent}, but not ranks {listed(apart)}")

    def _write(self, folder: Path, state: Mapping[str, Tensor], about: Any, extra: bytes, keep: int) -> None:
        import torch.distributed.checkpoint as dcp

        unfinished = folder / "unfinished"
        dcp.save(dict(state), checkpoint_id=unfinished, **self.options)
        own = {path.name: checksum(path) for path in unfinished.glob(f"__{self.index}_*.distcp")}
        sums = {name: total for one in self.everyones(own) for name, total in one.items()}
        if self.index == 0:
            (unfinished / "extra.pickle").write_bytes(extra)
            sums |= {name: checksum(unfinished / name) for name in (".metadata", "extra.pickle")}
            (unfinished / "about.json").write_text(json.dumps(about | {"checksums": sums}), "utf-8")
            earlier = numbered_checkpoints(folder)
            unfinished.rename(folder / f"checkpoint-{int(earlier[-1].name[11:]) + 1 if earlier else 1}")
            for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
                shutil.rmtree(old.rename(unfinished))
        self.everyones(None)

    def save(self, folder: Path, state: dict[str, Any], about: Any, extra: Any, keep: int, wait: bool) -> None:
        self.wait()
        pickled = pickle.dumps(extra)
        faulty = [name for name in about["trained"] if name in state and not local_part(state[name]).isfinite().all()]
        faulty = sorted({name for names in self.everyones(faulty) for name in names})
        if faulty:
            raise FloatingPointError(f"no checkpoint is saved, since these are not finite: {listed(faulty)}")
        self._begin(folder / "unfinished")
        if wait:
            self._write(folder, state, about, pickled, keep)
        else:
            copies = {name: copied_to_host(tensor) for name, tensor in state.items()}
            self.writing.append(self.writer.submit(self._write, folder, copies, about, pickled, keep))

    def latest(self, folder: Path) -> Path | None:
        """`folder` may be a checkpoint itself."""
        self.wait()
        is_one = (folder.name.startswith("checkpoint-") and any(folder.glob("*.distcp"))) or (
            folder / ".metadata"
        ).exists()
        found = folder if is_one else next(reversed(numbered_checkpoints(folder)), None)
        if len(set(self.everyones(found and found.name))) > 1:
            raise ValueError(f"all ranks must share the folder {folder}, but they see different checkpoints")
        return found

    @staticmethod
    def _damaged(path: Path, what: object) -> ValueError:
        others = numbered_checkpoints(path.parent)
        earlier = others[: others.index(path)] if path in others else []
        return ValueError(f"{path} is damaged: {what}" + (f"; you can resume from {earlier[-1]}" if earlier else ""))

    def contents(self, path: Path) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
        """What it says about itself, which the first format does not, and the shapes of its tensors."""
        import torch.distributed.checkpoint as dcp

        about, shapes, fault = {}, {}, None
        try:
            about = json.loads((path / "about.json").read_text("utf-8")) if (path / "extra.pickle").exists() else {}
            own = list(about.get("checksums", {}).items())[self.index :: self.size]
            fault = next((f"{name} has changed" for name, total in own if checksum(path / name) != total), None)
            entries: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
            shapes = {name: tuple(entry.size) for name, entry in entries.items()}
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            fault = fault or str(error)
        for found in filter(None, self.everyones(fault)):
            raise self._damaged(path, found)
        return about, shapes

    def load(self, path: Path, state: dict[str, Tensor]) -> Any:
        """Returns what was saved as `extra`."""
        import torch.distributed.checkpoint as dcp

        try:
            dcp.load(state, checkpoint_id=path, **self.options)
        except dcp.CheckpointException as error:
            raise self._damaged(path, next(iter(error.failures.values()))[0]) from None
        return pickle.loads((path / "extra.pickle").read_bytes()) if (path / "extra.pickle").exists() else None


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def copied_to_host(tensor: Any) -> Tensor:
    """A DTensor keeps its mesh."""
    copy = local_part(tensor).to(torch.device("cpu"), copy=True)
    return type(tensor)(copy, tensor._spec, requires_grad=False) if hasattr(tensor, "to_local") else copy
