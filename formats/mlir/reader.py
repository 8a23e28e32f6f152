"""Reads `.mlir`. xDSL's parser does the work; lines in our own short form take a cached path around it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import FusedLoc, LocationAttr, ModuleOp, NoneAttr, StringAttr, UnknownLoc
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer

from ...core.diagnostics import PirError, Position, nearest, position_in
from ...dialects.dist.tensors import Kind
from ...dialects.opdef.catalog import definition_named, known_definitions
from ...dialects.opdef.classes import class_for, op_class
from ...dialects.opdef.operation import ROLES, Op, location
from ...dialects.opdef.values import from_attribute, to_attribute
from ...dialects.pir.adoption import adopt, each_program
from ...dialects.pir.module import new_module
from ...dialects.pir.types import kind_from
from ...dialects.registry import new_context
from .sizes import RESULT_SIZES, restore_sizes

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_SHORT_FORM = re.compile(
    r"(?:(%[\w.]+(?:, %[\w.]+)*+) = )?(\w+\.\w+)\(([%\w., ]*+)\)(?: \{([^\n]*)\})?"
    r"(?: : ((?:[^\n{}()/ ]| (?!loc\())++))?(?: loc\(\"([^\"\\\n]*+)\":(\d{1,9}):(\d{1,9})\))?\n(?!\s*(?:[:({,]|loc))"
)
_ENTRY = re.compile(rf'\w+ = (?:{_STRING}|[^",\[\]<>{{}}()]|\[[^\[\]"]*+\]|<[^<>"]*+>)++')
_PLAIN_STRING = re.compile(r'(\w+) = "([^"\\]*)"')
_LOCATION_ALIAS = re.compile(r"^[ \t]*(#[\w.$-]+)[ \t]*=[ \t]*(?=loc\()", re.MULTILINE)
_ONLY_COMMENTS = re.compile(r"(?:\s|//[^\n]*+|[#!][\w.]+\s*=[^\n]*+)*+")


class _Lexer(MLIRLexer):
    # xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class _Reader(Parser):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(new_context(with_ops=False), "", file)
        self._parser_state = ParserState(_Lexer(Input(text, file)))
        self.text, self.file, self.filename = text, file, StringAttr(file)
        self.line, self.counted_to = 1, 0
        self.entries: dict[str, tuple[str, Attribute]] = {}
        self.type_lists: dict[str, list[Kind]] = {}
        # MLIR writes these last. For each, where its location begins.
        self.later_aliases: dict[str, int] = {}
        if "loc(" in text:
            self.later_aliases = {found[1]: found.end() for found in _LOCATION_ALIAS.finditer(text)}

    def _parse_location(self) -> LocationAttr:
        token = self._current_token
        if token.text in self.later_aliases and token.text not in self.attribute_aliases:
            # While it is read, it is not there for itself.
            start = self.later_aliases.pop(token.text)
            self._resume_from(start)
            found = self.parse_optional_location()
            self.later_aliases[token.text] = start
            self._resume_from(token.span.end)
            assert found is not None
            return found
        if self.parse_optional_keyword("fused"):
            metadata: Attribute = NoneAttr()
            if self.parse_optional_punctuation("<"):
                metadata = self.parse_attribute()
                self.parse_punctuation(">")
            locations = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return FusedLoc(tuple(locations), metadata)
        return super()._parse_location()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if "." in name and definition_named(name).is_known:
            return op_class(name)
        native = self.ctx.get_optional_op(name, dialect_stack=["builtin", *self._parser_state.dialect_stack])
        if native is not None:
            return native
        if f'"{name}"' not in self.text[self.counted_to : self.pos + 1]:
            hint = nearest(name, [known.name for known in known_definitions()])
            raise PirError(f"there is no op {name}", hint=f"{hint}; an unknown op needs the generic form")
        return op_class(name)

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        if isinstance(values[0], BlockArgument) and values[0].name_hint:
            # xDSL takes `_1` off the name, but a function's argument is fed by all of it.
            values[0]._name = name

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> SSAValue[Any]:
        if operand.operand_name not in self.ssa_values:
            self.raise_error(f"{operand.span.text} is used before its definition\nhint: define it first", operand.span)
        return super().resolve_operand(operand, type)

    def parse_operation(self) -> Operation:
        start = self.pos
        self.line += self.text.count("\n", self.counted_to, start)
        self.counted_to = start
        line, column = self.line, start - self.text.rfind("\n", 0, start)
        try:
            op = self._short_form(start) or self._any_form(start)
        except PirError as error:
            raise error.located(Position(self.file, line, column)) from None
        if isinstance(op.location, UnknownLoc):
            op.location = location(self.filename, line, column)
        return op

    def _any_form(self, start: int) -> Operation:
        self._resume_from(start)
        op = super().parse_operation()
        if op.successors:
            raise PirError("an op cannot branch to a block")
        op.attributes = dict(_canonical(*entry) for entry in op.attributes.items())
        return op

    def _short_form(self, start: int) -> Op | None:
        """Returns None for anything unusual, which the full parser then reads or reports."""
        found = _SHORT_FORM.match(self.text, start)
        if found is None:
            return None
        definition, known = definition_named(found[2]), self.ssa_values
        names = [name[1:] for name in found[1].split(", ")] if found[1] else []
        operands = [known.get(name[1:]) for name in found[3].split(", ")] if found[3] else []
        entries = _ENTRY.findall(found[4]) if found[4] else []
        if definition.has_regions or None in operands or ", ".join(entries) != (found[4] or ""):
            return None
        attributes = self._attributes(entries, found.start(4))
        types = self._types(found[5], found.start(5)) if found[5] else []
        if (
            attributes is None
            or types is None
            or not len(types) == len(names) == len({name for name in names if name not in known})
        ):
            return None
        op = class_for(definition).make([values[0] for values in operands if values], types, attributes)
        for name, result in zip(names, op.results):
            known[name] = (result,)
        if found[6] is not None:
            op.location = location(to_attribute(found[6]), int(found[7]), int(found[8]))
        self._resume_from(found.end())
        return op

    def _attributes(self, entries: Sequence[str], position: int) -> dict[str, Attribute] | None:
        attributes: dict[str, Attribute] = {}
        for entry in entries:
            if entry not in self.entries:
                plain = _PLAIN_STRING.fullmatch(entry)
                if plain:
                    self.entries[entry] = plain[1], to_attribute(plain[2])
                else:
                    self._resume_from(position + entry.index("=") + 1)
                    value = self.parse_attribute()
                    if self.pos != position + len(entry):
                        return None
                    self.entries[entry] = _canonical(entry.partition(" ")[0], value)
            name, attributes[name] = self.entries[entry]
            position += len(entry) + 2
        return attributes if len(attributes) == len(entries) else None

    def _types(self, text: str, position: int) -> list[Kind] | None:
        if text not in self.type_lists:
            self._resume_from(position)
            types = self.parse_comma_separated_list(self.Delimiter.NONE, self.parse_type)
            if self.pos < position + len(text):
                return None
            self.type_lists[text] = list(map(kind_from, types))
        return self.type_lists[text]


def _canonical(name: str, attribute: Attribute) -> tuple[str, Attribute]:
    if name == "op_role" and from_attribute(attribute) in range(len(ROLES)):
        return name, to_attribute(ROLES[int(from_attribute(attribute))])
    return name, to_attribute(attribute.data) if isinstance(attribute, StringAttr) else attribute


def read_mlir(text: str, file: str, keeps_function: bool = False) -> ModuleOp:
    """With `keeps_function`, a program that is one function stays so, unless that is `@main`."""
    reader: _Reader | None = None
    try:
        reader = _Reader(text, file)
        module = reader.parse_module()
    except ParseError as error:
        at_end = error.span.start >= len(text.rstrip())
        if at_end and _ONLY_COMMENTS.fullmatch(text):
            return new_module()
        message, _, hint = error.msg.partition("\nhint: ")
        if at_end:
            message, hint = f"the file ends too early: {message}", "it may be truncated"
        elif message == "Could not parse entire input!":
            message, hint = "expected an op or an alias", "pir-opt reads .mlir, Paddle's text and Paddle's JSON"
        at = position_in(file, text, min(error.span.start, len(text.rstrip())))
        raise PirError(message[0].lower() + message[1:], at, hint or None) from None
    except PirError as error:
        raise error.located(position_in(file, text, reader.pos if reader else 0)) from None
    except MemoryError:
        raise
    except Exception as error:
        # xDSL's attribute parsers raise many kinds of exception on bad text.
        message = "this nests too deeply" if isinstance(error, RecursionError) else f"cannot read this: {error}"
        raise PirError(message.partition("\n")[0], position_in(file, text, reader.pos if reader else 0)) from None
    if len(module.body.blocks) != 1:
        raise PirError("a module holds one block", Position(file, 1, 1))
    adopt(module, keeps_calls=True, keeps_function=keeps_function)
    if RESULT_SIZES in text:
        for program in each_program(module):
            restore_sizes(program)
    return module
