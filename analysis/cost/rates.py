"""How fast a device runs kernels. The files in `presets/` have each constant's source."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """The defaults describe an ideal device, on which only arithmetic takes time."""

    # Shares of the device's FLOP/s: what a large 16-bit product sustains, and attention with heads of width 128.
    efficiency: float = 1.0
    attention_efficiency: float = 1.0
    # Shares of that rate of attention: FlashAttention 2, `flex_attention`, and the memory-efficient kernel.
    flash_share: float = 1.0
    flex_share: float = 1.0
    efficient_share: float = 1.0
    # The peak in float32, as a share of the 16-bit one.
    float32_share: float = 1.0
    # How many times faster a large product is in 8 bits than in 16.
    float8_speedup: float = 1.0
    # Bytes a second, and elements a second in a kernel that works out each element's address.
    memory_bandwidth: float = math.inf
    element_rate: float = math.inf
    # Seconds that every kernel takes on top.
    launch: float = 0.0
    # Starting and finishing a product's tile takes as long as this many steps along its contracted dimension.
    ramp: float = 0.0
    # A 16-bit product slows down in proportion where its rows are no multiple of this many elements.
    alignment: int = 1
    # The share of an overlapped collective's time that the computing beside it loses.
    contention: float = 0.0
    # 1 if the devices of a node can read each other's memory.
    peer_memory: int = 0
    # Seconds that the host takes to issue a kernel or a view, and 1 if the device meanwhile runs the earlier ones.
    host: float = 0.0
    runs_ahead: int = 1
