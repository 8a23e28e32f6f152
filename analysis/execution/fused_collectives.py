"""Finds the matmul of each collective that has `with_matmul`. PyTorch runs the two as one op, on symmetric memory.

Such a collective gathers the positions of [rows, positions, width] for a matmul, or scatters those of its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects.dist.mesh import Group
from ...dialects.dist.tiles import Shape
from ...dialects.opdef.operation import Op, producer, sole_user, spec_of, users_of
from ...dialects.pd_op import AllGatherOp, MatmulGradOp, MatmulOp, ReduceScatterOp, ReshapeOp, TransposeOp
from ...dialects.pir.module import ranks_of
from .buckets import is_linear_layer
from .order import job_of
from .runs import is_models_own

_FIRST_TWO_SWAPPED = (1, 0, 2, 3)


class FusedCollective(NamedTuple):
    collective: Op
    matmul: Op
    # The reshapes and the transpose between the two.
    between: Sequence[Op]
    # The positions of all ranks: the matmul's operand after a gather, or its result before a reduction.
    whole: SSAValue

    @property
    def gathers(self) -> bool:
        return isinstance(self.collective, AllGatherOp)

    @property
    def shard(self) -> SSAValue:
        if self.gathers:
            return self.collective.operand_values[0]
        return self.collective.results[0]


def _swaps_blocks_and_rows(between: Sequence[Op], before: Shape) -> bool:
    """Whether the ops do just that to a tensor whose shape is first viewed as `before`."""
    transposes = [op for op in between if isinstance(op, TransposeOp)]
    if not transposes:
        return 1 in before[:2]
    first, *others = transposes
    return not others and spec_of(first.x).shape == before and tuple(first.perm) == _FIRST_TWO_SWAPPED


def _has_all_positions(whole: SSAValue, shard: SSAValue, ways: int) -> bool:
    shape = spec_of(shard).shape
    return len(shape) == 3 and spec_of(whole).shape == (shape[0], ways * shape[1], shape[2])


def rows_of(product: Op) -> SSAValue:
    """What its first result multiplies with the matrix."""
    if isinstance(product, MatmulGradOp):
        return product.out_grad
    return product.operand_values[0]


def multiplies(op: Op, x: SSAValue) -> bool:
    """Whether its first result is `x` times a matrix."""
    if not isinstance(op, MatmulOp | MatmulGradOp) or not is_linear_layer(op) or not spec_of(op.results[0]):
        return False
    return rows_of(op) is x


def _after_gather(gather: AllGatherOp, ops: Sequence[Op], position: dict[Op, int]) -> FusedCollective | None:
    between: list[Op] = []
    whole = gather.out
    while not _has_all_positions(whole, gather.x, gather.nranks):
        user = sole_user(whole)
        if not isinstance(user, ReshapeOp | TransposeOp):
            return None
        between.append(user)
        whole = user.out
    if not _swaps_blocks_and_rows(between, (gather.nranks, *spec_of(gather.x).shape)):
        return None
    matmul = min(users_of(whole), key=lambda user: position.get(user, -1), default=gather)
    if matmul not in position or not multiplies(matmul, whole):
        return None
    # The gather takes place only at the matmul, so nothing may reuse its operand's memory until then.
    for op in ops[position[gather] + 1 : position[matmul]]:
        if is_models_own(op) or op.definition.inplace or op.definition.communicates == "all_reduce":
            return None
    return FusedCollective(gather, matmul, between, whole)


def _before_reduction(reduction: ReduceScatterOp) -> FusedCollective | None:
    between: list[Op] = []
    whole = reduction.x
    while isinstance(maker := producer(whole), ReshapeOp | TransposeOp) and sole_user(whole):
        between.append(maker)
        whole = maker.x
    if not isinstance(maker, MatmulOp) or not is_linear_layer(maker) or not sole_user(whole):
        return None
    if not _has_all_positions(whole, reduction.out, reduction.nranks):
        return None
    rows, *rest = spec_of(reduction.out).shape
    if not _swaps_blocks_and_rows(between, (rows, reduction.nranks, *rest)):
        return None
    return FusedCollective(reduction, maker, between, whole)


def _shares_program(group: Group, program: Op) -> bool:
    """Members with another program might not fuse theirs."""
    ranks = set(ranks_of(program))
    return all(ranks.issuperset(ring) or ranks.isdisjoint(ring) for ring in group.rings)


def fused_collectives(ops: Sequence[Op]) -> list[FusedCollective]:
    """A collective that is not among them runs by itself."""
    marked = [op for op in ops if op.flag("with_matmul") and op.attr("group") and not op.flag("async_op")]
    if not marked:
        return []
    program = marked[0].parent_op()
    assert isinstance(program, Op)
    groups = {group for group in {op.attr("group") for op in marked} if _shares_program(group, program)}
    position = {op: index for index, op in enumerate(ops)}
    by_matmul: dict[Op, FusedCollective] = {}
    for op in marked:
        fused = None
        if isinstance(op, AllGatherOp):
            fused = _after_gather(op, ops, position)
        elif isinstance(op, ReduceScatterOp):
            fused = _before_reduction(op)
        if fused and op.attr("group") in groups and job_of(fused.matmul) == job_of(op):
            by_matmul.setdefault(fused.matmul, fused)
    return list(by_matmul.values())
