"""How a tensor, or the tensors of an op, are spread over a mesh."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

from xdsl.dialects.builtin import ArrayAttr, IntAttr, StringAttr
from xdsl.ir import Attribute, ParametrizedAttribute
from xdsl.irdl import ParamAttrDef
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ...core.diagnostics import PirError, require
from ...core.interning import Interned
from .mesh import Mesh
from .syntax import MeshAttr, inline_mesh, parameters_of, parse_int, parse_list, parse_mesh

# In the order of Paddle's ReduceType.
REDUCE_TYPES = ("sum", "max", "min", "prod", "avg", "any", "all")


class _InternedAttr(Interned, ParametrizedAttribute):
    """An xDSL attribute whose fields are plain values."""

    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    __hash__ = object.__hash__  # pyright: ignore[reportAssignmentType]

    def __post_init__(self) -> None:
        pass

    @classmethod
    def get_irdl_definition(cls) -> ParamAttrDef:
        return ParamAttrDef(cls.name, [])

    @classmethod
    def new(cls, params: Sequence[Any]) -> Self:
        return cls(*(parameter.data for parameter in params))


class Placement(_InternedAttr):
    """What one mesh axis does to a tensor."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True, eq=False)
class Replicate(Placement):
    """`#dist.replicate`: every rank on the axis holds the same values."""

    name = "dist.replicate"

    def __str__(self) -> str:
        return "replicate"


@dataclass(frozen=True, eq=False)
class Shard(Placement):
    """`#dist.shard<0>`: the axis splits dimension `dim`."""

    name = "dist.shard"

    dim: int

    @property
    def parameters(self) -> tuple[Attribute, ...]:
        return (IntAttr(self.dim),)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parameters_of(parser):
            return (IntAttr(parse_int(parser)),)

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.dim}>")

    def get_dim(self) -> int:
        return self.dim

    def __str__(self) -> str:
        return f"shard({self.dim})"


@dataclass(frozen=True, eq=False)
class Partial(Placement):
    """`#dist.partial<sum>`: the tensor is the reduction of what the ranks on the axis hold. Later axes reduce first."""

    name = "dist.partial"

    reduce_type: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_type not in REDUCE_TYPES:
            raise PirError(f"unknown reduce type '{self.reduce_type}'", hint=f"use {', '.join(REDUCE_TYPES)}")

    @property
    def parameters(self) -> tuple[Attribute, ...]:
        return (StringAttr(self.reduce_type),)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parameters_of(parser):
            return Partial(parser.parse_identifier()).parameters

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.reduce_type}>")

    def __str__(self) -> str:
        return f"partial({self.reduce_type})"

    def commutes_with(self, other: Partial) -> bool:
        return self is other or {self.reduce_type, other.reduce_type} == {"sum", "avg"}


@dataclass(frozen=True, eq=False)
class Open(Placement):
    """`#dist.open`, or `?` in a type: propagation chooses what the axis does."""

    name = "dist.open"

    def __str__(self) -> str:
        return "?"


REPLICATE = Replicate()
OPEN = Open()
Placements = tuple[Placement, ...]

_SPELLING = re.compile(
    r"(?:dist\.)?(?:(?P<replicate>replicated?(?:\(\))?|r)|(?:shard\((?:dim=)?|s\(?)(?P<dim>-?\d{1,9})\)?"
    r"|(?:partial|p)(?:\((?:reduce_type=)?(?:[\w.]*kred)?['\"]?(?P<reduce>\w*)['\"]?\))?)"
)


def parse_placement(text: str) -> Placement:
    """Reads `shard(0)`, `Shard(dim=0)`, `S0`, `replicate`, `Partial(reduce_type=SUM)` and the like."""
    if text.strip() == "?":
        return OPEN
    found = _SPELLING.fullmatch("".join(text.lower().split()))
    if not found:
        raise PirError(f"'{text}' is not a placement", hint="write replicate, shard(DIM) or partial(sum)")
    if found["replicate"]:
        return REPLICATE
    return Shard(int(found["dim"])) if found["dim"] else Partial(found["reduce"] or "sum")


def parse_placements(parser: AttrParser) -> Placements:
    """Reads `[shard(0), replicate, partial(sum)]`."""

    def placement() -> Placement:
        if parser.parse_optional_punctuation("?"):
            return OPEN
        kind = parser.parse_identifier().lower()
        if kind == "replicate":
            return REPLICATE
        if kind == "shard":
            with parser.in_parens():
                return Shard(parse_int(parser))
        if kind != "partial":
            raise PirError(f"'{kind}' is not a placement", hint="write replicate, shard(DIM) or partial(sum)")
        if not parser.parse_optional_punctuation("("):
            return Partial()
        found = Partial(parser.parse_identifier().lower())
        parser.parse_punctuation(")")
        return found

    return tuple(parse_list(parser, placement))


def describe(placements: Placements) -> str:
    return f"[{', '.join(map(str, placements))}]"


def splitting_axes(placements: Placements, dim: int) -> tuple[int, ...]:
    """The mesh axes that split `dim`, outermost first."""
    shard = Shard(dim)
    return tuple(axis for axis, placement in enumerate(placements) if placement is shard)


