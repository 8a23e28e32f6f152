"""The types of the `pir` dialect, and how xDSL's types map to `Spec`s."""

from __future__ import annotations

from typing import Any, cast

from xdsl.dialects import builtin
from xdsl.ir import Attribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError
from ..dist.attributes import DistTensorType
from ..dist.syntax import MeshNamer, Wrapper, quote
from ..dist.tensors import DTYPES, DYNAMIC, Kind, Spec, is_fixed

ELEMENT_TYPES: dict[str, Attribute] = {
    "bool": builtin.i1,
    "uint8": builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    "int8": builtin.i8,
    "int16": builtin.i16,
    "int32": builtin.i32,
    "int64": builtin.i64,
    "float8_e4m3fn": builtin.f8E4M3FN,
    "float8_e5m2": builtin.f8E5M2,
    "float16": builtin.f16,
    "bfloat16": builtin.bf16,
    "float32": builtin.f32,
    "float64": builtin.f64,
    "complex64": builtin.ComplexType(builtin.f32),
    "complex128": builtin.ComplexType(builtin.f64),
}


def render_type(kind: Kind, name_mesh: MeshNamer) -> str:
    if kind is None:
        return "none"
    if isinstance(kind, tuple):
        return f"!pir.list<{ListType.render(kind, name_mesh)}>"
    if kind.dtype not in DTYPES:
        return str(kind.dtype) if isinstance(kind.dtype, ForeignType) else f"!pir.opaque<{quote(kind.dtype)}>"
    return f"!dist.tensor<{DistTensorType.render(kind, name_mesh)}>" if kind.dist else f"tensor<{kind.shape_text}>"


@irdl_attr_definition
class ListType(Wrapper[tuple[Spec, ...]], TypeAttribute):
    """`!pir.list<[tensor<4xf32>, tensor<2xf32>]>`: Paddle's `vec`. A null value has the builtin type `none`."""

    name = "pir.list"

    @classmethod
    def read(cls, parser: AttrParser) -> tuple[Spec, ...]:
        kinds = map(kind_from, parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_type))
        return tuple(map(as_member, kinds))

    @staticmethod
    def render(data: tuple[Spec, ...], name_mesh: MeshNamer) -> str:
        return f"[{', '.join(render_type(member, name_mesh) for member in data)}]"


def as_member(kind: Kind) -> Spec:
    """Checks that `kind` can be a member of a list: a tensor, or null for a gradient that nothing needs."""
    if isinstance(kind, tuple):
        raise PirError("a list cannot hold a list")
    return cast(Spec, kind)


class _Text(Wrapper[str]):
    @classmethod
    def read(cls, parser: AttrParser) -> str:
        return parser.parse_str_literal()

    @staticmethod
    def render(data: str, name_mesh: MeshNamer) -> str:
        return quote(data)


@irdl_attr_definition
class OpaqueType(_Text, TypeAttribute):
    """`!pir.opaque<"cf.stack">`: a Paddle type that is no tensor, kept as its text."""

    name = "pir.opaque"


@irdl_attr_definition
class RawAttr(_Text):
    """`#pir.raw<"Place(cpu)">`: an attribute of an unknown op, kept as Paddle's text for it."""

    name = "pir.raw"


class Raw(str):
    """The value of a `RawAttr`."""


ATTRIBUTES: list[type[Attribute]] = [ListType, OpaqueType, RawAttr]


class ForeignType(str):
    """The `dtype` of a value whose type is another dialect's, such as `index`."""

    type: Attribute


@bounded_cache
def type_for(kind: Kind) -> Attribute:
    if kind is None:
        return builtin.NoneType()
    if isinstance(kind, tuple):
        return ListType(kind)
    if kind.dtype not in DTYPES:
        return kind.dtype.type if isinstance(kind.dtype, ForeignType) else OpaqueType(kind.dtype)
    if kind.dist:
        return DistTensorType(kind)
    shape = [size if is_fixed(size) else builtin.DYNAMIC_INDEX for size in kind.shape]
    return builtin.TensorType(ELEMENT_TYPES[kind.dtype], shape)


def dtype_of(element: Attribute) -> str | None:
    return next((name for name, known in ELEMENT_TYPES.items() if known == element), None)


def kind_from(type_: Attribute) -> Kind:
    if isinstance(type_, DistTensorType | ListType):
        return type_.data
    if isinstance(type_, OpaqueType):
        return Spec((), type_.data)
    if isinstance(type_, builtin.NoneType):
        return None
    is_tensor = isinstance(type_, builtin.TensorType) and isinstance(type_.encoding, builtin.NoneAttr)
    tensor: Any = type_
    if is_tensor and (dtype := dtype_of(tensor.element_type)):
        return Spec(tuple(DYNAMIC if size == builtin.DYNAMIC_INDEX else size for size in tensor.get_shape()), dtype)
    foreign = ForeignType(type_)
    foreign.type = type_
    return Spec((), foreign)
