"""Compares two runs, and traces a difference back to the first value that goes wrong."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.sharding.meshes import stated_mesh
from ..core.diagnostics import PirError
from ..dialects.dist.mesh import Mesh, describe_ranks
from ..dialects.dist.placement import REPLICATE, Partial, Placement, Shard, TensorDistAttr
from ..dialects.dist.tensors import FLOAT8, Spec
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.pir.module import dist_attr_of
from ..kernels.dtypes import Array, is_float, typical_size, widened
from ..runtime.backends.simulator import make_ranks, run_ranks
from ..runtime.inputs import Inputs
from ..runtime.results import Result
from ..runtime.tiling import gather, scatter

TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9} | dict.fromkeys(FLOAT8, 5e-2)
_MOST_LAYOUTS = 512


def wrong_elements(expected: Array, actual: Array, tolerance: float, before: Array | None = None) -> Array:
    """A variable's error counts against how much it has changed since `before`, lest a small rate hide it."""
    if not is_float(expected.dtype):
        return np.asarray(expected != actual)
    rounding = 4 * float(ml_dtypes.finfo(expected.dtype).eps)
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(all="ignore"):
        change = np.abs(a if before is None else a - before.astype(np.float64))
        allowed = tolerance * (change + typical_size(np.asarray(change))) + rounding * np.abs(a) + tolerance * 1e-6
        return np.asarray(~((np.abs(a - b) <= allowed) & np.isfinite(a) | (a == b) | (np.isnan(a) & np.isnan(b))))


def difference(expected: Array, actual: Array, tolerance: float, before: Array | None = None) -> str | None:
    if expected.shape != actual.shape:
        return f"it has shape {list(actual.shape)} instead of {list(expected.shape)}"
    wrong = wrong_elements(expected, actual, tolerance, before)
    if not wrong.any():
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    values = f"{float(actual[index]):.7g} instead of {float(expected[index]):.7g}"
    return f"{wrong.sum()} of {wrong.size} elements are wrong, first {list(index)}: {values}"


def finite_share(result: Result) -> float:
    arrays = [a for a in (*result.outputs.values(), *result.parameters.values()) if is_float(a.dtype) and a.size]
    return min((float(np.isfinite(widened(array)).mean()) for array in arrays), default=1.0)


def first_not_finite(expected: Result, actual: Result) -> tuple[str, str] | None:
    """The first name with an infinity or a NaN where the expected value has none. No rounding excuses that."""
    theirs = actual.outputs | actual.state | actual.parameters
    for name, array in (expected.outputs | expected.state | expected.parameters).items():
        if name in theirs and theirs[name].shape == array.shape and is_float(array.dtype):
            lost = np.isfinite(widened(array)) & ~np.isfinite(widened(theirs[name]))
            if lost.any():
                return name, difference(array, np.where(lost, theirs[name], array), 0.0) or ""
    return None


class Culprit(NamedTuple):
    source_op: Op
    lowered_op: Op
    ranks: str


def _record(module: ModuleOp, inputs: Inputs) -> dict[int, list[tuple[Op, Sequence[Any]]]]:
    """Each rank's computed results, for the first micro-batch and the first update."""
    ranks, logs = make_ranks(module, inputs), {}
    for rank in ranks:
        log = logs[rank.rank or 0] = []

        def note(op: Op, results: Sequence[Any], rank: Any = rank, log: Any = log) -> None:
            is_first = rank.step == 0 or (op.role == "optimize" and rank.step < rank.execution.micro_batches)
            if is_first and rank.execution is rank.program.main and op in rank.program.kernels and op.operands:
                log.append((op, results))

        rank.on_result = note
    run_ranks(ranks)
    return logs


def _layouts(spec: Spec, mesh: Mesh, hint: TensorDistAttr | None, local: Mapping[int, Array]) -> Iterator[Spec]:
    """The ways in which `local` could be tiles of the tensor, the annotated one first."""
    options: list[Placement] = [
        REPLICATE,
        *map(Shard, range(spec.ndim)),
        *map(Partial, ("sum", "avg", "max", "min", "prod")),
    ]
    every = (
        TensorDistAttr(mesh, ps) for ps in itertools.product(*(options if n > 1 else options[:1] for n in mesh.shape))
    )
    for dist in itertools.chain([hint] if hint else [], itertools.islice(every, _MOST_LAYOUTS)):
        layout = spec.with_dist(dist)
        if all(layout.local(rank).shape == array.shape for rank, array in local.items()):
            yield layout


def _wrong_ranks(expected: Array, layout: Spec, local: Mapping[int, Array], tolerance: float) -> list[int]:
    if not layout.placed.partial_status:
        return [r for r, array in local.items() if difference(scatter(expected, layout, r), array, tolerance)]
    try:
        return list(local) if difference(expected, gather("", layout, local), tolerance) else []
    except PirError:
        return list(local)


def first_wrong_value(source: ModuleOp, lowered: ModuleOp, inputs: Inputs, tolerance: float) -> Culprit | None:
    """The first op of the placed source whose result no like op of the lowered program holds, in any layout."""
    expected, logs = _record(source, inputs)[0], _record(lowered, inputs)
    by_name: dict[tuple[int, str], list[tuple[Op, Sequence[Any]]]] = {}
    for rank, log in logs.items():
        for op, results in log:
            by_name.setdefault((rank, op.name), []).append((op, results))
    totals = Counter((stated_mesh(op), op.name) for op, _ in expected)
    seen: Counter[Any] = Counter()
    for op, arrays in expected:
        mesh = stated_mesh(op) or Mesh.of({"device": 1})
        key, annotation = (stated_mesh(op), op.name), dist_attr_of(op)
        seen[key] += 1
        runs = list(zip(*(by_name.get((rank, op.name), []) for rank in mesh.ranks)))
        # Lowering may have removed or rewritten ops of this name, and then a missing value proves nothing.
        if len(runs) < totals[key] or op.definition.has_lists:
            continue
        runs = runs[seen[key] - 1 :] + runs[: seen[key] - 1]
        for index, array in enumerate(arrays):
            hint = annotation.results[index] if annotation and annotation.is_complete else None
            if array is None:
                continue
            verdict: Culprit | None = None
            for run in runs:
                local = {rank: results[index] for rank, (_, results) in zip(mesh.ranks, run)}
                layouts = (
                    ()
                    if any(v is None for v in local.values())
                    else _layouts(spec_of(op.results[index]), mesh, hint, local)
                )
                verdicts = (_wrong_ranks(array, layout, local, tolerance) for layout in layouts)
                first = next(verdicts, None)
                if first is not None and (not first or not all(verdicts)):
                    break
                verdict = verdict or (Culprit(op, run[0][0], describe_ranks(sorted(first))) if first else None)
            else:
                if verdict:
                    return verdict
    return None
