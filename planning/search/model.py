"""What the search asks of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.memory import memory_profile
from ...analysis.cost.timing import computing_of, time_step
from ...core.diagnostics import without_warnings
from ...dialects.pir.module import inside, programs_of
from ..report import model_flops
from .layout import Layout
from .sketch import Sketch
from .stages import Price, balanced
from .training import lowered


class Model(ABC):
    layers: int
    # The positions of a sequence, where it has any.
    seq: int | None
    # The tokens of one row of the batch. A row without a sequence counts as one.
    tokens: int | None
    # How many layouts can be lowered in the time that a search may take.
    budget: int
    # Whether `price` lowers only a few of the layers.
    is_sampled = False

    def __init__(self, cluster: Cluster, global_batch: int) -> None:
        self.cluster, self.global_batch = cluster, global_batch
        self._sketches: dict[Layout, Sketch] = {}

    @abstractmethod
    def objection(self, layout: Layout) -> str | None:
        """Why the model cannot be laid out so."""

    @abstractmethod
    def step(self, layout: Layout) -> ModuleOp:
        """The placed training step for one micro-batch."""

    @abstractmethod
    def new_sketch(self, layout: Layout) -> Sketch:
        """For a layout of one device."""

    def sketch(self, layout: Layout) -> Sketch:
        key = Layout(fused_attention=layout.fused_attention, compiled=layout.compiled, fused_loss=layout.fused_loss)
        return self._sketches.get(key) or self._sketches.setdefault(key, self.new_sketch(key))

    def runs(self, layout: Layout) -> Sequence[int]:
        return balanced(self.layers, layout.pp, layout.vpp, *self.sketch(layout).ends_in_layers(layout.recompute))

    def rough_price(self, layout: Layout) -> Price:
        return self.sketch(layout).price(layout, self.runs(layout), layout.micro_batches(self.global_batch))

    def price(self, layout: Layout) -> Price:
        with without_warnings():
            return self.price_of(lowered(self.step(layout), layout, layout.micro_batches(self.global_batch)))

    def price_of(self, module: ModuleOp) -> Price:
        """As `pir-report` has it."""
        programs = programs_of(module)
        computings = {program: computing_of(program) for program in programs}
        return Price(
            max(timing.end for timing in time_step(programs, self.cluster, list(computings.values()))),
            max(memory_profile(inside(program), computing=own).peak for program, own in computings.items()),
            sum(model_flops(program, own.execution) for program, own in computings.items()),
        )

    def narrowed(self, layout: Layout) -> Layout | None:
        """The layout with 16-bit accumulators, if it has any that ZeRO does not shard."""
        could_help = layout.zero < 2 and layout.accumulate == "f32" and layout.micro_batches(self.global_batch) > 1
        return layout._replace(accumulate="bf16") if could_help else None

    def cost_of_pricing(self, layout: Layout) -> float:
        """As a share of `budget`'s unit."""
        return 1.0

    def verify_writable(self) -> None:  # noqa: B027
        """Raises an error if the model can be priced, but its program would have other numbers."""
