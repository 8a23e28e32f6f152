"""The view of an op that definitions get, and the check of an op against its definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Attribute, SSAValue

from ...core.caching import Memo
from ...core.diagnostics import PirError, require
from ...core.sizes import Size, example
from ..dist.tensors import DYNAMIC, Kind, Spec, dtype_named, plain_kind
from ..dist.tiles import Offset
from ..pir.types import ForeignType
from .operation import Op, kinds_of, users_of, written_operands
from .schema import REQUIRED, Attr, Call, NotConstant, OpSchema, Port


def constant_of(value: SSAValue) -> tuple[float, ...] | None:
    """The flat elements of a small tensor, if they are known at compile time."""
    op = value.owner
    while isinstance(op, Op) and op.definition.is_reshard:
        value = op.operand_values[0]
        op = value.owner
    if not isinstance(op, Op):
        return None
    if op.definition.packs:
        parts = [constant_of(member) for member in op.operand_values]
        return None if None in parts else tuple(element for part in parts for element in part or ())
    if type(op.definition).constant is OpSchema.constant:
        return None
    for user in users_of(value):
        is_writer = isinstance(user, Op) and user.definition.may_write
        if is_writer and any(user.operand_values[i] is value for i in written_operands(user)):
            return None
    elements = op.definition.constant(call_of(op))
    return None if elements is None or Offset in map(type, elements) else elements


def setting_from(port: Port, elements: Sequence[Any]) -> Any:
    """A setting as definitions and kernels see it: a tuple of ints, an int or a float."""
    if port.mark != "ints":
        require(len(elements) == 1, f"{port.name} holds {len(elements)} values instead of one")
        if port.mark == "float":
            return elements[0]
    numbers = [element for element in elements if not isinstance(element, Size)]
    require(all(abs(number) < 1 << 64 and number % 1 == 0 for number in numbers), f"{port.name} is not an integer")
    integers = tuple(element if isinstance(element, Size) else int(element) for element in elements)
    if port.mark == "ints":
        return integers
    return integers[0]


def _integer(value: Any) -> Any:
    if isinstance(value, Offset | Size):
        return value
    if isinstance(value, int | float) and value % 1 == 0 and not isinstance(value, bool):
        return int(value)
    raise TypeError


def _of_type(expected: Any, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, expected):
            raise TypeError
        return convert(value)

    return check


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": _of_type(int, bool),
    "i32": _integer,
    "i64": _integer,
    "f32": _of_type(int | float, float),
    "f64": _of_type(int | float, float),
    "str": _of_type(str, str),
    "place": _of_type(str, str),
    "dtype": _of_type(str, lambda name: "Undefined" if name.startswith("Undefined") else dtype_named(name)),
    "scalar": _of_type(int | float | Offset | Size, lambda value: value),
    "any": lambda value: value,
}


def attribute_value(name: str, attr: Attr, value: object) -> Any:
    """Checks a value against its declaration, and gives it in the declared form."""
    if value is None:
        require(attr.default is not REQUIRED, f"the attribute '{name}' is missing")
        return attr.default
    kind = "i64[]" if attr.kind == "int_array" else attr.kind
    try:
        if kind.endswith("[]"):
            return tuple(map(_CONVERTERS[kind[:-2]], value if isinstance(value, tuple | list) else [value]))
        return _CONVERTERS[kind](value)
    except TypeError:
        raise PirError(f"the attribute '{name}' should be of type {kind}, not {value!r}") from None


# By the op's types as they stand, and by its plain types. The keys hold attributes' ids, so entries keep those alive.
_CALLS = Memo[tuple[object, ...], tuple[Call, list[Attribute | None]]]()
_PLAIN_CALLS = Memo[tuple[object, ...], tuple[Call, list[Attribute | None]]]()


def call_of(op: Op) -> Call:
    definition, operands = op.definition, op.operand_values
    kinds, results = kinds_of(operands), kinds_of(op.results)
    settings: dict[int, object] = {}
    for index, port in definition.settings:
        if index < len(kinds) and kinds[index] is not None:
            elements = constant_of(operands[index])
            settings[index] = NotConstant if elements is None else setting_from(port, elements)
    ids = tuple(map(id, map(op.attributes.get, definition.attrs)))
    key = (definition, kinds, results, ids, *settings.values())
    found = _CALLS.get(key)
    if found is None:
        inputs = tuple(settings.get(index, plain_kind(kind)) for index, kind in enumerate(kinds))
        outputs = tuple(map(plain_kind, results))
        plain_key = (definition, inputs, outputs, ids)
        found = _PLAIN_CALLS.get(plain_key) or _PLAIN_CALLS.keep(plain_key, _new_call(op, inputs, outputs))
        _CALLS.keep(key, found)
    return found[0]


def _new_call(op: Op, inputs: tuple[object, ...], results: Sequence[Kind]) -> tuple[Call, list[Attribute | None]]:
    definition = op.definition
    arguments = {name: attribute_value(name, attr, op.attr(name)) for name, attr in definition.attrs.items()}
    if definition.variadic:
        arguments["inputs"] = inputs
    else:
        arguments |= dict.fromkeys(definition.operand_index) | dict(zip(definition.operand_index, inputs))
    return Call(definition, arguments, list(results)), list(map(op.attributes.get, definition.attrs))


def check_operands(definition: OpSchema, c: Call) -> None:
    for port in definition.operands:
        kind = c.arguments[port.name]
        require(kind is not None or port.optional, f"the operand '{port.name}' cannot be null")
        if kind is not None and not port.is_setting and isinstance(kind, tuple) != port.is_list:
            raise PirError(f"the operand '{port.name}' should be a {'list' if port.is_list else 'tensor'}")
        if port.is_list and isinstance(kind, tuple) and not definition.unpacks:
            require(None not in kind, f"the list '{port.name}' holds a null")


def inferred_results(c: Call) -> list[Kind]:
    definition = c.definition
    check_operands(definition, c)
    if not definition.results and not definition.variadic:
        return []
    inferred = definition.infer(c)
    return inferred if isinstance(inferred, list) else [inferred]


def _agrees(declared: Any, inferred: Any) -> bool:
    if declared is None or declared is inferred:
        return True
    if isinstance(declared, tuple) or isinstance(inferred, tuple):
        both = isinstance(declared, tuple) and isinstance(inferred, tuple)
        return both and len(declared) == len(inferred) and all(map(_agrees, declared, inferred))
    if inferred is None or declared.dtype != inferred.dtype or declared.ndim != inferred.ndim:
        return False
    return all(a == b or DYNAMIC in (a, b) for a, b in zip(declared.shape, inferred.shape))


def verify_op(op: Op) -> None:
    """Checks the op's operands, attributes and result types against its definition."""
    definition = op.definition
    try:
        if not definition.variadic:
            count, ports = len(op.operand_values), definition.operands
            if count != len(ports) and (count > len(ports) or not all(port.optional for port in ports[count:])):
                names = ", ".join(port.name for port in ports)
                raise PirError(f"takes {len(ports)} operands ({names}), not {count}")
            if len(op.results) != len(definition.results):
                raise PirError(f"has {len(definition.results)} results, not {len(op.results)}")
        call = call_of(op)
        if not call.is_verified:
            _verify_call(call)
            call.is_verified = True
    except PirError as error:
        raise PirError(f"{op.name}: {error.message}", op, error.hint) from None


