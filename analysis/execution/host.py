"""Which ops of a dense program a compiler can take whole, and which need the host. Their definitions say so."""

from __future__ import annotations

from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, ops_of, producer
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FullIntArrayOp
from ...dialects.pir import TiledOp
from ...dialects.pir.module import inside


def _reads_a_setting_back(op: Op) -> bool:
    """Whether one of its settings is a tensor whose value the host has to fetch."""
    call = call_of(op)
    for _, port in op.definition.settings:
        setting = op.operand(port.name)
        if setting is None or call.arguments[port.name] is not NotConstant:
            continue
        # An array of a rank's offsets is no constant, but the host knows it.
        if not isinstance(producer(setting), FullIntArrayOp) and not op.definition.reads_on_device(call, port.name):
            return True
    return False


def needs_host(op: Op) -> bool:
    """A CUDA graph cannot repeat such an op."""
    if isinstance(op, TiledOp):
        return any(map(needs_host, ops_of(inside(op))))
    return bool(op.regions) or op.definition.needs_host(call_of(op)) or _reads_a_setting_back(op)


def is_pure(op: Op) -> bool:
    return not op.regions and op.definition.is_pure(call_of(op)) and not _reads_a_setting_back(op)
