from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...core.diagnostics import PirError, warn
from ...dialects.opdef.catalog import definition_named
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import bodies_of, body_ops, nested_blocks, set_body, without_dead_ops
from ..framework.base import Pass
from .expanding import Replacement
from .gradients import by_own_operands, by_shared_forward, forward_op_of
from .in_place import as_op_and_write
from .selection import reduce_selections
from .structured import STRUCTURED, as_control_flow
from .table import DECOMPOSITIONS, load_decompositions

_SELECTION = "pd_op.masked_select"


def _has_meaning(name: str) -> bool:
    """Whether the op is defined or decomposed, or is the in-place form or the gradient of one that is."""
    if name in DECOMPOSITIONS or definition_named(name).is_known:
        return True
    stem = name.removesuffix("_" if name.endswith("_") else "_grad")
    if stem == name or not name.startswith("pd_op.") or stem.endswith((".", "_grad_")):
        return False
    return _has_meaning(stem) or f"{stem}_" in DECOMPOSITIONS


def _candidates(ops: list[Op]) -> list[Op]:
    special = [op for op in ops if op.definition.is_composite or not op.definition.is_known]
    if any(not op.definition.is_known for op in special):
        load_decompositions()
    return [op for op in special if _has_meaning(op.name) or op.name in (_SELECTION, *STRUCTURED)]


def can_decompose(block: Block) -> bool:
    ops = body_ops(block)
    return bool(_candidates(ops)) or any(_candidates(body_ops(body)) for body in nested_blocks(ops))


def _is_derived(op: Op, suffix: str) -> bool:
    """Whether its meaning follows from that of the op without the suffix."""
    return op.name.endswith(suffix) and not op.definition.is_known and op.name not in DECOMPOSITIONS


def _replace(op: Op, gradients: Sequence[Op]) -> list[Op]:
    """Returns the new ops. `gradients` read the op's results, so they are replaced with it or not at all."""
    own = Replacement.of(op)
    others = [Replacement.of(gradient) for gradient in gradients]
    try:
        if gradients:
            by_shared_forward(own, others, _decompose_or_raise)
        elif _is_derived(op, "_grad"):
            by_own_operands(own, _decompose_or_raise)
        else:
            own.expand()
    except PirError:
        for replacement in (*others, own):
            replacement.abandon()
        raise
    for replacement in (*others, own):
        replacement.commit()
    return [new for replacement in (own, *others) for new in replacement.b.ops]


def _replace_all(candidates: Sequence[Op], is_strict: bool) -> list[Op]:
    gradients: dict[Op, list[Op]] = {}
    for op in candidates:
        if _is_derived(op, "_grad") and (forward := forward_op_of(op)):
            gradients.setdefault(forward, []).append(op)
    sharing = {op for own in gradients.values() for op in own}
    made: list[Op] = []
    for op in candidates:
        if op in sharing:
            continue
        try:
            made += _replace(op, gradients.get(op, ()))
        except PirError as error:
            if is_strict:
                raise
            state = "as it is" if op.definition.is_known else "an unknown op"
            warn(f"{op.name} stays {state}, because {error.message}", op)
    return made


def _decompose_or_raise(block: Block) -> None:
    decompose(block, is_strict=True)


def decompose(block: Block, is_strict: bool = False) -> None:
    """An op that cannot be written in others gives a warning, or with `is_strict` an error."""
    ops = body_ops(block)
    candidates = _candidates(ops)
    for op in candidates:
        if op.name in STRUCTURED:
            as_control_flow(op)
        elif op.name == _SELECTION:
            reduce_selections(op)
        elif _is_derived(op, "_"):
            as_op_and_write(op)
    if candidates:
        ops = body_ops(block)
    for op in ops:
        for body in bodies_of(op) if op.regions else ():
            decompose(body, is_strict)
    if not candidates:
        return
    candidates = [op for op in _candidates(ops) if op.name != _SELECTION and not _is_derived(op, "_")]
    while candidates:
        candidates = _candidates(_replace_all(candidates, is_strict))
    set_body(block, without_dead_ops(body_ops(block), lambda op: not op.operand_values or op.definition.is_plumbing))


@dataclass(frozen=True)
class Decompose(Pass):
    """Spells the long tail of Paddle's ops in those that have a definition. Passes that need it run it by themselves.

    It covers activations, losses, norms, pooling, resizing, indexing, `einsum` and `rnn`. The gradient op of such an op
    becomes the backward of its decomposition, and an in-place form the op and a write. `scf.if` and `scf.for` become
    `if` and `while`. An op that it cannot spell exactly stays as it is, with a warning.
    """

    name = "decompose"

    def run(self, module: ModuleOp) -> None:
        decompose(module.body.block)
