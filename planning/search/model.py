"""What the search asks of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.memory import groups_of, memory_profile
from ...analysis.cost.timing import computing_of, play_traces, trace_of
from ...analysis.execution.matching import Meetings
from ...core.diagnostics import without_warnings
from ...dialects.pir.module import inside, programs_of
from ...transforms.backward import Backward
from ...transforms.float8 import Float8
from ...transforms.framework.base import Pass
from ...transforms.framework.driver import transform
from ...transforms.master_weights import MasterWeights
from ..report import model_flops
from .layout import ARITHMETIC, Layout
from .sampling import Sample, StandIns
from .sketch import Sketch, sketch_of
from .stages import STARVED, Costs, Price, pipeline_price
from .training import lowered

# To play so many jobs of a pipeline, or to list so many ranks, takes about as long as to lower a sample.
_JOBS_IN_A_LOWERING, _RANKS_IN_A_LOWERING = 4000, 2500


class Model(ABC):
    layers: int
    # The positions of a sequence, where it has any.
    seq: int | None
    # The tokens of one row of the batch. A row without a sequence counts as one.
    tokens: int | None
    # How many layouts can be lowered in the time that a search may take, and how many layers whole.
    budget: int
    quick_layers = 0
    # With these, `price` lowers only a few of the layers.
    stand_ins: StandIns = ()
    # Whether its weights are 16-bit from the start, and whether each tensor-parallel rank sends only a part onwards.
    is_narrow = sends_parts = False
    # Why micro-batches would change its numbers, if they would.
    why_uncut = ""
    # Whether the search may choose the rows of a micro-batch.
    has_free_rows = True

    def __init__(self, cluster: Cluster, global_batch: int, optimizer: Pass) -> None:
        self.cluster, self.global_batch, self.optimizer = cluster, global_batch, optimizer
        self._sketches: dict[Layout, Sketch] = {}
        self._costs: dict[object, Costs] = {}

    @abstractmethod
    def objection(self, layout: Layout) -> str | None:
        """Why the model cannot be laid out so."""

    @abstractmethod
    def forward(self, layout: Layout, is_sample: bool = False) -> ModuleOp:
        """The placed forward program for one micro-batch. A sample has one stage, and only the stand-ins."""

    def trained(self, forward: ModuleOp, layout: Layout) -> ModuleOp:
        narrowing = [MasterWeights()] if layout.dtype == "bf16" and not self.is_narrow else []
        return transform(
            forward, *([Float8()] if layout.fp8 else []), Backward(weighted=True), self.optimizer, *narrowing
        )

    def step(self, layout: Layout) -> ModuleOp:
        return self.trained(self.forward(layout), layout)

    def fewest_rows(self) -> int:
        return 1

    def sketch(self, layout: Layout) -> Sketch:
        key = Layout(micro_batch=self.fewest_rows(), **{name: getattr(layout, name) for name in ARITHMETIC})
        if key not in self._sketches:
            with without_warnings():
                step = self.trained(self.forward(key, is_sample=True), key)
            self._sketches[key] = sketch_of(step, self.stand_ins, self.layers, key, self.cluster)
        return self._sketches[key]

    def runs(self, layout: Layout) -> Sequence[int]:
        return self.sketch(layout).runs(layout) if layout.pp > 1 else (self.layers,)

    def rough_price(self, layout: Layout) -> Price:
        return self.sketch(layout).price(layout, self.runs(layout), layout.micro_batches(self.global_batch))

    def _key(self, layout: Layout) -> object:
        """Layouts that differ only in their pipelines share a sample."""
        return layout.on_one_stage(), layout.micro_batches(self.global_batch) > 1

    def sample(self, layout: Layout) -> Sample:
        with without_warnings():
            step = self.trained(self.forward(layout.on_one_stage(), is_sample=True), layout)
            return Sample(step, self.stand_ins, layout, layout.micro_batches(self.global_batch), self.sends_parts)

    def price(self, layout: Layout) -> Price:
        key, micro_batches = self._key(layout), layout.micro_batches(self.global_batch)
        if not self.stand_ins:
            with without_warnings():
                return self.price_of(lowered(self.step(layout), layout, micro_batches))
        if key not in self._costs:
            self._costs[key] = self.sample(layout).costs(self.cluster)
        return pipeline_price(self._costs[key], self.runs(layout), layout, micro_batches, self.cluster)

    def price_of(self, module: ModuleOp) -> Price:
        """As `pir-report` has it."""
        computings = {program: computing_of(program) for program in programs_of(module)}
        meetings = Meetings(list(computings))
        traces = [trace_of(*pair, self.cluster, meetings) for pair in computings.items()]
        timings = play_traces(traces, self.cluster)
        busiest = max(timings, key=lambda timing: timing.compute)
        return Price(
            max(timing.end for timing in timings),
            max(memory_profile(inside(program), computing=own).peak for program, own in computings.items()),
            sum(model_flops(program, own.execution) for program, own in computings.items()),
            max(groups_of(own.execution) for own in computings.values()) * self.cluster.group_reserve,
            busiest.compute,
            busiest.communication,
            traces[timings.index(busiest)].starved > STARVED,
        )

    def narrowed(self, layout: Layout) -> Layout | None:
        """The layout with 16-bit accumulators, if it has any that ZeRO does not shard."""
        could_help = layout.zero < 2 and layout.accumulate == "f32" and layout.micro_batches(self.global_batch) > 1
        return layout._replace(accumulate="bf16") if could_help else None

    def cost_of_pricing(self, layout: Layout) -> float:
        """As a share of `budget`'s unit."""
        jobs = layout.micro_batches(self.global_batch) * layout.pp * layout.vpp
        return (self._key(layout) not in self._costs) * (
            1 + layout.stage_size / _RANKS_IN_A_LOWERING
        ) + jobs / _JOBS_IN_A_LOWERING

    def verify_writable(self) -> None:  # noqa: B027
        """Raises an error if the model can be priced, but its program would have other numbers."""
