import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..core.diagnostics import PirError, nearest
from ..dialects import pd_op
from ..dialects.dist.tensors import DYNAMIC
from ..dialects.opdef.calls import call_of, constant_of, inferred_results
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, retype, spec_of
from ..dialects.opdef.schema import NotConstant
from ..dialects.pd_op import (
    AddOp,
    CastOp,
    ConcatOp,
    MultiplyOp,
    ReshapeOp,
    ScaleOp,
    Shape64Op,
    ShapeOp,
    SqueezeOp,
    StackOp,
    SubtractOp,
    UnsqueezeOp,
)
from ..dialects.pir import CombineOp
from ..dialects.pir.module import body_ops, layout_of, main_blocks, name_of, set_body, without_dead_ops
from .framework.base import Pass, option

_SHAPE = re.compile(r"(.+):(\d{1,12}(?:x\d{1,12})*)")
_ARITHMETIC = {AddOp: sum, MultiplyOp: math.prod, SubtractOp: lambda pair: pair[0] - pair[1]}
_REARRANGING = CombineOp | StackOp | ConcatOp | ReshapeOp | UnsqueezeOp | SqueezeOp | CastOp


def _computed_sizes(op: Op, known: dict[SSAValue, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Follows the small integer arithmetic by which a model builds a shape from another's."""
    operands = op.operand_values
    values = [known.get(value) or constant_of(value) for value in operands]
    if isinstance(op, ShapeOp | Shape64Op):
        return spec_of(operands[0]).shape if spec_of(operands[0]).is_static else None
    if not any(value in known for value in operands) or None in values:
        return None
    elements: Any = values
    if isinstance(op, _REARRANGING):
        return tuple(n for part in (elements if isinstance(op, CombineOp) else elements[:1]) for n in part)
    if isinstance(op, pd_op.SliceOp) and spec_of(operands[0]).ndim == 1:
        return elements[0][elements[1][0] : elements[2][0]]
    if isinstance(op, ScaleOp) and op.bias_after_scale:
        return tuple(int(n * elements[1][0] + op.bias) for n in elements[0])
    if type(op) in _ARITHMETIC and len(elements[0]) == len(elements[1]):
        return tuple(map(_ARITHMETIC[type(op)], zip(*elements)))
    return None


def _refined(declared: Any, inferred: Any) -> Any:
    if isinstance(declared, tuple):
        return tuple(map(_refined, declared, inferred))
    if not declared or not inferred or declared.is_static or declared.ndim != inferred.ndim:
        return declared
    sizes = [new if old == DYNAMIC else old for old, new in zip(declared.shape, inferred.shape)]
    return declared.with_shape(sizes).with_dist(declared.dist)


def _infer_again(op: Op) -> None:
    try:
        inferred = inferred_results(call_of(op))
    except NotConstant:
        return
    except PirError as error:
        raise PirError(f"{op.name}: with the given sizes, {error.message}", op) from None
    for result, kind in zip(op.results, inferred):
        retype(result, _refined(spec_of(result), kind))


def _specialise(block: Block, shapes: Mapping[str, Sequence[int]]) -> None:
    b, known = Emitter(), {}
    for op in body_ops(block):
        if op.definition.declares and name_of(op) in shapes and "layout" not in op.attributes:
            spec, shape = spec_of(op.results[0]), tuple(shapes[name_of(op)])
            if len(shape) != spec.ndim or any(old not in (new, DYNAMIC) for old, new in zip(spec.shape, shape)):
                raise PirError(
                    f"'{name_of(op)}' is declared as {spec.plain}, so it cannot have shape {list(shape)}", op
                )
            retype(op.results[0], spec.with_shape(shape).with_dist(spec.dist))
            op.set_attr("shape", shape if "shape" in op.attributes else None)
        for index, (port, value) in enumerate(zip(op.definition.operands, op.operand_values)):
            if port.is_setting and value in known:
                op.set_operand(
                    index, b.like(op).operand(port, known[value] if port.mark == "ints" else known[value][0])
                )
        # A loop may change a value's size, so regions keep their dynamic types.
        if op.results and not op.regions:
            _infer_again(op)
            sizes = _computed_sizes(op, known)
            if sizes is not None and not getattr(spec_of(op.results[0]), "is_float", False):
                known[op.results[0]] = sizes
        b.ops.append(op)
    set_body(
        block,
        without_dead_ops(b.ops, lambda op: any(result in known for result in op.results) or not op.operand_values),
    )


def set_shapes(module: ModuleOp, shapes: Mapping[str, Sequence[int]]) -> None:
    for block in main_blocks(module):
        _specialise(block, shapes)


@dataclass(frozen=True)
class SetShapes(Pass):
    """Gives dynamic dimensions a size, as sharding needs, and infers every other shape from them."""

    name = "set-shapes"

    batch: int | None = option(None, "the size of each input's first dimension, where that is dynamic")
    inputs: str | None = option(None, "whole shapes by name, as in x:4x128,mask:4x128")

    def __post_init__(self) -> None:
        self.check(self.batch is not None or self.inputs, "give batch=N or inputs=NAME:SHAPE")
        self.check(self.batch is None or self.batch > 0, "batch must be positive")
        self.check(not self.inputs or all(map(_SHAPE.fullmatch, self.inputs.split(","))), "write inputs as x:4x128,y:4")

    def run(self, module: ModuleOp) -> None:
        declared = {name_of(op): layout_of(op).shape for op in body_ops(module.body.block) if op.definition.declares}
        shapes: dict[str, Sequence[int]] = {}
        if self.batch is not None:
            shapes = {name: (self.batch, *shape[1:]) for name, shape in declared.items() if shape[:1] == (DYNAMIC,)}
            if not shapes:
                raise PirError("no input has a dynamic first dimension", hint="drop --set-shapes")
        for name, _, sizes in (entry.rpartition(":") for entry in (self.inputs.split(",") if self.inputs else ())):
            if name not in declared:
                raise PirError(f"the program has no input '{name}'", hint=nearest(name, declared))
            shapes[name] = list(map(int, sizes.split("x")))
        set_shapes(module, shapes)
