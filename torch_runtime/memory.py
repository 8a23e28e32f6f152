"""One rank's persistent buffers: the shards of the variables, and the buckets in which some lie side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from .manifest import Manifest, Stage
from .offloading import zeros_on_host


class Memory:
    def __init__(
        self, plan: Manifest, stage: Stage, rank: int, device: torch.device, pool: MutableMapping[Any, Tensor]
    ) -> None:
        """Programs with one `pool` share the variables that they place alike, and the buckets with the same members."""
        self.device = device
        self.pool = pool
        variables = {key: variable for key, variable in plan.variables.items() if rank in variable.layout.ranks}
        types = {key: (v.layout.shard_shape(rank), v.layout.dtype) for key, v in variables.items()}
        # A label is what another program knows the same tensor by.
        labels: dict[str, Any] = {key: (v.name, v.layout, v.on_host) for key, v in variables.items()}
        for key, variable in variables.items():
            if variable.kind in ("constant", "gradient"):
                # Another trace may give the same name to other values.
                labels[key] = object()
        for key, shape, dtype in stage.lasting:
            types[key] = (shape, dtype)
            labels[key] = (key, shape, dtype)
        # For each member of a bucket: the bucket, and where it starts and ends there.
        self.places: dict[str, tuple[Tensor, int, int]] = {}
        self._spans: dict[Any, Tensor] = {}
        # The variables whose memory no other program has filled.
        self.new = {key for key in variables if labels[key] not in pool}

        tensors: dict[str, Tensor] = {}
        for members in stage.buckets:
            ends = list(itertools.accumulate(math.prod(types[key][0]) for key in members))
            label = tuple(labels[key] for key in members)
            if label not in pool:
                self.new.update(variables.keys() & members)
            bucket = self._zeros(label, (ends[-1],), types[members[0]][1])
            for key, (start, end) in zip(members, itertools.pairwise([0, *ends])):
                self.places[key] = (bucket, start, end)
                tensors[key] = self.span(key, key, types[key][0])
                pool.setdefault(labels[key], tensors[key])
        for key, (shape, dtype) in types.items():
            if key not in tensors:
                tensors[key] = self._zeros(labels[key], shape, dtype, key in variables and variables[key].on_host)
        self.state = {key: tensors.pop(key) for key in variables}
        self.lasting = tensors

    def _zeros(self, label: Any, shape: tuple[int, ...], dtype: torch.dtype, on_host: bool = False) -> Tensor:
        tensor = self.pool.get(label)
        if tensor is None and on_host:
            tensor = self.pool[label] = zeros_on_host(shape, dtype, self.device)
        elif tensor is None:
            tensor = self.pool[label] = torch.zeros(shape, dtype=dtype, device=self.device)
        return tensor

    def span(self, first: str, last: str, shape: tuple[int, ...]) -> Tensor:
        """Those members of a bucket and all between them, as one tensor."""
        if (first, last, shape) not in self._spans:
            bucket, start, _ = self.places[first]
            _, _, end = self.places[last]
            # It is no view, since a compiled function that writes to one would take the whole bucket for its argument.
            self._spans[first, last, shape] = torch.from_dlpack(bucket[start:end].view(shape))
        return self._spans[first, last, shape]
