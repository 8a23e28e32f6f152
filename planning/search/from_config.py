"""A decoder that is given by its config."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.layers import Layer
from ...core.diagnostics import PirError, warn
from ...formats.decoder_config import DecoderConfig
from ...transforms.framework.base import Pass
from .decoder import decoder
from .layout import Layout
from .model import Model
from .training import OPTIMIZER

# The first and the last layer have other neighbours than the one in between, which stands in for the rest.
_SAMPLED = 3


class Decoder(Model):
    budget, quick_layers = 36, 72
    is_narrow = sends_parts = True

    def __init__(
        self, config: DecoderConfig, seq: int | None, cluster: Cluster, global_batch: int, optimizer: Pass = OPTIMIZER
    ) -> None:
        super().__init__(cluster, global_batch, optimizer)
        self.config, self.layers, self.length = config, config.layers, seq or config.positions
        self.seq = self.tokens = self.length
        if self.layers > _SAMPLED:
            first, middle, last = (Layer("layers", number) for number in range(_SAMPLED))
            self.stand_ins = [(first, first), *[(middle, middle)] * (self.layers - 2), (last, last)]
        if not config.speeds and self.length > config.positions:
            warn(f"the table of positions grows from {config.positions} to {self.length} rows, to hold the sequence")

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

    def forward(self, layout: Layout, is_sample: bool = False) -> ModuleOp:
        runs = [min(self.layers, _SAMPLED)] if is_sample else self.runs(layout)
        return decoder(
            self.config, layout, max(self.length, 2), runs, "bfloat16" if layout.dtype == "bf16" else "float32"
        )

    def verify_writable(self) -> None:
        if self.config.left_out:
            message = f"the program would leave out {' and '.join(self.config.left_out)}, which changes the numbers"
            raise PirError(message, hint="install the extra, which imports any model: pip install '.[transformers]'")
