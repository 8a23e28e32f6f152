"""A model's last product with its cross-entropy, as ops that hold the logits of only some rows at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from types import SimpleNamespace

from ...core.diagnostics import require
from ...core.sizes import Size, example, larger, smaller
from ..dist.tensors import Spec, wide
from ..opdef.definition import Emitted, Formula, Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.local import Local
from ..opdef.operation import spec_of
from ..opdef.rule import WHOLE, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.terms import Term
from ..opdef.work import Kernel, product_kernel
from ..pd_op.indexing import require_indices
from ..pd_op.normalization import require_floats
from ..pd_op.shapes import common_dtype

SLOPES = {"x": "x_slope", "weight": "weight_slope", "bias": "bias_slope"}
_LOGITS = {
    "transpose_y": Attr("bool", False),
    "logit_scale": Attr("f64", 1.0),
    "soft_cap": Attr("f64", None),
    "ignore_index": Attr("i32", -100),
    "label_smoothing": Attr("f64", 0.0),
}
# For an op that has a tile of the vocabulary: where that starts, and the size of the whole.
_TILE = {"start_index": Attr("i64", 0), "vocab_size": Attr("i64", None)}
_FEWEST_CHUNKS, _MOST_ROWS = 8, 4096


def _classes(c: Call) -> int:
    return c.weight.shape[0 if c.transpose_y else 1]


def vocab_size_of(c: Call) -> int:
    return c.arguments.get("vocab_size") or _classes(c)


def chunk_rows(c: Call) -> int:
    """Each chunk passes over the weight's gradient, so it gains nothing from logits that are smaller than that."""
    rows = c.label.size
    most = smaller(larger(-(-rows // _FEWEST_CHUNKS), c.x.shape[-1]), _MOST_ROWS)
    if isinstance(rows, Size):
        return most
    if not rows:
        return 1
    return math.ceil(rows / math.ceil(rows / most))


def slope_types(c: Call) -> list[Spec | None]:
    """A sum over all rows could overflow in 16 bits."""
    return [c.x, *(spec and spec.with_dtype(wide(spec.dtype)) for spec in (c.weight, c.bias))]


def _check(c: Call) -> Spec:
    """Returns the type of a number for each row."""
    require_floats("x", c.x)
    require_indices("label", c.label)
    require(c.x.is_known and c.weight.is_static and c.label.is_known, "needs known sizes")
    fits = c.x.ndim > 1 and c.weight.ndim == 2 and c.weight.shape[c.transpose_y] == c.x.shape[-1]
    require(fits, f"x is {c.x}, but weight is {c.weight}")
    require(c.label.shape == c.x.shape[:-1], f"label should have shape {list(c.x.shape[:-1])}, but is {c.label}")
    require(not c.bias or c.bias.shape == (_classes(c),), f"bias is {c.bias}, but weight is {c.weight}")
    require(c.soft_cap is None or c.soft_cap > 0, "soft_cap should be positive")
    return Spec(c.label.shape, wide(common_dtype(c.x, c.weight)))


def _dims(c: Call) -> dict[str, str]:
    rows = factors(c.label.ndim)
    dims = {"x": rows + WHOLE, "weight": "v." if c.transpose_y else ".v", "bias": "v"}
    dims |= {f"{name}_{kind}": own for name, own in dims.items() for kind in ("slope", "grad")}
    return dims | {"label": rows, "log_sum": rows} | dict.fromkeys(("loss", "loss_grad"), "" if c.summed else rows)


def _rule(c: Call, **fields: object) -> Rule:
    ports = {port.name for port in (*c.definition.operands, *c.definition.results)}
    return Rule({name: dims for name, dims in _dims(c).items() if name in ports}, **fields)  # pyright: ignore[reportArgumentType]


def _column(x: Term) -> Term:
    return x.view(*x.shape, 1)


def _counts(c: Call, label: Term) -> Term:
    return label.not_equal(label.like(c.ignore_index))


def _logits(c: Call, t: SimpleNamespace) -> Term:
    logits = t.x.matmul(t.weight, transpose_y=c.transpose_y).to(wide(t.x.dtype))
    logits = logits + t.bias.to(logits.dtype) if t.bias else logits
    logits = logits.scale(c.logit_scale) if c.logit_scale != 1 else logits
    return logits.scale(1 / c.soft_cap).tanh().scale(c.soft_cap) if c.soft_cap else logits


def _targeted(c: Call, label: Term, x: Term) -> Term:
    """`x` times the share that each class has in the row's target."""
    classes, start = label.call("arange", 0, _classes(c), 1, dtype="int64"), c.arguments.get("start_index")
    is_labelled = _column(label).to("int64").equal(classes + start if start else classes)
    if not c.label_smoothing:
        return is_labelled.choose(x, 0)
    return is_labelled.choose(x.scale(1 - c.label_smoothing), 0) + x.scale(c.label_smoothing / vocab_size_of(c))


def _parts(c: Call, t: SimpleNamespace) -> list[Term]:
    # Of Paddle's ops, a look-up stops at a label that is no class. This one finds zeros.
    zeros = Term(t.x.b, t.x.b.constant(0.0, "float32", (vocab_size_of(c), 1)))
    label = t.label + _counts(c, t.label).choose(t.label, 0).embedding(zeros).view(*t.label.shape).to(t.label.dtype)
    logits = _logits(c, t)
    top = logits.max([-1], keepdim=True)
    return [top, *(x.sum([-1], keepdim=True) for x in ((logits - top).exp(), _targeted(c, label, logits)))]


def _losses(c: Call, label: Term, top: Term, total: Term, picked: Term) -> list[Term]:
    log_sum = top + total.log()
    losses = _counts(c, label).choose((log_sum - picked).view(*label.shape), 0)
    return [losses.sum([]) if c.summed else losses, log_sum.view(*label.shape)]


def _gradients(c: Call, t: SimpleNamespace, log_sum: Term, loss_grad: Term) -> list[Term | None]:
    logits = _logits(c, t)
    error = (logits - _column(log_sum)).exp() - _targeted(c, t.label, logits.like(1))
    error = error * (1 - logits.scale(1 / c.soft_cap).square()) if c.soft_cap else error
    error = error.scale(c.logit_scale) if c.logit_scale != 1 else error
    error = error * _column(_counts(c, t.label).choose(loss_grad, 0))
    x_grad, weight_grad = t.x.matmul_grad(t.weight, error.to(t.x.dtype), transpose_y=c.transpose_y)
    return [x_grad, weight_grad, t.bias and error.sum(range(error.ndim - 1))]


def _given(c: Call, names: Sequence[str]) -> dict[str, object]:
    return {name: c.arguments[name] for name in names}


class _Head(OpDef):
    is_product = True
    is_fused = may_be_redefined = True
    restated = ("vocab_size",)
    position = "start_index"

    def is_pure(self, c: Call) -> bool:
        """It loops over chunks of the rows, and compiles the body of that loop by itself."""
        return False

    def grad_is_pure(self, g: Call) -> bool:
        return False

    def index_limits(self, c: Call) -> dict[str, int]:
        return {"label": vocab_size_of(c)}

    def special_indices(self, c: Call) -> dict[str, int]:
        return {"label": c.ignore_index}

    def flops(self, c: Call) -> int:
        return 2 * c.label.size * c.weight.size

    def workspace(self, c: Call) -> int:
        """A chunk's logits, and the slope of a cap. Those of 16 bits are widened, and their gradient is narrowed."""
        wide_size = max(c.x.itemsize, 4)
        size = wide_size * (2 if c.soft_cap else 1) + (2 * c.x.itemsize if c.x.itemsize < wide_size else 0)
        return example(smaller(chunk_rows(c), c.label.size)) * _classes(c) * size

    def compiled_workspace(self, c: Call) -> int:
        """Only a chunk's logits and their gradient."""
        return example(smaller(chunk_rows(c), c.label.size)) * _classes(c) * 2 * c.x.itemsize

    def kernels(self, c: Call) -> list[Kernel]:
        """For each chunk of rows: the logits, a softmax that reads them twice, and a product for each gradient."""
        rows = chunk_rows(c)
        inputs, logits = (c.x.with_shape((rows, size)) for size in (c.x.shape[-1], _classes(c)))
        tensors, flops = (inputs, c.weight, logits), 2 * rows * c.weight.size
        wanted = (c.results or [])[-3:-1] if self.grad else []
        kernels = [product_kernel(flops, tensors, logits), Kernel((3 if any(wanted) else 2) * logits.nbytes)]
        kernels += [product_kernel(flops, tensors, made) for made, spec in zip((inputs, c.weight), wanted) if spec]
        return kernels * math.ceil(c.label.size / rows)

    grad_kernels = kernels


class LinearCrossEntropy(_Head):
    """The cross-entropy of `label` with the logits `(x weight + bias) * logit_scale`, for each row or `summed`.

    With `soft_cap`, the logits pass through `soft_cap * tanh(logits / soft_cap)`. The slopes are the sum's gradients,
    which `--backward` asks for so that no logit is worked out twice.
    """

    name = "pir.linear_cross_entropy"
    signature = "x, weight, bias?, label -> loss, log_sum, x_slope, weight_slope, bias_slope"
    attrs = {**_LOGITS, "summed": Attr("bool", False)}
    grad = "x, weight, bias?, label, log_sum, loss_grad -> x_grad, weight_grad, bias_grad"
    grad_attrs = attrs | _TILE
    wide_ports = ("loss", "log_sum", "loss_grad", "weight_slope", "bias_slope")

    def infer(self, c: Call) -> Inferred:
        rows = _check(c)
        slopes = slope_types(c) if c.results and c.summed else [None] * len(SLOPES)
        return [rows.with_shape(()) if c.summed else rows, rows, *slopes]

    def rule(self, c: Call) -> Rule:
        return _rule(c, exchanged={"v": 3}, unreduced=["x_slope"])

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        return _rule(g, linear=["loss_grad"])

    def grad_infer(self, g: Call) -> Inferred:
        rows = _check(g)
        require(g.log_sum.shape == rows.shape, f"log_sum is {g.log_sum}, but label is {g.label}")
        require(g.loss_grad.shape == (() if g.summed else rows.shape), f"loss_grad is {g.loss_grad}, unlike the loss")
        # As slopes, they are wider than their operands.
        kinds = zip(g.results or [None] * len(SLOPES), (g.x, g.weight, g.bias), slope_types(g))
        return [slope if declared is slope else own for declared, own, slope in kinds]

    def flops(self, c: Call) -> int:
        return super().flops(c) * (1 + bool(c.x_slope) + bool(c.weight_slope))

    def grad_flops(self, c: Call, wanted: int) -> int:
        return super().flops(c) * (1 + min(wanted, 2))

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        loss, log_sum = _losses(c, t.label, *_parts(c, t))
        has_slopes = any(getattr(c, name) for name in SLOPES.values())
        return [loss, log_sum, *(_gradients(c, t, log_sum, loss.like(1)) if has_slopes else [None] * len(SLOPES))]

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        return _gradients(g, t, t.log_sum, t.loss_grad)

    def localize(self, c: Call, local: Local) -> Emitted:
        """The ranks first agree on each row's normalizer, so the slopes need the logits a second time."""
        dim = int(not c.transpose_y)
        if not local.is_split("weight", dim):
            return None
        operands, group = local.op.operand_values, local.group("weight", dim)
        tile = {"start_index": local.offset("weight", dim), "vocab_size": _classes(c)}
        parts = local.emit(SoftmaxParts.name, *operands, **_given(c, list(_LOGITS)), **tile)
        own_top, total, picked = (Term(local, part) for part in parts)
        top = Term(local, local.reduce_over(own_top.value, group, "max"))
        sums = local.reduce_over(top.call("concat", [total * (own_top - top).exp(), picked], -1).value, group, "sum")
        loss, log_sum = _losses(c, Term(local, operands[3]), top, *Term(local, sums).split_with_num(-1, num=2))
        slopes = kinds = [spec_of(result) for result in local.op.results[2:]]
        if any(kinds):
            rest = log_sum.value, loss.like(1).value
            slopes = local.emit(
                f"{self.name}_grad", *operands, *rest, results=kinds, **_given(c, list(self.attrs)), **tile
            )
        return [loss.value, log_sum.value, *slopes]  # pyright: ignore[reportReturnType]

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        dim = int(not g.transpose_y)
        if local.is_split("weight", dim):
            local.update(start_index=local.offset("weight", dim, g.start_index), vocab_size=vocab_size_of(g))

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        slopes = {name: getattr(v, SLOPES[name]) for name in needed}
        if not all(slopes.values()):
            return super().backward(c, b, v, needed)
        # A mean over no labels has an infinite gradient, which no row takes. The sum is then 0.
        factor = Term(b, v.loss).to("bool").choose(Term(b, v.loss_grad), 0)
        products = {name: Term(b, slope).to(factor.dtype) * factor for name, slope in slopes.items()}
        return {name: product.to(c.arguments[name].dtype).value for name, product in products.items()}


class SoftmaxParts(_Head):
    """What `linear_cross_entropy` needs of a tile of the vocabulary, for each row.

    These are the largest logit, the sum of `exp(logits - top)`, and the sum of the logits weighed by the target.
    """

    name = "pir.softmax_parts"
    signature = "x, weight, bias?, label -> top, total, picked"
    attrs = _LOGITS | _TILE
    wide_ports = ("top", "total", "picked")

    def infer(self, c: Call) -> Inferred:
        column = _check(c).with_shape((*c.label.shape, 1))
        return [column, column, column]

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        return _parts(c, t)
