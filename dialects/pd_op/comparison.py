"""Elementwise ops whose results are booleans."""

from __future__ import annotations

from ..opdef.definition import define
from ..opdef.schema import Call
from .elementwise import Elementwise


class _Predicate(Elementwise):
    def result_dtype(self, c: Call) -> str:
        super().result_dtype(c)
        return "bool"


for _name, _doc in {
    "equal": "`x == y`.",
    "not_equal": "`x != y`.",
    "less_than": "`x < y`.",
    "less_equal": "`x <= y`.",
    "greater_than": "`x > y`.",
    "greater_equal": "`x >= y`.",
    "logical_and": "Whether both `x` and `y` are nonzero.",
    "logical_or": "Whether `x` or `y` is nonzero.",
    "logical_xor": "Whether exactly one of `x` and `y` is nonzero.",
}.items():
    define(f"pd_op.{_name}", _Predicate, _doc, signature="x, y -> out")

define("pd_op.logical_not", _Predicate, "Whether `x` is zero.")
define("pd_op.isfinite", _Predicate, "Whether `x` is neither infinite nor NaN.", has_inplace_form=False)
define("pd_op.isnan", _Predicate, "Whether `x` is NaN.", has_inplace_form=False)
define("pd_op.isinf", _Predicate, "Whether `x` is infinite.", has_inplace_form=False)
