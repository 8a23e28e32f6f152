"""The text inside the angle brackets of this project's attributes and types."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ...core.diagnostics import PirError, require
from .mesh import MAX_RANKS, Mesh

MeshNamer = Callable[[Mesh], str]
T = TypeVar("T")


def quote(text: str) -> str:
    """An MLIR string literal."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    if not escaped.isprintable():
        escaped = "".join(
            c if c.isprintable() else "".join(f"\\{byte:02X}" for byte in c.encode(errors="replace")) for c in escaped
        )
    return f'"{escaped}"'


def bare_or_quoted(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quote(name)


def parse_list(parser: AttrParser, item: Callable[[], T]) -> list[T]:
    return parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item)


def parse_int(parser: AttrParser) -> int:
    return parser.parse_integer(allow_boolean=False)


def parse_name(parser: AttrParser) -> str:
    return parser.parse_identifier_or_str_literal()


def parse_key(parser: AttrParser, keyword: str) -> None:
    parser.parse_keyword(keyword)
    parser.parse_punctuation("=")


def parse_ranks(parser: AttrParser) -> list[int]:
    ranks: list[int] = []

    def run() -> None:
        first = last = parse_int(parser)
        if parser.parse_optional_keyword("to"):
            last = parse_int(parser)
        require(first <= last, f"the run from {first} to {last} goes backwards")
        require(len(ranks) + last - first < MAX_RANKS, f"more than {MAX_RANKS} ranks are listed")
        ranks.extend(range(first, last + 1))

    parse_list(parser, run)
    return ranks


def render_ranks(ranks: tuple[int, ...]) -> str:
    if len(ranks) > 8 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks))):
        return f"[{ranks[0]} to {ranks[-1]}]"
    return str(list(ranks))


def inline_mesh(mesh: Mesh) -> str:
    return f"#dist.mesh<{MeshAttr.render(mesh, inline_mesh)}>"


@contextmanager
def parameters_of(parser: AttrParser) -> Iterator[None]:
    """Reads the angle brackets, and makes an error between them the parser's."""
    start = parser.pos
    with parser.in_angle_brackets():
        try:
            yield
        except PirError as error:
            parser.raise_error(error.message + (f"\nhint: {error.hint}" if error.hint else ""), start, start)


class Wrapper(Data[T]):
    """An attribute that holds one value. A subclass gives the text between its angle brackets."""

    @classmethod
    def read(cls, parser: AttrParser) -> T:
        raise NotImplementedError

    @staticmethod
    def render(data: Any, name_mesh: MeshNamer) -> str:
        raise NotImplementedError

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parameters_of(parser):
            return cls.read(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.render(self.data, inline_mesh)}>")


@irdl_attr_definition
class MeshAttr(Wrapper[Mesh]):
    """`#dist.mesh<[dp = 2, mp = 2], ranks = [8, 9, 10, 11]>`. Without `ranks`, they count from 0."""

    name = "dist.mesh"

    @classmethod
    def read(cls, parser: AttrParser) -> Mesh:
        def axis() -> tuple[str, int]:
            name = parse_name(parser)
            parser.parse_punctuation("=")
            return name, parse_int(parser)

        axes = parse_list(parser, axis)
        require(len(dict(axes)) == len(axes), "the mesh repeats an axis name")
        if not parser.parse_optional_punctuation(","):
            return Mesh.of(dict(axes))
        parse_key(parser, "ranks")
        return Mesh.of(dict(axes), parse_ranks(parser))

    @staticmethod
    def render(data: Mesh, name_mesh: MeshNamer) -> str:
        axes = ", ".join(f"{bare_or_quoted(name)} = {size}" for name, size in zip(data.names, data.shape))
        from_zero = data.ranks == tuple(range(len(data.ranks)))
        return f"[{axes}]" if from_zero else f"[{axes}], ranks = {render_ranks(data.ranks)}"


def parse_mesh(parser: AttrParser) -> Mesh:
    attribute = parser.parse_attribute()
    if not isinstance(attribute, MeshAttr):
        raise PirError("expected a mesh", hint="write #dist.mesh<[dp = 2, mp = 4]>, or an alias of one")
    return attribute.data
