"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import require
from ..dist.tensors import DYNAMIC, Spec
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.rule import WHOLE, Rule
from ..opdef.schema import Attr, Call, Inferred
from ..opdef.work import Kernel, made_by
from .indexing import require_indices
from .normalization import require_floats
from .shapes import same_shape

_ROTATED = ("q", "k", "v")


def _check(c: Call, names: Collection[str]) -> list[Spec | None]:
    """Returns the types of the rotated operands, which have these names."""
    first, *others = specs = [getattr(c, name) for name in names]
    for name, spec in zip(names, specs):
        if spec is not None:
            require_floats(name, spec)
            require(spec.ndim == 4, f"{name} needs four dimensions, but is {spec}")
    for other in filter(None, others):
        is_alike = same_shape((*first.shape[:2], first.shape[3]), (*other.shape[:2], other.shape[3]))
        require(is_alike, f"{first} and {other} may differ only in their number of heads")
    require(first.shape[3] == DYNAMIC or first.shape[3] % 2 == 0, f"a head of {first} should have an even size")
    require((c.sin is None) == (c.cos is None), "sin and cos come together")
    if c.sin is None:
        require(c.use_neox_rotary_style and c.position_ids is None, "position_ids and rotating halves need sin and cos")
    else:
        _check_tables(c, first)
    return specs


def _check_tables(c: Call, q: Spec) -> None:
    batch, length = q.shape[1::-1] if c.time_major else q.shape[:2]
    require_floats("sin", c.sin)
    require_floats("cos", c.cos)
    require(same_shape(c.sin.shape, c.cos.shape), f"sin is {c.sin}, but cos is {c.cos}")
    is_table = c.sin.ndim == 2 or (c.sin.ndim == 4 and same_shape(c.sin.shape[::2], (1, 1)))
    require(is_table, f"sin should have shape [positions, width] or [1, positions, 1, width], but is {c.sin}")
    width = c.sin.shape[-1]
    fits = DYNAMIC in (width, q.shape[3]) or (width % 2 == 0 and width <= q.shape[3])
    require(fits, f"the width of sin should be even and at most {q.shape[3]}, not {width}")
    if c.position_ids is None:
        require(same_shape([_positions(c.sin)], [length]), f"sin should have {length} positions, but is {c.sin}")
    else:
        require_indices("position_ids", c.position_ids)
        fits = same_shape(c.position_ids.shape, (batch, length))
        require(fits, f"position_ids should have shape {[batch, length]}, but is {c.position_ids}")


def _positions(table: Spec) -> int:
    return table.shape[table.ndim // 2 - 1]


def _rule(c: Call, operand: str, result: str) -> Rule:
    """`operand` and `result` make a port's name from q, k or v."""
    # Without tables, a position is the index in the tile.
    sequence = WHOLE if c.sin is None else "s"
    leading = f"{sequence}b" if c.time_major else f"b{sequence}"
    dims = {"position_ids": "bs"}
    if c.sin is not None and c.position_ids is None:
        dims |= dict.fromkeys(("sin", "cos"), "s." if c.sin.ndim == 2 else ".s..")
    heads = {name: spec.shape[2] for name in _ROTATED if (spec := getattr(c, operand.format(name)))}
    for name, count in heads.items():
        dims[operand.format(name)] = dims[result.format(name)] = leading + (WHOLE if count == 1 else "h") + WHOLE
    # A single head, which all queries share, is rotated by every rank. It is no partial sum.
    shares_head = 1 in heads.values() and set(heads.values()) != {1}
    return Rule(dims, linear=["+".join(map(operand.format, _ROTATED))], exchanged={"h": 0} if shares_head else {})


class FusedRotaryPositionEmbedding(OpDef):
    """Rotates pairs of each head's elements by their position: neighbours in the neox style, or else the two halves.

    What lies past the width of `sin` stays as it is. Without `sin` and `cos`, the angles come from `rotary_emb_base`.
    """

    name = "pd_op.fused_rotary_position_embedding"
    signature = "q, k?, v?, sin?, cos?, position_ids? -> out_q, out_k, out_v"
    attrs = {
        "use_neox_rotary_style": Attr("bool", True),
        "time_major": Attr("bool", False),
        "rotary_emb_base": Attr("f32", 10000.0),
    }
    grad = "sin?, cos?, position_ids?, out_q_grad, out_k_grad?, out_v_grad? -> q_grad, k_grad, v_grad"
    may_be_redefined = True

    def infer(self, c: Call) -> Inferred:
        return [*_check(c, _ROTATED)]

    def rule(self, c: Call) -> Rule:
        return _rule(c, "{}", "out_{}")

    def flops(self, c: Call) -> int:
        return 3 * sum(spec.size for spec in (c.q, c.k, c.v) if spec)

    def index_limits(self, c: Call) -> dict[str, int]:
        return {} if c.position_ids is None else {"position_ids": _positions(c.sin)}

    def grad_infer(self, g: Call) -> Inferred:
        return [*_check(g, [f"out_{name}_grad" for name in _ROTATED])]

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        return _rule(g, "out_{}_grad", "{}_grad")

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        # Paddle's kernel always takes a gradient for q, and writes a result for each one that it takes.
        incoming = [
            getattr(v, f"out_{name}_grad") or b.zeros_like(getattr(v, name)) if name == "q" or name in needed else None
            for name in _ROTATED
        ]
        attrs = {name: c.arguments[name] for name in self.attrs}
        return dict(zip(_ROTATED, b.emit(f"{self.name}_grad", v.sin, v.cos, v.position_ids, *incoming, **attrs)))

    def kernels(self, c: Call) -> list[Kernel]:
        """A product with the cosines, and one with the sines for each half."""
        halves = [Kernel(1.5 * spec.nbytes, spec.size / 2) for spec in made_by(c)]
        return [*(Kernel(2 * spec.nbytes, spec.size) for spec in made_by(c)), *halves, *halves]

    grad_kernels = kernels
