"""Ops that read or write a diagonal."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from .table import decomposition


def _planes_last(ndim: int, first: int, second: int) -> list[int]:
    plane = [first % ndim, second % ndim]
    return [*(dim for dim in range(ndim) if dim not in plane), *plane]


def _on_diagonal(like: Term, rows: int, columns: int, offset: int) -> Term:
    row, column = (like.call("arange", 0, size, 1, dtype="int64") for size in (rows, columns))
    return (row.view(-1, 1) + offset).equal(column)


@decomposition("diagonal")
def diagonal(x: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    x = x.permuted(*_planes_last(x.ndim, axis1, axis2))
    (*lead, rows, columns), top, left = x.shape, max(-offset, 0), max(offset, 0)
    count = min(rows - top, columns - left)
    require(count > 0, "its diagonal is empty")
    return x.view(*lead, -1).part(-1, top * columns + left, count, columns + 1)


def _with_diagonal(x: Term, values: Term, offset: int, dim1: int, dim2: int) -> Term:
    order = _planes_last(x.ndim, dim1, dim2)
    x = x.permuted(*order)
    *lead, rows, columns = x.shape
    values, left = values.view(*lead, -1), max(offset, 0)
    by_column = values.pick(-1, [min(max(column - left, 0), values.shape[-1] - 1) for column in range(columns)])
    filled = _on_diagonal(x, rows, columns, offset).choose(by_column.view(*lead, 1, columns), x)
    return filled.permuted(*map(order.index, range(x.ndim)))


@decomposition("fill_diagonal_tensor")
def fill_diagonal(x: Term, values: Term, *, offset: int, dim1: int, dim2: int) -> Term:
    """Paddle gives the values no gradient."""
    return _with_diagonal(x, values.detached(), offset, dim1, dim2)


def _embedded(values: Term, spec: Spec, padding: float, offset: int, dim1: int, dim2: int) -> Term:
    background = Term(values.b, values.b.constant(padding, spec.dtype, spec.shape))
    return _with_diagonal(background, values, offset, dim1, dim2)


@decomposition("diag_embed")
def diag_embed(x: Term, *, offset: int, dim1: int, dim2: int, results: Sequence[Spec]) -> Term:
    """Paddle gives it no gradient."""
    return _embedded(x.detached(), results[0], 0, offset, dim1, dim2)


@decomposition("diag")
def diag(x: Term, *, offset: int, padding_value: float, results: Sequence[Spec]) -> Term:
    if x.ndim == 2:
        return diagonal(x, offset=offset, axis1=0, axis2=1)
    return _embedded(x, results[0], padding_value, offset, 0, 1)


@decomposition("trace", widens=True)
def trace(x: Term, *, offset: int, axis1: int, axis2: int) -> Term:
    return diagonal(x, offset=offset, axis1=axis1, axis2=axis2).sum([-1]).to(x.dtype)


@decomposition("eye")
def eye(rows: Term, _: Term, *, results: Sequence[Spec]) -> Term:
    return _on_diagonal(rows, results[0].shape[0], results[0].shape[1], 0).to(results[0].dtype)
