"""What the search asks of a model: its forward program for one device. A model knows nothing of layouts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ...analysis.training import batch_feeds
from ...core.diagnostics import UsageError
from ...dialects.dist.tensors import DYNAMIC
from ...dialects.pir.module import body_ops, clone_module, layout_of
from ...transforms.layout.structure import computes_in_16_bits, fix_sizes, unplaced_forward
from .units import StandIns


class Model(ABC):
    # For each layer, the one that stands in for it in the proxy model. Without any, the proxy has all layers.
    stand_ins: StandIns = ()
    # The rows of the program's batch, unless the search may choose them.
    fixed_rows: int | None = None
    # The fewest rows with which the program has its usual form.
    fewest_rows = 1
    # Whether the forward program computes in 16 bits as it stands.
    is_low = False
    # Whether a program for some rows must see just those of one rank, and `--stack-ranks` gives the one for all.
    is_per_rank = False
    # The packed weights that may not be declared in parts, or None if no weight may.
    packed: Sequence[str] | None = None
    # Why micro-batches would change the model's numbers, if they would.
    why_uncut = ""
    # How many layers of whole programs a search can afford to build and lower.
    affordable_layers = 0

    @abstractmethod
    def forward(self, rows: int, micro_batches: int) -> ModuleOp:
        """The program for one of so many micro-batches. The caller does not change it."""

    def proxy(self, rows: int) -> ModuleOp:
        """A program that is good enough for an estimate. It has only the layers that stand in for the others."""
        return self.forward(rows, 1)

    def require_exact(self) -> None:  # noqa: B027
        """Raises an error if the model can be estimated, but its program would have other numbers."""


class ProgramModel(Model):
    """A model that is given as a forward program."""

    def __init__(self, module: ModuleOp, seq: int | None) -> None:
        self.module = unplaced_forward(module)
        self.seq = seq
        self.is_low = computes_in_16_bits(self.module)
        shapes = [layout_of(feed).shape for feed in batch_feeds(body_ops(self.module.body.block))]
        if seq and not any(shape[1:2] in ((seq,), (DYNAMIC,)) for shape in shapes):
            raise UsageError(f"the program's inputs have no sequence of {seq}", hint="leave --seq out")
        if not seq:
            self.seq = next((shape[1] for shape in shapes if len(shape) > 1 and shape[1] != DYNAMIC), None)
        if shapes[0][0] != DYNAMIC:
            self.fixed_rows = self.fewest_rows = shapes[0][0]

    def forward(self, rows: int, micro_batches: int) -> ModuleOp:
        module = clone_module(self.module)
        fix_sizes(module, rows, self.seq)
        return module
