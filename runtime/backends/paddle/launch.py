"""Runs a dense module in Paddle's executor, with a process for each rank on this machine."""

from __future__ import annotations

import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ....codegen.paddle.export import write_paddle_folder
from ....core.diagnostics import PirError, counted
from ....dialects.opdef.operation import Op, walk
from ....dialects.pir.module import body_ops, inside, is_variable, is_weight, layout_of, name_of, ranks_of, specs_in
from ....formats.arrays import write_npz
from ....formats.paddle.models import import_paddle
from ....kernels.dtypes import numpy_dtype
from ....transforms.legalize_for_paddle import programs_for_paddle
from ....transforms.legalize_for_paddle.on_cpu import SPELLINGS, spell_for_cpu
from ...inputs import RUN_STATE, Inputs
from ...results import Holding, Result, collect
from ..processes import LOOPBACK, run_processes, threads_for
from .gloo import fit_to_gloo


def require_kernels(programs: Sequence[Op], device: str) -> None:
    core = import_paddle().base.core
    if device == "cuda" and (found := core.get_cuda_device_count() if core.is_compiled_with_cuda() else 0) < len(
        programs
    ):
        hint = "install paddlepaddle-gpu, or use --device cpu"
        raise PirError(f"the program needs {counted(len(programs), 'GPU')}, but Paddle sees {found}", hint=hint)
    kernels = core._get_registered_phi_kernels()
    # On a GPU, Paddle falls back to a CPU kernel.
    backends = ("CPU", "Undefined") if device == "cpu" else ("",)
    for op in walk(programs):
        if op.definition.dialect not in ("pd_op", "pir"):
            raise PirError(f"Paddle has no op {op.name}", op, "use --backend sim or mpi")
        keys = kernels.get(op.definition.short_name.removesuffix("_")) if op.definition.dialect == "pd_op" else None
        dtypes = {key.rsplit(" ", 1)[1][:-1] for key in keys or () if key[1:].startswith(backends)}
        tensors = [v for port, v in zip(op.definition.operands, op.operand_values) if not port.is_setting]
        used = [spec.dtype for spec in specs_in(tensors) if spec and spec.is_float]
        # A build without a GPU does not even list the fused kernels.
        is_listed = (
            keys
            or op.name in SPELLINGS
            or (op.definition.short_name.startswith(("fused_", "flash_")) and op.definition.is_known)
        )
        if is_listed and used and used[0] not in dtypes:
            hint = "use --backend sim or mpi" + (", or --device cuda" if device == "cpu" else "")
            raise PirError(f"Paddle has no {device} kernel for {op.name} in {used[0]}", op, hint)


def _run_processes(folder: Path, arguments: Sequence[str], count: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {"GLOO_SOCKET_IFNAME": LOOPBACK, **threads_for(count), **os.environ}
    shared |= {"PADDLE_MASTER": address, "PADDLE_TRAINERS_NUM": str(count)}
    own = (dict.fromkeys(("PADDLE_TRAINER_ID", "FLAGS_selected_gpus"), str(index)) for index in range(count))
    command = [sys.executable, str(folder / "ranks" / "train.py"), *arguments]
    if failure := run_processes(command, [shared | names for names in own], folder):
        raise PirError(f"Paddle failed in process {failure.process}:\n{failure.log}")


def _holdings(folder: Path, rank: int, ops: Sequence[Op]) -> Iterator[Holding]:
    with np.load(folder / f"out.rank{rank}.npz") as tiles:
        for key, chosen in (("outputs", lambda op: op.definition.publishes), ("variables", is_variable)):
            for index, op in enumerate({name_of(op): op for op in ops if chosen(op)}.values()):
                if f"{key}{index}" in tiles and not op.flag("private"):
                    array = tiles[f"{key}{index}"].astype(numpy_dtype(layout_of(op).dtype))
                    section = key if key == "outputs" else "parameters" if is_weight(op) else "state"
                    arrays = list(map(np.asarray, array)) if key == "outputs" else [array]
                    yield Holding(section, name_of(op), layout_of(op), rank, arrays)


def run_in_paddle(module: ModuleOp, inputs: Inputs, device: str) -> Result:
    programs = list(programs_for_paddle(module))
    if device == "cpu":
        spell_for_cpu(programs)
        fit_to_gloo(programs)
    require_kernels(programs, device)
    named = {ranks_of(program)[0]: body_ops(inside(program)) for program in programs}
    with tempfile.TemporaryDirectory(prefix="pir-run-") as name:
        folder = Path(name)
        write_paddle_folder(folder / "ranks", programs, jobs_only=True)
        arguments = ["--device", device, "--steps", inputs.micro_batches]
        progress = dict(zip(RUN_STATE, map(np.array, (inputs.seed, *inputs.progress))))
        for section, arrays in (("params", {**inputs.params, **progress}), ("feeds", inputs.feeds)):
            write_npz(folder / f"{section}.npz", arrays)
            arguments += [f"--{section}", folder / f"{section}.npz"]
        _run_processes(folder, list(map(str, [*arguments, "--tiles", "-o", folder / "out.npz"])), len(programs))
        return collect((part for rank, ops in named.items() for part in _holdings(folder, rank, ops)), {})
