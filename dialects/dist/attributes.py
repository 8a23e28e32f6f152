"""The xDSL attributes and the type of the `dist` dialect. Each wraps one interned value."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Attribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from ...core.diagnostics import PirError, require
from ...core.sizes import Size, Symbol, read_size, text_of
from .mesh import Group, Mesh
from .placement import (
    OpDistAttr,
    Open,
    Partial,
    Replicate,
    Shard,
    TensorDistAttr,
    describe,
    parse_placements,
)
from .syntax import (
    MeshAttr,
    MeshNamer,
    Wrapper,
    bare_or_quoted,
    parse_int,
    parse_key,
    parse_list,
    parse_mesh,
    parse_name,
    parse_ranks,
    render_ranks,
)
from .tensors import DYNAMIC, Spec, dtype_named
from .tiles import Offset


class Ranks(tuple[int, ...]):
    """The ranks that share a program."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        # There may be a million.
        return self._hash


@irdl_attr_definition
class RanksAttr(Wrapper[Ranks]):
    """`#dist.ranks<[0, 1, 4 to 7]>`: the ranks that share a program."""

    name = "dist.ranks"

    @classmethod
    def read(cls, parser: AttrParser) -> Ranks:
        return Ranks(parse_ranks(parser))

    @staticmethod
    def render(data: Ranks, name_mesh: MeshNamer) -> str:
        return render_ranks(data)


def _parse_size(parser: AttrParser) -> int:
    text = parser.parse_optional_str_literal()
    if text is None:
        return parse_int(parser)
    return read_size(text)


def _render_size(size: int | Size) -> str:
    if isinstance(size, Size):
        return f'"{text_of(size, Symbol.declaration)}"'
    return str(size)


@irdl_attr_definition
class SizeAttr(Wrapper[Size]):
    """`#dist.size<"2 * rows">`: an integer that follows from the sizes of the feeds.

    A symbol is at least 1. It may say more, as in `length(least=2, most=4096, example=512)`.
    """

    name = "dist.size"

    @classmethod
    def read(cls, parser: AttrParser) -> Size:
        size = _parse_size(parser)
        if not isinstance(size, Size):
            raise PirError("a #dist.size needs a symbol", hint=f"write just {size}")
        return size

    @staticmethod
    def render(data: Size, name_mesh: MeshNamer) -> str:
        return _render_size(data)


class _PlacedTensor(Wrapper[Spec]):
    @classmethod
    def read(cls, parser: AttrParser) -> Spec:
        shape, element = parser.parse_ranked_shape()
        parser.parse_punctuation(",")
        mesh = parse_mesh(parser)
        parser.parse_punctuation(",")
        sizes = tuple(DYNAMIC if size == DYNAMIC_INDEX else size for size in shape)
        return Spec(sizes, dtype_named(str(element)), TensorDistAttr(mesh, parse_placements(parser)))

    @staticmethod
    def render(data: Spec, name_mesh: MeshNamer) -> str:
        return f"{data.shape_text}, {name_mesh(data.placed.mesh)}, {describe(data.placed.placements)}"


@irdl_attr_definition
class DistTensorType(_PlacedTensor, TypeAttribute):
    """`!dist.tensor<64x32xf32, #mesh, [shard(0), partial(sum)]>`: a global shape and a placement for each axis."""

    name = "dist.tensor"

    @staticmethod
    def of(shape: Sequence[int], dtype: str, dist_attr: TensorDistAttr) -> DistTensorType:
        return DistTensorType(Spec(tuple(shape), dtype_named(dtype), dist_attr))

    @property
    def dist_attr(self) -> TensorDistAttr:
        return self.data.placed

    @property
    def global_shape(self) -> tuple[int, ...]:
        return self.data.shape

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return self.data.local(rank).shape


@irdl_attr_definition
class LayoutAttr(_PlacedTensor):
    """`#dist.layout<64x32xf32, #mesh, [shard(0), replicate]>`: the global tensor that a dense one is a tile of."""

    name = "dist.layout"

    @classmethod
    def read(cls, parser: AttrParser) -> Spec:
        spec = super().read(parser)
        if not parser.parse_optional_punctuation(","):
            return spec
        parse_key(parser, "shape")
        shape = tuple(parse_list(parser, lambda: _parse_size(parser)))
        symbolic = Spec(shape, spec.dtype, spec.dist)
        require(symbolic.shape_text == spec.shape_text, f"the shape {list(shape)} is not that of {spec.plain}")
        return symbolic

    @staticmethod
    def render(data: Spec, name_mesh: MeshNamer) -> str:
        text = _PlacedTensor.render(data, name_mesh)
        if any(isinstance(size, Size) for size in data.shape):
            text += f", shape = [{', '.join(map(_render_size, data.shape))}]"
        return text


