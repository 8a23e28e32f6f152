from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from ...analysis.execution.order import job_of, merged_jobs
from ...analysis.sharding.exchange import is_one_to_one
from ...analysis.sharding.meshes import stated_mesh
from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.dist import RelabelOp
from ...dialects.dist.attributes import Ranks
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, kinds_of, producer, retype, set_ops, spec_of, users_of, walk
from ...dialects.pir import NullOp, ProgramOp, StartupOp
from ...dialects.pir.module import (
    MERGE_SETTINGS,
    bodies_of,
    body_ops,
    clone_op,
    dist_attr_of,
    holder,
    is_variable,
    is_weight,
    name_of,
    programs_of,
    schedule_of,
    specs_in,
    startup_of,
    without_dead_ops,
)
from ...dialects.pir.types import as_member
from ..framework.base import Pass
from ..framework.stages import stage
from ..lower_reshard import lower_reshards
from ..propagate.startup import ops_that_set
from .transfers import TransferPlace, place_transfers


class _Share:
    """The ops of one class of ranks: those that are members of just the same meshes."""

    def __init__(self, meshes: set[Mesh], placement: TransferPlace) -> None:
        self.meshes, self.placement = meshes, placement
        self.b = Emitter()
        self.values: dict[SSAValue, SSAValue] = {}
        self.null = self.b.raw("pir.null", [], [None]).results[0]

    def holds(self, spec: Spec | None) -> bool:
        return spec is None or spec.placed.mesh in self.meshes

    def take(self, op: Op, is_sole_owner: bool) -> None:
        """Adds the op, with its lists cut down to the members that these ranks hold."""
        originals = op.operand_values
        if op.definition.has_lists or not is_sole_owner:
            for value in originals:
                if is_list(value):
                    members = producer(value).operand_values
                    kept = [self.values.get(member, member) for member in members if self.holds(spec_of(member))]
                    self.values[value] = self.b.like(op).combine(kept)
            copy = clone_op(op, self.values)
        else:
            copy = op
            for index, value in enumerate(originals):
                if value in self.values:
                    op.set_operand(index, self.values[value])
        self.b.ops.append(copy)
        for old, new in zip(op.results, copy.results) if op.definition.has_lists else ():
            if is_list(old):
                retype(new, tuple(map(as_member, filter(self.holds, specs_in([old])))))
                split = next(user for user in users_of(old) if isinstance(user, pir.SplitOp))
                members = [member for member in split.results if self.holds(spec_of(member))]
                self.values.update(zip(members, self.b.like(op).raw("pir.split", [new], specs_in([new])).results))

    def take_edge(self, op: Op) -> Op:
        """Adds an `if`, a `while` or a yield, with the values that these ranks hold. Its regions are left empty."""
        operands = [self.values.get(value, value) for value in op.operand_values if self.holds(spec_of(value))]
        results = [result for result in op.results if self.holds(spec_of(result))]
        copy = op.make(operands, kinds_of(results), op.attributes.copy(), op.location)
        if len(results) < len(op.results):
            copy.set_attr("stop_gradient", None)
        copy.set_attr("layouts", specs_in(op.results) or None)
        self.values.update(zip(results, copy.results))
        for region in op.regions:
            arguments = [[value for value in block.args if self.holds(spec_of(value))] for block in region.blocks]
            copy.add_region(Region([Block(arg_types=[value.type for value in own]) for own in arguments]))
            for own, block in zip(arguments, copy.regions[-1].blocks):
                self.values.update(zip(own, block.args))
        self.b.ops.append(copy)
        return copy

    def reinterpret(self, op: Op) -> None:
        """Adds an op that cuts a mesh. These ranks are in one sub-mesh, and keep their tiles."""
        value, result = (next(v for v in side if self.holds(spec_of(v))) for side in (op.operand_values, op.results))
        tile = self.b.like(op).raw(
            "dist.dtensor_to_local", [self.values.get(value, value)], [spec_of(value).largest_tile]
        )
        self.values[result] = self.b.raw("dist.dtensor_from_local", tile.results, [spec_of(result)]).results[0]

    def cross(self, op: Op) -> None:
        """Adds this side of a step between two meshes."""
        value, result = op.operand_values[0], op.results[0]
        src, dst = spec_of(value), spec_of(result)
        sends, receives = self.holds(src), self.holds(dst)
        operand = self.values.get(value, value) if sends else self.null
        attrs = {"src": src, "dst": dst, "cause": op.attr("cause")}
        self.b.like(op, job=op.attr("job") if receives else self.placement.sending_job.get(op, op.attr("job")))
        if isinstance(op, RelabelOp):
            made = self.b.raw(op.name, [operand], [dst]) if receives else None
        elif not is_one_to_one(src, dst):
            made = self.b.raw("pir.exchange", [operand], [dst if receives else None], attrs)
        else:
            made = (
                self.b.raw("pd_op.send_v2", [operand], [], attrs)
                if sends
                else self.b.raw("pd_op.recv_v2", [], [dst], attrs)
            )
        if made is not None and receives:
            self.values[result] = made.results[0]


def _meshes_of(op: Op) -> tuple[Mesh, ...]:
    if op.definition.is_reshard:
        return tuple(dict.fromkeys(spec_of(value).placed.mesh for value in (op.operand_values[0], op.results[0])))
    mesh = stated_mesh(op)
    return (mesh,) if mesh else ()


