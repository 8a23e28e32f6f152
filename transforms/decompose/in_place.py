"""An in-place op without a definition is the op and a write."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.opdef.buffers import buffer_uses
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, kinds_of, plain_of, producer, replace_uses
from ...formats.paddle.versions import Ports, paddle_ports


def _writes(op: Op, ports: Ports) -> dict[int, SSAValue]:
    """For each result that is an operand's own buffer, that operand."""
    operands = {name: value for name, value in zip(ports.operands, op.operand_values) if kind_of(value)}
    written = ports.written
    if op.name.endswith("_grad_"):
        # The headers do not say. It is the incoming gradient, or else the one operand that has the result's type.
        fitting = [name for name, value in operands.items() if plain_of(value) is plain_of(op.results[0])]
        written = sorted(fitting, key=lambda name: not name.endswith("_grad"))[:1]
    found: dict[int, SSAValue] = {}
    for name in written:
        if name in operands:
            index = 0
            if f"{name}_out" in ports.results:
                index = ports.results.index(f"{name}_out")
            found[index] = operands[name]
    return found


def _is_seen_later(value: SSAValue, op: Op) -> bool:
    maker = producer(value)
    if maker is None or maker.parent is not op.parent:
        return True
    readers = set(buffer_uses(value).readers) - {op}
    if any(isinstance(reader, Op) and reader.definition.publishes for reader in readers):
        return True
    earlier = op.prev_op
    while readers and earlier is not None:
        readers.discard(earlier)
        earlier = earlier.prev_op
    while maker is not None and maker.definition.aliased_operands:
        maker = producer(maker.operand_values[min(maker.definition.aliased_operands.values())])
    return bool(readers) or maker is None or maker.definition.declares is not None


def as_op_and_write(op: Op) -> None:
    """The write is left out where nothing could see it. An op that changes the type of a seen buffer stays."""
    name = op.name.removesuffix("_")
    ports = paddle_ports(op.name)
    pure_ports = paddle_ports(name)
    if ports is None or pure_ports is None or ports.operands != pure_ports.operands:
        return
    if not ports.written and not name.endswith("_grad"):
        return
    writes = {index: value for index, value in _writes(op, ports).items() if _is_seen_later(value, op)}
    if any(plain_of(value) is not plain_of(op.results[index]) for index, value in writes.items()):
        return
    b = Emitter().like(op)
    results: list[SSAValue] = list(b.raw(name, op.operand_values, kinds_of(op.results), op.attributes).results)
    for index, value in writes.items():
        results[index] = b.assign_out_(results[index], value)
    op.put_before(b.ops)
    for old, new in zip(op.results, results):
        replace_uses(old, new)
    op.remove()
