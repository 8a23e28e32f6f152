"""Sizes that are known only at run time: polynomials in named symbols.

A `Size` passes for an `int` in arithmetic, and an expression that comes out as a number is a plain `int`. Two sizes are
`==` only if they are the same polynomial. Any other question gets the answer that holds for every value of the symbols,
or raises `Undecided`. Nothing is ever decided by the example's values, which only `example` gives, for estimates.
"""

from typing import Any

from .polynomials import (
    LARGEST,
    Size,
    Symbol,
    Undecided,
    as_integer,
    bounds,
    divides,
    is_at_most,
    may_equal,
    ratio,
    size_of,
    sizes_in,
    smaller,
    substituted,
    symbols_in,
    text_of,
)
from .reading import read_size

__all__ = [
    "LARGEST",
    "Size",
    "Symbol",
    "Undecided",
    "as_integer",
    "as_linear",
    "bounds",
    "divides",
    "example",
    "is_at_most",
    "larger",
    "magnitude",
    "may_equal",
    "ratio",
    "read_size",
    "size_of",
    "sizes_in",
    "sliced_range",
    "smaller",
    "substituted",
    "symbols_in",
    "text_of",
]


def magnitude(size: Any) -> int:
    """A key for sorting. It agrees with every order that holds for all values."""
    if not isinstance(size, Size):
        return size
    return substituted(size, {symbol: symbol.most for symbol in size.symbols})


def larger(first: Any, second: Any) -> Any:
    if type(first) is not Size and type(second) is not Size:
        return max(first, second)
    return first + second - smaller(first, second)


def example(size: Any) -> Any:
    """For an estimate or a heuristic, on which no number of the program may depend."""
    if isinstance(size, Size):
        return size.example
    return size


def sliced_range(size: Any, part: slice) -> tuple[Any, Any]:
    """The first position and the count of those that a Python slice takes."""
    if not any(isinstance(number, Size) for number in (size, part.start, part.stop)):
        positions = range(size)[part]
        return positions.start, len(positions)

    step = part.step or 1
    lowest = 0
    if step < 0:
        lowest = -1
    highest = size + lowest

    def position(index: Any, default: Any) -> Any:
        if index is None:
            return default
        if index < 0:
            return larger(index + size, lowest)
        return smaller(index, highest)

    if step > 0:
        start = position(part.start, lowest)
        return start, larger(-((start - position(part.stop, highest)) // step), 0)
    start = position(part.start, highest)
    return start, larger(-((position(part.stop, lowest) - start) // -step), 0)


def as_linear(size: Any) -> tuple[Symbol, int, int] | None:
    """The symbol, the factor and the constant of `factor * symbol + constant`."""
    if not isinstance(size, Size):
        return None
    (monomial, factor), *rest = size.terms
    symbol, *other_atoms = monomial
    if other_atoms or not isinstance(symbol, Symbol) or any(other for other, _ in rest):
        return None
    return symbol, factor, sum(constant for _, constant in rest)
