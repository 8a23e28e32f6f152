"""What Paddle's text and JSON share: op names, and attributes with Paddle's types."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, SSAValue

from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr, TensorDistAttr
from ...dialects.dist.tensors import DTYPES, Kind, Spec
from ...dialects.opdef.calls import attribute_value, call_of
from ...dialects.opdef.catalog import definition_named
from ...dialects.opdef.classes import class_for
from ...dialects.opdef.operation import ROLES, Op, retype, spec_of, users_of
from ...dialects.opdef.schema import REQUIRED, Attr, OpSchema
from ...dialects.opdef.values import from_attribute, to_attribute
from ...dialects.pd_op import ExpOp, LogOp, SetValueWithTensorInplaceOp
from ...dialects.pir import NullOp, ProgramOp, ScheduleOp, StartupOp, YieldOp
from ...dialects.pir.module import specs_in
from ...dialects.pir.types import Raw
from .versions import paddle_attrs

_DIALECTS = {"builtin": "pir", "dist_op": "dist"}
_COMMON_KINDS = {
    **dict.fromkeys(("op_role", "chunk_id", "fwd_recompute_id", "bwd_recompute_id", "rng_id"), "i32"),
    **dict.fromkeys(("rng_shape", "rng_offset"), "i64[]"),
    **dict.fromkeys(("origin_id", "scheduling_priority"), "i64"),
    "op_dist_attr": "op_dist",
}
_NUMBERS = ("bool", "i32", "i64", "f32", "f64")
# Attributes that only pir-opt reads. An exported folder keeps what they say in rankN.groups.json.
_PRIVATE = frozenset(
    ("layout", "layouts", "group", "src", "dst", "cause", "master_grad_cast", "regather", "repeatable")
)
_PRIVATE |= {"aliases", "stored_as", "is_constant", "in_float32", "tp_style", "gradient_scale"}


def our_definition(name: str) -> OpSchema:
    dialect, _, rest = name.partition(".")
    return definition_named("pir.yield" if name == "cf.yield" else f"{_DIALECTS.get(dialect, dialect)}.{rest}")


def paddle_name(op: Op) -> str:
    dialect, _, rest = op.name.partition(".")
    if op.definition.is_reshard and rest != "shard_tensor":
        return "dist_op.reshard"
    if isinstance(op, ProgramOp | StartupOp | ScheduleOp | pir.ExchangeOp):
        raise PirError(f"Paddle has no op like {op.name}", op, "run --dist-to-dense and write a folder with -o DIR")
    theirs = {ours: theirs for theirs, ours in _DIALECTS.items()}
    return "cf.yield" if isinstance(op, YieldOp) else f"{theirs.get(dialect, dialect)}.{rest}"


def _shortest_f32(value: float) -> float:
    """The shortest decimal that is the same float32, so that text and JSON read alike."""
    if abs(value) > 3.4028235e38:
        return value
    exact = struct.pack("f", value)
    return next((short for n in range(1, 10) if _packs_to(short := float(f"{value:.{n}g}"), exact)), value)


def _packs_to(value: float, packed: bytes) -> bool:
    return abs(value) <= 3.4028235e38 and struct.pack("f", value) == packed


def imported(definition: OpSchema, name: str, value: Any, kind: str | None = None) -> Attribute:
    """Our attribute for a value that Paddle wrote. `kind` is its type in the file, where the file gives one."""
    declared = definition.attrs.get(name)
    if name == "op_role" and value in range(len(ROLES)):
        return to_attribute(ROLES[int(value)])
    if declared is not None:
        if isinstance(value, Raw):
            value = value.removeprefix("Place(").removesuffix(")") if declared.kind == "place" else str(value)
        value = attribute_value(name, declared, value)
        if declared.kind == "scalar" and isinstance(value, int) and abs(value) < 1 << 53:
            value = float(value)
        return to_attribute(_shortest_f32(value) if declared.kind == "f32" else value)
    if name in _COMMON_KINDS:
        return to_attribute(value)
    # The text does not tell 32 bits from 64, and older JSON has 32 where Paddle now takes 64.
    theirs = None if definition.is_known else paddle_attrs(definition).get(name)
    if theirs and theirs.kind.removesuffix("[]") in _NUMBERS and kind != "int_array" and not isinstance(value, Raw):
        return _typed(attribute_value(name, theirs, value), theirs.kind)
    return _typed(value, kind)


def _typed(value: Any, kind: str | None) -> Attribute:
    if isinstance(value, tuple):
        if kind == "int_array":
            return builtin.DenseArrayBase.from_list(builtin.i64, value)
        if all(isinstance(element, bool | str) for element in value):
            return to_attribute(value)
        return builtin.ArrayAttr(_typed(element, kind and kind.removesuffix("[]")) for element in value)
    if type(value) is int and kind in (None, "i32") and abs(value) < 1 << 31:
        return builtin.IntegerAttr(value, builtin.i32)
    if type(value) is float and kind in (None, "f32") and abs(value) <= 3.4028235e38:
        return builtin.FloatAttr(value, builtin.f32)
    return to_attribute(value)


def make_op(
    definition: OpSchema,
    operands: Sequence[SSAValue],
    types: Sequence[Kind],
    attributes: dict[str, Attribute],
    at: LocationAttr,
) -> Op:
    op = class_for(definition).make(operands, types, attributes, at)
    if len(types) > 1 and (annotation := op.attr("op_dist_attr")) and isinstance(annotation, OpDistAttr):
        # Paddle still places a gradient that it has dropped.
        specs = specs_in(op.results)
        if None in specs and len(specs) == len(annotation.results):
            results = tuple(spec and dist for spec, dist in zip(specs, annotation.results))
            op.set_attr("op_dist_attr", OpDistAttr(annotation.mesh, annotation.operands, results, annotation.chunk_id))
    if isinstance(op, SetValueWithTensorInplaceOp) and operands and types and not spec_of(op.results[0]).dist:
        # In a per-rank program, Paddle leaves this op's result with its global shape.
        retype(op.results[0], spec_of(operands[0]))
    if isinstance(op, ExpOp | LogOp) and types and isinstance(types[0], Spec) and types[0].dtype in ("int32", "int64"):
        # Paddle declares the integer type, and its kernel yields float32.
        retype(op.results[0], types[0].with_dtype("float32"))
    return op


def null_op(at: LocationAttr) -> Op:
    return NullOp.make([], [None], {}, at)


def flat_annotation(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any], chunk_id: int) -> OpDistAttr:
    def flat(entries: Sequence[Any]) -> tuple[TensorDistAttr | None, ...]:
        return tuple(dist for entry in entries for dist in (entry if isinstance(entry, list) else [entry]))

    return OpDistAttr(mesh, flat(operands), flat(results), chunk_id)


def nested_entries(entries: Sequence[TensorDistAttr | None], values: Sequence[SSAValue]) -> Iterator[Any]:
    """Pairs each annotation entry with its tensor's rank, and puts a list's entries back in a list."""
    remaining = iter(entries)
    for kind in map(spec_of, values if entries else ()):
        pairs = [(next(remaining), spec.ndim if spec else 0) for spec in (kind if type(kind) is tuple else [kind])]
        yield pairs if type(kind) is tuple else pairs[0]


def exported_operands(op: Op) -> list[SSAValue | None]:
    """The operands, with None for each null, including those that were left out at the end."""
    given = [None if spec_of(value) is None else value for value in op.operand_values]
    return given + [None] * (len(op.definition.operands) - len(given))


def exported_attributes(op: Op) -> dict[str, tuple[str, Any]]:
    """Each attribute's kind and value, with everything that Paddle requires filled in."""
    definition, found = op.definition, {}
    for name, attr in definition.attrs.items():
        if name not in _PRIVATE or op.flag(name):
            found[name] = attr.kind, _declared_value(op, name, attr)
    for name, attribute in (op.properties | op.attributes).items():
        if name not in definition.attrs and not (name in _PRIVATE and definition.is_known):
            value = from_attribute(attribute)
            if name == "op_role":
                value = ROLES.index(value) if value in ROLES else value
            elif name in ("persistable", "stop_gradient", "trainable") and isinstance(value, bool):
                value, attribute = (value,), to_attribute((value,))
            if not (isinstance(value, OpDistAttr) and not value.is_complete):
                found[name] = _COMMON_KINDS.get(name) or _kind_of(attribute, op, name), value
    for name, attr in () if definition.is_known else paddle_attrs(definition).items():
        if name in found and attr.kind in ("dtype", "place"):
            found[name] = attr.kind, found[name][1]
        elif name in found and found[name][0] not in ("raw", "int_array"):
            found[name] = attr.kind, attribute_value(name, attr, found[name][1])
        elif name not in found and attr.default is not REQUIRED:
            found[name] = attr.kind, attribute_value(name, attr, attr.default)
    if (kept := tuple(map(_sets_variable, op.results))) and any(kept):
        found["persistable"] = "bool[]", kept
    return found


