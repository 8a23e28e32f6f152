import math
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError
from ...core.sizes import Size, divides
from ...dialects.dist.attributes import Ranks
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import Shard, splitting_axes
from ...dialects.dist.tensors import DYNAMIC, Kind, Spec, specs_of
from ...dialects.opdef.operation import Op, kind_of, set_ops, walk
from ...dialects.pir.adoption import adopted
from ...dialects.pir.module import (
    all_blocks,
    body_ops,
    clone_op,
    is_dense,
    programs_of,
    ranks_of,
    set_body,
    without_dead_ops,
)
from ..framework.base import Pass
from ..framework.driver import transform
from ..framework.patterns import LoweringRewriter, rewrite_block
from ..framework.stages import stage
from ..lower_reshard import expand_reshards
from ..prune_ranks import prune_ranks
from ..remove_useless_comm import remove_useless_comm
from .patterns import (
    PATTERNS,
    EraseDistributedTypes,
    LocalizeOp,
    LowerAllGather,
    LowerAllReduce,
    LowerAllToAll,
    LowerBucket,
    LowerExchange,
    LowerReduceScatter,
    LowerRelabel,
    LowerSlice,
    LowerToPartial,
    RecordLayout,
)
from .placing import PlaceNewOp
from .routes import send_rows_once
from .tiles import tile_sizes, uneven_splits

__all__ = [
    "DistToDense",
    "EraseDistributedTypes",
    "LocalizeOp",
    "LowerAllGather",
    "LowerAllReduce",
    "LowerAllToAll",
    "LowerBucket",
    "LowerExchange",
    "LowerReduceScatter",
    "LowerRelabel",
    "LowerSlice",
    "LowerToPartial",
    "PlaceNewOp",
    "RecordLayout",
    "dist_to_dense",
    "is_lowered",
    "lower",
    "split_by_tile_shape",
]


def _distributed_specs(program: Op) -> dict[Spec, Op]:
    kinds: dict[Kind, Op] = {}
    for op in walk([program]):
        for result in op.results:
            kinds.setdefault(kind_of(result), op)
    return {spec: op for kind, op in kinds.items() for spec in specs_of(kind) if spec.dist}


def _shape_classes(program: Op) -> list[list[int]]:
    """Ranks share a dense program only if all their local shapes agree, which uneven shards prevent."""
    ranks, uneven = ranks_of(program), dict[tuple[Mesh, tuple[int, ...], int], None]()
    for spec, op in _distributed_specs(program).items():
        dist = spec.placed
        if ranks[0] not in dist.mesh:
            raise PirError(f"rank {ranks[0]} is outside the mesh of this op's result", op)
        for dim in {p.dim for ways, p in zip(dist.mesh.shape, dist.placements) if ways > 1 and isinstance(p, Shard)}:
            if spec.shape[dim] == DYNAMIC:
                raise PirError(f"dimension {dim} of {spec} is both dynamic and sharded", op, "fix it with --set-shapes")
            ways = math.prod(dist.mesh.shape[axis] for axis in splitting_axes(dist.placements, dim))
            if isinstance(spec.shape[dim], Size) and not divides(ways, spec.shape[dim]):
                message = f"dimension {dim} of {spec} does not split evenly for all values of its symbols"
                raise PirError(message, op, "fix it with --set-shapes")
        uneven.update(dict.fromkeys(uneven_splits(spec)))
    classes: dict[tuple[int, ...], list[int]] = {}
    sizes = [map(tile_sizes(*split).__getitem__, ranks) for split in uneven]
    for rank, *own in zip(ranks, *sizes):
        classes.setdefault(tuple(own), []).append(rank)
    return list(classes.values())


def split_by_tile_shape(module: ModuleOp) -> None:
    """Gives ranks whose tiles differ in shape programs of their own, as the patterns need."""
    programs: list[Op] = []
    for program in programs_of(module):
        classes = _shape_classes(program)
        for copy, ranks in zip([*(clone_op(program, {}) for _ in classes[1:]), program], classes):
            copy.set_attr("ranks", Ranks(ranks))
            programs.append(copy)
    set_ops(module.body.block, sorted(programs, key=ranks_of))


def dist_to_dense(module: ModuleOp) -> None:
    if programs_of(module):
        for block in all_blocks(module):
            rewrite_block(block, [PlaceNewOp()])
        expand_reshards(module)
    prune_ranks(module)
    with stage("localize", module):
        split_by_tile_shape(module)
        for block in all_blocks(module):
            rewrite_block(block, PATTERNS, LoweringRewriter)
            rewrite_block(block, [EraseDistributedTypes()], LoweringRewriter)
            set_body(block, without_dead_ops(body_ops(block)))
            send_rows_once(block)
    with stage("remove-useless-comm", module):
        remove_useless_comm(module)


@dataclass(frozen=True)
class DistToDense(Pass):
    """Produces every rank's dense program. It first runs whichever earlier lowering steps the input still needs.

    Each value gets its local type, shapes in attributes and operands become local, and reshard steps become
    Paddle's collectives. Inputs and outputs keep a `layout`, so that the program still runs on global arrays.
    """

    name = "dist-to-dense"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        dist_to_dense(module)


def lower(module: ModuleOp) -> ModuleOp:
    """Every rank's dense program. A module that is dense already is returned as it is."""
    module = adopted(module, keeps_calls=True)
    return module if is_lowered(module) else transform(module, DistToDense())


def is_lowered(module: ModuleOp) -> bool:
    """Paddle's per-rank startup programs keep distributed types, although there is nothing left to lower."""
    return is_dense(module) or any("rings" in program.attributes for program in programs_of(module))
