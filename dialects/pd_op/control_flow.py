"""`if` and `while`. Their bodies are split like any other code, and their conditions are replicated."""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import OpDef, define
from ..opdef.schema import Call, Inferred


class _Branching(OpDef):
    signature = "->"
    variadic = True
    has_regions = True
    has_effect = True

    def infer(self, c: Call) -> Inferred:
        condition = c.inputs[0] if c.inputs else None
        is_flag = isinstance(condition, Spec) and condition.dtype == "bool" and condition.size == 1
        require(is_flag, "the first operand should be one boolean")
        return list(c.results or ())


define("pd_op.if", _Branching, "Runs its first region if the operand is true, and its second otherwise.")
define("pd_op.while", _Branching, "Runs its region while the condition holds. The region yields it, then the values.")
