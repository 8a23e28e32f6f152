"""`Emitter`: builds ops by name, with inferred result types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, OpResult, SSAValue

from ..dist.tensors import Kind, Spec
from ..dist.tiles import Offset
from .catalog import definition_named
from .classes import Argument, as_attributes, as_operand, op_class, resolve
from .operation import INHERITED, NO_LOCATION, Op, kind_of, spec_of
from .schema import Port
from .values import to_attribute


class Emitter:
    """Collects new ops in `ops`. `b.matmul(x, y, transpose_y=True)` is short for `b.emit("pd_op.matmul", ...)`.

    A setting may be a Python value, a list operand is a Python list, and a null is None.
    """

    def __init__(self, ops: list[Op] | None = None, **common: object) -> None:
        self.ops: list[Op] = [] if ops is None else ops
        self.common: dict[str, Attribute] = {name: to_attribute(value) for name, value in common.items()}
        self.location: LocationAttr = NO_LOCATION

    def like(self, op: Op, **changes: object) -> Emitter:
        """Gives the ops that follow the role, layer and source position of `op`. None removes an attribute."""
        attributes = op.attributes
        self.common = {name: attributes[name] for name in INHERITED if name in attributes}
        self.location = op.location
        for name, value in changes.items():
            if value is None:
                self.common.pop(name, None)
            else:
                self.common[name] = to_attribute(value)
        return self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.emit, f"pd_op.{name}")

    def raw(
        self, name: str, operands: Sequence[SSAValue], kinds: Iterable[Kind], attrs: Mapping[str, object] | None = None
    ) -> Op:
        """Makes exactly this op, with no inference."""
        attributes = self.common | as_attributes(attrs) if attrs else self.common.copy()
        op = op_class(name).make(operands, kinds, attributes, self.location)
        self.ops.append(op)
        return op

    def emit(self, op_name: str, /, *operands: Argument, results: Sequence[Kind] | None = None, **named: object) -> Any:
        """Returns the op's result, or a tuple of its results. `results` gives their types instead of inference."""
        op = self.raw(op_name, *resolve(definition_named(op_name), operands, named, results, self.raw))
        outputs = [self._unpack(result) for result in op.results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def operand(self, port: Port, value: Argument) -> SSAValue:
        """`value` as an operand for `port`."""
        return as_operand(port, value, self.raw)

    def _unpack(self, result: SSAValue) -> SSAValue | list[OpResult] | None:
        kind = kind_of(result)
        if isinstance(kind, tuple):
            return list(self.raw("pir.split", [result], kind).results)
        return None if kind is None else result

    def combine(self, members: Sequence[SSAValue]) -> SSAValue:
        return self.raw("pir.combine", members, [tuple(map(spec_of, members))]).results[0]

    def constant(self, value: float | Offset, dtype: str, shape: Sequence[int] = (), **attrs: object) -> SSAValue:
        """A tensor filled with `value`."""
        return self.raw("pd_op.full", [], [Spec(tuple(shape), dtype)], {"value": value, **attrs}).results[0]

    def as_dtype(self, value: SSAValue, dtype: str, **attrs: object) -> SSAValue:
        """`value`, cast if need be."""
        return value if spec_of(value).dtype == dtype else self.cast(value, dtype=dtype, **attrs)

    def zeros_like(self, value: SSAValue) -> SSAValue:
        return self.full_like(value, 0.0, dtype=spec_of(value).dtype)
