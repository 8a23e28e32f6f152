"""Which part of a tensor a rank holds. The script of a Paddle export carries a copy of this file."""

from collections.abc import Callable, Sequence


def piece(start: int, stop: int, ways: int, index: int, least: Callable[[int, int], int] = min) -> tuple[int, int]:
    """Each piece gets ceil(n / ways) items until they run out."""
    step = -((start - stop) // ways)
    return least(start + index * step, stop), least(start + (index + 1) * step, stop)


def box_at(
    shape: Sequence[int],
    mesh: Sequence[int],
    dims: Sequence[object],
    place: Sequence[int],
    least: Callable[[int, int], int] = min,
) -> tuple[tuple[int, int], ...]:
    """For each axis of the mesh, `dims` has the dimension that it splits, or anything but a number."""
    box = [(0, size) for size in shape]
    for ways, dim, index in zip(mesh, dims, place):
        if isinstance(dim, int):
            box[dim] = piece(*box[dim], ways, index, least)
    return tuple(box)
