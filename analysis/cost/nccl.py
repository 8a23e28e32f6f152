"""NCCL's model of a collective's time: the best of its algorithms and protocols, each a latency plus a transfer."""

from __future__ import annotations

import math
from typing import NamedTuple


class _Protocol(NamedTuple):
    """The share of the bandwidth that it reaches, and microseconds for the start, a hop in a node, and one between."""

    share: float
    ring: tuple[float, float, float]
    tree: tuple[float, float, float]


# LL, LL128 and Simple, from NCCL 2.21's tuning tables.
_PROTOCOLS = (
    _Protocol(1 / 6, (6.6, 0.6, 2.7), (6.8, 0.6, 5.0)),
    _Protocol(0.92, (14.0, 1.9, 4.0), (14.0, 1.25, 8.5)),
    _Protocol(1.0, (8.4, 3.4, 14.0), (0.0, 28.0, 28.0)),
)
# A cluster states the two hops of the Simple ring, and the other latencies scale with those.
HOP_INSIDE, HOP_BETWEEN = 3.4e-6, 14e-6


def collective_seconds(kind: str, transfer: float, ranks: int, nodes: int, inside: float, between: float) -> float:
    """`transfer` is the time that a ring's bytes take at the full bandwidth. The last two are the hops' latencies."""
    if ranks < 2:
        return 0.0
    scales = (1e-6 * inside / HOP_INSIDE,) * 2 + (1e-6 * between / HOP_BETWEEN,)
    laps = 2 if kind == "all_reduce" else 1
    steps, crossings = laps * (ranks - 1), 0 if nodes == 1 else 2 * nodes if laps == 2 else nodes - 1
    # What the start, the hops inside and the hops between count, and the bytes against a ring's.
    ring, tree = (1, max(steps - crossings, 0), crossings), (1, 2 * (ranks / nodes - 1), 2 * math.log2(nodes))
    options = [(ring, protocol.ring, 1 / protocol.share) for protocol in _PROTOCOLS]
    if kind == "all_reduce":
        options += [(tree, protocol.tree, ranks / (ranks - 1) / protocol.share) for protocol in _PROTOCOLS]
    return min(sum(map(math.prod, zip(counts, times, scales))) + factor * transfer for counts, times, factor in options)
