"""What the proof needs to know of an op: which tensors it reads, its settings, and its sharding rule."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from ...analysis.sharding.strategies import Slot, Space, space_of
from ...core.caching import bounded_cache
from ...core.diagnostics import PirError
from ...core.sizes import Size
from ...dialects.dist.tensors import FLOATS
from ...dialects.dist.tiles import Offset, Shape
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.definition import localizer_of
from ...dialects.opdef.operation import Op, producer, spec_of
from ...dialects.opdef.rule import WHOLE, Rule
from ...dialects.opdef.rule_text import RULE
from ...dialects.opdef.schema import Call, NotConstant
from ...dialects.opdef.values import value_key
from ...dialects.pd_op.elementwise import Copy
from ...dialects.pir.module import draws, specs_in
from ...dialects.pir.spelling import MARKS


class FormTensor(NamedTuple):
    """One tensor of an op. `at` counts the op's operands or results, with each member of a list."""

    at: int
    port: str
    dims: str
    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    settings: Mapping[str, Any]
    inputs: tuple[FormTensor, ...]
    # A result whose `dims` is None is the same whatever is split.
    results: tuple[FormTensor, ...]
    whole_results: frozenset[int]
    rule: Rule
    # The factors that must be whole, and the one that may be split only where the op is told its position.
    whole: frozenset[str]
    positional: str | None
    key: Hashable


def kind_of_number(dtype: str) -> str:
    """Floats of all widths are alike in exact arithmetic."""
    return "float" if dtype in FLOATS else dtype


def name_for(op: Op) -> str:
    return (op.definition.pure_form or op.definition).name.replace("assign_value_", "assign_value")


def _positional_factor(call: Call, dims: Mapping[str, str]) -> str | None:
    port, axis = (call.definition.forward or call.definition).counts_along(call) or ("", 0)
    letters = dims.get(port) or dims.get(f"{port}_grad")
    return letters and letters[axis]


def _rule(space: Space) -> Rule:
    """Some ops are linear, though their rules pass no partial, since it would grow on the way."""
    definition, rule = space.call.definition, space.rule
    if rule.linear or any(slot.spec and slot.dims is None for slot in space.results):
        return rule
    if definition.forward:
        incoming = (port.name for port in definition.operands if port.name.endswith("_grad"))
        return replace(rule, linear=["+".join(incoming)])
    if definition.name == "pd_op.put_along_axis" and space.call.reduce in ("assign", "add"):
        return replace(rule, linear=["arr+values"])
    return rule


@bounded_cache
def _form(space: Space, name: str) -> Form:
    call, rule = space.call, _rule(space)
    definition = call.definition

    def side(index: int, slot: Slot) -> FormTensor:
        assert slot.spec is not None
        dims = slot.dims or WHOLE * slot.spec.ndim
        return FormTensor(index, slot.port.name, dims, slot.spec.shape, kind_of_number(slot.spec.dtype))

    def is_read(slot: Slot) -> bool:
        is_known = slot.port.is_setting and call.arguments[slot.port.name] is not NotConstant
        return slot.spec is not None and not (slot.port.shape_only or is_known or (name == "pd_op.assign_value"))

    inputs = tuple(side(index, slot) for index, slot in enumerate(space.operands) if is_read(slot))
    results = tuple(side(index, slot) for index, slot in enumerate(space.results) if slot.spec)
    names = [*call.definition.attrs, *(port.name for _, port in call.definition.settings)]
    # A position is checked against the rank's tile instead.
    ignored = (*definition.restated, definition.position)
    settings = {n: call.arguments[n] for n in names if n not in ignored and call.arguments[n] is not NotConstant}
    whole = {factor for factor, count in rule.exchanged.items() if count} | rule.along.keys()
    if localizer_of(call.definition) and not definition.is_proved_split:
        whole |= space.sizes.keys()
    positional = _positional_factor(call, {one.port: one.dims for one in (*inputs, *results)})
    unruled = frozenset(index for index, slot in enumerate(space.results) if slot.dims is None)
    shapes = tuple((one.at, one.shape, one.dtype) for one in (*inputs, *results))
    exact = tuple((n, value_key(call.arguments[n])) for n in names if n in settings or n == definition.position)
    return Form(name, settings, inputs, results, unruled, rule, frozenset(whole), positional, (name, exact, shapes))


@bounded_cache
def _with_settings(form: Form, settings: tuple[tuple[str, str], ...]) -> Form:
    return replace(form, settings=dict(settings), key=(form.key, settings))


