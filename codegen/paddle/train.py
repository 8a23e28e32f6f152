"""Trains the programs in this folder. It needs only Paddle, and one process for each rank:

    python -m paddle.distributed.launch --nproc_per_node N train.py --params P.npz --feeds F.npz -o OUT.npz

Arrays are global, and the first axis of a feed or an output counts micro-batches.
"""

# pyright: reportAttributeAccessIssue=false
import argparse
import ctypes
import json
import os
import time
import zlib
from collections.abc import Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from ...core.tiles import box_at

FOLDER = Path(__file__).parent
SEEDS = 1 << 29
PROGRESS: tuple[str, ...] = ("@seed", "@micro_batches", "@accumulated")
COMBINE = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
COMBINE |= {"any": np.maximum, "all": np.minimum}


def plan_of(rank: int) -> Any:
    return json.loads((FOLDER / f"job.plan.rank{rank}.json").read_text())


def tile_of(array: Any, layout: Any, rank: int) -> Any:
    """In the form that Paddle takes, which is raw 16-bit words for bfloat16."""
    array, sizes = np.asarray(array), list(layout.get("mesh", {}).values())
    array = array.reshape(layout["shape"]) if array.size == 1 and -1 not in layout["shape"] else array
    if array.ndim != len(layout["shape"]) or any(n not in (m, -1) for m, n in zip(array.shape, layout["shape"])):
        raise SystemExit(f"an array has shape {list(array.shape)} where the program declares {layout['shape']}")
    if any(size % multiple for size, multiple in zip(array.shape, layout.get("multiples", ()))):
        raise SystemExit(
            f"an array has shape {list(array.shape)} where the program needs multiples of {layout['multiples']}"
        )
    places = np.unravel_index(layout["ranks"].index(rank), sizes) if sizes else ()
    dims = [
        int(placement[6:-1]) if placement.startswith("shard") else None for placement in layout.get("placements", ())
    ]
    array = array[(*(slice(*bounds) for bounds in box_at(array.shape, sizes, dims, list(map(int, places)))), ...)]
    for index, placement in zip(places, layout.get("placements", ())):
        if index and placement in ("partial(sum)", "partial(prod)"):
            array = np.full_like(array, placement == "partial(prod)")
    if layout["dtype"] != "bfloat16":
        return np.array(array, layout["dtype"], order="C")
    bits = np.array(array, np.float32, order="C").view(np.uint32)
    return np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)


def joined(tiles: Mapping[int, Any], layout: Any, leading: int) -> Any:
    parts = [tiles[rank] for rank in layout.get("ranks", tiles)]
    for ways, placement in reversed(list(zip(layout.get("mesh", {}).values(), layout.get("placements", ())))):
        groups = [parts[start : start + ways] for start in range(0, len(parts), ways)]
        if placement.startswith("shard"):
            parts = [np.concatenate(group, leading + int(placement[6:-1])) for group in groups]
        elif placement.startswith("partial"):
            parts = [reduce(COMBINE[placement[8:-1]], group) for group in groups]
            parts = [part / ways for part in parts] if placement == "partial(avg)" else parts
        else:
            parts = [group[0] for group in groups]
    return parts[0]


