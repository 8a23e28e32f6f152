from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..analysis.layers import repeated_layers
from ..analysis.sharding.cuts import balanced_cuts, spine_of
from ..analysis.sharding.meshes import tensor_inputs
from ..analysis.sharding.stages import stage_at
from ..analysis.slots import operand_places, result_slots, written_values
from ..analysis.training import maker_of, readers_of, users_of_op
from ..core.diagnostics import PirError, counted
from ..dialects.dist.mesh import MAX_RANKS, Mesh
from ..dialects.dist.placement import REPLICATE, OpDistAttr, Shard, TensorDistAttr
from ..dialects.opdef.buffers import is_overwritten
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, producer, retype, spec_of
from ..dialects.pir.module import clone_op, dist_attr_of, has_effect, is_variable, is_weight, set_body
from .dce import remove_unused_ops
from .editing.editor import Editor, redirect
from .editing.normal_form import refresh_list_types
from .editing.tied import merge_tied_copies
from .framework.base import Pass, option
from .recompute.segments import marked_spans


def _is_source(op: Op) -> bool:
    """A declaration or a constant, of which each stage can have its own."""
    return not op.operand_values and not has_effect(op) and not op.definition.has_lists


def _inside_cloned_segments(ops: Sequence[Op], spine: set[Op]) -> set[Op]:
    """A segment that has been cloned for recompute must stay on one stage."""
    cloned = {op.attr("bwd_recompute_id") for op in ops}
    spans = (span for number, span in marked_spans(ops).items() if number in cloned)
    return {op for first, last in spans for op in [op for op in ops[first : last + 1] if op in spine][1:]}


def _require_enough_ops(ops: Sequence[Op], count: int) -> None:
    working = [op for op in spine_of(ops) if not op.definition.publishes and not op.definition.is_reshard]
    if len(working) < count:
        raise PirError(
            f"the forward pass has {len(working)} ops, too few for {count} parts",
            ops[0],
            "use fewer stages or chunks",
        )


def _forward_places(ops: Sequence[Op], count: int) -> dict[Op, int]:
    spine = spine_of(ops)
    _require_enough_ops(ops, count)
    places = {
        op: place
        for place, run in enumerate(balanced_cuts(spine, count, _inside_cloned_segments(ops, set(spine))))
        for op in run
    }
    return _with_others(ops, places, count)


def _places_by_layers(ops: Sequence[Op], runs: Sequence[int]) -> dict[Op, int]:
    """What comes before the first layer goes to the first place, and what follows the last one to the last."""
    layer_of, spine = repeated_layers(ops), spine_of(ops)
    layers = [layer_of(op.attr("struct_name", "")) for op in spine]
    order = {layer: index for index, layer in enumerate(dict.fromkeys(filter(None, layers)))}
    if len(order) != sum(runs):
        raise PirError(f"the program has {counted(len(order), 'layer')}, not {sum(runs)}", ops[0])
    homes = [place for place, run in enumerate(runs) for _ in range(run)]
    end, place, places = max(i for i, layer in enumerate(layers) if layer), 0, dict[Op, int]()
    for index, (op, layer) in enumerate(zip(spine, layers)):
        place = places[op] = len(runs) - 1 if index > end else max(place, homes[order[layer]] if layer else 0)
    # Nothing may come before the first layer, but a pipeline has to begin on its first stage.
    places[spine[0]] = 0
    return _with_others(ops, places, len(runs))


def _repeated_where_needed(editor: Editor, places: dict[Op, int]) -> None:
    """What follows from the feeds alone, such as a mask or a rotary table, is cheaper to compute than to send."""
    free: set[Op] = set()
    for op in editor.ops:
        is_free = op.definition.is_plumbing or not (has_effect(op) or is_weight(op) or op.definition.may_be_random)
        if (
            is_free
            and all(producer(value) in free for value in op.operand_values)
            and not any(map(is_overwritten, op.results))
        ):
            free.add(op)
    copies: dict[int, dict[SSAValue, SSAValue]] = {}

    def copied(value: SSAValue, place: int, b: Emitter) -> SSAValue:
        maker, own = producer(value), copies.setdefault(place, {})
        if maker not in free or not maker.operand_values:
            return value
        if value not in own:
            b.ops.append(clone_op(maker, {operand: copied(operand, place, b) for operand in maker.operand_values}))
            own.update(zip(maker.results, b.ops[-1].results))
            places.update({} if maker.definition.is_plumbing else {b.ops[-1]: place})
        # A list serves one op.
        return own.pop(value) if maker.definition.packs else own[value]

    for op in (op for op in editor.ops if op in places and op not in free):
        b = editor.before(op)
        for holder, index in operand_places(op):
            value = holder.operand_values[index]
            if places.get(maker_of(value), places[op]) != places[op]:
                holder.set_operand(index, copied(value, places[op], b))
    editor.finish()
    remove_unused_ops(editor.block)


