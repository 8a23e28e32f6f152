"""Running a program at any stage of lowering."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.matching import check_communication
from ..analysis.execution.order import Execution
from ..core.diagnostics import PirError, UsageError, counted, warn, without_warnings
from ..dialects.pir import StartupOp
from ..dialects.pir.adoption import adopted
from ..dialects.pir.module import (
    body_ops,
    layout_of,
    main_blocks,
    name_of,
    programs_of,
    random_ids,
    require_layouts,
)
from ..dialects.pir.sizes import feeds_in
from ..transforms.decompose import Decompose, can_decompose
from ..transforms.dist_to_dense import lower
from ..transforms.editing.local_regions import expand_local_code, has_local_code
from ..transforms.editing.parallel_loss import with_collectives_apart
from ..transforms.editing.sizes import set_shapes
from ..transforms.framework.driver import transform
from ..transforms.tune_for_torch import tuned
from .backends import mpi
from .backends.mpi_launch import launch
from .backends.paddle.launch import run_in_paddle
from .backends.simulator import simulate
from .backends.torch.launch import run_in_torch
from .inputs import RUN_STATE, Inputs, checked_inputs
from .results import Result


def runnable(module: ModuleOp) -> ModuleOp:
    """A pruned program is made dense. One that is not split into ranks yet runs as it is, on one device."""
    if not programs_of(module):
        if has_local_code(body_ops(module.body.block)) or can_decompose(module.body.block):
            module = transform(module, Decompose())
            expand_local_code(module.body.block)
        return module
    with without_warnings():
        return with_collectives_apart(lower(module))


def micro_batches_of(module: ModuleOp) -> int:
    """How many micro-batches make one step."""
    return max(Execution(block).micro_batches for block in main_blocks(module))


def _with_fed_shapes(module: ModuleOp, feeds: Mapping[str, ArrayLike]) -> ModuleOp:
    dynamic = [op for op in feeds_in(module) if not layout_of(op).is_static]
    shapes = {name_of(op): np.shape(feeds[name_of(op)])[1:] for op in dynamic if name_of(op) in feeds}
    if not shapes:
        return module
    copy = transform(module)
    set_shapes(copy, shapes)
    return copy


def _run_on(
    backend: str,
    device: str,
    module: ModuleOp,
    inputs: Inputs,
    variables: bool,
    plugins: Sequence[str],
    report: Callable[[int], None] | None,
) -> Result:
    if backend == "sim":
        return simulate(tuned(module) if programs_of(module) else module, inputs, report)
    module = lower(module)
    if backend == "torch":
        return run_in_torch(module, inputs, device, variables, report)
    # Real ranks cannot tell a deadlock from a slow peer, so rule it out first.
    check_communication(module)
    if backend == "paddle":
        return run_in_paddle(module, inputs, device)
    if not mpi.is_launched():
        return launch(module, inputs, variables, plugins, report)
    world = mpi.library().COMM_WORLD
    try:
        return mpi.run_own_rank(module, inputs, variables, report if world.rank == 0 else None)
    except Exception as caught:
        error = caught if isinstance(caught, PirError) else PirError(f"{type(caught).__name__}: {caught}")
        if world.size != mpi.world_size(module):
            raise
        print(PirError(f"rank {world.rank}: {error.message}", error.position, error.hint), file=sys.stderr, flush=True)
        world.Abort(1)
        raise


def run(
    module: ModuleOp,
    params: Mapping[str, ArrayLike] | None = None,
    feeds: Mapping[str, ArrayLike] | None = None,
    *,
    backend: Literal["sim", "mpi", "paddle", "torch"] = "sim",
    steps: int | None = None,
    seed: int | None = None,
    variables: bool = True,
    plugins: Sequence[str] = (),
    on_progress: Callable[[int, int], None] | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
) -> Result:
    """Runs startup, then the main program once for each micro-batch of the feeds, on global arrays.

    `steps` limits the micro-batches. `variables=False` spares MPI the gathering of the final parameters.
    A result's `state | parameters`, given as `params`, resumes its run, with its `seed` unless another is given.
    `plugins` are Python files with the user's own ops, which processes that we start must load too.
    Under the user's own `mpiexec`, a failing rank prints its error and aborts all of them.
    """
    if backend not in ("sim", "mpi", "paddle", "torch") or (steps is not None and steps < 1):
        raise UsageError("backend is sim, mpi, paddle or torch, and steps is at least 1")
    if device != "cpu" and (device != "cuda" or backend not in ("paddle", "torch")):
        raise UsageError("device is cpu, or cuda with the backend paddle or torch")
    # Only its lowest 64 bits count, and a state file holds those.
    seed = seed if seed is None or abs(seed) < 1 << 63 else seed % (1 << 64)
    module = adopted(module)
    inputs = checked_inputs(module, params or {}, feeds or {}, steps, seed)
    module = runnable(_with_fed_shapes(module, inputs.feeds))
    require_layouts(module)
    per_step = micro_batches_of(module)
    if inputs.progress.accumulated >= per_step:
        message = f"the state was saved {counted(inputs.progress.accumulated, 'micro-batch')} after an update"
        raise PirError(
            f"{message}, but a step of this program has {per_step}", hint="resume with the program that saved it"
        )
    progress = inputs.progress.after(inputs.micro_batches, per_step)
    if progress.accumulated:
        warn(f"a step has {per_step} micro-batches, so the last {progress.accumulated} lead to no update")
    report = on_progress and (lambda done: on_progress(done, inputs.micro_batches))
    result = _run_on(backend, device, module, inputs, variables, plugins, report)
    result.progress = {name: np.array(number) for name, number in zip(RUN_STATE, (inputs.seed, *progress))}
    if progress.accumulated or any(not isinstance(op.parent_op(), StartupOp) for op in random_ids(module)):
        result.state |= result.progress
    return result
