from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.execution.timeline import Job, check_coverage, play
from ...analysis.sharding.stages import micro_batch_ops, places_of, stage_meshes
from ...analysis.slots import written_values
from ...analysis.training import content_inputs, readers_of, users_of_op
from ...core.diagnostics import PirError, UsageError, nearest
from ...dialects import pir
from ...dialects.dist.mesh import Mesh
from ...dialects.opdef.operation import Op, producer, users_of
from ...dialects.pd_op import AddInplaceOp
from ...dialects.pir import CombineOp, ScheduleOp
from ...dialects.pir.module import (
    body_ops,
    holder,
    is_variable,
    name_of,
    schedule_of,
    set_body,
    set_header,
)
from ...dialects.pir.verify import MAX_MICRO_BATCHES
from ..editing.editor import Editor
from ..editing.splitting import split_off
from ..framework.base import Pass, option
from ..gradient_merge import GradientMerge, merge_gradients
from ..prune_ranks.transfers import dependencies
from ..split_stages import assign_stages
from .schedules import SCHEDULES, Work, schedule_named, zero_bubble_v

_KINDS = ("forward", "backward", "backward_w")
_WEIGHTS = "backward_w"


def _split_weight_gradients(block: Block) -> None:
    """Marks the backward ops that lead only to the update. A gradient op that also yields an input's is made two."""
    editor, late = Editor(block), set[Op]()

    def is_late(users: Sequence[Op]) -> bool:
        return all(user.role == "optimize" or (user in late and user.definition.forward is None) for user in users)

    for op in reversed(micro_batch_ops(editor.ops)):
        if (
            op.role != "backward"
            or "bwd_recompute_id" in op.attributes
            or op.definition.publishes
            or not op.operand_values
        ):
            continue
        readers = (other for value in written_values(op) for other in readers_of(value))
        later = [other for other in readers if editor.position.get(other, -1) > editor.position[op]]
        if is_late([*users_of_op(op), *later]):
            late.add(op)
        elif op.definition.forward is not None and not op.definition.has_lists:
            for_weights = [result.first_use is not None and is_late(readers_of(result)) for result in op.results]
            if any(for_weights):
                twin = split_off(op, for_weights)
                editor.after(op).ops.append(twin)
                late.add(twin)
    for op in late:
        op.set_attr("job", _WEIGHTS)
    editor.finish()


def _job_name(kind: str, chunk: int, chunks: int) -> str:
    return f"{kind}{chunk}" if chunks > 1 else kind


def _writes_seen(ops: Sequence[Op]) -> dict[tuple[Op, SSAValue], frozenset[Op]]:
    """For each use of a buffer that is written in place, the writes before it. Additions may come in any order."""
    writers = {value: frozenset[Op]() for op in ops for value in written_values(op)}
    seen: dict[tuple[Op, SSAValue], frozenset[Op]] = {}
    for op in (op for op in ops if not op.definition.is_plumbing):
        for value in (value for value in content_inputs(op) if value in writers):
            if not (isinstance(op, AddInplaceOp) and value is op.x):
                seen[op, value] = writers[value]
        for value in written_values(op):
            writers[value] |= {op}
    return seen


def _verify_order(ops: Sequence[Op], ordered: Sequence[Op]) -> None:
    hint, made = "check chunk_id and v-shape, and split into stages or chunks before --recompute", set[Op]()
    for op in ordered:
        if any(producer(value) not in made for value in op.operand_values):
            raise PirError(f"{op.name} reads a value from later in the pipeline", op, hint)
        made.add(op)
    before = _writes_seen(ops)
    for (op, value), writers in _writes_seen(ordered).items():
        for writer in writers ^ before[op, value]:
            message = f"the jobs would swap {op.name} and {writer.name}, which overwrites its operand"
            raise PirError(message, op, "put both in one chunk, or read a copy that is made with assign")


