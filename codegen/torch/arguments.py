"""`Arguments`: one op's operands, settings and attributes, as Python expressions."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FullIntArrayOp, FullLikeOp, FullOp
from ...dialects.pir.module import specs_in
from ...kernels.dtypes import numpy_dtype
from .literals import Code, dtype_literal, literal


class Context(Protocol):
    """What the writer of a job knows."""

    def name(self, value: SSAValue) -> Any: ...

    def offset(self, offset: Offset) -> Code: ...

    def may_overwrite(self, op: Op, value: SSAValue) -> bool: ...

    def random_id(self, op: Op) -> int: ...


def number_in(value: SSAValue) -> Any:
    """The one number that fills a constant."""
    op = producer(value)
    if isinstance(op, FullOp):
        return call_of(op).value
    number = call_of(op).arguments["value"] if isinstance(op, FullLikeOp) and spec_of(value).is_static else NotConstant
    return None if number is NotConstant else number


def as_element(number: Any, spec: Spec) -> Any:
    """Paddle converts a setting to the tensor's dtype before it computes, and PyTorch refuses one that overflows."""
    if not isinstance(number, int | float) or spec.dtype in ("float64", "complex64", "complex128"):
        return number
    if spec.is_float:
        with np.errstate(over="ignore"):
            return float(np.array(float(number)).astype(numpy_dtype(spec.dtype))) if abs(number) > 6e4 else number
    high = (1 << 8 * spec.itemsize - spec.dtype.startswith("int")) - 1
    return bool(number) if spec.dtype == "bool" else int(min(max(number, -high - 1), high))


class Arguments:
    """`a["x"]` is the expression for an operand, a setting or an attribute, so a template can be formatted with it.

    Besides those, `shape` and `dtype` are the first result's, `dtypes` all results', `wanted` says which are not null,
    and `random` is the op's generator.
    """

    def __init__(self, op: Op, context: Context) -> None:
        self.op, self.c, self.context = op, call_of(op), context
        self.out: Spec = next(filter(None, specs_in(op.results)), None) or Spec((), "float32")

    def __getitem__(self, name: str) -> str:
        return literal(self.value(name))

    def value(self, name: str) -> Any:
        """As plain data, in which expressions are `Code`."""
        definition, kinds = self.op.definition, specs_in(self.op.results)
        if name in ("shape", "dtype"):
            return self.out.shape if name == "shape" else dtype_literal(self.out.dtype)
        if name in ("wanted", "dtypes"):
            return [kind is not None if name == "wanted" else kind and dtype_literal(kind.dtype) for kind in kinds]
        if name == "random":
            return self._generator()
        if name not in definition.operand_index:
            return self.resolved(self.c.arguments[name])
        operand, port = self.op.operand(name), definition.operands[definition.operand_index[name]]
        if operand is None or not port.is_setting:
            return operand and self.context.name(operand)
        if self.c.arguments[name] is not NotConstant:
            return self.c.arguments[name]
        if isinstance(maker := producer(operand), FullIntArrayOp):
            return self.resolved(maker.attr("value"))
        tensors = self.context.name(operand)
        if port.mark != "ints":
            return Code(f"{tensors}.item()" if port.mark == "float" else f"int({tensors})")
        return Code(
            f"[n for part in {literal(tensors if is_list(operand) else [tensors])} for n in part.flatten().tolist()]"
        )

    def resolved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.resolved, value))
        return self.context.offset(value) if isinstance(value, Offset) else value

    def element(self, name: str) -> str:
        return literal(as_element(self.value(name), self.out))

    def may_overwrite(self, name: str) -> bool:
        operand = self.op.operand(name)
        return operand is not None and spec_of(operand) is self.out and self.context.may_overwrite(self.op, operand)

    def _generator(self) -> Code:
        given, ports = self.c.arguments, self.op.definition.operand_index
        seeds = [name for name in ("seed_tensor", "fixed_seed_offset") if name in ports and self.op.operand(name)]
        if seeds:
            key = f"int({self[seeds[0]]}.sum())"
        elif given.get("fix_seed", bool(given.get("seed"))):
            key = self["seed"]
        else:
            key = f"rank.key({self.context.random_id(self.op)})"
        offset = self.op.attr("rng_offset")
        return Code(f"rank.random({key}{f', {literal(self.resolved(offset))}' if offset else ''})")
