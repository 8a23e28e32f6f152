"""Runs this process's rank under MPI."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.execution.communication import Event
from ...analysis.sharding.exchange import messages
from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import inside, programs_of, random_ids, ranks_of
from ...kernels.dtypes import Array, numpy_dtype, widened
from ..inputs import Inputs
from ..interpreter import InterpretedProgram, InterpretedRank
from ..results import Result, collect, holdings, join, usage

_LAUNCHER_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")
_SIZE_VARIABLES = ("PIR_OPT_MPI_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
MISSING = PirError("the MPI backend needs mpi4py and an MPI library", hint="install the extra: pip install '.[mpi]'")


def is_launched() -> bool:
    """Whether `mpiexec` or `srun` started this process."""
    return any(name in os.environ for name in _LAUNCHER_VARIABLES) or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def launched_size() -> int:
    """How many processes the launcher says that it has started."""
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


@cache
def library() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        raise MISSING from None
    return MPI


@cache
def _communicator(members: tuple[int, ...]) -> Any:
    world = library().COMM_WORLD
    return world.Create_group(world.group.Incl(members))


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _reduce(comm: Any, event: Event, x: Array) -> Array:
    mpi, kind = library(), event.reduction
    operations = {"max": mpi.MAX, "any": mpi.MAX, "min": mpi.MIN, "all": mpi.MIN, "prod": mpi.PROD}

    def reduced(given: Array, operation: object) -> Array:
        is_whole = event.kind == "all_reduce"
        total = np.empty(x.shape if is_whole else (len(x) // comm.size, *x.shape[1:]), given.dtype)
        (comm.Allreduce if is_whole else comm.Reduce_scatter_block)(np.ascontiguousarray(given), total, operation)
        return total

    given = x.astype(np.int32) if x.dtype.kind == "b" else widened(x)
    total = reduced(given, operations.get(kind or "", mpi.SUM))
    if kind in ("max", "min") and given.dtype.kind == "f":
        # Whether MPI's own max keeps a NaN depends on which rank holds it.
        total[reduced(np.isnan(given).astype(np.int32), mpi.MAX) > 0] = np.nan
    return np.asarray(total / comm.size if kind == "avg" else total).astype(x.dtype, copy=False)


def _call(event: Event, x: Any) -> Array | None:
    world, spec = library().COMM_WORLD, event.spec
    if event.kind == "send":
        # Synchronous, as under NCCL: a program that relies on buffering must not appear to work.
        return world.Ssend(_bytes(x), event.members[1])
    if event.kind == "recv":
        out = np.empty(spec.shape, numpy_dtype(spec.dtype))
        world.Recv(_bytes(out), event.members[0])
        return out
    members = tuple(sorted(event.members)) if event.kind in ("all_reduce", "broadcast") else event.members
    comm = _communicator(members)
    if event.reduction:
        return _reduce(comm, event, x)
    if event.kind == "broadcast":
        out = np.array(x, order="C")
        comm.Bcast(_bytes(out), members.index(event.root or 0))
    elif event.kind == "all_gather":
        out = np.empty((comm.size * (len(x) if x.ndim else 1), *x.shape[1:]) if comm.size > 1 else x.shape, x.dtype)
        comm.Allgather(_bytes(x), _bytes(out))
    else:
        out = np.empty(x.shape, x.dtype)
        comm.Alltoall(_bytes(x), _bytes(out))
    return out


def _exchange(op: Op, events: Sequence[Event], data: Sequence[Any]) -> list[Array | None]:
    members = tuple(sorted(messages(op.attr("src"), op.attr("dst"))))
    if not events:
        return []
    index = {rank: position for position, rank in enumerate(members)}
    outgoing, counts = [np.empty(0, np.uint8)] * len(members), [0] * len(members)
    for event, array in zip(events, data):
        if event.kind == "send":
            outgoing[index[event.members[1]]] = _bytes(array)
        else:
            counts[index[event.members[0]]] = event.spec.nbytes
    incoming = np.empty(sum(counts), np.uint8)
    _communicator(members).Alltoallv([np.concatenate(outgoing), list(map(len, outgoing))], [incoming, counts])
    parts = np.split(incoming, np.cumsum(counts)[:-1])
    return [
        parts[index[e.members[0]]].view(numpy_dtype(e.spec.dtype)).reshape(e.spec.shape) if e.kind == "recv" else None
        for e in events
    ]


def world_size(module: ModuleOp) -> int:
    return 1 + max(max(ranks_of(program)) for program in programs_of(module))


def _drive(rank: InterpretedRank) -> None:
    running, outcomes = rank.run(), None
    while True:
        try:
            op, events, data = running.send(outcomes)  # pyright: ignore[reportArgumentType]
        except StopIteration:
            return
        outcomes = _exchange(op, events, data) if isinstance(op, pir.ExchangeOp) else [_call(events[0], data[0])]


def run_own_rank(
    module: ModuleOp, inputs: Inputs, variables: bool, on_progress: Callable[[int], None] | None = None
) -> Result:
    """Every process gets the outputs. Only rank 0 gets the variables, and only if they are asked for."""
    world = library().COMM_WORLD
    if world.size != world_size(module):
        needed = world_size(module)
        if world.size == 1 and launched_size() > 1:
            version = " ".join(library().Get_library_version().rstrip("\0").split("\n")[0].split())
            message = f"each of the {launched_size()} processes is alone, so their launcher is not that of mpi4py's MPI"
            raise PirError(message, hint=f"use the mpiexec that comes with {version}")
        raise PirError(
            f"the program has {needed} ranks, but MPI started {world.size}", hint=f"start it with -n {needed}"
        )
    program = next((program for program in programs_of(module) if world.rank in ranks_of(program)), None)
    rank = program and InterpretedRank(
        InterpretedProgram(inside(program), random_ids(module), inputs), world.rank, inputs
    )
    if rank:
        rank.on_progress = on_progress
        _drive(rank)
    own: dict[tuple[str, str], list[Any]] = {}
    for part in holdings(rank) if rank else ():
        if variables or part.section == "outputs":
            own.setdefault((part.section, part.name), []).append(part)
    result = collect([], {number: found for number, found in enumerate(world.allgather(rank and usage(rank))) if found})
    # One tensor at a time, so that rank 0 never holds every replica of everything.
    for section, name in dict.fromkeys(key for keys in world.allgather(list(own)) for key in keys):
        parts = world.gather(own.get((section, name), []))
        if parts is not None:
            getattr(result, section)[name] = join(part for some in parts for part in some)
    result.outputs = world.bcast(result.outputs)
    return result
