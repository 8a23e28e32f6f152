"""A sharding rule as text, which `--print-rules` writes and an unknown op may bring."""

from __future__ import annotations

import re

from ...core.diagnostics import PirError, counted, require
from ..dist.placement import REDUCE_TYPES
from .operation import Op, is_list, kind_of
from .rule import ADDITIVE, Rule
from .schema import Call, Port

RULE = "sharding_rule"
_TENSOR = r"\*|\(\)|[A-Za-z.]+|\[[A-Za-z.,()]+\]"
_SIDE = rf"(?:(?:{_TENSOR})(?:,(?:{_TENSOR}))*)?"
_HINT = 'write it as --print-rules does, such as "mk,kn->mn reduce=sum linear=0|1"'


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


def _dims(text: str) -> str | list[str]:
    if text.startswith("["):
        return [member.strip("()") for member in text[1:-1].split(",")]
    return text.strip("()")


def _settings(words: list[str], operands: list[Port]) -> dict[str, object]:
    names = {str(index): port.name for index, port in enumerate(operands)}
    settings: dict[str, object] = {}
    for word in words:
        key, _, value = word.partition("=")
        values = value.split("|")
        if key == "reduce" and value in REDUCE_TYPES:
            settings[key] = value
        elif key == "carries" and set(values) <= set(REDUCE_TYPES):
            settings[key] = values
        elif key == "linear" and set(re.split(r"[|+]", value)) <= names.keys():
            settings[key] = ["+".join(map(names.__getitem__, group.split("+"))) for group in values]
        else:
            raise PirError(f"cannot have '{word}'", hint=_HINT)
    return settings


def given_rule(op: Op) -> tuple[Rule, list[Port], list[Port]]:
    """The rule in the op's attribute, with the operands and results that it names. A null has no entry."""
    operands = [Port(f"operand {index}", is_list(value), True, None) for index, value in enumerate(op.operand_values)]
    results = [Port(f"result {index}", is_list(value), True, None) for index, value in enumerate(op.results)]
    text = op.attr(RULE)
    require(isinstance(text, str), "should be a string")
    if text == "replicated":
        return Rule(), operands, results
    formula, *words = re.sub(r"\s*(,|->)\s*", r"\1", text).split() or [""]
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", formula):
        raise PirError("cannot be read", hint=_HINT)
    dims: dict[str, str | list[str]] = {}
    sides = zip(formula.split("->"), (operands, results), (op.operand_values, op.results), ("operand", "result"))
    for side, ports, values, noun in sides:
        names = [port.name for port, value in zip(ports, values) if kind_of(value) is not None]
        entries = re.findall(_TENSOR, side)
        require(len(entries) == len(names), f"has {counted(len(entries), noun)}, but the op has {len(names)}")
        dims |= {name: _dims(entry) for name, entry in zip(names, entries) if entry != "*"}
    return Rule(dims, **_settings(words, operands)), operands, results  # pyright: ignore[reportArgumentType]
