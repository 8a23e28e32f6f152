"""Python text for values and names. Nothing from a file reaches a program but through here."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence

from ...core.diagnostics import PirError, require
from ...dialects.dist.tensors import DTYPES

_SHORT_LIST = 4
_DIGITS = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")


class Code(str):
    """An expression, which `literal` leaves as it is."""


def literal(value: object) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, list) and len(value) > _SHORT_LIST:
        return f"⟦{'¦'.join(map(literal, value))}⟧"
    if isinstance(value, tuple | list):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else ascii(str(value))
    if value is None or isinstance(value, int | float | range):
        return repr(value)
    raise PirError(f"{value!r} cannot be written into a PyTorch program")


def index(number: int) -> Code:
    """A number that a loop may count through."""
    return Code(f"«{number}»")


def indexed(name: str) -> Code:
    """A name whose numbers a loop may count through."""
    is_plain = re.fullmatch(r"[\w.@/ :-]*", name, re.ASCII)
    return Code('ƒ"' + _DIGITS.sub(r"{«\1»}", name) + '"' if is_plain else literal(name))


def dtype_literal(dtype: str) -> Code:
    require(dtype in DTYPES, f"values of type {dtype} cannot be run")
    return Code(f"torch.{dtype}")


def ranks_literal(ranks: Sequence[int]) -> Code:
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    run = range(ranks[0], ranks[-1] + step, step)
    return Code(run if len(ranks) > 4 and tuple(run) == tuple(ranks) else literal(tuple(ranks)))


def identifier(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[-48:].lstrip("_0123456789").rstrip("_") or "x"


def comment(text: str) -> str:
    return "# " + "".join(c if c.isascii() and c.isprintable() else "?" for c in text)
