"""Gives a size another value, in a program where a prime stands for it, so that its multiples tell where it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.operation import kind_of, retype
from ...dialects.pir.module import all_ops, clone_module
from ...dialects.pir.verify import verify_module


def resized(module: ModuleOp, sizes: Mapping[int, int]) -> ModuleOp:
    """`sizes` go by their primes. It raises an error if a size has become something else than a multiple."""

    def scaled(value: Any) -> Any:
        if isinstance(value, Spec):
            return Spec(scaled(value.shape), value.dtype, value.dist)
        if isinstance(value, Offset):
            return replace(value, size=scaled(value.size), plus=scaled(value.plus))
        if isinstance(value, tuple):
            return tuple(map(scaled, value))
        if type(value) in (int, float) and 0 < abs(value) < 1 << 53:
            for prime, size in sizes.items():
                if value % prime == 0:
                    return scaled(value // prime) * size
        return value

    module = clone_module(module)
    for op in all_ops(module):
        for result in op.results:
            retype(result, scaled(kind_of(result)))
        for name in (op.definition.attrs.keys() | {"src", "dst", "layout"}) & op.attributes.keys() - {"values"}:
            op.set_attr(name, scaled(op.attr(name)))
    verify_module(module)
    return module
