"""A gradient op without a definition is the backward of its op's decomposition.

Paddle names a gradient op's operands after those of its forward op, after its results, and after their gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError, require
from ...dialects.dist.tensors import Kind, plain_kind
from ...dialects.opdef.buffers import buffer_uses
from ...dialects.opdef.calls import verify_op
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, is_list, kind_of, ops_of, plain_of, producer, replace_uses, set_ops, spec_of
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import has_effect, is_random, without_dead_ops
from ...formats.paddle.versions import Ports, paddle_ports
from ..editing.gradients import pull_back
from .expanding import Replacement, as_result, as_terms, is_read

Decomposer = Callable[[Block], None]
# These are about the op's results, and the copy that is differentiated has other ones.
_LEFT_OUT = ("op_dist_attr", "stop_gradient", "persistable")


def _ports(name: str) -> Ports:
    found = paddle_ports(name) or paddle_ports(f"{name}_")
    if found is None:
        raise PirError("Paddle has no such op")
    return found


def _members(terms: Any) -> list[Any]:
    if isinstance(terms, list):
        return terms
    return [terms]


def _read_results(gradient: Op) -> list[SSAValue]:
    """Its operands that are results of the forward op."""
    operands = _ports(gradient.name.removesuffix("_grad")).operands
    named = zip(_ports(gradient.name).operands, gradient.operand_values)
    return [value for name, value in named if name not in operands and not name.endswith("_grad") and kind_of(value)]


def _passes_on(op: Op) -> bool:
    """Whether its result is its first operand, perhaps in another buffer or on other ranks."""
    is_move = op.definition.is_plumbing or op.definition.is_reshard or op.name == "pd_op.assign_out_"
    return is_move and bool(op.operand_values)


def forward_op_of(gradient: Op) -> Op | None:
    """The unknown op whose results the gradient op reads, if it is in the same block."""
    stem = gradient.name.removesuffix("_grad")
    if paddle_ports(gradient.name) is None:
        return None
    for value in _read_results(gradient):
        op = producer(value)
        while op is not None and _passes_on(op):
            op = producer(op.operand_values[0])
        if op and op.name.removesuffix("_") == stem and not op.definition.is_known and op.parent is gradient.parent:
            return op
    return None


def _wanted_operands(gradient: Op) -> dict[str, SSAValue]:
    """By the name of the forward op's operand, the result that is its gradient."""
    named = zip(_ports(gradient.name).results, gradient.results)
    return {name.removesuffix("_grad"): result for name, result in named if kind_of(result) and is_read(result)}


class _Forward:
    """The decomposition of a forward op, which reads a copy of each operand that takes a gradient.

    The copies tell two operands apart that are one value.
    """

    def __init__(self, b: Emitter, name: str) -> None:
        self.b = b
        self.name = name
        self.ports = _ports(name)
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}

    def _copied(self, name: str, value: SSAValue) -> SSAValue:
        members = [term.assign().value for term in _members(as_terms(self.b, value, widens=False))]
        if is_list(value):
            self.inputs[name] = members
            return self.b.combine(members)
        self.inputs[name] = members[0]
        return members[0]

    def emit(
        self,
        operands: Sequence[SSAValue],
        attributes: Mapping[str, Any],
        kinds: Sequence[Kind],
        *,
        wanted: Collection[str],
        read: Collection[str],
        decompose: Decomposer,
    ) -> None:
        """`wanted` names the operands that take a gradient, and `read` the results that are needed."""
        b = self.b
        values = list(operands)
        for index, name in enumerate(self.ports.operands[: len(values)]):
            if name in wanted and kind_of(values[index]):
                values[index] = self._copied(name, values[index])
        op = b.raw(self.name, values, kinds, {key: value for key, value in attributes.items() if key not in _LEFT_OUT})
        if op.definition.is_known:
            verify_op(op)
        # These keep track of the results while the op is replaced.
        sinks: dict[str, Any] = {}
        for name, result in zip(self.ports.results, op.results):
            if name in read and kind_of(result):
                terms = as_terms(b, result, widens=False)
                own = [b.raw("pir.shadow_output", [term.value], [], {"output_name": name}) for term in _members(terms)]
                sinks[name] = own if is_list(result) else own[0]
        self._decompose(decompose)
        for name, own in sinks.items():
            found = [sink.operand_values[0] for sink in _members(own)]
            self.outputs[name] = found if isinstance(own, list) else found[0]
            for sink in _members(own):
                b.ops.remove(sink)
                sink.discard()

    def _decompose(self, decompose: Decomposer) -> None:
        block = Block()
        set_ops(block, self.b.ops)
        try:
            decompose(block)
        finally:
            self.b.ops[:] = ops_of(block)
            set_ops(block, [])
        for op in list(self.b.ops):
            if op.definition.unpacks and producer(op.operand_values[0]).definition.packs:
                for result, member in zip(op.results, producer(op.operand_values[0]).operand_values):
                    replace_uses(result, member)
                self.b.ops.remove(op)
                op.discard()

    def differentiate(self, replacement: Replacement) -> None:
        gradient, b, values = replacement
        seeds: list[tuple[SSAValue, SSAValue]] = []
        for name, value in zip(_ports(gradient.name).operands, gradient.operand_values):
            if name.endswith("_grad") and kind_of(value):
                results = _members(self.outputs[name.removesuffix("_grad")])
                for result, term in zip(results, _members(as_terms(b, value, widens=False))):
                    if term is not None:
                        seeds.append((result, term.to(Term(b, result).dtype).value))
        wanted = _wanted_operands(gradient)
        require(wanted.keys() <= self.inputs.keys(), "it yields the gradient of an operand that it lacks")
        inputs = dict.fromkeys(value for name in wanted for value in _members(self.inputs[name]))
        found = pull_back(b, self.b.ops[:], seeds, inputs)
        for name, result in wanted.items():
            terms = [Term(b, found[value]) for value in _members(self.inputs[name])]
            if is_list(result):
                values[result] = as_result(b, terms, kind_of(result), stops=False)
                continue
            spec = spec_of(result)
            if not spec.is_float:
                # Paddle declares the gradient of `put_along_axis`'s values with the type of its indices.
                spec = spec.with_dtype(terms[0].dtype)
            values[result] = as_result(b, terms[0], spec, stops=False)

    def drop_copies(self, keeps: Callable[[SSAValue], bool]) -> None:
        for copy in (copy for copies in self.inputs.values() for copy in _members(copies)):
            op = producer(copy)
            if not keeps(op.operand_values[0]):
                replace_uses(copy, op.operand_values[0])
                self.b.ops.remove(op)
                op.discard()


