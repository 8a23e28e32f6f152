"""A `transformers` model's own tensor-parallel plan, as a plan file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ...core.diagnostics import require


def plan_from_transformers(model: Any, inputs: Iterable[str], mesh: Mapping[str, int], axis: str = "tp") -> str:
    """The text of a plan for `--shard`. `axis` splits the weights, and the other axes split the batch of `inputs`.

    A weight whose style is neither by columns nor by rows, such as a packed one, is replicated.
    """
    import tomlkit

    styles = getattr(model, "tp_plan", None)
    require(styles, f"{type(model).__name__} has no tensor-parallel plan")
    require(axis in mesh, f"the mesh has no axis '{axis}'")
    tensors = {name: ["replicate" if other == axis else "shard(0)" for other in mesh] for name in inputs}
    for name, _ in model.named_parameters():
        found = (style for layer, style in dict(styles or {}).items() if fnmatchcase(name.rpartition(".")[0], layer))
        words = str(next(found, "")).split("_")
        style = next((word for word in words if word in ("colwise", "rowwise") and "packed" not in words), "replicate")
        tensors[name] = [style if other == axis else "replicate" for other in mesh]
    return tomlkit.dumps({"mesh": dict(mesh), "tensors": tensors})
