"""Takes in what xDSL's own parser, builders and passes leave: other dialects' ops, and a program in a function."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.ir import Block, Operation
from xdsl.printer import Printer

from ...core.diagnostics import PirError
from ..opdef.catalog import definition_named
from ..opdef.classes import class_for, op_class
from ..opdef.operation import Op, ops_of, set_ops, walk
from ..opdef.values import from_attribute
from .entries import MAIN, as_functions, entries_of, entry_names
from .functions import has_functions, inline_calls
from .module import clone_module, programs_of, specs_in


def adopt(module: ModuleOp, keeps_calls: bool = False, keeps_function: bool = False) -> None:
    """Afterwards every op is an `Op`. One of another dialect is also still an instance of its own class.

    Calls are inlined, and a function becomes the program. With `keeps_calls`, per-rank programs keep their calls, and
    several functions that are programs stay. With `keeps_function`, so does a single one that is not `@main`.
    """
    _adopt_block(module.body.block)
    if not has_functions(module):
        return
    if names := entry_names(module):
        if (keeps_calls and len(names) > 1) or (keeps_function and names != [MAIN]):
            return
        if len(names) > 1 and MAIN not in names:
            message = f"this module holds {len(names)} programs, and only passes take more than one"
            raise PirError(message, module.body.block.last_op, "name the one that is meant @main")
        (entry,) = entries_of(module, names if len(names) == 1 else [MAIN])
        set_ops(module.body.block, ops_of(entry.program.body.block))
    if not (keeps_calls and programs_of(module)):
        inline_calls(module)


def each_program(module: ModuleOp) -> Iterator[ModuleOp]:
    """The module itself, or else each of its functions as a program. What is done to those is done to the module."""
    if not entry_names(module):
        yield module
        return
    functions: list[Op] = []
    for entry in entries_of(module):
        adopt(entry.program, keeps_calls=True)
        yield entry.program
        functions += as_functions(entry)
    set_ops(module.body.block, functions)


def adopted(module: ModuleOp, keeps_calls: bool = False) -> ModuleOp:
    """For a function that must leave its argument as it is. It copies only a module that needs a change."""
    ops = list(walk(ops_of(module.body.block)))
    for op in ops:
        if isinstance(op, Op) and op.helpers:
            op.insert_helpers()
    is_ours = all(isinstance(op, Op) for op in ops)
    if not is_ours or (not keeps_calls and has_functions(module)):
        module = clone_module(module) if is_ours else module.clone()
        adopt(module, keeps_calls)
    return module


@cache
def _adopted_class(native: type[Operation]) -> type[Op]:
    def verify_(op: Op) -> None:
        # Its dialect does not know distributed types, which it has again lost by the end of lowering.
        if not any(spec and spec.dist for spec in specs_in([*op.operand_values, *op.results])):
            native.verify_(op)

    def print_(op: Op, printer: Printer) -> None:
        # xDSL's formats slice the operands, and need its own kind of tuple for that.
        op.operands = tuple(op.operand_values)
        native.print(op, printer)

    bases: Any = native, Op
    fields: dict[str, object] = {"definition": definition_named(native.name), "verify_": verify_}
    if native.print is not Operation.print:
        fields["print"] = print_
    return type(native.__name__, bases, fields)


def _adopt_op(op: Operation) -> Op:
    if op.successors:
        raise PirError("an op cannot branch to a block", op)
    if isinstance(op, UnregisteredOp):
        name = from_attribute(op.attributes.pop("op_name__"))
        return op_class(name).take_over(op)
    definition = definition_named(op.name)
    return (class_for(definition) if definition.is_known else _adopted_class(type(op))).take_over(op)


def _adopt_block(block: Block) -> None:
    for op in ops_of(block):
        if not isinstance(op, Op):
            op = _adopt_op(op)
        if op.helpers:
            op.insert_helpers()
        if op.properties and op.definition.is_known:
            op.attributes, op.properties = op.properties | op.attributes, {}
        for region in op.regions:
            for inner in region.blocks:
                _adopt_block(inner)
