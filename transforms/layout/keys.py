"""A layout: the keys that say how a training job is spread over its devices. docs/planning.md explains each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...analysis.sharding.stages import place_of
from ...core.diagnostics import UsageError, nearest
from ...dialects.dist.mesh import Mesh
from ..editing.meshes import stage_mesh
from ..offload.choosing import KINDS
from ..pipeline.schedules import SCHEDULES, W, Work, schedule_named, zero_bubble_v

# These keys change what one device computes, so they are never searched.
ARITHMETIC = ("fused_attention", "compiled", "fused_loss", "dtype", "fp8", "unpad")
# With all of these fixed, the user has named one layout, and the search leaves the `REFINEMENTS` off.
DEFINING = ("dp", "tp", "pp", "cp", "vpp", "micro_batch", "sp", "zero", "recompute")
REFINEMENTS = ("tp_overlap", "zero_group", "schedule")
RECOMPUTE = ("none", "selective", "full")
# A key that is not listed here takes any positive integer.
_CHOICES: dict[str, tuple[int | str, ...]] = {
    "sp": (0, 1),
    "zero": (0, 1, 2, 3),
    "recompute": (*RECOMPUTE, "auto"),
    "fused_attention": (0, 1),
    "compiled": (0, 1),
    "fused_loss": (0, 1),
    "fp8": (0, 1),
    "unpad": (0, 1),
    "tp_overlap": (0, 1),
    "accumulate": ("f32", "bf16"),
    "dtype": ("f32", "bf16"),
}
# These keys are not printed while they have their defaults.
_RARE = ("accumulate", "dtype", "fp8", "unpad", *REFINEMENTS, "keep", "tiles", "offload", "offload_share")
_PERCENTAGES = {"keep": range(101), "offload_share": range(1, 101)}


class ParallelLayout(NamedTuple):
    """It is a tuple, because a search makes and compares some hundred thousand of them."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    vpp: int = 1
    micro_batch: int = 1
    sp: int = 0
    zero: int = 0
    recompute: str = "none"
    fused_attention: int = 1
    compiled: int = 0
    accumulate: str = "f32"
    fused_loss: int = 1
    dtype: str = "bf16"
    fp8: int = 0
    tp_overlap: int = 0
    # 0 stands for all the ranks that ZeRO could shard over.
    zero_group: int = 0
    # The empty name stands for 1f1b, or with chunks for the interleaved schedule.
    schedule: str = ""
    unpad: int = 1
    # Under `recompute=auto`, the percentage of a layer's activations that is not computed again.
    keep: int = 0
    tiles: int = 1
    offload: str = "none"
    # The percentage that moves of the last kind in `offload`.
    offload_share: int = 100

    @staticmethod
    def of(given: str | Mapping[str, Any]) -> ParallelLayout:
        """The layout with these keys, and the defaults for the rest."""
        return ParallelLayout(**fixed_keys(given))

    def to_dict(self) -> dict[str, int | str]:
        shown: dict[str, int | str] = {}
        for key, value in self._asdict().items():
            is_asked_for = key == "keep" and self.recompute == "auto"
            if key not in _RARE or value != self._field_defaults[key] or is_asked_for:
                shown[key.replace("_", "-")] = value
        return shown

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.to_dict().items())

    @property
    def stage_size(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def devices(self) -> int:
        return self.stage_size * self.pp

    def offloaded_share(self, kind: str) -> int:
        """The percentage of that kind of tensors that is kept on the host."""
        kinds = self.offload.split("+")
        if kind == kinds[-1]:
            return self.offload_share
        if kind in kinds:
            return 100
        return 0

    @property
    def rows(self) -> int:
        """The rows of one micro-batch, over all data-parallel ranks."""
        return self.dp * self.micro_batch

    @property
    def mesh(self) -> Mesh:
        """The mesh of the first stage."""
        return stage_mesh(self.dp, self.ep, self.cp, self.tp)

    @property
    def schedule_name(self) -> str:
        if self.schedule:
            return self.schedule
        if self.vpp > 1:
            return "interleaved"
        return "1f1b"

    def works(self, stage: int, micro_batches: int) -> list[Work]:
        """The forward and backward passes that a stage runs, in their order."""
        function = schedule_named(self.schedule_name)
        assert function is not None
        return list(function(stage, self.pp, micro_batches, self.vpp))

    @property
    def v_shape(self) -> bool:
        return bool(self.schedule) and schedule_named(self.schedule) is zero_bubble_v

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are jobs of their own."""
        return bool(self.schedule) and W(0) in self.works(0, 1)

    def places(self, stage: int) -> list[int]:
        """Where each of a stage's chunks comes on a micro-batch's way through the pipeline."""
        return [place_of(chunk, stage, self.pp, self.v_shape) for chunk in range(self.vpp)]

    def on_one_stage(self) -> ParallelLayout:
        """The layout without its pipeline, but with the same kinds of job."""
        if self.splits_backward:
            return self._replace(pp=1, vpp=1, schedule="zero-bubble")
        return self._replace(pp=1, vpp=1, schedule="")

    def micro_batches(self, global_batch: int) -> int:
        return global_batch // self.rows


def _offload_of(text: str) -> str:
    kinds = text.split("+")
    if not set(kinds) <= set(KINDS):
        raise UsageError(f"in a layout, offload is none, or some of {', '.join(KINDS)} joined by +, not '{text}'")
    return "+".join(kind for kind in KINDS if kind in kinds)


def _value_of(key: str, name: str, text: str) -> int | str:
    value = {"true": 1, "false": 0}.get(text, text)
    if text.isdecimal() and len(text) < 10:
        value = int(text)
    if value == ParallelLayout._field_defaults[name]:
        return value
    if name == "offload":
        return _offload_of(text)
    if name in _PERCENTAGES:
        if value not in _PERCENTAGES[name]:
            raise UsageError(f"in a layout, {key} lies from {_PERCENTAGES[name][0]} to 100, and is not '{text}'")
        return value
    choices = _CHOICES.get(name)
    if name == "schedule":
        choices = tuple(SCHEDULES)
    if choices is not None and value not in choices:
        raise UsageError(f"in a layout, {key} is one of {', '.join(map(str, choices))}, not '{text}'")
    if choices is None and not (isinstance(value, int) and value > 0):
        raise UsageError(f"in a layout, {key} is a positive integer, not '{text}'")
    return value


def fixed_keys(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Reads a text such as `tp=8 zero=1`, or a dict of the same. The result has the names of the layout's fields."""
    if isinstance(given, str):
        pairs = [word.partition("=")[::2] for word in given.replace(",", " ").split()]
    else:
        pairs = list((given or {}).items())
    fixed: dict[str, Any] = {}
    for key, text in pairs:
        name = key.lower().replace("-", "_")
        if name not in ParallelLayout._fields:
            known = [field.replace("_", "-") for field in ParallelLayout._fields]
            raise UsageError(f"a layout has no key '{key}'", hint=nearest(key, known))
        value = _value_of(key, name, str(text).lower())
        if fixed.setdefault(name, value) != value:
            raise UsageError(f"the layout gives {key} twice")
    if fixed.get("keep") and fixed.get("recompute") != "auto":
        raise UsageError("in a layout, keep needs recompute=auto")
    if fixed.get("offload_share", 100) < 100 and fixed.get("offload", "none") == "none":
        raise UsageError("in a layout, offload-share needs offload")
    return fixed
