import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.memory import memory_profile
from ...analysis.cost.timing import time_step
from ...analysis.sharding.strategies import space_of
from ...analysis.slots import operand_slots, result_slots
from ...core.diagnostics import PirError, UsageError, without_warnings
from ...core.replacing import write_file
from ...core.units import parse_bytes, with_prefix
from ...dialects.dist.mesh import MAX_RANKS, Mesh
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.pir.module import body_ops, clone_module, inside, is_variable, name_of, programs_of
from ..backward import Backward, active_values, find_loss
from ..dist_to_dense import dist_to_dense
from ..editing.meshes import settle_meshes
from ..framework.base import Pass, option
from ..optimizer import KINDS, Optimizer
from ..shard import apply_plan
from ..shard.plans import Plan, plan_text, tensor_names
from .model import CostModel
from .problem import Problem, state_problem
from .solver import Solution, Solver

_MESH = re.compile(r"\w+:\d{1,7}(?:,\w+:\d{1,7})*")
# How often the solver's memory limit is corrected by what the lowered program really holds.
_MOST_ROUNDS = 5


class Outcome(NamedTuple):
    plan: Plan
    seconds: float
    peak: int
    gap: float


def _plan_for(module: ModuleOp, problem: Problem, solution: Solution, mesh: Mesh) -> Plan:
    """The inputs, the weights and the junctions. The light ops between them follow by propagation."""
    plan, chosen = Plan([mesh], {}), solution.chosen
    for name, ((op, value), *_) in tensor_names(body_ops(module.body.block)).items():
        if op not in problem.node_of or op.definition.publishes:
            continue
        if op.definition.declares:
            plan.tensors[name] = chosen[problem.node_of[op]].placements
        elif op in problem.junctions and op.definition.is_known and not op.definition.has_lists:
            annotation, index = chosen[problem.node_of[op]][1], list(result_slots(op)).index(value)
            operands = [
                (slot, d) for slot, d in zip(space_of(op).operands, annotation.operands) if d and not slot.port.mark
            ]
            if index == 0:
                plan.ops[name] = {slot.port.name: dist.placements for slot, dist in operands}
            if chosen[problem.landing_of[value]] is not annotation.results[index]:
                plan.tensors[name] = chosen[problem.landing_of[value]].placements
    for op, node in problem.node_of.items():
        for value, need in zip(operand_slots(op), chosen[node][1].operands) if op.operand_values else ():
            weight = producer(value)
            if weight in problem.node_of and is_variable(weight):
                spec = spec_of(value)
                if (
                    spec.with_dist(need).largest_tile.size
                    > spec.with_dist(chosen[problem.node_of[weight]]).largest_tile.size
                ):
                    plan.regather[name_of(weight)] = None
    return plan


class _Search:
    def __init__(self, module: ModuleOp, options: "AutoShard") -> None:
        self.module, self.cluster = module, Cluster.load(options.cluster)
        self.limit = self.cluster.usable_memory if options.memory is None else parse_bytes(options.memory)
        self.deadline = time.monotonic() + options.time_limit
        ops, meshes = settle_meshes(module.body.block)
        self.at, self.meshes = (
            next(iter(ops), None),
            options.meshes(list(dict.fromkeys(meshes.values())), self.cluster, ops),
        )
        for op in ops:
            if op.definition.declares and not spec_of(op.results[0]).is_static:
                raise PirError(
                    f"'{name_of(op)}' has a dynamic size, so the cost is unknown", op, "fix it with --set-shapes"
                )
        self.training: list[Pass] = []
        active = active_values(ops)
        if not any(op.role == "backward" for op in ops):
            try:
                trains = options.optimizer != "none" and find_loss(ops, None).operands[0] in active
            except PirError:
                trains = False
            self.training, active = ([Backward(), Optimizer(kind=options.optimizer)], active) if trains else ([], set())
        self.model = CostModel(ops, active, {"sgd": 0, "momentum": 1}.get(options.optimizer, 2))
        if not self.model.ops:
            raise PirError("the program computes nothing, so there is nothing to shard", self.at)
        self.problems: dict[Mesh, tuple[Problem, Solver]] = {}

    def solve(self, mesh: Mesh, memory: float | None, cutoff: float | None = None) -> Solution | None:
        if sys.stderr.isatty():
            print(f"\r--auto-shard: solving for {mesh}\x1b[K", end="", file=sys.stderr, flush=True)
        if mesh not in self.problems:
            problem = state_problem(self.model, mesh, self.cluster)
            self.problems[mesh] = problem, Solver(problem)
        return self.problems[mesh][1].solve(memory, self.deadline - time.monotonic(), cutoff)

    def measure(self, mesh: Mesh, solution: Solution, bound: float) -> Outcome:
        """What `pir-report` would say of the plan."""
        plan, trial = _plan_for(self.module, self.problems[mesh][0], solution, mesh), clone_module(self.module)
        with without_warnings():
            apply_plan(trial.body.block, plan)
            for one in self.training:
                one(trial)
            dist_to_dense(trial)
        programs = programs_of(trial)
        seconds = max(timing.end for timing in time_step(programs, self.cluster))
        peak = max(memory_profile(inside(program)).peak for program in programs)
        return Outcome(plan, seconds, peak, 1 - bound / solution.seconds if solution.seconds else 0)

    def best_within(self, memory: float | None) -> tuple[Outcome, Solution] | None:
        """Over all meshes. Where time runs out, the meshes that are left count as a gap of 100%."""
        best: tuple[Mesh, Solution] | None = None
        bounds: list[float] = []
        for mesh in self.meshes:
            try:
                found = self.solve(mesh, memory, best[1].seconds if best and memory else None)
            except TimeoutError:
                if best is None:
                    raise
                bounds.append(0)
                break
            bounds += [found.bound] if found else []
            # A mesh with more axes must earn them.
            if found and (
                best is None
                or (found.seconds < 0.9999 * best[1].seconds if memory else found.memory < 0.9999 * best[1].memory)
            ):
                best = mesh, found
        return best and (self.measure(*best, min(bounds)), best[1])

    def run(self) -> Outcome:
        outcomes: list[Outcome] = []
        memory: float | None = self.limit
        try:
            for _ in range(_MOST_ROUNDS):
                found = self.best_within(memory)
                if found is None:
                    memory = None
                    continue
                outcomes.append(found[0])
                if found[0].peak <= self.limit or memory is None:
                    break
                memory = 0.99 * found[1].memory * self.limit / found[0].peak
            if memory is not None and not any(outcome.peak <= self.limit for outcome in outcomes):
                outcomes += [found[0]] if (found := self.best_within(None)) else []
        except TimeoutError:
            if not any(outcome.peak <= self.limit for outcome in outcomes):
                raise PirError(
                    "the time limit ran out before a plan that fits was found", self.at, "raise time-limit"
                ) from None
        fitting = [outcome for outcome in outcomes if outcome.peak <= self.limit]
        if not fitting:
            least = min(outcome.peak for outcome in outcomes)
            message = (
                f"no plan fits in {self.limit} bytes; the smallest found needs {least} ({with_prefix(least, 'B')})"
            )
            raise PirError(message, self.at, "give more memory or devices, or a smaller batch")
        return min(fitting, key=lambda outcome: outcome.seconds)


