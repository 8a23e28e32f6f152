"""Rounds the float32 masters, which the user may have written to, into the 16-bit weights that a step computes with."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import torch
from torch import Tensor

from .binding import Binding
from .split_tensors import Shards


def _within(inner: tuple[slice, ...], outer: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.start - whole.start, part.stop - whole.start) for part, whole in zip(inner, outer))


class Masters:
    """A write through `.data` leaves no trace, so a whole master is rounded before each step.

    A split one is handed out only by its `SplitTensor`, and is left alone until that has happened.
    """

    def __init__(self, binding: Binding) -> None:
        self.program = binding.program
        self.world = binding.world
        plan = self.program.plan
        rank = self.program.rank
        shards_of = {name: link.shards for link in binding.links.values() for name in link.origins}
        self.split = list({shards_of[master] for master in plan.masters.values()} - {None})
        # Each master of this rank, with the same elements of its weight.
        self.pairs: list[tuple[Shards | None, Tensor, Tensor]] = []
        # Under ZeRO 1 and 2 a rank has more of the weight than of the master. These go by the weight's name.
        self.wider: dict[str, tuple[Tensor, Tensor]] = {}
        self.has_wider = False
        for name, master in plan.masters.items():
            keys = (self.program.own_key(name), self.program.own_key(master))
            outer, inner = (plan.variables[key].layout for key in keys)
            is_wider = outer.placements != inner.placements
            self.has_wider |= is_wider
            if keys[0] not in rank.state:
                continue
            weight, exact = (rank.state[key] for key in keys)
            if is_wider:
                self.wider[name] = (weight[_within(inner.box(rank.number), outer.box(rank.number))], exact)
            else:
                self.pairs.append((shards_of[master], weight, exact))

    @property
    def are_exposed(self) -> bool:
        return any(shards.is_exposed for shards in self.split if shards)

    @torch.no_grad()
    def round(self, are_exposed: bool) -> None:
        """All ranks call this, and say alike whether any has handed out a split master."""
        pairs = [(weight, exact) for shards, weight, exact in self.pairs if are_exposed or shards is None]
        if pairs:
            torch._foreach_copy_([weight for weight, _ in pairs], [exact for _, exact in pairs])
        if not (are_exposed and self.has_wider) or self.world.is_dry_run:
            return
        differing: list[str] = []
        if self.wider:
            flags = torch.stack([(weight != exact.to(weight.dtype)).any() for weight, exact in self.wider.values()])
            differing = [name for name, differs in zip(self.wider, flags.tolist()) if differs]
        for name in sorted({name for own in self.world.all_gather(differing) for name in own}):
            self.program.write(name, self.program.whole(self.program.plan.masters[name]))
