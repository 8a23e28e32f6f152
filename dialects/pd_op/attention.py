"""Fused attention, which never holds the matrix of scores. Its relatives are decomposed into it."""

from __future__ import annotations

import math
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from ...core.caching import bounded_cache
from ...core.diagnostics import require
from ...core.sizes import Size, example, is_at_most
from ..dist.tensors import DYNAMIC, LOW, Spec, wide
from ..dist.tiles import Offset
from ..opdef.definition import Emitted, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.rule import WHOLE, Rule, broadcast_dims
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from ..opdef.work import Kernel, bytes_of, traffic_of
from .normalization import require_floats
from .shapes import common_dtype, same_shape, same_size

UNBOUNDED = -1
# Beside a visible key, one whose score is lowered by this much has no weight, even in float64.
HIDING = -9000.0
# FlashAttention works heads in steps of this width.
_CHANNELS_OF_FLASH = 32
_WIDEST_FOR_FLASH = 256
_NARROWEST_FOR_FLEX = 16
# How often written-out attention reads or writes its float32 scores, for the bias, the softmax and dropout.
_PASSES_OVER_SCORES = 16
# Not Paddle's. `--legalize-for-paddle` writes an op out that has one of these.
EXTENSIONS = {
    "softmax_scale": Attr("f64", None),
    "window_size_left": Attr("i32", UNBOUNDED),
    "window_size_right": Attr("i32", UNBOUNDED),
    "query_offset": Attr("i64", None),
    "soft_cap": Attr("f64", None),
    "mask_value": Attr("f64", None),
    "in_blocks": Attr("bool", False),
    "has_sink": Attr("bool", False),
    "sequences": Attr("i64", 1),
}


def first_position(offset: Any, queries: int, keys: int) -> int:
    """By default the last query lines up with the last key."""
    return keys - queries if offset is None else offset


def reach(causal: bool, left: int, right: int) -> tuple[float, float]:
    """How far before and after its own position a query sees."""
    return math.inf if left < 0 else left, 0 if causal else math.inf if right < 0 else right


def has_segments(c: Call) -> bool:
    return c.attn_mask is not None and not c.attn_mask.is_float and c.attn_mask.dtype != "bool"


def numbers_queries_apart(c: Call) -> bool:
    return has_segments(c) and not c.in_blocks and c.attn_mask.shape[2:3] == (2,)


def hides_keys(c: Call) -> bool:
    """Whether the mask hides the same keys from all queries of a row, as one for padding does."""
    return c.attn_mask is not None and c.attn_mask.dtype == "bool" and c.attn_mask.shape[1:3] == (1, 1)


def blocks_of(c: Call) -> int:
    return c.attn_mask.shape[2] if c.in_blocks else 1


def _visible_pairs(c: Call, skips_other_sequences: bool = True) -> int:
    """For the rank that has the most."""
    queries, keys, offset = abs(c.q.shape[1]) // blocks_of(c), abs(c.k.shape[1]) // blocks_of(c), c.query_offset
    first = offset.plus + offset.size - queries if isinstance(offset, Offset) else first_position(offset, queries, keys)
    left, right = reach(c.causal, c.window_size_left, c.window_size_right)
    pairs = _pairs(*map(example, (first, queries, keys)), left, right)
    if skips_other_sequences and c.sequences != 1:
        within_sequences = example(queries * keys) // example(c.sequences)
        if 0 in (left, right):
            within_sequences //= 2
        pairs = min(pairs, within_sequences)
    return blocks_of(c) * pairs


@bounded_cache
def _pairs(first: int, queries: int, keys: int, left: float, right: float) -> int:
    seen = (min(place + right + 1, keys) - max(place - left, 0) for place in range(first, first + queries))
    return int(sum(max(count, 0) for count in seen))


def method_of(c: Call) -> str:
    """The kernel that the PyTorch runtime takes on a GPU: `fastest`, `flex`, `flash`, `efficient` or `written out`."""
    drops = c.dropout > 0 and not c.arguments.get("is_test")
    has_plain_scores = not c.soft_cap and c.mask_value is None
    suits_flex = hides_keys(c) or has_segments(c) or (c.soft_cap and not c.attn_mask)
    is_wide_enough = min(c.k.shape[3], c.v.shape[3]) >= _NARROWEST_FOR_FLEX
    if suits_flex and is_wide_enough and not drops and (c.mask_value is None or c.mask_value <= HIDING):
        return "flex"
    width = c.k.shape[3]
    if c.attn_mask:
        width += _CHANNELS_OF_FLASH
    if c.q.dtype in LOW and has_plain_scores and width <= _WIDEST_FOR_FLASH:
        distances = reach(False, c.window_size_left, c.window_size_right)
        has_window = distances[0] < example(c.k.shape[1]) - 1 or (distances[1] < math.inf and not c.causal)
        if not (c.attn_mask or drops or has_window):
            return "fastest"
        if c.k.shape[3] == c.v.shape[3] and (not c.attn_mask or hides_keys(c) or has_segments(c)):
            return "flash"
    if has_plain_scores and not drops:
        return "efficient"
    return "written out"


