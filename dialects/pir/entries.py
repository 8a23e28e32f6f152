"""A function that is a program: how it is taken out of its module, and how it is put back.

Its arguments are inputs, and its results outputs. Once it is lowered, each of its per-rank programs is a function,
with the attributes of the `pir.program`. All but the first name that one in `pir.part_of`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ...core.diagnostics import PirError
from ..dist.tensors import Spec
from ..opdef.buffers import buffer_uses
from ..opdef.emit import Emitter
from ..opdef.operation import Op, kind_of, ops_of, replace_uses, set_ops, spec_of
from ..opdef.values import from_attribute, to_attribute
from . import ProgramOp
from .functions import FUNCTION, body_of, called_by, name_of_function
from .module import body_ops, clone_op, holder, inside, name_of, new_module, programs_of, set_body

MAIN = "main"
_NAME = "pir.name"
_PART_OF = "pir.part_of"
_SCALARS = {"i1": "bool", "i32": "int32", "i64": "int64", "index": "int64"}
# The attributes of a `pir.program`.
_OF_A_PROGRAM = ("ranks", "jobs", "rings", "avg", "weight")


class Entry(NamedTuple):
    # The function as it was, or the first of its parts.
    function: Op
    program: ModuleOp
    inputs: list[str]
    outputs: list[str]


def _entry_name(function: Op) -> str:
    whole = function.attributes.get(_PART_OF)
    if isinstance(whole, SymbolRefAttr):
        return whole.string_value()
    return name_of_function(function)


def _is_private(function: Op) -> bool:
    return function.properties.get("sym_visibility") == to_attribute("private")


def entry_names(module: ModuleOp) -> list[str]:
    """The functions that are programs. There are none in a module that holds other ops."""
    first = module.body.block.first_op
    if first is None or first.name != FUNCTION:
        return []
    functions = ops_of(module.body.block)
    if any(op.name != FUNCTION for op in functions):
        return []
    for name, count in Counter(map(name_of_function, functions)).items():
        if count > 1:
            raise PirError(
                f"two functions are called @{name}", [f for f in functions if name_of_function(f) == name][1]
            )
    called = called_by(functions)
    roots = [op for op in functions if name_of_function(op) not in called]
    if not roots:
        raise PirError(f"@{name_of_function(functions[0])} calls itself, and nothing else calls it", functions[0])
    if set(map(_entry_name, roots)) == {MAIN}:
        return [MAIN]
    return list(dict.fromkeys(_entry_name(op) for op in functions if op in roots or not _is_private(op)))


def _attributes_of_each(function: Op, key: str, count: int) -> list[dict[str, Attribute]]:
    entries = function.get_attr_or_prop(key)
    if entries is None:
        return [{} for _ in range(count)]
    return [dict(entry.data) for entry in from_attribute(entries)]


def _output_name(index: int) -> str:
    return f"out{index or ''}"


def _input(b: Emitter, argument: SSAValue, attributes: Mapping[str, object]) -> SSAValue:
    """A scalar, such as the condition of an `scf.if`, is fed as a tensor."""
    dtype = _SCALARS.get(str(argument.type))
    if dtype is None:
        return b.raw("pd_op.data", [], [kind_of(argument)], attributes).results[0]
    tensor = b.raw("pd_op.data", [], [Spec((), dtype)], attributes).results[0]
    return b.raw("tensor.extract", [tensor], [kind_of(argument)]).results[0]


def _as_ops(function: Op, inputs: list[str], outputs: list[str]) -> list[Op]:
    """The function is used up. Its names are added to the two lists."""
    body, ops, end = body_of(function)
    b = Emitter().like(function)
    taken: set[str] = set()
    # xDSL's own parser gives `%w_0` and `%w_1` one hint.
    hints = Counter(argument.name_hint for argument in body.args)
    for argument, attributes in zip(body.args, _attributes_of_each(function, "arg_attrs", len(body.args))):
        name = f"arg{argument.index}"
        if argument.name_hint and hints[argument.name_hint] == 1:
            name = argument.name_hint
        name = from_attribute(attributes.pop(_NAME, to_attribute(name)))
        if name in taken:
            raise PirError(f"two arguments are called '{name}'", function, 'name each: %x: T {pir.name = "x"}')
        taken.add(name)
        inputs.append(name)
        replace_uses(argument, _input(b, argument, attributes | {"name": name}))
    block = Block()
    set_ops(block, ops)
    b.ops += body_ops(block)
    published = {name_of(op): op.operand_values[0] for op in ops if op.definition.publishes}
    results = zip(end.operand_values, _attributes_of_each(function, "res_attrs", len(end.operand_values)))
    for index, (value, attributes) in enumerate(results):
        name = from_attribute(attributes.pop(_NAME, to_attribute(_output_name(index))))
        outputs.append(name)
        if published.get(name) is not value:
            b.like(end).raw("pir.shadow_output", [value], [], attributes | {"output_name": name})
    end.discard()
    set_body(block, b.ops)
    return ops_of(block)


def _callees(ops: Sequence[Op], functions: Mapping[str, Op]) -> list[Op]:
    """Copies of the module's functions that the ops need."""
    found: dict[str, Op] = {}
    pending = sorted(called_by(ops))
    while pending:
        name = pending.pop()
        if name in functions and name not in found:
            found[name] = clone_op(functions[name], {})
            pending += sorted(called_by([found[name]]))
    return list(found.values())


