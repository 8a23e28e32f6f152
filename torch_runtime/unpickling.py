"""Reads the pickles of a checkpoint without calling whatever they name."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

_CONTAINERS = {"builtins.set", "builtins.frozenset", "collections.OrderedDict", "collections.Counter", "torch.Size"}
_DCP = "torch.distributed.checkpoint"
_METADATA = {
    *(f"{_DCP}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *(f"{_DCP}.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Chunk", "Bytes")),
    f"{_DCP}.metadata._MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}


class _Unpickler(pickle.Unpickler):
    allowed: Collection[str]

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in self.allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def unpickled(path: Path, also: Collection[str] = ()) -> Any:
    """Plain data, and what `also` names."""
    with path.open("rb") as file:
        unpickler = _Unpickler(file)
        unpickler.allowed = {*_CONTAINERS, *also}
        return unpickler.load()


class CarefulReader(dcp.FileSystemReader):
    """PyTorch's own reader unpickles a checkpoint's metadata without any limit."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return unpickled(Path(self.path, ".metadata"), _METADATA)
