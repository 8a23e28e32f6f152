"""A whole step as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .manifest import Variable

# From a micro-batch of the step and a feed to the rank's shard of it, on its device.
Feeding = Callable[[int, Variable], Tensor]
# The rank's shards of each output, by micro-batch.
Outputs = dict[str, list[Tensor]]


class CapturedStep:
    """The first step runs as usual, and shows which feeds it takes. The second is recorded, and all replay that."""

    def __init__(self, step: Callable[[Feeding], Outputs]) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[tuple[int, Variable, Tensor]] | None = None
        self.outputs: Outputs = {}

    def _first_step(self, feeding: Feeding) -> Outputs:
        inputs: list[tuple[int, Variable, Tensor]] = []

        def noting(index: int, variable: Variable) -> Tensor:
            shard = feeding(index, variable)
            inputs.append((index, variable, shard))
            return shard.clone()

        outputs = self.step(noting)
        self.inputs = inputs
        return outputs

    def __call__(self, feeding: Feeding) -> Outputs:
        if self.inputs is None:
            return self._first_step(feeding)
        for index, variable, place in self.inputs:
            place.copy_(feeding(index, variable))
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            places = (place for _, _, place in self.inputs)
            # NCCL's watchdog asks about earlier collectives meanwhile, from a thread of its own.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.outputs = self.step(lambda index, variable: next(places))
            self.graph = graph
        self.graph.replay()
        return {name: [shard.clone() for shard in shards] for name, shards in self.outputs.items()}
