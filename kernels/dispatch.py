"""Registers kernels, and calls them the way an op's definition describes."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
from xdsl.ir import SSAValue

from ..core.caching import bounded_cache
from ..core.diagnostics import PirError
from ..dialects.dist import DistReshapeOp
from ..dialects.dist.tensors import DYNAMIC, LOW, Spec
from ..dialects.dist.tiles import resolved
from ..dialects.opdef.calls import call_of, setting_from
from ..dialects.opdef.definition import emit_formula, has_formula
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, plain_of
from ..dialects.opdef.schema import OpSchema
from ..dialects.pd_op import DataOp, IfOp, WhileOp
from ..dialects.pir import TiledOp, YieldOp
from .dtypes import Array, numpy_dtype, widened
from .random import Random, key_for
from .torch_kernels import on_arrays

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)
_KERNELS: dict[str, Kernel] = {}


def kernel(*names: str) -> Callable[[K], K]:
    """Registers a function as the kernel of the named ops. A name without a dialect is one of `pd_op`.

    The function's parameters pick, by name, from the op's operands, settings and attributes, `attrs` (all attributes),
    `results` (the result `Spec`s, None where one is null) and `random` (a `Random`). 16-bit floats arrive as float32,
    and results are cast to their declared dtype. It returns a tuple if the op has several results. It never writes to
    an operand: for an in-place op it returns the new content.
    """

    def register(function: K) -> K:
        _KERNELS.update({name if "." in name else f"pd_op.{name}": function for name in names})
        return function

    return register


@cache
def _load_kernels() -> None:
    users = dict(_KERNELS)
    importlib.import_module(f"{__package__}.ops")
    _KERNELS.update(users)


def kernel_for(definition: OpSchema) -> Kernel | None:
    _load_kernels()
    own = _KERNELS.get(definition.name) or _KERNELS.get((definition.pure_form or definition).name)
    return own or (None if has_formula(definition) else on_arrays(definition))


def can_run(definition: OpSchema) -> bool:
    return bool(kernel_for(definition)) or has_formula(definition)


def needs_kernel(op: Op) -> bool:
    definition = op.definition
    is_special = definition.declares or definition.publishes or definition.is_reshard or definition.communicates
    is_cast = definition.is_tile_cast or definition.cuts_mesh or isinstance(op, DistReshapeOp)
    is_structure = definition.is_plumbing or isinstance(op, IfOp | WhileOp | YieldOp | TiledOp)
    return not (is_special or is_cast or is_structure or definition.moves_to)


@bounded_cache
def _parameters(function: Kernel) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


class BoundKernel:
    """An op's kernel, ready to be called on operand values."""

    def __init__(self, op: Op, op_id: int = 0, exact: Collection[str] = ()) -> None:
        """Results of the dtypes in `exact` are kept in float64."""
        self.function = kernel_for(op.definition)
        if self.function is None and not has_formula(op.definition):
            raise PirError(f"{op.name} has no kernel, so it cannot be run", op, "register one with pir_opt.api.kernel")
        self.op, self.op_id, self.call, self.exact = op, op_id, call_of(op), exact

    def __call__(self, operands: Sequence[Any], rank: int = 0, seed: int = 0, step: int = 0) -> list[Any]:
        """Takes and returns an array, a list of arrays or None for each operand and result."""
        results = self.call.results or []
        try:
            with np.errstate(all="ignore"):
                outputs = self.unchecked(operands, rank, seed, step)
                return [
                    _conformed(*pair, self.exact) for pair in zip([outputs] if len(results) == 1 else outputs, results)
                ]
        except PirError as error:
            raise PirError(f"{self.op.attr('cause', self.op.name)}: {error.message}", self.op, error.hint) from None
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise PirError(f"{self.op.name} failed: {error}", self.op) from None

    def unchecked(self, operands: Sequence[Any], rank: int = 0, seed: int = 0, step: int = 0) -> Any:
        """What the function returns, whatever the op's result types."""
        if self.function is None:
            return self._by_formula(operands, rank, seed, step)
        names = _parameters(self.function)
        return self.function(**{name: self._argument(name, operands, rank, seed, step) for name in names})

    @cached_property
    def _formula(self) -> tuple[Sequence[SSAValue], list[Op | BoundKernel], list[SSAValue | None]]:
        """Its operands, its ops and its results. It reads stand-ins, so that the program's values get no new users."""
        b = Emitter().like(self.op)
        operands = [DataOp.make([], [plain_of(value)], {}).results[0] for value in self.op.operand_values]
        results = emit_formula(b, self.op, operands)
        # As in a kernel, only the results are rounded to 16 bits.
        exact = {*self.exact, *LOW}
        steps = [op if op.definition.is_plumbing else BoundKernel(op, self.op_id, exact) for op in b.ops]
        return operands, steps, results

    def _by_formula(self, operands: Sequence[Any], rank: int, seed: int, step: int) -> Any:
        stand_ins, steps, results = self._formula
        values: dict[SSAValue | None, Any] = {None: None, **dict(zip(stand_ins, operands))}
        run_ops(steps, values, rank, seed, step)
        return values[results[0]] if len(results) == 1 else [values[result] for result in results]

    def _as_computed(self, kind: Any) -> Any:
        return kind.with_dtype("float64") if isinstance(kind, Spec) and kind.dtype in self.exact else kind

    def _argument(self, name: str, operands: Sequence[Any], rank: int, seed: int, step: int) -> Any:
        definition = self.op.definition
        index = definition.operand_index.get(name)
        if index is not None:
            value = operands[index] if index < len(operands) else None
            if value is None:
                return None
            port = definition.operands[index]
            if port.is_setting:
                parts = value if isinstance(value, list) else [value]
                return setting_from(port, [element for part in parts for element in widened(part).ravel().tolist()])
            return list(map(widened, value)) if isinstance(value, list) else widened(value)
        if name == "attrs" and name not in definition.attrs:
            return {key: resolved(self.call.arguments[key], rank) for key in definition.attrs}
        if name == "results":
            return [self._as_computed(kind) for kind in self.call.results or ()]
        if name == "dtype" and self.call.arguments[name] in self.exact:
            return "float64"
        if name == "random":
            offset = resolved(self.op.attr("rng_offset"), rank)
            return Random(key_for(seed, self.op_id, step), self.op.attr("rng_shape"), offset)
        return resolved(self.call.arguments[name], rank)


