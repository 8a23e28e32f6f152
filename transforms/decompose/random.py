"""Random ops that follow from a uniform draw."""

from __future__ import annotations

from collections.abc import Sequence

from ...dialects.dist.tensors import Spec
from ...dialects.opdef.terms import Term
from .table import decomposition


def _uniform(beside: Term, shape: Sequence[int], dtype: str) -> Term:
    return beside.call("uniform", list(shape), 0.0, 1.0, dtype=dtype)


@decomposition("bernoulli", widens=True)
def bernoulli(p: Term) -> Term:
    return (_uniform(p, p.shape, p.dtype) < p).to(p.dtype)


@decomposition("randint")
def randint(shape: Term, *, low: int, high: int, results: Sequence[Spec]) -> Term:
    return ((_uniform(shape, results[0].shape, "float64") * (high - low)).floor() + low).to(results[0].dtype)
