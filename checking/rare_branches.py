"""Steers a run into the branches that ordinary inputs leave out: clipping, an overflow, and large logits."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..analysis.training import readers_of
from ..dialects.opdef.operation import Op, producer
from ..dialects.pd_op import (
    CheckFiniteAndUnscaleInplaceOp,
    ClipOp,
    MaximumOp,
    SquaredL2NormOp,
    UpdateLossScalingInplaceOp,
)
from ..dialects.pir.module import all_ops, name_of
from ..kernels.dtypes import Array, widened
from ..runtime.backends.simulator import simulate
from ..runtime.inputs import Inputs
from ..runtime.interpreter import InterpretedRank, OperandHook
from .comparison import finite_share

# Past this, `exp` overflows even in float64.
_LARGE_LOGIT = 1000
_GROWTHS = (4, 32, 256, 2048)


class Trial(NamedTuple):
    """One more comparison, in which each program's operands are changed to the same effect."""

    what: str
    updates: int
    in_source: OperandHook
    in_lowered: OperandHook


def _update_of(rank: InterpretedRank) -> int:
    return rank.step // rank.program.main.micro_batches


def _serves_update(op: Op) -> bool:
    """`--offload` has backward take the gradients' norms, before they leave the device."""
    if op.role == "backward" and isinstance(op, SquaredL2NormOp):
        return all(reader.role == "optimize" for reader in readers_of(op.out))
    return op.role == "optimize"


def _in_update(module: ModuleOp, kind: type[Op]) -> list[Op]:
    return [op for op in all_ops(module) if isinstance(op, kind) and _serves_update(op)]


def _scaling(kind: type[Op], factor: float) -> OperandHook:
    def hook(rank: InterpretedRank, op: Op, operands: list[Any]) -> list[Any]:
        if isinstance(op, kind) and _serves_update(op):
            return [operands[0] * factor, *operands[1:]]
        return operands

    return hook


class BranchWatch:
    """Notes how near the first update of a run comes to each branch."""

    def __init__(self) -> None:
        # Gradients over the bound that they are clipped to.
        self.norm_ratio = self.value_ratio = 0.0
        # Each rank's gradients as they are checked for an overflow, by their shape and two sums.
        self.checked: dict[tuple[int, Op, int], tuple[tuple[int, ...], float, float]] = {}

    def __call__(self, rank: InterpretedRank, op: Op, operands: list[Any]) -> list[Any]:
        if op.role != "optimize" or _update_of(rank):
            return operands
        with np.errstate(all="ignore"):
            if isinstance(op, MaximumOp) and operands[0].size == operands[1].size == 1:
                self.norm_ratio = float(widened(operands[0]).sum() / widened(operands[1]).sum())
            elif isinstance(op, ClipOp) and operands[0].size:
                self.value_ratio = float(np.abs(widened(operands[0])).mean() / np.abs(widened(operands[2])).sum())
            elif isinstance(op, CheckFiniteAndUnscaleInplaceOp):
                for index, tile in enumerate(map(widened, operands[0])):
                    if tile.size and np.isfinite(tile).all():
                        self.checked[rank.rank or 0, op, index] = (
                            tile.shape,
                            float(tile.sum()),
                            float(np.abs(tile).sum()),
                        )
        return operands

    def rarest_tile(self, rank: int) -> set[tuple[int, Op, int]]:
        """Of a rank's gradients, the one that the fewest ranks hold, with all its replicas."""

        def replicas(shape: tuple[int, ...], total: float, size: float) -> set[tuple[int, Op, int]]:
            return {
                key
                for key, other in self.checked.items()
                if other[0] == shape and max(abs(other[1] - total), abs(other[2] - size)) <= 1e-6 * size
            }

        return min((replicas(*sums) for key, sums in self.checked.items() if key[0] == rank), key=len)


def _overflowing(watch: BranchWatch) -> OperandHook:
    """The first update overflows on the first rank, and the second on the last."""
    ranks = sorted(rank for rank, _, _ in watch.checked)
    tiles = {0: watch.rarest_tile(ranks[0]), 1: watch.rarest_tile(ranks[-1])}

    def hook(rank: InterpretedRank, op: Op, operands: list[Any]) -> list[Any]:
        if not isinstance(op, CheckFiniteAndUnscaleInplaceOp):
            return operands
        chosen = tiles.get(_update_of(rank), ())
        members = [
            np.full_like(x, np.inf) if (rank.rank or 0, op, i) in chosen else x for i, x in enumerate(operands[0])
        ]
        return [members, *operands[1:]]

    return hook


def trials(source: ModuleOp, lowered: ModuleOp, inputs: Inputs) -> Iterator[Trial | str]:
    """A string names a branch of the source that cannot be reached in both programs. `inputs` make one update."""
    kinds = (SquaredL2NormOp, ClipOp, CheckFiniteAndUnscaleInplaceOp)
    by_norm, by_value, unscales = (bool(_in_update(source, kind)) for kind in kinds)
    if not (by_norm or by_value or unscales):
        return
    ours, theirs = BranchWatch(), BranchWatch()
    simulate(source, inputs, on_operands=ours)
    if by_norm and _in_update(source, MaximumOp):
        if 0 < ours.norm_ratio < np.inf and _in_update(lowered, SquaredL2NormOp):
            for what, ratio in (("above", 4), ("below", 0.25)):
                hook = _scaling(SquaredL2NormOp, ratio / ours.norm_ratio)
                yield Trial(f"with the gradients' norm {what} the bound for clipping", 1, hook, hook)
        else:
            yield "clipping by norm"
    if by_value:
        if 0 < ours.value_ratio < np.inf and _in_update(lowered, ClipOp):
            hook = _scaling(ClipOp, 1 / ours.value_ratio)
            yield Trial("with some gradients clipped by value", 1, hook, hook)
        else:
            yield "clipping by value"
    if unscales:
        simulate(lowered, inputs, on_operands=theirs)
        scales = [producer(op.operand_values[2]) for op in _in_update(source, UpdateLossScalingInplaceOp)]
        # With two loss scales, an overflow under one is not an overflow under the other.
        if ours.checked and theirs.checked and len({name_of(op) for op in scales if op.definition.declares}) <= 1:
            yield Trial("with an overflow in one rank's gradients", 3, _overflowing(ours), _overflowing(theirs))
        else:
            yield "an overflow of the gradients"


def grown(inputs: Inputs, names: Collection[str], factor: float) -> Inputs:
    def grow(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array * np.float32(factor) if name in names else array for name, array in arrays.items()}

    return replace(inputs, params=grow(inputs.params), feeds=grow(inputs.feeds))


def growth_for_large_logits(source: ModuleOp, inputs: Inputs, names: Collection[str]) -> int | None:
    """By how much the inputs `names` must grow to make all logits large, as far as the source stays finite."""
    found, largest = None, dict[Op, float]()

    def note(rank: InterpretedRank, op: Op, operands: list[Any]) -> list[Any]:
        if op.definition.logits:
            logits = widened(operands[op.operand_values.index(op.operand(op.definition.logits))])
            largest[op] = float(logits.max(initial=0, where=np.isfinite(logits)))
        return operands

    for factor in _GROWTHS:
        if finite_share(simulate(source, grown(inputs, names, factor), on_operands=note)) < 1:
            break
        found = factor
        if min(largest.values(), default=_LARGE_LOGIT) >= _LARGE_LOGIT:
            break
    return found
