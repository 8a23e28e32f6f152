"""The figures of a report."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ..analysis.cost.cluster import Cluster
from ..analysis.execution.timeline import Span
from ..dialects.dist.mesh import name_ranks
from ..dialects.dist.tensors import Spec

_TOTALS = (
    *("micro_batches", "step_seconds", "compute_seconds", "communication_seconds", "idle_seconds"),
    *("peak_bytes", "host_bytes", "fits", "tokens_per_second", "mfu", "unpriced"),
)


@dataclass
class Collective:
    kind: str
    axis: str
    # The local tensor, and for the whole step how often it runs, what the class's busiest rank receives, and the time.
    tensor: str
    count: int
    bytes: float
    seconds: float
    role: str
    cause: str
    source: str
    annotations: list[str]


@dataclass
class RankClass:
    """Ranks that run the same program. Figures are for one step, with all its micro-batches."""

    ranks: list[int]
    peak_bytes: int
    peak_op: str
    # By category: the bytes held at the peak, and the most that the category holds at any time.
    at_peak: dict[str, int]
    most: dict[str, int]
    flops: int
    recv_bytes: list[float]
    compute_seconds: float
    communication_seconds: float
    idle_seconds: float
    collectives: list[Collective]
    memory_over_time: list[tuple[int, ...]] = field(repr=False)
    timeline: list[Span] = field(repr=False)
    # The pinned memory at its peak, and the part of `communication_seconds` that goes to the link to the host.
    host_bytes: int = 0
    offload_seconds: float = 0.0
    # The kernels, copies and collectives that a GPU is asked for.
    launches: int = 0

    @property
    def label(self) -> str:
        return name_ranks(self.ranks)

    @property
    def by_axis(self) -> dict[str, dict[str, float]]:
        totals: dict[str, dict[str, float]] = {}
        for one in self.collectives:
            total = totals.setdefault(one.axis, {"count": 0, "bytes": 0})
            total["count"] += one.count
            total["bytes"] += one.bytes
        return totals


@dataclass
class Figures:
    """All times are estimates."""

    name: str
    cluster: Cluster
    micro_batches: int
    step_seconds: float
    classes: list[RankClass]
    # The inputs and weights that have each layout.
    layouts: dict[Spec, list[str]] = field(repr=False)
    # For a whole step: its tokens, if it has any, and the FLOPs of its products without what is recomputed.
    tokens: int | None = None
    model_flops: float = 0.0
    # The ops whose arithmetic is not known. They count only with their operands' and results' bytes.
    unpriced: list[str] = field(default_factory=list)
    # The most that one rank communicates in.
    groups: int = 0

    @property
    def fits(self) -> bool:
        ranks = sum(len(one.ranks) for one in self.classes)
        if not self.cluster.fits_host(self.host_bytes, ranks):
            return False
        return self.peak_bytes + self.groups * self.cluster.group_reserve <= self.cluster.usable_memory

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.step_seconds if self.tokens and self.step_seconds else None

    @property
    def mfu(self) -> float:
        peak = self.cluster.flops * sum(len(one.ranks) for one in self.classes)
        return self.model_flops / peak / self.step_seconds if self.step_seconds else 0.0

    @property
    def _busiest(self) -> RankClass:
        return min(self.classes, key=lambda one: one.idle_seconds)

    @property
    def compute_seconds(self) -> float:
        """With `communication_seconds` and `idle_seconds`, it splits the step of the least idle rank."""
        return self._busiest.compute_seconds

    @property
    def communication_seconds(self) -> float:
        """What computing does not hide."""
        return self._busiest.communication_seconds

    @property
    def peak_bytes(self) -> int:
        return max(one.peak_bytes for one in self.classes)

    @property
    def host_bytes(self) -> int:
        return max(one.host_bytes for one in self.classes)

    @property
    def recv_bytes(self) -> float:
        return max(max(one.recv_bytes) for one in self.classes)

    @property
    def flops(self) -> int:
        return max(one.flops for one in self.classes)

    @property
    def idle_seconds(self) -> float:
        """How long the least idle rank waits for others."""
        return self._busiest.idle_seconds

    def to_dict(self) -> dict[str, Any]:
        ranks = [
            {
                "rank": rank,
                "class": index,
                "recv_bytes": int(n) if n % 1 == 0 else n,
                "peak_bytes": one.peak_bytes,
                "flops": one.flops,
            }
            for index, one in enumerate(self.classes)
            for rank, n in zip(one.ranks, one.recv_bytes)
        ]
        bulky = ("memory_over_time", "timeline", "recv_bytes", "collectives")
        classes = [
            {key: value for key, value in vars(one).items() if key not in bulky}
            | {"by_axis": one.by_axis, "collectives": list(map(vars, one.collectives))}
            for one in self.classes
        ]
        totals = {name: getattr(self, name) for name in _TOTALS} | {"times_are_estimates": True}
        # JSON has no infinity, which is an ideal device's bandwidth.
        rates = {name: None if rate == math.inf else rate for name, rate in vars(self.cluster.rates).items()}
        facts = {"name": self.name, "cluster": asdict(self.cluster) | {"rates": rates}}
        return facts | totals | {"ranks": sorted(ranks, key=lambda entry: entry["rank"]), "classes": classes}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())
