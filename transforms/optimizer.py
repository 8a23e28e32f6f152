from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..analysis.training import GRADIENT_SUFFIX
from ..core.diagnostics import PirError, nearest, warn
from ..dialects.dist.mesh import Mesh
from ..dialects.dist.tensors import LOW, wide
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import Op, spec_of
from ..dialects.pir.module import LEARNING_RATE, is_weight, name_of
from .editing.editor import Editor, master_of
from .framework.base import Pass, option

KINDS = ("sgd", "momentum", "adam", "adamw")


class _Update:
    def __init__(self, editor: Editor, options: "Optimizer") -> None:
        self.editor, self.options = editor, options
        self.widened: dict[str, SSAValue] = {}
        self.weights: dict[str, list[Op]] = {}
        for op in filter(is_weight, editor.ops):
            self.weights.setdefault(name_of(op), []).append(op)
        outputs = [op for op in editor.ops if op.definition.publishes and name_of(op).endswith(GRADIENT_SUFFIX)]
        named = {name_of(op).removesuffix(GRADIENT_SUFFIX): op for op in outputs}
        self.gradients = {name: op.operand_values[0] for name, op in named.items() if name in self.weights}
        if not self.gradients:
            raise PirError(
                "the program has no gradients of weights",
                editor.ops[-1] if editor.ops else None,
                "run --backward first",
            )
        for name in self.gradients:
            editor.remove(named[name])
        self.undecayed: set[str] = set()
        for glob in options.no_decay.split(",") if options.no_decay else ():
            matched = {name for name in self.weights if glob.strip() == name or fnmatchcase(name, glob.strip())}
            if not matched:
                warn(f"no-decay: no weight matches '{glob}'", hint=nearest(glob, self.weights))
            self.undecayed |= matched

    def emitter(self, weight: Op) -> Emitter:
        return self.editor.at_end(weight, op_role="optimize", chunk_id=None, fwd_recompute_id=None)

    def gradient(self, name: str) -> SSAValue:
        """The gradient, in float32 at least."""
        if name not in self.widened:
            raw, b = self.gradients[name], self.emitter(self.weights[name][0])
            self.widened[name] = b.as_dtype(raw, wide(spec_of(raw).dtype), master_grad_cast=True)
        return self.widened[name]

    def clip_factors(self, names: Sequence[str], limit: float) -> dict[Mesh | None, SSAValue]:
        """Each stage sums its own squares, so that one number crosses. All get the factor before any updates."""
        dtype = max(wide(spec_of(self.gradients[name]).dtype) for name in names)
        squares: dict[Mesh | None, list[tuple[SSAValue, Op]]] = {}
        for name in names:
            weight, gradient = self.weights[name][0], self.gradient(name)
            b = self.emitter(weight)
            squares.setdefault(self.editor.meshes.get(weight), []).append(
                (b.as_dtype(b.squared_l2_norm(gradient), dtype), weight)
            )
        sums = [self.emitter(group[0][1]).add_n([square for square, _ in group]) for group in squares.values()]
        b = self.emitter(self.weights[names[0]][0])
        norm, bound = b.sqrt(b.add_n(sums) if len(sums) > 1 else sums[0]), b.constant(limit, dtype, (1,))
        factor = b.divide(bound, b.maximum(norm, bound))
        return {mesh: self.emitter(group[0][1]).reshape(factor, []) for mesh, group in squares.items()}

    def run(self) -> None:
        names = list(reversed(self.gradients))
        clipped = [name for name in names if self.weights[name][0].flag("need_clip", True)]
        factors = self.clip_factors(clipped, self.options.clip) if self.options.clip and clipped else {}
        for name in names:
            gradient = self.gradient(name)
            if factors and self.weights[name][0].flag("need_clip", True):
                b, factor = self.emitter(self.weights[name][0]), factors[self.editor.meshes.get(self.weights[name][0])]
                gradient = b.multiply(gradient, b.as_dtype(factor, spec_of(gradient).dtype))
            for weight in self.weights[name]:
                self.update(weight, gradient)

    def update(self, weight: Op, gradient: SSAValue) -> None:
        editor, options, param = self.editor, self.options, weight.results[0]
        name, mesh, dtype = name_of(weight), editor.meshes.get(weight), wide(spec_of(param).dtype)

        def state(suffix: str) -> SSAValue:
            return editor.variable(f"{name}_{suffix}_0", spec_of(param).with_dtype(dtype), mesh, 0.0, weight)

        rate = editor.scalar(LEARNING_RATE, "float32", mesh, options.lr, weight)
        b = self.emitter(weight)
        rate = b.as_dtype(rate, dtype)
        rate = b.scale(rate, weight.attr("learning_rate")) if "learning_rate" in weight.attributes else rate
        exact = master_of(editor, weight) if spec_of(param).dtype in LOW else param
        # As in Paddle, a weight's own regularizer comes after clipping, and besides AdamW's decay.
        if weight.attr("l2_decay"):
            gradient = b.add(gradient, b.scale(exact, weight.attr("l2_decay")))
        if weight.attr("l1_decay"):
            zero = b.zeros_like(exact)
            sign = b.subtract(*(b.cast(b.greater_than(*pair), dtype=dtype) for pair in ((exact, zero), (zero, exact))))
            gradient = b.add(gradient, b.scale(sign, weight.attr("l1_decay")))
        arguments: dict[str, Any] = {"param": param, "grad": gradient, "learning_rate": rate}
        if spec_of(param).dtype in LOW:
            arguments |= {"master_param": exact, "multi_precision": True}
        if options.kind == "momentum":
            arguments |= {"velocity": state("velocity"), "mu": options.momentum}
        elif options.kind != "sgd":
            arguments |= {"moment1": state("moment1"), "moment2": state("moment2"), "epsilon": options.epsilon}
            for key, beta in (("beta1", options.beta1), ("beta2", options.beta2)):
                arguments |= {
                    key: beta,
                    f"{key}_pow": editor.scalar(f"{name}_{key}_pow_acc_0", dtype, mesh, beta, weight),
                }
        if options.kind == "adamw":
            arguments |= {"coeff": options.weight_decay, "with_decay": name not in self.undecayed}
        b.emit(f"pd_op.{options.kind}_", **arguments)