@irdl_attr_definition
class OpAttr(Wrapper[OpDistAttr]):
    """`#dist.op<#mesh, ([shard(0)], none) -> ([replicate] on #other), chunk_id = 1>`: an op's `op_dist_attr`.

    The mesh alone says where the op runs and leaves its placements open.
    """

    name = "dist.op"

    @classmethod
    def read(cls, parser: AttrParser) -> OpDistAttr:
        mesh = parse_mesh(parser)

        def entry() -> TensorDistAttr | None:
            if parser.parse_optional_keyword("none"):
                return None
            placements = parse_placements(parser)
            return TensorDistAttr(parse_mesh(parser) if parser.parse_optional_keyword("on") else mesh, placements)

        operands: list[TensorDistAttr | None] = []
        results: list[TensorDistAttr | None] = []
        chunk_id = -1
        while parser.parse_optional_punctuation(","):
            if parser.parse_optional_keyword("chunk_id"):
                parser.parse_punctuation("=")
                chunk_id = parse_int(parser)
            else:
                operands = parser.parse_comma_separated_list(parser.Delimiter.PAREN, entry)
                parser.parse_punctuation("->")
                results = parser.parse_comma_separated_list(parser.Delimiter.PAREN, entry)
        return OpDistAttr(mesh, tuple(operands), tuple(results), chunk_id)

    @staticmethod
    def render(data: OpDistAttr, name_mesh: MeshNamer) -> str:
        def entry(dist: TensorDistAttr | None) -> str:
            if dist is None:
                return "none"
            return describe(dist.placements) + ("" if dist.mesh is data.mesh else f" on {name_mesh(dist.mesh)}")

        text = name_mesh(data.mesh)
        if data.is_complete:
            text += f", ({', '.join(map(entry, data.operands))}) -> ({', '.join(map(entry, data.results))})"
        return text if data.chunk_id == -1 else f"{text}, chunk_id = {data.chunk_id}"


@irdl_attr_definition
class GroupAttr(Wrapper[Group]):
    """`#dist.group<#mesh, [dp]>`: the ranks that differ from this one only along the named axes."""

    name = "dist.group"

    @classmethod
    def read(cls, parser: AttrParser) -> Group:
        mesh = parse_mesh(parser)
        parser.parse_punctuation(",")
        names = parse_list(parser, lambda: parse_name(parser))
        for name in names:
            require(name in mesh.names, f"the mesh has no axis '{name}'; it has {', '.join(mesh.names)}")
        require(len(set(names)) == len(names), "the group repeats an axis")
        return Group(mesh, tuple(map(mesh.names.index, names)))

    @staticmethod
    def render(data: Group, name_mesh: MeshNamer) -> str:
        return f"{name_mesh(data.mesh)}, [{', '.join(bare_or_quoted(data.mesh.names[a]) for a in data.axes)}]"


@irdl_attr_definition
class OffsetAttr(Wrapper[Offset]):
    """`#dist.offset<#mesh, [mp], size = 48, plus = 12, sign = 1>`: an integer that depends on the rank.

    It is `sign * start + plus`, where the rank's piece of `size` items begins at `start`.
    """

    name = "dist.offset"

    @classmethod
    def read(cls, parser: AttrParser) -> Offset:
        group, numbers = GroupAttr.read(parser), {"size": 0, "plus": 0, "sign": 1}
        while parser.parse_optional_punctuation(","):
            key = parser.parse_identifier()
            require(key in numbers, f"an offset has size, plus and sign, not '{key}'")
            parser.parse_punctuation("=")
            numbers[key] = _parse_size(parser)
        require(
            numbers["size"] >= 0 and abs(numbers["sign"]) == 1, "an offset has a size from 0 up, and the sign 1 or -1"
        )
        return Offset(group, *numbers.values())

    @staticmethod
    def render(data: Offset, name_mesh: MeshNamer) -> str:
        text = f"{GroupAttr.render(data.group, name_mesh)}, size = {_render_size(data.size)}"
        return (
            text
            + (f", plus = {_render_size(data.plus)}" if data.plus != 0 else "")
            + (", sign = -1" if data.sign < 0 else "")
        )


WRAPPERS: dict[type, type[Wrapper[Any]]] = {
    Mesh: MeshAttr,
    Ranks: RanksAttr,
    Spec: LayoutAttr,
    OpDistAttr: OpAttr,
    Group: GroupAttr,
    Offset: OffsetAttr,
    Size: SizeAttr,
}


PlacementsAttr = TensorDistAttr
ATTRIBUTES: list[type[Attribute]] = [
    DistTensorType,
    TensorDistAttr,
    Shard,
    Replicate,
    Partial,
    Open,
    *WRAPPERS.values(),
]
