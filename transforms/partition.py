from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..analysis.execution.storage import Accesses
from ..analysis.sharding.reshard_plan import reshard_bytes, same_shards
from ..analysis.training import content_inputs, readers_of
from ..core.diagnostics import PirError
from ..dialects import pir
from ..dialects.dist import ReshardOp
from ..dialects.dist.placement import OpDistAttr, TensorDistAttr, describe
from ..dialects.dist.tensors import Spec
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, is_list, kind_of, producer, retype, spec_of, users_of, walk
from ..dialects.pd_op import FullIntArrayOp, FullOp
from ..dialects.pir import NullOp
from ..dialects.pir.module import (
    bodies_of,
    body_ops,
    dist_attr_of,
    has_effect,
    inputs_of,
    is_variable,
    name_of,
    set_body,
    startup_of,
    without_dead_ops,
)
from .editing.normal_form import refresh_list_types
from .framework.base import Pass
from .framework.stages import stage
from .propagate import propagate
from .propagate.sweep import Node


def _cause(user: str, value: SSAValue, target: TensorDistAttr) -> str:
    spec, maker = spec_of(value), producer(value)
    while maker and (maker.definition.is_reshard or isinstance(maker, pir.SplitOp)):
        maker = producer(maker.operand_values[0])
    tensor = "a value of a loop"
    if maker is not None:
        tensor = name_of(maker) if maker.definition.declares else f"a result of {maker.definition.short_name}"
    crossing = "" if spec.placed.mesh is target.mesh else " on another mesh"
    change = f"from {describe(spec.placed.placements)} to {describe(target.placements)}{crossing}"
    return f"{user}: {tensor}, {spec.shape_text}, {change}"


def _unread_clones(nodes: Sequence[Node]) -> set[Op]:
    """Recomputed ops of which backward reads only the shape, such as a layer's last product."""
    clones = [node for node in nodes if "bwd_recompute_id" in node.op.attributes]
    unread: set[Op] = set()
    for node in reversed(clones):
        op = node.op
        readers = ((result, user) for result in op.results for user in readers_of(result) if user not in unread)
        if not has_effect(op) and not op.definition.has_lists and not any(r in content_inputs(u) for r, u in readers):
            unread.add(op)
    return unread


