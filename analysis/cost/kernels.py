"""The time of one op's kernels on a device."""

from __future__ import annotations

import math

from ...core.caching import bounded_cache
from ...dialects.dist.tensors import FLOAT8, LOW
from ...dialects.opdef.definition import hook_of
from ...dialects.opdef.schema import Call
from ...dialects.opdef.work import Kernel, made_by, read_by, traffic_of
from ...dialects.pd_op.elementwise import Elementwise
from .cluster import Cluster

# The head width for which a device's attention efficiency is stated.
_HEAD = 128


def kernel_seconds(kernel: Kernel, cluster: Cluster) -> float:
    rates = cluster.rates
    rate = cluster.flops * (rates.attention_efficiency if kernel.keys else rates.efficiency)
    work = kernel.flops * (1 + rates.ramp / max(kernel.depth, 1))
    if kernel.keys:
        # Softmax is the ramp of each block of scores, and the blocks at the mask's edge are worked in full.
        work *= (1 + 2 * rates.ramp / kernel.keys) / (1 + rates.ramp / _HEAD)
    if kernel.dtype in FLOAT8:
        rate *= rates.float8_speedup
    elif kernel.dtype in LOW:
        rate *= math.gcd(rates.alignment, *kernel.rows) / rates.alignment
        shares = {"flash": rates.flash_share, "flex": rates.flex_share, "efficient": rates.efficient_share}
        rate *= shares.get(kernel.method, 1)
    else:
        rate *= rates.float32_share
    moving = max(kernel.traffic / rates.memory_bandwidth, kernel.indexed / rates.element_rate)
    return rates.launch + max(work / rate, moving)


def _plain(c: Call, is_strided: bool) -> Kernel:
    """It reads each operand and writes each result once."""
    read, made = read_by(c), made_by(c)
    definition = c.definition.forward or c.definition.pure_form or c.definition
    size = max((spec.size for spec in made), default=0)
    is_mixed = any(1 < spec.size < size or spec.itemsize < made[0].itemsize for spec in read if spec.is_float and made)
    indexed = size if is_strided or (is_mixed and isinstance(definition, Elementwise)) else 0
    dtype = read[0].dtype if read and definition.is_product else "float32"
    return Kernel(traffic_of(c), indexed, c.definition.flops(c), dtype)


@bounded_cache
def kernels_of(c: Call, is_strided: bool = False) -> list[Kernel]:
    """For an op that is no view."""
    if own := hook_of(c.definition, "kernels"):
        return list(own(c))
    return [_plain(c, is_strided)] if read_by(c) or made_by(c) else []


@bounded_cache
def op_seconds(c: Call, cluster: Cluster, is_strided: bool = False) -> float:
    return sum(kernel_seconds(kernel, cluster) for kernel in kernels_of(c, is_strided))