class PaddleRank:
    def __init__(self, rank: int, device: str, seed: int) -> None:
        self.rank, self.seed, self.plan = rank, seed, plan_of(rank)
        self.scope = paddle.static.global_scope()
        self.place = (
            paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id) if device == "cuda" else paddle.CPUPlace()
        )
        self.per_step = 1 + max(index for _, index in self.plan["jobs"])
        self.executor_for = cache(self.make_executor)

    def connect(self, store: Any, device: str) -> None:
        rings, groups = self.plan["rings"], core.CommContextManager
        if device == "cpu" and (
            len(rings) > 1 or set(self.plan["communication"]) - {"all_reduce", "all_reduce_", "all_gather"}
        ):
            raise SystemExit("Paddle's CPU build runs only all_reduce and all_gather, in one group. Use --device cuda.")
        for ring, members in rings.items():
            if device == "cpu":
                groups.create_gloo_comm_context(store, ring, members.index(self.rank), len(members))
            else:
                groups.set_device_id(self.place.get_device_id())
                groups.create_nccl_comm_context(store, ring, members.index(self.rank), len(members), f"ring{ring}")

    def load(self, job: str) -> Any:
        program = paddle.static.Program()
        core.deserialize_pir_program(str(FOLDER / f"job.{job}.rank{self.rank}.json"), program)
        for op in program.global_block().ops:
            if op.has_attr("add_run_seed"):
                op.set_int_attr("seed", op.attrs()["seed"] + self.mixed(-1))
        return program

    def mixed(self, micro_batch: int) -> int:
        return zlib.crc32(f"{self.seed} {micro_batch}".encode()) % SEEDS

    def put(self, scope: Any, name: str, array: Any, layout: Any) -> None:
        scope.var(name).get_tensor().set(tile_of(array, layout, self.rank), self.place)

    def get(self, scope: Any, name: str, layout: Any) -> Any:
        array = np.array(scope.find_var(name).get_tensor())
        return (array.astype(np.uint32) << 16).view(np.float32) if layout["dtype"] == "bfloat16" else array

    def start(self, params: Mapping[str, Any], feeds: Mapping[str, Any]) -> None:
        for job in ("initialize", "derive"):
            program = self.load(job)
            if program.global_block().ops:
                paddle.static.Executor(self.place).run(program)
            for name in params.keys() & self.plan["variables"].keys():
                self.put(self.scope, name, params[name], self.plan["variables"][name])
        for name in self.plan["variables"]:
            if self.scope.find_var(name) is None and name not in feeds:
                raise SystemExit(f"nothing sets '{name}'; give it with --params")

    def make_executor(self, part: range) -> tuple[Any, list[Any], Any]:
        """For some micro-batches of a step, with a scope for each. The last one's is also the update's."""
        jobs = []
        for name, index in self.plan["jobs"]:
            if index in part:
                jobs.append(core.Job(name))
                jobs[-1].set_micro_batch_id(index - part.start)
                jobs[-1].set_skip_gc_vars(set(self.plan["kept"][name]))
        programs = {name: self.load(name) for name in {job.type() for job in jobs}}
        place, scope = core.Place(), self.scope.new_scope()
        place.set_place(self.place)
        executor = core.StandaloneExecutor(place, core.Plan(jobs, programs), scope)
        scopes = scope._kids()
        for child in scopes:
            # Python takes itself for the owner of these, and would free them a second time.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(child))
        return executor, scopes, programs

    def train(self, feeds: Mapping[str, Any], count: int, done: int, accumulated: int) -> dict[str, Any]:
        outputs: dict[str, list[Any]] = {name: [] for name in self.plan["outputs"]}
        for first in range(-accumulated, count, self.per_step):
            part = range(max(-first, 0), min(self.per_step, count - first))
            executor, scopes, _ = self.executor_for(part)
            for index, scope in zip(part, scopes):
                self.put(scope, "@random", self.mixed(done + first + index), {"shape": [1], "dtype": "int32"})
                for name, layout in self.plan["feeds"].items():
                    self.put(scope, name, feeds[name][first + index], layout)
            for name in feeds.keys() & self.plan["variables"].keys():
                values, layout = feeds[name][first + part.start : first + part.stop], self.plan["variables"][name]
                if layout["is_read_before_the_update"] and (values != values[-1]).any():
                    raise SystemExit(f"the variable '{name}' can be fed only one value for a whole step")
                self.put(self.scope, name, values[-1], layout)
            paddle.seed(self.mixed(done + first))
            executor.run([], False)
            for name, layout in self.plan["outputs"].items():
                holders = [scope for scope in scopes if layout["held_as"] in scope.local_var_names()]
                outputs[name] += [self.get(scope, layout["held_as"], layout) for scope in holders]
            if self.rank == 0:
                print(f"micro-batches done: {first + part.stop}", flush=True)
        return {name: np.stack(arrays) for name, arrays in outputs.items() if arrays}


