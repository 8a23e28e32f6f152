"""The command line of an exported `train.py`, and the parts of it that `pir-run` shares."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .program import BaseProgram
from .world import World

# What a `--state` file has besides the variables.
_POSITION = ("@seed", "@micro_batches", "@accumulated")
_SECONDS_BETWEEN_REPORTS = 5


def _join(device: str, init_method: str | None, timeout: float | None) -> None:
    backend = "gloo"
    if device == "cuda":
        backend = "nccl"
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    limit = None
    if timeout is not None:
        limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, init_method, limit, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))


@contextmanager
def process_group(device: str, init_method: str | None = None, timeout: float | None = None) -> Iterator[None]:
    """Joins the job that the environment names. If one rank fails, all exit with the first one's error."""
    joins = "RANK" in os.environ and not dist.is_initialized()
    if joins:
        _join(device, init_method, timeout)
    try:
        yield
    except Exception as error:
        raise SystemExit(World().first_error(error)) from error
    if joins:
        dist.barrier()
        dist.destroy_process_group()


def start_from(program: BaseProgram, params: Mapping[str, Any], strict: bool = False) -> None:
    """`params` may be the state of an earlier run."""
    if strict or any(variable.name in params for variable in program.plan.variables.values()):
        program.load(params, strict)
    _, program.done, program.accumulated = (int(params.get(name, 0)) for name in _POSITION)
    program.updates = program.done // program.plan.micro_batches
    program.rows = program.done * program.rows_in_micro_batch


def seed_in(params: Mapping[str, Any]) -> int:
    return int(params.get("@seed", 0))


def as_array(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        # NumPy does not have this type.
        tensor = tensor.float()
    return tensor.cpu().numpy()


def _read(path: Path | None) -> Any:
    if path is None:
        return {}
    if path.suffix == ".npz":
        return np.load(path)
    from safetensors.torch import load_file

    return load_file(path)


def _micro_batches_in(feeds: Mapping[str, Any], wanted: int | None) -> int:
    counts = {len(array): name for name, array in feeds.items()}
    if len(counts) > 1:
        listing = " and ".join(f"'{name}' has {count}" for count, name in counts.items())
        raise ValueError(f"the feeds differ in their number of micro-batches: {listing}")
    if wanted is None:
        return min(counts, default=1)
    if wanted > min(counts, default=wanted):
        raise ValueError(f"the feeds hold {min(counts)} micro-batches, but {wanted} are to be run")
    return wanted


def _started(program_class: type[BaseProgram], given: argparse.Namespace) -> BaseProgram:
    is_npz = given.params is not None and given.params.suffix == ".npz"
    params = {}
    if is_npz:
        params = _read(given.params)
    seed = given.seed
    if seed is None:
        seed = seed_in(params)
    program = program_class(given.device, seed, given.compile, given.cuda_graph)
    start_from(program, params, strict=is_npz and not given.partial)
    if given.params and not is_npz:
        program.load_safetensors(given.params, strict=not given.partial)
    return program


def _run(
    program: BaseProgram, feeds: Mapping[str, Any], start: int, total: int, given: argparse.Namespace
) -> list[Any]:
    """Returns the global outputs of each step."""
    folder = given.checkpoint
    if start and any(folder.glob("*.distcp")):
        # After a resume from one checkpoint, the new ones go beside it.
        folder = folder.parent
    steps: list[dict[str, torch.Tensor]] = []
    first_update = program.updates
    next_report = time.monotonic()
    while start < total:
        count = min(program.plan.micro_batches - program.accumulated, total - start)
        outputs = program.gathered(program.run({name: array[start:] for name, array in feeds.items()}, count), count)
        steps.append(outputs)
        start += count
        if program.rank.world.leads and time.monotonic() >= next_report:
            next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            numbers = [f"{name} {x.double().mean():.6g}" for name, x in outputs.items() if x.numel() == len(x) > 0]
            print(", ".join([f"{start} of {total} micro-batches", *numbers]), file=sys.stderr, flush=True)
        is_due = start == total or (program.updates - first_update) % given.every == 0
        if folder and is_due and not program.accumulated:
            program.save(folder)
    return steps


def _write(program: BaseProgram, outputs: dict[str, Any], path: Path, with_state: bool) -> None:
    """All ranks take part in gathering the variables, and rank 0 writes them."""
    leads = program.rank.world.leads
    arrays: dict[str, Any]
    if with_state:
        variables = program.tensors("weight", "buffer", "state", "accumulator")
        position = dict(zip(_POSITION, (program.rank.seed, program.done, program.accumulated)))
        arrays = outputs | {name: as_array(whole) for name, whole in variables if leads} | position
    else:
        arrays = {name: as_array(whole) for name, whole in program.trained("weight") if leads} | outputs
    if leads:
        unfinished = path.with_name(f".{path.name}.unfinished.npz")
        np.savez(unfinished, **arrays)
        unfinished.replace(path)


def _train(program_class: type[BaseProgram], given: argparse.Namespace) -> None:
    leads = World().leads
    output = given.output
    if output and leads and (output.is_dir() or not os.access(output.parent, os.W_OK | os.X_OK)):
        raise OSError(f"{output} cannot be written")
    feeds = dict(_read(given.feeds))
    total = _micro_batches_in(feeds, given.steps)
    program = _started(program_class, given)
    start = 0
    if given.checkpoint and program.resume(given.checkpoint, given.trust):
        start = program.done
    if start >= total and start and output and output.exists():
        print(f"the checkpoint is at micro-batch {start} already, so {output} stays as it is", file=sys.stderr)
        return
    steps = _run(program, feeds, start, total, given)
    outputs = {name: as_array(torch.cat([step[name] for step in steps])) for name in program.plan.outputs if steps}
    if leads:
        for name, array in outputs.items():
            print(f"{name} {list(array.shape)}: {np.array2string(array.ravel(), threshold=8, precision=6)}")
    if output:
        _write(program, outputs, output, given.state)


def main(program_class: type[BaseProgram], description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--params", type=Path, help="initial values by name: .npz, .safetensors or a folder of those")
    add("--partial", action="store_true", help="let weights that --params lacks keep what startup gives them")
    add("--feeds", type=Path, help="inputs by name: .npz or .safetensors")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--steps", type=int, help="how many micro-batches to run (default: all that the feeds hold)")
    add("--seed", type=int, help="the seed of all random ops (default: a resumed run's, or 0)")
    add("--compile", action="store_true", help="give the computing between the collectives to torch.compile")
    add("--cuda-graph", action="store_true", help="record the second step in a CUDA graph, and replay that")
    add("--checkpoint", type=Path, metavar="DIR", help="save there, and go on after the last; or name one checkpoint")
    add("--trust", action="store_true", help="let a checkpoint's extra hold any pickle")
    add("--every", type=int, default=100, metavar="N", help="updates between two checkpoints (default: 100)")
    add("--timeout", type=float, metavar="SECONDS", help="how long a collective may wait (default: PyTorch's)")
    add("--state", action="store_true", help="also write what resumes the run, as --params")
    add("-o", "--output", type=Path, help="where rank 0 writes the outputs and the final weights, as .npz")
    given = parser.parse_args()
    with process_group(given.device, timeout=given.timeout):
        _train(program_class, given)
