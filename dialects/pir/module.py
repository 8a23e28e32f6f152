"""How a module holds its programs.

The top-level ops are the main program, after an optional `pir.startup` and `pir.schedule`. Once pruned, a module
holds only `pir.program` ops, each with the same layout inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from ...core.diagnostics import PirError
from ..dist.attributes import Ranks
from ..dist.mesh import Mesh
from ..dist.placement import OpDistAttr
from ..dist.tensors import Spec, specs_of
from ..opdef.calls import call_of
from ..opdef.classes import as_attributes
from ..opdef.operation import Op, kind_of, ops_of, set_ops, spec_of, walk
from ..opdef.schema import NotConstant
from ..pd_op import DataOp
from . import ParameterOp, ProgramOp, ScheduleOp, StartupOp, TiledOp

LEARNING_RATE = "learning_rate_0"
MASTER_SUFFIX = "_fp32_master_0"
# How a schedule, and after pruning each program, says that gradients are merged.
MERGE_SETTINGS = ("avg", "weight")
_HEADER = (StartupOp, ScheduleOp)


def new_module(ops: Iterable[Op] = ()) -> ModuleOp:
    module = ModuleOp([])
    set_ops(module.body.block, ops)
    return module


def _header(block: Block) -> list[Op]:
    header: list[Op] = []
    op = block.first_op
    while isinstance(op, _HEADER):
        header.append(op)
        op = op.next_op
    return header


def body_ops(block: Block | None) -> list[Op]:
    """The ops of a main or startup program."""
    return [] if block is None else ops_of(block)[len(_header(block)) :]


def set_body(block: Block, ops: Iterable[Operation]) -> None:
    set_ops(block, [*_header(block), *ops])


def holder(kind: type[Op], ops: Iterable[Op] | None = None, **attributes: object) -> Op:
    """A `pir.startup`, `pir.program` or `pir.schedule`."""
    op = kind.make([], [], as_attributes(attributes))
    if ops is not None:
        op.add_region(Region(Block()))
        set_ops(inside(op), ops)
    return op


def inside(op: Op) -> Block:
    return op.regions[0].block


def set_header(block: Block, op: Op) -> None:
    """Gives a program its startup or its schedule, in place of any that it had."""
    kept = [other for other in _header(block) if type(other) is not type(op)]
    set_ops(block, [*sorted([*kept, op], key=lambda other: _HEADER.index(type(other))), *body_ops(block)])


def startup_of(block: Block) -> Block | None:
    return next((inside(op) for op in _header(block) if isinstance(op, StartupOp)), None)


def startup_setters(block: Block) -> dict[str, Op]:
    """The op that gives each variable its initial value, by name."""
    return {name_of(op): op for op in body_ops(startup_of(block)) if op.definition.publishes}


def extend_startup(block: Block, ops: Sequence[Op]) -> None:
    if ops:
        set_header(block, holder(StartupOp, [*body_ops(startup_of(block)), *ops]))


def schedule_of(block: Block) -> Op | None:
    return next((op for op in _header(block) if isinstance(op, ScheduleOp)), None)


def programs_of(module: ModuleOp) -> list[Op]:
    """The per-rank programs. There are none before pruning."""
    first = module.body.block.first_op
    return ops_of(module.body.block) if first is not None and isinstance(first, ProgramOp) else []


def ranks_of(program: Op) -> Ranks:
    return program.attr("ranks")


def program_of(op: Operation) -> Op | None:
    """The per-rank program that holds the op, in its main program or its startup."""
    outer: Operation | None = op
    while outer is not None and not isinstance(outer, ProgramOp):
        region = outer.parent and outer.parent.parent
        outer = region and region.parent
    return outer


def main_blocks(module: ModuleOp) -> list[Block]:
    return [inside(program) for program in programs_of(module)] or [module.body.block]


def all_blocks(module: ModuleOp) -> Iterator[Block]:
    """Every startup and main program."""
    for block in main_blocks(module):
        startup = startup_of(block)
        yield from ([block] if startup is None else [startup, block])


def all_ops(module: ModuleOp) -> Iterator[Op]:
    return (op for block in all_blocks(module) for op in walk(body_ops(block)))


def name_of(op: Op) -> str:
    """The name that an op declares or publishes."""
    return op.attr(op.definition.declares or op.definition.publishes or "")


def is_variable(op: Op | None) -> bool:
    """Whether the op declares something that lives from step to step, as opposed to a feed."""
    return (
        op is not None and op.definition.declares is not None and (not isinstance(op, DataOp) or op.flag("persistable"))
    )


def is_weight(op: Op) -> bool:
    """A parameter of the model. Paddle declares some other variables with the same op."""
    return isinstance(op, ParameterOp) and op.flag("is_parameter", op.attr("parameter_name") != LEARNING_RATE)


def layout_of(op: Op) -> Spec:
    """The global type of what an op declares or publishes, at any stage of lowering."""
    return op.attr("layout") or spec_of(op.results[0] if op.definition.declares else op.operand_values[0])


def dist_attr_of(op: Op) -> OpDistAttr | None:
    found: Any = op.attributes.get("op_dist_attr")
    return None if found is None else found.data


def specs_in(values: Iterable[SSAValue]) -> list[Spec | None]:
    """The values' specs, with an entry for each member of a list."""
    specs: list[Spec | None] = []
    for value in values:
        kind = kind_of(value)
        if isinstance(kind, tuple):
            specs += kind
        else:
            specs.append(kind)
    return specs


