from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...core.diagnostics import PirError
from ...dialects.pir.module import body_ops
from ..canonicalize import FoldReshapes, FoldTransposes, RemoveIdentityOp
from ..dce import remove_unused_ops
from ..editing.normal_form import normalize
from ..framework.base import Pass, option
from ..framework.patterns import rewrite_block
from ..fuse_attention import fuse_attention
from .activations import FuseGate, FuseGelu, FuseSilu
from .head_loss import FuseHeadLoss, SumHeadLoss
from .norms import FuseRmsNorm, NarrowRmsNorm, ScaleRmsNorm
from .rotary import FuseRotary

__all__ = [
    "Fuse",
    "FuseGate",
    "FuseGelu",
    "FuseHeadLoss",
    "FuseRmsNorm",
    "FuseRotary",
    "FuseSilu",
    "NarrowRmsNorm",
    "ScaleRmsNorm",
    "SumHeadLoss",
    "fuse",
]


def fuse(block: Block, loss: bool = True, summed: bool = True) -> None:
    """All but attention."""
    normalize(block)
    patterns = [FuseRmsNorm(), NarrowRmsNorm(), ScaleRmsNorm(), FuseRotary(), FuseSilu(), FuseGelu(), FuseGate()]
    rewrite_block(block, [*patterns, FuseHeadLoss()] if loss else patterns)
    # Each of these needs the ops that the last one left unused to be gone.
    remove_unused_ops(block)
    folding = [FoldTransposes(), FoldReshapes(), RemoveIdentityOp()]
    while rewrite_block(block, [SumHeadLoss(), *folding] if summed else folding):
        remove_unused_ops(block)


@dataclass(frozen=True)
class Fuse(Pass):
    """Replaces what a model writes out by fused ops, which keep less for backward and pass over memory less often.

    It finds RMS norms, rotary embeddings, gated activations, attention as `--fuse-attention` does, and the head's
    product with its cross-entropy, whose logits then never exist whole. Run it before `--backward` and `--propagate`.
    """

    name = "fuse"
    accepts_scheduled = False

    attention: bool = option(True, "fuse attention")
    loss: bool = option(True, "fuse the head's product with its cross-entropy")
    summed: bool = option(True, "take the sum over the tokens into that op, which then needs no second product")

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        trained = next((op for op in body_ops(block) if op.role != "forward"), None)
        if trained is not None:
            raise PirError(
                "--fuse needs a forward program, but this one has gradients", trained, "run it before --backward"
            )
        if self.attention:
            fuse_attention(block)
        fuse(block, self.loss, self.summed)
