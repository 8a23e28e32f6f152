"""Spells a few ops in simpler ones, in copies of both programs, and recognises indexing of a split dimension."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...dialects import pd_op
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, plain_of, producer, replace_uses, spec_of
from ...dialects.pd_op import (
    AddOp,
    CheckFiniteAndUnscaleInplaceOp,
    ExpOp,
    GreaterThanOp,
    LessThanOp,
    LogicalAndOp,
    MatmulGradOp,
    MultiplyOp,
    PadOp,
    PutAlongAxisOp,
    SeedOp,
    SubtractOp,
    SumOp,
    TakeAlongAxisOp,
    WhereOp,
)
from ...dialects.pir import NullOp
from ...dialects.pir.module import all_blocks, body_ops, clone_module, nested_blocks, programs_of, random_ids, set_body
from ...transforms.editing.fitting import without_loops_and_transfers
from ...transforms.editing.formulas import expand_formulas, runs_in_paddle, runs_in_torch
from .components import Mismatch
from .experts import without_kept_products
from .float8 import without_transposed_weights
from .forms import fill_of
from .joining import follows_at_once, unjoined
from .relations import ensure
from .trust import round_constants

# Marks an `isfinite` that stands for the check of loss scaling.
OVERFLOW_CHECK = "overflow_check"


def _updating_the_master(b: Emitter, op: Op, is_used: bool) -> Sequence[SSAValue | None]:
    """The master is what is updated, and the weight is its copy."""
    index, operands, master = op.definition.operand_index, list(op.operand_values), op.operand("master_param")
    op.set_attr("multi_precision", None)
    if master is None or not is_used:
        return ()
    operands[0], operands[index["master_param"]] = master, b.operand(op.definition.operands[0], None)
    written = (index[op.definition.inplace[port.name]] for port in op.definition.results)
    b.raw(op.name, operands, [kind_of(operands[i]) if i < len(operands) else None for i in written], op.attributes)
    b.assign_out_(b.cast(master, dtype=spec_of(op.operand_values[0]).dtype), op.operand_values[0])
    return [op.operand(op.definition.inplace[port.name]) for port in op.definition.results]


def _unscaled(b: Emitter, op: Op) -> Sequence[SSAValue | None]:
    members, scale = producer(op.operand_values[0]).operand_values, b.reshape(op.operand_values[1], [])
    flags = [b.reshape(b.any(b.logical_not(b.isfinite(member, **{OVERFLOW_CHECK: True}))), [1]) for member in members]
    for member in members:
        b.assign_out_(b.divide(member, b.as_dtype(scale, spec_of(member).dtype)), member)
    return [op.operand_values[0], b.add_n(flags) if flags else b.constant(0, "bool", (1,))]


def _zeroed(b: Emitter, op: Op) -> Sequence[SSAValue | None]:
    overflowed = b.reshape(op.operand_values[1], [])
    for member in producer(op.operand_values[0]).operand_values:
        b.assign_out_(b.where(overflowed, b.zeros_like(member), member), member)
    b.raw(op.name, [b.combine([]), *op.operand_values[1:]], [(), *map(kind_of, op.results[1:])], op.attributes)
    return [op.operand(name) for name in op.definition.inplace.values()]


def _simpler(b: Emitter, op: Op) -> Sequence[SSAValue | None]:
    if op.definition.is_optimizer and "master_param" in op.definition.operand_index:
        return _updating_the_master(b, op, op.flag("multi_precision"))
    if op.definition.spans_meshes and producer(op.operand_values[0]).definition.packs:
        return (_unscaled if isinstance(op, CheckFiniteAndUnscaleInplaceOp) else _zeroed)(b, op)
    if op.name in ("pd_op.shape", "pd_op.shape64") and (spec := spec_of(op.operand_values[0])).is_known:
        return [b.assign_value(shape=(spec.ndim,), dtype=spec_of(op.results[0]).dtype, values=spec.shape)]
    return ()


def _made_by(value: SSAValue | None, kind: type[Op], reader: Op | None = None) -> Sequence[SSAValue]:
    """The operands, if nothing writes over any of these values. Up to `reader`, it is enough that nothing writes."""
    op = value and producer(value)
    if not isinstance(op, kind) or any(map(is_overwritten, op.results)):
        raise Mismatch
    ensure(
        not any(map(is_overwritten, op.operand_values)) or (reader and follows_at_once(op, reader, op.operand_values))
    )
    return op.operand_values


def _filled(value: SSAValue) -> Any:
    ensure(not is_overwritten(value))
    return fill_of(producer(value))


class _Window(NamedTuple):
    """Indices into `size` items, of which the rank holds `held` from `start` on."""

    indices: SSAValue
    size: int
    start: Any
    held: int
    is_own: SSAValue


def _window(chosen: SSAValue, is_spare: bool = False) -> _Window:
    """Of `where(0 <= i - start < count, i - start, other)`, in which a negative `i` counts from the end."""
    is_own, places, other = _made_by(chosen, WhereOp)
    above, below = _made_by(is_own, LogicalAndOp)
    (first, lowest), (second, count) = _made_by(above, GreaterThanOp), _made_by(below, LessThanOp)
    wrapped, start = _made_by(places, SubtractOp)
    is_negative, added, indices = _made_by(wrapped, WhereOp)
    (tested, zero), (summed, size) = _made_by(is_negative, LessThanOp), _made_by(added, AddOp)
    ensure(first is second is places and tested is summed is indices and (_filled(lowest), _filled(zero)) == (-1, 0))
    ensure(_filled(other) == (_filled(count) if is_spare else 0) and _filled(start) is not None)
    return _Window(indices, _filled(size), _filled(start), _filled(count), is_own)


def _on_a_tile(b: Emitter, op: Op) -> tuple[SSAValue, _Window]:
    """The op that these ones make up, were it to skip the indices outside its tile."""
    if isinstance(op, WhereOp):
        arr, chosen = _made_by(op.x, TakeAlongAxisOp, op)
        window, axis = _window(chosen), producer(op.x).attr("axis")
        ensure(op.condition is window.is_own and _filled(op.y) == 0 and spec_of(arr).shape[axis] == window.held)
        return b.take_along_axis(arr, window.indices, axis=axis), window
    if isinstance(op, PutAlongAxisOp):
        window, (is_own, grad, zero) = _window(op.indices), _made_by(op.values, WhereOp)
        ensure(
            is_own is window.is_own and _filled(zero) == _filled(op.arr) == 0 and op.reduce == "add" and op.include_self
        )
        ensure(spec_of(op.arr).shape[op.axis] == window.held)
        return b.take_along_axis_grad(op.arr, window.indices, grad, axis=op.axis), window
    longer, chosen, values = _made_by(op.operand_values[0], PutAlongAxisOp, op)
    put, c = call_of(producer(op.operand_values[0])), call_of(op)
    window, arr = _window(chosen, True), _made_by(longer, PadOp, op)[0]
    ensure(producer(longer).attr("paddings") == tuple(int(i == 2 * put.axis + 1) for i in range(2 * spec_of(arr).ndim)))
    ensure((c.axes, c.arguments["starts"]) == ((put.axis,), (0,)) and plain_of(op.results[0]) is plain_of(arr))
    ensure(spec_of(arr).shape[put.axis] == window.held)
    return b.put_along_axis(
        arr, window.indices, values, axis=put.axis, reduce=put.reduce, include_self=put.include_self
    ), window


def _shifted_anew(b: Emitter, op: MultiplyOp) -> SSAValue:
    """`sum(exp(x - a)) * exp(a - b)` is `sum(exp(x - b))`, where `a` and `b` have one number for each row."""
    (powers, _), (step,) = _made_by(op.x, SumOp), _made_by(op.y, ExpOp)
    (x, old), (same, new) = _made_by(_made_by(powers, ExpOp)[0], SubtractOp), _made_by(step, SubtractOp)
    ensure(old is same and call_of(producer(op.x)).arguments["axis"] == (-1,))
    ensure({spec_of(value).shape for value in (old, new, op.x)} == {(*spec_of(x).shape[:-1], 1)})
    return b.sum(b.exp(b.subtract(x, new)), [-1], keepdim=True)


def _seed_op(op: Op) -> Op | None:
    seed = op.operand("seed_tensor") if "seed_tensor" in op.definition.operand_index else None
    maker = seed and producer(seed)
    while maker and maker.definition.is_reshard and not is_overwritten(maker.results[0]):
        maker = producer(maker.operand_values[0])
    return maker if isinstance(maker, SeedOp) and not maker.seed and not is_overwritten(maker.results[0]) else None


def rewritten(module: ModuleOp, is_rounded: bool = False) -> tuple[ModuleOp, dict[Op, tuple[Any, int]]]:
    """The copy, and for each indexing op that works on a tile, where that starts and the size of the whole."""
    module, windows = clone_module(module), dict[Op, tuple[Any, int]]()
    if is_rounded:
        round_constants(module)
    for op, number in random_ids(module).items() if not programs_of(module) else ():
        op.set_attr("rng_id", number)
    for block in all_blocks(module):
        without_loops_and_transfers(block)
        without_kept_products(block)
        without_transposed_weights(block)
        expand_formulas(block, lambda definition: runs_in_paddle(definition) and runs_in_torch(definition))
    for block in [own for top in all_blocks(module) for own in (top, *nested_blocks(body_ops(top)))]:
        ops: list[Op] = []
        for op in body_ops(block):
            op.set_attr(OVERFLOW_CHECK, None)
            if op.definition.may_be_random and (seed := _seed_op(op)):
                # A seed op yields the key that a random op of its number would use.
                op.set_attr("rng_id", seed.attr("rng_id"))
                null = NullOp.make([], [None], {})
                op.set_operand(op.definition.operand_index["seed_tensor"], null.results[0])
                ops.append(null)
            b, values = Emitter(), ()
            if op.definition.may_write or op.name.startswith("pd_op.shape"):
                values = _simpler(b.like(op), op)
            elif isinstance(op, WhereOp | PutAlongAxisOp | pd_op.SliceOp) and programs_of(module):
                with suppress(Mismatch):
                    value, window = _on_a_tile(b.like(op), op)
                    values, windows[producer(value)] = [value], (window.start, window.size)
            elif isinstance(op, MultiplyOp):
                with suppress(Mismatch):
                    values = [_shifted_anew(b.like(op), op)]
            elif isinstance(op, pd_op.SplitOp | MatmulGradOp):
                with suppress(Mismatch):
                    values = [unjoined(b.like(op), op)]
            for old, new in zip(op.results, values):
                replace_uses(old, new or old)
            ops += b.ops if values else [op]
            if values:
                op.discard()
        set_body(block, ops)
    return module, windows
