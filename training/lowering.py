"""Takes a traced model through the passes of its layout, with as many symbols and as little padding as will go."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.own_sizes import own_symbols
from ..analysis.training import batch_feeds
from ..checking.check import check
from ..codegen.torch.export import program_text
from ..core.diagnostics import PirError, require
from ..core.sizes import Symbol, as_linear, bounds
from ..core.units import with_prefix
from ..dialects.dist.placement import TensorDistAttr
from ..dialects.dist.tiles import tile
from ..dialects.pir.module import body_ops, layout_of, meshes_in, name_of
from ..dialects.pir.sizes import at_example, feeds_in, symbols_of, with_values
from ..planning.search.estimate import estimate_of
from ..planning.search.estimator import Estimator
from ..planning.search.plans import TrainingPlan
from ..transforms.check_finite import CheckFinite
from ..transforms.editing.sizes import as_multiple
from ..transforms.framework.driver import transform
from ..transforms.layout.keys import ParallelLayout
from ..transforms.layout.passes import Recipe, length_multiple, passes_for
from ..transforms.unpad import SLOTS
from ..transforms.unpad.flow import fill_for
from ..transforms.unpad.live_sets import live_sets
from .batches import ROWS, Request
from .padding import VaryingSize, fused_program, varying_size
from .settings import Settings, say
from .unpadding import Unpadding, own_masks


def _data_ranks(step: ModuleOp, devices: int) -> list[int]:
    """Every stage splits the rows as that of the first placed feed does."""
    ops = body_ops(step.body.block)
    feeds = list(map(layout_of, batch_feeds(ops)))
    feed = next((feed for feed in feeds if feed.dist), feeds[0])
    dist = feed.dist or TensorDistAttr.replicated(next(iter(meshes_in(ops))))
    starts = [tile(feed.shape, dist, rank)[0][0] for rank in dist.mesh.ranks]
    order = {start: index for index, start in enumerate(dict.fromkeys(starts))}
    found: dict[int, int] = {}
    for stage in meshes_in(ops):
        if stage.shape == dist.mesh.shape:
            found |= {rank: order[start] for rank, start in zip(stage.ranks, starts)}
    require(sorted(found) == list(range(devices)), f"the plan is for {len(found)} ranks, but there are {devices}")
    return [found[rank] for rank in range(devices)]


def _reads_only_labels(masks: ModuleOp, fused: ModuleOp) -> bool:
    """Whether only a negative number in the batch can make a position dead."""
    read = {name_of(feed) for feed in feeds_in(masks)}
    return bool(read) and all(fill_for(feed.results[0]) < 0 for feed in feeds_in(fused) if name_of(feed) in read)


class Lowering:
    def __init__(
        self,
        forward: ModuleOp,
        request: Request,
        layout: ParallelLayout,
        recipe: Recipe,
        estimator: Estimator,
        settings: Settings,
        is_nearly_full: bool,
    ) -> None:
        """`is_nearly_full` says whether the plan leaves little of the memory."""
        self.is_nearly_full = is_nearly_full
        self.forward = forward
        self.request = request
        self.layout = layout
        self.recipe = recipe
        self.estimator = estimator
        self.settings = settings
        self.is_for_full_batches = False
        self.sizes: dict[Symbol, VaryingSize] = {}
        if symbols := symbols_of(forward):
            fused = fused_program(forward)
            self.sizes = {symbol: varying_size(fused, symbol, recipe.is_cut) for symbol in symbols}

    def _ranks_along(self, symbol: Symbol) -> int:
        """Over so many ranks the trace has that size."""
        if symbol.name == ROWS and not self.recipe.is_per_rank:
            return self.layout.dp
        return 1

    def _multiple(self, symbol: Symbol) -> int:
        multiple = self._ranks_along(symbol)
        if any(dim == 1 for _, dim in self.sizes[symbol].dims):
            multiple *= length_multiple(self.layout)
        return multiple

    def _value(self, symbol: Symbol, is_fixed: bool) -> Any:
        if is_fixed or not set(self.request.fixed).isdisjoint(self.sizes[symbol].dims):
            return symbol.example
        return as_multiple(symbol, self._multiple(symbol))

    @property
    def _may_unpad(self) -> bool:
        has_few_outputs = self.request.trains or self.recipe.is_cut
        return bool(self.layout.unpad) and has_few_outputs and not self.settings.has_fixed_sizes

    def _attempts(self) -> Iterator[tuple[Collection[Symbol], bool]]:
        """The symbols that are fixed, and whether to unpad. The most general comes first."""
        rows = tuple(symbol for symbol in self.sizes if symbol.name == ROWS)
        for fixed in dict.fromkeys([(), rows, tuple(self.sizes)]):
            if self._may_unpad:
                yield fixed, True
            yield fixed, False

    def entry(self) -> dict[str, Any]:
        """For the cache. Only the last attempt's error is the user's, since the others may be down to a symbol."""
        if self.request.trains:
            say("compiling a step")
        else:
            say("compiling the evaluation")
        *attempts, last = self._attempts()
        reason = ""
        for fixed, unpads in attempts:
            try:
                if entry := self._lowered(fixed, unpads, reason):
                    return entry
            except PirError as error:
                reason = reason or error.message
        entry = self._lowered(*last, reason)
        assert entry is not None
        return entry

    def _unpadding(self, fused: ModuleOp, unpadded: ModuleOp) -> Unpadding | None:
        sets = live_sets(unpadded)
        if not sets.costs:
            return None
        if not self.request.has_negatives and _reads_only_labels(sets.masks, fused):
            # Packing would cost a little and save nothing, as in pretraining.
            self.is_for_full_batches = True
            return None
        if self.settings.prove:
            check(fused, unpadded, prove=True)
        masks = own_masks(sets.masks, self.layout.dp)
        return Unpadding(masks, sets.costs, length_multiple(self.layout), is_complete=sets.is_complete)

    def _proof(self, step: ModuleOp, ranks: ModuleOp) -> str:
        if not self.settings.prove:
            return "not proved, as asked"
        try:
            return f"proved: {check(step, ranks, prove=True).proved}"
        except PirError as error:
            raise PirError(error.message, error.position, "try another layout, or pass prove=False") from None

    def _require_room(self, ranks: ModuleOp) -> None:
        """The plan is of the padded step. To pack a batch in which all positions are live takes copies on top."""
        lengths = [symbol.example for symbol in self.sizes if symbol.name != ROWS]
        values = {symbol: symbol.example for symbol in symbols_of(ranks)}
        if self.settings.longest and lengths:
            for symbol in (symbol for symbol in values if symbol.name != ROWS):
                values[symbol] = min(symbol.example * self.settings.longest // max(lengths), symbol.most)
        cluster = self.settings.cluster
        needed = estimate_of(with_values(ranks, values), cluster).needed_bytes
        require(needed <= cluster.usable_memory, f"a full batch would need {with_prefix(needed, 'B')}")

    def _lowered(self, fixed: Collection[Symbol], unpads: bool, reason: str) -> dict[str, Any] | None:
        """None if there is nothing to unpad. `reason` is why an earlier attempt has failed."""
        values = {symbol: self._value(symbol, symbol in fixed) for symbol in self.sizes}
        recipe = self.recipe
        if unpads:
            recipe = recipe._replace(packed_attention=self.settings.packed_attention)
        passes = passes_for(self.layout, recipe)
        fused = transform(with_values(self.forward, values), *passes.to_fused)
        forward = fused
        unpadding = None
        if unpads:
            forward = transform(fused, *passes.to_unpadded)
            unpadding = self._unpadding(fused, forward)
            if unpadding is None:
                return None
        step = transform(forward, *passes.to_step)
        ranks = transform(step, *passes.to_ranks)
        if unpads and self.is_nearly_full:
            self._require_room(ranks)
        proof = self._proof(step, ranks)
        if self.request.finds_anomalies:
            text = program_text(transform(ranks, CheckFinite()))
        else:
            text = program_text(ranks)
        if reason and fixed:
            say(f"{' and '.join(symbol.name for symbol in fixed)} stay fixed: {reason}")
        elif reason:
            say(f"the step stays padded: {reason}")

        data_ranks = _data_ranks(step, self.settings.devices)
        own = {symbol.name for symbol in own_symbols(ranks, data_ranks)}
        final = {symbol.name: symbol for symbol in symbols_of(ranks)}
        if unpadding is not None:
            unpadding = unpadding._replace(may_differ=all(name in own for name in final if name.startswith(SLOTS)))
            if not unpadding.may_differ:
                # A short batch may not have the slots that a long one needs.
                own.clear()
        if self.recipe.is_cut and self.layout.dp < self.layout.devices:
            # The ranks of a group each bring their own rows, which must then fit together.
            own.clear()
        estimates = None
        if self.settings.plan_file is not None and self.request.trains:
            estimate = estimate_of(at_example(ranks), self.settings.cluster)
            estimates = TrainingPlan.of(self.estimator, self.layout, estimate).to_dict()
        return {
            "text": text,
            "data_ranks": data_ranks,
            "estimates": estimates,
            "proof": proof,
            "unpadding": unpadding,
            "is_for_full_batches": self.is_for_full_batches,
            "sizes": {symbol.name: self._taken(symbol, step, symbol.name in own) for symbol in self.sizes},
        }

    def _taken(self, symbol: Symbol, step: ModuleOp, may_differ: bool) -> VaryingSize:
        """With the values that the step takes on each rank. A pass may have asked for a further multiple."""
        size = self.sizes[symbol]
        key, dim = size.dims[0]
        value = next(layout_of(feed) for feed in feeds_in(step) if name_of(feed) == key).shape[dim]
        if dim == 0 and self.recipe.is_cut:
            value //= self.layout.devices
        elif dim == 0:
            value //= self.layout.dp
        least, most = bounds(value)
        _, multiple, _ = as_linear(value) or (None, 1, 0)
        return size._replace(least=least, most=most, multiple=multiple, may_differ=may_differ)
