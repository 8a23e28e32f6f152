"""Finds a definition by name."""

from __future__ import annotations

import importlib
import pkgutil
import re
from functools import cache
from pathlib import Path

from ...core.diagnostics import require
from .schema import DEFINITIONS, Call, Inferred, OpSchema


class Unknown(OpSchema):
    """An op without a definition. It is read, printed and exported as it stands."""

    signature = "->"
    variadic = True
    has_regions = True
    has_effect = True
    is_known = False

    def infer(self, c: Call) -> Inferred:
        return list(c.results or ())


@cache
def load_definitions() -> None:
    dialects = __name__.rsplit(".", 2)[0]
    families = pkgutil.iter_modules([str(Path(__file__).parents[1] / "pd_op")])
    for module in (
        "pir.ops",
        "pir.experts",
        "pir.fitting",
        "pir.float8",
        "pir.gated",
        "pir.handing_over",
        "pir.head_loss",
        "pir.muon",
        "pir.packing",
        "pir.positions",
        "pir.rotate",
        "dist.ops",
        *(f"pd_op.{family.name}" for family in families),
    ):
        importlib.import_module(f"{dialects}.{module}")


def definition_named(name: str) -> OpSchema:
    found = DEFINITIONS.get(name)
    if found is None:
        load_definitions()
        require(re.fullmatch(r"\w+\.[\w.]+", name, re.ASCII), f"'{name}' is not an op name of the form dialect.op")
        found = DEFINITIONS.get(name) or DEFINITIONS.setdefault(name, type("Unknown", (Unknown,), {"name": name})())
    return found


def known_definitions() -> list[OpSchema]:
    load_definitions()
    return sorted((found for found in DEFINITIONS.values() if found.is_known), key=lambda found: found.name)