def meshes_in(ops: Sequence[Op]) -> list[Mesh]:
    """The meshes that the ops' types name, in order of appearance."""
    kinds = {kind_of(result): None for op in walk(ops) for result in op.results}
    return list({spec.dist.mesh: None for kind in kinds for spec in specs_of(kind) if spec.dist})


def is_dense(module: ModuleOp) -> bool:
    return bool(programs_of(module)) and not any(meshes_in(body_ops(block)) for block in all_blocks(module))


def clone_op(op: Op, values: dict[SSAValue, SSAValue]) -> Op:
    """A copy that reads `values[operand]` where there is one. Its results are added to `values`."""
    operands = [values.get(operand, operand) for operand in op.operand_values]
    copy = op.make(operands, map(kind_of, op.results), op.attributes.copy(), op.location)
    copy.properties = op.properties.copy()
    values.update(zip(op.results, copy.results))
    for region in op.regions:
        blocks = [Block(arg_types=[argument.type for argument in block.args]) for block in region.blocks]
        for block, new in zip(region.blocks, blocks):
            values.update(zip(block.args, new.args))
            for argument in block.args:
                values[argument]._name = argument.name_hint
            set_ops(new, [clone_op(inner, values) for inner in ops_of(block)])
        copy.add_region(Region(blocks))
    return copy


def clone_module(module: ModuleOp) -> ModuleOp:
    values: dict[SSAValue, SSAValue] = {}
    return new_module([clone_op(op, values) for op in ops_of(module.body.block)])


def inputs_of(op: Op) -> Sequence[SSAValue]:
    """The op's operands, followed by the outer values that its regions read."""
    if not op.regions:
        return op.operand_values
    nested = list(walk([op]))[1:]
    own: set[SSAValue] = {result for inner in nested for result in inner.results}
    own.update(a for inner in [op, *nested] for r in inner.regions for block in r.blocks for a in block.args)
    captured = {value: None for inner in nested for value in inner.operand_values if value not in own}
    return [*op.operand_values, *captured]


def bodies_of(op: Op) -> list[Block]:
    """The blocks of an `if` or `while`."""
    return [] if op.definition.is_isolated else [block for region in op.regions for block in region.blocks]


def in_program(op: Op) -> Op:
    """The op itself, or the loop over tiles that holds it."""
    holder = op.parent_op()
    if isinstance(holder, TiledOp):
        return holder
    return op


def nested_blocks(ops: Sequence[Op]) -> list[Block]:
    return [block for op in walk([op for op in ops if op.regions]) for block in bodies_of(op)]


def has_effect(op: Op) -> bool:
    return op.definition.has_effect or bool(op.definition.inplace)


def without_dead_ops(ops: Sequence[Op], only: Callable[[Op], object] | None = None) -> list[Op]:
    """Drops the ops whose results nothing uses, among those for which `only(op)` holds. Declarations stay."""
    kept: list[Op] = []
    for op in reversed(ops):
        for result in op.results:
            if result.first_use is not None:
                break
        else:
            if not has_effect(op) and not op.definition.declares and (only is None or only(op)):
                op.discard()
                continue
        for body in bodies_of(op) if op.regions else ():
            set_ops(body, without_dead_ops(ops_of(body), only))
        kept.append(op)
    kept.reverse()
    return kept


def random_ids(module: ModuleOp) -> dict[Op, int]:
    """Each random op's identity: its `rng_id`, or else the next free number in program order."""
    # Main comes first, so that its numbers are the same with and without a startup program.
    blocks = [*main_blocks(module), *map(startup_of, main_blocks(module))]
    ops = [op for block in blocks for op in walk(body_ops(block)) if op.definition.may_be_random and is_random(op)]
    ids = {op: op.attr("rng_id") for op in ops}
    free = 1 + max((found for found in ids.values() if isinstance(found, int)), default=-1)
    unnumbered = [op for op in ops if not isinstance(ids[op], int)]
    return ids | {op: free + index for index, op in enumerate(unnumbered)}


def is_random(op: Op) -> bool:
    try:
        return op.definition.is_random(call_of(op))
    except NotConstant:
        return True


def draws(op: Op) -> bool:
    """Whether the op's numbers depend on where its shard lies. A gradient op may draw its forward op's again."""
    if not op.definition.may_be_random:
        return False
    if not op.definition.forward:
        return is_random(op)
    given = call_of(op).arguments
    return bool(given.get("dropout", given.get("p")) and not given.get("is_test"))


def require_layouts(module: ModuleOp) -> None:
    programs = programs_of(module)
    ops = [op for program in programs for op in body_ops(inside(program)) if op.definition.declares]
    if len(programs) > 1 and ops and not any("layout" in op.attributes for op in ops):
        hint = "compare them with their source program instead: pir-check SOURCE FOLDER"
        raise PirError("these per-rank programs do not say how their inputs are placed", ops[0], hint)
