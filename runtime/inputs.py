"""Checks a run's parameters and feeds against the program that takes them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError, nearest, warn
from ..dialects.dist.tensors import Spec, is_fixed
from ..dialects.opdef.operation import Op
from ..dialects.pir.module import (
    all_blocks,
    body_ops,
    is_variable,
    is_weight,
    layout_of,
    main_blocks,
    name_of,
    startup_setters,
)
from ..kernels.dtypes import Array, is_float, numpy_dtype
from .tiling import scatter


class Progress(NamedTuple):
    """How far a run has come, in micro-batches: in all, and since the last update."""

    done: int = 0
    accumulated: int = 0

    def after(self, micro_batches: int, per_step: int) -> Progress:
        return Progress(self.done + micro_batches, (self.accumulated + micro_batches) % per_step)


# What a state file holds besides the variables.
RUN_STATE = ("@seed", "@micro_batches", "@accumulated")


@dataclass
class Inputs:
    """Global arrays by name. A feed's first axis counts micro-batches."""

    params: Mapping[str, Array] = field(default_factory=dict)
    feeds: Mapping[str, Array] = field(default_factory=dict)
    micro_batches: int = 1
    seed: int = 0
    # For checks: the dtypes to compute in float64, and whether partial inputs get addends of mixed sign.
    exact: Collection[str] = ()
    noisy_partials: bool = False
    progress: Progress = Progress()

    def tile(self, array: ArrayLike, layout: Spec, rank: int | None) -> Array:
        """The rank's own copy of its part of `array`, in the declared dtype. With no rank, all of it."""
        array = np.asarray(array)
        if array.size == 1 and layout.is_static:
            array = array.reshape(layout.shape)
        dtype = numpy_dtype("float64" if layout.dtype in self.exact else layout.dtype)
        if rank is not None:
            array = array.astype(dtype) if layout.dist and layout.dist.partial_status else array
            array = scatter(array, layout, rank, self.seed if self.noisy_partials else None)
        with np.errstate(all="ignore"):
            return array.astype(dtype, order="C")


def declarations(module: ModuleOp) -> dict[str, Op]:
    return {name_of(op): op for block in all_blocks(module) for op in body_ops(block) if op.definition.declares}


def _check_array(kind: str, name: str, array: Array, op: Op) -> None:
    spec = layout_of(op).plain
    shape = array.shape[1:] if kind == "feed" else array.shape
    fits = len(shape) == spec.ndim and all(want == got or not is_fixed(want) for got, want in zip(shape, spec.shape))
    is_scalar = spec.is_static and spec.size == 1 and np.prod(shape) == 1 and is_variable(op)
    if not (fits or is_scalar) or (kind == "feed" and not array.ndim):
        wanted = ["micro-batches", *spec.shape] if kind == "feed" else spec.shape
        raise PirError(
            f"the {kind} '{name}' has shape {list(array.shape)}, but the program declares {list(spec.shape)}"
            + (" for each micro-batch" if kind == "feed" else ""),
            op,
            f"give an array of shape [{', '.join(map(str, wanted))}]",
        )
    target = numpy_dtype(spec.dtype)
    if target.kind == "c" or (spec.is_float and (array.dtype.kind in "biu" or is_float(array.dtype))):
        return
    if array.dtype.kind not in "biu":
        raise PirError(
            f"the {kind} '{name}' holds {array.dtype}, but the program declares {spec.dtype}",
            op,
            f"give {spec.dtype}",
        )
    if array.dtype != target and not np.array_equal(array.astype(target), array):
        raise PirError(f"the {kind} '{name}' holds {array.dtype} values that do not fit the declared {spec.dtype}", op)


