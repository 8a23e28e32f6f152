"""Follows an op on a buffer that is several tiles side by side, as a gather of the ranks' slices is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...core.sizes import divides, magnitude
from ...dialects.opdef.rule import WHOLE
from .forms import Form, FormTensor
from .packing import BoxMove, content_after, unpack
from .relations import Held, PerRank, SourceTensor, same_for

_MOST_BLOCKS = 256
# From an op's form and its inputs to the relations of each result.
Relate = Callable[[Form, Sequence[Held]], list[dict[SourceTensor, PerRank]]]


def _narrowed(side: FormTensor, factor: str, blocks: int) -> FormTensor:
    return side._replace(shape=tuple(n // blocks if f == factor else n for f, n in zip(side.dims, side.shape)))


def _corner(side: FormTensor, factor: str, index: int) -> tuple[int, ...]:
    """Of a block, for a side that is narrowed to one."""
    return tuple(index * size if f == factor else 0 for f, size in zip(side.dims, side.shape))


def _block(held: Held, side: FormTensor, factor: str, index: int, count: int) -> Held:
    if factor not in side.dims:
        return held
    box = tuple((start, start + size) for start, size in zip(_corner(side, factor, index), side.shape))
    part = Held(side.shape, held.dtype, numbers=held.numbers)
    unpack(part, content_after([BoxMove(held, same_for(count, box), to=side.shape)], count))
    return part


def _in_blocks(
    form: Form, inputs: Sequence[Held], factor: str, blocks: int, count: int, relate: Relate
) -> list[list[BoxMove]] | None:
    """For each result, where its blocks go."""
    sides = [tuple(_narrowed(side, factor, blocks) for side in own) for own in (form.inputs, form.results)]
    narrow, moves = replace(form, inputs=sides[0], results=sides[1]), [list[BoxMove]() for _ in form.results]
    for index in range(blocks):
        parts = [_block(held, side, factor, index, count) for held, side in zip(inputs, narrow.inputs)]
        found = relate(narrow, parts)
        if not all(found):
            return None
        for own, tiles, side, whole in zip(moves, found, narrow.results, form.results):
            shift = same_for(count, _corner(side, factor, index))
            own.append(BoxMove(Held(side.shape, side.dtype, tiles), shift=shift, to=whole.shape))
    return moves


def relate_by_blocks(form: Form, inputs: Sequence[Held], results: Sequence[Held], count: int, relate: Relate) -> None:
    """Cuts one factor that all results have into the fewest equal blocks, each of which the source has."""
    packed = next(side for side, held in zip(form.inputs, inputs) if not held.tiles)
    for factor, size in zip(packed.dims, packed.shape):
        sizes = {n for side in (*form.inputs, *form.results) for f, n in zip(side.dims, side.shape) if f == factor}
        is_free = factor not in (WHOLE, form.positional, *form.whole) and sizes == {size} and not form.whole_results
        if not is_free or any(side.dims.count(factor) != 1 for side in form.results):
            continue
        for blocks in (n for n in range(2, min(magnitude(size), _MOST_BLOCKS) + 1) if divides(n, size)):
            if moves := _in_blocks(form, inputs, factor, blocks, count, relate):
                for result, own in zip(results, moves):
                    unpack(result, content_after(own, count))
                return
