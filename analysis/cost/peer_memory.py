"""The time of a matmul that PyTorch fuses with its collective, on the symmetric memory of one node."""

from __future__ import annotations

from ...dialects.opdef.operation import spec_of
from ...dialects.opdef.work import Kernel
from ..execution.fused_collectives import FusedCollective
from .cluster import Cluster
from .kernels import kernel_seconds

# The ranks meet before and after they fill their workspace, and at the end.
_BARRIERS = 3


def has_peer_memory(fused: FusedCollective, cluster: Cluster) -> bool:
    return bool(cluster.rates.peer_memory) and cluster.nodes_of(fused.collective.attr("group")) == 1


def added_seconds(fused: FusedCollective, cluster: Cluster) -> float:
    """Beyond the plain matmul's.

    There is one matmul for each rank's positions. Meanwhile the copy engines move the next shard, at no cost to it.
    """
    ways = fused.collective.attr("group").size
    weight = spec_of(fused.matmul.operand_values[1])
    result = spec_of(fused.matmul.results[0])
    tokens = result.size // max(result.shape[-1], 1)
    depth = weight.size / max(result.shape[-1], 1)

    def matmul_seconds(rows: float) -> float:
        traffic = weight.nbytes + rows * sum(weight.shape) * weight.itemsize
        return kernel_seconds(Kernel(traffic, 0, 2 * rows * weight.size, weight.dtype, depth, weight.shape), cluster)

    shard = spec_of(fused.shard).nbytes
    piece = matmul_seconds(tokens / ways)
    transfer = shard / cluster.inside.bandwidth + cluster.inside.latency
    seconds = max(ways * piece, (ways - 1) * transfer + piece)
    seconds += _BARRIERS * (cluster.rates.launch + cluster.inside.latency)
    if fused.gathers:
        # The rank's own shard is copied into the workspace, and into the gathered tensor.
        seconds += 2 * kernel_seconds(Kernel(2 * shard), cluster)
    else:
        # The ranks' partial results are summed.
        seconds += kernel_seconds(Kernel((ways + 1) * shard), cluster)
    return max(seconds - matmul_seconds(tokens), 0.0)