def _check_names(module: ModuleOp, params: Collection[str], feeds: Collection[str]) -> None:
    declared = declarations(module)
    for block in main_blocks(module):
        is_set = startup_setters(block)
        for op in (op for op in body_ops(block) if op.definition.declares and name_of(op) not in feeds):
            name = name_of(op)
            if not is_variable(op):
                raise PirError(
                    f"the program needs the feed '{name}', which the feeds lack", op, _among(name, feeds, "--feeds")
                )
            if name not in params and name not in is_set:
                message = f"the program needs '{name}', which neither the parameters nor a startup program give"
                raise PirError(message, op, _among(name, params, "--params or --startup"))
    left_out = [name for name, op in declared.items() if is_weight(op) and name not in params and name not in feeds]
    unused = [name for name in params if name not in declared or not is_variable(declared[name])]
    if unused and left_out:
        message = f"the parameters hold '{unused[0]}', which the program lacks, and lack its '{left_out[0]}'"
        raise PirError(message, declared[left_out[0]], nearest(unused[0], left_out))
    if params and left_out:
        warn(f"{len(left_out)} parameters, such as '{left_out[0]}', are not given and keep what startup sets")
    for name in [*unused, *(name for name in feeds if name not in declared)][:3]:
        warn(f"the program has no use for '{name}'", hint=nearest(name, declared))


def _among(name: str, given: Collection[str], flag: str) -> str:
    return f"of those given, {nearest(name, given)}" if given else f"give it with {flag}"


def _as_array(kind: str, name: str, given: ArrayLike, op: Op | None) -> Array:
    try:
        return np.asarray(given)
    except ValueError:
        hint = "pad them to one shape, or run them one at a time"
        raise PirError(f"the {kind} '{name}' is ragged: its parts differ in shape", op, hint) from None


def _saved_number(params: Mapping[str, ArrayLike], name: str) -> int:
    if name not in params:
        return 0
    array = _as_array("parameter", name, params[name], None)
    if array.size != 1 or array.dtype.kind not in "iu" or (array.item() < 0 and name != "@seed"):
        raise PirError(f"'{name}' should be one whole number, as pir-run --state writes it")
    return array.item()


def _by_first_names(declared: Mapping[str, Op], params: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
    """A tied weight may be given under any of its names."""
    first = {alias: name for name, op in declared.items() for alias in op.attr("aliases", ()) if alias in params}
    if not first:
        return params
    return {first[name]: params[name] for name in first} | {name: params[name] for name in params if name not in first}


def checked_inputs(
    module: ModuleOp,
    params: Mapping[str, ArrayLike],
    feeds: Mapping[str, ArrayLike],
    steps: int | None,
    seed: int | None,
) -> Inputs:
    """`steps` counts micro-batches. By default it is what the feeds hold. `params` may be a saved state."""
    declared = declarations(module)
    params = _by_first_names(declared, params)
    saved_seed, *progress = (_saved_number(params, name) for name in RUN_STATE)
    outputs = {name_of(op) for block in main_blocks(module) for op in body_ops(block) if op.definition.publishes}
    variables = {name for name, op in declared.items() if is_variable(op)}
    _check_names(
        module, dict.fromkeys(name for name in params if name in variables or name not in (*outputs, *RUN_STATE)), feeds
    )
    for name in filter(variables.__contains__, params):
        _check_array("parameter", name, _as_array("parameter", name, params[name], declared[name]), declared[name])
    arrays = {name: _as_array("feed", name, feeds[name], declared[name]) for name in feeds if name in declared}
    for name, array in arrays.items():
        _check_array("feed", name, array, declared[name])
    counts = {len(array): name for name, array in arrays.items()}
    if len(counts) > 1:
        listing = " and ".join(f"'{name}' has {count}" for count, name in counts.items())
        raise PirError(f"the feeds differ in their number of micro-batches: {listing}", declared[counts[min(counts)]])
    available = next(iter(counts), None)
    if available == 0 or (steps is not None and available is not None and steps > available):
        raise PirError(f"the feeds hold {available} micro-batches, but {steps or 1} are to be run")
    count, seed = steps or available or 1, saved_seed if seed is None else seed
    return Inputs(cast("Mapping[str, Array]", params), arrays, count, seed, progress=Progress(*progress))
