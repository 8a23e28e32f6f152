"""Times a device's kernels and its collectives, and solves the cost model for its constants."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..analysis.cost.cluster import Cluster
from ..analysis.cost.nccl import collective_seconds
from ..core.replacing import write_file
from ..torch_runtime.collectives import Communicator
from ..torch_runtime.offloading import HostLink
from ..torch_runtime.operations.matmuls import linear
from .backends.processes import LOOPBACK, threads_for
from .devices import device_of, memory_of, pinnable_memory, preset_for

_ROUNDS, _SECONDS_IN_A_ROUND = 7, 0.15
_HEAD = 128


class IdleStep(NamedTuple):
    """A program whose tensors are too small to take time, and how many calls the cost model counts."""

    text: str
    calls: float


class _Timer:
    """All ranks work at once, as in a step, so that they share what they would share there."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"

    def _once(self, work: Callable[[], object], count: int) -> float:
        if dist.is_initialized():
            dist.barrier()
        began = time.perf_counter()
        for _ in range(count):
            work()
        if self.is_gpu:
            torch.cuda.synchronize()
        seconds = torch.tensor((time.perf_counter() - began) / count, dtype=torch.float64, device=self.device)
        if dist.is_initialized():
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def seconds(self, work: Callable[[], object]) -> float:
        self._once(work, 1)
        count = math.ceil(_SECONDS_IN_A_ROUND / self._once(work, 2))
        return statistics.median(self._once(work, count) for _ in range(_ROUNDS))

    def drawn(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype)


def _product_seconds(timer: _Timer, rows: int, depth: int, columns: int, dtype: torch.dtype) -> float:
    """The mean of a layer's three products."""
    x, weight, grad = (timer.drawn(*shape, dtype=dtype) for shape in ((rows, depth), (columns, depth), (rows, columns)))
    return timer.seconds(lambda: (linear(x, weight), linear(grad, weight.T), linear(grad.T, x.T))) / 3


