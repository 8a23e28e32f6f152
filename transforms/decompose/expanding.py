"""Writes one op in others, by its formula or by the table of decompositions."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from ...core.diagnostics import PirError, require
from ...dialects.dist.placement import OpDistAttr
from ...dialects.dist.tensors import wide
from ...dialects.opdef.definition import emit_formula
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, plain_of, producer, replace_uses, spec_of, users_of
from ...dialects.opdef.schema import REQUIRED
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import dist_attr_of, specs_in
from ...dialects.pir.spelling import MARKS
from ...formats.paddle.versions import paddle_attrs
from .table import DECOMPOSITIONS, Decomposition

# Attributes that a decomposition need not name. Any other that is set keeps the op as it is.
_HARMLESS = {
    # The types of the operands and results say as much.
    *("ceil_mode", "dtype", "hidden_size", "input_size", "keep_dim", "keepdim", "num", "out_d", "out_dtype", "out_h"),
    *("out_int32", "out_w", "output_padding", "output_size", "return_softmax", "target_shape"),
    # They pick a kernel, a stream of random numbers, or an order that is left open.
    *("manual_set_pack_gqa", "num_splits", "pack_gqa_", "place", "rng_name", "seed", "sm_margin", "sorted"),
    # They count only beside a `quant_scale`, or in a gradient.
    *("epsilon", "quant_max_bound", "quant_min_bound", "quant_round_type"),
}


def as_terms(b: Emitter, value: SSAValue, widens: bool) -> Any:
    kind = spec_of(value)
    if isinstance(kind, tuple):
        members = b.raw("pir.split", [value], kind).results if not producer(value).definition.packs else None
        return [as_terms(b, member, widens) for member in members or producer(value).operand_values]
    return kind and Term(b, value).to(wide(kind.dtype) if widens and kind.is_float else kind.dtype)


def _settings(op: Op, function: Any) -> dict[str, Any]:
    declared = paddle_attrs(op.definition)
    given = {name: attr.default for name, attr in declared.items() if attr.default is not REQUIRED}
    given |= {name: op.attr(name) for name in op.attributes} | {"results": list(map(plain_of, op.results)), "op": op}
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return given
    is_users = op.definition.dialect != "pd_op"
    unread = op.attributes.keys() - {p.name for p in parameters} - _HARMLESS
    for name in sorted(
        name for name in unread if name in declared or (is_users and name not in MARKS and "." not in name)
    ):
        require(name in declared and given[name] == declared[name].default, f"its attribute '{name}' would be lost")
    return {p.name: given[p.name] for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in given}


def as_result(b: Emitter, term: Any, spec: Any, stops: bool) -> SSAValue:
    """A value of just the declared type."""
    if spec is None:
        return b.raw("pir.null", [], [None]).results[0]
    if isinstance(spec, tuple):
        require(len(term) == len(spec), f"it yields {len(term)} tensors, not {len(spec)}")
        return b.combine([as_result(b, *pair, stops) for pair in zip(term, spec)])
    fits = term.shape == spec.shape and (term.dtype == spec.dtype or (term.spec.is_float and spec.is_float))
    require(fits, f"it yields {term.spec}, not {spec.plain}")
    value = term.to(spec.dtype).value
    # A result has a buffer of its own.
    if stops or spec.dist or producer(value) not in b.ops:
        value = b.raw("pd_op.assign", [value], [spec], {"stop_gradient": (True,) if stops else None}).results[0]
    return value


def _by_table(b: Emitter, op: Op, how: Decomposition) -> dict[SSAValue, SSAValue]:
    require(
        all(spec.is_known for spec in specs_in((*op.operand_values, *op.results[:1])) if spec), "its sizes are dynamic"
    )
    operands, settings = [as_terms(b, value, how.widens) for value in op.operand_values], _settings(op, how.function)
    signature = inspect.signature(how.function)
    places = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())
    try:
        call = signature.bind(*operands, *[None] * (places - len(operands)), **settings)
    except TypeError as error:
        raise PirError(f"its operands or attributes do not fit: {error}") from None
    for name, operand in call.arguments.items():
        require(operand is not None or signature.parameters[name].annotation != "Term", f"its '{name}' is missing")
    terms = how.function(*call.args, **call.kwargs)
    terms = terms if isinstance(terms, list) else [terms]
    # `unstack` has a result for each member.
    terms = terms[0] if isinstance(terms[0], list) and not is_list(op.results[0]) else terms
    replacements: dict[SSAValue, SSAValue] = {}
    for index, result in enumerate(op.results):
        if is_read(result):
            require(index < len(terms) and terms[index], f"its result {index} is read, and only Paddle defines that")
            replacements[result] = as_result(b, terms[index], spec_of(result), op.stops_gradient(index))
    return replacements


def _by_formula(b: Emitter, op: Op) -> dict[SSAValue, SSAValue]:
    pairs = zip(op.results, emit_formula(b, op))
    return {old: as_result(b, Term(b, new), spec_of(old), op.stops_gradient(old.index)) for old, new in pairs if new}


def is_read(value: SSAValue) -> bool:
    return any(not user.definition.unpacks or any(map(is_read, user.results)) for user in users_of(value))


class Replacement(NamedTuple):
    """What is to stand for an op. The program stays as it is until `commit`."""

    op: Op
    b: Emitter
    values: dict[SSAValue, SSAValue]

    @staticmethod
    def of(op: Op) -> Replacement:
        return Replacement(op, Emitter().like(op), {})

    def expand(self) -> None:
        if self.op.definition.is_known:
            self.values.update(_by_formula(self.b, self.op))
        else:
            self.values.update(_by_table(self.b, self.op, DECOMPOSITIONS[self.op.name]))

    def commit(self) -> None:
        op = self.op
        if annotation := dist_attr_of(op):
            for new in self.b.ops:
                if not new.definition.is_plumbing:
                    new.set_attr("op_dist_attr", OpDistAttr(annotation.mesh, (), (), annotation.chunk_id))
        op.put_before(self.b.ops)
        for old, value in self.values.items():
            replace_uses(old, value)
        _remove_with_users(op)

    def abandon(self) -> None:
        for new in reversed(self.b.ops):
            new.discard()


def _remove_with_users(op: Op) -> None:
    """Its only users are those that pass on a result which nothing reads."""
    for user in dict.fromkeys(user for result in op.results for user in users_of(result)):
        _remove_with_users(user)
    op.remove()
