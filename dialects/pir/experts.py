"""A routed layer of a mixture of experts, as one op on tokens, and the exchange that takes tokens to their experts."""

from __future__ import annotations

import math
from typing import Any, cast

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC, Spec
from ..opdef.definition import Emitted, OpDef
from ..opdef.local import Local
from ..opdef.operation import Op, kind_of, spec_of
from ..opdef.rule import WHOLE, Rule
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, bytes_of
from ..pd_op.communication import Communication
from ..pd_op.indexing import require_indices
from ..pd_op.shapes import common_dtype, same_shape

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
# What lies between the two products.
GATE = {
    "activation": Attr("str", "silu"),
    "slope": Attr("f64", 1.0),
    "limit": Attr("f64", None),
    "shift": Attr("f64", 0.0),
    "interleaved": Attr("bool", False),
}


def runs_experts(op: Op) -> bool:
    """Whether it is one of the ops for a routed layer, or for its gradient."""
    return isinstance(op.definition.forward or op.definition, ExpertFfn)


def _bias_of(c: Call) -> Spec | None:
    return c.arguments.get("up_bias")


def _inner(c: Call) -> int:
    """The width of what the second product takes."""
    return c.up.shape[2] // (1 + c.interleaved)


def _first_width(c: Call) -> int:
    """That of the first product."""
    return math.prod(c.up.shape[1:3])


def _expected_rows(c: Call) -> int:
    return c.ids.size if c.rows is None else c.rows


