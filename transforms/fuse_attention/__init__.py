from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...core.diagnostics import warn
from ...dialects.pd_op import SoftmaxGradOp
from ...dialects.pir.module import body_ops
from ..canonicalize import FoldReshapes, RemoveIdentityOp
from ..dce import remove_unused_ops
from ..decompose import decompose
from ..framework.base import Pass
from ..framework.patterns import rewrite_block, rewrite_until_stable
from .folding import FoldBandMask, RemoveIdentityLookUp
from .masks import Constants
from .patterns import FuseWrittenOut, GroupHeads, UnmergeHeads


def fuse_attention(block: Block, finds_written_out: bool = True) -> None:
    decompose(block)
    if rewrite_block(block, [UnmergeHeads()]):
        rewrite_until_stable(block, [FoldReshapes(), RemoveIdentityOp()])
        remove_unused_ops(block)
    constants = Constants(body_ops(block))
    if finds_written_out:
        rewrite_block(block, [FuseWrittenOut(constants)])
    rewrite_block(block, [RemoveIdentityLookUp(constants), FoldBandMask(constants, finds_written_out), GroupHeads()])
    remove_unused_ops(block)


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Replaces attention that is written out by `flash_attn`, whose memory is linear in the sequence.

    A soft cap, a sink and a constant causal or windowed mask become attributes, padding and packing a mask of the keys
    alone, and repeated heads grouped ones. A key whose score a constant lowers by 9,000 or more counts as hidden. Run
    it before `--backward` and `--propagate`.
    """

    name = "fuse-attention"

    def run(self, module: ModuleOp) -> None:
        ops = body_ops(module.body.block)
        trained = next((op for op in ops if op.role == "backward" and isinstance(op, SoftmaxGradOp)), None)
        if trained is not None:
            warn("attention whose gradient is written out stays so", trained, "run --fuse-attention before --backward")
        fuse_attention(module.body.block)