@dataclass(frozen=True)
class Optimizer(Pass):
    """Turns the outputs `<weight>@GRAD` into updates, with Paddle's defaults and Paddle's names for the state.

    State is placed like its weight and set in startup. A 16-bit weight gets a float32 master. The learning
    rate is the variable `learning_rate_0`, which a feed can schedule. A weight's attribute `learning_rate` multiplies
    it, and its `l1_decay` or `l2_decay` is added to its gradient.
    """

    name = "optimizer"
    accepts_scheduled = False

    kind: str = option("adamw", "sgd, momentum, adam or adamw")
    lr: float = option(0.001, "the learning rate")
    momentum: float = option(0.9, "for momentum")
    beta1: float = option(0.9, "for adam and adamw")
    beta2: float = option(0.999, "for adam and adamw")
    epsilon: float = option(1e-8, "for adam and adamw")
    weight_decay: float = option(0.01, "for adamw")
    clip: float | None = option(None, "the largest global norm of the gradients, over all stages; 0 is none")
    no_decay: str | None = option(None, "weights that get no weight decay, as globs: bias*,*norm*")

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.kind.lower())
        self.check(self.kind in KINDS, f"kind is one of {', '.join(KINDS)}, not '{self.kind}'")
        self.check(min(self.lr, self.momentum, self.epsilon, self.weight_decay) >= 0, "no setting can be negative")
        self.check(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "beta1 and beta2 lie from 0 up to 1")
        self.check(self.clip is None or self.clip >= 0, "clip cannot be negative")
        for name in ("lr", "momentum", "epsilon", "weight_decay", "clip"):
            self.check_float32(name)

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        existing = next((op for op in editor.ops if op.definition.is_optimizer), None)
        if existing is not None:
            raise PirError("the program has an optimizer already", existing)
        if self.kind != "adamw" and (self.no_decay or self.weight_decay not in (0, Optimizer.weight_decay)):
            warn(
                f"{'no-decay' if self.no_decay else 'weight-decay'} has no effect with kind={self.kind}",
                hint="use kind=adamw",
            )
        _Update(editor, self).run()
        editor.finish()
