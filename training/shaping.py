"""Fits the ranks' batches to a program. A size is padded only where that is needed, and changes no number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..core.diagnostics import PirError
from .batches import Request, Shapes, is_ragged, longest_of, rows_in, with_rows
from .compiling import Executable
from .padding import VaryingSize, padded


class ShapedBatch(NamedTuple):
    # For each size that is padded, what it is padded to on all ranks. The rows come last.
    targets: Sequence[tuple[VaryingSize, int]]
    # The rows of a micro-batch, and how many there are.
    cut: tuple[int, int]
    # Whether all ranks then have the same shapes.
    is_uniform: bool

    def pad(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = dict(tensors)
        for size, target in self.targets:
            for key, dim in size.dims:
                shape = list(found[key].shape)
                shape[dim] = target
                found[key] = padded(found[key], shape, size.fills[key])
        return found


class Misfit(Exception):
    """The program has the formula for these batches, but cannot take their sizes."""

    def __init__(self, request: Request) -> None:
        # For a program that can.
        self.request = request


class _Fitting:
    def __init__(self, executable: Executable, everyones: Sequence[Shapes], shows: bool) -> None:
        self.executable = executable
        self.everyones = everyones
        self.longest = longest_of(everyones)
        self.shows = shows

    def why_not(self, size: VaryingSize) -> str:
        if self.shows and size.finite_masks:
            return "the attention of a query that sees no key"
        return size.why_not

    def has_formula(self, shapes: Shapes, rows: int) -> bool:
        """Whether a trace of one rank's batch, in micro-batches of so many rows, would be this program's."""
        executable = self.executable
        alike = executable.request.shapes
        for size in executable.sizes:
            alike = size.set(alike, size.of(shapes))
        if with_rows(alike, 0) != with_rows(shapes, 0):
            return False
        return executable.guards.hold(with_rows(shapes, rows * executable.traced_ranks))

    def _misfit(self, **changes: object) -> Misfit:
        request = self.executable.request
        return Misfit(request._replace(shapes=self.longest, **changes))

    def cut(self) -> tuple[int, int] | None:
        """None if the program is for another count of micro-batches."""
        executable = self.executable
        size = executable.rows
        counts = set(map(rows_in, self.everyones))
        rows = max(counts)
        if is_ragged(self.longest):
            return rows, 1
        if executable.request.trains or executable.cutting.stays_whole:
            count = executable.micro_batches
        else:
            count = -(-rows // min(size.most, executable.cutting.micro_batch))
        each = size.next_taken(-(-rows // count))
        if each == 1 and not size.why_not and not self.has_formula(self.longest, each):
            # PyTorch's own code often takes another way for one row.
            each = 2
        if each > size.most:
            return None
        if counts == {each * count} or not size.why_not:
            return each, count
        if len(counts) > 1:
            hint = "give all ranks equally many rows, as with drop_last=True"
            raise PirError(
                f"the ranks differ in their rows, and rows of padding would change {size.why_not}", hint=hint
            )
        each, count = executable.cutting.cut(rows)
        if not executable.request.trains and size.least <= each <= size.most:
            return each, count
        raise self._misfit(has_own_cut=True)

    def target(self, size: VaryingSize, rows: int) -> int | None:
        """What all ranks pad the size to, or None if each keeps its own."""
        values = set(map(size.of, self.everyones))
        are_taken = all(value == size.next_taken(value) <= size.most for value in values)
        if are_taken and len(values) == 1:
            return None
        target = size.next_taken(max(values))
        fits = target <= min(size.most, size.limit) and self.has_formula(size.set(self.longest, target), rows)
        may_pad = fits and not self.why_not(size)
        # Rows can be dealt out only if they have one length, and the padding then gets no work.
        is_free = may_pad and self.executable.unpadding is not None
        if are_taken and size.may_differ and not is_free:
            return None
        if may_pad:
            return target
        if len(values) > 1 and (fits or size.least == size.most == max(values)):
            message = (
                f"'{size.dims[0][0]}' has other sizes on other ranks, and padding it would change {self.why_not(size)}"
            )
            raise PirError(message, hint="pad it to one size yourself, or mask the padding out of the loss")
        raise self._misfit(fixed=(*self.executable.request.fixed, *size.dims))

    def shaped(self) -> ShapedBatch | None:
        executable = self.executable
        if not self.has_formula(self.longest, executable.traced_rows):
            return None
        cut = self.cut()
        if cut is None or not self.has_formula(self.longest, cut[0]):
            return None
        if any(
            size.of(self.longest) > size.most or 2 * size.of(self.longest) < size.least for size in executable.sizes
        ):
            return None
        for shapes in self.everyones:
            if not self.has_formula(shapes, cut[0]):
                key = next(key for key in shapes if with_rows(shapes, 0)[key] != with_rows(self.longest, 0)[key])
                message = f"'{key}' is {list(shapes[key])} on one rank and {list(self.longest[key])} on another"
                hint = "pad them to one size yourself"
                raise PirError(f"{message}, and the model's code treats those sizes differently", hint=hint)
        targets: list[tuple[VaryingSize, int]] = []
        is_uniform = True
        for size in executable.sizes:
            if (target := self.target(size, cut[0])) is not None:
                targets.append((size, target))
            else:
                is_uniform &= len(set(map(size.of, self.everyones))) == 1
        if not is_ragged(self.longest) and set(map(rows_in, self.everyones)) != {cut[0] * cut[1]}:
            targets.append((executable.rows, cut[0] * cut[1]))
        return ShapedBatch(targets, cut, is_uniform)


def shaped_for(executable: Executable, everyones: Sequence[Shapes], shows: bool) -> ShapedBatch | None:
    """None if the program is for other batches. `shows` says that padding would show under a finite mask."""
    if is_ragged(executable.request.shapes) != is_ragged(longest_of(everyones)):
        return None
    return _Fitting(executable, everyones, shows).shaped()
