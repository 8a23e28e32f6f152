"""Makes two ops of a gradient op, so that its results can be computed at different times."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...dialects.dist.placement import OpDistAttr
from ...dialects.opdef.operation import Op, replace_uses, retype, spec_of
from ...dialects.pir.module import clone_op, dist_attr_of


def _keep_results(op: Op, kept: Sequence[bool]) -> None:
    for result, stays in zip(op.results, kept):
        retype(result, spec_of(result) if stays else None)
    given = dist_attr_of(op)
    if given is not None and given.is_complete:
        results = tuple(dist if stays else None for dist, stays in zip(given.results, kept))
        op.set_attr("op_dist_attr", OpDistAttr(given.mesh, given.operands, results, given.chunk_id))


def split_off(op: Op, moving: Sequence[bool]) -> Op:
    """A twin that takes over the results for which `moving` is true. It is not in any block yet."""
    twin = clone_op(op, {})
    for old, new in itertools.compress(zip(op.results, twin.results), moving):
        replace_uses(old, new)
    _keep_results(twin, moving)
    _keep_results(op, [not moves for moves in moving])
    return twin