def _with_others(ops: Sequence[Op], given: Mapping[Op, int], count: int) -> dict[Op, int]:
    """An op without a place goes to its first user's. A variable is written where it is read, if it can be."""
    places, reached = _as_late_as_possible(ops, dict(given), count), dict[Op, int]()
    pinned = dict(given)
    for op in (op for op in ops if op in places):
        reached[op] = given.get(op, max((reached.get(maker_of(value), 0) for value in tensor_inputs(op)), default=0))
        owners = [maker for maker in map(maker_of, written_values(op)) if is_variable(maker)]
        readers = [places[user] for owner in owners for user in users_of_op(owner) if user in places and user is not op]
        if readers and op not in given:
            pinned[op] = max(min(readers), reached[op])
    return places if len(pinned) == len(given) else _as_late_as_possible(ops, pinned, count)


def _as_late_as_possible(ops: Sequence[Op], places: dict[Op, int], count: int) -> dict[Op, int]:
    written = {value for op in ops if op.role == "forward" for value in written_values(op)}
    # For a buffer that is written in place, the place of the next op that uses it.
    next_place: dict[SSAValue, int] = {}
    for op in reversed(ops):
        if op.role != "forward" or op.definition.is_plumbing or _is_source(op):
            continue
        buffers = written.intersection(tensor_inputs(op))
        if op not in places:
            limits = [places[user] for user in users_of_op(op) if user in places]
            limits += [next_place[value] for value in buffers if value in next_place]
            places[op] = min(limits, default=count - 1)
        next_place.update(dict.fromkeys(buffers, places[op]))
    return places


def _backward_places(ops: Sequence[Op], places: dict[Op, int]) -> None:
    """A backward op runs at the last place that has all that it reads of the forward pass."""
    forward, floating = dict(places), []
    for op in ops:
        if op.role != "backward" or op.definition.is_plumbing or _is_source(op):
            continue
        makers = list(map(maker_of, tensor_inputs(op)))
        limits = [
            places[maker]
            for maker in makers
            if maker.role == "backward" and maker in places and "bwd_recompute_id" not in maker.attributes
        ]
        saved = [
            maker for maker in makers if maker.role == "forward" and (maker.operand_values or maker.definition.declares)
        ]
        having = [{forward[other] for other in (maker, *users_of_op(maker)) if other in forward} for maker in saved]
        having += [{places[maker]} for maker in makers if maker in places and "bwd_recompute_id" in maker.attributes]
        shared = set.intersection(*having) or set.union(*having) if having else set(limits)
        options = [place for place in shared if place <= min(limits, default=place)] or limits
        if options:
            places[op] = max(options) if having else min(options)
        else:
            floating.append(op)
    for op in reversed(floating):
        places[op] = max((places[user] for user in users_of_op(op) if user in places), default=0)


def _update_places(ops: Sequence[Op], places: dict[Op, int]) -> None:
    """A weight is updated where it is first used."""
    for op in ops:
        if op.role == "optimize" and not op.definition.is_plumbing and not _is_source(op):
            owners = [maker for maker in map(maker_of, written_values(op)) if is_variable(maker)]
            uses = [places[user] for owner in owners for user in users_of_op(owner) if user in places]
            inputs = [maker for maker in map(maker_of, tensor_inputs(op)) if maker in places]
            largest = max(
                inputs,
                key=lambda maker: max((spec_of(r).size for r in result_slots(maker) if spec_of(r)), default=0),
                default=None,
            )
            places[op] = min(uses) if uses else places[largest] if largest else 0


def _move(op: Op, mesh: Mesh, chunk: int | None) -> None:
    def moved(dist: TensorDistAttr | None) -> TensorDistAttr | None:
        if dist is None or dist.mesh.shape != mesh.shape:
            return dist and TensorDistAttr.replicated(mesh)
        return TensorDistAttr(mesh, dist.placements)

    given = dist_attr_of(op)
    for result in result_slots(op):
        spec = spec_of(result)
        if spec is not None:
            is_open = op.definition.spans_meshes or (
                spec.dist is None and (mesh.ranks[1:] or not op.definition.declares)
            )
            retype(
                result,
                spec.plain if is_open else spec.with_dist(moved(spec.dist) or TensorDistAttr.replicated(mesh)),
            )
    is_kept = given is not None and given.mesh.shape == mesh.shape and not op.definition.spans_meshes
    entries = [tuple(map(moved, side)) for side in (given.operands, given.results)] if given and is_kept else [(), ()]
    op.set_attr("op_dist_attr", None if op.definition.is_reshard else OpDistAttr(mesh, entries[0], entries[1]))
    op.set_attr("chunk_id", None if op.definition.declares or op.role == "optimize" else chunk)


