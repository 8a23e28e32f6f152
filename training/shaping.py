"""Brings the ranks' batches to the shapes of one program, by padding that changes no number."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core.diagnostics import PirError
from ..torch_runtime.world import World
from .batches import Request, Shapes, is_ragged, rows_in, with_rows
from .compiling import Compiler, Groups
from .padding import Regime, Size, padded, varying_dims

_MOST_REMEMBERED = 10_000


class ShapedBatch(NamedTuple):
    request: Request
    # The sizes that are padded, with the rows last.
    sizes: Sequence[Size]

    def pad(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        target = dict(self.request.shapes)
        found = dict(tensors)
        for size in self.sizes:
            for key, dim in size.dims:
                shape = list(found[key].shape)
                shape[dim] = target[key][dim]
                found[key] = padded(found[key], shape, size.fills[key])
        return found


class Shaper:
    """For one state of the model, and for steps or for evaluations. All ranks call it alike, and rank 0 analyzes."""

    def __init__(self, compiler: Compiler, world: World, trains: bool, groups: Groups) -> None:
        self.compiler = compiler
        self.world = world
        self.trains = trains
        self.groups = groups
        self.regimes: list[Regime] = []
        self._rows: Size | None = None
        # By the lengths of the ranks' batches.
        self._requests: dict[object, tuple[Request, Regime]] = {}

    def _regime(self, everyones: Sequence[Shapes]) -> Regime:
        for regime in self.regimes:
            if all(map(regime.admits, everyones)):
                return regime
        longest = max(everyones, key=lambda shapes: [shape[1:] for shape in shapes.values()])
        dims = varying_dims(everyones, self.compiler.form.tensors, self.regimes)
        regime = self.world.from_rank_0(lambda: self.compiler.regime(longest, dims, self.trains, self.groups))
        self.regimes.append(regime)
        if not all(map(regime.admits, everyones)):
            other = next(shapes for shapes in everyones if not regime.admits(shapes))
            key = next(key for key in other if other[key][1:] != longest[key][1:])
            message = f"'{key}' is {list(other[key])} on one rank and {list(longest[key])} on another"
            raise PirError(
                f"{message}, and the model's code treats those sizes differently", hint="pad them to one size yourself"
            )
        return regime

    def _row_size(self, shapes: Shapes) -> Size:
        if self._rows is None:
            self._rows = self.world.from_rank_0(lambda: self.compiler.row_size(shapes, self.trains, self.groups))
        return self._rows

    def _padded_rows(self, everyones: Sequence[Shapes]) -> tuple[int, list[Size]]:
        """A step with fewer rows than usual takes the usual program, if rows may be added."""
        counts = set(map(rows_in, everyones))
        layout = self.compiler.choice.layout
        rows = max(counts)
        wanted = rows + -rows % layout.micro_batch
        if self.trains:
            wanted = max(wanted, self.compiler.settings.global_batch // layout.dp)
        if counts == {wanted}:
            return rows, []
        size = self._row_size(max(everyones, key=rows_in))
        if not size.why_not:
            return wanted, [size]
        if len(counts) > 1:
            hint = "give all ranks equally many rows, as with drop_last=True"
            raise PirError(
                f"the ranks differ in their rows, and rows of padding would change {size.why_not}", hint=hint
            )
        return rows, []

    def shaped(
        self, tensors: Mapping[str, Tensor], everyones: Sequence[Shapes], has_program: Callable[[Shapes], bool]
    ) -> ShapedBatch:
        """`has_program` says whether batches of just these lengths have a program that needs no padding."""
        if any(map(is_ragged, everyones)):
            if len(everyones) > 1:
                hint = "give all ranks tensors of the same shapes"
                raise PirError(
                    "the batch's tensors differ in their first dimensions, so they cannot be padded", hint=hint
                )
            return ShapedBatch(Request.of(everyones[0], self.trains), [])
        rows, row_sizes = self._padded_rows(everyones)
        lengths = {tuple(with_rows(shapes, 0).values()) for shapes in everyones}
        if len(lengths) == 1 and has_program(everyones[0]):
            return ShapedBatch(Request.of(with_rows(everyones[0], rows), self.trains), row_sizes)
        key = frozenset(lengths)
        if key not in self._requests:
            if len(self._requests) > _MOST_REMEMBERED:
                self._requests.clear()
            regime = self._regime(everyones)
            self._requests[key] = (self.compiler.request(regime, everyones, self.trains), regime)
        request, regime = self._requests[key]
        if doubtful := [size for size in regime.sizes if size.finite_masks]:
            _, (shows,) = self.world.ranges([any(size.shows_in(tensors) for size in doubtful)])
            if shows:
                regime = regime.as_given()
                request = self.compiler.request(regime, everyones, self.trains)
        sizes = [size for size in regime.sizes if not size.why_not]
        return ShapedBatch(request.with_rows(rows), [*sizes, *row_sizes])

    def stop_unpadding(self) -> None:
        self.regimes = [regime._replace(can_unpad=False) for regime in self.regimes]
        self._requests.clear()

    def holds(self, numbers: Mapping[str, Any]) -> bool:
        """Whether the model still branches on its changing numbers as it did when it was analyzed."""
        return all(regime.dependence.holds(numbers) for regime in self.regimes)
