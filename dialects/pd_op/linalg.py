"""Matrix products."""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import OpDef
from ..opdef.rule import Rule, broadcast_dims, factors
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, made_by, product_kernel
from .shapes import broadcast_shapes, common_dtype, same_size


def _matrix_dims(c: Call) -> tuple[str, str]:
    """The factors of each operand's last two dimensions, or of a vector's only one."""
    x = "k" if c.x.ndim == 1 else "km" if c.transpose_x else "mk"
    y = "k" if c.y.ndim == 1 else "nk" if c.transpose_y else "kn"
    return x, y


class Matmul(OpDef):
    """A matrix product over the last two dimensions. The others broadcast."""

    name = "pd_op.matmul"
    signature = "x, y -> out"
    attrs = {"transpose_x": Attr("bool", False), "transpose_y": Attr("bool", False)}
    grad = "x, y, out_grad -> x_grad, y_grad"
    is_product = True

    def infer(self, c: Call) -> Inferred:
        require(c.x.ndim and c.y.ndim, "the operands need at least one dimension")
        x, y = (dict(zip(dims, spec.shape[-2:])) for dims, spec in zip(_matrix_dims(c), (c.x, c.y)))
        require(same_size(x["k"], y["k"]), f"mismatched shapes {c.x} and {c.y}: it contracts {x['k']} with {y['k']}")
        kept = [size for factor, size in (*x.items(), *y.items()) if factor != "k"]
        return Spec((*broadcast_shapes(c.x.shape[:-2], c.y.shape[:-2]), *kept), common_dtype(c.x, c.y))

    def rule(self, c: Call) -> Rule:
        x, y = _matrix_dims(c)
        shape = broadcast_shapes(c.x.shape[:-2], c.y.shape[:-2])
        batch = factors(len(shape))
        dims = {
            "x": broadcast_dims(c.x.shape[:-2], shape, batch) + x,
            "y": broadcast_dims(c.y.shape[:-2], shape, batch) + y,
            "out": batch + (x + y).replace("k", ""),
        }
        return Rule(dims, linear=["x", "y"])

    def flops(self, c: Call) -> int:
        return 2 * c.out.size * abs(c.x.shape[-2:][_matrix_dims(c)[0].index("k")])

    def kernels(self, c: Call) -> list[Kernel]:
        return [product_kernel(self.flops(c), (c.x, c.y, c.out), c.out)]

    def grad_kernels(self, g: Call) -> list[Kernel]:
        made = made_by(g)
        return [product_kernel(g.definition.flops(g) / len(made), (g.x, g.y, g.out_grad), result) for result in made]
