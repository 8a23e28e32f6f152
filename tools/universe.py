"""Lets plain `xdsl-opt` find the dialects and passes. Nothing is imported until it is asked for."""

from functools import partial
from typing import cast

from xdsl.ir import Dialect
from xdsl.passes import ModulePass
from xdsl.transforms import get_all_passes
from xdsl.universe import Universe

from ..transforms import pass_named, pass_names


def _dialect(name: str) -> Dialect:
    from ..dialects.registry import dialect

    return dialect(name)


def _pass(name: str) -> type[ModulePass]:
    return cast("type[ModulePass]", pass_named(name))


UNIVERSE = Universe(
    all_dialects={name: partial(_dialect, name) for name in ("dist", "pd_op", "pir")},
    # There, cse, dce and canonicalize are xDSL's own, which the ops' traits keep safe.
    all_passes={name: partial(_pass, name) for name in sorted({*pass_names()} - {*get_all_passes()})},
)
