from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...analysis.slots import members_of, result_slots, written_values
from ...analysis.training import maker_of, optimizer_ops, readers_of, users_of_op
from ...core.diagnostics import PirError
from ...dialects.dist.tensors import LOW
from ...dialects.opdef.operation import Op, is_list, producer, retype, spec_of
from ...dialects.pd_op import AddNOp, CastOp, CheckFiniteAndUnscaleInplaceOp, FullLikeOp
from ...dialects.pir import Float8ScaleOp, QuantizeOp, ScaledMatmulOp
from ...dialects.pir.module import body_ops, inputs_of, is_weight, name_of
from ..editing.editor import Editor, master_of, redirect
from ..framework.base import Pass, option
from .loss_scaling import add_loss_scaling, give_operand

_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "f16": "float16", "fp16": "float16", "float16": "float16"}


class _Converter:
    def __init__(self, editor: Editor, low: str) -> None:
        self.editor, self.low = editor, low
        self.computing = [op for op in editor.ops if not op.definition.is_plumbing and not op.definition.declares]
        # The float32 values, which are the ones that may change.
        results = (value for op in editor.ops if not op.definition.is_plumbing for value in result_slots(op))
        self.movable = {value for value in results if getattr(spec_of(value), "dtype", None) == "float32"}
        # A cast would part these from the ops that write to them, or from the regions that read them.
        self.pinned = {value for op in self.computing if op.role != "optimize" for value in written_values(op)}
        self.pinned.update(value for op in self.computing if op.regions for value in inputs_of(op))
        self.casts: dict[tuple[SSAValue, str, object], SSAValue] = {}
        self.masters: dict[SSAValue, SSAValue] = {}
        self.for_update_only: set[Op] = set()
        for op in reversed(self.computing):
            is_sum = op.role == "backward" and (op.definition.is_reshard or isinstance(op, AddNOp))
            if is_sum and all(user.role == "optimize" or user in self.for_update_only for user in users_of_op(op)):
                self.for_update_only.add(op)

    def narrow(self, weight: Op) -> None:
        editor, param, name = self.editor, weight.results[0], name_of(weight)
        if spec_of(param).dtype != "float32" or param in self.pinned:
            return
        retype(param, spec_of(param).with_dtype(self.low))
        weight.set_attr("dtype", self.low if "dtype" in weight.attributes else None)
        setter = editor.setter_of(name)
        if setter is not None and spec_of(setter.operand_values[0]).dtype != self.low:
            editor.initialise(name, editor.startup.cast(setter.operand_values[0], dtype=self.low), is_weight=True)

    def narrow_weight(self, update: Op) -> None:
        editor, param = self.editor, update.operand("param")
        assert param is not None
        weight = producer(param)
        if not weight.definition.declares:
            raise PirError(
                "the optimizer updates a copy of its weight", update, "run --master-weights before --partition"
            )
        if update.operand("master_param") is not None or param in self.pinned or spec_of(param).dtype == "float64":
            return
        if param in self.movable:
            self.narrow(weight)
            retype(update.results[0], spec_of(update.results[0]) and spec_of(update.results[0]).with_dtype(self.low))
        self.masters[param] = master_of(editor, weight)
        give_operand(editor, update, "master_param", self.masters[param])
        update.set_attr("multi_precision", True)

    def dtype_for(self, op: Op, tensors: list[SSAValue]) -> str:
        definition = op.definition
        is_exposed = definition.has_effect or definition.inplace or not self.pinned.isdisjoint(result_slots(op))
        if (
            op.flag("in_float32")
            or op.role == "optimize"
            or is_exposed
            or op in self.for_update_only
            or "dtype" in definition.attrs
        ):
            return "float32"
        if definition.precision == "low":
            return self.low
        # A sum of activation gradients follows its addends, so that it is communicated in 16 bits.
        if definition.precision == "high" and not (op.role == "backward" and isinstance(op, AddNOp)):
            return "float32"
        # A gradient op works in the precision of the forward op, which its saved operands show.
        makers = ((value, maker_of(value)) for value in tensors if definition.forward)
        saved = [value for value, maker in makers if maker.role == "forward" or "bwd_recompute_id" in maker.attributes]
        return self.low if all(spec_of(value).dtype == self.low for value in saved or tensors) else "float32"

    def cast(self, value: SSAValue, dtype: str, user: Op) -> SSAValue:
        if spec_of(value).dtype == dtype:
            return value
        if user.role == "optimize" and value in self.masters:
            return self.masters[value]
        maker = maker_of(value)
        is_gradient = maker.role == "backward" and (user.role == "optimize" or user in self.for_update_only)
        # The whole update shares one copy of a gradient, because unscaling writes over it.
        like = maker if is_gradient else user
        key = value, dtype, self.editor.meshes.get(like)
        if key not in self.casts:
            b = self.editor.before(user, like, op_role=user.role)
            self.casts[key] = b.cast(value, dtype=dtype, master_grad_cast=is_gradient or None)
        return self.casts[key]

    def convert(self, op: Op) -> None:
        definition = op.definition
        if isinstance(op, CastOp | FullLikeOp):
            op.set_attr("dtype", spec_of(op.results[0]).dtype)
            return
        if isinstance(op, ScaledMatmulOp) and spec_of(op.out).dtype == "float32":
            op.set_attr("dtype", self.low)
            retype(op.out, spec_of(op.out).with_dtype(self.low))
        if isinstance(op, Float8ScaleOp | QuantizeOp | ScaledMatmulOp):
            return
        ports = [None] * len(op.operand_values) if definition.variadic else definition.operands
        operands = [(i, port, value) for i, (port, value) in enumerate(zip(ports, op.operand_values))]
        operands = [
            (i, port, v) for i, port, v in operands if not (definition.is_optimizer and port and port.name == "param")
        ]
        tensors = [
            m for _, port, v in operands if not (port and port.is_setting) for m in members_of(v) if m in self.movable
        ]
        dtype = self.dtype_for(op, tensors) if tensors else "float32"
        for index, port, value in operands:
            holder = producer(value) if is_list(value) else None
            wanted = "float32" if port and port.name in definition.wide_ports else dtype
            for position, member in enumerate(members_of(value)):
                if member in self.movable and not (port and port.is_setting):
                    (holder or op).operands[position if holder else index] = self.cast(member, wanted, op)
        wide = {result for port, result in zip(definition.results, op.results) if port.name in definition.wide_ports}
        for result in result_slots(op) if dtype == self.low else ():
            if result in self.movable and result not in wide:
                retype(result, spec_of(result).with_dtype(dtype))


