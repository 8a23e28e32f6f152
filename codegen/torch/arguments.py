"""`Arguments`: one op's operands, settings and attributes, as Python expressions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from xdsl.ir import SSAValue

from ...core.sizes import symbols_in
from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Offset
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, is_list, producer, spec_of
from ...dialects.opdef.schema import NotConstant
from ...dialects.pd_op import FullIntArrayOp, FullLikeOp, FullOp
from ...dialects.pir.module import specs_in
from ...kernels.dtypes import numpy_dtype
from .buffers import Buffers
from .library import signature_of
from .persistent import PersistentBuffers
from .statements import Outers
from .syntax import Code, Number, call, code, dtype_literal, inlined, literal, text
from .tables import Tables

# Every type of float holds numbers up to this size, if not exactly.
_FITS_EVERY_FLOAT = 6e4


class Context(Protocol):
    """What the writer of a job knows."""

    outers: Outers
    persistent: PersistentBuffers
    buffers: Buffers
    tables: Tables

    def code_for(self, value: SSAValue) -> Any: ...

    def offset(self, offset: Offset) -> Code: ...

    def may_overwrite(self, op: Op, value: SSAValue) -> bool: ...

    def is_spent(self, op: Op, value: SSAValue) -> bool: ...

    def random_id(self, op: Op) -> Number: ...


def number_in(value: SSAValue) -> Any:
    """The one number that fills a constant, or None."""
    op = producer(value)
    if isinstance(op, FullOp):
        return call_of(op).value
    if isinstance(op, FullLikeOp) and spec_of(value).is_known and call_of(op).arguments["value"] is not NotConstant:
        return call_of(op).value
    return None


def as_element(number: Any, spec: Spec) -> Any:
    """Paddle converts a setting to the tensor's dtype before it computes, and PyTorch refuses one that overflows."""
    if isinstance(number, Code) or not isinstance(number, int | float):
        return number
    if spec.dtype in ("float64", "complex64", "complex128"):
        return number
    if spec.dtype == "bool":
        return bool(number)
    if not spec.is_float:
        bounds = np.iinfo(numpy_dtype(spec.dtype))
        return int(min(max(number, bounds.min), bounds.max))
    if abs(number) > _FITS_EVERY_FLOAT:
        with np.errstate(over="ignore"):
            return float(np.array(float(number)).astype(numpy_dtype(spec.dtype)))
    return number


class Arguments:
    """`a["x"]` is an operand, a setting or an attribute: plain data, with `Code` for what is known only at run time.

    Besides those, `shape` and `dtype` are the first result's, `dtypes` all results', `wanted` says which are not null,
    `device` is the rank's, `compiled` its compiler, and `random` is the op's generator.
    """

    def __init__(self, op: Op, context: Context) -> None:
        self.op = op
        self.c = call_of(op)
        self.context = context
        self.out: Spec = next(filter(None, specs_in(op.results)), None) or Spec((), "float32")

    def code(self, template: str, **more: object) -> Code:
        """The template's fields are the op's arguments, or among `more`."""
        return code(template, self, **more)

    def __getitem__(self, name: str) -> Any:
        match name:
            case "shape":
                return self.out.shape
            case "dtype":
                return dtype_literal(self.out.dtype)
            case "dtypes":
                return [spec and dtype_literal(spec.dtype) for spec in specs_in(self.op.results)]
            case "wanted":
                return [spec is not None for spec in specs_in(self.op.results)]
            case "device":
                return self.context.outers.of(text("rank.device"), "device")
            case "compiled":
                return text("rank.compiled")
            case "random":
                return self._generator()
        definition = self.op.definition
        if name not in definition.operand_index:
            return self.resolved(self.c.arguments[name])
        operand = self.op.operand(name)
        if operand is None:
            return None
        port = definition.operands[definition.operand_index[name]]
        if not port.is_setting:
            return self.context.code_for(operand)
        if self.c.arguments[name] is not NotConstant:
            return self.c.arguments[name]
        return self._read_on_host(operand, port.mark)

    def _read_on_host(self, setting: SSAValue, mark: str | None) -> Any:
        if isinstance(maker := producer(setting), FullIntArrayOp):
            return self.resolved(maker.attr("value"))
        tensors = self.context.code_for(setting)
        if mark == "float":
            return code("{x}.item()", x=tensors)
        if mark != "ints":
            return call("int", tensors)
        if not is_list(setting):
            tensors = [tensors]
        return code("[n for part in {parts} for n in part.flatten().tolist()]", parts=tensors)

    def resolved(self, value: Any) -> Any:
        """With the code for the running rank's value in the place of each `Offset`."""
        if isinstance(value, tuple):
            return tuple(map(self.resolved, value))
        if isinstance(value, Offset):
            return self.context.offset(value)
        return value

    def element(self, name: str) -> Any:
        return as_element(self[name], self.out)

    def may_overwrite(self, name: str) -> bool:
        operand = self.op.operand(name)
        return operand is not None and spec_of(operand) is self.out and self.context.may_overwrite(self.op, operand)

    def constant(self, elements: Sequence[Any], shape: Sequence[int] | None = None) -> Code:
        """A tensor of the result's type. It is made once, since a copy from the host would make the step wait."""
        spec = self.out
        if shape is not None:
            spec = spec.with_shape(list(shape))
        if symbols_in(elements):
            return self.code(
                "torch.tensor({items}, dtype={dtype}, device={device})", items=list(self.resolved(tuple(elements)))
            )
        number = self.context.tables.constant(inlined(literal(self.resolved(tuple(elements)))), spec)
        constant = self.context.outers.of(code("rank.constants[{number}]", number=number), "constant", spec)
        return code("{constant}.clone()", constant=constant)

    def call(self, function: str, **given: object) -> Code:
        """Calls one of the runtime's operations, whose parameters are named as the op's arguments or are `given`."""
        signature = signature_of(function)
        known = {**self.c.arguments, **given}
        tensors = {port.name for port in self.op.definition.operands if not port.is_setting}
        positional: list[object] = []
        named: dict[str, object] = {}
        for index, name in enumerate(signature.parameters):
            if name in signature.defaults and known.get(name, signature.defaults[name]) == signature.defaults[name]:
                continue
            if name in given:
                value = given[name]
            elif name == "reuse":
                value = self.may_overwrite(signature.parameters[0])
            else:
                value = self[name]
            if name in tensors and index == len(positional):
                positional.append(value)
            else:
                named[name] = value
        return call(function, *positional, **named)

    def key(self) -> Code:
        """The seed of the op's random numbers in the running micro-batch."""
        return call("rank.key", self.context.random_id(self.op))

    def _generator(self) -> Code:
        given = self.c.arguments
        ports = self.op.definition.operand_index
        seeds = [name for name in ("seed_tensor", "fixed_seed_offset") if name in ports and self.op.operand(name)]
        if seeds:
            key = code("int({seed}.sum())", seed=self[seeds[0]])
        elif given.get("fix_seed", bool(given.get("seed"))):
            key = self["seed"]
        else:
            key = self.key()
        if offset := self.op.attr("rng_offset"):
            return call("rank.random", key, self.resolved(offset))
        return call("rank.random", key)
