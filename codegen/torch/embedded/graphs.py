"""A whole step as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .plan import Variable

# From a micro-batch of the step and an input to the rank's tile, on its device.
Tiles = Callable[[int, Variable], Tensor]


class CapturedStep:
    """The first step runs as usual, and shows which inputs it takes. The second is recorded, and all replay that."""

    def __init__(self, step: Callable[[Tiles], Any]) -> None:
        self.step, self.graph, self.outputs = step, None, None
        self.inputs: list[tuple[int, Variable, Tensor]] | None = None

    def __call__(self, tiles: Tiles) -> Any:
        if self.inputs is None:
            taken: list[tuple[int, Variable, Tensor]] = []

            def noting(index: int, variable: Variable) -> Tensor:
                taken.append((index, variable, tiles(index, variable)))
                return taken[-1][2].clone()

            outputs, self.inputs = self.step(noting), taken
            return outputs
        for index, variable, place in self.inputs:
            place.copy_(tiles(index, variable))
        if self.graph is None:
            graph, places = torch.cuda.CUDAGraph(), iter(self.inputs)
            # NCCL's watchdog asks about earlier collectives meanwhile, from a thread of its own.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.outputs = self.step(lambda index, variable: next(places)[2])
            self.graph = graph
        self.graph.replay()
        return {name: [tile.clone() for tile in own] for name, own in self.outputs.items()}  # pyright: ignore[reportOptionalMemberAccess]
