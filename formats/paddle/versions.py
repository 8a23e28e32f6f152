"""The attributes that Paddle 3.3 gives each op, and how JSON from earlier releases differs."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...dialects.opdef.schema import Attr, OpSchema

# Each format version's new attributes, with the value that keeps an older program's meaning. Its other changes only
# widen a type, which `paddle_attrs` covers.
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    3: {
        "pd_op.repeat_interleave": {"output_size": -1},
        "pd_op.repeat_interleave_with_tensor_index": {"output_size": -1},
    },
    4: {
        "pd_op.moe_permute": {"using_ue8m0_scale": False, "return_expert_indices": False, "override_buffer_size": -1},
        "pd_op.moe_unpermute": {"using_ue8m0_scale": False, "using_weighted_combine": False},
    },
}


def added_since(version: int, name: str) -> dict[str, Any]:
    return {key: value for later, ops in _ADDED.items() if later > version for key, value in ops.get(name, {}).items()}


@cache
def _table(file: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name(file).read_text("utf-8"))


class Ports(NamedTuple):
    """Paddle's names for an op's operands and results, and for the operands that it overwrites."""

    operands: list[str]
    results: list[str]
    written: list[str]


def paddle_ports(name: str) -> Ports | None:
    """Only for an op that has a gradient op or an in-place form, and for those."""
    dialect, _, short_name = name.partition(".")
    entry = _table("ports.json").get(short_name)
    if dialect != "pd_op" or entry is None:
        return None
    return Ports(*map(str.split, entry))


def paddle_attrs(definition: OpSchema) -> dict[str, Attr]:
    """As Paddle itself declares them. This is all that is known of an op without a definition here."""
    entries = _table("attributes.json").get(definition.short_name, {}) if definition.dialect == "pd_op" else {}
    return {name: Attr(*entry) for name, entry in entries.items()}
