"""Paddle's ops that take tokens to experts of a fixed capacity, and back."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import dist_attr_of
from .table import decomposition


def _require_whole(op: Op) -> None:
    """Where Paddle has split one, each rank routes its own tokens, and the indices count that rank's rows."""
    annotation = dist_attr_of(op)
    is_split = annotation is not None and any(dist and dist.is_split for dist in annotation.operands)
    require(not is_split, "each rank routes its own tokens")


@decomposition("moe_combine", "moe_combine_auto", widens=True)
def combine(x: Term, weights: Term, places: Term, *, op: Op) -> Term:
    _require_whole(op)
    rows = x.gather(places.view(-1), 0).view(*weights.shape, -1)
    return (rows * weights.view(*weights.shape, 1)).sum([1])


@decomposition("moe_combine_grad", "moe_combine_auto_grad", widens=True)
def combine_grad(x: Term, weights: Term, places: Term, y_grad: Term, *, op: Op, results: Sequence[Spec]) -> list[Term]:
    """Paddle may leave the weights' gradient to be summed over the features."""
    _require_whole(op)
    places = places.view(-1)
    y_grad = y_grad.view(y_grad.shape[0], 1, -1)
    weighted = (y_grad * weights.view(*weights.shape, 1)).view(places.shape[0], -1)
    x_grad = x.gather_grad(places, weighted, 0)
    weights_grad = x.gather(places, 0).view(*weights.shape, -1) * y_grad
    if results[1] is None or results[1].ndim == 2:
        weights_grad = weights_grad.sum([-1])
    return [x_grad, weights_grad]


@decomposition("moe_gate_dispatch", "moe_gate_dispatch_auto")
def dispatch(
    x: Term,
    scores: Term,
    bias: Term | None,
    *,
    k: int,
    capacity: int,
    use_pad: bool,
    op: Op,
    results: Sequence[Spec],
) -> list[Term]:
    """An expert takes all tokens' first choices in order, then their second ones, until it is full."""
    _require_whole(op)
    tokens, experts = scores.shape
    slots = experts * capacity
    require(use_pad and results[0].size == slots * x.shape[1], "its experts are not padded to their capacity")
    ranked = scores
    if bias is not None:
        ranked = scores + bias.view(-1)
    chosen = ranked.detached().argsort(axis=1, descending=True, stable=True)[1].part(1, 0, k)
    queue = chosen.permuted(1, 0).view(-1)
    counts = queue.view(-1, 1).equal(x.call("arange", 0, experts, 1, dtype="int64")).to("int64")
    ahead = ((counts.cumsum(0) - 1) * counts).sum([1])
    fits = ahead < capacity
    places = queue * capacity + ahead
    # A token that does not fit goes to a spare row.
    rows = fits.choose(places, slots).view(-1, 1).broadcast((k * tokens, x.shape[1]))
    empty = Term(x.b, x.b.constant(0, x.dtype, (slots + 1, x.shape[1])))
    y = empty.put_along_axis(rows, x.tile([k, 1]), axis=0, reduce="add").part(0, 0, slots)
    weights = fits.view(k, tokens).permuted(1, 0).choose(scores.take_along_axis(chosen, axis=1), 0)
    found = [y, weights, fits.choose(places, 0), counts.sum([0]).cumsum(0), chosen]
    return [term.view(*spec.shape).to(spec.dtype) if spec else term for term, spec in zip(found, results)]