def _seeded_results(gradient: Op) -> dict[str, Kind]:
    named = zip(_ports(gradient.name).operands, gradient.operand_values)
    return {name.removesuffix("_grad"): plain_of(value) for name, value in named if name.endswith("_grad")}


def _is_overwritten(value: SSAValue) -> bool:
    """An optimizer comes after all gradients."""
    return any(not isinstance(op, Op) or not op.definition.is_optimizer for op in buffer_uses(value).writers)


def _is_read_beside(value: SSAValue, gradients: Collection[Op]) -> bool:
    users = (use.operation for use in value.uses)
    for user in users:
        if isinstance(user, Op) and (user.definition.is_plumbing or user.definition.is_reshard):
            if any(_is_read_beside(result, gradients) for result in user.results):
                return True
        elif user not in gradients:
            return True
    return False


def by_shared_forward(own: Replacement, gradients: Sequence[Replacement], decompose: Decomposer) -> None:
    """The gradient ops read results of the op, such as its random state, so they read its decomposition instead."""
    op, b, values = own
    forward = _Forward(b, op.name)
    gradient_ops = [replacement.op for replacement in gradients]
    results = dict(zip(forward.ports.results, op.results))
    used = {name: result for name, result in results.items() if _is_read_beside(result, gradient_ops)}
    forward.emit(
        op.operand_values,
        op.attributes,
        list(map(plain_of, op.results)),
        wanted={name for gradient in gradient_ops for name in _wanted_operands(gradient)},
        read={*used, *(name for gradient in gradient_ops for name, kind in _seeded_results(gradient).items() if kind)},
        decompose=decompose,
    )
    for replacement in gradients:
        forward.differentiate(replacement)
    for name, result in used.items():
        terms = [Term(b, value) for value in _members(forward.outputs.get(name, []))]
        kind = kind_of(result)
        values[result] = as_result(
            b, terms if is_list(result) else terms and terms[0], kind, op.stops_gradient(result.index)
        )
    forward.drop_copies(keeps=_is_overwritten)


def _zeros(b: Emitter, kind: Kind) -> SSAValue:
    if kind is None:
        return b.raw("pir.null", [], [None]).results[0]
    if isinstance(kind, tuple):
        return b.combine([_zeros(b, member) for member in kind])
    return b.constant(0, kind.dtype, kind.shape)


def by_own_operands(own: Replacement, decompose: Decomposer) -> None:
    """Computes what the gradient needs of the forward op again, as Paddle's kernel does."""
    gradient, b, values = own
    forward = _Forward(b, gradient.name.removesuffix("_grad"))
    ports = _ports(gradient.name)
    given = dict(zip(ports.operands, gradient.operand_values))
    lacking = [name for name in forward.ports.operands if name not in given]
    require(not lacking or not _read_results(gradient), "its forward op is not there")
    # The gradient does not depend on an operand that it is not given, so zeros will do.
    seeded = _seeded_results(gradient)
    kinds = {forward.ports.operands[0]: next(iter(seeded.values()), None)}
    for name, result in zip(ports.results, gradient.results):
        if kind_of(result):
            kinds[name.removesuffix("_grad")] = plain_of(result)
    operands = [given.get(name) or _zeros(b, kinds.get(name)) for name in forward.ports.operands]
    results = [
        seeded.get(name) or plain_kind(given.get(name) and kind_of(given[name])) for name in forward.ports.results
    ]
    wanted = _wanted_operands(gradient)
    read = {name for name, kind in seeded.items() if kind}
    forward.emit(operands, gradient.attributes, results, wanted=wanted, read=read, decompose=decompose)
    is_repeatable = not any(has_effect(op) or (op.definition.may_be_random and is_random(op)) for op in b.ops)
    require(is_repeatable, "its forward op is not there, and cannot be run again")
    forward.differentiate(own)
    forward.drop_copies(keeps=lambda _: False)
    makers = set(map(producer, values.values()))
    b.ops[:] = without_dead_ops(b.ops, lambda op: op not in makers)
