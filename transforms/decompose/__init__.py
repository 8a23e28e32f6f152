import inspect
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError, require, warn
from ...dialects.dist.placement import OpDistAttr
from ...dialects.dist.tensors import wide
from ...dialects.opdef.definition import emit_formula
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, plain_of, producer, replace_uses, spec_of, users_of
from ...dialects.opdef.schema import REQUIRED
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import IfOp as IfOp
from ...dialects.pd_op import WhileOp as WhileOp
from ...dialects.pir.module import (
    bodies_of,
    body_ops,
    dist_attr_of,
    nested_blocks,
    set_body,
    specs_in,
    without_dead_ops,
)
from ...dialects.pir.spelling import MARKS
from ...formats.paddle.versions import paddle_attrs
from ..framework.base import Pass
from .selection import reduce_selections
from .table import DECOMPOSITIONS, Decomposition, load_decompositions

_SELECTION = "pd_op.masked_select"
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


def _operand(b: Emitter, value: SSAValue, widens: bool) -> Any:
    kind = spec_of(value)
    if isinstance(kind, tuple):
        members = b.raw("pir.split", [value], kind).results if not producer(value).definition.packs else None
        return [_operand(b, member, widens) for member in members or producer(value).operand_values]
    return kind and Term(b, value).to(wide(kind.dtype) if widens and kind.is_float else kind.dtype)


def _settings(op: Op, function: Any) -> dict[str, Any]:
    declared = paddle_attrs(op.definition)
    given = {name: attr.default for name, attr in declared.items() if attr.default is not REQUIRED}
    given |= {name: op.attr(name) for name in op.attributes} | {"results": list(map(plain_of, op.results))}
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


def _result(b: Emitter, term: Any, spec: Any, stops: bool) -> SSAValue:
    """A value of just the declared type."""
    if isinstance(spec, tuple):
        require(len(term) == len(spec), f"it yields {len(term)} tensors, not {len(spec)}")
        return b.combine([_result(b, *pair, stops) for pair in zip(term, spec)])
    fits = term.shape == spec.shape and (term.dtype == spec.dtype or (term.spec.is_float and spec.is_float))
    require(fits, f"it yields {term.spec}, not {spec.plain}")
    value = term.to(spec.dtype).value
    # A result has a buffer of its own.
    if stops or spec.dist or producer(value) not in b.ops:
        value = b.raw("pd_op.assign", [value], [spec], {"stop_gradient": (True,) if stops else None}).results[0]
    return value


def _expand(b: Emitter, op: Op, how: Decomposition) -> dict[SSAValue, SSAValue]:
    require(
        all(spec.is_known for spec in specs_in((*op.operand_values, *op.results[:1])) if spec), "its sizes are dynamic"
    )
    operands, settings = [_operand(b, value, how.widens) for value in op.operand_values], _settings(op, how.function)
    signature = inspect.signature(how.function)
    places = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())
    try:
        call = signature.bind(*operands, *[None] * (places - len(operands)), **settings)
    except TypeError as error:
        raise PirError(f"its operands or attributes do not fit: {error}") from None
    terms = how.function(*call.args, **call.kwargs)
    terms = terms if isinstance(terms, list) else [terms]
    # `unstack` has a result for each member.
    terms = terms[0] if isinstance(terms[0], list) and not is_list(op.results[0]) else terms
    replacements: dict[SSAValue, SSAValue] = {}
    for index, result in enumerate(op.results):
        if _is_read(result):
            require(index < len(terms) and terms[index], f"its result {index} is read, and only Paddle defines that")
            replacements[result] = _result(b, terms[index], spec_of(result), op.stops_gradient(index))
    return replacements


def _by_formula(b: Emitter, op: Op) -> dict[SSAValue, SSAValue]:
    pairs = zip(op.results, emit_formula(b, op))
    return {old: _result(b, Term(b, new), spec_of(old), op.stops_gradient(old.index)) for old, new in pairs if new}


def _is_read(value: SSAValue) -> bool:
    return any(not user.definition.unpacks or any(map(_is_read, user.results)) for user in users_of(value))


def _candidates(ops: list[Op]) -> list[Op]:
    """An op whose gradient op is there already must keep what that reads."""
    special = [op for op in ops if op.definition.is_composite or not op.definition.is_known]
    unknown = [op for op in special if not op.definition.is_known]
    if unknown:
        load_decompositions()
    names = {op.name for op in unknown}
    wanted = (op for op in special if op.definition.is_known or op.name in DECOMPOSITIONS or op.name == _SELECTION)
    return [op for op in wanted if f"{op.name.removesuffix('_')}_grad" not in names]


def can_decompose(block: Block) -> bool:
    ops = body_ops(block)
    return bool(_candidates(ops)) or any(_candidates(body_ops(body)) for body in nested_blocks(ops))


def decompose(block: Block) -> None:
    ops = body_ops(block)
    for body in (body for op in ops if op.regions for body in bodies_of(op)):
        decompose(body)
    candidates, is_nested = _candidates(ops), False
    if not candidates:
        return
    for op in candidates:
        if op.name == _SELECTION:
            reduce_selections(op)
    for op in (op for op in candidates if op.name != _SELECTION):
        b, annotation = Emitter().like(op), dist_attr_of(op)
        try:
            replacements = _by_formula(b, op) if op.definition.is_known else _expand(b, op, DECOMPOSITIONS[op.name])
        except PirError as error:
            warn(
                f"{op.name} stays {'as it is' if op.definition.is_known else 'an unknown op'}, because {error.message}",
                op,
            )
            for new in reversed(b.ops):
                new.discard()
            continue
        is_nested = is_nested or any(new.definition.is_composite for new in b.ops)
        for new in b.ops if annotation else ():
            if annotation and not new.definition.is_plumbing:
                new.set_attr("op_dist_attr", OpDistAttr(annotation.mesh, (), (), annotation.chunk_id))
        op.put_before(b.ops)
        for old, value in replacements.items():
            replace_uses(old, value)
        for split in {user for result in op.results for user in users_of(result)}:
            split.remove()
        op.remove()
    set_body(block, without_dead_ops(body_ops(block), lambda op: not op.operand_values or op.definition.is_plumbing))
    if is_nested:
        decompose(block)


@dataclass(frozen=True)
class Decompose(Pass):
    """Spells the long tail of Paddle's ops in those that have a definition. Passes that need it run it by themselves.

    It covers activations, losses, norms, pooling, resizing, indexing, `einsum` and `rnn`. An op that it cannot spell
    exactly stays as it is, with a warning.
    """

    name = "decompose"

    def run(self, module: ModuleOp) -> None:
        decompose(module.body.block)
