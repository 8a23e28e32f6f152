"""`Arguments`: one op's operands, settings and attributes, as Python expressions."""

from __future__ import annotations

import ast
from collections.abc import Sequence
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
from .buffers import Buffers
from .homes import Homes
from .library import functions
from .literals import Code, dtype_literal, literal
from .tables import Tables
from .values import Values


class Context(Protocol):
    """What the writer of a job knows."""

    values: Values
    homes: Homes
    buffers: Buffers
    tables: Tables

    def name(self, value: SSAValue) -> Any: ...

    def offset(self, offset: Offset) -> Code: ...

    def may_overwrite(self, op: Op, value: SSAValue) -> bool: ...

    def is_spent(self, op: Op, value: SSAValue) -> bool: ...

    def random_id(self, op: Op) -> Code: ...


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
    `device` is the rank's, and `random` is the op's generator.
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
        if name == "device":
            return self.context.values.outer("rank.device", "device")
        if name == "compiled":
            return Code("rank.compiled")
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

    def constant(self, elements: Sequence[Any], shape: Sequence[int] | None = None) -> str:
        """A tensor of the result's type. It is made once, since a copy from the host would make the step wait."""
        entry = self.context.values.inlined(literal(self.resolved(tuple(elements))))
        spec = self.out if shape is None else self.out.with_shape(list(shape))
        name = self.context.tables.constant(entry, spec)
        return self.context.values.outer(f"rank.constants[{name}]", "constant", spec) + ".clone()"

    def call(self, name: str, **given: object) -> str:
        """Of the embedded function. Its parameters are named as the op's, or given, or among the names above."""
        signature, ports = functions()[name].args, self.op.definition.operand_index
        defaults = dict(zip([p.arg for p in signature.args][::-1], map(ast.literal_eval, signature.defaults[::-1])))
        texts, is_positional, known = list[str](), True, {**self.c.arguments, **given}
        for parameter in (parameter.arg for parameter in signature.args):
            if parameter in defaults and known.get(parameter, defaults[parameter]) == defaults[parameter]:
                is_positional = False
                continue
            if parameter == "reuse":
                value = self.may_overwrite(signature.args[0].arg)
            else:
                value = given[parameter] if parameter in given else self.value(parameter)
            is_tensor = parameter in ports and not self.op.definition.operands[ports[parameter]].is_setting
            is_positional = is_positional and is_tensor
            texts.append(literal(value) if is_positional else f"{parameter}={literal(value)}")
        return f"{name}({',¶'.join(texts)})"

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