def _mark_jobs(editor: Editor, stages: Sequence[Mesh], chunks: int, v_shape: bool) -> None:
    """Also puts the ops in the order of their jobs, so that a copy is made by the first job that needs it."""
    keys: dict[Op, tuple[int, int]] = {}
    for op, place in places_of(editor.ops, editor.meshes, stages, v_shape).items():
        kind = _WEIGHTS if op.attr("job") == _WEIGHTS else op.role
        op.set_attr("job", _job_name(kind, place // len(stages), chunks))
        keys[op] = _KINDS.index(kind), place if kind == "forward" else -place

    def key(op: Op) -> tuple[int, int]:
        if isinstance(op, CombineOp | pir.SplitOp):
            op = users_of(op.results[0])[0] if isinstance(op, CombineOp) else producer(op.operand_values[0])
        return keys.get(op) or (-1 if is_variable(op) or op.definition.is_plumbing else len(_KINDS), 0)

    ordered = sorted(editor.ops, key=key)
    _verify_order(editor.ops, ordered)
    set_body(editor.block, ordered)


def _refuse_shared_variables(editor: Editor) -> None:
    """Between two jobs of one micro-batch, other micro-batches run, and they would change the variable."""
    for op in micro_batch_ops(editor.ops):
        for value in (value for value in written_values(op) if is_variable(producer(value))):
            for user in readers_of(value):
                is_apart = user.attr("job") != op.attr("job") or editor.meshes[user] is not editor.meshes[op]
                if is_apart and user.role != "optimize" and value in content_inputs(user):
                    message = f"{user.name} reads '{name_of(producer(value))}', which another job overwrites"
                    raise PirError(message, user, "read a copy, made with assign next to the write")


@dataclass(frozen=True)
class Pipeline(Pass):
    """Splits each stage into jobs and orders them. It includes the gradient merge over the micro-batches.

    A schedule that would deadlock under blocking sends is refused with its cycle. If `chunks` is above 1 and the
    program has one chunk for each stage, its layers are dealt out to the stages afresh.
    """

    name = "pipeline"

    schedule: str = option(
        "1f1b", "gpipe, 1f1b, interleaved, zero-bubble, zero-bubble-v, or one that you have registered"
    )
    micro_batches: int | None = option(None, "micro-batches for each update")
    chunks: int | None = option(None, "chunks for each stage (default: what the ops' chunk_id says)")
    weight: str | None = option(None, "weigh each micro-batch by this scalar output, such as its count of tokens")

    def __post_init__(self) -> None:
        if schedule_named(self.schedule) is None:
            raise UsageError(
                f"--pipeline: there is no schedule '{self.schedule}'", hint=nearest(self.schedule, SCHEDULES)
            )
        self.check(
            self.micro_batches is None or 0 < self.micro_batches <= MAX_MICRO_BATCHES,
            f"micro-batches lies from 1 to {MAX_MICRO_BATCHES}",
        )
        self.check(self.chunks is None or self.chunks > 0, "chunks starts at 1")
        self.check(not self._v_shape or self.chunks in (None, 2), "zero-bubble-v takes 2 chunks")

    def _count(self, block: Block) -> int:
        merged = schedule_of(block)
        if merged is None:
            self.check(self.micro_batches, "give micro-batches=M")
            return self.micro_batches or 1
        count = merged.attr("micro_batches")
        if merged.attr("stages") or self.micro_batches not in (None, count):
            raise PirError(f"the program has a schedule of {count} micro-batches already", body_ops(block)[0])
        return count

    def _shape(self, block: Block) -> tuple[list[Mesh], int]:
        editor = Editor(block)
        stages = stage_meshes(editor.ops, editor.meshes) if editor.meshes else []
        if not stages:
            raise PirError(
                "the program has no stages", next(iter(editor.ops), None), "run --split-stages or --shard first"
            )
        if sum(len(mesh.ranks) for mesh in stages) != len({rank for mesh in stages for rank in mesh.ranks}):
            raise PirError("the stages' meshes share ranks", editor.ops[0], "give each stage ranks of its own")
        chunks = 1 + max(places_of(editor.ops, editor.meshes, stages, self._v_shape).values()) // len(stages)
        wanted = 2 if self._v_shape else self.chunks or chunks
        if wanted != chunks:
            if chunks > 1 or len({mesh.shape for mesh in stages}) > 1 or schedule_of(block) is not None:
                options = f"stages={len(stages)} chunks={wanted}" + (" v-shape=true" if self._v_shape else "")
                hint = f'run --split-stages="{options}" on the program with one mesh'
                raise PirError(f"the program has {chunks} chunks for each stage, not {wanted}", editor.ops[0], hint)
            assign_stages(block, stages, wanted, v_shape=self._v_shape)
        return stages, wanted

    @property
    def _v_shape(self) -> bool:
        return schedule_named(self.schedule) is zero_bubble_v

    def _orders(self, stages: int, count: int, chunks: int) -> list[list[Work]]:
        function = schedule_named(self.schedule)
        assert function is not None
        orders = [list(function(stage, stages, count, chunks)) for stage in range(stages)]
        if not all(isinstance(work, Work) and 0 <= work.chunk < chunks for order in orders for work in order):
            raise PirError(f"the schedule '{self.schedule}' should list F, B and W jobs of {chunks} chunks")
        if len({work.chunk for order in orders for work in order}) < chunks:
            raise PirError(
                f"the schedule '{self.schedule}' does not run all {chunks} chunks of a stage",
                hint="use schedule=interleaved",
            )
        return orders

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        count = self._count(block)
        stages, chunks = self._shape(block)
        orders = self._orders(len(stages), count, chunks)
        if schedule_of(block) is None and any(op.definition.is_optimizer for op in body_ops(block)):
            merge_gradients(block, GradientMerge(steps=count, weight=self.weight), self.name)
        if any(work.kind == _WEIGHTS for order in orders for work in order):
            _split_weight_gradients(block)
        editor, merged = Editor(block), schedule_of(block)
        weight = merged and merged.attr("weight")
        if self.weight not in (None, weight):
            problem = "are merged already" if merged else "are not merged, since the program has no optimizer"
            raise PirError(f"cannot weigh by '{self.weight}': the gradients {problem}", editor.ops[0])
        _mark_jobs(editor, stages, chunks, self._v_shape)
        if count > 1:
            _refuse_shared_variables(editor)
        found = dependencies(body_ops(block), stages, editor.meshes)
        jobs = [[Job(_job_name(work.kind, work.chunk, chunks), work.micro_batch) for work in order] for order in orders]
        check_coverage(jobs, set(found.parts.values()), count)
        play(jobs, found.needs, lambda stage, name: 1)
        order = [list(map(str, stage)) for stage in jobs]
        avg = merged is None or merged.flag("avg", True)
        set_header(block, holder(ScheduleOp, micro_batches=count, avg=avg, weight=weight, stages=stages, order=order))
