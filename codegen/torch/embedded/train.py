"""Trains the program in this folder, with one process for each rank:

    torchrun --nproc-per-node N train.py --params P.npz --feeds F.npz -o OUT.npz

Arrays are global, and the first axis of a feed or an output counts micro-batches.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

PROGRESS = ("@seed", "@micro_batches", "@accumulated")


def program_class() -> Any:
    spec: Any = importlib.util.spec_from_file_location("program", Path(__file__).with_name("program.py"))
    module = sys.modules["program"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Program


@contextmanager
def process_group(device: str, init_method: str | None = None) -> Iterator[None]:
    """If one rank fails, the others lose their connection to it. All then stop with the first one's error."""
    joins = "RANK" in os.environ and not dist.is_initialized()
    if joins:
        if device == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group("nccl" if device == "cuda" else "gloo", init_method, **place)  # pyright: ignore[reportArgumentType]
    try:
        yield
    except Exception as error:
        message = f"rank {dist.get_rank() if dist.is_initialized() else 0}: {type(error).__name__}: {error}"
        with suppress(RuntimeError, ValueError):
            store = dist.distributed_c10d._get_default_store()
            message = store.compare_set("first error", "", message).decode()  # pyright: ignore[reportAttributeAccessIssue]
        raise SystemExit(message) from error
    if joins:
        dist.barrier()
        dist.destroy_process_group()


def started(
    params: Mapping[str, Any], device: str, seed: int | None = None, compile: bool = False, cuda_graph: bool = False
) -> Any:
    """`params` may be the state of an earlier run."""
    saved_seed, done, accumulated = (int(params[name]) if name in params else 0 for name in PROGRESS)
    program = program_class()(device, saved_seed if seed is None else seed, compile, cuda_graph)
    if any(variable.name in params for variable in program.plan.variables.values()):
        program.load(params)
    program.done, program.accumulated = done, accumulated
    return program


def as_array(tensor: torch.Tensor) -> Any:
    """NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def progress_line(total: int) -> Callable[[int], None]:
    due = time.monotonic() + 1

    def report(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 5
            print(f"{done} of {total} micro-batches", file=sys.stderr, flush=True)

    return report


def read(path: Path | None) -> Any:
    if path is None or path.suffix == ".npz":
        return np.load(path) if path else {}
    from safetensors.torch import load_file

    return load_file(path)


def train(given: argparse.Namespace) -> None:
    is_npz = given.params is None or given.params.suffix == ".npz"
    program = started(read(given.params) if is_npz else {}, given.device, given.seed, given.compile, given.cuda_graph)
    if not is_npz:
        program.load_safetensors(given.params)
    feeds, is_first = dict(read(given.feeds)), program.rank.world.index == 0
    skipped = program.done if given.checkpoint and program.resume(given.checkpoint) else 0
    total = min(map(len, feeds.values()), default=1) if given.steps is None else given.steps
    stride = given.every * program.plan.micro_batches if given.checkpoint else max(total, 1)
    report, parts = progress_line(total), []
    for start in range(skipped, total, stride):
        count, part = min(stride, total - start), {name: array[start:] for name, array in feeds.items()}
        tiles = program.run(part, count, (lambda done, start=start: report(start + done)) if is_first else None)
        parts.append(program.gathered(tiles, count))
        if given.checkpoint and not program.accumulated:
            program.save(given.checkpoint)
    arrays = {name: as_array(torch.cat([part[name] for part in parts])) for name in program.plan.outputs if parts}
    for name, array in arrays.items() if is_first else ():
        print(f"{name} {list(array.shape)}: {np.array2string(array.ravel(), threshold=8, precision=6)}")
    if given.output:
        kinds = ("weight", "buffer", "state", "accumulator") if given.state else ("weight",)
        variables = {name: as_array(whole) for name, whole in program.tensors(*kinds) if is_first}
        variables |= dict(zip(PROGRESS, (program.rank.seed, program.done, program.accumulated))) if given.state else {}
        if is_first:
            unfinished = given.output.with_name(f".{given.output.name}.unfinished.npz")
            np.savez(unfinished, **(arrays | variables if given.state else variables | arrays))
            unfinished.replace(given.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--params", type=Path, help="initial values by name: .npz, .safetensors or a folder of those")
    add("--feeds", type=Path, help="inputs by name: .npz or .safetensors")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--steps", type=int, help="how many micro-batches to run (default: all that the feeds hold)")
    add("--seed", type=int, help="the seed of all random ops (default: a resumed run's, or 0)")
    add("--compile", action="store_true", help="give the computing between the collectives to torch.compile")
    add("--cuda-graph", action="store_true", help="record the second step in a CUDA graph, and replay that")
    add("--checkpoint", type=Path, metavar="DIR", help="save checkpoints there, and go on after the last that it holds")
    add("--every", type=int, default=100, metavar="N", help="updates between two checkpoints (default: 100)")
    add("--state", action="store_true", help="also write what resumes the run, as --params")
    add("-o", "--output", type=Path, help="where the first rank writes the outputs and the final weights, as .npz")
    given = parser.parse_args()
    with process_group(given.device):
        train(given)


if __name__ == "__main__":
    main()
