from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...core.units import parse_bytes
from ..framework.base import Pass, option
from ..framework.patterns import rewrite_block, rewrite_until_stable
from ..lower_reshard import expand_reshards
from ..partition import partition
from .buckets import pack_buckets
from .patterns import (
    FOLDS,
    FoldReshardChain,
    RaiseStep,
    ReduceAfterLinearOp,
    RemoveIdentityReshard,
    RemoveUnusedReshard,
    ReuseEqualReshard,
)

__all__ = [
    "FoldReshardChain",
    "OptimizeCollectives",
    "RaiseStep",
    "ReduceAfterLinearOp",
    "RemoveIdentityReshard",
    "RemoveUnusedReshard",
    "ReuseEqualReshard",
]


@dataclass(frozen=True)
class OptimizeCollectives(Pass):
    """Lowers the reshards with fewer and smaller collectives. It first partitions the program, if need be.

    It reuses equal collectives, turns an all-reduce and a slice into a reduce-scatter, reduces a sum of partials
    once, drops communication whose result is unused, and packs small reductions on one group into buckets.
    """

    name = "optimize-collectives"

    bucket_size: int | str = option("25MiB", "the most bytes of one rank in a bucket; 0 turns packing off")

    def __post_init__(self) -> None:
        parse_bytes(self.bucket_size)

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        if partition(block):
            rewrite_block(block, [RaiseStep()])
            rewrite_until_stable(block, [*FOLDS, ReduceAfterLinearOp()])
            expand_reshards(module)
            pack_buckets(block, parse_bytes(self.bucket_size))
