"""Passes with faults, for the tests of the commands."""

from dataclasses import dataclass

from pir_opt import api


@dataclass(frozen=True)
class WrongSilu(api.Pass):
    """Takes `silu(x)` for `sigmoid(x)`."""

    name = "wrong-silu"

    def run(self, module):
        api.rewrite(module, lambda op, b: b.sigmoid(op.operands[0]) if op.name == "pd_op.silu" else None)


@dataclass(frozen=True)
class Chatty(api.Pass):
    """Remarks on each `relu`, and crashes on a `tanh`."""

    name = "chatty"

    def run(self, module):
        for op in api.ops(module):
            if op.name == "pd_op.relu":
                api.remark("a relu", op)
            if op.name == "pd_op.tanh":
                raise KeyError("tanh")