def _sets_variable(value: SSAValue) -> bool:
    """Paddle's executor frees such a value unless it is marked persistable."""
    holders = (user.parent_op() for user in users_of(value) if user.definition.publishes)
    return any(isinstance(holder, StartupOp) for holder in holders)


def _declared_value(op: Op, name: str, attr: Attr) -> Any:
    value = call_of(op).arguments[name]
    if value is None and op.results:
        result = spec_of(op.results[0])
        return result.dtype if attr.kind == "dtype" else result.shape
    return value


def _kind_of(attribute: Any, op: Op, name: str) -> str:
    value = from_attribute(attribute)
    if isinstance(attribute, builtin.ArrayAttr):
        return (_kind_of(attribute.data[0], op, name) if attribute.data else "i32") + "[]"
    if isinstance(value, tuple):
        return "int_array"
    if isinstance(value, Raw):
        is_dtype = value in DTYPES or value.startswith("Undefined")
        return "place" if value.startswith("Place(") else "dtype" if is_dtype else "raw"
    if isinstance(value, bool | str):
        return "bool" if isinstance(value, bool) else "str"
    if isinstance(value, int | float):
        return ("i" if isinstance(value, int) else "f") + ("32" if str(attribute.type)[1:] == "32" else "64")
    raise PirError(f"Paddle has no attribute like '{name}' = {attribute}", op)
