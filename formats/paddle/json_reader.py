"""Reads the JSON that Paddle 3.0 to 3.3 writes for a program."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ...core.diagnostics import PirError, Position, position_in, require
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REDUCE_TYPES, TensorDistAttr
from ...dialects.dist.tensors import Kind, Spec
from ...dialects.opdef.operation import Op, location, set_ops
from ...dialects.opdef.schema import OpSchema
from ...dialects.opdef.values import to_attribute
from ...dialects.pir.module import new_module
from ...dialects.pir.types import Raw, as_member, type_for
from ...dialects.pir.verify import MAX_NESTING
from . import json_tags as tags
from .names import flat_annotation, imported, make_op, null_op, our_definition
from .versions import added_since

_OP_START = re.compile(r'\{\s*"#"\s*:\s*"[^"]*"\s*,\s*"A"')
_DTYPES = {tag: name for name, tag in tags.DTYPE_TAGS.items()}
_KINDS = {tag: kind for kind, tag in tags.ATTRIBUTE_TAGS.items()}
_MALFORMED = (KeyError, TypeError, IndexError, ValueError, AttributeError, OverflowError)


def _integers(values: Any) -> tuple[int, ...]:
    require(all(type(value) is int for value in values), "expected a list of integers")
    return tuple(values)


def _mesh(node: Any) -> Mesh:
    shape, ranks, names = _integers(node["D"][0]), _integers(node["D"][1]), tuple(map(str, node["D"][2]))
    return Mesh(names, shape, ranks) if names else Mesh.unnamed(shape, ranks)


def _dist(node: Any) -> Any:
    if node["#"] == "0.a_array":
        return list(map(_dist, node["D"]))
    if node["#"] == "NULL" or not node["D"][0]["D"][0]:
        return None
    mesh, mapping, partial = node["D"][:3]
    status = {axis: REDUCE_TYPES[kind] for axis, kind in map(_integers, partial)}
    return TensorDistAttr.from_dims_mapping(_mesh(mesh), _integers(mapping), status)


def _type(node: Any) -> Kind:
    tag = node["#"]
    if tag == "NULL":
        return None
    if tag == "0.t_vec":
        return tuple(as_member(_type(member)) for member in node["D"])
    if tag == "4.t_dist_dtensor":
        return as_member(_type(node["D"][0])).with_dist(_dist(node["D"][1]))
    if tag == "0.t_dtensor":
        require(node["D"][0]["#"] in _DTYPES, f"the element type {node['D'][0]['#']} is not supported")
        return Spec(_integers(node["D"][1]), _DTYPES[node["D"][0]["#"]])
    return Spec((), "json." + json.dumps(node, separators=(",", ":")))


def _value(node: Any) -> tuple[Any, str | None]:
    tag = node["#"]
    if "VD" in node:
        return tags.NOT_FINITE[node["VD"]], _KINDS[tag]
    data = node["D"]
    if tag == "0.a_array":
        members = list(map(_value, data))
        return tuple(value for value, _ in members), members[0][1] if members else None
    if tag == "4.a_op_dist":
        return flat_annotation(_mesh(data[0]), list(map(_dist, data[1])), list(map(_dist, data[2])), int(data[3])), None
    if tag == "1.a_scalar":
        return data[1], "f64"
    kind = _KINDS.get(tag)
    if kind == "place":
        device = data[2] or tags.PLACES[data[0]]
        return Raw(f"Place({device})" if device in ("cpu", "gpu_pinned") else f"Place({device}:{data[1]})"), kind
    if kind == "dtype":
        return Raw(data.partition("(")[0]), kind
    if kind is None:
        return Raw("json." + json.dumps(node, separators=(",", ":"))), None
    if kind == "int_array":
        return _integers(data), kind
    return {"f": float, "i": int, "b": bool, "s": str}[kind[0]](data), kind


def _positions(text: str, file: str) -> Iterator[Position]:
    line, counted_to, line_start = 1, 0, -1
    for found in _OP_START.finditer(text):
        line += text.count("\n", counted_to, found.start())
        line_start = max(line_start, text.rfind("\n", counted_to, found.start()))
        counted_to = found.start()
        yield Position(file, line, counted_to - line_start)


class _Reader:
    def __init__(self, text: str, file: str) -> None:
        self.positions = _positions(text, file)
        self.at, self.filename = position_in(file, text, len(text) - len(text.lstrip())), StringAttr(file)
        self.values: dict[int, SSAValue] = {}
        self.version = tags.NEWEST_VERSION

    def block(self, node: Any, depth: int) -> tuple[Block, list[Op]]:
        require(depth <= MAX_NESTING, f"regions nest more than {MAX_NESTING} deep")
        block = Block(arg_types=[type_for(_type(argument["TT"])) for argument in node.get("args", ())])
        self.values.update(zip((argument["#"] for argument in node.get("args", ())), block.args))
        ops: list[Op] = []
        for op in node["ops"]:
            self.at = next(self.positions, self.at)
            ops.append(self.op(op, ops, depth))
        return block, ops

    def op(self, node: Any, ops: list[Op], depth: int) -> Op:
        at = location(self.filename, self.at.line, self.at.column)
        dialect, _, name = ("0.parameter" if node["#"] == "p" else node["#"]).partition(".")
        definition = our_definition(f"{tags.DIALECTS.get(dialect, dialect)}.{name}")
        operands: list[SSAValue] = []
        for number in (operand["%"] for operand in node.get("I", ())):
            if number == 0:
                ops.append(null_op(at))
            elif number not in self.values:
                hint = "Paddle's JSON loses keyword arguments; read its text instead" if number < 0 else None
                raise PirError(f"value {number} is used before its definition", hint=hint)
            operands.append(self.values[number] if number else ops[-1].results[0])
        results = [node["O"]] if node["#"] == "p" else node["O"]
        types = [_type(result["TT"]) for result in results]
        added = {name: imported(definition, name, v) for name, v in added_since(self.version, definition.name).items()}
        op = make_op(definition, operands, types, added | _attributes(definition, node), at)
        for region in node.get("regions", ()):
            blocks = [self.block(block, depth + 1) for block in region["blocks"]]
            for block, inner in blocks:
                set_ops(block, inner)
            op.add_region(Region([block for block, _ in blocks]))
        self.values.update(zip((result["%"] for result in results), op.results))
        return op


def _attributes(definition: OpSchema, node: Any) -> dict[str, Attribute]:
    attributes: dict[str, Attribute] = {}
    if node["#"] == "p":
        flags = [*zip(tags.PARAMETER_FLAGS, node["A"]), *zip(tags.RESULT_FLAGS, node.get("OA", ()))]
        attributes = {name: to_attribute((bool(flag),)) for name, flag in flags}
        attributes["parameter_name"] = to_attribute(str(node["A"][3]))
    for section in ("DA", "QA") if node["#"] == "p" else ("A", "OA"):
        for entry in node.get(section, ()):
            attributes[str(entry["N"])] = imported(definition, entry["N"], *_value(entry["AT"]))
    return attributes


def parse_json(text: str, file: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = "the file may be truncated" if error.pos >= len(text.rstrip()) or "Unterminated" in error.msg else None
        raise PirError(f"invalid JSON: {error.msg}", Position(file, error.lineno, error.colno), hint) from None
    except (RecursionError, ValueError):
        raise PirError("the JSON nests too deeply, or holds an oversized number", Position(file, 1, 1)) from None


def read_paddle_json(text: str, file: str) -> ModuleOp:
    document = parse_json(text, file)
    reader = _Reader(text, file)
    try:
        is_program = isinstance(document, dict) and "program" in document and "base_code" in document
        require(is_program, "this JSON is not a Paddle program: it lacks 'base_code' or 'program'")
        reader.version = version = document["base_code"]["version"]
        require(version <= tags.NEWEST_VERSION, f"format version {version} is newer than Paddle 3.3's")
        block, ops = reader.block(document["program"]["regions"][0]["blocks"][0], 0)
        require(not block.args, "the top block has arguments without names")
        return new_module(ops)
    except PirError as error:
        raise error.located(reader.at) from None
    except (*_MALFORMED, RecursionError) as error:
        what = f"{error} is missing or unknown" if isinstance(error, KeyError) else "a field has the wrong form"
        raise PirError(f"malformed Paddle JSON: {what}", reader.at, "write it with serialize_pir_program") from None
