"""The xDSL class of each op, made from its definition on first use, and the inference behind its constructor."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Self, cast

from xdsl import irdl
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ...core.diagnostics import PirError, require
from ...core.sizes import Size, bounds
from ..dist.attributes import DistTensorType
from ..dist.placement import TensorDistAttr
from ..dist.tensors import Kind, Spec
from ..dist.tiles import Offset
from ..pir.types import kind_from
from .calls import attribute_value, constant_of, inferred_results, setting_from, verify_op
from .catalog import definition_named, known_definitions
from .operation import NO_LOCATION, Op, kind_of, plain_of, spec_of
from .schema import Attr, Call, NotConstant, OpSchema, Port
from .traits import traits_of
from .values import to_attribute

Operand = SSAValue | Operation
ResultTypes = Sequence[Kind | Attribute]
Attributes = Mapping[str, object]
# An operand: a value or the op that yields it, a Python list for a list, numbers for a setting, None for a null.
Argument = Operand | Sequence[Operand] | Sequence[int | Offset] | float | None
# Makes an op from its name, operands, result kinds and attributes.
Maker = Callable[[str, Sequence[SSAValue], Sequence[Kind], Mapping[str, object]], Op]


class DefinedOp(Op):
    """Prints as `%c = pd_op.add(%a, %b) {attributes} : result types`, followed by any regions."""

    def __init__(
        self,
        *operands: Any,
        results: ResultTypes | None = None,
        attributes: Attributes | None = None,
        **named: object,
    ) -> None:
        """Takes operands and attributes by their names. Result types are inferred, unless `results` gives them."""
        helpers: list[Op] = []

        def make(name: str, values: Sequence[SSAValue], kinds: Sequence[Kind], attrs: Mapping[str, object]) -> Op:
            helpers.append(op_class(name).make(values, kinds, as_attributes(attrs)))
            return helpers[-1]

        kinds = None if results is None else [kind_from(r) if isinstance(r, Attribute) else r for r in results]
        if self.definition.is_reshard and kinds is None:
            operands, kinds = _reshard_arguments(
                *operands, **{key: named.pop(key) for key in ("x", "to") if key in named}
            )
        values, kinds, attrs = resolve(self.definition, operands, {**(attributes or {}), **named}, kinds, make)
        self.link(values, kinds, as_attributes(attrs), NO_LOCATION)
        self.helpers = helpers

    @classmethod
    def get_irdl_definition(cls) -> irdl.OpDef:
        return _irdl_definition(cls)

    @classmethod
    def build(cls, *, operands: Any = None, result_types: Any = None, **others: Any) -> Self:
        def flat(groups: Any) -> list[Any]:
            return [one for group in groups or () for one in (group if isinstance(group, Sequence) else [group])]

        given = {key: value for key, value in others.items() if value is not None}
        return cls.create(operands=list(map(SSAValue.get, flat(operands))), result_types=flat(result_types), **given)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def operand() -> SSAValue:
            name = parser.parse_unresolved_operand()
            values = parser.ssa_values.get(name.operand_name, ())
            if name.index >= len(values):
                parser.raise_error(f"{name.span.text} is used before its definition", name.span)
            return values[name.index]

        operands = parser.parse_comma_separated_list(parser.Delimiter.PAREN, operand)
        attributes = parser.parse_optional_attr_dict()
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        regions = parser.parse_region_list() if cls.definition.has_regions else []
        return cls.create(operands=operands, result_types=types, attributes=attributes, regions=regions)

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        printer.print_op_attributes(self.attributes)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        printer.print_regions(self.regions)

    def verify_(self) -> None:
        try:
            verify_op(self)
        except PirError as error:
            raise VerifyException(error.message) from None


def _reshard_arguments(
    x: SSAValue | Operation, to: TensorDistAttr | DistTensorType
) -> tuple[tuple[SSAValue], list[Kind]]:
    value = SSAValue.get(x)
    return (value,), [spec_of(value).with_dist(to) if isinstance(to, TensorDistAttr) else to.data]


def as_attributes(values: Mapping[str, object]) -> dict[str, Attribute]:
    return {name: to_attribute(value) for name, value in values.items() if value is not None}


def resolve(
    definition: OpSchema,
    operands: Sequence[Argument],
    named: dict[str, Any],
    results: Sequence[Kind] | None,
    make: Maker,
) -> tuple[list[SSAValue], Sequence[Kind], dict[str, object]]:
    """The operands, result kinds and attributes for Python arguments. `make` makes the ops that operands need."""
    name, ports = definition.name, definition.operands
    require(definition.is_known, f"there is no op {name}")
    require(definition.variadic or len(operands) <= len(ports), f"{name} takes {len(ports)} operands")
    inputs = list(map(_as_values, [*operands, *(named.pop(port.name, None) for port in ports[len(operands) :])]))
    if definition.variadic:
        inputs = [value for group in inputs for value in (group if isinstance(group, list) else [group])]
    try:
        declared = {key: attribute_value(key, attr, named.get(key)) for key, attr in definition.attrs.items()}
        if results is None:
            results = _infer(definition, inputs, declared)
    except PirError as error:
        raise PirError(f"{name}: {error.message}", error.position, error.hint) from None
    named.update((key, declared[key]) for key in declared if named.get(key) is not None)
    if definition.variadic:
        return inputs, results, named
    return [as_operand(port, value, make) for port, value in zip(ports, inputs)], results, named


def _as_values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return list(map(_as_values, argument))
    return SSAValue.get(argument) if Operation in type(argument).__mro__ else argument


def _flat(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list | range) else (value,)


def _infer(definition: OpSchema, inputs: Sequence[Any], declared: Mapping[str, object]) -> list[Kind]:
    arguments = dict(declared)
    if definition.variadic:
        arguments["inputs"] = tuple(map(kind_of, inputs))
    for port, value in zip(definition.operands, inputs):
        if value is None:
            arguments[port.name] = None
        elif port.is_setting:
            elements = constant_of(value) if isinstance(value, SSAValue) else _flat(value)
            unknown = elements is None or Offset in map(type, elements)
            arguments[port.name] = NotConstant if unknown else setting_from(port, elements or ())
        elif isinstance(value, list):
            arguments[port.name] = tuple(spec_of(member).plain for member in value)
        elif isinstance(value, SSAValue):
            arguments[port.name] = plain_of(value)
        else:
            raise PirError(f"the operand '{port.name}' should be a tensor, not {value!r}")
    try:
        return inferred_results(Call(definition, arguments, None))
    except NotConstant as unknown:
        raise PirError(f"'{unknown}' must be a constant for the result's type to be inferred") from None


def as_operand(port: Port, value: Argument, make: Maker) -> SSAValue:
    if isinstance(value, SSAValue):
        return value
    if value is None:
        op = make("pir.null", [], [None], {})
    elif port.mark == "ints":
        elements = _flat(value)
        op = make("pd_op.full_int_array", [], [Spec((len(elements),), "int64")], {"value": elements})
    elif port.is_setting:
        dtype = {"int": "int32", "int64": "int64"}.get(port.mark or "", "float32")
        if dtype == "float32" and isinstance(value, int | Size) and max(map(abs, bounds(value))) > 1 << 24:
            dtype = "float64"
        op = make("pd_op.full", [], [Spec((1,), dtype)], {"value": value, "place": "cpu"})
    else:
        members = cast("list[SSAValue]", value)
        op = make("pir.combine", members, [tuple(map(spec_of, members))], {})
    return op.results[0]


def class_name(definition: OpSchema) -> str:
    """`layer_norm` is `LayerNormOp`, and `add_` is `AddInplaceOp`."""
    words = definition.short_name.replace(".", "_").split("_")
    return "".join(map(str.capitalize, words)) + ("Op" if words[-1] else "InplaceOp")


def field_name(name: str) -> str:
    """A name that xDSL or Python has taken gets an underscore."""
    return f"{name}_" if name in ("name", "parent") or hasattr(DefinedOp, name) or keyword.iskeyword(name) else name


def attribute_names(definition: OpSchema) -> list[str]:
    return [*definition.attrs, *filter(None, [definition.declares or definition.publishes])]


def _fields(definition: OpSchema) -> dict[str, property]:
    def attribute(name: str) -> property:
        declared = definition.attrs.get(name, Attr("str"))
        return property(lambda op: attribute_value(name, declared, op.attr(name)))

    fields = {name: attribute(name) for name in attribute_names(definition)}
    fields |= {port.name: property(lambda op, i=i: op.results[i]) for i, port in enumerate(definition.results)}
    fields |= {name: property(lambda op, name=name: op.operand(name)) for name in definition.operand_index}
    every = {"inputs": property(attrgetter("operand_values")), "outputs": property(attrgetter("results"))}
    return every | {field_name(name): field for name, field in fields.items()}


@cache
def _irdl_definition(cls: type[Op]) -> irdl.OpDef:
    """For xDSL's tools. `verify_op` does the checking, since trailing null operands may be left out."""
    definition, anything = cls.definition, irdl.AnyAttr()
    operands: list[tuple[str, irdl.OperandDef]] = [
        (port.name, irdl.OperandDef(anything)) for port in definition.operands
    ]
    results: list[tuple[str, irdl.ResultDef]] = [(port.name, irdl.ResultDef(anything)) for port in definition.results]
    if definition.variadic:
        operands, results = [("inputs", irdl.VarOperandDef(anything))], [("outputs", irdl.VarResultDef(anything))]
    attributes: dict[str, irdl.AttributeDef] = {
        name: irdl.OptAttributeDef(anything) for name in attribute_names(definition)
    }
    return irdl.OpDef(cls.name, operands=operands, results=results, attributes=attributes, traits=cls.traits)