def assign_stages(
    block: Block, stages: Sequence[Mesh], chunks: int, runs: Sequence[int] = (), v_shape: bool = False
) -> None:
    """Deals runs of equal work, or of so many layers, out to the stages, round after round."""
    merge_tied_copies(block)
    editor = Editor(block)
    places = _places_by_layers(editor.ops, runs) if runs else _forward_places(editor.ops, len(stages) * chunks)
    if runs:
        _repeated_where_needed(editor, places)
        editor = Editor(block)
        places = {op: places[op] for op in editor.ops if op in places}
    _backward_places(editor.ops, places)
    _update_places(editor.ops, places)
    meshes = {
        op: Mesh.union(stages) if op.definition.spans_meshes else stages[stage_at(place, len(stages), v_shape)]
        for op, place in places.items()
    }
    ops: list[Op] = []
    for op in editor.ops:
        ops.append(op)
        if _is_source(op):
            users = sorted(users_of_op(op), key=editor.position.__getitem__)
            writers = [user for user in users if not set(written_values(user)).isdisjoint(op.results)]
            homes = list(dict.fromkeys(meshes[user] for user in writers[:1] or users)) or [stages[0]]
            meshes[op] = homes[0]
            for home in homes[1:]:
                ops.append(clone_op(op, {}))
                meshes[ops[-1]] = home
                redirect(op.results[0], ops[-1].results[0], lambda user, home=home: meshes.get(user) is home)
    for op, mesh in meshes.items():
        _move(op, mesh, places[op] // len(stages) if chunks > 1 and op in places else None)
    for op in meshes:
        refresh_list_types(op)
    set_body(block, ops)


def _scatter_between_stages(block: Block, axis: int) -> None:
    """Each rank sends a part of the sequence, since the network is slower than gathering it again inside a node."""
    editor = Editor(block)
    for op in editor.ops:
        if op.role != "forward" or not op.operand_values or op.definition.has_lists or len(op.results) != 1:
            continue
        value = op.results[0]
        spec = spec_of(value)
        if not spec or not spec.dist or spec.ndim < 3 or is_overwritten(value):
            continue
        if spec.dist.placements[axis] is not REPLICATE:
            continue
        scattered = spec.dist.with_axis(axis, Shard(1))
        receivers: dict[Mesh, list[Op]] = {}
        for reader in sorted(readers_of(value), key=editor.position.__getitem__):
            if editor.meshes[reader] is not spec.dist.mesh:
                receivers.setdefault(editor.meshes[reader], []).append(reader)
        for mesh, readers in receivers.items():
            sent = editor.after(op).raw("dist.reshard", [value], [spec.with_dist(scattered)])
            b = editor.before(readers[0], struct_name=None, fwd_recompute_id=None)
            arrived = b.raw("dist.reshard", sent.results, [spec.with_dist(TensorDistAttr(mesh, scattered.placements))])
            whole = b.raw("dist.reshard", arrived.results, [spec.with_dist(TensorDistAttr(mesh, spec.dist.placements))])
            redirect(value, whole.results[0], readers.__contains__)
    editor.finish()


@dataclass(frozen=True)
class SplitStages(Pass):
    """Cuts a program on one mesh, or for one device, into pipeline stages of equal FLOPs, at narrow places.

    Each stage gets a mesh of the same shape on ranks of its own. In a forward program, a weight that several
    stages use is declared on each. In a training step it stays on the first, and is sent to the others.
    """

    name = "split-stages"
    accepts_scheduled = False

    stages: int = option(2, "how many stages")
    chunks: int = option(1, "how many runs of layers each stage gets, for the interleaved schedule")
    layers: str | None = option(None, "the repeated layers of each run, as in 7,8,8,7, in place of equal FLOPs")
    v_shape: bool = option(False, "deal every second round out backwards, for the schedule zero-bubble-v")
    scatter: str | None = option(None, "a mesh axis whose ranks each send only a part of a tensor that they all hold")

    def __post_init__(self) -> None:
        self.check(self.stages > 0 and self.chunks > 0, "stages and chunks start at 1")
        self.check(self.stages <= MAX_RANKS, f"stages is {self.stages}, but there can be at most {MAX_RANKS} ranks")
        counts = self.layers.split(",") if self.layers else ()
        is_list = len(counts) == self.stages * self.chunks and all(count.strip().isdecimal() for count in counts)
        self.check(
            self.layers is None or (is_list and any(map(int, counts))),
            "layers has a count for each chunk of each stage",
        )

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        editor = Editor(block)
        meshes = list(dict.fromkeys(editor.meshes.values())) or [Mesh.of({"d0": 1})]
        if len(meshes) > 1 or not editor.ops:
            message = f"the program is on {len(meshes)} meshes already" if editor.ops else "the program is empty"
            raise PirError(message, next(iter(editor.ops), None), "--split-stages needs a program on one mesh")
        _require_enough_ops(editor.ops, self.stages * self.chunks)
        width = max(meshes[0].ranks) + 1
        runs = list(map(int, self.layers.split(","))) if self.layers else ()
        for op in (op for op in editor.ops if runs and op.role != "forward"):
            raise PirError("layers= needs a forward program", op, "run --split-stages before --backward")
        stages = [meshes[0].shifted(stage * width) for stage in range(self.stages)]
        assign_stages(block, stages, self.chunks, runs, self.v_shape)
        if self.scatter in meshes[0].names:
            _scatter_between_stages(block, meshes[0].names.index(self.scatter))
