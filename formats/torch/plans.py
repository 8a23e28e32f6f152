"""A `transformers` model's own tensor-parallel plan, as a plan file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ...core.diagnostics import PirError, require


def plan_from_transformers(model: Any, inputs: Iterable[str], mesh: Mapping[str, int], axis: str = "tp") -> str:
    """The text of a plan for `--shard`. `axis` splits the weights, and the other axes split the batch of `inputs`.

    A weight whose style is neither by columns nor by rows is replicated.
    """
    import tomlkit

    styles = dict(getattr(model, "tp_plan", None) or {})
    if not styles:
        hint = "write a plan file that marks its weights colwise and rowwise"
        raise PirError(f"{type(model).__name__} has no tensor-parallel plan", hint=hint)
    require(axis in mesh, f"the mesh has no axis '{axis}'")
    tensors = {name: ["replicate" if other == axis else "shard(0)" for other in mesh] for name in inputs}
    for name, _ in model.named_parameters():
        found = (styles[glob] for path in (name, name.rpartition(".")[0]) for glob in styles if fnmatchcase(path, glob))
        style = next((word for word in str(next(found, "")).split("_") if word in ("colwise", "rowwise")), "replicate")
        tensors[name] = [style if other == axis else "replicate" for other in mesh]
    return tomlkit.dumps({"mesh": dict(mesh), "tensors": tensors})