def _route(c: Call, local: Local, value: SSAValue, returns: bool = False) -> SSAValue:
    """Takes the rank's rows to the ranks of their experts, or brings the rows that it sent back."""
    group, ids = local.group("up", 0), local.value("ids")
    attrs = {"experts_per_rank": c.up.shape[0] // group.size, "returns": returns, "rows": spec_of(ids).size}
    cause = "results return from their experts" if returns else "tokens go to their experts"
    return local.emit("pir.all_to_all_v", value, ids, group=group, cause=cause, **attrs)


def _at_experts(c: Call, local: Local, *names: str) -> tuple[list[SSAValue], dict[str, Any]]:
    """The operands of the op that the rank runs on the rows that it receives, and its attributes."""
    operands = [local.op.operand(port.name) for port in local.op.definition.operands]
    for name in names:
        operands[local.op.definition.operand_index[name]] = _route(c, local, local.value(name))
    attrs = {name: local.op.attr(name) for name in GATE}
    attrs |= {"first_expert": local.offset("up", 0), "rows": local.local_spec("ids").size}
    return cast("list[SSAValue]", operands), attrs


def _kernels(c: Call, products: int, passes: int) -> list[Kernel]:
    """The rows are sorted by expert and put back. The products are grouped, with the activation between them."""
    rows = _expected_rows(c)
    width = c.up.shape[3]
    inner = _inner(c)
    traffic = (bytes_of([c.up, c.down]) + rows * (2 * width + _first_width(c) + inner) * c.x.itemsize) / 2
    product = Kernel(traffic, 0, c.definition.flops(c) / products, c.x.dtype, min(width, inner))
    moved = 4 * width
    if c.down:
        moved += 5 * inner
    return [product] * products + [Kernel(rows * moved * c.x.itemsize)] * passes


class ExpertFfn(OpDef):
    """Takes each row of `x` through the expert that `ids` names. A negative id drops the row, which gives zeros.

    `up` is [experts, parts, inner, width] and `down` is [experts, width, inner]. With two parts, the first is a gate:
    `down (activation(up[0] x) * up[1] x)`. Without `down`, the result is just `up[0] x`. With `interleaved`, one
    part has the rows of both in turn. Before the activation, `limit` caps the gate, and bounds the other part on both
    sides; `shift` is then added to that. `slope` makes silu `x sigmoid(slope x)`. Where the experts are split,
    the rows travel to them and stay there for the gradient op, which computes the first product again, unless
    `--tune-for-torch` has it kept.
    """

    name = "pir.expert_ffn"
    signature = "x, ids, up, down? -> out"
    attrs = {**GATE, "first_expert": Attr("i64", 0), "rows": Attr("i64", None)}
    grad = "x, ids, up, down?, out_grad -> x_grad, up_grad, down_grad"
    is_product = True
    is_fused = may_be_redefined = True
    restated = ("rows",)
    position = "first_expert"
    is_proved_split = True

    def infer(self, c: Call) -> Inferred:
        require_indices("ids", c.ids)
        require(c.activation in ACTIVATIONS, f"the activation should be one of {', '.join(ACTIVATIONS)}")
        require(c.ids.ndim and same_shape(c.x.shape[:-1], c.ids.shape), f"x is {c.x}, but ids is {c.ids}")
        require(c.up.ndim == 4 and c.up.shape[3] == c.x.shape[-1], f"up is {c.up}, which does not fit {c.x}")
        experts, parts, rows, _ = c.up.shape
        inner = _inner(c)
        require(parts == 1 or (parts == 2 and c.down), f"up has {parts} parts")
        require(not c.interleaved or (parts == 1 and rows % 2 == 0 and c.down), f"{c.up} cannot be interleaved")
        has_gate = parts == 2 or c.interleaved
        require(has_gate or (c.limit is None and not c.shift), "limit and shift need a gate")
        require(c.limit is None or c.limit > 0, "limit should be positive")
        require(c.slope == 1 or c.activation == "silu", "only silu has a slope")
        if bias := _bias_of(c):
            require(bias.shape == c.up.shape[:3], f"up_bias is {bias}, but up is {c.up}")
            common_dtype(c.up, bias)
        if c.down is None:
            return Spec((*c.ids.shape, inner), common_dtype(c.x, c.up))
        require(c.down.ndim == 3 and c.down.shape[::2] == (experts, inner), f"down is {c.down}, but up is {c.up}")
        return Spec((*c.ids.shape, c.down.shape[1]), common_dtype(c.x, c.up, c.down))

    def is_pure(self, c: Call) -> bool:
        """It compiles its activation by itself, for any number of rows."""
        return False

    def grad_is_pure(self, g: Call) -> bool:
        return False

    def rule(self, c: Call) -> Rule:
        rows = "abcd"[: c.ids.ndim].ljust(c.ids.ndim, WHOLE)
        travels = c.ids.is_known and c.first_expert == 0
        expert = "E" if travels else WHOLE
        dims = {"x": rows + WHOLE, "ids": rows, "up": f"{expert}.n.", "out": rows + (WHOLE if c.down else "n")}
        if c.down:
            dims["down"] = f"{expert}.n"
        if _bias_of(c):
            dims["up_bias"] = f"{expert}.n"
        return Rule(dims, along={"E": "a"} if travels else {})

    def localize(self, c: Call, local: Local) -> Emitted:
        if not local.is_split("up", 0):
            return None
        operands, attrs = _at_experts(c, local, "ids", "x")
        return _route(c, local, local.emit(self.name, *operands, **attrs), returns=True)

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        if not local.is_split("up", 0):
            return None
        operands, attrs = _at_experts(g, local, "ids", "x", "out_grad")
        kinds = [g.x_grad and spec_of(operands[0]), *map(kind_of, local.op.results[1:])]
        x_grad, *weights = local.emit(local.op.name, *operands, results=kinds, **attrs)
        return [x_grad and _route(g, local, x_grad, returns=True), *weights]

    def _products(self, c: Call) -> list[int]:
        return [2 * _expected_rows(c) * math.prod(weight.shape[1:]) for weight in (c.up, c.down) if weight]

    def workspace(self, c: Call) -> int:
        """The sorted rows and what lies between the products, and for the gradient op also the gradients of those."""
        forward = c.up.shape[3] + _first_width(c)
        if c.down:
            forward += _inner(c)
        return abs(_expected_rows(c)) * c.x.itemsize * (2 * forward if c.definition.forward else forward)

    def flops(self, c: Call) -> int:
        return sum(self._products(c))

    def grad_flops(self, c: Call, wanted: int) -> int:
        return 2 * self.flops(c) + (self._products(c)[0] if c.down else 0)

    def grad_infer(self, g: Call) -> Inferred:
        require(same_shape(g.out_grad.shape[:-1], g.ids.shape), f"out_grad is {g.out_grad}, but ids is {g.ids}")
        return [g.x, g.up, g.down]

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"ids": c.up.shape[0]}

    def kernels(self, c: Call) -> list[Kernel]:
        passes = 1
        if c.definition.forward:
            passes = 3
        return _kernels(c, products=len(self._products(c)) * passes, passes=passes)

    grad_kernels = kernels