def form_of(op: Op) -> Form:
    form = _form(space_of(op), name_for(op))
    if op.definition.is_known:
        return form
    # Any attribute of an unknown op may be a setting.
    given = op.attributes | op.properties
    return _with_settings(form, tuple((name, str(given[name])) for name in sorted(given.keys() - MARKS)))


def require_rule(op: Op) -> None:
    """An unknown op with a `sharding_rule` is taken for a function of its operands."""
    definition = op.definition
    is_function = op.results and not op.regions and not definition.may_write
    if not definition.is_known and not (is_function and RULE in op.attributes):
        raise PirError(f"{op.name} is unknown, so the proof has no rule for it", op)


def rounded(number: Any) -> Any:
    """Paddle's files hold float32, so the proof compares no more of a constant that is not whole."""
    if isinstance(number, tuple):
        return tuple(map(rounded, number))
    if not isinstance(number, float) or (number % 1 == 0 and abs(number) < 1 << 53):
        return number
    if not math.isfinite(number):
        return str(number)
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(math.ldexp(fraction, 24)), exponent - 24)


@bounded_cache
def is_alike(source: Form, local: Form) -> bool:
    """Whether the two are one op, apart from their tensors' sizes. A rank may leave results out."""
    theirs = {one.at: one for one in source.results}
    pairs = [*zip(source.inputs, local.inputs), *((theirs.get(one.at), one) for one in local.results)]
    fits = all(a and (a.port, a.dtype, len(a.shape)) == (b.port, b.dtype, len(b.shape)) for a, b in pairs)
    settings = [{name: rounded(value) for name, value in form.settings.items()} for form in (source, local)]
    return fits and source.name == local.name and len(source.inputs) == len(local.inputs) and settings[0] == settings[1]


def verify_settings(op: Op) -> None:
    """The verifier takes a result's type on trust where a setting is known only at run time."""
    given = call_of(op).arguments
    for index, port in op.definition.settings:
        if given[port.name] is NotConstant:
            specs = [spec for spec in specs_in(op.operand_values[index : index + 1]) if spec]
            is_number = port.mark == "ints" or sum(math.prod(spec.shape) for spec in specs) == 1
            is_whole = port.mark == "float" or not any(spec.is_float for spec in specs)
            if not (is_number and is_whole) or op.definition.strides == "regrouped":
                raise PirError(f"the {port.name} of {op.name} is not known before the run", op)


def fill_of(op: Op | None) -> Any:
    """The one number, or `Offset`, that fills the op's result."""
    if op is None or name_for(op) not in ("pd_op.full", "pd_op.full_like", "pd_op.fill_"):
        return None
    number, spec = call_of(op).arguments["value"], spec_of(op.results[0])
    if number is NotConstant or isinstance(number, Offset | Size):
        return None if number is NotConstant else number
    return (
        number if spec.is_float or not math.isfinite(number) else int(bool(number) if spec.dtype == "bool" else number)
    )


def regrouped_operand(op: Op) -> SSAValue | None:
    is_regrouped = op.definition.strides == "regrouped"
    return op.operand("out_grad" if op.definition.forward else "x") if is_regrouped else None


def copied_operand(op: Op) -> SSAValue | None:
    """The operand that the op yields as it is, in exact arithmetic."""
    if isinstance(op.definition.forward or op.definition, Copy) or op.definition.is_reshard:
        return op.operand_values[0]
    name = name_for(op)
    if name == "pd_op.set_value_with_tensor":
        c = call_of(op)
        is_all = not c.axes and (c.values.shape == c.x.shape or fill_of(producer(op.operand_values[1])) is not None)
        return op.operand_values[1] if is_all else None
    if name == "pd_op.cast":
        is_copy = kind_of_number(call_of(op).x.dtype) == kind_of_number(call_of(op).out.dtype)
    elif name == "pd_op.scale":
        is_copy = call_of(op).arguments["scale"] == 1 and not call_of(op).bias
    else:
        is_copy = op.definition.strides == "transposed" and call_of(op).perm == tuple(range(len(call_of(op).perm)))
    return op.operand_values[0] if is_copy else None


def stream_of(op: Op) -> Hashable:
    """Equal for ops that draw the same numbers, if their settings are. None if it draws nothing."""
    if not draws(op):
        return None
    given = call_of(op).arguments
    is_given = op.definition.forward or given.get("fix_seed", given.get("seed"))
    return "given" if is_given else op.attr("rng_id", op)
