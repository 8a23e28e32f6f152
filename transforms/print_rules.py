from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import walk
from ..dialects.opdef.rule import ADDITIVE
from ..dialects.opdef.schema import Call, Port
from ..dialects.pir.module import body_ops, main_blocks
from .framework.base import Pass


def describe_rule(call: Call) -> str:
    """As in `mk,kn->mn reduce=sum linear=x|y`. A list is in brackets, and `*` is a tensor that stays whole."""
    rule, definition = call.sharding_rule, call.definition
    letters: dict[str, str] = {}

    def spelt(dims: str) -> str:
        return "".join(c if c.isascii() else letters.setdefault(c, f"<{len(letters)}>") for c in dims) or "()"

    def side(ports: tuple[Port, ...], kinds: list[object]) -> str:
        found = (
            rule.dims.get(port.name) for port, kind in zip(ports, kinds) if kind is not None and not port.is_setting
        )
        return ",".join(
            "*" if d is None else spelt(d) if isinstance(d, str) else f"[{','.join(map(spelt, d))}]" for d in found
        )

    if not rule.dims:
        return "replicated"
    operands = side(definition.operands, [call.arguments[port.name] for port in definition.operands])
    results = side(definition.results, list(call.results or ()))
    words = [f"{operands}->{results}"]
    if results and any(c.isalpha() and any(c not in part for part in results.split(",")) for c in operands):
        words.append(f"reduce={rule.reduce}")
    if rule.linear:
        words.append(f"linear={'|'.join(rule.linear)}")
        if tuple(rule.carries) != ADDITIVE:
            words.append(f"carries={'|'.join(rule.carries)}")
    if rule.exchanged:
        words.append(f"exchanged={''.join(rule.exchanged)}")
    return " ".join(words)


@dataclass(frozen=True)
class PrintRules(Pass):
    """Gives each op its sharding rule as the attribute `sharding_rule`, for reading and for FileCheck.

    Letters are factors, as in einsum, and `.` is a dimension that stays whole. `reduce` says what a split
    factor that a result lacks leaves, and `linear` names the operands through which a partial may pass.
    """

    name = "print-rules"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        for op in (op for block in main_blocks(module) for op in walk(body_ops(block))):
            if not op.definition.is_plumbing and not op.definition.variadic:
                op.set_attr("sharding_rule", describe_rule(call_of(op)))
