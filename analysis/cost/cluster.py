"""A cluster: its devices, and the links between them."""

from __future__ import annotations

import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...core.toml_file import TomlFile
from ...core.units import parse_bytes, parse_rate
from ...dialects.dist.mesh import Group
from .nccl import collective_seconds
from .rates import Rates


@dataclass(frozen=True)
class Link:
    # Bytes a second that one device can receive, and seconds for one hop.
    bandwidth: float
    latency: float


@dataclass(frozen=True)
class Host:
    # The bytes that a node's ranks may pin together. With 0, the search offloads nothing.
    memory: int = 0
    # Bytes a second between one device and the host, in each direction while the other is busy too.
    bandwidth: float = 20e9


@dataclass(frozen=True, eq=False)
class Cluster:
    """Rank r sits on node r // devices_per_node."""

    name: str
    flops: float
    memory: int
    devices_per_node: int
    inside: Link
    between: Link
    rates: Rates = field(default_factory=Rates)
    # The share of the memory that goes to CUDA, workspaces and the allocator's gaps.
    reserve: float = 0.0
    # The bytes that NCCL takes on top for each group of a rank.
    group_reserve: int = 0
    host: Host = Host()

    @property
    def usable_memory(self) -> int:
        return int(self.memory * (1 - self.reserve))

    @property
    def peers(self) -> int:
        """How many neighbouring ranks can read each other's memory, or 0."""
        if not self.rates.peer_memory:
            return 0
        return self.devices_per_node

    def host_memory(self, devices: int) -> int:
        """What each rank of a job on so many devices may pin. A tenth stays for the processes and the system."""
        return int(0.9 * self.host.memory) // min(devices, self.devices_per_node)

    def fits_host(self, pinned: int, devices: int) -> bool:
        """Whether each rank may pin so many bytes. A host of unknown size sets no limit."""
        return not self.host.memory or pinned <= self.host_memory(devices)

    def link_among(self, ranks: Sequence[int]) -> Link:
        """A ring that leaves a node can use the network card of each of its members there."""
        per_node = Counter(rank // self.devices_per_node for rank in ranks)
        if len(per_node) < 2:
            return self.inside
        return Link(min(self.inside.bandwidth, self.between.bandwidth * min(per_node.values())), self.between.latency)

    def nodes_of(self, ranks: Group | Sequence[int]) -> int:
        """For a group, those of its slowest ring."""
        return _spread(self, ranks if isinstance(ranks, Group | range) else tuple(ranks))[1]

    def seconds(self, kind: str, received: float, ranks: Group | Sequence[int]) -> float:
        size, nodes, link = _spread(self, ranks if isinstance(ranks, Group | range) else tuple(ranks))
        if kind not in ("all_to_all", "exchange", "send", "recv"):
            latencies = self.inside.latency, self.between.latency
            return collective_seconds(kind, received / link.bandwidth, size, nodes, *latencies)
        # These form no ring, so each device has only its own network card, for what comes from other nodes.
        far = (size - size / nodes) / max(size - 1, 1)
        transfer = received * max(far / self.between.bandwidth, (1 - far) / self.inside.bandwidth)
        return (size - 1) * self.inside.latency + (nodes > 1) * self.between.latency + transfer

    @staticmethod
    def load(name: str | PathLike[str] | Cluster | None) -> Cluster:
        """A preset, by default `a100`, or a TOML file."""
        if isinstance(name, Cluster):
            return name
        return PRESETS.get(str(name or "a100").lower()) or _read_cluster(name or "")


@bounded_cache
def _spread(cluster: Cluster, ranks: Group | Sequence[int]) -> tuple[int, int, Link]:
    """The slowest ring's ranks, nodes and link."""
    rings = ranks.rings if isinstance(ranks, Group) else [ranks]
    found = ((len(r), len({rank // cluster.devices_per_node for rank in r}), cluster.link_among(r)) for r in rings)
    return min(found, key=lambda ring: (ring[2].bandwidth, -ring[1]))


Table = dict[str, Any]
_TABLES = ("device", "node", "network", "host")
_SHARES = (
    "efficiency",
    "attention_efficiency",
    "flash_share",
    "flex_share",
    "efficient_share",
    "contention",
    "reserve",
)
_MAY_BE_ZERO = (
    "latency",
    "launch",
    "ramp",
    "contention",
    "reserve",
    "group_reserve",
    "host",
    "runs_ahead",
    "peer_memory",
)


def _read_preset(path: Path) -> Cluster:
    tables = tomllib.loads(path.read_text("utf-8"))
    return _cluster(path.stem, *({key: _number(key, value) for key, value in tables[name].items()} for name in _TABLES))


def _cluster(name: str, device: Table, node: Table, network: Table, host: Table) -> Cluster:
    flops, memory, reserve, group_reserve = map(device.pop, ("flops", "memory", "reserve", "group_reserve"))
    devices = node.pop("devices")
    links = (Link(**node), Link(**network))
    return Cluster(name, flops, memory, devices, *links, Rates(**device), reserve, group_reserve, Host(**host))


def _number(key: str, value: Any, may_be_zero: bool = False) -> float:
    if isinstance(value, str) and key.endswith(("memory", "bandwidth", "group_reserve")):
        value = parse_rate(value) if key.endswith("bandwidth") else parse_bytes(value)
    lowest, highest = (
        0 if key in _MAY_BE_ZERO or may_be_zero else 0.001 if key in (*_SHARES, "float32_share") else 1,
        1 if key in _SHARES else 1e30,
    )
    is_whole = key in ("devices", "alignment", "runs_ahead", "peer_memory")
    if not isinstance(value, int | float) or not lowest <= value <= highest or (is_whole and value % 1):
        raise PirError(f"{key} should be a number from {lowest} {'to 1' if key in _SHARES else 'up'}, not {value!r}")
    return int(value) if is_whole or key in ("memory", "group_reserve") else value


def _read_cluster(path: str | PathLike[str]) -> Cluster:
    file = TomlFile(path)
    top = file.table(file.data, "", ("preset", *_TABLES))
    with file.at("preset"):
        require(any(top.values()), "the cluster file is empty")
        preset = str(top.get("preset", "a100")).lower()
        require(preset in PRESETS, f"the presets are {', '.join(PRESETS)}")
    base = PRESETS[preset]

    def section(name: str, **defaults: Any) -> dict[str, Any]:
        for key, value in file.table(top.get(name, {}), name, defaults).items():
            with file.at(key):
                defaults[key] = _number(key, value, may_be_zero=(name, key) == ("host", "memory"))
        return defaults

    rates = base.rates
    if "flops" in file.table(top.get("device", {}), "device"):
        # The file's rate is a measured one, unless it gives an efficiency too.
        rates = replace(rates, efficiency=1.0, attention_efficiency=rates.attention_efficiency / rates.efficiency)
    device = section(
        "device",
        flops=base.flops,
        memory=base.memory,
        reserve=base.reserve,
        group_reserve=base.group_reserve,
        **vars(rates),
    )
    node = section("node", devices=base.devices_per_node, **vars(base.inside))
    return _cluster(
        file.name, device, node, section("network", **vars(base.between)), section("host", **vars(base.host))
    )


PRESETS = {path.stem: _read_preset(path) for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
