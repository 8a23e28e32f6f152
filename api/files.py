"""Reading and writing programs and arrays."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..codegen.paddle.export import write_paddle_folder
from ..codegen.torch.export import write_torch_folder
from ..core.caching import without_collection
from ..core.diagnostics import PirError, Position
from ..core.replacing import write_file
from ..dialects.pir import ParameterOp
from ..dialects.pir.adoption import adopted
from ..dialects.pir.module import body_ops, main_blocks, name_of
from ..formats.arrays import read_arrays
from ..formats.detect import attach_startup, parse_text, read_program
from ..formats.mlir.writer import write_mlir
from ..formats.paddle.folder import read_paddle_folder
from ..transforms.legalize_for_paddle import programs_for_paddle

FilePath = str | PathLike[str]


@without_collection()
def load(path: FilePath, startup: FilePath | None = None, program: int | None = None) -> ModuleOp:
    """Reads `.mlir`, Paddle's text or JSON, or a folder of per-rank Paddle programs.

    `program` counts from 1, and picks one of several in a log.
    """
    module = read_paddle_folder(Path(path)) if Path(path).is_dir() and path != "-" else read_program(path, program)
    if startup is not None:
        attach_startup(module, startup)
    return module


def parse(text: str, name: str = "<string>") -> ModuleOp:
    """Reads a program from text in any of the formats. Messages call it `name`."""
    return parse_text(text, name)


def to_text(module: ModuleOp, debug_info: bool = False) -> str:
    """The module as `.mlir`."""
    return write_mlir(adopted(module, keeps_calls=True), debug_info)


def save(module: ModuleOp, path: FilePath, debug_info: bool = False) -> None:
    """Writes the module as `.mlir`. With `debug_info`, each op keeps its location."""
    write_file(path, to_text(module, debug_info))


def export_paddle(module: ModuleOp, folder: FilePath) -> None:
    """Writes a lowered module as a folder with Paddle's text and JSON for each rank, and a script that trains them."""
    write_paddle_folder(Path(folder), programs_for_paddle(adopted(module)))


def export_torch(module: ModuleOp, folder: FilePath) -> None:
    """Writes `program.py`, `train.py` and their runtime, which need only PyTorch. It lowers the module if need be."""
    write_torch_folder(folder, module)


def load_arrays(path: FilePath, module: ModuleOp | None = None) -> Mapping[str, np.ndarray]:
    """Reads `.npz` or `.safetensors`. A `.pdiparams` file holds no names, so it needs its `module`."""
    if module is None and Path(path).suffix == ".pdiparams":
        raise PirError("a .pdiparams file can be read only with its program", Position(str(path)))
    ops = [op for block in main_blocks(module) for op in body_ops(block)] if module else []
    return read_arrays(path, list({name_of(op) for op in ops if isinstance(op, ParameterOp)}))
