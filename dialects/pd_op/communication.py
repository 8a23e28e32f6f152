"""Collectives, sends and receives, in dense programs.

A collective names its ranks by `group` in a program that several ranks share, and by `ring_id` in one rank's.
A send or receive names its peer by the layouts `src` and `dst`, or by `ring_id` and `peer`, an index into the ring.
"""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.placement import REDUCE_TYPES
from ..dist.tensors import DYNAMIC
from ..opdef.definition import OpDef, define
from ..opdef.schema import Attr, Call, Inferred
from .reshaping import product

_RING = {"ring_id": Attr("i32", 0)}
_STREAM = {"use_calc_stream": Attr("bool", True)}
_NRANKS = {**_RING, "nranks": Attr("i32")}
_PEER = {**_RING, **_STREAM, "peer": Attr("i32", 0), "dynamic_shape": Attr("bool", False)}


class Communication(OpDef):
    # The peers wait for it, whether or not this rank uses the result.
    has_effect = True
    # Where the op's name, and not an attribute, gives the reduction.
    fixed_reduction: str | None = None

    def flops(self, c: Call) -> int:
        return 0

    def reduction(self, c: Call) -> str | None:
        return self.fixed_reduction


class AllReduce(Communication):
    """Every rank gets the reduction of all operands. `reduce_type` counts sum, max, min, prod, avg, any, all."""

    name = "pd_op.all_reduce"
    attrs = {**_RING, "reduce_type": Attr("i32", 0)}
    communicates = "all_reduce"
    has_inplace_form = True

    def infer(self, c: Call) -> Inferred:
        self.reduction(c)
        return c.x

    def reduction(self, c: Call) -> str | None:
        if self.fixed_reduction:
            return self.fixed_reduction
        require(0 <= c.reduce_type < len(REDUCE_TYPES), f"reduce_type {c.reduce_type} is unknown")
        return REDUCE_TYPES[c.reduce_type]


class AllGather(Communication):
    """Joins the `nranks` operands along dimension 0."""

    name = "pd_op.all_gather"
    attrs = _NRANKS
    communicates = "all_gather"

    def infer(self, c: Call) -> Inferred:
        require(c.nranks > 0, "nranks must be positive")
        if not c.x.ndim:
            return c.x if c.nranks == 1 else c.x.with_shape([c.nranks])
        return c.x.with_shape([product([c.x.shape[0], c.nranks]), *c.x.shape[1:]])


class ReduceScatter(Communication):
    """Sums the `nranks` operands, and gives each rank its equal part of dimension 0."""

    name = "pd_op.reduce_scatter"
    attrs = _NRANKS
    communicates = "reduce_scatter"
    fixed_reduction = "sum"

    def infer(self, c: Call) -> Inferred:
        require(c.nranks > 0 and c.x.ndim, "needs a positive nranks and a tensor with a dimension")
        rows = c.x.shape[0]
        require(rows == DYNAMIC or rows % c.nranks == 0, f"{rows} rows do not divide among {c.nranks} ranks")
        return c.x.with_shape([rows // c.nranks, *c.x.shape[1:]])


class AllToAll(Communication):
    """Sends the i-th equal part of dimension 0 to the i-th rank, and joins what arrives."""

    name = "pd_op.all_to_all"
    attrs = _RING
    communicates = "all_to_all"


class Broadcast(Communication):
    """Every rank gets the operand of the ring's member `root`."""

    name = "pd_op.broadcast"
    attrs = {**_RING, "root": Attr("i32", 0)}
    communicates = "broadcast"
    has_inplace_form = True


class Send(Communication):
    """Sends a tensor, and waits until the peer receives it."""

    name = "pd_op.send_v2"
    signature = "x ->"
    attrs = _PEER
    communicates = "send"


class Receive(Communication):
    """Receives a tensor."""

    name = "pd_op.recv_v2"
    signature = "-> out"
    attrs = {**_PEER, "out_shape": Attr("i32[]", None), "dtype": Attr("dtype", None)}
    communicates = "recv"
    restated = ("dtype",)

    def infer(self, c: Call) -> Inferred:
        require(c.results, "needs a result type")
        require(c.dtype in (None, "Undefined", c.out.dtype), f"dtype is {c.dtype}, but the result is {c.out}")
        return c.out


define("pd_op.p_send", Send, "Another name for `send_v2`.")
define("pd_op.p_recv", Receive, "Another name for `recv_v2`.")
define("pd_op.c_allgather", AllGather, "The older name of `all_gather`.", attrs=_NRANKS | _STREAM)
define("pd_op.c_reducescatter", ReduceScatter, "The older name of `reduce_scatter`.", attrs=_NRANKS | _STREAM)
for _kind in ("sum", "max", "min", "prod", "avg"):
    define(
        f"pd_op.c_allreduce_{_kind}",
        AllReduce,
        f"The older name of `all_reduce` by {_kind}.",
        attrs=_RING | _STREAM | {"use_model_parallel": Attr("bool", False)},
        fixed_reduction=_kind,
    )
