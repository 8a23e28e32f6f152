"""Gives an optimizer outside the program its gradients in the form that the weights have."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..analysis.training import GRADIENT_SUFFIX
from ..torch_runtime.program import BaseProgram
from .binding import Binding, TensorLink
from .split_tensors import Part, Shards


def trained_links(binding: Binding, program: BaseProgram) -> list[TensorLink]:
    """Those of the weights for which the program hands a gradient over."""
    variables = program.plan.variables
    return [
        link for link in binding.links.values() if any(name + GRADIENT_SUFFIX in variables for name in link.origins)
    ]


def gradient_of(link: TensorLink, program: BaseProgram, shards: Mapping[str, Tensor]) -> Tensor:
    """All ranks call this, since a weight that is held in parts gets a gradient that is whole."""
    own: list[Tensor | None] = []
    for name in link.origins:
        if name + GRADIENT_SUFFIX in program.plan.variables:
            own.append(shards.get(program.own_key(name + GRADIENT_SUFFIX)))
        else:
            own.append(None)
    if link.shards is None:
        assert own[0] is not None
        return own[0].view(link.locals[0].shape)
    parts: list[Part] = []
    for part, local in zip(link.shards.parts, own):
        if local is None:
            local = torch.zeros_like(part.local)
        parts.append(part._replace(local=local, dtensor=program.rank.as_dtensor(part.sharding, local)))
    gradient = Shards(parts)
    if gradient.dtensor is None:
        return gradient.replicated(gradient.gather())
    return gradient.dtensor


def gradients_of(binding: Binding, program: BaseProgram, shards: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each trained weight with its gradient."""
    return [(link.tensor, gradient_of(link, program, shards)) for link in trained_links(binding, program)]