def _verify_call(call: Call) -> None:
    results = call.results or []
    for kind in (*call.arguments.values(), *results) if not call.definition.variadic else ():
        if isinstance(kind, Spec) and isinstance(kind.dtype, ForeignType):
            raise PirError(
                f"{kind} is not a tensor type of Paddle's", hint="write tensor<4x8xf32> or !dist.tensor<...>"
            )
    for port, kind in zip(call.definition.results, results):
        if kind is not None and isinstance(kind, tuple) != port.is_list:
            raise PirError(f"the result '{port.name}' should be a {'list' if port.is_list else 'tensor'}")
    if len(results) == 1 and results[0] is None and call.definition.results:
        raise PirError("its only result cannot be null")
    if any(isinstance(value, tuple) and Offset in map(type, value) for value in call.arguments.values()):
        return
    try:
        inferred = inferred_results(call)
    except NotConstant:
        return
    require(len(inferred) == len(results), f"yields {len(inferred)} results, not {len(results)}")
    for index, (declared, expected) in enumerate(zip(results, inferred)):
        if not _agrees(declared, expected):
            raise PirError(
                f"result {index} is declared as {declared}, but the operands give {expected}",
                hint="make the result's shape and dtype match",
            )


def unknown_attribute(op: Op, *known: str) -> str | None:
    """One that is set, and that a rewrite which handles only the `known` ones would drop."""
    definition, given = op.definition, call_of(op).arguments
    names = (name for name in definition.attrs if name not in known and name not in definition.restated)
    return next((name for name in names if given[name] != definition.attrs[name].default), None)


def require_known(op: Op, *known: str) -> None:
    if name := unknown_attribute(op, *known):
        raise PirError(f"{op.name} cannot be rewritten here, since its attribute '{name}' would be lost", op)


def flops_of(op: Op) -> int:
    """For an estimate: symbols count with the example's values."""
    return example(op.definition.flops(call_of(op)))
