"""From a placed forward program to the step that the ranks run."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ...dialects.pir.module import body_ops, meshes_in, programs_of
from ...transforms.backward import Backward
from ...transforms.framework.base import Pass
from ...transforms.framework.driver import transform
from ...transforms.gradient_merge import GradientMerge
from ...transforms.optimize_collectives import OptimizeCollectives
from ...transforms.optimizer import Optimizer
from ...transforms.overlap import Overlap
from ...transforms.pipeline import Pipeline
from ...transforms.recompute import Recompute
from ...transforms.tune_for_torch import TuneForTorch
from ...transforms.zero import Zero
from .layout import Layout

OPTIMIZER = Optimizer(kind="adamw", clip=1.0)
# A smaller chunk loses more to the latency of its collective than it hides.
_IN_CHUNKS = Overlap(chunks=4, chunk_size="32MiB")
TRAINING = (Backward(weighted=True), OPTIMIZER)


def sharding(step: ModuleOp, layout: Layout) -> list[Pass]:
    """A plan file names its own axes, and `--zero` then finds the one that splits the batch."""
    axes = [axis for axis in layout.mesh.names if axis != "tp"]
    is_ours = all(set(axes) <= set(mesh.names) for mesh in meshes_in(body_ops(step.body.block)))
    return [Zero(layout.zero, ",".join(axes) if is_ours else None, layout.zero_group or None)] if layout.zero else []


def lowering(step: ModuleOp, layout: Layout, micro_batches: int) -> list[Pass]:
    passes: list[Pass] = []
    if any("fwd_recompute_id" in op.attributes for op in body_ops(step.body.block)):
        passes.append(Recompute(selective=layout.recompute == "selective"))
    passes += sharding(step, layout)
    if micro_batches > 1:
        passes.append(GradientMerge(steps=micro_batches, wide=layout.accumulate == "f32"))
    if layout.pp > 1 or layout.splits_backward:
        passes.append(Pipeline(schedule=layout.schedule_name, micro_batches=micro_batches))
    return [*passes, OptimizeCollectives(), _IN_CHUNKS if layout.tp_overlap else Overlap(), TuneForTorch()]


def lowered(step: ModuleOp, layout: Layout, micro_batches: int) -> ModuleOp:
    module = transform(step, *lowering(step, layout, micro_batches))
    for program in programs_of(module) if layout.compiled else ():
        program.set_attr("compiled", True)
    return module
