"""`aten` ops that draw numbers. They follow PyTorch's distributions, not its generator."""

from __future__ import annotations

from typing import Any

from ...dialects.opdef.terms import Term
from .table import Out, converts


def _uniform(o: Out, dtype: str) -> Term:
    return Term(o.b, o.b.emit("pd_op.uniform", list(o.spec.shape), 0.0, 1.0, dtype=dtype))


def _gaussian(o: Out) -> Term:
    return Term(o.b, o.b.emit("pd_op.gaussian", list(o.spec.shape), dtype=o.spec.dtype))


def _integers(o: Out, low: int, high: int) -> Term:
    shape = Term(o.b, o.b.emit("pd_op.full_int_array", value=list(o.spec.shape)))
    return shape.raw("randint", [shape], [o.spec], low=low, high=high)


def _normal(o: Out, mean: Any, std: Any) -> Term:
    """As in PyTorch, `mean` and `std` get no gradient."""
    return (_gaussian(o) * o.term(std) + o.term(mean)).detached()


def _bernoulli(o: Out, p: Any) -> Term:
    chances = o.term(p, "float32").broadcast(o.spec.shape)
    return chances.raw("bernoulli", [chances], [chances.spec])


converts("rand", "rand_like")(lambda o: _uniform(o, o.spec.dtype))
converts("uniform")(lambda o, _, low, high: _uniform(o, o.spec.dtype) * (high - low) + low)
converts("randn", "randn_like")(_gaussian)
converts("normal")(_normal)
converts("normal_functional")(lambda o, _, mean, std: _normal(o, mean, std))
converts("bernoulli.default")(_bernoulli)
converts("bernoulli.p", "bernoulli.Tensor")(lambda o, _, p: _bernoulli(o, p))
converts("randint.default")(lambda o, high: _integers(o, 0, high))
converts("randint.low")(_integers)
converts("randint_like.default")(lambda o, _, high: _integers(o, 0, high))
converts("randint_like.low_dtype")(lambda o, _, low, high: _integers(o, low, high))
converts("exponential")(lambda o, _, rate: (-_uniform(o, "float64")).log1p() / -rate)
converts("randperm")(lambda o: _uniform(o, "float64").argsort(axis=0)[1])


@converts("rrelu_with_noise_functional")
def random_leaky_relu(o: Out, x: Term, _: Term, low: float, high: float, trains: bool) -> list[Term]:
    slope = _uniform(o, x.dtype) * (high - low) + low if trains else o.term((low + high) / 2)
    noise = (x > 0).choose(1, slope)
    return [x * noise, noise]
