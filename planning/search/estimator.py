"""Estimates the layouts of one training job: roughly, from a proxy model, or from the whole program."""

from __future__ import annotations

from functools import cached_property

from ...analysis.cost.cluster import Cluster
from ...core.diagnostics import PirError, without_warnings
from ...dialects.pir.module import body_ops
from ...transforms.framework.driver import transform
from ...transforms.fuse import Fuse
from ...transforms.layout.keys import ARITHMETIC, ParallelLayout
from ...transforms.layout.passes import Compiled, Recipe, compile_layout, passes_for
from ...transforms.layout.structure import Structure
from .estimate import Estimate, estimate_of
from .model import Model
from .pipeline import ModelCosts, pipeline_estimate
from .proxy import Proxy
from .rough import RoughEstimator
from .tallies import tallies_of

# So many forward ops can be lowered in the time that a search may take.
_OPS_IN_A_SEARCH = 10_000
_FEWEST_LOWERINGS = 8
_MOST_LOWERINGS = 20
_MOST_QUICK_LOWERINGS = 36
# To play so many jobs of a pipeline, or to list so many ranks, takes about as long as to lower a proxy.
_JOBS_IN_A_LOWERING = 4000
_RANKS_IN_A_LOWERING = 2500


class Estimator:
    def __init__(
        self, model: Model, cluster: Cluster, global_batch: int, arithmetic: ParallelLayout, recipe: Recipe
    ) -> None:
        """All layouts share the `ARITHMETIC` keys of `arithmetic`. `recipe` has what does not follow from a layout."""
        self.model = model
        self.cluster = cluster
        self.global_batch = global_batch
        self.arithmetic = {key: getattr(arithmetic, key) for key in ARITHMETIC}
        self.base_recipe = recipe._replace(
            is_low_already=model.is_low, packed=model.packed, is_per_rank=model.is_per_rank, peers=cluster.peers
        )
        # For batches with padding, what `--unpad` makes of a typical one. The time is then that of such a batch.
        self.unpadded_recipe: Recipe | None = None
        self._costs: dict[object, ModelCosts] = {}

        fused = transform(model.proxy(model.fewest_rows), Fuse())
        self.structure = Structure.of(fused)
        if model.stand_ins:
            self.structure = self.structure._replace(layers=len(model.stand_ins))
        # How many layouts a search may lower.
        self.budget = max(min(_OPS_IN_A_SEARCH // len(body_ops(fused.body.block)), _MOST_LOWERINGS), _FEWEST_LOWERINGS)
        if model.affordable_layers:
            self.budget = _MOST_QUICK_LOWERINGS

    @property
    def tokens(self) -> int:
        """The tokens in one row of the batch. A row without a sequence counts as one."""
        return self.structure.seq or 1

    def objection(self, layout: ParallelLayout) -> str | None:
        if self.model.fixed_rows not in (None, layout.rows):
            return f"dp times micro-batch is not the program's batch of {self.model.fixed_rows}"
        return self.structure.objection(layout, self.global_batch)

    def fits_host(self, layout: ParallelLayout, estimate: Estimate) -> bool:
        return self.cluster.fits_host(estimate.host_bytes, layout.devices)

    def rows(self, layout: ParallelLayout) -> int:
        """Those of the forward program that the layout's passes take."""
        if self.base_recipe.is_cut:
            return self.model.fewest_rows
        if self.model.is_per_rank:
            return layout.micro_batch
        return layout.rows

    def recipe(self, layout: ParallelLayout) -> Recipe:
        recipe = self.base_recipe._replace(micro_batches=layout.micro_batches(self.global_batch))
        if layout.pp > 1 and self.model.stand_ins and recipe.plan_file is None:
            return recipe._replace(chunk_layers=self.rough.chunk_layers(layout))
        return recipe

    def compile(self, layout: ParallelLayout) -> Compiled:
        """The programs of the whole model."""
        recipe = self.recipe(layout)
        return compile_layout(self.model.forward(self.rows(layout), recipe.micro_batches), layout, recipe)

    @cached_property
    def rough(self) -> RoughEstimator:
        one_device = ParallelLayout(micro_batch=self.model.fewest_rows, **self.arithmetic)
        with without_warnings():
            step = transform(
                self.model.proxy(one_device.rows), *passes_for(one_device, self.base_recipe).from_forward_to_step
            )
        tallies = tallies_of(step, self.model.stand_ins, self.structure.layers, one_device, self.cluster)
        return RoughEstimator(tallies, self.cluster)

    def rough_estimate(self, layout: ParallelLayout) -> Estimate:
        return self.rough.estimate(layout, layout.micro_batches(self.global_batch))

    def proxy(self, layout: ParallelLayout, recipe: Recipe | None = None) -> Proxy:
        # Two micro-batches show all that more of them would.
        recipe = (recipe or self.base_recipe)._replace(micro_batches=min(layout.micro_batches(self.global_batch), 2))
        with without_warnings():
            compiled = compile_layout(self.model.proxy(self.rows(layout)), layout.on_one_stage(), recipe)
        return Proxy(compiled, self.model.stand_ins, layout, recipe.micro_batches)

    def _proxy_key(self, layout: ParallelLayout, recipe: Recipe) -> object:
        """Layouts that differ only in their pipelines share a proxy."""
        return layout.on_one_stage(), layout.micro_batches(self.global_batch) > 1, recipe.live

    def _estimate(self, layout: ParallelLayout, recipe: Recipe) -> Estimate:
        micro_batches = layout.micro_batches(self.global_batch)
        if not self.model.stand_ins:
            with without_warnings():
                forward = self.model.proxy(self.rows(layout))
                compiled = compile_layout(forward, layout, recipe._replace(micro_batches=micro_batches))
            return estimate_of(compiled.ranks, self.cluster)
        key = self._proxy_key(layout, recipe)
        if key not in self._costs:
            self._costs[key] = self.proxy(layout, recipe).costs(self.cluster)
        return pipeline_estimate(self._costs[key], self.rough.chunk_layers(layout), layout, micro_batches, self.cluster)

    def estimate(self, layout: ParallelLayout) -> Estimate:
        """Lowers a proxy model, and so raises the error of a layout that does not compile."""
        padded = self._estimate(layout, self.base_recipe)
        if self.unpadded_recipe is None:
            return padded
        try:
            unpadded = self._estimate(layout, self.unpadded_recipe)
        except PirError:
            # The step itself then stays padded too.
            return padded
        # Any batch may be full, so the memory is that of the padded step.
        return unpadded._replace(peak_bytes=padded.peak_bytes, host_bytes=padded.host_bytes)

    def effort(self, layout: ParallelLayout) -> float:
        """How long `estimate` would take, in lowerings."""
        effort = layout.micro_batches(self.global_batch) * layout.pp * layout.vpp / _JOBS_IN_A_LOWERING
        if self._proxy_key(layout, self.base_recipe) not in self._costs:
            effort += 1 + layout.stage_size / _RANKS_IN_A_LOWERING
        if self.unpadded_recipe is not None:
            effort *= 2
        return effort