@dataclass(frozen=True, eq=False, repr=False)
class TensorDistAttr(_InternedAttr):
    """`#dist.placements<#mesh, [shard(0), replicate]>`: a mesh, and a placement for each of its axes."""

    name = "dist.placements"

    mesh: Mesh
    placements: Placements

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", tuple(self.placements))
        if len(self.placements) != self.mesh.ndim:
            raise PirError(
                f"{len(self.placements)} placements for a mesh of rank {self.mesh.ndim}",
                hint=f"give one placement for each axis: {', '.join(self.mesh.names)}",
            )

    @property
    def parameters(self) -> tuple[Attribute, ...]:
        return MeshAttr(self.mesh), ArrayAttr(self.placements)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parameters_of(parser):
            mesh = parse_mesh(parser)
            parser.parse_punctuation(",")
            return TensorDistAttr(mesh, parse_placements(parser)).parameters

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{inline_mesh(self.mesh)}, {describe(self.placements)}>")

    @staticmethod
    def replicated(mesh: Mesh) -> TensorDistAttr:
        return TensorDistAttr(mesh, (REPLICATE,) * mesh.ndim)

    @staticmethod
    def from_dims_mapping(
        mesh: Mesh, dims_mapping: Sequence[int], partial_status: Mapping[int, str] | None = None
    ) -> TensorDistAttr:
        placements: list[Placement] = [REPLICATE] * mesh.ndim
        claims: list[tuple[int, Placement]] = [(a, Shard(dim)) for dim, a in enumerate(dims_mapping) if a != -1]
        claims += [(axis, Partial(kind)) for axis, kind in (partial_status or {}).items()]
        for axis, placement in claims:
            require(0 <= axis < mesh.ndim, f"mesh axis {axis} is out of range for a mesh of rank {mesh.ndim}")
            require(placements[axis] is REPLICATE, f"mesh axis {axis} is both {placements[axis]} and {placement}")
            placements[axis] = placement
        return TensorDistAttr(mesh, tuple(placements))

    def dims_mapping(self, ndim: int) -> list[int]:
        mapping = [-1] * ndim
        for axis, placement in enumerate(self.for_rank(ndim).placements):
            if isinstance(placement, Shard):
                if mapping[placement.dim] != -1:
                    first, second = self.mesh.names[mapping[placement.dim]], self.mesh.names[axis]
                    raise PirError(
                        f"dims_mapping cannot say that dimension {placement.dim} is split by both "
                        f"'{first}' and '{second}'",
                        hint="lower the program with --dist-to-dense first, or keep it as .mlir",
                    )
                mapping[placement.dim] = axis
        return mapping

    @cached_property
    def partial_status(self) -> dict[int, str]:
        return {axis: p.reduce_type for axis, p in enumerate(self.placements) if isinstance(p, Partial)}

    @cached_property
    def is_split(self) -> bool:
        return any(ways > 1 and isinstance(p, Shard) for ways, p in zip(self.mesh.shape, self.placements))

    @cached_property
    def is_open(self) -> bool:
        return OPEN in self.placements

    def closed_like(self, other: TensorDistAttr | None) -> TensorDistAttr:
        """Each open axis is split as in `other`, or else replicated."""
        if not self.is_open:
            return self
        if other is None or other.mesh.shape != self.mesh.shape:
            other = TensorDistAttr.replicated(self.mesh)
        placements: list[Placement] = []
        for own, others in zip(self.placements, other.placements):
            if own is not OPEN:
                placements.append(own)
            elif isinstance(others, Shard):
                placements.append(others)
            else:
                placements.append(REPLICATE)
        return TensorDistAttr(self.mesh, tuple(placements))

    @cached_property
    def reduced(self) -> TensorDistAttr:
        """The same shards, with every partial axis replicated."""
        return TensorDistAttr(self.mesh, tuple(REPLICATE if isinstance(p, Partial) else p for p in self.placements))

    def for_rank(self, ndim: int) -> TensorDistAttr:
        """Checks the shard dimensions against a tensor's rank, and counts negative ones from its end."""
        for placement in self.placements:
            if isinstance(placement, Shard) and not -ndim <= placement.dim < ndim:
                raise PirError(
                    f"shard dimension {placement.dim} is out of range for a tensor of rank {ndim}",
                    hint=f"use a dimension from {-ndim} to {ndim - 1}" if ndim else "a scalar cannot be sharded",
                )
        placements = tuple(Shard(p.dim % ndim) if isinstance(p, Shard) else p for p in self.placements)
        return TensorDistAttr(self.mesh, placements)

    def with_axis(self, axis: int, placement: Placement) -> TensorDistAttr:
        return TensorDistAttr(self.mesh, (*self.placements[:axis], placement, *self.placements[axis + 1 :]))

    def __repr__(self) -> str:
        return f"{describe(self.placements)} on {self.mesh}"

    __str__ = __repr__


def to_dim_map(placements: Sequence[Placement], tensor_dims: int) -> tuple[list[int], dict[int, str]]:
    """As in Paddle: the mesh axis that splits each dimension, or -1, and the reduce type of each partial axis."""
    dist = TensorDistAttr(Mesh.unnamed([1] * len(placements), [0]), tuple(placements))
    return dist.dims_mapping(tensor_dims), dict(dist.partial_status)


def to_placements(
    dim_map: Sequence[int], mesh: Mesh, partial_idx: Iterable[int] | Mapping[int, str] = ()
) -> list[Placement]:
    """The reverse. Axes that are only listed are partial sums."""
    partial = dict(partial_idx) if isinstance(partial_idx, Mapping) else dict.fromkeys(partial_idx, "sum")
    return list(TensorDistAttr.from_dims_mapping(mesh, dim_map, cast("dict[int, str]", partial)).placements)


@dataclass(frozen=True, eq=False)
class OpDistAttr(Interned):
    """Where an op runs, what it needs of each operand, and what it yields.

    A list has an entry for each member, and a null has None. With no entries, only the mesh is known.
    """

    mesh: Mesh
    operands: tuple[TensorDistAttr | None, ...] = ()
    results: tuple[TensorDistAttr | None, ...] = ()
    chunk_id: int = -1

    @property
    def is_complete(self) -> bool:
        return bool(self.operands or self.results)
