"""Takes in what xDSL's own parser, builders and passes leave: other dialects' ops, and a program in a function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp, UnregisteredOp
from xdsl.ir import Block, Operation

from ...core.diagnostics import PirError
from ..opdef.catalog import definition_named
from ..opdef.classes import class_for, op_class
from ..opdef.emit import Emitter
from ..opdef.operation import Op, kind_of, ops_of, replace_uses, walk
from ..opdef.values import from_attribute
from .functions import CALL, FUNCTION, body_of, has_functions, inline_calls, name_of_function
from .module import clone_module, programs_of, set_body, specs_in


def adopt(module: ModuleOp, keeps_calls: bool = False) -> None:
    """Afterwards every op is an `Op`. One of another dialect is also still an instance of its own class.

    Calls are inlined. Only per-rank programs can keep theirs.
    """
    _adopt_block(module.body.block)
    if has_functions(module) and not (keeps_calls and programs_of(module)):
        entry = _entry(ops_of(module.body.block))
        inline_calls(module, entry)
        if entry is not None:
            _as_program(entry, module.body.block)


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

    bases: Any = native, Op
    return type(native.__name__, bases, {"definition": definition_named(native.name), "verify_": verify_})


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


def _given_names(function: Op, key: str, count: int) -> list[str | None]:
    entries = function.get_attr_or_prop(key)
    names = [entry.data.get("pir.name") for entry in from_attribute(entries)] if entries else []
    return [name and from_attribute(name) for name in names] or [None] * count


def _entry(ops: Sequence[Op]) -> Op | None:
    """The function that is the program, where the module holds nothing but functions."""
    functions = [op for op in ops if op.name == FUNCTION]
    others = [op for op in ops if op.name != FUNCTION and not op.definition.is_isolated and op.name != "pir.schedule"]
    called = {name_of_function(op) for op in walk(ops) if op.name == CALL}
    roots = [op for op in functions if name_of_function(op) not in called]
    entries = [op for op in roots if name_of_function(op) == "main"] or roots
    is_unclear = bool(roots) and not called if others else len(entries) > 1
    if is_unclear:
        message = "a module with a function holds nothing else, but for the functions that it calls"
        raise PirError(message, (others or entries[1:])[0], "call each function, or name the outermost @main")
    if functions and not others and not entries:
        raise PirError(f"@{name_of_function(functions[0])} calls itself, and nothing else calls it", functions[0])
    return entries[0] if entries and not others else None


def _as_program(function: Op, block: Block) -> None:
    """The arguments become inputs, and the results outputs. `pir.name` on either gives its name."""
    body, ops, end = body_of(function)
    b, taken = Emitter().like(function), set[str]()
    # xDSL's own parser gives `%w_0` and `%w_1` one hint.
    hints = Counter(argument.name_hint for argument in body.args)
    for argument, name in zip(body.args, _given_names(function, "arg_attrs", len(body.args))):
        name = name or (hints[argument.name_hint] == 1 and argument.name_hint) or f"arg{argument.index}"
        if name in taken:
            raise PirError(f"two arguments are called '{name}'", function, 'name each: %x: T {pir.name = "x"}')
        taken.add(name)
        replace_uses(argument, b.raw("pd_op.data", [], [kind_of(argument)], {"name": name}).results[0])
    b.ops += ops
    names = _given_names(function, "res_attrs", len(end.operand_values))
    for index, (value, name) in enumerate(zip(end.operand_values, names)):
        b.like(end).raw("pir.shadow_output", [value], [], {"output_name": name or f"out{index or ''}"})
    end.discard()
    set_body(block, b.ops)
