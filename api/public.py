"""The names that `pir_opt.api` offers."""

from ..analysis.cost.cluster import Cluster, Link
from ..checking.check import check
from ..checking.numeric import CheckResult
from ..core.diagnostics import PirError, PirRemark, PirWarning, UsageError, remark
from ..dialects.dist.mesh import Mesh
from ..dialects.dist.placement import (
    Open,
    Partial,
    Placement,
    Replicate,
    Shard,
    TensorDistAttr,
    to_dim_map,
    to_placements,
)
from ..dialects.dist.tensors import Spec
from ..dialects.opdef.classes import op_class
from ..dialects.opdef.definition import OpDef
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.opdef.rule import Rule, factors
from ..dialects.opdef.schema import Attr, Call
from ..dialects.opdef.traits import Communicates, DrawsRandomNumbers, IsProduct, IsView, WritesInPlace
from ..dialects.opdef.work import Kernel
from ..dialects.pd_op.elementwise import Elementwise
from ..formats.paddle.models import from_paddle
from ..formats.torch.plans import plan_from_transformers
from ..kernels.dispatch import kernel
from ..kernels.torch_kernels import torch_kernel
from ..planning.report import Report, report
from ..planning.search.plans import TrainingPlan, plan
from ..runtime.backends.mpi_launch import mpi_command
from ..runtime.results import Result
from ..runtime.running import run
from ..transforms.auto_shard import AutoShard
from ..transforms.backward import Backward
from ..transforms.canonicalize import Canonicalize
from ..transforms.check_finite import CheckFinite
from ..transforms.cse import CSE
from ..transforms.cut_at_outputs import CutAtOutputs
from ..transforms.dce import DCE
from ..transforms.decompose import Decompose
from ..transforms.dist_to_dense import DistToDense, lower
from ..transforms.float8 import Float8
from ..transforms.forward_only import ForwardOnly
from ..transforms.framework.base import Pass, option
from ..transforms.framework.driver import transform
from ..transforms.framework.patterns import apply_patterns
from ..transforms.fuse import Fuse
from ..transforms.fuse_attention import FuseAttention
from ..transforms.gradient_merge import GradientMerge
from ..transforms.inline import Inline
from ..transforms.layout import Layout
from ..transforms.legalize_for_paddle import LegalizeForPaddle
from ..transforms.lower_reshard import LowerReshard
from ..transforms.master_weights import MasterWeights
from ..transforms.mix_to_dist import MixToDist
from ..transforms.offload import Offload
from ..transforms.optimize_collectives import OptimizeCollectives
from ..transforms.optimizer import Optimizer
from ..transforms.outline_layers import OutlineLayers
from ..transforms.overlap import Overlap
from ..transforms.own_rows import OwnRows
from ..transforms.partition import Partition
from ..transforms.pipeline import Pipeline
from ..transforms.pipeline.schedules import B, F, W, schedule
from ..transforms.print_rules import PrintRules
from ..transforms.propagate import Propagate
from ..transforms.prune_ranks import PruneRanks
from ..transforms.quantize_once import QuantizeOnce
from ..transforms.recompute import Recompute
from ..transforms.recompute_cheap import RecomputeCheap
from ..transforms.recompute_mlps import RecomputeMlps
from ..transforms.regather import Regather
from ..transforms.remove_useless_comm import RemoveUselessComm
from ..transforms.set_shapes import SetShapes
from ..transforms.shard import ShardByPlan
from ..transforms.shard_layers import ShardLayers
from ..transforms.split_context import SplitContext
from ..transforms.split_stages import SplitStages
from ..transforms.stack_ranks import StackRanks
from ..transforms.tile import Tile
from ..transforms.tune_for_torch import TuneForTorch
from ..transforms.unpack_weights import UnpackWeights
from ..transforms.unpad import Unpad
from ..transforms.zero import Zero
from .builder import Builder
from .files import export_paddle, export_torch, load, load_arrays, parse, save, to_text
from .importing import from_torch, import_torch_op
from .passes import ops, rewrite
from .tensor import Tensor
from .training import distribute, distribute_trainer, parallelize

__all__ = [
    "CSE",
    "DCE",
    "Attr",
    "AutoShard",
    "B",
    "Backward",
    "Builder",
    "Call",
    "Canonicalize",
    "CheckFinite",
    "CheckResult",
    "Cluster",
    "Communicates",
    "CutAtOutputs",
    "Decompose",
    "DistToDense",
    "DrawsRandomNumbers",
    "Elementwise",
    "Emitter",
    "F",
    "Float8",
    "ForwardOnly",
    "Fuse",
    "FuseAttention",
    "GradientMerge",
    "Inline",
    "IsProduct",
    "IsView",
    "Kernel",
    "Layout",
    "LegalizeForPaddle",
    "Link",
    "LowerReshard",
    "MasterWeights",
    "Mesh",
    "MixToDist",
    "Offload",
    "Op",
    "OpDef",
    "Open",
    "OptimizeCollectives",
    "Optimizer",
    "OutlineLayers",
    "Overlap",
    "OwnRows",
    "Partial",
    "Partition",
    "Pass",
    "Pipeline",
    "PirError",
    "PirRemark",
    "PirWarning",
    "Placement",
    "PrintRules",
    "Propagate",
    "PruneRanks",
    "QuantizeOnce",
    "Recompute",
    "RecomputeCheap",
    "RecomputeMlps",
    "Regather",
    "RemoveUselessComm",
    "Replicate",
    "Report",
    "Result",
    "Rule",
    "SetShapes",
    "Shard",
    "ShardByPlan",
    "ShardLayers",
    "Spec",
    "SplitContext",
    "SplitStages",
    "StackRanks",
    "Tensor",
    "TensorDistAttr",
    "Tile",
    "TrainingPlan",
    "TuneForTorch",
    "UnpackWeights",
    "Unpad",
    "UsageError",
    "W",
    "WritesInPlace",
    "Zero",
    "apply_patterns",
    "check",
    "distribute",
    "distribute_trainer",
    "export_paddle",
    "export_torch",
    "factors",
    "from_paddle",
    "from_torch",
    "import_torch_op",
    "kernel",
    "load",
    "load_arrays",
    "lower",
    "mpi_command",
    "op_class",
    "ops",
    "option",
    "parallelize",
    "parse",
    "plan",
    "plan_from_transformers",
    "remark",
    "report",
    "rewrite",
    "run",
    "save",
    "schedule",
    "spec_of",
    "to_dim_map",
    "to_placements",
    "to_text",
    "torch_kernel",
    "transform",
]
