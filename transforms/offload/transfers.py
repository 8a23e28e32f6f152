"""Emits the transfers of the chosen tensors, and has their readers read the copies."""

from __future__ import annotations

from collections import defaultdict

from xdsl.ir import Block, SSAValue

from ...analysis.slots import result_slots
from ...analysis.training import maker_of, tensors_read
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of, walk
from ...dialects.pir.module import body_ops, clone_op, set_body, without_dead_ops
from ..editing.editor import redirect
from ..editing.normal_form import set_normal_body, with_lists
from .timetable import Stay, Tensor, Timetable

# What happens around a section, in this order. The memory of what has left is free before more comes.
_FETCHES, _ARRIVALS, _DEPARTURES, _LEFT = range(4)
_STARTED = {"async_op": True}


class Transfers:
    def __init__(self, timetable: Timetable) -> None:
        self.timetable = timetable
        self.ops: dict[tuple[int, int], list[Op]] = defaultdict(list)
        # The fetches for a job's first section, which go before those for its second.
        self.urgent: dict[int, list[Op]] = defaultdict(list)
        self.offloaded: set[SSAValue] = set()

    def _emitter(self, ops: list[Op], index: int) -> Emitter:
        like = self.timetable.sections[index].ops[-1]
        return Emitter(ops).like(like, struct_name=None, fwd_recompute_id=None, bwd_recompute_id=None)

    def _at(self, index: int, moment: int) -> Emitter:
        return self._emitter(self.ops[index, moment], index)

    def _fetched(self, source: SSAValue, stay: Stay) -> SSAValue:
        start = self.timetable.neighbour(stay.first, -1)
        b = self._at(start, _FETCHES)
        if start == stay.first:
            b = self._emitter(self.urgent[start], start)
        started = b.raw("pir.fetch", [source], [spec_of(source)], _STARTED).results[0]
        return self._at(stay.first, _ARRIVALS).raw("pir.wait", [started], [spec_of(source)]).results[0]

    def _sent(self, name: str, operands: list[SSAValue], after: int) -> SSAValue:
        """The wait keeps the source alive, and the next section hides the transfer."""
        b = self._at(after, _DEPARTURES)
        b.emit(name, *operands, async_op=True)
        started = b.ops[-1].results[0]
        b = self._at(self.timetable.neighbour(after, 1), _LEFT)
        return b.raw("pir.wait", [started, operands[0]], [spec_of(started)]).results[0]

    def _read_from(self, copy: SSAValue, tensor: Tensor, stay: Stay) -> None:
        """The views that an earlier stay has made are made again, of the copy."""
        copies = {tensor.value: copy}

        def again(value: SSAValue) -> SSAValue:
            if value not in copies:
                view = producer(value)
                (source,) = tensors_read(view)
                b = self._at(stay.first, _ARRIVALS)
                clone = clone_op(view, {source: again(tensor.views[value])})
                for name in ("op_role", "job", "chunk_id"):
                    clone.set_attr(name, self.timetable.sections[stay.first].ops[-1].attr(name))
                b.ops.append(clone)
                copies[value] = clone.results[view.results.index(value)]
            return copies[value]

        for user in walk([op for reader in stay.readers for op in with_lists(reader)]):
            for index, value in enumerate(user.operand_values):
                if value is tensor.value or (value in tensor.views and maker_of(value) not in stay.readers):
                    user.set_operand(index, again(value))

    def _add_variable(self, tensor: Tensor) -> None:
        storage = self.timetable.execution.storage
        producer(tensor.value).set_attr("on_host", True)
        for stay in tensor.stays:
            is_written = any(tensor.value in storage.written_by(op) for op in stay.readers)
            copy = self._fetched(tensor.value, stay)
            self._read_from(copy, tensor, stay)
            if is_written:
                self._sent("pir.write_back_", [copy, tensor.value], stay.last)

    def add(self, tensor: Tensor) -> None:
        if tensor.value in self.timetable.execution.variables:
            self._add_variable(tensor)
            return
        self.offloaded.add(tensor.value)
        first, *later = tensor.stays
        on_host = self._sent("pir.offload", [tensor.value], first.first)
        for stay in later:
            self._read_from(self._fetched(on_host, stay), tensor, stay)

    def _copies_of_what_stays(self, op: Op) -> list[Op]:
        """A part that stays would keep the memory of the parts that leave, as in a bucket."""
        b = Emitter().like(op)
        if op.definition.strides and not self.offloaded.isdisjoint(result_slots(op)):
            for part in (part for part in result_slots(op) if part not in self.offloaded and spec_of(part)):
                if len(self.timetable.tensor(part).stays) > 1 and not is_overwritten(part):
                    redirect(part, b.cast(part, dtype=spec_of(part).dtype), lambda _: True)
        return b.ops

    def finish(self, block: Block) -> None:
        """The jobs then stand in the order in which they run."""
        ops = list(self.timetable.execution.variables.values())
        for index, section in enumerate(self.timetable.sections):
            ops += [*self.urgent[index], *self.ops[index, _FETCHES], *self.ops[index, _ARRIVALS]]
            for op in section.ops:
                ops += [op, *self._copies_of_what_stays(op)]
            ops += [*self.ops[index, _DEPARTURES], *self.ops[index, _LEFT]]
        if any(op.definition.moves_to and op.role == "optimize" for op in ops):
            # A reduction that started early would take the transfers before it along.
            for op in ops:
                op.set_attr("starts_early", None)
        set_normal_body(block, ops)
        set_body(block, without_dead_ops(body_ops(block)))
