"""Reads the text that Paddle prints for a program, one op on each line."""

from __future__ import annotations

import re
from typing import Any

from xdsl.dialects.builtin import LocationAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError, Position, require
from ...dialects.dist.tensors import Kind
from ...dialects.opdef.catalog import definition_named
from ...dialects.opdef.operation import Op, kind_of, kinds_of, location, set_ops, spec_of
from ...dialects.opdef.schema import OpSchema
from ...dialects.opdef.values import to_attribute
from ...dialects.pd_op import ExpOp, LogOp, SetValueWithTensorInplaceOp, WhileOp
from ...dialects.pir.module import new_module
from ...dialects.pir.verify import MAX_NESTING
from .names import imported, make_op, null_op, our_definition
from .syntax import parse_attributes, parse_types

OP_LINE = re.compile(r'\s*\(([^()"]*)\)\s*=\s*"([\w.]+)"\s*(?:\[id:\d+\]\s*)?\(([^()]*)\)\s*')
_SIGNATURE = re.compile(r"\}\s*:\s*\(")
_ARGUMENT = re.compile(r"\s*(%[^\s,]+)\s*(?:\{(.*)\})?\s*")
_NULL = "<<NULL VALUE>>"
_TRUNCATED = "the file may be truncated"


def find_programs(lines: list[str]) -> list[tuple[int, int]]:
    """The index of each program's first line and of its closing brace. Log lines may stand around programs."""
    spans: list[tuple[int, int]] = []
    start, depth = 0, 0
    for index, line in enumerate(lines):
        if not depth:
            if not line.lstrip().startswith("^kw:") and not OP_LINE.match(line):
                continue
            start, depth = index, 1
        if line[-1:] not in ">]":
            stripped = line.strip()
            depth += stripped.endswith("{") - stripped.startswith("}")
            if not depth:
                spans.append((start, index))
    return [*spans, (start, len(lines))] if depth else spans


@bounded_cache
def _attributes(definition: OpSchema, text: str) -> dict[str, Attribute]:
    return {name: imported(definition, name, value) for name, value in parse_attributes(text)}


@bounded_cache
def _signature(text: str) -> tuple[list[Kind], list[Kind]]:
    operands, arrow, results = text.partition("->")
    if not arrow or not operands.rstrip().endswith(")"):
        raise PirError("the op's types are incomplete", hint=_TRUNCATED)
    return parse_types(operands.rstrip()[:-1]), parse_types(results)


def _attribute_dict(definition: OpSchema, text: str) -> dict[str, Attribute]:
    """Names differ from op to op. With them taken out, the rest of the text repeats, and is read once."""
    names: dict[str, Attribute] = {}
    for key in ("struct_name", definition.declares):
        start = text.find(f',{key}:"') if key else -1
        end = text.find('"', start + len(key or "") + 3)
        if key and start >= 0 and end >= 0 and text[end + 1 : end + 2] in ("", ","):
            names[key] = to_attribute(text[start + len(key) + 3 : end])
            text = text[:start] + text[end + 1 :]
    return _attributes(definition, text) | names