def _products(timer: _Timer) -> dict[str, float]:
    size, usual = (8192, torch.bfloat16) if timer.is_gpu else (1024, torch.float32)
    deep, x = _product_seconds(timer, size, size, size, usual), timer.drawn(size, size // 16, dtype=usual)
    # Each takes as long as its depth and the ramp together.
    ratio = timer.seconds(lambda: linear(x, x.T)) / deep
    ramp = min(max((ratio * size - size // 16) / max(1 - ratio, 0.1), 0), size / 4)
    other, half = torch.float32 if timer.is_gpu else torch.bfloat16, size // 2
    rates = {
        usual: 2 * size**2 * (size + ramp) / deep,
        other: 2 * half**2 * (half + ramp) / _product_seconds(timer, half, half, half, other),
    }
    return {
        "flops": rates[torch.bfloat16],
        "efficiency": 1.0,
        "float32_share": rates[torch.float32] / rates[torch.bfloat16],
        "ramp": ramp,
    }


def _attention(timer: _Timer, products: dict[str, float]) -> float:
    """Forward and backward under a causal mask are three and a half times two products of half the scores."""
    seq, heads, dtype = (4096, 32, torch.bfloat16) if timer.is_gpu else (512, 4, torch.float32)
    q, k, v = (timer.drawn(2, heads, seq, _HEAD, dtype=dtype).requires_grad_() for _ in range(3))
    seconds = timer.seconds(
        lambda: torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, is_causal=True), (q, k, v), q)
    )
    work = 3.5 * 2 * heads * seq * (seq + 1) * 2 * _HEAD * (1 + 4 * products["ramp"] / seq)
    return min(work / seconds / products["flops"] / (1 if timer.is_gpu else products["float32_share"]), 1)


def _memory(timer: _Timer) -> dict[str, float]:
    """A CPU's tensors lie partly in its caches, so there it takes the mean over several sizes."""
    moving, indexing = list[float](), list[float]()
    # Once it has freed a large tensor, as in any step, the allocator stops handing memory back after each op.
    timer.drawn(7 << 20)
    for rows in (65536,) if timer.is_gpu else (256, 1024, 4096):
        x, y, column = [timer.drawn(rows, 1024) for _ in range(4)], timer.drawn(rows, 1024), timer.drawn(rows, 1)
        moving.append(3 * y.nbytes * len(x) / timer.seconds(lambda x=x, y=y: [one * y for one in x]))
        indexing.append(y.numel() * len(x) / timer.seconds(lambda x=x, column=column: [one * column for one in x]))
    return {"memory_bandwidth": statistics.harmonic_mean(moving), "element_rate": statistics.harmonic_mean(indexing)}


def _host(timer: _Timer, idle: IdleStep) -> dict[str, float]:
    """An op is several calls of PyTorch, so only an emitted step tells what one costs."""
    names: dict[str, Any] = {}
    exec(idle.text, names)
    program = names["Program"](timer.device)
    feeds = {
        feed.name: torch.zeros(1, *feed.layout.shape, dtype=feed.layout.dtype) for feed in program.plan.feeds.values()
    }
    host = timer.seconds(lambda: program.step(feeds)) / idle.calls
    return (
        {"host": host, "runs_ahead": 1}
        if timer.is_gpu
        else {"host": host, "runs_ahead": 0, "launch": 0.0, "alignment": 1}
    )


def _host_link(timer: _Timer) -> dict[str, float]:
    """Both directions are busy at once, as in an offloaded update, and so are all ranks of the node."""
    link = HostLink(timer.device)
    x = timer.drawn(1 << 26 if timer.is_gpu else 1 << 22)
    on_host = link.offload(x).wait()

    def both_ways() -> None:
        for started in [link.fetch(on_host), link.offload(x)]:
            started.wait()

    return {"memory": pinnable_memory(timer.device), "bandwidth": x.nbytes / timer.seconds(both_ways)}


def _group(rings: Sequence[Sequence[int]], device: torch.device) -> Communicator:
    handles = [dist.new_group(list(ring)) for ring in rings]
    ring, handle = next(pair for pair in zip(rings, handles) if dist.get_rank() in pair[0])
    return Communicator(handle, ring, ring.index(dist.get_rank()), device, "measured")


def _link(timer: _Timer, group: Communicator, leaves_node: bool) -> dict[str, float]:
    """The latency and the bandwidth for which the model gives the times of the three collectives of a step."""
    ways = group.size

    def seconds(elements: int, at_once: int = 1) -> float:
        x, part = timer.drawn(ways * elements), timer.drawn(elements)
        starts = lambda: group.all_reduce(x, "sum"), lambda: group.all_gather(part), lambda: group.reduce_scatter(x)

        def work() -> None:
            for start in starts:
                for started in [start() for _ in range(at_once)]:
                    started.wait()

        return timer.seconds(work) / at_once

    elements, kinds = (1 << 26 if timer.is_gpu else 1 << 20) // ways, ("all_reduce", "all_gather", "reduce_scatter")
    # A step waits for some collectives at once, and has others under way together.
    hop, small = 1e-6, (seconds(8) + seconds(8, at_once=8)) / 2
    modelled = sum(collective_seconds(kind, 0, ways, ways if leaves_node else 1, hop, hop) for kind in kinds)
    received = 4 * (ways - 1) * 4 * elements
    return {"bandwidth": received / max(seconds(elements) - small, 1e-9), "latency": hop * small / modelled}


def _contention(timer: _Timer, group: Communicator) -> float:
    size, dtype = (8192, torch.bfloat16) if timer.is_gpu else (768, torch.float32)
    x, sent = timer.drawn(size, size, dtype=dtype), timer.drawn(1 << 25 if timer.is_gpu else 1 << 20)

    def both() -> None:
        started = group.all_reduce(sent, "sum")
        linear(x, x)
        started.wait()

    alone, talking = timer.seconds(lambda: linear(x, x)), timer.seconds(lambda: group.all_reduce(sent, "sum").wait())
    return min(max((timer.seconds(both) - max(alone, talking)) / min(alone, talking), 0), 1)


def measured(device: torch.device, on_node: int, host: dict[str, float]) -> dict[str, Any]:
    """The tables of a cluster file. What the job cannot measure, as the network on one node, stays the preset's."""
    timer, ranks = _Timer(device), dist.get_world_size() if dist.is_initialized() else 1
    own = _products(timer)
    own |= {"attention_efficiency": _attention(timer, own), **_memory(timer), **host}
    tables: dict[str, Any] = {
        "preset": preset_for(device) or Cluster.load(None).name,
        "device": own,
        "node": {"devices": on_node},
        "host": _host_link(timer),
    }
    own["memory"] = memory_of(device, on_node)
    nodes = [range(start, start + on_node) for start in range(0, ranks, on_node)]
    if on_node > 1:
        group = _group(nodes, device)
        tables["node"] |= _link(timer, group, leaves_node=False)
        own["contention"] = _contention(timer, group)
    if nodes[1:]:
        tables["network"] = _link(timer, _group(list(zip(*nodes)), device), leaves_node=True)
    return tables


def _write(tables: dict[str, Any], path: Path) -> None:
    for table in (table for table in tables.values() if isinstance(table, dict)):
        table |= {key: float(f"{value:.4g}") for key, value in table.items() if isinstance(value, float)}
    write_file(path, f"# Written by pir-measure, with PyTorch {torch.__version__}.\n{tomlkit.dumps(tables)}")


def _as_rank(rank: int, ranks: int, on_node: int, kind: str, path: Path, idle: IdleStep, store: str | None) -> None:
    if store:
        os.environ["LOCAL_RANK"] = str(rank)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        torch.set_num_threads(int((threads_for(ranks) | os.environ)["OMP_NUM_THREADS"]))
    device = device_of(kind)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # It is a program for one device, so it runs before there is a group.
    host = _host(_Timer(device), idle)
    if ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store, rank=rank, world_size=ranks)
    tables = measured(device, on_node, host)
    if rank == 0:
        _write(tables, path)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()


def measure(kind: str, ranks: int, path: Path, idle: IdleStep) -> None:
    """It joins the job of `torchrun`, or else starts so many ranks."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _as_rank(rank, ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), kind, path, idle, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, ranks, kind, path, idle, Path(folder, "store").as_uri()
        torch.multiprocessing.start_processes(
            _as_rank, arguments, ranks, start_method="spawn" if kind == "cuda" else "fork"
        )
