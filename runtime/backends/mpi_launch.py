"""Starts `mpiexec` on this machine, and hands a run to its processes through a temporary folder."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, Position
from ...formats.arrays import storable
from ...formats.mlir.writer import write_mlir
from ..inputs import Inputs
from ..results import Result
from .mpi import MISSING, world_size
from .processes import LOOPBACK, run_processes, threads_for, usable_cores

SECTIONS = ("outputs", "parameters", "state")
COUNTS = ("peak_bytes", "peak_micro_batches", "parameter_bytes")


def mpi_command(ranks: int, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command line and environment that run `command` on `ranks` processes of this machine."""
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        raise MISSING
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, errors="replace").stdout
    is_mpich, is_open_mpi = "HYDRA build details" in version, "open-mpi" in version or "Open MPI" in version
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", LOOPBACK] if is_mpich else []
    local += ["--oversubscribe"] if is_open_mpi else []
    defaults = threads_for(ranks) | {"PIR_OPT_MPI_SIZE": str(ranks)}
    if ranks > usable_cores() and is_mpich:
        # A rank that spins while it waits would starve the one that it waits for.
        defaults["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    return [mpiexec, *local, "-n", str(ranks), *command], defaults | dict(os.environ)


def save_arrays(folder: Path, section: str, arrays: Mapping[str, np.ndarray]) -> list[str]:
    """Files are numbered, because a name from a program must not become a path."""
    for index, name in enumerate(arrays):
        np.save(folder / f"{section}{index}.npy", storable(arrays[name]))
    return list(arrays)


def map_arrays(folder: Path, section: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Mapped, so that each rank reads only its own shards."""
    return {name: np.load(folder / f"{section}{index}.npy", mmap_mode="r") for index, name in enumerate(names)}


def _failure(folder: Path, log: str) -> PirError:
    for path in sorted(folder.glob("error*.json"), key=lambda path: path.stat().st_mtime_ns):
        message, position, hint = json.loads(path.read_text())
        return PirError(message, position and Position(*position), hint)
    return PirError("the MPI run failed:\n" + log)


def launch(
    module: ModuleOp,
    inputs: Inputs,
    variables: bool,
    plugins: Sequence[str],
    on_progress: Callable[[int], None] | None,
) -> Result:
    with tempfile.TemporaryDirectory(prefix="pir-run-") as name:
        folder = Path(name)
        command, environment = mpi_command(
            world_size(module), [sys.executable, "-P", "-m", "pir_opt.runtime.backends.mpi_worker", name]
        )
        (folder / "program.mlir").write_text(write_mlir(module, debug_info=True), encoding="utf-8")
        job = {section: save_arrays(folder, section, getattr(inputs, section)) for section in ("params", "feeds")}
        settings = {
            "micro_batches": inputs.micro_batches,
            "seed": inputs.seed,
            "progress": inputs.progress,
            "variables": variables,
            "plugins": plugins,
        }
        (folder / "job.json").write_text(json.dumps(job | settings))
        failure = run_processes(command, [environment], folder, on_progress)
        if failure or not (folder / "result.json").exists():
            raise _failure(folder, failure.log if failure else "")
        facts = json.loads((folder / "result.json").read_text())
        arrays = (
            {n: np.array(a) for n, a in map_arrays(folder, section, facts[section]).items()} for section in SECTIONS
        )
        return Result(*arrays, *({int(rank): count for rank, count in facts[key].items()} for key in COUNTS))  # pyright: ignore[reportArgumentType]