class _Reader:
    def __init__(self, lines: list[str], file: str, start: int, end: int) -> None:
        self.lines, self.filename, self.index, self.end = lines, StringAttr(file), start - 1, end
        self.values: dict[str, SSAValue] = {}
        self.keywords: dict[str, tuple[dict[str, Attribute], Any]] = {}
        self.keyword_ops: list[Op] = []

    def next_line(self) -> str:
        while True:
            self.index += 1
            if self.index >= len(self.lines):
                self.index = max((i for i, line in enumerate(self.lines) if line.strip()), default=0)
                raise PirError("the program has no closing brace", hint=_TRUNCATED)
            if self.lines[self.index].strip():
                return self.lines[self.index]

    def column(self) -> int:
        line = self.lines[self.index]
        return len(line) - len(line.lstrip()) + 1

    def block(self, block: Block, depth: int) -> list[Op]:
        """Reads ops up to the line that closes the block."""
        require(depth <= MAX_NESTING, f"regions nest more than {MAX_NESTING} deep")
        ops: list[Op] = []
        while True:
            line = self.next_line()
            found = OP_LINE.match(line)
            if found:
                self.op(found, line, ops, depth)
            elif line.lstrip().startswith("}"):
                return ops
            else:
                self.arguments(line.strip(), block)

    def arguments(self, line: str, block: Block) -> None:
        if line.startswith("^") and not line.startswith("^kw:"):
            names = re.findall(r"%\w+", line)
            require(len(names) == len(block.args), f"the region has {len(block.args)} arguments, not {len(names)}")
            self.values.update(zip(names, block.args))
        elif line != "^kw:":
            found = _ARGUMENT.fullmatch(line.removeprefix("^kw:"))
            if not found or not found[1].startswith("%kwarg_"):
                raise PirError('expected an op, as in (%0) = "pd_op.data" () {...} : () -> tensor<...>')
            attributes = _attributes(definition_named("pir.keyword_argument"), found[2] or "")
            self.keywords[found[1]] = attributes, location(self.filename, self.index + 1, self.column())

    def operand(self, name: str, kind: Kind, ops: list[Op], at: LocationAttr) -> SSAValue:
        """An operand that no op defines."""
        if name == _NULL:
            ops.append(null_op(at))
            return ops[-1].results[0]
        if name not in self.keywords:
            raise PirError(f"{name} is used before its definition", hint="define it first")
        # The text gives a keyword argument's type only where it is used.
        attributes, at = self.keywords[name]
        attributes = attributes | {"name": to_attribute(name.removeprefix("%kwarg_"))}
        self.keyword_ops.append(make_op(definition_named("pir.keyword_argument"), [], [kind], attributes, at))
        self.values[name] = self.keyword_ops[-1].results[0]
        return self.values[name]

    def op(self, found: re.Match[str], line: str, ops: list[Op], depth: int) -> None:
        definition, rest = _definition(found[2]), line[found.end() :].rstrip()
        at = location(self.filename, self.index + 1, found.start(1))
        names = list(map(str.strip, found[3].split(","))) if found[3].strip() else []
        if rest.endswith("{"):
            op = self.op_with_regions(definition, names, rest[:-1].strip(), ops, at, depth)
        else:
            split = rest.rfind("} : (")
            signature = _SIGNATURE.match(rest, split) if split >= 0 else _SIGNATURE.search(rest)
            if not signature or not rest.startswith("{"):
                raise PirError("the op is incomplete: expected {attributes} : (types) -> types", hint=_TRUNCATED)
            kinds, types = _signature(rest[signature.end() :])
            if len(kinds) != len(names):
                raise PirError(f"{len(names)} operands have {len(kinds)} types")
            operands = [self.values.get(n) or self.operand(n, kind, ops, at) for n, kind in zip(names, kinds)]
            for name, value, kind in zip(names, operands, kinds) if kinds_of(operands) != tuple(kinds) else ():
                if spec_of(value) != kind and not _is_quirk(value):
                    raise PirError(f"{name} is used as {kind}, but it is defined as {spec_of(value)}")
            op = make_op(definition, operands, types, _attribute_dict(definition, rest[1 : signature.start()]), at)
        results = found[1].replace(",", " ").split()
        if len(results) != len(op.results):
            raise PirError(f"{len(results)} results have {len(op.results)} types")
        for name, result in zip(results, op.results):
            if name in self.values:
                raise PirError(f"{name} is defined twice")
            self.values[name] = result
        ops.append(op)

    def op_with_regions(
        self, definition: OpSchema, names: list[str], rest: str, ops: list[Op], at: LocationAttr, depth: int
    ) -> Op:
        operands = [self.values.get(n := name.rpartition("=")[2]) or self.operand(n, None, ops, at) for name in names]
        attributes, _, results = rest.rpartition("->") if "->" in rest else (rest, "", "")
        is_loop = definition is WhileOp.definition
        carried = [value.type for value in operands[1:]] if is_loop else []
        types = list(map(kind_of, operands[1:])) if is_loop else parse_types(results)
        attributes = attributes[: attributes.rfind("}")].removeprefix("{") if "}" in attributes else ""
        op = make_op(definition, operands, types, _attribute_dict(definition, attributes), at)
        while True:
            block = Block(arg_types=carried)
            set_ops(block, self.block(block, depth + 1))
            op.add_region(Region(block))
            if not self.lines[self.index].rstrip().endswith("{"):
                return op


_definition = bounded_cache(our_definition)


def _is_quirk(value: SSAValue) -> bool:
    return isinstance(value.owner, SetValueWithTensorInplaceOp | ExpOp | LogOp)


def read_paddle_text(text: str, file: str, program: int | None = None) -> ModuleOp:
    """`program` counts from 1, and picks one of several in a log."""
    lines = text.split("\n")
    spans = find_programs(lines)
    if not spans:
        return new_module()
    if (program is None and len(spans) > 1) or not 1 <= (1 if program is None else program) <= len(spans):
        listing = "".join(
            f"\n  {number}: lines {start + 1} to {end}" for number, (start, end) in enumerate(spans[:20], 1)
        )
        at = Position(file, spans[-1][0] + 1, 1)
        raise PirError(f"the file holds {len(spans)} programs:{listing}", at, "pick one with --program N")
    reader = _Reader(lines, file, *spans[(program or 1) - 1])
    try:
        ops = reader.block(Block(), 0)
    except PirError as error:
        raise error.located(Position(file, reader.index + 1, reader.column())) from None
    order = {name.removeprefix("%kwarg_"): index for index, name in enumerate(reader.keywords)}
    return new_module([*sorted(reader.keyword_ops, key=lambda op: order[op.attr("name")]), *ops])
