from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.layers import repeated_layers
from ..analysis.training import maker_of, readers_of, users_of_op
from ..core.diagnostics import PirError
from ..dialects.opdef.buffers import is_overwritten
from ..dialects.opdef.calls import unknown_attribute
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, producer, replace_uses, retype, spec_of
from ..dialects.pd_op import MatmulOp
from ..dialects.pir.float8 import PRECISE, quantized
from ..dialects.pir.module import is_weight
from .editing.editor import Editor
from .framework.base import Pass, option

# The kernels take no other sizes.
_ALIGNMENT = 16
_CHOOSING = ("pd_op.topk", "pd_op.argsort", "pd_op.argmax")


def _leading_to(ops: Sequence[Op], ends: set[Op]) -> set[Op]:
    """With no other product in between."""
    found = set[Op]()
    for op in (op for op in reversed(ops) if not op.definition.is_plumbing):
        if any(user in ends or (user in found and not user.definition.is_product) for user in users_of_op(op)):
            found.add(op)
    return found


def _is_linear_layer(op: MatmulOp) -> bool:
    x, weight = spec_of(op.x), spec_of(op.y)
    fits = x.is_known and x.ndim >= weight.ndim == 2 and not any(size % _ALIGNMENT for size in weight.shape)
    is_plain = not (op.transpose_x or op.flag("in_float32") or unknown_attribute(op, "transpose_x", "transpose_y"))
    is_narrowable = weight.is_float and weight.dtype != "float64" and not any(map(is_overwritten, (op.x, op.out)))
    return is_weight(producer(op.y)) and fits and is_plain and is_narrowable


def float8_products(ops: Sequence[Op]) -> list[MatmulOp]:
    """Those with weights in the repeated layers, or without such layers all but the head's. Routers are left out."""
    layer_of, routers = repeated_layers(ops), _leading_to(ops, {op for op in ops if op.name in _CHOOSING})
    products = [op for op in ops if isinstance(op, MatmulOp) and _is_linear_layer(op) and op not in routers]
    heads = _leading_to(ops, {op for op in ops if op.definition.publishes})
    return [op for op in products if layer_of(op.attr("struct_name", ""))] or [op for op in products if op not in heads]


def _quantized_input(editor: Editor, op: MatmulOp, products: set[Op], axes: Sequence[int] | None) -> Sequence[SSAValue]:
    """An input that is gathered only for such products travels in 8 bits."""
    gather, source = maker_of(op.x), maker_of(op.x).operand_values[:1]
    is_gathered = gather.definition.is_reshard and not gather.stops_gradient(0) and not is_overwritten(source[0])
    if not is_gathered or not all(user in products and user.operand_values[0] is op.x for user in readers_of(op.x)):
        return quantized(editor.before(op), op.x, axes)
    segment = maker_of(source[0]).attr("fwd_recompute_id")
    small, scale = quantized(editor.before(gather, maker_of(source[0]), fwd_recompute_id=segment), source[0], axes)
    gather.set_operand(0, small)
    retype(op.x, spec_of(op.x).with_dtype(PRECISE))
    return op.x, scale


@dataclass(frozen=True)
class Float8(Pass):
    """Runs the layers' products with weights in 8 bits, and so their gradients' too. Run it before `--backward`.

    Each operand is divided by a scale, which is taken from the whole tensor however that is split. With one scale for
    each tensor, gradients are e5m2; all else is e4m3. The head, routers, experts, what the model keeps in float32, and
    weights whose sizes are no multiples of 16 stay as they are.
    """

    name = "float8"
    accepts_scheduled = False

    scales: str = option("tensor", "one scale for each `tensor`, or for each `row` along the contracted dimension")

    def __post_init__(self) -> None:
        self.check(self.scales in ("tensor", "row"), "scales is tensor or row")

    def run(self, module: ModuleOp) -> None:
        editor, by_rows = Editor(module.body.block), self.scales == "row"
        for op in (op for op in editor.ops if op.role != "forward"):
            raise PirError("--float8 needs a forward program", op, "run it before --backward")
        products, inputs = float8_products(editor.ops), dict[object, Sequence[SSAValue]]()
        if not products:
            message = f"no layer has a product with a weight whose sizes are multiples of {_ALIGNMENT}"
            raise PirError(message, next(iter(editor.ops), None))
        chosen = set[Op](products)
        # The dtypes are read first, since a gather's may change.
        for op, dtype in [(op, spec_of(op.out).dtype) for op in products]:
            key = op.x, editor.meshes.get(op)
            if key not in inputs:
                inputs[key] = _quantized_input(editor, op, chosen, [spec_of(op.x).ndim - 1] if by_rows else None)
            b: Emitter = editor.before(op)
            (x, x_scale), (y, y_scale) = inputs[key], quantized(b, op.y, [int(op.transpose_y)] if by_rows else None)
            out = b.emit("pir.scaled_matmul", x, y, x_scale, y_scale, transpose_y=op.transpose_y, dtype=dtype)
            producer(out).set_attr("stop_gradient", op.attr("stop_gradient"))
            retype(out, spec_of(op.out))
            replace_uses(op.out, out)
        for op in products:
            editor.remove(op)
        editor.finish()
