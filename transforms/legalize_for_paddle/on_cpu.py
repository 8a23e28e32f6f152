"""Spells out the fused ops for which Paddle has only GPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from xdsl.pattern_rewriter import PatternRewriter

from ...dialects.dist.tensors import wide
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.opdef.schema import Call, OpSchema
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import body_ops, inside, set_body, specs_in, startup_of, without_dead_ops
from ..framework.patterns import DefinitionPattern, LoweringRewriter, rewrite_block


def _row_mean(c: Call, x: Term) -> Term:
    return x.mean(list(range(x.ndim - len(c.normalized_shape), x.ndim)), keepdim=True)


def _rms_norm(c: Call, x: Term, scale: Term | None) -> list[Term]:
    inverse = (_row_mean(c, x * x) + c.epsilon).rsqrt()
    return [x * inverse * scale if scale else x * inverse, inverse]


def _rms_norm_grad(c: Call, x: Term, scale: Term | None, invvar: Term, y_grad: Term) -> list[Term]:
    inverse = invvar.view(*invvar.shape, *[1] * len(c.normalized_shape))
    normalized, scaled = x * inverse, y_grad * scale if scale else y_grad
    x_grad = (scaled - normalized * _row_mean(c, scaled * normalized)) * inverse
    return [x_grad, (y_grad * normalized).view(-1, math.prod(c.normalized_shape)).sum([0])]


def _tables(c: Call, q: Term, sin: Term | None, cos: Term | None, ids: Term | None) -> list[Term]:
    """The sines and the cosines, shaped to broadcast against `q`."""
    length, width = q.shape[0 if c.time_major else 1], (sin or q).shape[-1]
    if not sin or not cos:
        frequencies = q.table([c.rotary_emb_base ** -(i // 2 * 2 / width) for i in range(width)], [width], q.dtype)
        angles = q.call("arange", 0, length, 1, dtype="int64").to(q.dtype).view(-1, 1) * frequencies
        sin, cos = angles.sin(), angles.cos()
    assert sin and cos
    picked = (table.view(-1, width).gather(ids.view(-1), 0) if ids else table for table in (sin, cos))
    return [table.view(-1, length, 1, width).permuted(*((1, 0) if c.time_major else (0, 1)), 2, 3) for table in picked]


def _quarter_turn(c: Call, x: Term) -> Term:
    """Each pair (a, b) becomes (-b, a)."""
    pairs = x.view(-1, 2, 1 if c.use_neox_rotary_style else x.shape[3] // 2)
    return x.call("concat", [-pairs.part(1, 1, 1), pairs.part(1, 0, 1)], 1).view(*x.shape)


def _rotary(c: Call, *, backwards: bool, **operands: Term | None) -> list[Term | None]:
    tensors = [operands[f"out_{name}_grad" if backwards else name] for name in "qkv"]
    assert tensors[0]
    sin, cos = _tables(c, tensors[0], operands["sin"], operands["cos"], operands["position_ids"])

    def rotated(x: Term) -> Term:
        width = sin.shape[3]
        part, rest = x.part(3, 0, width), x.shape[3] - width
        out = part * cos - _quarter_turn(c, part * sin) if backwards else part * cos + _quarter_turn(c, part) * sin
        return x.call("concat", [out, x.part(3, width, rest)], 3) if rest else out

    # A rank may hold none of the heads.
    return [rotated(x) if x and x.spec.size else x and x.assign() for x in tensors]


SPELLINGS: dict[str, Callable[..., Sequence[Term | None]]] = {
    "pd_op.rms_norm": _rms_norm,
    "pd_op.rms_norm_grad": _rms_norm_grad,
    "pd_op.fused_rotary_position_embedding": partial(_rotary, backwards=False),
    "pd_op.fused_rotary_position_embedding_grad": partial(_rotary, backwards=True),
}


class SpellOnCpu(DefinitionPattern):
    """In float32 where the operands have 16 bits, as the fused kernels compute."""

    def matches(self, definition: OpSchema) -> object:
        return definition.name in SPELLINGS

    def rewrite(self, op: Op, rewriter: PatternRewriter) -> None:
        if not all(spec.is_static for spec in specs_in(op.operand_values) if spec):
            return
        b = Emitter().like(op)
        operands: dict[str, Term | None] = dict.fromkeys(op.definition.operand_index)
        for name, value in zip(op.definition.operand_index, op.operand_values):
            if spec := spec_of(value):
                operands[name] = Term(b, value).to(wide(spec.dtype) if spec.is_float else spec.dtype)
        terms = SPELLINGS[op.name](call_of(op), **operands)
        results = [
            term.view(*spec.shape).to(spec.dtype).value if term and spec else b.raw("pir.null", [], [None]).results[0]
            for term, spec in zip(terms, map(spec_of, op.results))
        ]
        rewriter.replace(op, b.ops, results)


def spell_for_cpu(programs: Iterable[Op]) -> None:
    """Changes each rank's program in place."""
    for program in programs:
        for block in filter(None, (startup_of(inside(program)), inside(program))):
            rewrite_block(block, [SpellOnCpu()], LoweringRewriter)
            set_body(block, without_dead_ops(body_ops(block)))
