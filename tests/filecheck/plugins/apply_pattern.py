"""`--apply-pattern="pattern=Name"`: one of the built-in patterns, reused as a user would."""

from dataclasses import dataclass

from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker

from pir_opt.transforms import (
    canonicalize,
    dce,
    dist_to_dense,
    fuse,
    lower_reshard,
    optimize_collectives,
    remove_useless_comm,
    tune_for_torch,
)
from pir_opt.transforms.unpad import folding

HOMES = (
    folding,
    canonicalize,
    dce,
    dist_to_dense,
    fuse,
    lower_reshard,
    tune_for_torch,
    optimize_collectives,
    remove_useless_comm,
)


@dataclass(frozen=True)
class ApplyPattern(ModulePass):
    name = "apply-pattern"

    pattern: str

    def apply(self, ctx, op):
        found = next(getattr(home, self.pattern) for home in HOMES if hasattr(home, self.pattern))
        PatternRewriteWalker(found()).rewrite_module(op)
