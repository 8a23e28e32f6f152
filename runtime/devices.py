"""The device of this rank, and the preset that describes it."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import torch

from ..analysis.cost.cluster import PRESETS, Cluster
from ..core.diagnostics import warn


def device_of(given: Any) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if given is None else given)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_of(device: torch.device, ranks_on_node: int) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() // ranks_on_node


def pinnable_memory(device: torch.device) -> int:
    """A CPU's memory is the host's, so offloading would free none."""
    if device.type == "cuda":
        return host_memory()
    return 0


def preset_for(device: torch.device) -> str | None:
    name = torch.cuda.get_device_name(device).lower() if device.type == "cuda" else "cpu"
    return next((preset for preset in PRESETS if preset in name), None)


def cluster_of(device: torch.device, is_dry_run: bool = False) -> Cluster:
    """With the memory and the ranks of this node, unless that only stands in for one of the preset's."""
    name = preset_for(device)
    if name is None:
        warn("this GPU has no preset, so the estimates are an A100's", hint="give cluster= the file of pir-measure")
    preset = Cluster.load(name)
    if is_dry_run:
        return preset
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", preset.devices_per_node if device.type == "cuda" else 1))
    nodes = ranks if "LOCAL_WORLD_SIZE" in os.environ else preset.devices_per_node
    host = replace(preset.host, memory=pinnable_memory(device))
    return replace(preset, memory=memory_of(device, ranks), devices_per_node=nodes, host=host)
