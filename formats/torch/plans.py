"""A `transformers` model's own tensor-parallel plan, as a plan file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ...core.diagnostics import PirError, require


def own_styles(model: Any) -> dict[str, str]:
    """By the names of the weights of the layers that the model's plan covers.

    A projection whose result the plan gathers is left open, since its parts can be split.
    """
    from .stored import pretrained_parts, without_adapter

    found: dict[str, str] = {}
    for prefix, part in pretrained_parts(model):
        styles = {glob: str(style) for glob, style in (getattr(part, "tp_plan", None) or {}).items()}
        covered = {glob.rpartition(".")[0] for glob, style in styles.items() if style in ("colwise", "rowwise")}
        for name, _ in part.named_parameters():
            layer = without_adapter(name).rpartition(".")[0]
            style = next((styles[glob] for glob in styles if fnmatchcase(layer, glob)), None)
            if style in ("colwise", "rowwise"):
                found[prefix + name] = style
            elif ".lora_" in name or (
                style is None and any(fnmatchcase(layer.rpartition(".")[0], glob) for glob in covered)
            ):
                found[prefix + name] = "replicate"
    return found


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
