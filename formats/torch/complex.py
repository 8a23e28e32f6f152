"""Complex tensors as pairs of real ones, as far as rotary embeddings use them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from .table import Out, converts

# These move or scale each part by itself.
_PARTWISE = {
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "permute", "repeat", "slice", "select", "index"),
    *("index_select", "gather", "clone", "alias", "detach", "_to_copy", "lift_fresh_copy", "neg"),
}


class Complex(NamedTuple):
    real: Term
    imag: Term


def from_pairs(x: Term) -> Complex:
    return Complex(*(x.part(-1, index, 1).view(*x.shape[:-1]) for index in (0, 1)))


converts("view_as_complex")(lambda o, x: from_pairs(x))
converts("complex")(lambda o, real, imag: Complex(real.broadcast(o.spec.shape), imag.broadcast(o.spec.shape)))
converts("polar")(lambda o, size, angle: Complex(size * angle.cos(), size * angle.sin()))


def _product(o: Out, x: Any, y: Any) -> Complex:
    x, y = (x, y) if isinstance(x, Complex) else (y, x)
    a, b = map(o.term, x)
    if not isinstance(y, Complex):
        require(not isinstance(y, complex), "it is supported for complex tensors, not for complex numbers")
        return Complex(a * o.term(y), b * o.term(y))
    c, d = map(o.term, y)
    return Complex(a * c - b * d, a * d + b * c)


def with_complex_operands(name: str, convert: Callable[..., Any] | None, o: Out, args: Sequence[Any]) -> Term | Complex:
    """`convert` is the op's converter for real tensors, and `o` has the type of one part."""
    x = args[0]
    if name == "view_as_real":
        return x.real.call("stack", list(x), axis=x.real.ndim)
    if name == "mul":
        return _product(o, *args[:2])
    if name == "_conj":
        return Complex(x.real, -x.imag)
    require(convert and name in _PARTWISE and isinstance(x, Complex), "it is not supported on complex tensors")
    assert convert
    return Complex(*(convert(o, part, *args[1:]) for part in x))