def run_ops(ops: Sequence[Op | BoundKernel], values: dict[Any, Any], rank: int, seed: int = 0, step: int = 0) -> None:
    """Adds their results to `values`. The plumbing has no kernels."""
    for one in ops:
        op = one if isinstance(one, Op) else one.op
        inputs = [values[value] for value in op.operand_values]
        if isinstance(one, BoundKernel):
            results = one(inputs, rank, seed, step)
        elif op.definition.unpacks:
            results = inputs[0]
        else:
            results = [inputs or None]
        values.update(zip(op.results, results))
        for result, operand in op.definition.aliased_operands.items():
            values[op.operand_values[operand]] = results[result]


def _conformed(output: Any, spec: Spec | tuple[Spec, ...] | None, exact: Collection[str]) -> Array | list[Any] | None:
    if spec is None:
        return None
    if isinstance(spec, tuple):
        return [_conformed(*pair, exact) for pair in zip(output, spec)]
    array = np.asarray(output).astype(numpy_dtype("float64" if spec.dtype in exact else spec.dtype), copy=False)
    if array.shape != spec.shape and not (
        array.ndim == spec.ndim and all(want in (got, DYNAMIC) for got, want in zip(array.shape, spec.shape))
    ):
        raise PirError(f"it yields shape {list(array.shape)}, but its result is declared as {spec}")
    return array