@cache
def class_for(definition: OpSchema) -> type[Op]:
    body: dict[str, object] = {
        "name": definition.name,
        "__doc__": type(definition).__doc__,
        "definition": definition,
        "traits": irdl.traits_def(*traits_of(definition)),
    }
    if not definition.is_known:
        # It has no short form.
        return type(class_name(definition), (Op,), body | {"get_irdl_definition": classmethod(_irdl_definition)})
    body["__module__"] = f"{__name__.rsplit('.', 2)[0]}.{definition.dialect}"
    return type(class_name(definition), (DefinedOp,), body | _fields(definition))


def op_class(op: str | OpSchema) -> type[Op]:
    """The xDSL class of the op with this name or definition, such as one of your own."""
    return class_for(definition_named(op) if isinstance(op, str) else op)


@cache
def _builtin_names(dialect: str) -> dict[str, OpSchema]:
    return {class_name(found): found for found in known_definitions() if found.dialect == dialect}


def class_names(dialect: str) -> list[str]:
    return list(_builtin_names(dialect))


def class_in(dialect: str, name: str) -> type[Op]:
    """For the `__getattr__` of a dialect's package."""
    if not name.endswith("Op") or name not in _builtin_names(dialect):
        raise AttributeError(f"the dialect {dialect} has no '{name}'")
    return class_for(_builtin_names(dialect)[name])
