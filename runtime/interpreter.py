"""Runs one rank's program, or a whole program on one device. It yields wherever it must communicate."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from ..analysis.cost.computing import Computing
from ..analysis.cost.memory import workspace_of
from ..analysis.execution.communication import Event, Rings, events_of, rings_of
from ..analysis.execution.order import Execution, Instruction, read_values
from ..analysis.execution.residency import check_residency
from ..analysis.execution.storage import Buffer
from ..analysis.execution.timeline import UPDATE_JOBS
from ..analysis.sharding.exchange import transfers_to
from ..core.diagnostics import PirError, refuse_ops
from ..dialects import pir
from ..dialects.dist.tensors import Spec
from ..dialects.dist.tiles import as_slices, relative, tile
from ..dialects.opdef.operation import Op, ops_of, spec_of, walk
from ..dialects.pd_op import IfOp, WhileOp
from ..dialects.pir import YieldOp
from ..dialects.pir.cuts import cut_of
from ..dialects.pir.module import dist_attr_of, inputs_of, layout_of, name_of, startup_of
from ..kernels.dispatch import BoundKernel, can_run, needs_kernel
from ..kernels.dtypes import Array, numpy_dtype
from .held_bytes import HeldBytes
from .inputs import Inputs
from .tile_loops import BoundLoop
from .tiling import gather, scatter

# Yields a communication op, its events and the data for each, and is sent what each brings.
Running = Generator[tuple[Op, Sequence[Event], Sequence[Any]], Sequence[Any], None]
Values = dict[Buffer, Any]
# For checks: sees the operands of an op with a kernel, and returns those that it is to get.
OperandHook = Callable[["InterpretedRank", Op, list[Any]], list[Any]]


class InterpretedProgram:
    """What the ranks that share a program share of running it."""

    def __init__(self, block: Block, random_ids: dict[Op, int], inputs: Inputs) -> None:
        startup, holder = startup_of(block), block.parent_op()
        self.main, self.startup = Execution(block), startup and Execution(startup)
        computing = Computing(self.main)
        self.views = computing.views
        self.workspaces = {op: workspace_of(op, computing) for op in self.main.ops}
        self.rings: Rings = rings_of(holder) if isinstance(holder, Op) else {}
        ops = list(walk([*(self.startup.ops if self.startup else ()), *self.main.ops]))
        lacking = [op for op in ops if needs_kernel(op) and not can_run(op.definition)]
        refuse_ops(lacking, "no kernel", "register them with pir_opt.api.kernel")
        self.kernels = {op: BoundKernel(op, random_ids.get(op, 0), inputs.exact) for op in ops if needs_kernel(op)}
        self.read = {op: set(read_values(op)) for op in self.kernels}
        loops: list[Op] = [op for op in ops if isinstance(op, pir.TiledOp)]
        self.loops = {op: BoundLoop(op, inputs.exact) for op in loops}
        check_residency(self.main)
        # One name may be declared once for each mesh. Each of those is a variable of its own.
        self.variables: dict[str, dict[Any, Op]] = {}
        self.cells: dict[SSAValue, SSAValue] = {}
        for value, op in self.main.variables.items():
            annotation = dist_attr_of(op)
            key = layout_of(op), None if layout_of(op).dist else annotation and annotation.mesh
            self.cells[value] = self.variables.setdefault(name_of(op), {}).setdefault(key, op).results[0]


def _placeholder(kind: Any) -> Any:
    """Stands for an operand that is read only for its shape."""
    if isinstance(kind, tuple):
        return list(map(_placeholder, kind))
    return kind and np.broadcast_to(np.zeros((), np.float32 if kind.is_float else numpy_dtype(kind.dtype)), kind.shape)


def _size(array: Any) -> int:
    return 0 if array is None else array.nbytes


def _routed(op: pir.AllToAllVOp, events: Sequence[Event], x: Array, ids: Array) -> Generator[Any, Any, Array]:
    rows, flags = events
    if ids.max(initial=0) >= len(rows.members) * op.experts_per_rank:
        raise PirError(f"there is no expert {ids.max()}", op)
    sent = np.stack([ids // op.experts_per_rank == member for member in range(len(rows.members))])
    (received,) = yield op, [flags], [sent.astype(np.uint8)]
    leaving, arriving = (received > 0, sent) if op.returns else (sent, received > 0)
    blocks = np.zeros(rows.spec.shape, x.dtype)
    blocks[leaving] = x if op.returns else np.broadcast_to(x, blocks.shape)[leaving]
    (blocks,) = yield op, [rows], [blocks]
    # Each row comes back from at most one member.
    return blocks.sum(0).astype(x.dtype) if op.returns else blocks[arriving]


class InterpretedRank:
    """With `rank` None, one device runs the whole program on global tensors."""

    def __init__(self, program: InterpretedProgram, rank: int | None, inputs: Inputs) -> None:
        self.program, self.rank, self.inputs = program, rank, inputs
        self.state: Values = {}
        self.outputs: dict[Op, dict[int, Array]] = {}
        self.execution, self.step = program.main, 0
        self.held, self.peak_bytes, self.peak_micro_batches = HeldBytes({}), 0, 0
        self.on_result: Callable[[Op, Sequence[Any]], None] | None = None
        self.on_operands: OperandHook | None = None
        self.on_progress: Callable[[int], None] | None = None

    def run(self) -> Running:
        for name in self.program.variables:
            if name in self.inputs.params:
                self._set_variable(name, self.inputs.params[name])
        if self.program.startup:
            yield from self._run_startup(self.program.startup)
        self.execution = main = self.program.main
        self.held = HeldBytes(self.program.views.owners | dict.fromkeys(self.program.views.lasting))
        self.held.total = sum(spec_of(value).nbytes for value in self.program.views.lasting)
        for cell, array in self.state.items():
            self.held.put(id(self.state), cell, _size(array))
        self.peak_bytes = self.held.total
        # A resumed run may begin in the middle of a step.
        for first in range(-self.inputs.progress.accumulated, self.inputs.micro_batches, main.micro_batches):
            live: dict[int, Values] = {}
            for job, instructions in main.step(range(-first, self.inputs.micro_batches - first)):
                self.step = first + job.micro_batch
                if job.micro_batch not in live or job.name in UPDATE_JOBS:
                    for name in self.inputs.feeds.keys() & self.program.variables.keys():
                        self._set_variable(name, self.inputs.feeds[name][self.step])
                yield from self._run(instructions, live.setdefault(job.micro_batch, {}))
                self.peak_micro_batches = max(self.peak_micro_batches, sum(map(bool, live.values())))
            if self.on_progress:
                self.on_progress(min(first + main.micro_batches, self.inputs.micro_batches))

    def _set_variable(self, name: str, array: Any) -> None:
        for op in self.program.variables[name].values():
            self._put(self.state, op.results[0], self.inputs.tile(array, layout_of(op), self.rank))

    def _put(self, table: Values, buffer: Buffer, array: Any) -> None:
        self.held.put(id(table), buffer, _size(array))
        table[buffer] = array

    def _run_startup(self, startup: Execution) -> Running:
        self.execution = startup
        setters = [op for op in startup.ops if op.definition.publishes]
        # A given parameter takes the place of its initial value for every op that derives something from it.
        given = {startup.storage.of(op.operand_values[0]): op for op in setters if name_of(op) in self.inputs.params}
        values: Values = {}
        instructions = {instruction.op: instruction for _, part in startup.step() for instruction in part}
        for op in startup.ops:
            if op.definition.declares:
                values[op.results[0]] = self._read_variable(op)
            elif op.definition.publishes:
                if name_of(op) not in self.inputs.params:
                    self._initialise(op, self._read(op.operand_values[0], values))
            elif op in instructions:
                replaced = [
                    b
                    for b in startup.storage.flat(read_values(op))
                    if b in given and b not in startup.storage.written_by(op)
                ]
                seen = values | {b: self._given(given[b], values[b]) for b in replaced} if replaced else values
                yield from self._execute(op, seen)
                values.update((b, seen[b]) for b in startup.storage.flat(op.results) if b in seen)
            for buffer in instructions[op].frees if op in instructions else ():
                values.pop(buffer, None)

    def _given(self, setter: Op, initial: Array) -> Array:
        array = np.asarray(self.inputs.params[name_of(setter)])
        layouts = [layout_of(op) for op in self.program.variables.get(name_of(setter), {}).values()]
        layout = setter.attr("layout") or next(iter(layouts), layout_of(setter))
        return self.inputs.tile(array, layout.plain if array.shape == initial.shape else layout, self.rank)

    def _read_variable(self, op: Op) -> Array:
        name = name_of(op)
        if name in self.inputs.params:
            return self.inputs.tile(self.inputs.params[name], layout_of(op), self.rank)
        held = [self.state.get(other.results[0]) for other in self.program.variables.get(name, {}).values()]
        if not held or held[0] is None:
            raise PirError(f"startup reads '{name}' before anything sets it", op, "give it with --params")
        return held[0]

    def _initialise(self, setter: Op, array: Array) -> None:
        for op in self.program.variables.get(name_of(setter), {}).values():
            layout, declared = layout_of(op), spec_of(op.results[0])
            if setter.attr("layout", layout) is not layout:
                continue
            # Paddle's per-rank startup programs still yield global tensors.
            is_global = (
                array.shape == layout.shape and "layout" not in setter.attributes and array.shape != declared.shape
            )
            if not is_global and array.shape != declared.shape and declared.is_static:
                message = (
                    f"startup sets '{name_of(op)}' with shape {list(array.shape)}, but it is declared as {declared}"
                )
                raise PirError(message, setter)
            self._put(
                self.state,
                op.results[0],
                self.inputs.tile(array, layout if is_global else declared.plain, self.rank),
            )

    def _run(self, instructions: Sequence[Instruction], values: Values) -> Running:
        for op, _, frees in instructions:
            yield from self._execute(op, values)
            self.peak_bytes = max(self.peak_bytes, self.held.total + self.program.workspaces.get(op, 0))
            for buffer in frees:
                values.pop(buffer, None)
                self.held.drop(id(values), buffer)

    def _read(self, value: SSAValue, values: Values) -> Any:
        buffer = self.execution.storage.of(value)
        return [self._fetch(b, values) for b in buffer] if type(buffer) is list else self._fetch(buffer, values)

    def _fetch(self, buffer: Any, values: Values) -> Any:
        cell = self.program.cells.get(buffer)
        if cell is not None and cell not in self.state:
            raise PirError(f"'{name_of(buffer.op)}' is read before anything sets it", buffer.op)
        return values.get(buffer) if cell is None else self.state[cell]

    def _write(self, targets: Sequence[SSAValue], arrays: Sequence[Any], values: Values) -> None:
        for target, array in zip(targets, arrays):
            buffer = self.execution.storage.of(target)
            for member, content in zip(buffer, array) if type(buffer) is list else [(buffer, array)]:
                if content is not None:
                    cell = self.program.cells.get(member)
                    self._put(values if cell is None else self.state, member if cell is None else cell, content)

    def _execute(self, op: Op, values: Values) -> Running:
        definition, kernel = op.definition, self.program.kernels.get(op)
        if kernel is not None:
            read = self.program.read[op]
            operands = [self._read(v, values) if v in read else _placeholder(spec_of(v)) for v in op.operand_values]
            operands = self.on_operands(self, op, operands) if self.on_operands else operands
            step = self.inputs.progress.done + self.step if self.execution is self.program.main else 0
            results = kernel(operands, self.rank or 0, self.inputs.seed, step)
        elif definition.declares:
            results = [self.inputs.tile(self.inputs.feeds[name_of(op)][self.step], layout_of(op), self.rank)]
        else:
            results = [self._read(value, values) for value in op.operand_values]
            if definition.publishes:
                self.outputs.setdefault(op, {})[self.step] = results[0]
            elif definition.communicates:
                results = yield from self._communicate(op, *results)
            elif definition.cuts_mesh == "split":
                results = [scatter(results[0], cut_of(op).layout, index).copy() for index in range(len(op.results))]
            elif definition.cuts_mesh:
                results = [gather(op.name, cut_of(op).layout, dict(enumerate(results))).copy()]
            elif isinstance(op, pir.WriteBackInplaceOp):
                results = [results[0].ravel()[:0], results[0]]
            elif op in self.program.loops:
                results = self.program.loops[op]({v: self._read(v, values) for v in inputs_of(op)}, self.rank or 0)
            elif isinstance(op, IfOp | WhileOp):
                results = yield from self._branch(op, results, values)
        self._write(op.results, results, values)
        if self.on_result:
            self.on_result(op, results)

    def _communicate(self, op: Op, x: Any = None, ids: Any = None) -> Generator[Any, Any, list[Any]]:
        if self.rank is None:
            hint = "run the whole lowered program, or the folder with all ranks' programs"
            raise PirError(f"{op.name} needs other ranks, but this is one rank's program", op, hint)
        events = events_of(op, self.rank, self.program.rings)
        if isinstance(op, pir.AllToAllVOp):
            return [(yield from _routed(op, events, x, ids))]
        if not isinstance(op, pir.ExchangeOp):
            return list((yield op, events, [x]))
        src, dst = op.attr("src"), op.attr("dst")

        def part(array: Any, layout: Spec, box: Any) -> Any:
            return array[(*as_slices(relative(box, tile(layout.shape, layout.placed, self.rank or 0))), ...)]

        received = yield op, events, [part(x, src, e.box) if e.kind == "send" else None for e in events]
        if spec_of(op.results[0]) is None:
            return [None]
        result = np.empty(
            spec_of(op.results[0]).shape, "float64" if dst.dtype in self.inputs.exact else numpy_dtype(dst.dtype)
        )
        boxes = [(event.box, array) for event, array in zip(events, received) if event.kind == "recv"]
        boxes += [(t.box, part(x, src, t.box)) for t in transfers_to(src, dst, self.rank) if t.sender == self.rank]
        for box, array in boxes:
            part(result, dst, box)[...] = array
        return [result]

    def _branch(self, op: Op, operands: list[Any], values: Values) -> Generator[Any, Any, list[Any]]:
        if isinstance(op, IfOp):
            regions = op.regions[0 if operands[0].item() else 1 :][:1]
            return (yield from self._region(regions[0].blocks[0], [], values)) if regions and regions[0].blocks else []
        while operands[0].item():
            operands = yield from self._region(op.regions[0].blocks[0], operands[1:], values)
        return operands[1:]

    def _region(self, block: Block, arguments: list[Any], values: Values) -> Generator[Any, Any, list[Any]]:
        self._write(block.args, arguments, values)
        for op in ops_of(block):
            if isinstance(op, YieldOp):
                return [self._read(value, values) for value in op.operand_values]
            if not op.definition.is_plumbing:
                yield from self._execute(op, values)
        return []