def join_files(path: Path, ranks: list[int], progress: Mapping[str, Any]) -> None:
    """With `progress`, the file also holds the variables that are no weights."""
    found: dict[str, tuple[Any, int, dict[int, Any]]] = {}
    for rank in ranks:
        plan, file = plan_of(rank), path.with_suffix(f".rank{rank}.npz")
        for section, leading in (("variables", 0), ("outputs", 1)):
            with np.load(file) as tiles:
                for index, (name, layout) in enumerate(plan[section].items()):
                    if f"{section}{index}" in tiles and (progress or layout.get("is_weight", True)):
                        found.setdefault(name, (layout, leading, {}))[2][rank] = tiles[f"{section}{index}"]
        file.unlink()
    arrays = {name: joined(tiles, layout, leading) for name, (layout, leading, tiles) in found.items()}
    np.savez(path, **arrays, **progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--params", help="initial values by name, as .npz")
    parser.add_argument("--feeds", help="inputs by name, as .npz")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if core.is_compiled_with_cuda() else "cpu")
    parser.add_argument("--steps", type=int, help="how many micro-batches to run (default: all that the feeds hold)")
    parser.add_argument("--seed", type=int, help="the seed of all random ops (default: a resumed run's, or 0)")
    parser.add_argument("--state", action="store_true", help="also write what resumes the run, as --params")
    parser.add_argument("--tiles", action="store_true", help="leave each rank's tiles in OUT.rankN.npz, unjoined")
    parser.add_argument("-o", "--output", type=Path, help="the outputs and final weights, on a disk that all ranks see")
    arguments = parser.parse_args()
    ranks = sorted(int(path.stem.rpartition("rank")[2]) for path in FOLDER.glob("job.plan.rank*.json"))
    if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) != len(ranks):
        parser.error(f"start one process for each of the {len(ranks)} ranks")
    params, feeds = (np.load(path) if path else {} for path in (arguments.params, arguments.feeds))
    feeds = dict(feeds)
    seed, done, accumulated = (int(params[name]) if name in params else 0 for name in PROGRESS)
    seed = seed if arguments.seed is None else arguments.seed
    paddle.enable_static()
    rank = PaddleRank(ranks[int(os.environ.get("PADDLE_TRAINER_ID", "0"))], arguments.device, seed)
    for name in rank.plan["feeds"].keys() - feeds.keys():
        parser.error(f"the feeds lack '{name}'")
    store = core.create_or_get_global_tcp_store() if len(ranks) > 1 else None
    rank.connect(store, arguments.device)
    rank.start(params, feeds)
    count = min(map(len, feeds.values()), default=1) if arguments.steps is None else arguments.steps
    outputs = rank.train(feeds, count, done, accumulated)
    if arguments.output:
        tiles = {f"outputs{i}": outputs[name] for i, name in enumerate(rank.plan["outputs"]) if name in outputs}
        tiles |= {f"variables{i}": rank.get(rank.scope, *pair) for i, pair in enumerate(rank.plan["variables"].items())}
        np.savez(arguments.output.with_suffix(f".rank{rank.rank}.npz"), **tiles)
    # The first rank holds the store, so it leaves last.
    finished = store.add("finished", 1) if store else 1
    while store and rank.rank == ranks[0] and finished < len(ranks):
        time.sleep(0.05)
        finished = store.add("finished", 0)
    if arguments.output and rank.rank == ranks[0] and not arguments.tiles:
        progress = dict(zip(PROGRESS, (seed, done + count, (accumulated + count) % rank.per_step)))
        join_files(arguments.output, ranks, progress if arguments.state else {})


if __name__ == "__main__":
    main()
