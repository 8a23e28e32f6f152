"""The terms of which a tensor is the reduction. Ranks may know them in more or less detail."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from ...core.caching import bounded_cache
from ...core.interning import Interned

Region = tuple[tuple[Fraction, Fraction], ...]
ONE, ZERO = Fraction(1), Fraction(0)
ALL = (ZERO, ONE)


class Mismatch(Exception):
    """What the ranks hold does not make a part of the tensor."""


@dataclass(frozen=True, eq=False)
class Component(Interned):
    """`path` says which one it is, from the tensor's own op down. `width` counts the axes of its cube."""

    path: tuple[object, ...]
    width: int


ENTIRE = Component((), 0)


def _label(component: Component) -> tuple[object, ...]:
    return tuple(Component if isinstance(step, Component) else step for step in component.path)


def _inner(component: Component) -> list[Component]:
    return [step for step in component.path if isinstance(step, Component)]


def _own_width(component: Component) -> int:
    return component.width - sum(inner.width for inner in _inner(component))


def _shared(first: Component, second: Component) -> Component | None:
    if first is second or ENTIRE in (first, second):
        return second if first is ENTIRE else first
    if (_label(first), _own_width(first)) != (_label(second), _own_width(second)):
        return None
    inner = [one for one in map(_shared, _inner(first), _inner(second)) if one]
    if len(inner) < len(_inner(first)):
        return None
    width = _own_width(first) + sum(one.width for one in inner)
    return Component(tuple(inner.pop(0) if isinstance(step, Component) else step for step in first.path), width)


@bounded_cache
def _by_label(basis: frozenset[Component]) -> dict[object, list[Component]]:
    found: dict[object, list[Component]] = {}
    for component in basis:
        found.setdefault(_label(component), []).append(component)
    return found


def refinements(component: Component, basis: frozenset[Component]) -> list[Component]:
    """What it has in common with each of the basis. If that is nothing, the two take the tensor apart differently."""
    if component in basis or ENTIRE in basis:
        return [component]
    others = basis if component is ENTIRE else _by_label(basis).get(_label(component), ())
    found = [shared for other in others if (shared := _shared(component, other))]
    if not found:
        raise Mismatch
    return found


def common_basis(first: frozenset[Component], second: frozenset[Component]) -> frozenset[Component]:
    return frozenset(shared for component in first for shared in refinements(component, second))


def widened(region: Region, component: Component, target: Component) -> Region:
    """The region of a component, in the cube of one of its refinements."""
    if component is target or component is ENTIRE:
        return region if component is target else (ALL,) * target.width
    found, rest = region[: _own_width(component)], region[_own_width(component) :]
    for mine, theirs in zip(_inner(component), _inner(target)):
        found, rest = found + widened(rest[: mine.width], mine, theirs), rest[mine.width :]
    return found
