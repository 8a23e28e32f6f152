"""A decoder that is given by its config."""

from __future__ import annotations

from collections import Counter

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, warn
from ...dialects.opdef.operation import Op
from ...formats.decoder_config import DecoderConfig
from ...transforms.backward import Backward
from ...transforms.framework.driver import transform
from .decoder import EMBEDDING, HEAD, LAYER, decoder
from .layout import Layout
from .model import Model
from .sampling import Sample, sampled_layers
from .sketch import Sketch, tallies
from .stages import Costs, Price, pipeline_price
from .training import TRAINING

# Up to here, lowering the whole model costs little more than a sample of it.
_FEW_LAYERS = 6


def _part_of(op: Op) -> str:
    layer = op.attr("struct_name", "")
    return LAYER if layer.startswith(LAYER) else layer


class Decoder(Model):
    budget = 24

    def __init__(self, config: DecoderConfig, seq: int | None, cluster: Cluster, global_batch: int) -> None:
        super().__init__(cluster, global_batch)
        self.config, self.layers, self.length = config, config.layers, seq or config.positions
        self.seq, self.tokens, self.is_sampled = self.length, self.length, self.layers > _FEW_LAYERS
        if not config.speeds and self.length > config.positions:
            warn(f"the table of positions grows from {config.positions} to {self.length} rows, to hold the sequence")
        self._costs: dict[object, Costs] = {}

    def objection(self, layout: Layout) -> str | None:
        config = self.config
        if config.kv_heads % layout.tp:
            return f"tp does not divide the {config.kv_heads} heads of keys"
        if layout.ep > 1 and (not config.experts or config.experts % layout.ep):
            return f"ep does not divide the {config.experts} experts" if config.experts else "the model has no experts"
        if layout.cp > 1 and self.length % (2 * layout.cp):
            return f"twice cp does not divide the sequence of {self.length}"
        if self.length < max(2, layout.tp * layout.cp):
            return f"a sequence of {self.length} is too short"
        return None

    def step(self, layout: Layout) -> ModuleOp:
        return transform(decoder(self.config, layout, self.length, self.runs(layout)), *TRAINING)

    def new_sketch(self, layout: Layout) -> Sketch:
        forward = decoder(self.config, layout, max(self.length, 2), [1])
        found = tallies(transform(forward, Backward()), self.cluster, bool(layout.compiled), _part_of)
        parts = (found.get(name, Counter()) for name in (LAYER, EMBEDDING, HEAD))
        return Sketch(self.cluster, 2 * self.length * self.config.width, *parts)

    def _key(self, layout: Layout) -> object:
        is_merged = layout.micro_batches(self.global_batch) > 1
        return layout._replace(pp=min(layout.pp, 2), vpp=1), is_merged, sampled_layers(self.layers, layout)

    def sample(self, layout: Layout) -> Sample:
        return Sample(self.config, layout, self.length, layout.micro_batches(self.global_batch))

    def price(self, layout: Layout) -> Price:
        if not self.is_sampled:
            return super().price(layout)
        key, micro_batches = self._key(layout), layout.micro_batches(self.global_batch)
        if key not in self._costs:
            self._costs[key] = self.sample(layout).costs(self.cluster)
        return pipeline_price(self._costs[key], self.runs(layout), layout, micro_batches, self.cluster)

    def cost_of_pricing(self, layout: Layout) -> float:
        jobs = layout.micro_batches(self.global_batch) * layout.pp * layout.vpp
        return (self._key(layout) not in self._costs) + jobs / 15_000

    def verify_writable(self) -> None:
        if self.config.left_out:
            message = f"the program would leave out {' and '.join(self.config.left_out)}, which changes the numbers"
            raise PirError(message, hint="plan without writing it, and import the model with api.from_torch to train")