class FlashAttn(OpDef):
    """`softmax(q k' * softmax_scale + attn_mask) v`, on tensors of shape [batch, sequence, heads, width].

    Neighbouring heads of `q` may share one of `k` and `v`. A boolean mask says which keys are seen. An integer mask
    numbers the packed sequences by position, and a query sees the keys of its own. It may have a second row, which
    then numbers the queries, and may be longer than the keys. Estimates take a row for so many `sequences` of one
    length. `causal` and the windows count from a query's position, and `query_offset` is the first one's.

    A query that sees no key gets zeros, unless hiding only
    adds the finite `mask_value`. With `soft_cap`, the scores pass through `soft_cap * tanh(scores / soft_cap)` first.
    With `in_blocks`, the sequences of `q`, `k` and `v` are cut into a block for each row of the mask, and each block
    attends by itself. So the keys can be split too. With `has_sink`, `q` has one more channel. That is the score of a
    further key, which every query sees, whose value is zero, and which `softmax_lse` leaves out.
    """

    name = "pd_op.flash_attn"
    signature = "q, k, v, fixed_seed_offset?, attn_mask? -> out, softmax, softmax_lse, seed_offset"
    attrs = {
        "dropout": Attr("f32", 0.0),
        "causal": Attr("bool", False),
        "return_softmax": Attr("bool", False),
        "is_test": Attr("bool", False),
        "rng_name": Attr("str", ""),
        **EXTENSIONS,
    }
    grad = "q, k, v, out, softmax_lse, seed_offset, attn_mask?, out_grad -> q_grad, k_grad, v_grad"
    grad_attrs = {"dropout": attrs["dropout"], "causal": attrs["causal"], **EXTENSIONS}
    is_product = True
    wide_ports = ("softmax_lse",)
    grad_redraws = may_be_redefined = True
    position = "query_offset"
    restated = ("sequences",)
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        require(c.q.ndim == c.k.ndim == c.v.ndim == 4, f"q, k and v need 4 dimensions, but are {c.q}, {c.k} and {c.v}")
        require_floats("q", c.q)
        (batch, queries, heads, width), (_, keys, groups, _) = c.q.shape, c.k.shape
        fits = same_shape(c.k.shape, (batch, keys, groups, width - c.has_sink)) and same_shape(
            c.v.shape[:3], c.k.shape[:3]
        )
        require(fits and (heads == groups or (groups and heads % groups == 0)), f"{c.k} and {c.v} do not fit {c.q}")
        require(0 <= c.dropout < 1, f"dropout is {c.dropout}, which is not a probability below 1")
        rows = queries
        if c.in_blocks:
            has_rows = (
                c.attn_mask and c.attn_mask.ndim == 4 and blocks_of(c) > 0 and isinstance(c.query_offset, int | Size)
            )
            require(has_rows and not c.dropout, "in_blocks needs a mask and a query_offset, and takes no dropout")
            rows = blocks_of(c)
            require(
                queries > 0 < keys and queries % rows + keys % rows == 0, f"{rows} blocks do not divide {c.q} and {c.k}"
            )
            queries, keys = queries // rows, keys // rows
        if numbers_queries_apart(c):
            require(is_at_most(keys, c.attn_mask.shape[-1]), f"attn_mask is {c.attn_mask}, but there are {keys} keys")
            rows = 2
            keys = c.attn_mask.shape[-1]
        if c.attn_mask is not None:
            scores = (batch, heads, rows, keys)
            fits = c.attn_mask.ndim == 4 and all(n == 1 or same_size(n, m) for n, m in zip(c.attn_mask.shape, scores))
            require(fits, f"attn_mask is {c.attn_mask}, which does not broadcast to {list(scores)}")
        if c.attn_mask and has_segments(c):
            first = first_position(c.query_offset, queries, c.k.shape[1] // blocks_of(c))
            is_within = isinstance(first, Offset) or 0 <= first <= keys - queries
            fits = c.attn_mask.shape[1:] == (1, blocks_of(c) + numbers_queries_apart(c), keys) and is_within
            require(fits, "an attn_mask of integers has the shape [batch, 1, 1, keys], and each query a key's position")
        require(c.soft_cap is None or c.soft_cap > 0, "soft_cap should be positive")
        out = Spec((*c.q.shape[:3], c.v.shape[3]), common_dtype(c.q, c.k, c.v))
        if not c.results:
            return [out, None, Spec((batch, heads, c.q.shape[1]), wide(out.dtype)), Spec((2,), "int64")]
        # Paddle rounds the sequences up in these, and declares `softmax` although it does not fill it.
        for name in ("softmax", "softmax_lse"):
            extra = getattr(c, name)
            require(not extra or same_shape(extra.shape[:2], (batch, heads)), f"{name} does not fit {c.q}")
        return [out, *c.results[1:]]

    def rule(self, c: Call) -> Rule:
        is_whole = DYNAMIC in (c.q.shape[1], c.k.shape[1]) or isinstance(c.query_offset, Offset) or c.softmax
        rows = WHOLE if is_whole or (c.softmax_lse and c.softmax_lse.shape[2] != c.q.shape[1]) else "s"
        keys = "b.h." if c.k.shape[2] > 1 or c.q.shape[2] == 1 else "b..."
        keys = f"b{rows}{keys[2:]}" if c.in_blocks else keys
        dims = {"q": f"b{rows}h.", "k": keys, "v": keys, "out": f"b{rows}h.", "softmax_lse": f"bh{rows}"}
        if c.softmax:
            dims["softmax"] = "bh.."
        if c.attn_mask:
            scores = (c.q.shape[0], c.q.shape[2], blocks_of(c) if c.in_blocks else c.q.shape[1], c.k.shape[1])
            dims["attn_mask"] = broadcast_dims(c.attn_mask.shape, scores, f"bh{rows}.")
            if numbers_queries_apart(c):
                dims["attn_mask"] = dims["attn_mask"][:2] + 2 * WHOLE
        return Rule(dims)

    def localize(self, c: Call, local: Local) -> Emitted:
        if local.is_split("q", 1) and not c.in_blocks:
            first = first_position(c.query_offset, c.q.shape[1], c.k.shape[1])
            local.update(query_offset=local.offset("q", 1, first))

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        return self.localize(g, local)

    def flops(self, c: Call) -> int:
        return 2 * abs(c.q.shape[0] * c.q.shape[2]) * _visible_pairs(c) * (c.k.shape[3] + c.v.shape[3])

    def grad_flops(self, c: Call, wanted: int) -> int:
        # Four products, and the scores once more.
        return self.flops(c) * 5 // 2

    def is_random(self, c: Call) -> bool:
        return c.dropout > 0 and not c.is_test

    def is_pure(self, c: Call) -> bool:
        """Dropout seeds a generator. Padding, packing and a soft cap take a kernel that compiles by itself."""
        return not (self.is_random(c) or c.soft_cap or has_segments(c) or hides_keys(c))

    def grad_is_pure(self, g: Call) -> bool:
        return not (g.dropout or g.soft_cap or has_segments(g) or hides_keys(g))

    def grad_infer(self, g: Call) -> Inferred:
        require(same_shape(g.out_grad.shape, g.out.shape), f"out_grad is {g.out_grad}, but out is {g.out}")
        return [g.q, g.k, g.v]

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # Paddle's kernel writes all three gradients.
        return super().backward(c, b, v, ("q", "k", "v"))

    def counts_along(self, c: Call) -> tuple[str, int] | None:
        return None if c.in_blocks else ("q", 1)

    def kernels(self, c: Call) -> list[Kernel]:
        method = method_of(c)
        widths = c.k.shape[3] + c.v.shape[3]
        flops = c.definition.flops(c)
        scores = self.flops(c) / 2 / max(widths, 1)
        if method == "written out":
            passes = _PASSES_OVER_SCORES
            if c.definition.forward:
                passes *= 2
            return [Kernel(traffic_of(c), 0, flops, "float32", widths / 2), Kernel(4 * scores * passes)]
        keys = max(scores / max(math.prod(c.q.shape[:3]), 1), 1)
        main = Kernel(traffic_of(c), 0, flops, c.q.dtype, widths / 2, keys=keys, method=method)
        if method == "flash" and c.attn_mask:
            # A mask takes more channels, for which the operands are copied. The kernel skips none of what they hide.
            flops *= _visible_pairs(c, skips_other_sequences=False) / max(_visible_pairs(c), 1)
            widened = main._replace(flops=flops * (1 + _CHANNELS_OF_FLASH / c.k.shape[3]))
            return [widened, Kernel(2 * traffic_of(c))]
        if method == "efficient" and c.k.shape[2] != c.q.shape[2]:
            # It takes no grouped heads, so the keys and values are repeated.
            return [main, Kernel(bytes_of([c.k, c.v]) * (1 + c.q.shape[2] / c.k.shape[2]))]
        return [main]

    def grad_kernels(self, g: Call) -> list[Kernel]:
        """It first takes a product of each row of the output, and sums the queries' gradient in float32."""
        return [*self.kernels(g), Kernel(2 * g.q.nbytes), Kernel(3 * g.q.nbytes)]


def attention(q: Term, k: Term, v: Term, mask: Term | None, scale: float | None, **attrs: object) -> Term:
    """`flash_attn` on tensors of shape [batch, heads, sequence, width]."""
    is_default = scale is None or math.isclose(scale, k.shape[3] ** -0.5, rel_tol=1e-7)
    q, k, v = (x.permuted(0, 2, 1, 3) for x in (q, k, v))
    return q.flash_attn(k, v, None, mask, softmax_scale=None if is_default else scale, **attrs)[0].permuted(0, 2, 1, 3)
