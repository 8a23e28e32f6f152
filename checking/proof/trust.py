"""What a proof has to take on trust in one pair of programs."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, position_of
from ...dialects.pd_op import UpdateLossScalingInplaceOp
from ...dialects.pir.module import all_ops
from ...kernels.dispatch import can_run, needs_kernel
from .forms import require_rule

_OURS = __name__.partition(".")[0] + "."


def is_from_paddles_text(module: ModuleOp) -> bool:
    at = next(filter(None, map(position_of, all_ops(module))), None)
    return bool(at and at.file.endswith((".pir", ".log", ".txt")))


def _in_six_digits(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_six_digits, value))
    if not isinstance(value, float) or not abs(value) < 1e300 or (value % 1 == 0 and abs(value) < 1 << 53):
        return value
    short = float(f"{value:.6g}")
    simple = float(Fraction(short).limit_denominator(1 << 10))
    return simple if f"{simple:.6g}" == f"{short:.6g}" else short


def round_constants(module: ModuleOp) -> None:
    """To the six digits of Paddle's text."""
    for op in all_ops(module):
        for name in op.definition.attrs.keys() & op.attributes.keys():
            if (short := _in_six_digits(op.attr(name))) != op.attr(name):
                op.set_attr(name, short)


def refuse_what_cannot_run(lowered: ModuleOp) -> None:
    for op in all_ops(lowered):
        if needs_kernel(op):
            require_rule(op)
            if op.definition.is_known and not can_run(op.definition):
                raise PirError(f"{op.name} has no kernel, so the program cannot run", op)


def trusted(source: ModuleOp, lowered: ModuleOp, is_rounded: bool) -> str:
    definitions = {op.definition.forward or op.definition.pure_form or op.definition for op in all_ops(source)}
    foreign = sorted(
        d.name
        for d in definitions
        if not d.is_known or not type(d).rule.__module__.startswith(_OURS) or not type(d).__module__.startswith(_OURS)
    )
    found = [f"the sharding rule of {name}" for name in foreign]
    scales = [any(isinstance(op, UpdateLossScalingInplaceOp) for op in all_ops(one)) for one in (source, lowered)]
    found += ["that no gradient overflows in 16 bits, which would skip an update"] if scales == [False, True] else []
    found += ["that constants are equal if they agree in the six digits of Paddle's text"] if is_rounded else []
    return f"; it trusts {', and '.join(found)}" if found else ""
