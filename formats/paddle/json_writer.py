"""Writes a dense program as JSON that Paddle 3.3's `deserialize_pir_program` loads."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...dialects.dist.tensors import Kind
from ...dialects.opdef.operation import Op, ops_of, spec_of
from ...dialects.pir import KeywordArgumentOp, NullOp, ParameterOp
from ...dialects.pir.module import name_of
from . import json_tags as tags
from .names import exported_attributes, exported_operands, paddle_name

_DIALECTS = {name: number for number, name in tags.DIALECTS.items()}
_PLACES = {name: number for number, name in tags.PLACES.items()}
_DISTRIBUTED = "Paddle's JSON reader takes only dense programs; run --dist-to-dense first"


@bounded_cache
def _type(kind: Kind) -> Any:
    if kind is None:
        return {"#": "NULL"}
    if isinstance(kind, tuple):
        return {"#": "0.t_vec", "D": list(map(_type, kind))}
    require(kind.dist is None, _DISTRIBUTED)
    if kind.dtype not in tags.DTYPE_TAGS:
        return _kept_json(kind.dtype)
    return {"#": "0.t_dtensor", "D": [{"#": tags.DTYPE_TAGS[kind.dtype]}, kind.shape, "NCHW", [], 0]}


def _kept_json(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("json."))
    except ValueError:
        raise PirError(f"'{text}' has no known form in Paddle's JSON", hint="start from Paddle's JSON") from None


def _value(kind: str, value: Any) -> Any:
    require(kind != "op_dist", _DISTRIBUTED)
    if kind.endswith("[]"):
        return {"#": "0.a_array", "D": [_value(kind[:-2], element) for element in value]}
    if kind == "raw":
        return _kept_json(value)
    if kind == "scalar":
        kind = "f64" if float(value) == value or math.isnan(value) else "i64"
    tag = tags.ATTRIBUTE_TAGS[kind]
    if kind in ("f32", "f64"):
        if not math.isfinite(value):
            return {"#": tag, "VD": "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"}
        value = float(value)
    elif kind == "place":
        device, _, index = value.removeprefix("Place(").removesuffix(")").partition(":")
        value = [_PLACES.get(device, _PLACES["custom"]), int(index) if index.isdigit() else 0, ""]
        value[2] = "" if device in _PLACES else device
    elif kind == "dtype" and value == "Undefined":
        value = "Undefined(ALL_DTYPE)"
    return {"#": tag, "D": value}


def _entries(attributes: dict[str, tuple[str, Any]]) -> list[Any]:
    return [{"AT": _value(*typed), "N": name} for name, typed in attributes.items()]


class _Writer:
    def __init__(self) -> None:
        self.numbers: dict[SSAValue | None, int] = {None: 0}
        self.results = self.arguments = self.regions = 0

    def region(self, ops: Sequence[Op], arguments: Sequence[SSAValue] = ()) -> Any:
        index, self.regions = self.regions, self.regions + 1
        for argument in arguments:
            self.numbers[argument] = self.arguments = self.arguments - 1
        described = [{"#": self.numbers[argument], "TT": _type(spec_of(argument))} for argument in arguments]
        block = {
            "#": f"block_{index}",
            "args": described,
            "ops": [self.op(op) for op in ops if not isinstance(op, NullOp)],
        }
        return {"#": f"region_{index}", "blocks": [block]}

    def op(self, op: Op) -> Any:
        try:
            for result in op.results:
                self.numbers[result] = self.results = self.results + 1
            results = [{"%": self.numbers[result], "TT": _type(spec_of(result))} for result in op.results]
            return self.parameter(op, results[0]) if isinstance(op, ParameterOp) else self.operator(op, results)
        except PirError as error:
            raise error.located(op) from None

    @staticmethod
    def parameter(op: Op, result: Any) -> Any:
        defaults = {"is_parameter", "need_clip", "persistable", "trainable"}
        head, tail = ([int(op.flag(n, n in defaults)) for n in ns] for ns in (tags.PARAMETER_FLAGS, tags.RESULT_FLAGS))
        # Paddle refuses any other attribute on a parameter.
        role = {name: typed for name, typed in exported_attributes(op).items() if name == "op_role"}
        return {"#": "p", "A": [*head, name_of(op)], "DA": _entries(role), "O": result, "OA": tail, "QA": []}

    def operator(self, op: Op, results: list[Any]) -> Any:
        name, attributes = paddle_name(op), exported_attributes(op)
        if isinstance(op, KeywordArgumentOp):
            # Paddle's JSON has no keyword arguments. A persistable `data` reads the same variable.
            spec = spec_of(op.results[0])
            name = "pd_op.data"
            attributes |= {"shape": ("int_array", spec.shape), "dtype": ("dtype", spec.dtype)}
            attributes |= {"place": ("place", "undefined:0"), "persistable": ("bool[]", (True,))}
        dialect, _, short_name = name.partition(".")
        flags = {flag: attributes.pop(flag) for flag in tags.RESULT_FLAGS if flag in attributes}
        node = {
            "#": f"{_DIALECTS.get(dialect, dialect)}.{short_name}",
            "A": _entries(attributes),
            "I": [{"%": self.numbers[value]} for value in exported_operands(op)],
            "O": results,
            "OA": _entries(flags),
        }
        if op.regions:
            blocks = [block for region in op.regions for block in region.blocks]
            node["regions"] = [self.region(ops_of(block), block.args) for block in blocks]
        return node


def write_paddle_json(ops: Sequence[Op]) -> str:
    base = {"magic": "pir", "trainable": True, "version": tags.NEWEST_VERSION}
    return json.dumps({"base_code": base, "program": {"regions": [_Writer().region(ops)]}}, separators=(",", ":"))
