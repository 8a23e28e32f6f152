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
from datetime import timedelta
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
def process_group(device: str, init_method: str | None = None, timeout: float | None = None) -> Iterator[None]:
    """If one rank fails, the others lose their connection to it. All then stop with the first one's error."""
    joins = "RANK" in os.environ and not dist.is_initialized()
    if joins:
        if device == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        limit = None if timeout is None else timedelta(seconds=timeout)
        dist.init_process_group("nccl" if device == "cuda" else "gloo", init_method, limit, **place)  # pyright: ignore[reportArgumentType]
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
    params: Mapping[str, Any],
    device: str,
    seed: int | None = None,
    compile: bool = False,
    cuda_graph: bool = False,
    strict: bool = False,
) -> Any:
    """`params` may be the state of an earlier run."""
    saved_seed, done, accumulated = (int(params[name]) if name in params else 0 for name in PROGRESS)
    program = program_class()(device, saved_seed if seed is None else seed, compile, cuda_graph)
    if strict or any(variable.name in params for variable in program.plan.variables.values()):
        program.load(params, strict)
    program.done, program.accumulated = done, accumulated
    program.updates, program.rows = done // program.plan.micro_batches, done * program.rows_in_micro_batch
    return program


def as_array(tensor: torch.Tensor) -> Any:
    """NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def progress_line(total: int) -> Callable[[int, Mapping[str, torch.Tensor]], None]:
    due = time.monotonic()

    def report(done: int, outputs: Mapping[str, torch.Tensor]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 5
            numbers = (f", {name} {x.double().mean():.6g}" for name, x in outputs.items() if x.numel() == len(x) > 0)
            print(f"{done} of {total} micro-batches{''.join(numbers)}", file=sys.stderr, flush=True)

    return report


def read(path: Path | None) -> Any:
    if path is None or path.suffix == ".npz":
        return np.load(path) if path else {}
    from safetensors.torch import load_file

    return load_file(path)


def micro_batches_in(feeds: Mapping[str, Any], steps: int | None) -> int:
    counts = {len(array): name for name, array in feeds.items()}
    if len(counts) > 1:
        listing = " and ".join(f"'{name}' has {count}" for count, name in counts.items())
        raise ValueError(f"the feeds differ in their number of micro-batches: {listing}")
    if steps is not None and steps > min(counts, default=steps):
        raise ValueError(f"the feeds hold {min(counts)} micro-batches, but {steps} are to be run")
    return min(counts, default=1) if steps is None else steps


def train(given: argparse.Namespace) -> None:
    is_first, output = not dist.is_initialized() or dist.get_rank() == 0, given.output
    if output and is_first and (output.is_dir() or not os.access(output.parent, os.W_OK | os.X_OK)):
        raise OSError(f"{output} cannot be written")
    feeds, is_npz = dict(read(given.feeds)), given.params is not None and given.params.suffix == ".npz"
    total, options = micro_batches_in(feeds, given.steps), (given.device, given.seed, given.compile, given.cuda_graph)
    program = started(read(given.params) if is_npz else {}, *options, strict=is_npz and not given.partial)
    if given.params and not is_npz:
        program.load_safetensors(given.params, strict=not given.partial)
    start = program.done if given.checkpoint and program.resume(given.checkpoint) else 0
    if start >= total and start and output and output.exists():
        print(f"the checkpoint is at micro-batch {start} already, so {output} stays as it is", file=sys.stderr)
        return
    # After a resume from one checkpoint, the new ones go beside it.
    folder = given.checkpoint.parent if start and any(given.checkpoint.glob("*.distcp")) else given.checkpoint
    report, parts, updates = progress_line(total), [], program.updates
    while start < total:
        count = min(program.plan.micro_batches - program.accumulated, total - start)
        parts.append(
            program.gathered(program.run({name: array[start:] for name, array in feeds.items()}, count), count)
        )
        start += count
        if is_first:
            report(start, parts[-1])
        if folder and not program.accumulated and (start == total or (program.updates - updates) % given.every == 0):
            program.save(folder)
    arrays = {name: as_array(torch.cat([part[name] for part in parts])) for name in program.plan.outputs if parts}
    for name, array in arrays.items() if is_first else ():
        print(f"{name} {list(array.shape)}: {np.array2string(array.ravel(), threshold=8, precision=6)}")
    if given.output:
        tensors = (
            program.tensors("weight", "buffer", "state", "accumulator") if given.state else program.trained("weight")
        )
        variables = {name: as_array(whole) for name, whole in tensors if is_first}
        variables |= dict(zip(PROGRESS, (program.rank.seed, program.done, program.accumulated))) if given.state else {}
        if is_first:
            unfinished = given.output.with_name(f".{given.output.name}.unfinished.npz")
            np.savez(unfinished, **(arrays | variables if given.state else variables | arrays))
            unfinished.replace(given.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--params", type=Path, help="initial values by name: .npz, .safetensors or a folder of those")
    add("--partial", action="store_true", help="let weights that --params lacks keep what startup gives them")
    add("--feeds", type=Path, help="inputs by name: .npz or .safetensors")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--steps", type=int, help="how many micro-batches to run (default: all that the feeds hold)")
    add("--seed", type=int, help="the seed of all random ops (default: a resumed run's, or 0)")
    add("--compile", action="store_true", help="give the computing between the collectives to torch.compile")
    add("--cuda-graph", action="store_true", help="record the second step in a CUDA graph, and replay that")
    add(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="save checkpoints there, and go on after the last; or name one of them",
    )
    add("--every", type=int, default=100, metavar="N", help="updates between two checkpoints (default: 100)")
    add("--timeout", type=float, metavar="SECONDS", help="how long a collective may wait (default: PyTorch's)")
    add("--state", action="store_true", help="also write what resumes the run, as --params")
    add("-o", "--output", type=Path, help="where the first rank writes the outputs and the final weights, as .npz")
    given = parser.parse_args()
    with process_group(given.device, timeout=given.timeout):
        train(given)


if __name__ == "__main__":
    main()
