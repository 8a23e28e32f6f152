"""Types and attributes, as Paddle's text spells them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, require
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OpDistAttr, Partial, Placement, Shard, TensorDistAttr, parse_placement
from ...dialects.dist.tensors import DTYPES, Kind, Spec, dtype_named
from ...dialects.pir.types import Raw, as_member
from .names import flat_annotation

NULL_TYPE = "<<NULL TYPE>>"
# An op_dist_attr, its entries, strings, and brackets with no others inside are skipped whole.
_PUNCTUATION = re.compile(
    r"\{mesh:(?:[^{}]++|\{[^{}]*+\})*+\}|\{mesh_shape:[^{}]*+\}|"
    r'"(?:[^"\\]|\\.|\\$|"(?![,\]}]|$))*+"|\[[-\w, .]*+\]|\([\w=]*+\)|[\[\]{}()<>,]'
)
_INTEGERS = r"\[([-\d, ]*)\]"
_DIST = re.compile(
    rf"\s*mesh_shape:{_INTEGERS},\s*process_ids:{_INTEGERS},\s*dims_mappings?:{_INTEGERS}"
    r"((?:,\s*partial\(\d+,\w+\))*+)(?:,\s*placements:\[([^\]]*)\])?\s*"
)
_MESH = re.compile(rf"\{{shape:{_INTEGERS},\s*process_ids:{_INTEGERS}\}}")
_TENSOR = re.compile(r"(?:builtin\.|pd_dist\.)?tensor<((?:-?\d{1,19}x)*+)(\w+)(?:,(.*))?>")
_BARE_DIST = re.compile(r"(dist_attr:)(mesh_shape:.*?placements:\[.*?\])")
_NUMBER = re.compile(r"[-+]?(?:\d{1,400}\.?\d*(?:e[-+]?\d{1,4})?|inf|nan)")
_TYPE_PREFIX = re.compile(r"\((?:pd_op\.\w+|Int32|Int64|Float|Double|Index)\)")
_MAX_DEPTH = 32


def _split(text: str) -> Iterator[str]:
    """The parts between commas that no bracket or string encloses."""
    depth = start = 0
    for found in _PUNCTUATION.finditer(text):
        mark = found[0]
        if mark == "," and not depth:
            yield text[start : found.start()].strip()
            start = found.end()
        elif len(mark) == 1 and mark != ",":
            depth += 1 if mark in "[{(<" else -1
            require(0 <= depth <= _MAX_DEPTH, "the brackets do not match, or nest too deeply")
    if depth:
        raise PirError("a bracket is not closed", hint="the file may be truncated")
    if text[start:].strip():
        yield text[start:].strip()


def _integers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")] if text.strip() else []
    except ValueError:
        raise PirError(f"[{text[:60]}] is not a list of integers") from None


@bounded_cache
def _dist(text: str) -> TensorDistAttr | None:
    found = _DIST.fullmatch(text)
    if not found:
        require(text.startswith("<#"), f"cannot read the distribution '{text[:80]}'")
        return None
    if not found[1].strip():
        return None
    mesh = Mesh.unnamed(_integers(found[1]), _integers(found[2]))
    partial = {int(axis[:9]): kind.lower() for axis, kind in re.findall(r"(\d+),(\w+)", found[4])}
    dist = TensorDistAttr.from_dims_mapping(mesh, _integers(found[3]), partial)
    if found[5] is not None:
        listed = TensorDistAttr(mesh, tuple(map(parse_placement, _split(found[5]))))
        listed = listed.for_rank(len(_integers(found[3])))
        # Only the placements can say that two axes split one dimension.
        agree = all(
            a is b or (b in dist.placements and isinstance(b, Shard))
            for a, b in zip(dist.placements, listed.placements)
        )
        require(agree, f"placements [{found[5]}] contradict dims_mappings [{found[3]}]")
        return listed
    return dist


@bounded_cache
def _type(text: str) -> Kind:
    if text == NULL_TYPE:
        return None
    if text.startswith("vec[") and text.endswith("]"):
        return tuple(map(as_member, parse_types(text[4:-1])))
    found = _TENSOR.fullmatch(text)
    if not found:
        require(re.match(r"\w+\.\w", text) and "tensor<" not in text[:16], f"cannot read the type '{text[:80]}'")
        return Spec((), text)
    shape = tuple(map(int, found[1].split("x")[:-1]))
    return Spec(shape, dtype_named(found[2]), _dist(found[3]) if found[3] else None)


def parse_types(text: str) -> list[Kind]:
    if "vec[" in text or text.count("<") != text.count(">"):
        return list(map(_type, _split(text)))
    return [
        _type(part.strip()) for part in re.split(r",(?:(?<=>,)|(?<=> ,)|(?<=\w,)\s*(?=cf\.))", text) if part.strip()
    ]


def _entry(text: str) -> Any:
    require(text.startswith("{") and text.endswith("}"), "an entry of op_dist_attr should be in braces")
    if text.startswith("{["):
        return [_dist(member) for member in re.split(r",(?=mesh_shape|<#)", text[2:-2]) if member]
    return _dist(text[1:-1])


@bounded_cache
def _annotation(text: str) -> OpDistAttr:
    parts = {key: value for key, _, value in (part.partition(":") for part in _split(text[1:-1]))}
    mesh = _MESH.fullmatch(parts.get("mesh", ""))
    if not mesh:
        raise PirError("op_dist_attr has no mesh")
    operands, results = ([_entry(v) for k, v in parts.items() if k.startswith(side)] for side in ("operand", "result"))
    chunk_id = _integers(parts.get("chunk_id", "-1")) or [-1]
    return flat_annotation(Mesh.unnamed(_integers(mesh[1]), _integers(mesh[2])), operands, results, chunk_id[0])


def _value(text: str) -> Any:
    prefix = _TYPE_PREFIX.match(text)
    text = text[prefix.end() :] if prefix else text
    if text in ("true", "false"):
        return text == "true"
    if len(text) > 1 and text[0] == text[-1] == '"':
        return re.sub(r'\\([\\"n])', lambda found: found[1].replace("n", "\n"), text[1:-1])
    if text.startswith("[") and text.endswith("]"):
        return tuple(map(_value, _split(text[1:-1])))
    if _NUMBER.fullmatch(text):
        is_integer = text.lstrip("+-").isdigit() and abs(int(text)) < 1 << 63 and text != "-0"
        return int(text) if is_integer else float(text)
    require(text and '"' not in text, f"cannot read the attribute value '{text[:60]}'")
    return Raw(text)


def parse_attributes(text: str) -> Iterator[tuple[str, object]]:
    # Paddle prints a tensor's distribution without brackets around its parts.
    for part in _split(_BARE_DIST.sub(r"\1{\2}", text) if "dist_attr:mesh_shape" in text else text):
        name, colon, value = map(str.strip, part.partition(":"))
        require(colon and name, f"expected name:value, not '{part[:60]}'")
        if name.endswith("dist_attr") and value.startswith("{mesh_shape"):
            yield name, Raw(value[1:-1])
        else:
            yield name, _annotation(value) if name == "op_dist_attr" else _value(value)


def _join(numbers: Any) -> str:
    return f"[{','.join(map(str, numbers))}]"


def _placement_text(placement: Placement) -> str:
    if isinstance(placement, Partial):
        return f"Partial(reduce_type={placement.reduce_type.upper()})"
    return f"Shard(dim={placement.dim})" if isinstance(placement, Shard) else "Replicate()"


@bounded_cache
def dist_text(dist: TensorDistAttr | None, ndim: int) -> str:
    if dist is None:
        return "mesh_shape:[],process_ids:[],dims_mappings:[]"
    text = f"mesh_shape:{_join(dist.mesh.shape)},process_ids:{_join(dist.mesh.ranks)}"
    text += f",dims_mappings:{_join(dist.dims_mapping(ndim))}"
    if dist.partial_status:
        text += ", " + ",".join(f"partial({axis},{kind.upper()})" for axis, kind in dist.partial_status.items())
    return f"{text}, placements:[{', '.join(map(_placement_text, dist.for_rank(ndim).placements))}]"


@bounded_cache
def type_text(kind: Kind) -> str:
    if kind is None:
        return NULL_TYPE
    if isinstance(kind, tuple):
        return f"vec[{','.join(map(type_text, kind))}]"
    if kind.dtype not in DTYPES:
        return kind.dtype
    shape = "x".join([*map(str, kind.shape), DTYPES[kind.dtype][1]])
    return f"pd_dist.tensor<{shape}, {dist_text(kind.dist, kind.ndim)}>" if kind.dist else f"tensor<{shape}>"


def annotation_text(annotation: OpDistAttr, operands: Any, results: Any) -> str:
    parts = [f"mesh:{{shape:{_join(annotation.mesh.shape)},process_ids:{_join(annotation.mesh.ranks)}}}"]
    for side, entries in (("operand", operands), ("result", results)):
        for index, entry in enumerate(entries):
            text = _join(dist_text(*pair) for pair in entry) if isinstance(entry, list) else dist_text(*entry)
            parts.append(f"{side}({index}):{{{text}}}")
    return f"{{{','.join(parts)},chunk_id:{annotation.chunk_id}}}"


def value_text(kind: str, value: object) -> str:
    if isinstance(value, tuple):
        return _join(value_text(kind.removesuffix("[]"), element) for element in value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # Paddle rounds to six digits. We keep them all.
        return repr(value).removesuffix(".0") if math.isfinite(value) else str(value)
    if kind == "place" and not isinstance(value, Raw):
        return f"Place({value})"
    if kind == "str" and isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
    return str(value)
