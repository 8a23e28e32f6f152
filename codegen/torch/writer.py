"""Writes each op of a main or startup program as statements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from xdsl.ir import Block as IrBlock
from xdsl.ir import OpResult, SSAValue

from ...analysis.execution.buckets import Buckets
from ...analysis.execution.fused_collectives import FusedCollective, fused_collectives
from ...analysis.execution.host import is_pure, needs_host
from ...analysis.execution.order import Execution
from ...analysis.execution.runs import Layers, Run, is_models_own
from ...analysis.execution.storage import Buffer, buffer_spec
from ...analysis.execution.views import is_scaled_by_reader, is_view, short_name
from ...analysis.layers import OUTSIDE
from ...core.diagnostics import PirError, require
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.definition import has_formula
from ...dialects.opdef.operation import Op, is_list, ops_of, producer, spec_of, users_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FullIntArrayOp, FullLikeOp, FullOp, IfOp, MatmulGradOp, WhileOp
from ...dialects.pir import TiledOp, WaitOp, YieldOp
from ...dialects.pir.experts import AllToAllV, runs_experts
from ...dialects.pir.module import has_effect, name_of, ranks_of, specs_in
from ...kernels.dispatch import needs_kernel
from .arguments import Arguments, number_in
from .buffers import Buffers
from .communication import lowered_communication, lowered_with_matmul
from .library import operations
from .lowerings import LOWERINGS, InPlace, Lowered
from .persistent import PersistentBuffers
from .plugins import lowered_plugin, plugin_for
from .statements import LayerPart, Statement
from .syntax import (
    Assign,
    Block,
    Code,
    Items,
    Number,
    Temporary,
    call,
    code,
    identifier,
    literal,
    numbered,
    text,
)
from .tables import Tables
from .tiles import loop_statements

# From an op that publishes a value, and the code for that value, to the statements that do so.
Publish = Callable[[Op, Code], list[Code]]
_IN_PLACE = {
    "add_": "{x}.add_({y})",
    "subtract_": "{x}.sub_({y})",
    "multiply_": "{x}.mul_({y})",
    "assign_out_": "{output}.copy_({x})",
}
_IN_PLACE_WITH_A_NUMBER = {"fill_": "{x}.fill_({value})", "increment_": "{x}.add_({value})"}


def _is_inlined(op: Op | None) -> bool:
    """A constant is written out wherever it is read."""
    is_filled = isinstance(op, FullOp | FullLikeOp) and number_in(op.out) is not None
    return op is not None and (is_filled or isinstance(op, FullIntArrayOp)) and not is_overwritten(op.results[0])


def _stem_for(op: Op, buffer: Buffer) -> str:
    """A tensor is named after its module and its op, and after its port if the op has several results."""
    if op.definition.declares:
        return identifier(name_of(op))
    words = [short_name(op).removeprefix("fused_")]
    if isinstance(buffer, OpResult) and len(op.definition.results) > 1:
        words = [words[0].removesuffix("_grad"), op.definition.results[buffer.index].name]
    module = op.attr("struct_name", "").strip("/").rpartition("/")[2]
    if is_models_own(op) and not module[-1:].isdecimal():
        words.insert(0, module)
    return identifier("_".join(words))


class Writer:
    def __init__(
        self,
        program: Op,
        buffers: Buffers,
        persistent: PersistentBuffers,
        layers: Layers,
        tables: Tables,
        random_ids: Mapping[Op, int],
    ) -> None:
        self.program = program
        self.buffers = buffers
        self.persistent = persistent
        self.outers = persistent.outers
        self.layers = layers
        self.tables = tables
        self.random_ids = random_ids
        self.tensors: dict[Buffer, Temporary] = {}
        # The tensors of the current region. To write over any other would change a compiled function's argument.
        self.fresh: set[Buffer] = set()
        self.first_on_host: Op | None = None
        fused = fused_collectives(persistent.buckets.execution.ops)
        # A collective that is one op with its matmul is written where that stands.
        self.fused = {one.matmul: one for one in fused}
        self.absorbed = persistent.buckets.absorbed | {op for one in fused for op in (one.collective, *one.between)}

    def code_for(self, value: SSAValue) -> Any:
        """An expression, or a list of them for a list."""
        buffer = self.buffers.of(value)
        if isinstance(buffer, list):
            return list(map(self._code_for_buffer, buffer))
        return self._code_for_buffer(buffer)

    def _code_for_buffer(self, buffer: Buffer) -> Any:
        if buffer in self.tensors:
            return literal(self.tensors[buffer])
        if isinstance(buffer, SSAValue) and _is_inlined(producer(buffer)) and buffer not in self.persistent:
            return self._lowered(Arguments(producer(buffer), self))
        return self.persistent.code_for(buffer)

    def offset(self, offset: Offset) -> Code:
        values = {rank: offset.at(rank) for rank in ranks_of(self.program)}
        expression = self.tables.per_rank("OFFSETS", values)
        if len(set(values.values())) == 1:
            return expression
        return self.outers.of(expression, "offset")

    def may_overwrite(self, op: Op, value: SSAValue) -> bool:
        is_fresh = self.buffers.owners.get(self.buffers.of(value)) in self.fresh
        if op.definition.inplace or not (is_fresh or op.definition.communicates):
            return False
        return self.buffers.may_overwrite(op, value)

    def is_spent(self, op: Op, value: SSAValue) -> bool:
        return self.buffers.may_overwrite(op, value) or self.persistent.is_spent(op, value)

    def random_id(self, op: Op) -> Number:
        return Number(self.random_ids.get(op, 0))

    def _new_tensor(self, op: Op, buffer: Buffer) -> Temporary:
        if isinstance(buffer, tuple):
            # A member of a list has its layer from the op that unpacks the list.
            packed, index = buffer
            values = [user.results[index] for user in users_of(packed) if len(user.results) > index]
        else:
            values = [buffer]
        layer = next(filter(None, map(self.layers.of_value, values)), OUTSIDE)
        self.tensors[buffer] = Temporary(_stem_for(op, buffer), buffer_spec(buffer), layer)
        return self.tensors[buffer]

    def _lowered(self, a: Arguments) -> Lowered:
        definition = a.op.definition
        if definition.communicates:
            return lowered_communication(a, self.program)
        if plugin := plugin_for(definition):
            return lowered_plugin(a, *plugin)
        lowering = definition.in_torch or LOWERINGS.get(short_name(a.op))
        if lowering is None:
            return a.call(short_name(a.op))
        if isinstance(lowering, str):
            return a.code(lowering)
        return lowering(a)

    def _may_be_compiled(self, op: Op, value: Code) -> bool:
        # A user's kernel may do what a compiler cannot follow.
        if not is_pure(op) or plugin_for(op.definition):
            return False
        # A long list from several layers would make a function that grows with the model.
        has_long_list = op.definition.has_lists and any(isinstance(part, Items) for part in value)
        return not (has_long_list and self.layers.of(op) == OUTSIDE)

    def _statement(
        self, op: Op, value: Code, targets: Sequence[Temporary | None] = (), unpacks: bool = False, is_pure: bool = True
    ) -> Statement:
        if not is_pure:
            self.fresh.clear()
        return Statement.assigning(op, targets, value, unpacks, is_pure)

    def _in_place(self, a: Arguments) -> Statement:
        """For an op whose results are all its operands."""
        op = a.op
        name = op.definition.short_name
        if name in _IN_PLACE:
            value = a.code(_IN_PLACE[name])
        elif name in _IN_PLACE_WITH_A_NUMBER:
            value = a.code(_IN_PLACE_WITH_A_NUMBER[name], value=a.element("value"))
        elif name == "assign_value_" or op.definition.pure_form:
            target = op.operand_values[op.definition.aliased_operands[0]]
            if spec_of(target) is not a.out:
                # The buffer gets another shape or type, so its name is bound anew.
                self.fresh.clear()
                copy = code("({value}).clone()", value=self._lowered(a))
                return Statement(op, [Assign((self.code_for(target),), copy)])
            value = code("{target}.copy_({value})", target=self.code_for(target), value=self._lowered(a))
        else:
            value = self._lowered(a)
        assert isinstance(value, Code)
        return self._statement(op, value, is_pure=self._may_be_compiled(op, value))

    def _assignments(self, op: Op, lowered: Lowered) -> Iterator[Statement]:
        results = [result for index, result in enumerate(op.results) if index not in op.definition.aliased_operands]
        buffers = self.buffers.flat(results)
        if isinstance(lowered, Code):
            targets = [buffer_spec(buffer) and self._new_tensor(op, buffer) for buffer in buffers]
            unpacks = any(map(is_list, results))
            yield self._statement(op, lowered, targets, unpacks, self._may_be_compiled(op, lowered))
            for buffer in filter(buffer_spec, buffers):
                yield from self._settled(op, buffer)
            return
        for buffer, value in zip(buffers, lowered):
            if value is None or not buffer_spec(buffer):
                continue
            if isinstance(value, InPlace):
                yield Statement(op, value, is_pure=True)
            else:
                yield self._statement(
                    op, value, [self._new_tensor(op, buffer)], False, self._may_be_compiled(op, value)
                )
                yield from self._settled(op, buffer)

    def _settled(self, op: Op, buffer: Buffer) -> Iterator[Statement]:
        """What lasts goes to its place, as a gradient into its bucket. A view that a write would change is copied."""
        made = self.tensors[buffer]
        if buffer in self.persistent.lasting and not op.flag("async_op"):
            del self.tensors[buffer]
            yield self._statement(op, code("{place}.copy_({made})", place=self.persistent.code_for(buffer), made=made))
            return
        is_shared = is_view(op)
        if is_shared and self.buffers.needs_copy(op, buffer):
            is_shared = False
            copy = code("{made}.clone(memory_format=torch.contiguous_format)", made=made)
            yield self._statement(op, copy, [self._new_tensor(op, buffer)])
        # The accumulators that hold their sums, and the constants of the program, are not free to be overwritten.
        if buffer not in self.persistent:
            self.buffers.note(op, buffer, is_shared)
            self.fresh.add(buffer)

    def _body(self, block: IrBlock, targets: Sequence[Temporary]) -> tuple[Any, ...]:
        """The statements of a branch or of a loop, which end by giving the targets what it yields."""
        nodes: list[Any] = []
        for op in ops_of(block):
            if isinstance(op, YieldOp):
                nodes += _copied_to(targets, list(map(self.code_for, op.operand_values)))
            else:
                nodes += [node for statement in self._statements(op, None) for node in statement.nodes]
        return tuple(nodes)

    def _control_flow(self, op: IfOp | WhileOp) -> Iterator[Statement]:
        """The results are bound first, so that each branch can assign to them wherever they are kept."""
        results = [self._new_tensor(op, result) for result in op.results]
        for result in results:
            yield self._statement(op, literal(None), [result], is_pure=False)
        operands = list(map(self.code_for, op.operand_values))
        block = op.regions[0].block
        if isinstance(op, WhileOp):
            going_on = Temporary("going_on", None)
            carried = [self._new_tensor(op, argument) for argument in block.args]
            loop = Block(code("while {going_on}", going_on=going_on), self._body(block, [going_on, *carried]))
            nodes = [*_copied_to([going_on, *carried], operands), loop, *_copied_to(results, carried)]
        else:
            nodes = [Block(code("if {condition}", condition=operands[0]), self._body(block, results))]
            if len(op.regions) > 1 and op.regions[1].blocks:
                nodes.append(Block(text("else"), self._body(op.regions[1].block, results)))
        self.fresh.clear()
        yield Statement(op, nodes)

    def _tile(self, execution: Execution, given: Mapping[Buffer, Code]) -> list[Statement]:
        ops = [op for op in execution.ops if not op.definition.declares]
        layers = Layers(ops, {})
        persistent = PersistentBuffers(self.outers, {}, layers, Buckets(execution), given)
        buffers = Buffers(execution.ops, dict.fromkeys(execution.ops, "tile"))
        writer = Writer(self.program, buffers, persistent, layers, self.tables, self.random_ids)
        return [statement for op in ops for statement in writer._statements(op, None)]

    def _tiles(self, op: Op) -> Iterator[Statement]:
        results = [self._new_tensor(op, result) for result in op.results]
        yield from loop_statements(op, self.code_for, results, self._tile)
        self.fresh.clear()
        for result in op.results:
            yield from self._settled(op, result)

    def _with_collective(self, fused: FusedCollective) -> Iterator[Statement]:
        op = fused.matmul
        a = Arguments(op, self)
        value = lowered_with_matmul(a, fused)
        results = [fused.shard]
        if fused.gathers:
            results = [op.results[0], fused.whole]
        yield self._statement(op, value, [self._new_tensor(op, result) for result in results], is_pure=False)
        for result in results:
            yield from self._settled(op, result)
        if isinstance(op, MatmulGradOp):
            _, weight_grad = cast("list[Any]", self._lowered(a))
            yield from self._assignments(op, [None, weight_grad])

    def _transfer(self, op: Op) -> Statement:
        method = op.definition.short_name.removesuffix("_")
        started = call(f"rank.host.{method}", *map(self.code_for, op.operand_values))
        return self._statement(op, started, [self._new_tensor(op, op.results[0])], is_pure=False)

    def _statements(self, op: Op, publish: Publish | None) -> list[Statement]:
        try:
            statements = list(self._statements_of(op, publish))
        except NotConstant as setting:
            raise PirError(f"{op.name} needs '{setting}' to be a constant", op) from None
        except PirError as error:
            raise PirError(f"{op.name} cannot be written in PyTorch: {error.message}", op, error.hint) from None
        if statements and self.first_on_host is None and needs_host(op):
            self.first_on_host = op
        return statements

    def _statements_of(self, op: Op, publish: Publish | None) -> Iterator[Statement]:
        definition = op.definition
        if definition.is_plumbing or _is_inlined(op) or op in self.absorbed:
            return
        if definition.declares:
            if op.results[0] not in self.persistent.variables:
                yield from self._assignments(op, call("rank.feed", numbered(self.tables.key(op, self.program))))
        elif definition.publishes and publish:
            value = self.code_for(op.operand_values[0])
            if self.buffers.is_written(op.operand_values[0]):
                value = code("{value}.clone()", value=value)
            for publishing in publish(op, value):
                yield self._statement(op, publishing, is_pure=False)
        elif isinstance(op, IfOp | WhileOp):
            yield from self._control_flow(op)
        elif isinstance(op, TiledOp):
            yield from self._tiles(op)
        elif definition.moves_to:
            yield self._transfer(op)
        elif isinstance(op, WaitOp):
            waiting = code("{started}.wait()", started=self.code_for(op.x))
            yield self._statement(op, waiting, [self._new_tensor(op, op.x)], is_pure=False)
            if op.x in self.persistent.lasting:
                yield from self._settled(op, op.x)
        elif op in self.fused:
            yield from self._with_collective(self.fused[op])
        elif not definition.views and not is_scaled_by_reader(op):
            is_routed = runs_experts(op) or isinstance(definition, AllToAllV)
            require(is_routed or all(spec.is_known for spec in specs_in(op.results) if spec), "its size is dynamic")
            a = Arguments(op, self)
            if definition.inplace and len(definition.inplace) == len(op.results):
                yield self._in_place(a)
            else:
                yield from self._assignments(op, self._lowered(a))

    def jobs(
        self, jobs: Mapping[str, Sequence[Op]], publish: Publish, conditions: Mapping[Op, str] | None = None
    ) -> dict[str, list[LayerPart]]:
        """The jobs are cut into layers by the code that `--outline-layers` uses, and where `conditions` change."""
        conditions = conditions or {}
        runs: dict[str, list[Run]] = {job: [] for job in jobs}
        for job, ops in jobs.items():
            for run in self.layers.runs([op for op in ops if not _is_inlined(op)]):
                runs[job] += [Run(run.layer, list(alike)) for _, alike in itertools.groupby(run.ops, conditions.get)]
        run_of = {op: run for own in runs.values() for run in own for op in run.ops}
        written: dict[Op, list[Statement]] = {}
        current = None
        # Ops are written in the program's order, since the jobs may be listed in another.
        for op in sorted(run_of, key=self.buffers.position.__getitem__):
            if run_of[op] is not current:
                self.fresh.clear()
                current = run_of[op]
            written[op] = self._statements(op, publish)

        read = {tensor for statements in written.values() for statement in statements for tensor in statement.reads}

        def is_needed(statement: Statement) -> bool:
            """Views are left over where a bucket serves in their place."""
            is_unused = statement.is_pure and statement.makes and read.isdisjoint(statement.makes)
            return not is_unused or has_effect(statement.op)

        parts: dict[str, list[LayerPart]] = {job: [] for job in jobs}
        for job, own in runs.items():
            for run in own:
                # The feeds come first, where they cut no region.
                ordered = sorted(run.ops, key=lambda op: not op.definition.declares)
                if statements := [statement for op in ordered for statement in written[op] if is_needed(statement)]:
                    parts[job].append(LayerPart(run.layer, statements, conditions.get(run.ops[0])))
        return parts


def _copied_to(targets: Sequence[Temporary], values: Sequence[object]) -> list[Assign]:
    if not targets:
        return []
    copies = tuple(code("{value}.clone()", value=value) for value in values)
    return [Assign(tuple(targets), literal(copies), unpacks=True)]


def can_be_written(op: Op) -> bool:
    definition = op.definition
    name = short_name(op)
    if not needs_kernel(op) or definition.views or name in _IN_PLACE or name in _IN_PLACE_WITH_A_NUMBER:
        return True
    has_lowering = name in LOWERINGS or name in operations() or definition.in_torch or plugin_for(definition)
    return definition.is_known and bool(has_lowering or has_formula(definition))
