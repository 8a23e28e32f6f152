"""The arguments that `parallelize` and `distribute` have in common, checked and with their defaults."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from ..analysis.cost.cluster import Cluster
from ..core.diagnostics import PirError, UsageError
from ..runtime.devices import cluster_of, device_of
from ..torch_runtime.world import World
from ..transforms.layout.keys import fixed_keys
from .settings import Settings


class Arguments:
    def __init__(
        self,
        model: torch.nn.Module,
        layout: str | Mapping[str, Any] | None,
        dtype: torch.dtype | None,
        device: Any,
        cluster: Cluster | str | PathLike[str] | None,
        compile: bool | str | None,
        prove: bool,
        seed: int | None,
        longest: int | None,
    ) -> None:
        if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
            raise UsageError(f"dtype is torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
        if longest is not None and (not isinstance(longest, int) or longest < 1):
            raise UsageError("longest should be a positive integer, or None")
        # Those of an earlier call are of a class that only passes for `DTensor`.
        if any(hasattr(type(weight), "full_tensor") for weight in model.parameters()):
            hint = "give it without fully_shard or a tp_plan"
            raise UsageError("the model's weights are distributed already", hint=hint)
        self.model = model
        self.fixed = fixed_keys(layout)
        self.dtype = dtype
        self.prove = prove
        self.longest = longest
        self.device = device_of(device)
        self.world = World(PirError)
        if compile is None:
            compile = self.device.type == "cuda"
        self.compile = compile
        if cluster is None:
            cluster = cluster_of(self.device, self.world.is_dry_run)
        self.cluster = Cluster.load(cluster)
        if seed is None:
            seed = torch.initial_seed() % (1 << 63)
        self.seed = seed

    def settings(self, global_batch: int, dtype: torch.dtype | None) -> Settings:
        """Without a `dtype`, the model computes in its own types."""
        dtypes = [dtype] if dtype else [weight.dtype for weight in self.model.parameters()]
        arithmetic = "f32"
        if any(one in (torch.bfloat16, torch.float16) for one in dtypes):
            arithmetic = "bf16"
        fixed = {"dtype": arithmetic, "compiled": int(bool(self.compile))} | self.fixed
        if fixed["dtype"] != arithmetic:
            raise UsageError(f"the layout has dtype={fixed['dtype']}, but dtype is {dtypes[0]}")
        packed_attention = "all"
        if self.device.type == "cuda":
            # Without a mask a faster kernel can run, and the kernel for packed rows has no dropout.
            packed_attention = "masked"
        return Settings(
            devices=self.world.size,
            global_batch=global_batch,
            fixed=fixed,
            plan_file=None,
            cluster=self.cluster,
            clip=None,
            dtype=dtype,
            skip_nonfinite=False,
            prove=self.prove,
            longest=self.longest,
            packed_attention=packed_attention,
            has_fixed_sizes=False,
        )

    def options(self) -> dict[str, Any]:
        """Those of the emitted `Program`. All ranks call this."""
        return {"device": self.device, "seed": self.world.all_gather(self.seed)[0], "compile": self.compile}
