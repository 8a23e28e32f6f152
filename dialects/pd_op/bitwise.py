"""Elementwise ops on the bits of integers and booleans."""

from __future__ import annotations

from ...core.diagnostics import require
from ..opdef.definition import define
from ..opdef.schema import Attr, Call
from .elementwise import Elementwise, is_fractional


class _Bitwise(Elementwise):
    signature = "x, y -> out"
    has_inplace_form = False
    may_be_redefined = True

    def result_dtype(self, c: Call) -> str:
        require(not is_fractional(c.x), f"takes integers, not {c.x.dtype}")
        return super().result_dtype(c)


define("pd_op.bitwise_and", _Bitwise, "`x & y`.")
define("pd_op.bitwise_or", _Bitwise, "The bits that are set in `x` or in `y`.")
define("pd_op.bitwise_xor", _Bitwise, "`x ^ y`.")
define("pd_op.bitwise_not", _Bitwise, "`~x`.", signature="x -> out")

_SHIFT = {"is_arithmetic": Attr("bool", True)}
define("pd_op.bitwise_left_shift", _Bitwise, "`x << y`. A count out of range shifts all bits out.", attrs=_SHIFT)
define("pd_op.bitwise_right_shift", _Bitwise, "`x >> y`. With `is_arithmetic`, the sign is kept.", attrs=_SHIFT)