class _Partitioner:
    """Walks the program once. A reshard is made where a copy is first needed, from the cheapest copy so far."""

    def __init__(self, block: Block, nodes: Sequence[Node], is_startup: bool) -> None:
        self.ops, self.is_startup = body_ops(block), is_startup
        self.accesses = Accesses(self.ops)
        self.b = Emitter()
        # What stands for a value now, and the values that hold the same tensor.
        self.current: dict[SSAValue, SSAValue] = {}
        self.copies: dict[SSAValue, list[SSAValue]] = {}
        # Values that some op needs in just the placements of their type.
        self.needed_as_is: set[SSAValue] = set()
        self.unread = _unread_clones(nodes)
        # A recomputed value and its original, each with the original. For those, where each reduction first led.
        pairs = [pair for node in nodes if node.original for pair in zip(node.results, node.original.results)]
        self.originals = dict(pairs) | {original: original for _, original in pairs}
        self.first_reductions: dict[tuple[object, ...], TensorDistAttr] = {}
        steps = (node.op for node in nodes if node.op.definition.is_step)
        # What a step's operand is declared as, which may be owed a reshard.
        self.step_sources = {op: spec_of(op.operand_values[0]).placed for op in steps}
        nodes = [node for node in nodes if node.op not in self.unread]
        self.nodes = {node.op: node for node in nodes}
        # For a weight that is gathered afresh in each role, the role that its present copies serve.
        self.gathered_for = {node.results[0]: "" for node in nodes if "regather" in node.op.attributes}
        for node in nodes:
            annotation = dist_attr_of(node.op)
            if annotation is not None and not isinstance(node.op, ReshardOp):
                for slot, value, dist in zip(node.space.operands, node.operands, annotation.operands):
                    if dist is not None and spec_of(value).dist is dist and not slot.port.shape_only:
                        self.needed_as_is.add(value)

    def run(self) -> list[Op]:
        for position, op in enumerate(self.ops):
            if op not in self.unread:
                self.visit(op, position)
        for op in self.unread:
            op.discard()
        return without_dead_ops(self.b.ops, lambda op: op.definition.is_reshard or not op.operand_values)

    def visit(self, op: Op, position: int | None) -> None:
        """An op in a region has no position."""
        if isinstance(op, ReshardOp):
            self.explicit_reshard(op, position)
        elif op.definition.is_step:
            op.set_operand(0, self.obtain(op.operand_values[0], self.step_sources[op], op, "dist.reshard"))
            self.b.ops.append(op)
        elif op in self.nodes:
            self.compute(self.nodes[op])
        elif isinstance(op, NullOp):
            self.b.ops.append(op)

    def reshard(self, source: SSAValue, dist: TensorDistAttr, user: Op, label: str) -> SSAValue:
        spec = spec_of(source)
        attrs = {"cause": user.attr("cause") or _cause(label, source, dist), "anchored": user.attr("anchored")}
        changes_rounding = source in self.originals and spec.placed.partial_status != dist.partial_status
        attrs["repeatable"] = changes_rounding or user.attr("repeatable")
        return self.b.like(user).raw("dist.reshard", [source], [spec.with_dist(dist)], attrs).results[0]

    def obtain(self, value: SSAValue, dist: TensorDistAttr, user: Op, label: str) -> SSAValue:
        """The value's present content, placed as `dist`."""
        value = self.current.get(value, value)
        spec = spec_of(value)
        if spec.dist is dist:
            return value
        if self.gathered_for.get(value, user.role) != user.role:
            self.gathered_for[value], self.copies[value] = user.role, [value]
        copies = self.copies.setdefault(value, [value])
        found = next((copy for copy in copies if spec_of(copy).dist is dist), None)
        if found is None:
            maker = producer(copies[0])
            if (
                isinstance(maker, FullOp | FullIntArrayOp)
                and not self.accesses.is_written(copies[0])
                and not self.is_startup
                and not dist.partial_status
            ):
                found = self.constant(maker.name, spec.with_dist(dist), user, value=maker.attr("value"))
            else:
                found = self.reshard(self.source_for(value, dist, user, label), dist, user, label)
            copies.append(found)
            self.copies[found] = copies
        return found

    def source_for(self, value: SSAValue, dist: TensorDistAttr, user: Op, label: str) -> SSAValue:
        """The cheapest copy to start from, among those that give what the value's other readers see.

        The order of a reduction decides its rounding, and an op such as `max_grad` compares for equality. So a
        partial is reduced once, and a recomputed one just as its original was.
        """
        spec, copies = spec_of(value), self.copies.get(value, [value])
        near = [copy for copy in copies if spec_of(copy).placed.mesh in (dist.mesh, spec.placed.mesh)]
        if value in self.originals and spec.placed.partial_status != dist.partial_status:
            key = self.originals[value], dist.mesh, *dist.partial_status.items()
            first = self.first_reductions.setdefault(key, dist)
            return value if first is dist else self.obtain(value, first, user, label)
        # A copy that was made a partial average does not give the same bits back.
        pending = spec.placed.partial_status.items() | dist.partial_status.items()
        near = [copy for copy in near if spec_of(copy).placed.partial_status.items() <= pending]
        if not dist.partial_status:
            near = [copy for copy in near if not spec_of(copy).placed.partial_status] or near
        return min(near, key=lambda copy: reshard_bytes(spec.plain, spec_of(copy).dist, dist))

    def constant(self, name: str, spec: Spec, user: Op, value: object) -> SSAValue:
        attrs = {"value": value, "op_dist_attr": OpDistAttr(spec.placed.mesh, (), (spec.dist,))}
        return self.b.like(user).raw(name, [], [spec], attrs).results[0]

    def shaped_like(self, value: SSAValue, dist: TensorDistAttr, user: Op) -> SSAValue:
        """A tensor with the right local shape, for an op that reads nothing else of it."""
        value = self.current.get(value, value)
        for copy in (value, *self.copies.get(value, ())):
            if same_shards(spec_of(copy).dist, dist):
                return copy
        return self.constant("pd_op.full", spec_of(value).with_dist(dist), user, 0.0)

    def explicit_reshard(self, op: Op, position: int | None) -> None:
        given, result = op.operand_values[0], op.results[0]
        source, dist = self.current.get(given, given), spec_of(result).placed
        # Recompute and ZeRO gather again on purpose, so that the first copy can be freed.
        is_fresh = result in self.needed_as_is and op.flag("anchored")
        family = self.copies.get(source, (source,))
        if position is None:
            shares = not any(map(self.accesses.is_written, (given, result, *family)))
        else:
            shares = all(self.accesses.may_share(value, result, position) for value in (given, *family))
        if not shares or (is_fresh and spec_of(source).dist is not dist):
            start = self.source_for(source, dist, op, "dist.reshard") if source in self.originals else source
            source = self.reshard(start, dist, op, "dist.reshard")
        elif result in self.needed_as_is:
            source = self.obtain(source, dist, op, "dist.reshard")
        self.current[result] = source
        op.discard()

    def compute(self, node: Node) -> None:
        op, annotation = node.op, dist_attr_of(node.op)
        assert annotation is not None
        inputs: list[SSAValue] = []
        for slot, value, dist in zip(node.space.operands, node.operands, annotation.operands):
            if dist is not None and slot.port.shape_only and self.unread and producer(value) in self.unread:
                value = self.constant("pd_op.full", spec_of(value).with_dist(dist), op, 0.0)
            elif dist is not None and (value in self.current or spec_of(value).dist is not dist):
                if slot.port.shape_only:
                    value = self.shaped_like(value, dist, op)
                else:
                    value = self.obtain(value, dist, op, f"{op.name} needs {slot.port.name}")
            inputs.append(value)
        if op.regions:
            self.regions(op)
        self.set_inputs(op, inputs)
        self.b.ops.append(op)
        owed = [(r, spec_of(r), d) for r, d in zip(node.results, annotation.results) if d and spec_of(r).dist is not d]
        for result, spec, dist in owed:
            retype(result, spec.with_dist(dist))
        if op.definition.has_lists:
            self.b.ops += [split for result in op.results if is_list(result) for split in users_of(result)[:1]]
            refresh_list_types(op)
        for slot, value, used in zip(node.space.operands, node.operands, inputs):
            if slot.written and slot.spec:
                self.written(value, used, op)
        for result, spec, _ in owed:
            if self.is_startup:
                # What derives from a variable must read the very value that `--params` overrides.
                self.current[result] = self.reshard(result, spec.placed, op, f"the result of {op.name}")
            elif result in self.needed_as_is:
                self.obtain(result, spec.placed, op, f"the result of {op.name}")

    def set_inputs(self, op: Op, inputs: Sequence[SSAValue]) -> None:
        remaining = iter(inputs)
        for index, old in enumerate(op.operand_values):
            kind = kind_of(old)
            if type(kind) is tuple:
                op.set_operand(index, self.b.like(op).combine([next(remaining) for _ in kind]))
                producer(old).discard()
            elif (new := next(remaining)) is not old:
                op.set_operand(index, new)

    def written(self, value: SSAValue, buffer: SSAValue, op: Op) -> None:
        """`op` has overwritten `buffer`, which stood for `value`. All other copies are stale."""
        for stale in (value, buffer):
            family = self.copies.pop(stale, [])
            family[:] = [copy for copy in family if copy is not stale]
        if buffer is value:
            return
        if not is_variable(producer(value)):
            self.current[value] = buffer
            return
        spec = spec_of(value)
        back = self.reshard(buffer, spec.placed, op, f"{op.name} writes back")
        annotation = OpDistAttr(spec.placed.mesh, (spec.dist, spec.dist), (spec.dist,))
        self.b.like(op).raw("pd_op.assign_out_", [back, value], [spec], {"op_dist_attr": annotation})

    def regions(self, op: Op) -> None:
        """Outer values are resharded before the op, so once for a loop. Copies that a body makes stay in it."""
        captured, overwritten = set(inputs_of(op)), set(self.accesses.written_by(op))
        changing = {value: self.current.get(value, value) for value in captured if value in overwritten}
        for node in (self.nodes[inner] for inner in walk([op]) if inner in self.nodes and inner is not op):
            annotation = None if node.op.definition.is_reshard else dist_attr_of(node.op)
            needs = annotation.operands if annotation else ()
            for slot, value, dist in zip(node.space.operands, node.operands, needs):
                if dist and value in captured and value not in changing and not slot.port.shape_only:
                    self.obtain(value, dist, op, f"{node.op.name} needs {slot.port.name}")
        outer = self.b.ops
        for body in bodies_of(op):
            for buffer in changing.values():
                self.written(buffer, buffer, op)
            before, self.b.ops = {value: list(family) for value, family in self.copies.items()}, []
            for inner in body_ops(body):
                self.visit(inner, None)
            set_body(body, self.b.ops)
            self.copies = {value: family for value, family in self.copies.items() if value in before}
            for value, family in self.copies.items():
                family[:] = [copy for copy in family if copy in before[value]]
        self.b.ops = outer
        if any(self.current.get(value, value) is not buffer for value, buffer in changing.items()):
            raise PirError("a region writes in place to a tensor that is placed otherwise", op, "yield the new value")


def partition(block: Block) -> bool:
    """Returns whether the program is distributed."""
    with stage("propagate", block.parent_op()):
        nodes, startup_nodes = propagate(block)
    with stage("partition", block.parent_op()):
        startup = startup_of(block)
        if nodes:
            set_body(block, _Partitioner(block, nodes, is_startup=False).run())
        if startup is not None and startup_nodes:
            set_body(startup, _Partitioner(startup, startup_nodes, is_startup=True).run())
    return bool(nodes)


@dataclass(frozen=True)
class Partition(Pass):
    """Inserts the reshards that operands and results are owed, after propagating whatever is not annotated.

    Equal and chained reshards fold, and one that nothing needs goes. An operand that is read only for its
    shape is never communicated. A variable that is updated in other placements is written back.
    """

    name = "partition"

    def run(self, module: ModuleOp) -> None:
        partition(module.body.block)
