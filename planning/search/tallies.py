"""Counts the seconds, bytes and weights of each unit in a step for one device. The rough estimates start from these."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.computing import Computing
from ...analysis.execution.order import Execution
from ...analysis.execution.storage import buffer_spec
from ...analysis.layers import Layer, layer_names
from ...dialects.opdef.operation import spec_of
from ...dialects.pd_op import FlashAttnOp
from ...dialects.pir.module import body_ops, inside, is_weight, name_of, programs_of
from ...dialects.pir.routed import RoutedOp
from ...transforms.dist_to_dense import lower
from ...transforms.editing.normal_form import normalize
from ...transforms.layout.keys import ParallelLayout
from ...transforms.recompute.segments import selectively_kept
from ...transforms.recompute_mlps import mlp_interiors
from .units import StandIns, boundary_bytes, layers_of, places_of, units_of_weights

# Its keys:
#   forward or backward, with matmuls, others or launches    seconds
#   cheap                 the seconds of what selective recompute runs again
#   none, selective       the bytes that are kept for backward under that kind of recompute
#   inner                 the part of none that lies inside an MLP, and that a tile never holds whole
#   keys, routed          the bytes of attention's keys and values, and of the tokens that go to experts
#   weights, experts      the elements of all weights, and of the experts'
#   tensors               the number of weights
Tally = Counter[str]
# These do not grow with the rows.
_PER_STEP = ("weights", "tensors", "experts", "forward launches", "backward launches")


class Tallies(NamedTuple):
    """They are for one row of the batch."""

    embedding: Tally
    layers: Sequence[Tally]
    head: Tally
    # The bytes that one layer hands to the next.
    boundary: float


def seconds_in(tally: Tally) -> float:
    return sum(value for key, value in tally.items() if key.startswith(("forward", "backward")))


def scaled(tally: Tally, factor: float, but: Collection[str] = ()) -> Tally:
    result = Counter(tally)
    for key in tally.keys() - set(but):
        result[key] *= factor  # pyright: ignore[reportArgumentType]
    return result


def _by_unit(step: ModuleOp, layers: Sequence[Layer], cluster: Cluster, compiled: bool) -> dict[int, Tally]:
    block = inside(programs_of(lower(step))[0])
    normalize(block)
    computing = Computing(Execution(block), compiled)
    ops = computing.execution.ops
    places = places_of(ops, layers, layer_names(body_ops(step.body.block)))
    weight_units = units_of_weights(ops, places)
    views = computing.views
    seconds = computing.seconds(cluster, 0)
    read_in_backward = {views.owner(buffer) for op in ops if op.role == "backward" for buffer in views.read_by(op)}
    costly = selectively_kept([op for op in ops if op.role == "forward"])
    inner = {op for interior in mlp_interiors(ops) for op in interior}
    tallies: dict[int, Tally] = defaultdict(Counter)
    for op in ops:
        if op.definition.is_plumbing or op.role == "optimize":
            continue
        if is_weight(op):
            tallies[min(weight_units.get(name_of(op), [0]))].update(weights=spec_of(op.results[0]).size, tensors=1)
            continue
        tally = tallies[places[op].unit]
        if op in seconds:
            kind = "others"
            if op.definition.is_product:
                kind = "matmuls"
            tally.update({f"{op.role} {kind}": seconds[op] - cluster.rates.launch})
            tally.update({f"{op.role} launches": cluster.rates.launch})
            if op.role == "forward" and op not in costly:
                tally.update({"cheap": seconds[op]})
        if op.role == "forward" and op.operand_values:
            for buffer in views.made_by(op):
                spec = buffer_spec(buffer)
                if spec is None or buffer in views.owners:
                    continue
                if buffer in read_in_backward:
                    tally["none"] += spec.nbytes
                if buffer in read_in_backward and op in inner:
                    tally["inner"] += spec.nbytes
                if op in costly:
                    tally["selective"] += spec.nbytes
        if isinstance(op, FlashAttnOp):
            tally["keys"] += spec_of(op.k).nbytes + spec_of(op.v).nbytes
        if isinstance(op, RoutedOp):
            if op.down:
                first_product = spec_of(op.ids).size * math.prod(spec_of(op.up).shape[1:3]) * spec_of(op.x).itemsize
                tally.update(none=first_product, inner=first_product)
            tally["routed"] += spec_of(op.x).nbytes
            tally["experts"] += sum(spec_of(weight).size for weight in (op.up, op.down) if weight)
    return tallies


def tallies_of(step: ModuleOp, stand_ins: StandIns, count: int, layout: ParallelLayout, cluster: Cluster) -> Tallies:
    """`step` is for one device. Without stand-ins, it is taken for `count` equal layers."""
    ops = body_ops(step.body.block)
    layers = layers_of(ops)
    by_unit = _by_unit(step, layers, cluster, bool(layout.compiled))
    units = [scaled(by_unit[unit], 1 / layout.micro_batch, but=_PER_STEP) for unit in range(2 * len(layers) + 1)]
    boundary = boundary_bytes(ops, places_of(ops, layers, layer_names(ops))) / layout.micro_batch
    if not stand_ins:
        return Tallies(Counter(), [scaled(sum(units, Counter()), 1 / count)] * count, Counter(), boundary)
    by_layer = {layer: units[2 * index + 1] for index, layer in enumerate(layers)}
    outside_layers = sum(units[:-1:2], Counter())
    return Tallies(outside_layers, [by_layer[like] for _, like in stand_ins], units[-1], boundary)
