"""The arithmetic of sizes, and their bounds."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from ..diagnostics import PirError
from ..interning import Interned

# Paddle writes this for the end of a slice that goes all the way.
LARGEST = (1 << 31) - 1


class Undecided(PirError):
    """The answer depends on the value of a symbol."""

    def __init__(self, question: str) -> None:
        super().__init__(f"{question} is known only at run time", hint="fix the sizes with --set-shapes")


@dataclass(frozen=True, eq=False)
class Symbol(Interned):
    name: str
    least: int = 1
    most: int = LARGEST
    example: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "example", min(max(self.example, self.least), self.most))

    @property
    def parts(self) -> tuple[()]:
        return ()

    @property
    def bounds(self) -> tuple[float, float]:
        return self.least, self.most

    def text(self, spell: Spelling) -> str:
        return spell(self)

    def declaration(self) -> str:
        """Its name, with those of its fields that differ from their defaults."""
        usual = {"least": 1, "most": LARGEST, "example": max(self.least, 1)}
        fields = [f"{field}={getattr(self, field)}" for field in usual if getattr(self, field) != usual[field]]
        if not fields:
            return self.name
        return f"{self.name}({', '.join(fields)})"


@dataclass(frozen=True, eq=False)
class Quotient(Interned):
    """`top // bottom`, where that is no polynomial. `bottom` is positive."""

    top: Any
    bottom: Any

    @property
    def parts(self) -> tuple[Any, Any]:
        return self.top, self.bottom

    @staticmethod
    def of(top: Any, bottom: Any) -> Any:
        return top // bottom

    @cached_property
    def bounds(self) -> tuple[float, float]:
        corners = [top // bottom for top in bounds(self.top) for bottom in bounds(self.bottom)]
        return min(corners), max(corners)

    def text(self, spell: Spelling) -> str:
        return f"({_factor_text(self.top, spell)} // {_factor_text(self.bottom, spell)})"


@dataclass(frozen=True, eq=False)
class Minimum(Interned):
    """The smaller of two sizes, of which each may be the smaller."""

    first: Any
    second: Any

    @property
    def parts(self) -> tuple[Any, Any]:
        return self.first, self.second

    @staticmethod
    def of(first: Any, second: Any) -> Any:
        return smaller(first, second)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        lows, highs = zip(bounds(self.first), bounds(self.second))
        return min(lows), min(highs)

    def text(self, spell: Spelling) -> str:
        return f"min({text_of(self.first, spell)}, {text_of(self.second, spell)})"


Atom = Symbol | Quotient | Minimum
# A product of atoms, in their order. The empty one is 1.
Monomial = tuple[Atom, ...]
Spelling = Callable[[Symbol], str]


def _order_of_atom(atom: Atom) -> str:
    return atom.text(Symbol.declaration)


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """Higher degrees come first. A product keeps this order, as long division needs."""
    return -len(monomial), list(map(_order_of_atom, monomial))


def _terms_of(size: Any) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Size):
        return size.terms
    if not size:
        return ()
    return (((), size),)


def _sum_of(terms: Iterable[tuple[Monomial, int]]) -> Any:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = sorted((monomial for monomial in factors if factors[monomial]), key=_order)
    if not any(kept):
        return factors.get((), 0)
    return Size(tuple((monomial, factors[monomial]) for monomial in kept))


def size_of(atom: Atom) -> Any:
    return Size((((atom,), 1),))


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Size)


def as_integer(value: Any) -> Any:
    """A float stands in for an integer where a setting is a float."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _long_division(top: Any, bottom: Any) -> tuple[Any, Any]:
    """The quotient and the rest. No term of the rest holds the divisor's first term."""
    leading, leading_factor = _terms_of(bottom)[0]
    quotient = 0
    rest = 0
    while top != 0:
        monomial, factor = _terms_of(top)[0]
        others = Counter(monomial) - Counter(leading)
        if others.total() == len(monomial) - len(leading) and factor // leading_factor:
            term = _sum_of([(tuple(others.elements()), factor // leading_factor)])
            quotient += term
            top -= term * bottom
        else:
            term = _sum_of([(monomial, factor)])
            rest += term
            top -= term
    return quotient, rest


def _exact_quotient(top: Any, bottom: Any) -> Any:
    """None if the division leaves a rest."""
    quotient, rest = _long_division(top, bottom)
    if rest != 0:
        return None
    return quotient


def _floor_quotient(top: Any, bottom: Any) -> Any:
    if bottom == 0:
        raise ZeroDivisionError
    # What the divisor goes into leaves the quotient, so that equal quotients are written alike.
    whole, rest = _long_division(top, bottom)
    if rest == 0:
        return whole
    if not bottom > 0:
        return -top // -bottom
    if is_at_most(0, rest) and is_at_most(rest + 1, bottom):
        return whole
    if is_at_most(-bottom, rest) and is_at_most(rest, -1):
        return whole - 1
    if isinstance(bottom, int):
        common = math.gcd(bottom, *(factor for monomial, factor in _terms_of(rest) if monomial))
        rest = _sum_of((monomial, factor // common) for monomial, factor in _terms_of(rest))
        bottom //= common
    return whole + size_of(Quotient(rest, bottom))


def _least_by_corners(size: Any) -> float:
    """With each atom counted up from its least value, only the terms with a negative factor can lower the sum."""
    counted: dict[Monomial, float] = {}
    for monomial, factor in _terms_of(size):
        expanded: list[tuple[Monomial, float]] = [((), factor)]
        for atom in monomial:
            least = atom.bounds[0]
            expanded = [term for atoms, value in expanded for term in ((atoms, value * least), ((*atoms, atom), value))]
        for atoms, value in expanded:
            counted[atoms] = counted.get(atoms, 0) + value
    total = counted.pop((), 0)
    for monomial, factor in counted.items():
        if factor < 0:
            total += factor * math.prod(atom.bounds[1] - atom.bounds[0] for atom in monomial)
    return total


def _least(size: Any) -> float:
    """A lower bound. It also uses what ties a quotient or a minimum to its parts, as in `n - n // 2`."""
    found = _least_by_corners(size)
    for monomial, factor in _terms_of(size):
        if len(monomial) != 1:
            continue
        atom = monomial[0]
        rest = size - factor * size_of(atom)
        if isinstance(atom, Minimum):
            cases = [_least(rest + factor * part) for part in atom.parts]
            if factor < 0:
                return max(found, *cases)
            return max(found, min(cases))
        if isinstance(atom, Quotient) and isinstance(atom.bottom, int):
            remainder = 0
            if factor > 0:
                remainder = atom.bottom - 1
            scaled = rest * atom.bottom + factor * (atom.top - remainder)
            return max(found, -(-_least(scaled) // atom.bottom))
    return found


def bounds(size: Any) -> tuple[Any, Any]:
    """No value lies outside them."""
    if isinstance(size, Size):
        return size.bounds
    return size, size


@dataclass(frozen=True, eq=False)
class Size(Interned):
    # Each monomial with its factor, in their order. At least one has a symbol.
    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return _least(self), -_least(-self)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found: list[Symbol] = []
        for atom in self.atoms:
            if isinstance(atom, Symbol):
                found.append(atom)
            found += symbols_in(atom.parts)
        return tuple(dict.fromkeys(found))

    @cached_property
    def example(self) -> int:
        return substituted(self, {symbol: symbol.example for symbol in self.symbols})

    @property
    def is_polynomial(self) -> bool:
        """Whether it has no quotient and no minimum."""
        return all(isinstance(atom, Symbol) for atom in self.atoms)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, float) and math.isinf(other):
            return other
        return _sum_of((*self.terms, *_terms_of(self._operand(other))))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple | str):
            raise Undecided(f"the number {self}")
        return _sum_of(
            (tuple(sorted(first + second, key=_order_of_atom)), factor * other_factor)
            for first, factor in self.terms
            for second, other_factor in _terms_of(self._operand(other))
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def _operand(self, other: Any) -> Any:
        other = as_integer(other)
        if not _is_integer(other):
            raise Undecided(f"what {other} makes of {self}")
        return other

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int) or exponent < 0:
            raise Undecided(f"{self} to the power of {exponent}")
        return math.prod([self] * exponent)

    def __floordiv__(self, other: Any) -> Any:
        return _floor_quotient(self, self._operand(other))

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_quotient(self._operand(other), self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        """Only where the result is a number, or a size again."""
        other = self._operand(other)
        exact = _exact_quotient(self, other)
        if exact is not None:
            return exact
        return float(ratio(self, other))

    def __rtruediv__(self, other: Any) -> Any:
        if other != 0:
            raise Undecided(f"{other} / ({self})")
        return 0.0

    def __abs__(self) -> Any:
        if self >= 0:
            return self
        return -self

    def _compared(self, other: Any, holds: Callable[[Any, Any], bool], sign: str) -> bool:
        if isinstance(other, Size):
            answers = {holds(bound, 0) for bound in bounds(self - other)}
        else:
            answers = {holds(bound, other) for bound in self.bounds}
        if len(answers) > 1:
            raise Undecided(f"whether {self} {sign} {other}")
        return answers.pop()

    def __lt__(self, other: Any) -> bool:
        return self._compared(other, operator.lt, "<")

    def __le__(self, other: Any) -> bool:
        return self._compared(other, operator.le, "<=")

    def __gt__(self, other: Any) -> bool:
        return self._compared(other, operator.gt, ">")

    def __ge__(self, other: Any) -> bool:
        return self._compared(other, operator.ge, ">=")

    def __bool__(self) -> bool:
        if may_equal(self, 0):
            raise Undecided(f"whether {self} is 0")
        return True

    def __index__(self) -> int:
        raise Undecided(f"the number {self}")

    def __repr__(self) -> str:
        return text_of(self)


def is_at_most(first: Any, second: Any) -> bool:
    """Whether that holds for all values."""
    return bounds(second - first)[0] >= 0


def may_equal(first: Any, second: Any) -> bool:
    least, most = bounds(first - second)
    return least <= 0 <= most


def divides(divisor: Any, size: Any) -> bool:
    """Whether that holds for all values."""
    if type(divisor) is not Size and type(size) is not Size:
        return divisor != 0 and size % divisor == 0
    return divisor != 0 and _exact_quotient(size, divisor) is not None


def ratio(part: Any, whole: Any) -> Fraction:
    """Where it is the same for all values."""
    if type(part) is not Size and type(whole) is not Size:
        return Fraction(part, whole)
    if part == 0:
        return Fraction(0)
    found = Fraction(_terms_of(part)[0][1], _terms_of(whole)[0][1])
    if part * found.denominator != whole * found.numerator:
        raise Undecided(f"({part}) / ({whole})")
    return found


def smaller(first: Any, second: Any) -> Any:
    if type(first) is not Size and type(second) is not Size:
        return min(first, second)
    if is_at_most(first, second):
        return first
    if is_at_most(second, first):
        return second
    return size_of(Minimum(*sorted((first, second), key=str)))


def sizes_in(value: Any) -> Iterator[Size]:
    """Also within tuples and lists, and within what has `symbolic_parts`."""
    if isinstance(value, Size):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from sizes_in(item)
    elif isinstance(value, Interned):
        yield from sizes_in(getattr(value, "symbolic_parts", ()))


def symbols_in(value: Any) -> list[Symbol]:
    return list(dict.fromkeys(symbol for size in sizes_in(value) for symbol in size.symbols))


def substituted(size: Any, values: Mapping[Symbol, Any]) -> Any:
    """The values are numbers or other sizes."""
    if not isinstance(size, Size):
        return size

    def value_of(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return values.get(atom, size_of(atom))
        return atom.of(*(substituted(part, values) for part in atom.parts))

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in size.terms)


def _factor_text(size: Any, spell: Spelling) -> str:
    text = text_of(size, spell)
    if isinstance(size, Size) and size != size_of(size.atoms[0]):
        return f"({text})"
    return text


def text_of(size: Any, spell: Spelling = operator.attrgetter("name")) -> str:
    """As a Python expression."""
    if not isinstance(size, Size):
        return str(size)
    words: list[str] = []
    for monomial, factor in size.terms:
        factors = [atom.text(spell) for atom in monomial]
        if abs(factor) != 1 or not factors:
            factors.insert(0, str(abs(factor)))
        words += ["+-"[factor < 0], " * ".join(factors)]
    return words[0].strip("+") + " ".join(words[1:])