def entries_of(module: ModuleOp, names: Sequence[str] = ()) -> list[Entry]:
    """By default all. The module stays as it is."""
    functions = {name_of_function(op): op for op in ops_of(module.body.block)}
    entries: list[Entry] = []
    for name in names or entry_names(module):
        parts = [op for op in functions.values() if _entry_name(op) == name]
        inputs: list[str] = []
        outputs: list[str] = []
        top: list[Op] = []
        for part in parts:
            ops = _as_ops(clone_op(part, {}), inputs, outputs)
            ops += _callees(ops, functions)
            if "ranks" in part.attributes:
                ops = [holder(ProgramOp, ops, **{key: part.attributes.get(key) for key in _OF_A_PROGRAM})]
                ops[0].location = part.location
            top += ops
        entries.append(Entry(parts[0], new_module(top), list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs))))
    return entries


def _kept_attributes(op: Op, value: SSAValue, name_is_implied: bool) -> DictionaryAttr:
    """Those of an input or an output that its type does not say."""
    attributes = dict(op.attributes)
    name = attributes.pop(op.definition.declares or op.definition.publishes or "")
    if not name_is_implied:
        attributes[_NAME] = name
    if spec_of(value).dist is not None:
        attributes.pop("op_dist_attr", None)
    if op.role == "forward":
        attributes.pop("op_role", None)
    return DictionaryAttr(attributes)


def _as_function(entry: Entry, program: Block, name: str, attributes: Mapping[str, Attribute]) -> Op:
    ops = ops_of(program)
    feeds = {name_of(op): op for op in reversed(ops) if op.name == "pd_op.data"}
    published = {name_of(op): op for op in ops if op.name == "pir.shadow_output"}
    inputs = [feeds[name] for name in entry.inputs if name in feeds]
    outputs = [published[name] for name in entry.outputs if name in published]
    block = Block(arg_types=[op.results[0].type for op in inputs])
    each: dict[str, list[DictionaryAttr]] = {"arg_attrs": [], "res_attrs": []}
    for op, argument in zip(inputs, block.args):
        is_plain = name_of(op).isascii() and name_of(op).isidentifier()
        if is_plain:
            argument._name = name_of(op)
        each["arg_attrs"].append(_kept_attributes(op, argument, is_plain))
        replace_uses(op.results[0], argument)
    gone = set(inputs)
    returned = [op.operand_values[0] for op in outputs]
    for index, (op, value) in enumerate(zip(outputs, returned)):
        each["res_attrs"].append(_kept_attributes(op, value, name_of(op) == _output_name(index)))
        # An output stays where its place matters.
        if "job" not in op.attributes and not buffer_uses(value).writers:
            gone.add(op)
            op.discard()
    _, _, end = body_of(entry.function)
    set_ops(block, [*(op for op in ops if op not in gone), end.make(returned, [], {}, end.location)])
    function = entry.function.make([], [], dict(attributes), entry.function.location)
    types: Any = ([value.type for value in values] for values in (block.args, returned))
    function.properties = {"sym_name": to_attribute(name), "function_type": FunctionType.from_lists(*types)}
    function.properties |= {key: ArrayAttr(own) for key, own in each.items() if any(one.data for one in own)}
    if visibility := entry.function.properties.get("sym_visibility"):
        function.properties["sym_visibility"] = visibility
    function.add_region(Region(block))
    return function


def as_functions(entry: Entry) -> list[Op]:
    """The program is used up. Inputs and outputs that passes have added are ops of the body."""
    name = _entry_name(entry.function)
    own = {key: value for key, value in entry.function.attributes.items() if key not in (*_OF_A_PROGRAM, _PART_OF)}
    programs = programs_of(entry.program)
    if not programs:
        return [_as_function(entry, entry.program.body.block, name, own)]
    functions = [_as_function(entry, inside(programs[0]), name, own | programs[0].attributes)]
    for number, program in enumerate(programs[1:], 1):
        attributes = own | program.attributes | {_PART_OF: SymbolRefAttr(name)}
        functions.append(_as_function(entry, inside(program), f"{name}.{number}", attributes))
    return functions
