"""Emits the update of a training step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from ...analysis.training import GRADIENT_NORM, GRADIENT_SUFFIX, LABEL_COUNT
from ...core.diagnostics import PirError
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.tensors import LOW, wide
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of, users_of
from ...dialects.opdef.terms import Term
from ...dialects.pd_op import CastOp
from ...dialects.pir.module import LEARNING_RATE, is_weight, name_of
from ..editing.editor import Editor, master_of

# Nearer to 1 than this, a beta's powers lose too much of their distance from 1 in float32.
_NEAREST_IN_FLOAT32 = 5e-5
_FEWEST_MATRICES = 4
# The kind that updates nothing, and leaves each gradient in the variable `<weight>@GRAD`.
HAND_OVER = "hand-over"


class ParamGroup(NamedTuple):
    """How some weights are updated."""

    kind: str
    lr: float
    momentum: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    # AdamW and Muon shrink the weight. The others add a multiple of it to the gradient.
    weight_decay: float = 0.0
    decays: bool = True
    nesterov: bool = False
    amsgrad: bool = False
    # The variables that hold the rate and, where a schedule changes that too, the momentum or `beta1`.
    rate_variable: str = LEARNING_RATE
    momentum_variable: str | None = None
    # Where a schedule changes `weight_decay`, the variable that holds it instead.
    decay_variable: str | None = None
    # For Muon: whether a step has the size of AdamW's, and the attributes of `pir.orthogonalize`.
    matches_adamw: bool = False
    iteration: tuple[tuple[str, Any], ...] = ()
    # For the kind `HAND_OVER`: what the gradient is multiplied by.
    scale: float = 1.0


def state_name(weight: str, slot: str) -> str:
    """Paddle's name for a variable of the optimizer, such as a weight's `moment1` or `beta1_pow_acc`."""
    return f"{weight}_{slot}_0"


class _Update:
    def __init__(self, editor: Editor, groups: Mapping[str, ParamGroup], is_optional: bool) -> None:
        self.editor, self.groups = editor, groups
        self.widened: dict[str, SSAValue] = {}
        self.weights: dict[str, list[Op]] = {}
        for op in filter(is_weight, editor.ops):
            self.weights.setdefault(name_of(op), []).append(op)
        outputs = [op for op in editor.ops if op.definition.publishes and name_of(op).endswith(GRADIENT_SUFFIX)]
        named = {name_of(op).removesuffix(GRADIENT_SUFFIX): op for op in outputs}
        self.gradients = {name: op.operand_values[0] for name, op in named.items() if name in self.weights}
        if not self.gradients and not is_optional:
            last = editor.ops[-1] if editor.ops else None
            raise PirError("the program has no gradients of weights", last, "run --backward first")
        self.count = named[LABEL_COUNT].operand_values[0] if LABEL_COUNT in named else None
        for name in (*self.gradients, *[LABEL_COUNT] * (self.count is not None)):
            editor.remove(named[name])
        self.gradients = {name: self._before_rounding(gradient) for name, gradient in self.gradients.items()}
        self.names = list(reversed(self.gradients))
        # Whether the step is skipped.
        self.skips: SSAValue | None = None

    def _before_rounding(self, gradient: SSAValue) -> SSAValue:
        """The fused loss has its weight's gradient in float32. Rounding a partial sum would need it reduced first."""
        cast = producer(gradient)
        if not isinstance(cast, CastOp) or cast.role != "backward" or spec_of(gradient).dtype not in LOW:
            return gradient
        is_shared = users_of(gradient) or list(self.gradients.values()).count(gradient) > 1
        if is_shared or spec_of(cast.x).dtype != "float32":
            return gradient
        self.editor.remove(cast)
        return cast.x

    def emitter(self, weight: Op) -> Emitter:
        return self.editor.at_end(weight, op_role="optimize", chunk_id=None, fwd_recompute_id=None)

    def gradient(self, name: str) -> SSAValue:
        """The gradient, in float32 at least."""
        if name not in self.widened:
            raw, b = self.gradients[name], self.emitter(self.weights[name][0])
            self.widened[name] = b.as_dtype(raw, wide(spec_of(raw).dtype), master_grad_cast=True)
        return self.widened[name]

    def norm(self, names: Sequence[str]) -> Term:
        """Each stage sums its own squares, so that one number crosses."""
        dtype = max(wide(spec_of(self.gradients[name]).dtype) for name in names)
        squares: dict[Mesh | None, list[tuple[SSAValue, Op]]] = {}
        for name in names:
            weight, gradient = self.weights[name][0], self.gradient(name)
            b = self.emitter(weight)
            square = b.as_dtype(b.squared_l2_norm(gradient), dtype)
            squares.setdefault(self.editor.meshes.get(weight), []).append((square, weight))
        sums = [self.emitter(group[0][1]).add_n([square for square, _ in group]) for group in squares.values()]
        b = self.emitter(self.weights[names[0]][0])
        return Term(b, b.sqrt(b.add_n(sums) if len(sums) > 1 else sums[0]))

    def factors(self, clip: float | None, skip_nonfinite: bool, grad_norm: bool) -> dict[str, SSAValue]:
        """What each gradient is multiplied by. All stages get theirs before any updates."""
        clipped = [name for name in self.names if clip and self.weights[name][0].flag("need_clip", True)]
        first, mean, limited = self.weights[(clipped or self.names)[0]][0], None, None
        if self.count is not None:
            count = Term(self.emitter(first), self.count).view(1)
            mean = count.to("bool").choose(count.reciprocal(), 0)
        norms = {}
        for names in dict.fromkeys(
            map(tuple, filter(None, (clipped, self.names if skip_nonfinite or grad_norm else ())))
        ):
            norm = self.norm(names)
            norms[names] = norm * Term(norm.b, mean.value).to(norm.dtype) if mean else norm
        b = self.emitter(first)
        if clipped:
            norm = Term(b, norms[tuple(clipped)].value)
            bound = Term(b, b.constant(clip or 0, norm.dtype, (1,)))
            limited = bound / norm.maximum(bound)
            limited = limited * Term(b, mean.value).to(norm.dtype) if mean else limited
        if grad_norm:
            b.raw(
                "pir.shadow_output", [b.reshape(norms[tuple(self.names)].value, [])], [], {"output_name": GRADIENT_NORM}
            )
        if skip_nonfinite:
            self.skips = b.logical_not(b.isfinite(norms[tuple(self.names)].value))
        found, shared, is_clipped = dict[str, SSAValue](), dict[object, SSAValue](), set(clipped)
        for name in self.names:
            weight, factor = self.weights[name][0], limited if name in is_clipped else mean
            if factor:
                key = self.editor.meshes.get(weight), factor.value
                found[name] = shared[key] = shared.get(key) or self.emitter(weight).reshape(factor.value, [])
        return found

    def run(self, factors: Mapping[str, SSAValue]) -> None:
        matrices: dict[object, list[tuple[Op, SSAValue]]] = {}
        for name in self.names:
            gradient, group = self.gradient(name), self.groups[name]
            if name in factors:
                b = self.emitter(self.weights[name][0])
                gradient = b.multiply(gradient, b.as_dtype(factors[name], spec_of(gradient).dtype))
            for weight in self.weights[name]:
                if group.kind == HAND_OVER:
                    self.hand_over(weight, gradient, group)
                    continue
                if group.kind != "muon":
                    self.step(weight, self.regularized(weight, gradient), group)
                    continue
                alike = self.editor.meshes.get(weight), spec_of(weight.results[0]), group.iteration
                matrices.setdefault(alike, []).append((weight, self.regularized(weight, gradient)))
        for members in matrices.values():
            mesh = self.editor.meshes.get(members[0][0])
            size = max(len(mesh.ranks) if mesh else 1, _FEWEST_MATRICES)
            for start in range(0, len(members), size):
                self.muon_steps(members[start : start + size])

    def hand_over(self, weight: Op, gradient: SSAValue, group: ParamGroup) -> None:
        param = weight.results[0]
        mesh = self.editor.meshes.get(weight)
        kept = self.editor.variable(name_of(weight) + GRADIENT_SUFFIX, spec_of(param), mesh, 0.0, weight)
        self.emitter(weight).emit("pir.hand_over_", param, gradient, kept, scale=group.scale)

    def exact(self, weight: Op) -> SSAValue:
        return master_of(self.editor, weight) if spec_of(weight.results[0]).dtype in LOW else weight.results[0]

    def state(self, weight: Op, slot: str) -> SSAValue:
        spec, mesh = spec_of(weight.results[0]), self.editor.meshes.get(weight)
        name = state_name(name_of(weight), slot)
        return self.editor.variable(name, spec.with_dtype(wide(spec.dtype)), mesh, 0.0, weight)

    def decayed(self, weight: Op, group: ParamGroup) -> SSAValue:
        """The weight times a decay that follows a schedule."""
        decay = self.editor.scalar(str(group.decay_variable), "float32", self.editor.meshes.get(weight), 0.0, weight)
        exact = Term(self.emitter(weight), self.exact(weight))
        return (exact * Term(exact.b, decay).view().to(exact.dtype)).value

    def regularized(self, weight: Op, gradient: SSAValue) -> SSAValue:
        """As in Paddle, a weight's own regularizer comes after clipping, and besides AdamW's decay."""
        b, group = self.emitter(weight), self.groups[name_of(weight)]
        l2 = weight.attr("l2_decay", 0) + group.weight_decay * (group.kind not in ("adamw", "muon"))
        if l2:
            gradient = b.add(gradient, b.scale(self.exact(weight), l2))
        if group.decay_variable and group.kind not in ("adamw", "muon"):
            decayed = self.decayed(weight, group)
            b = self.emitter(weight)
            gradient = b.add(gradient, decayed)
        if weight.attr("l1_decay"):
            exact, dtype = self.exact(weight), spec_of(gradient).dtype
            zero = b.zeros_like(exact)
            sign = b.subtract(*(b.cast(b.greater_than(*pair), dtype=dtype) for pair in ((exact, zero), (zero, exact))))
            gradient = b.add(gradient, b.scale(sign, weight.attr("l1_decay")))
        return gradient

    def muon_steps(self, members: Sequence[tuple[Op, SSAValue]]) -> None:
        """A stack can be split by its matrices, so each is orthogonalized whole, and on one rank."""
        directions: list[SSAValue] = []
        for weight, gradient in members:
            b, group = self.emitter(weight), self.groups[name_of(weight)]
            if spec_of(gradient).ndim != 2:
                raise PirError(f"Muon takes matrices, but '{name_of(weight)}' is {spec_of(gradient).plain}", weight)
            operands = weight.results[0], gradient, self.state(weight, "velocity"), self.skips
            _, direction = b.emit("pir.momentum_direction_", *operands, mu=group.momentum, use_nesterov=group.nesterov)
            directions.append(b.cast(direction, dtype="bfloat16"))
        b, settings = self.emitter(members[0][0]), dict(self.groups[name_of(members[0][0])].iteration)
        rows, columns = spec_of(directions[0]).shape
        stack = b.emit("pir.orthogonalize", b.stack(directions, axis=0), **settings)
        for (weight, gradient), matrix in zip(members, b.split_with_num(stack, 0, num=len(members))):
            b, group = self.emitter(weight), self.groups[name_of(weight)]
            size = 0.2 * math.sqrt(max(rows, columns)) if group.matches_adamw else math.sqrt(max(1, rows / columns))
            step = b.scale(b.cast(b.reshape(matrix, [rows, columns]), dtype=spec_of(gradient).dtype), size)
            if group.weight_decay and group.decays:
                step = b.add(step, b.scale(self.exact(weight), group.weight_decay))
            if group.decay_variable:
                decayed = self.decayed(weight, group)
                step = self.emitter(weight).add(step, decayed)
            self.step(weight, step, group._replace(kind="sgd"))

    def step(self, weight: Op, gradient: SSAValue, group: ParamGroup) -> None:
        editor, param = self.editor, weight.results[0]
        name, mesh, dtype = name_of(weight), editor.meshes.get(weight), wide(spec_of(param).dtype)
        rate = editor.scalar(group.rate_variable, "float32", mesh, group.lr, weight)
        first = group.momentum if group.kind == "momentum" else group.beta1
        varying = group.momentum_variable and editor.scalar(group.momentum_variable, "float32", mesh, first, weight)
        b = self.emitter(weight)
        rate = b.as_dtype(rate, dtype)
        rate = b.scale(rate, weight.attr("learning_rate")) if "learning_rate" in weight.attributes else rate
        arguments: dict[str, Any] = {"param": param, "grad": gradient, "learning_rate": rate}
        if spec_of(param).dtype in LOW:
            arguments |= {"master_param": self.exact(weight), "multi_precision": True}
        if group.kind in ("adam", "adamw"):
            arguments |= {
                key: self.state(weight, key) for key in ("moment1", "moment2", *["moment2_max"] * group.amsgrad)
            }
            arguments |= {"epsilon": group.epsilon, "amsgrad": group.amsgrad or None, "skip_update": self.skips}
            for key, beta in (("beta1", group.beta1), ("beta2", group.beta2)):
                kind = "float64" if 1 - beta < _NEAREST_IN_FLOAT32 else dtype
                arguments |= {
                    key: beta,
                    f"{key}_pow": editor.scalar(state_name(name, f"{key}_pow_acc"), kind, mesh, beta, weight),
                }
            arguments |= {"beta1": varying} if varying else {}
            arguments |= {"coeff": group.weight_decay, "with_decay": group.decays} if group.kind == "adamw" else {}
            if group.kind == "adamw" and group.decay_variable:
                self.shrink(b, weight, rate, editor.scalar(group.decay_variable, "float32", mesh, 0.0, weight))
        else:
            self.descent(b, weight, arguments, group, varying or None)
        b.emit(f"pd_op.{group.kind}_", **arguments)

    def shrink(self, b: Emitter, weight: Op, rate: SSAValue, decay: SSAValue) -> None:
        """AdamW's op takes its decay only as an attribute."""
        factor = 1 - Term(b, rate).to("float32") * Term(b, decay)
        if self.skips:
            factor = Term(b, self.skips).view().choose(1, factor)
        b.scale_(self.exact(weight), factor.value)

    def descent(
        self, b: Emitter, weight: Op, arguments: dict[str, Any], group: ParamGroup, mu: SSAValue | None
    ) -> None:
        """These ops cannot skip. With no gradient, no rate and a momentum of 1 they change nothing."""
        skips = self.skips and Term(b, self.skips).view()
        if skips:
            arguments |= {key: skips.choose(0, Term(b, arguments[key])).value for key in ("grad", "learning_rate")}
        if group.kind != "momentum":
            return
        velocity = self.state(weight, "velocity")
        arguments |= {"velocity": velocity, "mu": group.momentum, "use_nesterov": group.nesterov or None}
        if skips or mu:
            factor = Term(b, mu or b.constant(group.momentum, "float32", (1,)))
            if group.nesterov and mu:
                raise PirError("Nesterov's momentum cannot follow a schedule", weight, "set cycle_momentum=False")
            # The op multiplies by its own `mu` again.
            factor = (skips.choose(1, factor) if skips else factor) / (group.momentum if group.nesterov else 1)
            b.scale_(velocity, factor.value)
            arguments["mu"] = group.momentum if group.nesterov else 1.0


def add_update(
    editor: Editor, groups: Mapping[str, ParamGroup], clip: float | None, skip_nonfinite: bool, grad_norm: bool
) -> None:
    existing = next((op for op in editor.ops if op.definition.is_optimizer), None)
    if existing is not None:
        raise PirError("the program has an optimizer already", existing)
    # Where only inputs take gradients, there is nothing to hand over.
    is_optional = not grad_norm and all(group.kind == HAND_OVER for group in groups.values())
    is_optional &= bool(groups) or any(op.role == "backward" for op in editor.ops)
    update = _Update(editor, groups, is_optional)
    if update.names:
        update.run(update.factors(clip, skip_nonfinite, grad_norm))