@dataclass(frozen=True)
class AutoShard(Pass):
    """Chooses the placements that give the shortest estimated step within the memory limit. Annotations stay.

    A forward program with a loss is planned for training with `optimizer`. The gap that the pass prints is to
    the optimum of its own model, in which tensors are resharded only next to matrix products and annotations.
    """

    name = "auto-shard"
    accepts_scheduled = False

    mesh: str | None = option(None, "the axes and their sizes, as in dp:2,mp:4 (default: the program's)")
    devices: int | None = option(None, "search over meshes of this many devices, with one or two axes")
    memory: int | str | None = option(
        None, "the limit for each device (default: the cluster's, less the runtime's reserve)"
    )
    cluster: str | Cluster | None = option(None, "a100 (the default), h100, h100-hbm2e, h200, or a TOML file")
    optimizer: str = option("adamw", "what a forward program will be trained with, or none")
    time_limit: float = option(60.0, "seconds for the solver")
    write_plan: str | Path | None = option(None, "also write the result as a plan for --shard")

    def __post_init__(self) -> None:
        self.check(self.mesh is None or _MESH.fullmatch(self.mesh), "write the mesh as dp:2,mp:4")
        self.check(self.mesh is None or self.devices is None, "give mesh or devices, not both")
        self.check(self.devices is None or 0 < self.devices <= MAX_RANKS, f"devices lies from 1 to {MAX_RANKS}")
        self.check(self.optimizer in (*KINDS, "none"), f"optimizer is one of {', '.join(KINDS)} or none")
        self.check(self.time_limit > 0, "time-limit must be positive")
        self.check(self.memory is None or parse_bytes(self.memory), "memory must be positive")

    def _given_mesh(self) -> Mesh | None:
        axes = [entry.split(":") for entry in self.mesh.split(",")] if self.mesh else []
        self.check(len(dict(axes)) == len(axes), "the mesh repeats an axis name")
        try:
            return Mesh.of({name: int(size) for name, size in axes}) if axes else None
        except PirError as error:
            raise UsageError(f"--{self.name}: {error.message}") from None

    def meshes(self, own: Sequence[Mesh], cluster: Cluster, ops: Sequence[Op]) -> list[Mesh]:
        given, count = self._given_mesh(), self.devices
        if len(own) > 1:
            raise PirError("the program has several meshes", ops[0], "run --auto-shard before --split-stages")
        if own and ((given and given.shape != own[0].shape) or count not in (None, len(own[0].ranks))):
            raise PirError(f"the program's annotations are for {own[0]}", ops[0], "ask for a mesh of that shape")
        if own or given:
            return [own[0] if own else given]  # pyright: ignore[reportReturnType]
        if count is None:
            raise UsageError(f"--{self.name}: give mesh=dp:2,mp:4 or devices=N")
        # The inner axis stays within a node. On one node, the order of the axes does not matter.
        widest = cluster.devices_per_node if count > cluster.devices_per_node else int(count**0.5)
        inner = [size for size in range(widest, 1, -1) if count % size == 0 and size < count]
        shapes = [
            (count // size, size) if count > cluster.devices_per_node else (size, count // size) for size in inner
        ]
        return [Mesh.of({"dp": count}), *(Mesh.of({"dp": outer, "mp": size}) for outer, size in shapes)]

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        search = _Search(module, self)
        try:
            plan, seconds, peak, gap = search.run()
        finally:
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr)
        cost = f"an estimated {with_prefix(seconds, 's')} a step, {with_prefix(peak, 'B')} at the peak"
        summary = f"{plan.stages[0]} of {search.cluster.name}: {cost}"
        print(f"--auto-shard: {summary}; the gap to the optimum is {gap:.1%}", file=sys.stderr)
        if self.write_plan:
            write_file(self.write_plan, plan_text(plan, list(tensor_names(body_ops(block))), f"For {summary}."))
        apply_plan(block, plan)
