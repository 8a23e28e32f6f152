from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from xdsl.dialects.builtin import ModuleOp

from ...analysis.layers import repeated_layers
from ...analysis.training import readers_of
from ...core.diagnostics import nearest, warn
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pir.module import is_weight, name_of
from ..editing.editor import Editor
from ..framework.base import Pass, option
from .update import HAND_OVER, ParamGroup, add_update

KINDS = ("sgd", "momentum", "adam", "adamw", "muon", HAND_OVER)


def _hidden_matrices(ops: Sequence[Op]) -> set[str]:
    """Those inside the repeated layers. Without any, all that are neither a table nor the last product's."""
    weights = [op for op in ops if is_weight(op) and spec_of(op.results[0]).ndim == 2]
    users = {name_of(op): [user for user in readers_of(op.results[0]) if user.role == "forward"] for op in weights}
    users = {name: own for name, own in users.items() if not any(user.definition.looks_up for user in own)}
    layer_of = repeated_layers(ops)
    inside = {name for name, own in users.items() if any(layer_of(user.attr("struct_name", "")) for user in own)}
    last = next((op for op in reversed(ops) if op.role == "forward" and op.definition.is_product), None)
    return inside or {name for name, own in users.items() if last not in own}


@dataclass(frozen=True)
class Optimizer(Pass):
    """Turns the outputs `<weight>@GRAD` into updates, with Paddle's defaults and Paddle's names for the state.

    State is placed like its weight and set in startup. A 16-bit weight gets a float32 master. The learning
    rate is the variable `learning_rate_0`, which a feed can schedule. A weight's attribute `learning_rate` multiplies
    it, and its `l1_decay` or `l2_decay` is added to its gradient.

    `muon` is PyTorch's, for the matrices inside the layers, with steps scaled to the size of AdamW's. The other
    weights get AdamW. `hand-over` updates nothing, and leaves each gradient in the variable `<weight>@GRAD`, for an
    optimizer outside the program.
    """

    name = "optimizer"
    accepts_scheduled = False

    kind: str = option("adamw", "sgd, momentum, adam, adamw, muon or hand-over")
    lr: float = option(0.001, "the learning rate")
    momentum: float = option(0.9, "for momentum and muon")
    beta1: float = option(0.9, "for adam and adamw")
    beta2: float = option(0.999, "for adam and adamw")
    epsilon: float = option(1e-8, "for adam and adamw")
    weight_decay: float = option(0.01, "for adamw and muon")
    clip: float | None = option(None, "the largest global norm of the gradients, over all stages; 0 is none")
    no_decay: str | None = option(None, "weights that get no weight decay, as globs: bias*,*norm*")
    skip_nonfinite: bool = option(False, "change nothing in a step whose gradients are not all finite")
    grad_norm: bool = option(False, "yield the gradients' norm before clipping, as `grad_norm`")

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.kind.lower())
        self.check(self.kind in KINDS, f"kind is one of {', '.join(KINDS)}, not '{self.kind}'")
        self.check(min(self.lr, self.momentum, self.epsilon, self.weight_decay) >= 0, "no setting can be negative")
        self.check(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "beta1 and beta2 lie from 0 up to 1")
        self.check(self.clip is None or self.clip >= 0, "clip cannot be negative")
        for name in ("lr", "momentum", "epsilon", "weight_decay", "clip"):
            self.check_float32(name)

    def _undecayed(self, weights: Collection[str]) -> set[str]:
        found: set[str] = set()
        for glob in self.no_decay.split(",") if self.no_decay else ():
            matched = {name for name in weights if glob.strip() == name or fnmatchcase(name, glob.strip())}
            if not matched:
                warn(f"no-decay: no weight matches '{glob}'", hint=nearest(glob, weights))
            found |= matched
        return found

    def groups(self, ops: Sequence[Op]) -> dict[str, ParamGroup]:
        """How each weight is updated."""
        decays = self.kind in ("adamw", "muon")
        if not decays and (self.no_decay or self.weight_decay not in (0, Optimizer.weight_decay)):
            unused = "no-decay" if self.no_decay else "weight-decay"
            warn(f"{unused} has no effect with kind={self.kind}", hint="use kind=adamw")
        names = dict.fromkeys(name_of(op) for op in ops if is_weight(op))
        usual = ParamGroup(
            self.kind, self.lr, self.momentum, self.beta1, self.beta2, self.epsilon, self.weight_decay * decays
        )
        groups = dict.fromkeys(names, usual._replace(kind="adamw") if self.kind == "muon" else usual)
        if self.kind == "muon":
            groups |= dict.fromkeys(_hidden_matrices(ops), usual._replace(nesterov=True, matches_adamw=True))
        return groups | {name: groups[name]._replace(decays=False) for name in self._undecayed(names)}

    def run(self, module: ModuleOp) -> None:
        editor = Editor(module.body.block)
        add_update(editor, self.groups(editor.ops), self.clip, self.skip_nonfinite, self.grad_norm)
        editor.finish()
