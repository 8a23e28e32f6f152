"""A latency and bandwidth model of a cluster."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...core.toml_file import TomlFile
from ...core.units import parse_bytes
from ...dialects.dist.mesh import Group


@dataclass(frozen=True)
class Link:
    # Bytes a second that one device can receive, and seconds for one hop.
    bandwidth: float
    latency: float


@dataclass(frozen=True, eq=False)
class Cluster:
    """Rank r sits on node r // devices_per_node."""

    name: str
    flops: float
    memory: int
    devices_per_node: int
    inside: Link
    between: Link

    def link_among(self, ranks: Sequence[int]) -> Link:
        """A ring that leaves a node can use the network card of each of its members there."""
        per_node = Counter(rank // self.devices_per_node for rank in ranks)
        if len(per_node) < 2:
            return self.inside
        return Link(min(self.inside.bandwidth, self.between.bandwidth * min(per_node.values())), self.between.latency)

    def seconds(self, kind: str, received: float, ranks: Group | Sequence[int]) -> float:
        """A collective takes a hop for each doubling of its group, and an exchange one for each peer."""
        link = _slowest_link(self, ranks) if isinstance(ranks, Group) else self.link_among(ranks)
        size = ranks.size if isinstance(ranks, Group) else len(ranks)
        hops = size - 1 if kind == "exchange" else math.ceil(math.log2(size)) * (2 if kind == "all_reduce" else 1)
        if kind in ("all_to_all", "exchange") and link is not self.inside:
            # These form no ring, so each device has only its own network card.
            link = self.between
        return hops * link.latency + received / link.bandwidth

    @staticmethod
    def load(name: str | PathLike[str] | Cluster | None) -> Cluster:
        """A preset, by default `a100`, or a TOML file."""
        if isinstance(name, Cluster):
            return name
        return PRESETS.get(str(name or "a100").lower()) or _read_cluster(name or "")


@bounded_cache
def _slowest_link(cluster: Cluster, group: Group) -> Link:
    return min(map(cluster.link_among, group.rings), key=lambda link: (link.bandwidth, -link.latency))


# docs/cost.md names the sources. Rates are peak ones for dense 16-bit products, and links count one direction.
PRESETS = {
    "a100": Cluster("a100", 312e12, 80 * 10**9, 8, Link(300e9, 5e-6), Link(25e9, 10e-6)),
    "h100": Cluster("h100", 989e12, 80 * 10**9, 8, Link(450e9, 5e-6), Link(50e9, 10e-6)),
}


def _number(key: str, value: Any) -> float:
    if isinstance(value, str) and key in ("memory", "bandwidth"):
        value = parse_bytes(value.strip().lower().removesuffix("/s"))
    lowest = 0 if key == "latency" else 1
    if not isinstance(value, int | float) or not lowest <= value < 1e30 or (key == "devices" and value % 1):
        raise PirError(f"{key} should be a number from {lowest} up, not {value!r}")
    return value


def _read_cluster(path: str | PathLike[str]) -> Cluster:
    file = TomlFile(path)
    top = file.table(file.data, "", ("preset", "device", "node", "network"))
    with file.at("preset"):
        preset = str(top.get("preset", "a100")).lower()
        require(preset in PRESETS, f"the presets are {' and '.join(PRESETS)}")
    base = PRESETS[preset]

    def section(name: str, **defaults: float) -> list[float]:
        given = file.table(top.get(name, {}), name, defaults)
        for key, value in given.items():
            with file.at(key):
                defaults[key] = _number(key, value)
        return list(defaults.values())

    flops, memory = section("device", flops=base.flops, memory=base.memory)
    devices, *inside = section("node", devices=base.devices_per_node, **vars(base.inside))
    return Cluster(
        file.name, flops, int(memory), int(devices), Link(*inside), Link(*section("network", **vars(base.between)))
    )
