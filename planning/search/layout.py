"""One way to lay a training job out, and the passes that produce it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...analysis.sharding.stages import place_of
from ...core.diagnostics import UsageError, nearest
from ...dialects.dist.mesh import Mesh
from ...transforms.pipeline.schedules import SCHEDULES, W, Work, schedule_named, zero_bubble_v

# The keys that change what one device computes, and that are never searched.
ARITHMETIC = ("fused_attention", "compiled", "fused_loss", "dtype", "fp8")
# With all of these fixed, a layout is given, and the search leaves `REFINEMENTS` as they are.
DEFINING = ("dp", "tp", "pp", "cp", "vpp", "micro_batch", "sp", "zero", "recompute")
REFINEMENTS = ("tp_overlap", "zero_group", "schedule")
RECOMPUTE = ("none", "selective", "full")
_CHOICES: dict[str, tuple[int | str, ...]] = {
    "sp": (0, 1),
    "zero": (0, 1, 2, 3),
    "recompute": RECOMPUTE,
    "fused_attention": (0, 1),
    "compiled": (0, 1),
    "fused_loss": (0, 1),
    "fp8": (0, 1),
    "tp_overlap": (0, 1),
}
_CHOICES |= dict.fromkeys(("accumulate", "dtype"), ("f32", "bf16"))
# The keys that are left out while they have their defaults.
_RARE = ("accumulate", "dtype", "fp8", *REFINEMENTS)


class Layout(NamedTuple):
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
    # 0 is all the ranks that ZeRO could shard over.
    zero_group: int = 0
    # By default 1f1b, or with chunks the interleaved one.
    schedule: str = ""

    def to_dict(self) -> dict[str, int | str]:
        named = (key for key in self._fields if key not in _RARE or getattr(self, key) != self._field_defaults[key])
        return {key.replace("_", "-"): getattr(self, key) for key in named}

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.to_dict().items())

    @property
    def stage_size(self) -> int:
        return self.dp * self.cp * self.tp

    @property
    def mesh(self) -> Mesh:
        """The first stage's. The axes that talk most are the innermost, and `ep` is a part of data parallelism."""
        sizes = {"dp": self.dp // self.ep, "ep": self.ep, "cp": self.cp, "tp": self.tp}
        return Mesh.of({axis: size for axis, size in sizes.items() if size > 1 or axis == "dp"})

    @property
    def schedule_name(self) -> str:
        return self.schedule or ("interleaved" if self.vpp > 1 else "1f1b")

    def works(self, stage: int, micro_batches: int) -> list[Work]:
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
        return [place_of(chunk, stage, self.pp, self.v_shape) for chunk in range(self.vpp)]

    def on_one_stage(self) -> Layout:
        return self._replace(pp=1, vpp=1, schedule="zero-bubble" if self.splits_backward else "")

    def micro_batches(self, global_batch: int) -> int:
        return global_batch // (self.dp * self.micro_batch)


def fixed_keys(given: str | Mapping[str, Any] | Layout | None) -> dict[str, Any]:
    """Of a text such as `tp=8 zero=1`, by the names of `Layout`'s fields."""
    if isinstance(given, str):
        pairs = [word.partition("=")[::2] for word in given.replace(",", " ").split()]
    else:
        pairs = list((given.to_dict() if isinstance(given, Layout) else given or {}).items())
    fixed: dict[str, Any] = {}
    for key, text in pairs:
        name, text = key.lower().replace("-", "_"), str(text).lower()
        if name not in Layout._fields:
            raise UsageError(
                f"a layout has no key '{key}'", hint=nearest(key, [n.replace("_", "-") for n in Layout._fields])
            )
        value = int(text) if text.isdecimal() and len(text) < 10 else {"true": 1, "false": 0}.get(text, text)
        choices = tuple(SCHEDULES) if name == "schedule" else _CHOICES.get(name)
        is_valid = value in choices if choices else isinstance(value, int) and value > 0
        if not is_valid and value != Layout._field_defaults[name]:
            wanted = f"one of {', '.join(map(str, choices))}" if choices else "a positive integer"
            raise UsageError(f"in a layout, {key} is {wanted}, not '{text}'")
        if fixed.setdefault(name, value) != value:
            raise UsageError(f"the layout gives {key} twice")
    return fixed
