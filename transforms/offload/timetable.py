"""Cuts a step into sections, between which transfers start and end, and says in which a tensor is needed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.execution.order import Execution
from ...analysis.execution.runs import Layers, Run
from ...analysis.layers import OUTSIDE, layer_names
from ...analysis.training import content_inputs, maker_of, readers_of, tensors_read
from ...core.sizes import example
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pd_op import CastOp, SquaredL2NormOp
from ...dialects.pir import TiledOp, WaitOp
from ...dialects.pir.module import is_weight

# A tensor takes one section to leave and one to come back, so it frees nothing unless its uses are this far apart.
LEAST_GAP = 3
# Three sections of the update are on the device at once, so a larger layer is updated in several.
_BYTES_IN_A_SECTION = 4 << 30


def bytes_in(value: SSAValue) -> int:
    return abs(example(spec_of(value).nbytes))


class Section(NamedTuple):
    job: str
    ops: Sequence[Op]


def _is_heavy(op: Op) -> bool:
    return op.definition.is_product or op.definition.is_optimizer or isinstance(op, SquaredL2NormOp | TiledOp)


def _ends_in_the_update(ops: Sequence[Op]) -> list[Op]:
    """The sections are nearly equal, since one travels to the host while another comes from there."""
    updates = [op for op in ops if op.definition.is_optimizer]
    totals = list(accumulate(sum(map(bytes_in, content_inputs(op))) for op in updates))
    count = math.ceil(max(totals, default=0) / _BYTES_IN_A_SECTION)
    ends: list[Op] = []
    for number in range(1, count):
        distances = [abs(total - number * totals[-1] / count) for total in totals]
        ends.append(updates[distances.index(min(distances))])
    return ends


def _cut(run: Run) -> Iterator[list[Op]]:
    """A layer's forward or backward pass stays in one piece, so that it is compiled as one."""
    ends = set(_ends_in_the_update(run.ops))
    if run.layer == OUTSIDE:
        ends = set(filter(_is_heavy, run.ops))
    ops: list[Op] = []
    for op in run.ops:
        ops.append(op)
        if op in ends or op is run.ops[-1]:
            yield ops
            ops = []


def _computes(ops: Sequence[Op]) -> bool:
    return any(op.operand_values and not (op.definition.strides or op.definition.views) for op in ops)


class Stay(NamedTuple):
    """Neighbouring sections in which a tensor is on the device, and the ops that read it there."""

    first: int
    last: int
    readers: list[Op]


class Tensor(NamedTuple):
    value: SSAValue
    # Its views that can be made again from a copy, each with what it is a view of.
    views: dict[SSAValue, SSAValue]
    stays: list[Stay]


class Timetable:
    def __init__(self, execution: Execution) -> None:
        """The program is in normal form."""
        self.execution = execution
        self.layers = Layers.of_main(execution.ops, layer_names(execution.ops))
        self.sections: list[Section] = []
        for job in dict.fromkeys(job.name for job in execution.jobs_for()):
            for run in self.layers.runs(execution.parts[job]):
                for ops in _cut(run):
                    self._add(job, ops)
        self.section_of = {op: index for index, section in enumerate(self.sections) for op in section.ops}

    def _add(self, job: str, ops: list[Op]) -> None:
        """A section must take some time, or it would hide no transfer."""
        if self.sections and self.sections[-1].job == job and not _computes(self.sections[-1].ops):
            ops = [*self.sections.pop().ops, *ops]
        self.sections.append(Section(job, ops))

    def neighbour(self, index: int, step: int) -> int:
        """That section itself where its job ends, since the jobs of other micro-batches may run in between."""
        other = index + step
        if 0 <= other < len(self.sections) and self.sections[other].job == self.sections[index].job:
            return other
        return index

    @staticmethod
    def is_view(op: Op, result: SSAValue) -> bool:
        """Whether the result is as good as a view, since it costs next to nothing to make again."""
        definition = op.definition
        if definition.has_lists or definition.inplace or not spec_of(result) or len(tensors_read(op)) != 1:
            return False
        (source,) = tensors_read(op)
        if is_overwritten(result):
            return False
        if isinstance(op, CastOp):
            return is_weight(maker_of(source))
        if definition.strides == "passed":
            return spec_of(result) is spec_of(source)
        return definition.strides is not None

    def _views(self, value: SSAValue, is_variable: bool) -> dict[SSAValue, SSAValue]:
        views: dict[SSAValue, SSAValue] = {}
        for op in readers_of(value):
            # The update may change a variable between such a view and its readers.
            if op not in self.section_of or value not in content_inputs(op) or (is_variable and op.role == "optimize"):
                continue
            for result in op.results:
                if self.is_view(op, result):
                    views |= {result: value} | self._views(result, is_variable)
        return views

    def tensor(self, value: SSAValue) -> Tensor:
        is_variable = value in self.execution.variables
        views = self._views(value, is_variable)
        readers = {op for name in (value, *views) for op in readers_of(name) if name in content_inputs(op)}
        stays: list[Stay] = []
        if not is_variable:
            made = self.section_of[maker_of(value)]
            stays.append(Stay(made, made, []))
        for op in sorted(readers, key=lambda op: (self.section_of[op], isinstance(op, WaitOp))):
            index = self.section_of[op]
            if not stays or self._is_apart(stays[-1].last, op, is_variable):
                stays.append(Stay(index, index, []))
            stays[-1] = stays[-1]._replace(last=index)
            stays[-1].readers.append(op)
        return Tensor(value, views, stays)

    def _is_apart(self, last: int, op: Op, is_variable: bool) -> bool:
        index = self.section_of[op]
        if isinstance(op, WaitOp):
            # Its collective has been reading the tensor all the while.
            return False
        if is_variable and self.sections[last].job != self.sections[index].job:
            return True
        return index - last >= LEAST_GAP