def to_mixed_precision(block: Block, low: str, frozen: bool) -> None:
    editor = Editor(block)
    updates = [
        op for op in optimizer_ops(editor.ops, "master-weights") if "master_param" in op.definition.operand_index
    ]
    for update in updates:
        dtype = spec_of(update.operand_values[0]).dtype
        if dtype in LOW and dtype != low:
            raise PirError(f"this weight is {dtype} already, so it cannot become {low}", update)
    converter = _Converter(editor, low)
    for update in updates:
        converter.narrow_weight(update)
    for weight in filter(is_weight, editor.ops) if frozen else ():
        converter.narrow(weight)
    for op in converter.computing:
        converter.convert(op)
    editor.finish()


def _widen_marked_weights(block: Block) -> None:
    """A frozen weight has no master. If the model holds it in float32, so does the program, and its readers cast it."""
    marked = [op for op in body_ops(block) if is_weight(op) and op.flag("in_float32")]
    if not marked:
        return
    editor = Editor(block)
    for weight in marked:
        value = weight.results[0]
        spec = spec_of(value)
        readers = sorted(readers_of(value), key=editor.position.__getitem__)
        retype(value, spec.with_dtype("float32"))
        if readers:
            cast = editor.before(readers[0]).cast(value, dtype=spec.dtype)
            redirect(value, cast, lambda _: True)
    editor.finish()


@dataclass(frozen=True)
class MasterWeights(Pass):
    """Turns a float32 training step into mixed precision, with a float32 master for each trained weight.

    Matrix products run in 16 bits. Reductions, norms, the loss, the update and ops that are marked `in_float32` stay in
    float32. Other ops take the widest of their operands' types. With f16, the loss is scaled dynamically, and an
    overflow on any rank makes all ranks skip the update.

    `convert=false` is for a program that is written or traced in 16 bits. It gets the loss scaling, and a frozen weight
    that is marked `in_float32` is stored so.
    """

    name = "master-weights"
    accepts_scheduled = False

    dtype: str = option("bf16", "bf16 or f16")
    loss_scale: float = option(1024.0, "the first loss scale, for f16")
    frozen: bool = option(False, "store the weights that are not trained in 16 bits too")
    convert: bool = option(True, "convert the ops; without this, they keep the types that the program gives them")

    def __post_init__(self) -> None:
        self.check(self.dtype.lower() in _DTYPES, f"dtype is bf16 or f16, not '{self.dtype}'")
        self.check(self.loss_scale > 0, "loss-scale must be positive")
        self.check_float32("loss_scale")

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        low = _DTYPES[self.dtype.lower()]
        if self.convert:
            to_mixed_precision(block, low, self.frozen)
        else:
            _widen_marked_weights(block)
        if low == "float16" and not any(isinstance(op, CheckFiniteAndUnscaleInplaceOp) for op in body_ops(block)):
            add_loss_scaling(block, self.loss_scale)
