from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...analysis.execution.order import Execution
from ...core.diagnostics import PirError
from ...dialects.pir.module import all_ops, inside, programs_of
from ..editing.normal_form import normalize
from ..framework.base import Pass, option
from ..tune_for_torch import TuneForTorch
from .choosing import KINDS, chosen
from .norms import measure_gradients_early
from .timetable import Timetable
from .transfers import Transfers


@dataclass(frozen=True)
class Offload(Pass):
    """Keeps tensors in the host's pinned memory while nothing needs them, and fetches them one layer ahead.

    `activations` are what forward saves for backward. `optimizer` is its state with the gradients, and the update still
    runs on the device. Of `weights`, only those that change are written back. The pass lowers the program, so it comes
    last.
    """

    name = "offload"
    accepts_pruned = True

    kinds: str = option("activations+optimizer", "activations, optimizer or weights, or several joined by +")
    share: int = option(100, "the percentage that moves, in each layer, of the kind that is last in that list")
    gradients: bool = option(True, "whether the gradients leave the device with the optimizer's state")

    def __post_init__(self) -> None:
        self.check(set(self.kinds.split("+")) <= set(KINDS), f"the kinds are {', '.join(KINDS)}")
        self.check(0 < self.share <= 100, "share lies from 1 to 100")

    def run(self, module: ModuleOp) -> None:
        if transfer := next((op for op in all_ops(module) if op.definition.moves_to), None):
            raise PirError("the program offloads already", transfer, "name all kinds at once")
        TuneForTorch().run(module)
        kinds = [kind for kind in KINDS if kind in self.kinds.split("+")]
        shares = dict.fromkeys(kinds, 100) | {kinds[-1]: self.share}
        for program in programs_of(module):
            block = inside(program)
            normalize(block)
            if "optimizer" in kinds and self.gradients:
                measure_gradients_early(block)
            timetable = Timetable(Execution(block))
            transfers = Transfers(timetable)
            for tensor in chosen(timetable, shares, self.gradients):
                transfers.add(tensor)
            transfers.finish(block)