def _deal_regions(op: Op, shares: Sequence[_Share]) -> None:
    copies, outer = [share.take_edge(op) for share in shares], [share.b.ops for share in shares]
    for index, body in enumerate(bodies_of(op)):
        for share in shares:
            share.b.ops = []
        _deal(body_ops(body), shares)
        set_ops(body, [])
        for share, copy in zip(shares, copies):
            set_ops(bodies_of(copy)[index], share.b.ops)
    for share, ops in zip(shares, outer):
        share.b.ops = ops


def _deal(ops: Sequence[Op], shares: Sequence[_Share]) -> None:
    owners: dict[tuple[Mesh, ...], list[_Share]] = {}
    for op in ops:
        if isinstance(op, NullOp):
            for share in shares:
                share.values[op.results[0]] = share.null
        if op.definition.is_plumbing:
            continue
        meshes, annotation = _meshes_of(op), dist_attr_of(op)
        if annotation is not None:
            del op.attributes["op_dist_attr"]
            if annotation.chunk_id >= 0:
                op.set_attr("chunk_id", annotation.chunk_id)
        if meshes not in owners:
            owners[meshes] = [share for share in shares if not share.meshes.isdisjoint(meshes)]
        if op.regions:
            _deal_regions(op, owners[meshes])
            continue
        for share in owners[meshes]:
            if op.definition.is_terminator:
                share.take_edge(op)
            elif len(meshes) > 1:
                share.cross(op)
            elif op.definition.cuts_mesh:
                share.reinterpret(op)
            else:
                share.take(op, is_sole_owner=len(owners[meshes]) == 1)
    kept = {op for share in shares for op in share.b.ops}
    for op in ops:
        if op not in kept:
            op.discard()


def _share_out(ops: Sequence[Op], classes: Sequence[set[Mesh]], placement: TransferPlace) -> list[list[Op]]:
    shares = [_Share(meshes, placement) for meshes in classes]
    _deal(ops, shares)
    return [share.b.ops for share in shares]


def _program(ranks: Sequence[int], main: list[Op], startup: list[Op] | None, jobs: Sequence[object] | None) -> Op:
    """Leaves out the state that nothing uses, and its initialisers."""
    main = without_dead_ops(main, lambda op: not op.definition.is_reshard or isinstance(op, RelabelOp))
    main = [op for op in main if not is_variable(op) or is_weight(op) or op.results[0].first_use]
    if startup is not None:
        used = {name_of(op) for op in main if is_variable(op)}
        needed = ops_that_set(startup, {op for op in startup if op.definition.publishes and name_of(op) in used})
        for op in set(startup).difference(needed):
            op.discard()
        main.insert(0, holder(StartupOp, needed))
    program = holder(ProgramOp, main, ranks=Ranks(ranks))
    if jobs is not None:
        program.set_attr("jobs", [str(job) for job in jobs])
        _mark_jobs([op for op in main if not isinstance(op, StartupOp)], str(jobs[0]).partition(":")[0])
    return program


def _mark_jobs(ops: Sequence[Op], first_job: str) -> None:
    for op in ops:
        op.set_attr("job", first_job if is_variable(op) or isinstance(op, NullOp) else job_of(op))


def _classes(meshes: Sequence[Mesh]) -> dict[tuple[Mesh, ...], list[int]]:
    memberships: dict[int, tuple[Mesh, ...]] = {}
    for mesh in meshes:
        for rank in mesh.ranks:
            memberships[rank] = (*memberships.get(rank, ()), mesh)
    classes: dict[tuple[Mesh, ...], list[int]] = {}
    for rank in sorted(memberships):
        classes.setdefault(memberships[rank], []).append(rank)
    return classes


def _set_programs(block: Block, programs: Sequence[Op], schedule: Op | None) -> None:
    set_ops(block, programs)
    for program in programs:
        for name in MERGE_SETTINGS:
            program.set_attr(name, schedule and schedule.attr(name))


def prune_ranks(module: ModuleOp) -> None:
    if programs_of(module):
        return
    lower_reshards(module)
    with stage("prune-ranks", module):
        _split_into_programs(module)


def _split_into_programs(module: ModuleOp) -> None:
    block = module.body.block
    schedule, startup, ops = schedule_of(block), startup_of(block), body_ops(block)
    jobs = schedule and merged_jobs(schedule.attr("micro_batches"))
    meshes = list({mesh: None for op in walk(ops) if not op.definition.is_plumbing for mesh in _meshes_of(op)})
    cuts = (value for op in ops if op.definition.cuts_mesh for value in (*op.operand_values, *op.results))
    meshes = list(dict.fromkeys([*meshes, *(spec_of(value).placed.mesh for value in cuts)]))
    if not meshes:
        _set_programs(block, [_program([0], ops, startup and body_ops(startup), jobs)], schedule)
        return
    classes = _classes(meshes)
    placement = place_transfers(ops, schedule) if schedule else TransferPlace({}, {})
    mains = _share_out(ops, list(map(set, classes)), placement)
    startups = _share_out(body_ops(startup), list(map(set, classes)), placement)
    programs: list[Op] = []
    for (members, ranks), main, own_startup in zip(classes.items(), mains, startups):
        orders = [placement.jobs[mesh] for mesh in members if mesh in placement.jobs]
        if len(orders) > 1:
            raise PirError(f"rank {ranks[0]} is in two stages of the pipeline", schedule)
        programs.append(_program(ranks, main, startup and own_startup, orders[0] if orders else jobs))
    _set_programs(block, programs, schedule)


@dataclass(frozen=True)
class PruneRanks(Pass):
    """Gives each class of ranks a `pir.program` with only its own ops, list members, variables and initialisers.

    A step between two meshes becomes a send on one side and a receive on the other. Earlier steps run if need be.
    """

    name = "prune-ranks"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        prune_ranks(module)