class BiasedExpertFfn(ExpertFfn):
    """`expert_ffn` with a bias for its first product, which is [experts, parts, inner]."""

    name = "pir.biased_expert_ffn"
    signature = "x, ids, up, down, up_bias -> out"
    grad = "x, ids, up, down, up_bias, out_grad -> x_grad, up_grad, down_grad, up_bias_grad"

    def grad_infer(self, g: Call) -> Inferred:
        return [*cast("list[Spec]", super().grad_infer(g)), g.up_bias]


def kept_type(c: Call) -> Spec:
    rows = DYNAMIC
    if c.ids.is_known:
        rows = c.ids.size
    return Spec((rows, _first_width(c)), common_dtype(c.x, c.up))


class ExpertFfnKeeping(ExpertFfn):
    """`expert_ffn` in a dense program, which also yields its first product: unbiased, and in the experts' order."""

    name = "pir.expert_ffn_keeping"
    signature = "x, ids, up, down, up_bias? -> out, kept"
    grad = None

    def infer(self, c: Call) -> Inferred:
        return [cast(Spec, super().infer(c)), kept_type(c)]

    def rule(self, c: Call) -> Rule:
        return Rule()

    def workspace(self, c: Call) -> int:
        return super().workspace(c) - abs(_expected_rows(c)) * c.x.itemsize * _first_width(c)


class ExpertFfnGradFromKept(ExpertFfn):
    """`expert_ffn_grad` in a dense program, which takes the first product from `expert_ffn_keeping`."""

    name = "pir.expert_ffn_grad_from_kept"
    signature = "x, ids, up, down, out_grad, kept, up_bias? -> x_grad, up_grad, down_grad, up_bias_grad"
    grad = None

    def infer(self, c: Call) -> Inferred:
        super().infer(c)
        require(same_shape(c.kept.shape, kept_type(c).shape), f"kept is {c.kept}, but should be {kept_type(c)}")
        return [*cast("list[Spec]", self.grad_infer(c)), c.up_bias]

    def rule(self, c: Call) -> Rule:
        return Rule()

    def flops(self, c: Call) -> int:
        return 2 * super().flops(c)

    def workspace(self, c: Call) -> int:
        return 2 * super().workspace(c) - abs(_expected_rows(c)) * c.x.itemsize * _first_width(c)

    def kernels(self, c: Call) -> list[Kernel]:
        return _kernels(c, products=4, passes=3)


class AllToAllV(Communication):
    """Sends each row of `x` to the member that holds its expert, and joins what arrives in the members' order.

    A row with a negative id is not sent. With `returns`, the rows of `x` go back the way that they came. Estimates
    take a balanced load, under which as many `rows` arrive as leave.
    """

    name = "pir.all_to_all_v"
    signature = "x, ids -> out"
    attrs = {
        "ring_id": Attr("i32", 0),
        "experts_per_rank": Attr("i64"),
        "returns": Attr("bool", False),
        "rows": Attr("i64", None),
    }
    communicates = "all_to_all"
    may_be_redefined = True
    restated = ("rows",)

    def needs_host(self, c: Call) -> bool:
        """The host has to know how many rows go to each rank."""
        return True

    def infer(self, c: Call) -> Inferred:
        require_indices("ids", c.ids)
        require(c.ids.is_known and c.experts_per_rank > 0, "needs ids of a known shape, and experts on each rank")
        if c.returns:
            return c.x.with_shape((*c.ids.shape, *c.x.shape[1:]))
        require(c.x.shape[: c.ids.ndim] == c.ids.shape, f"x is {c.x}, but ids is {c.ids}")
        return c.x.with_shape((DYNAMIC, *c.x.shape[c.ids.ndim :]))
