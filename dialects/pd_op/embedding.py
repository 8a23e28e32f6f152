"""Table look-ups."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC
from ..opdef.definition import Emitted
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import picking, scattering
from .indexing import require_indices
from .reshaping import Movement

NO_PADDING = -1


class _Lookup(Movement):
    is_product = looks_up = True
    is_proved_split = True
    kernels, grad_kernels = picking, scattering

    def infer(self, c: Call) -> Inferred:
        require_indices("x", c.x)
        require(c.weight.ndim == 2, f"weight should be a matrix, not {c.weight}")
        return c.weight.with_shape((*c.x.shape, c.weight.shape[1]))

    def counts_along(self, c: Call) -> tuple[str, int]:
        return "weight", 0


def _lookup_rule(c: Call, rows: str) -> Rule:
    ids = factors(c.x.ndim)
    return Rule({"x": ids, "weight": f"{rows}n", "out": f"{ids}n"}, linear=["weight"])


def _ids_for_tile(c: Call, local: Local) -> SSAValue:
    """The ids, with `padding_idx` replaced by one just past the table, which no rank holds."""
    ids = local.value("x")
    if c.padding_idx == NO_PADDING:
        return ids
    is_padding = local.equal(ids, local.constant(c.padding_idx, c.x.dtype))
    return local.where(is_padding, local.full_like(ids, c.weight.shape[0], dtype=c.x.dtype), ids)


class Embedding(_Lookup):
    """The rows of `weight` that `x` names. The id `padding_idx` gives zeros."""

    name = "pd_op.embedding"
    signature = "x, weight -> out"
    attrs = {"padding_idx": Attr("i64", NO_PADDING), "sparse": Attr("bool", False)}
    grad = "x, weight:shape, out_grad -> weight_grad"
    grad_attrs = {"padding_idx": attrs["padding_idx"]}

    def rule(self, c: Call) -> Rule:
        return _lookup_rule(c, WHOLE if c.weight.shape[0] == DYNAMIC else "v")

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("weight", 0):
            return None
        ids, table = local.value("x"), {"start_index": local.offset("weight", 0), "vocab_size": c.weight.shape[0]}
        if c.padding_idx == NO_PADDING:
            return local.c_embedding(local.value("weight"), ids, **table)
        is_padding = local.equal(ids, local.constant(c.padding_idx, c.x.dtype))
        rows = local.c_embedding(local.value("weight"), local.where(is_padding, local.zeros_like(ids), ids), **table)
        return local.where(local.unsqueeze(is_padding, [-1]), local.zeros_like(rows), rows)

    def special_indices(self, c: Call) -> dict[str, int]:
        return {} if c.padding_idx == NO_PADDING else {"x": c.padding_idx}

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"x": c.weight.shape[0]}

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not local.is_split("weight_grad", 0):
            return None
        operands = local.value("weight"), _ids_for_tile(g, local), local.value("out_grad")
        start, results = local.offset("weight_grad", 0), [local.local_spec("weight_grad")]
        return local.c_embedding_grad(*operands, start_index=start, results=results)


class CEmbedding(_Lookup):
    """`embedding` in the part of a table that begins at row `start_index`. Ids outside that part give zeros."""

    name = "pd_op.c_embedding"
    signature = "weight, x -> out"
    attrs = {"start_index": Attr("i64", 0), "vocab_size": Attr("i64", -1)}
    grad = "weight:shape, x, out_grad -> weight_grad"
    grad_attrs = {"start_index": attrs["start_index"]}
    restated = ("vocab_size",)
    position = "start_index"

    def rule(self, c: Call) -> Rule:
        return _lookup_rule(c, WHOLE if c.weight.shape[0] == DYNAMIC else "v")

    def localize(self, c: Call, local: Local) -> Emitted:
        if local.is_split("weight", 0):
            local.update(start_index=local.offset("weight", 0, c.start_index))

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if local.is_split("weight_grad", 0):
            local.update(start_index=local.offset("weight_grad", 0, g.start_index))

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"x": c.vocab_size} if c.vocab_size >= 0 else {}
