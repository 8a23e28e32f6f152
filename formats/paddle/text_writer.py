"""Writes a program as Paddle prints it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import SSAValue

from ...core.diagnostics import PirError
from ...dialects.opdef.operation import Op, ops_of, spec_of
from ...dialects.pd_op import WhileOp
from ...dialects.pir import KeywordArgumentOp, NullOp
from .names import exported_attributes, exported_operands, nested_entries, paddle_name
from .syntax import annotation_text, type_text, value_text

_INDENT = "    "


def _attributes(op: Op, skip: str | None = None) -> str:
    parts: list[str] = []
    for name, (kind, value) in sorted(exported_attributes(op).items()):
        if kind == "op_dist":
            operands = list(nested_entries(value.operands, op.operand_values))
            operands += [(None, 0)] * (len(exported_operands(op)) - len(op.operand_values))
            parts.append(f"{name}:{annotation_text(value, operands, nested_entries(value.results, op.results))}")
        elif name != skip:
            parts.append(f"{name}:{value_text(kind, value)}")
    return f"{{{','.join(parts)}}}"


def _types(values: Iterable[SSAValue | None]) -> str:
    return ", ".join(type_text(value and spec_of(value)) for value in values)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[SSAValue | None, str] = {None: "<<NULL VALUE>>"}
        self.results = self.arguments = 0

    def ops(self, ops: Sequence[Op], indent: str) -> None:
        for op in ops:
            if not isinstance(op, NullOp | KeywordArgumentOp):
                try:
                    self.op(op, indent)
                except PirError as error:
                    raise error.located(op) from None

    def op(self, op: Op, indent: str) -> None:
        for result in op.results:
            self.names[result] = f"%{self.results}"
            self.results += 1
        head = f'{indent}({", ".join(self.names[result] for result in op.results)}) = "{paddle_name(op)}"'
        operands = exported_operands(op)
        names = [self.names[value] for value in operands]
        if not op.regions:
            signature = f"({_types(operands)}) -> {_types(op.results)}"
            self.lines.append(f"{head} ({', '.join(names)}) {_attributes(op)} : {signature}")
            return
        if isinstance(op, WhileOp):
            self.lines.append(f"{head} (cond={names[0]}, inputs={', '.join(names[1:])}) {{ ")
        else:
            self.lines.append(f"{head} ({', '.join(names)}) {_attributes(op)} -> {_types(op.results)} {{")
        for index, block in enumerate(block for region in op.regions for block in region.blocks):
            if index:
                self.lines.append(f"{indent}}} else {{")
            for argument in block.args:
                self.names[argument] = f"%arg_{self.arguments}"
                self.arguments += 1
            if block.args:
                self.lines.append(f"{indent}^" + ", ".join(f"{self.names[a]} {{}}" for a in block.args))
            self.ops(ops_of(block), indent + _INDENT)
        self.lines.append(f"{indent}}}")


def write_paddle_text(ops: Sequence[Op]) -> str:
    writer = _Writer()
    keywords = [op for op in ops if isinstance(op, KeywordArgumentOp)]
    writer.lines += ["{", f"{_INDENT}^kw:"] if keywords else ["{"]
    for op in keywords:
        writer.names[op.results[0]] = f"%kwarg_{op.attr('name')}"
        writer.lines.append(f"{_INDENT * 2}{writer.names[op.results[0]]} {_attributes(op, skip='name')}")
    writer.ops(ops, _INDENT)
    return "\n".join([*writer.lines, "}", ""])
