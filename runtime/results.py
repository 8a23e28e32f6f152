"""Joins what the ranks hold at the end of a run into global arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..core.diagnostics import PirError
from ..dialects.dist.tensors import Spec
from ..dialects.pir.module import is_weight, layout_of, name_of
from ..kernels.dtypes import Array
from .interpreter import InterpretedRank
from .tiling import agreed, gather


@dataclass
class Result:
    """Global arrays by name. An output's first axis counts micro-batches; variables have their final values."""

    outputs: dict[str, Array] = field(default_factory=dict)
    parameters: dict[str, Array] = field(default_factory=dict)
    # The other variables, such as optimizer state.
    state: dict[str, Array] = field(default_factory=dict)
    # By rank: the most bytes that it held at once, the most micro-batches in flight, and its parameters' bytes.
    peak_bytes: dict[int, int] = field(default_factory=dict)
    peak_micro_batches: dict[int, int] = field(default_factory=dict)
    parameter_bytes: dict[int, int] = field(default_factory=dict)
    # The seed, and how far the run has come. Where the numbers depend on these, `state` holds them too.
    progress: dict[str, Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        return (self.state | self.parameters | self.outputs)[name]


class Holding(NamedTuple):
    """One rank's part of a named tensor, with an array for each step at which it was yielded."""

    section: str
    name: str
    layout: Spec
    rank: int
    arrays: list[Array]


def holdings(rank: InterpretedRank) -> Iterator[Holding]:
    number = rank.rank or 0

    def seen(layout: Spec) -> Spec:
        return layout.plain if rank.rank is None else layout

    for op, arrays in {name_of(op): (op, arrays) for op, arrays in rank.outputs.items()}.values():
        yield Holding("outputs", name_of(op), seen(layout_of(op)), number, [arrays[step] for step in sorted(arrays)])
    for name, declarations in rank.program.variables.items():
        for op in declarations.values():
            if op.results[0] in rank.state and not op.flag("private"):
                section = "parameters" if is_weight(op) else "state"
                yield Holding(section, name, seen(layout_of(op)), number, [rank.state[op.results[0]]])


def usage(rank: InterpretedRank) -> tuple[int, int, int]:
    weights = sum(holding.arrays[0].nbytes for holding in holdings(rank) if holding.section == "parameters")
    return rank.peak_bytes, rank.peak_micro_batches, weights


def join(parts: Iterable[Holding]) -> Array:
    """The global array of one name, from all its holdings."""
    by_layout: dict[Spec, list[Holding]] = {}
    for part in parts:
        by_layout.setdefault(part.layout, []).append(part)
    copies: list[tuple[int, Array]] = []
    for layout, same in by_layout.items():
        name, steps = same[0].name, range(len(same[0].arrays))
        if any(len(part.arrays) != len(steps) for part in same):
            raise PirError(f"the ranks yield '{name}' a different number of times")
        if layout.dist is None:
            arrays = [agreed(name, [(part.rank, part.arrays[step]) for part in same]) for step in steps]
        else:
            arrays = [gather(name, layout, {part.rank: part.arrays[step] for part in same}) for step in steps]
        if len({array.shape for array in arrays}) > 1:
            raise PirError(f"'{name}' changes its shape between micro-batches, so they cannot be stacked")
        copies.append((same[0].rank, np.stack(arrays) if same[0].section == "outputs" else arrays[0]))
    return agreed(next(iter(by_layout.values()))[0].name, copies)


def collect(parts: Iterable[Holding], usages: Mapping[int, tuple[int, int, int]]) -> Result:
    named: dict[tuple[str, str], list[Holding]] = {}
    for part in parts:
        named.setdefault((part.section, part.name), []).append(part)
    result = Result()
    for (section, name), same in named.items():
        getattr(result, section)[name] = join(same)
    for rank, numbers in sorted(usages.items()):
        result.peak_bytes[rank], result.peak_micro_batches[rank], result.parameter_bytes[rank] = numbers
    return result
