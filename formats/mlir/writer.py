"""Writes `.mlir`: aliases first, then one line for each op."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Region, SSAValue, TypeAttribute

from ...dialects.dist.attributes import LayoutAttr, OpAttr
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import OPEN, Partial, Placement, Shard
from ...dialects.dist.syntax import MeshAttr, Wrapper, bare_or_quoted, inline_mesh, quote
from ...dialects.dist.tensors import DTYPES, Kind, Spec
from ...dialects.opdef.operation import Op, kind_of, ops_of
from ...dialects.opdef.values import from_attribute, to_attribute
from ...dialects.pir.functions import CALL, FUNCTION, RETURN, body_of, name_of_function
from ...dialects.pir.module import name_of
from ...dialects.pir.types import render_type
from .sizes import RESULT_SIZES, has_sizes_to_say, unsaid_sizes

_NOT_IN_NAMES = re.compile(r"[^\w.]|^(?=[\d.]|$)", re.ASCII)


def _letter(placement: Placement) -> str:
    if isinstance(placement, Partial):
        return "P" + placement.reduce_type.removeprefix("sum")
    if placement is OPEN:
        return "O"
    return f"S{placement.dim}" if isinstance(placement, Shard) else "R"


def _location_text(location: Any) -> str:
    if isinstance(location, builtin.FileLineColLoc):
        return f"{quote(location.filename.data)}:{location.line.data}:{location.column.data}"
    if isinstance(location, builtin.CallSiteLoc):
        return f"callsite({_location_text(location.callee)} at {_location_text(location.caller)})"
    if isinstance(location, builtin.NameLoc):
        if isinstance(location.location, builtin.NoneAttr):
            return quote(location.desc.data)
        return f"{quote(location.desc.data)}({_location_text(location.location)})"
    if isinstance(location, builtin.FusedLoc):
        parts: Any = location.locations
        metadata = "" if isinstance(location.metadata, builtin.NoneAttr) else f"<{location.metadata}>"
        return f"fused{metadata}[{', '.join(map(_location_text, parts))}]"
    return "unknown"


class _Writer:
    def __init__(self, debug_info: bool, generic: bool, says_sizes: bool) -> None:
        self.debug_info, self.generic = debug_info, generic
        self.says_sizes = says_sizes
        self.meshes: dict[Mesh, str] = {}
        self.aliases: dict[str, str] = {}
        self.alias_stems: Counter[str] = Counter()
        self.types: dict[Kind, str] = {}
        # The attributes go by their ids, so each entry keeps its own alive.
        self.entries: dict[tuple[str, int], tuple[str, Attribute]] = {}
        self.lines: list[str] = []
        self.names: dict[SSAValue, str] = {}
        self.taken: set[str] = set()
        self.count = 0

    def mesh_alias(self, mesh: Mesh) -> str:
        return self.meshes.setdefault(mesh, f"#mesh{len(self.meshes) or ''}")

    def mesh(self, mesh: Mesh) -> str:
        """LLVM keeps an unknown dialect's types as text, in which an alias would dangle. The generic form has none."""
        return inline_mesh(mesh) if self.generic else self.mesh_alias(mesh)

    def alias(self, stem: str, text: str, numbered: bool = False) -> str:
        if text not in self.aliases:
            count = self.alias_stems[stem]
            self.alias_stems[stem] += 1
            self.aliases[text] = f"{stem}{count}" if numbered else f"{stem}_{count}" if count else stem
        return self.aliases[text]

    def stem(self, spec: Spec) -> str:
        """A name that tells the type, as in `f32_8x16_S0_R`."""
        sizes, _, dtype = spec.shape_text.replace("complex", "c").rpartition("x")
        mesh = self.mesh_alias(spec.placed.mesh).removeprefix("#mesh")
        words = [dtype, sizes.replace("?", "n"), *map(_letter, spec.placed.placements), mesh and f"mesh{mesh}"]
        return re.sub(r"\W", "", "_".join(filter(None, words)))

    def type(self, kind: Kind) -> str:
        text = self.types.get(kind)
        if text is None:
            if isinstance(kind, tuple):
                members = [render_type(member, self.mesh) if self.generic else self.type(member) for member in kind]
                text = self.alias("!list", f"!pir.list<[{', '.join(members)}]>", numbered=True)
            else:
                text = render_type(kind, self.mesh)
                text = self.alias(f"!{self.stem(kind)}", text) if kind and kind.dist and kind.dtype in DTYPES else text
            self.types[kind] = text
        return text

    def attribute(self, attribute: Any) -> str:
        if isinstance(attribute, builtin.StringAttr):
            return quote(attribute.data)
        if isinstance(attribute, MeshAttr):
            return self.mesh(attribute.data)
        if isinstance(attribute, Wrapper) and not isinstance(attribute, TypeAttribute):
            text = f"#{attribute.name}<{attribute.render(attribute.data, self.mesh)}>"
            if isinstance(attribute, LayoutAttr):
                return self.alias(f"#{self.stem(attribute.data)}", text)
            return self.alias("#op", text, numbered=True) if isinstance(attribute, OpAttr) else text
        if isinstance(attribute, builtin.ArrayAttr):
            return f"[{', '.join(map(self.attribute, attribute.data))}]"
        if isinstance(attribute, builtin.IntegerAttr) and attribute.type == builtin.i64:
            return str(attribute.value.data)
        if isinstance(attribute, builtin.FloatAttr) and attribute.type == builtin.f64:
            value = attribute.value.data
            if math.isfinite(value):
                return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")
        # For a placement, `str` gives the short form that only stands inside a type.
        return Attribute.__str__(attribute)

    def attributes(self, attributes: dict[str, Attribute]) -> str:
        entries: list[str] = []
        for name in sorted(attributes):
            key = (name, id(attributes[name]))
            entry = self.entries.get(key)
            if entry is None:
                entry = self.entries[key] = (
                    f"{bare_or_quoted(name)} = {self.attribute(attributes[name])}",
                    attributes[name],
                )
            entries.append(entry[0])
        return f" {{{', '.join(entries)}}}" if entries else ""

    def define(self, values: Iterable[SSAValue], hint: str | None = None) -> str:
        defined: list[str] = []
        for value in values:
            name = hint and "%" + _NOT_IN_NAMES.sub("_", hint)
            if not name or name in self.taken:
                name = f"%{self.count}"
                self.count += 1
            else:
                self.taken.add(name)
            self.names[value] = name
            defined.append(name)
        return ", ".join(defined)

    def type_list(self, values: Iterable[SSAValue]) -> str:
        return ", ".join([self.type(kind_of(value)) for value in values])

    def attributes_of(self, op: Op) -> dict[str, Attribute]:
        if self.says_sizes and (sizes := unsaid_sizes(op)):
            return op.attributes | {RESULT_SIZES: to_attribute(sizes)}
        return op.attributes

    def op(self, op: Op, indent: str) -> None:
        definition = op.definition
        if op.name == FUNCTION and not self.generic:
            return self.function(op, indent)
        results = self.define(op.results, name_of(op) if definition.declares else None)
        head = f"{indent}{results} = " if results else indent
        operands = ", ".join([self.names[value] for value in op.operand_values])
        attributes, types = self.attributes(self.attributes_of(op)), self.type_list(op.results)
        if definition.is_known and not self.generic:
            self.lines.append(f"{head}{op.name}({operands}){attributes}" + (f" : {types}" if types else ""))
            self.regions(op, indent)
        elif op.name == CALL and not self.generic:
            signature = f"({self.type_list(op.operand_values)}) -> ({types})"
            self.lines.append(f"{head}{CALL} {op.properties['callee']}({operands}){attributes} : {signature}")
        elif op.name == RETURN and not self.generic:
            self.lines.append(
                f"{head}{RETURN}" + (f" {operands} : {self.type_list(op.operand_values)}" if operands else "")
            )
        else:
            properties = f" <{self.attributes(op.properties).lstrip()}>" if op.properties else ""
            self.lines.append(f'{head}"{op.name}"({operands}){properties}')
            self.regions(op, indent)
            types = types if len(op.results) == 1 else f"({types})"
            self.lines[-1] += f"{attributes} : ({self.type_list(op.operand_values)}) -> {types}"
        self.location(op)

    def location(self, op: Op) -> None:
        if self.debug_info and not isinstance(op.location, builtin.UnknownLoc):
            self.lines[-1] += f" loc({_location_text(op.location)})"

    def declared(self, values: Sequence[SSAValue], entries: Any) -> list[str]:
        """The types of a function's arguments or results, each with its attributes."""
        types = [self.type(kind_of(value)) for value in values]
        if entries is None:
            return types
        return [text + self.attributes(dict(entry.data)) for text, entry in zip(types, entries)]

    def function(self, op: Op, indent: str) -> None:
        (block, _, end), outer = body_of(op), (self.count, self.taken)
        self.count, self.taken = 0, set(self.taken)
        names = [self.define([argument], argument.name_hint or f"arg{argument.index}") for argument in block.args]
        types = self.declared(block.args, op.properties.get("arg_attrs"))
        head = [indent + FUNCTION]
        if visibility := op.properties.get("sym_visibility"):
            head.append(from_attribute(visibility))
        arguments = ", ".join(map("{}: {}".format, names, types))
        head.append(f"@{bare_or_quoted(name_of_function(op))}({arguments})")
        results = ", ".join(self.declared(end.operand_values, op.properties.get("res_attrs")))
        if len(end.operand_values) == 1 and "{" not in results and not visibility:
            head.append(f"-> {results}")
        elif results:
            head.append(f"-> ({results})")
        if op.attributes:
            head.append("attributes" + self.attributes(op.attributes))
        self.lines.append(" ".join([*head, "{"]))
        self.block(block, indent + "  ")
        self.lines.append(indent + "}")
        self.location(op)
        self.count, self.taken = outer

    def regions(self, op: Op, indent: str) -> None:
        if not op.regions:
            return
        outer = self.count, self.taken
        is_program = op.definition.is_isolated
        if is_program:
            self.count, self.taken = 0, set()
        for index, region in enumerate(op.regions):
            self.lines[-1] += ", {" if index else " ({"
            self.region(region, indent)
            self.lines.append(indent + "}")
        self.lines[-1] += ")"
        if is_program:
            self.count, self.taken = outer

    def region(self, region: Region, indent: str) -> None:
        for index, block in enumerate(region.blocks):
            if block.args or index:
                arguments = (f"{self.define([a])}: {self.type(kind_of(a))}" for a in block.args)
                self.lines.append(f"{indent}^bb{index}({', '.join(arguments)}):")
            self.block(block, indent + "  ")

    def block(self, block: Block, indent: str) -> None:
        for op in ops_of(block):
            self.op(op, indent)


def write_mlir(module: builtin.ModuleOp, debug_info: bool = False, generic: bool = False) -> str:
    writer = _Writer(debug_info, generic, has_sizes_to_say(module))
    writer.block(module.body.block, "")
    header = [f"{name} = {inline_mesh(mesh)}" for mesh, name in writer.meshes.items()]
    header += [f"{name} = {text}" for text, name in writer.aliases.items()]
    if header:
        header.append("")
    return "\n".join([*header, *writer.lines, ""])
