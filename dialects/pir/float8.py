"""Products in 8 bits. A quantized tensor stands for itself times its scale, and its gradient is that of the product."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from ..dist.tensors import FLOAT8, FLOATS, Spec, wide
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.operation import Op, producer, spec_of
from ..opdef.rule import Rule, broadcast_dims, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, bytes_of, product_kernel

PRECISE, FAR_REACHING = FLOAT8
LARGEST = {PRECISE: 448.0, FAR_REACHING: 57344.0}


def quantized(b: Emitter, x: SSAValue, axes: Sequence[int] | None, dtype: str = PRECISE) -> tuple[SSAValue, SSAValue]:
    """With its scale, which is constant along `axes`, or else along all."""
    axes = list(range(spec_of(x).ndim) if axes is None else axes)
    scale = b.emit("pir.float8_scale", x, axes=axes, largest=LARGEST[dtype], stop_gradient=(True,))
    return b.emit("pir.quantize", x, scale, format=dtype), scale


def quantizer_of(value: SSAValue) -> Op | None:
    op = producer(value)
    return quantizer_of(op.operand_values[0]) if op.definition.is_reshard else op if op.name == Quantize.name else None


def _spreads_over(scale: Spec, x: Spec, constant: Collection[int] = ()) -> bool:
    sizes = enumerate(zip(scale.shape, x.shape))
    return scale.ndim == x.ndim and all(own == 1 or (own == size and dim not in constant) for dim, (own, size) in sizes)


class Float8Scale(OpDef):
    """The largest magnitude along `axes`, or 1e-12 if that is more, over `largest`. Those dimensions get size 1."""

    name = "pir.float8_scale"
    attrs = {"axes": Attr("i64[]"), "largest": Attr("f64", LARGEST[PRECISE])}
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.x.dtype in FLOATS and all(0 <= axis < c.x.ndim for axis in c.axes), f"cannot scale {c.x} by {c.axes}")
        return Spec(tuple(1 if dim in c.axes else size for dim, size in enumerate(c.x.shape)), wide(c.x.dtype))

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        return Rule({"x": dims, "out": "".join("." if dim in c.axes else f for dim, f in enumerate(dims))}, "max")


class Quantize(OpDef):
    """`x / scale`, rounded to the nearest number of the 8-bit `format`. The gradient passes straight through."""

    name = "pir.quantize"
    signature = "x, scale -> out"
    attrs = {"format": Attr("str", PRECISE)}
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.format in FLOAT8, f"format is {' or '.join(FLOAT8)}, not '{c.format}'")
        require(c.x.dtype in FLOATS and _spreads_over(c.scale, c.x), f"{c.scale} is no scale for {c.x}")
        return c.x.with_dtype(c.format)

    def rule(self, c: Call) -> Rule:
        dims = factors(c.x.ndim)
        return Rule({"x": dims, "scale": broadcast_dims(c.scale.shape, c.x.shape, dims), "out": dims})

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": v.out_grad}


def _dims(c: Call) -> tuple[str, str, str]:
    """The factors of `x`, of `y` and of the result."""
    rows = factors(c.x.ndim - 1)
    return (
        (rows + "m", rows + "n", "mn") if c.transpose_x else (rows + "k", "nk" if c.transpose_y else "kn", rows + "n")
    )


class ScaledMatmul(OpDef):
    """The product of two quantized tensors and their scales, in `dtype`. `y` is a matrix.

    With `transpose_x`, as for a weight's gradient, it contracts all but the last dimension of both instead.
    """

    name = "pir.scaled_matmul"
    signature = "x, y, x_scale, y_scale -> out"
    attrs = {"transpose_x": Attr("bool", False), "transpose_y": Attr("bool", False), "dtype": Attr("dtype", "bfloat16")}
    is_product = may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        require(c.x.dtype in FLOAT8 and c.y.dtype in FLOAT8 and c.x.ndim > 1, f"cannot multiply {c.x} and {c.y}")
        require(
            c.dtype in FLOATS and not (c.transpose_x and c.transpose_y), "yields floats, and transposes one operand"
        )
        *dims, out = _dims(c)
        sizes = dict[str, int]()
        for own, spec, scale in zip(dims, (c.x, c.y), (c.x_scale, c.y_scale)):
            fits = len(own) == spec.ndim and all(sizes.setdefault(*pair) == pair[1] for pair in zip(own, spec.shape))
            require(fits, f"mismatched shapes {c.x} and {c.y}")
            contracted = [dim for dim, factor in enumerate(own) if factor not in out]
            require(_spreads_over(scale, spec, contracted), f"{scale} is no scale for {spec} in this product")
        return Spec(tuple(sizes[factor] for factor in out), c.dtype)

    def rule(self, c: Call) -> Rule:
        x, y, out = _dims(c)
        x_scale, y_scale = broadcast_dims(c.x_scale.shape, c.x.shape, x), broadcast_dims(c.y_scale.shape, c.y.shape, y)
        return Rule({"x": x, "y": y, "x_scale": x_scale, "y_scale": y_scale, "out": out})

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        """Scales for each row lie across the gradients' products, so then all is quantized anew."""
        require(not c.transpose_x, "a product with transpose_x has no gradient")
        rows, by_rows = range(c.x.ndim - 1), c.x_scale.size > 1 or c.y_scale.size > 1
        whole = None if by_rows else quantized(b, v.out_grad, None, FAR_REACHING)

        def along(name: str, axes: Sequence[int]) -> tuple[SSAValue, SSAValue]:
            if whole:
                return whole if name == "out_grad" else (getattr(v, name), getattr(v, f"{name}_scale"))
            maker = None if name == "out_grad" else quantizer_of(getattr(v, name))
            require(maker or name == "out_grad", f"the gradient needs '{name}' as it was before pir.quantize")
            return quantized(b, maker.operand_values[0] if maker else v.out_grad, axes)

        def product(x: Sequence[SSAValue], y: Sequence[SSAValue], **attrs: Any) -> SSAValue:
            return b.emit(self.name, x[0], y[0], x[1], y[1], dtype=c.dtype, **attrs)

        found: dict[str, SSAValue] = {}
        if "x" in needed:
            pair = along("out_grad", [len(rows)]), along("y", [int(not c.transpose_y)])
            found["x"] = product(*pair, transpose_y=not c.transpose_y)
        if "y" in needed:
            pair = along("x", rows), along("out_grad", rows)
            found["y"] = product(*(reversed(pair) if c.transpose_y else pair), transpose_x=True)
        return found

    def flops(self, c: Call) -> int:
        return 2 * c.x.size * c.out.shape[-1]

    def kernels(self, c: Call) -> list[Kernel]:
        """The kernel needs the contracted dimension innermost, so other operands are transposed first."""
        turned = [c.x, c.y] if c.transpose_x else [] if c.transpose_y else [c.y]
        product = product_kernel(self.flops(c), (c.x, c.y, c.out), c.out)._replace(dtype=c.x.dtype)
        return [*(Kernel(2 * bytes_of([spec])) for spec in turned), product]
