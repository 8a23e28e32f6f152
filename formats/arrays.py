"""Named arrays in `.npz`, `.safetensors` and Paddle's `.pdiparams`. Nothing is ever unpickled."""

from __future__ import annotations

import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from ..core.diagnostics import PirError, Position, require
from ..core.replacing import replacing

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# By Paddle's VarType.
_PDIPARAMS = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1", 22: _BFLOAT16}
_FAULTS = (ValueError, KeyError, TypeError, IndexError, AttributeError, EOFError, OverflowError, RecursionError)


@contextmanager
def _reading(path: str | PathLike[str], what: str) -> Iterator[None]:
    at = Position(str(path))
    try:
        yield
    except PirError as error:
        raise error.located(at) from None
    except OSError as error:
        raise PirError(f"cannot read the file: {error.strerror or error}", at) from None
    except (*_FAULTS, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        hint = "give plain arrays in .npz or .safetensors; pickled data is never loaded"
        raise PirError(f"cannot read {what}: {error}", at, hint) from None


class _Npz(Mapping[str, np.ndarray]):
    """Reads an array only when it is asked for."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path, self.archive = path, np.load(path, allow_pickle=False)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.archive:
            raise KeyError(name)
        with _reading(self.path, f"the array '{name}'"):
            array = self.archive[name]
            require(array.dtype.kind in "biufc", f"the array '{name}' holds {array.dtype}, not numbers")
            return array

    def __contains__(self, name: object) -> bool:
        return name in self.archive

    def __iter__(self) -> Iterator[str]:
        return iter(self.archive)

    def __len__(self) -> int:
        return len(self.archive)


def _view(data: Any, start: int, shape: Sequence[int], dtype: Any) -> Any:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    require(min([start, *shape]) >= 0 and start + size <= len(data), "the file is truncated")
    return np.asarray(data[start : start + size]).view(dtype).reshape(shape)


class _Safetensors(Mapping[str, np.ndarray]):
    """One file, or the shards of a checkpoint. It reads an array only when it is asked for."""

    def __init__(self, files: dict[str, tuple[str | PathLike[str], Any]]) -> None:
        self.files = files

    @staticmethod
    def open(path: str | PathLike[str]) -> _Safetensors:
        with _reading(path, "the arrays"):
            file = safetensors.safe_open(path, "numpy")
        return _Safetensors(dict.fromkeys(file.keys(), (path, file)))

    def __getitem__(self, name: str) -> np.ndarray:
        path, file = self.files[name]
        with _reading(path, f"the array '{name}'"):
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def _sharded(index: Path) -> _Safetensors:
    """A checkpoint in several files, whose `index.json` says which one holds each array."""
    homes = json.loads(index.read_bytes()).get("weight_map")
    require(isinstance(homes, dict), "this JSON is not a checkpoint's index: it has no 'weight_map'")
    for file in homes.values():
        require(Path(file).name == file, f"the index names '{file}', which is not a file beside it")
    shards = {file: _Safetensors.open(index.with_name(file)) for file in dict.fromkeys(homes.values())}
    arrays = _Safetensors({})
    for name, file in homes.items():
        require(name in shards[file], f"the index puts '{name}' in {file}, which does not hold it")
        arrays.files[name] = shards[file].files[name]
    return arrays


def _checkpoint_in(folder: Path) -> Path:
    found = sorted(folder.glob("*safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    require(len(found) == 1, f"the folder holds {len(found)} checkpoints instead of one")
    return found[0]


def _varints(data: bytes) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _pdiparams(data: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The file has no names. It holds the tensors in the order of their sorted names."""
    arrays, at = {}, 0
    for name in sorted(names):
        _, levels, _, length = struct.unpack("<IQIi", bytes(data[at : at + 20]))
        require(not levels and 0 < length < 1024, "this is not a file of dense parameters")
        # A protobuf message: the dtype, then each dimension.
        dtype, *shape = list(_varints(bytes(data[at + 20 : at + 20 + length])))[1::2]
        arrays[name] = _view(data, at + 20 + length, shape, _PDIPARAMS[dtype])
        at += 20 + length + arrays[name].nbytes
    require(at == len(data), f"the file holds more than the program's {len(names)} parameters")
    return arrays


def read_arrays(path: str | PathLike[str], parameter_names: Sequence[str] = ()) -> Mapping[str, np.ndarray]:
    """The format is told from the content. An array is loaded only when it is asked for."""
    with _reading(path, "the arrays"):
        path = _checkpoint_in(Path(path)) if Path(path).is_dir() else path
        with open(path, "rb") as file:
            head = file.read(16)
        # A safetensors file begins with a length, whose low bytes can be anything.
        if head[8:9] == b"{" and head[4:8] == bytes(4):
            return _Safetensors.open(path)
        if head.startswith(b"PK"):
            return _Npz(path)
        if Path(path).suffix == ".json":
            return _sharded(Path(path))
        if head == bytes(16) and parameter_names:
            return _pdiparams(np.memmap(path, np.uint8, "r"), parameter_names)
        raise PirError("this is not an .npz or .safetensors file", hint="use numpy.savez; pickles are never loaded")


def storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files have no bfloat16, and no floats of 8 bits."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat16", "float8")) else array


def write_npz(path: str | PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            # A fixed date keeps the file the same from run to run.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable(array), allow_pickle=False)
