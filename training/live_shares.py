"""How much of the example is live, so that the search can estimate the unpadded step."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import Tensor

from ..core.diagnostics import PirError, without_warnings
from ..dialects.pir.module import name_of
from ..dialects.pir.sizes import feeds_in
from ..formats.torch.models import as_array
from ..planning.search.estimator import Estimator
from ..runtime.running import run
from ..transforms.framework.driver import transform
from ..transforms.layout.keys import ParallelLayout
from ..transforms.layout.passes import passes_for
from ..transforms.unpad.live_sets import live_sets
from .batches import rows_in

# Percentages are rounded up to this, so that similar examples share a search.
_STEP = 5
# If so much of the work is live, the padded step is as good an estimate.
_NEARLY_ALL = 0.9


def live_percentages(estimator: Estimator, example: Mapping[str, Tensor], attention: str) -> tuple[int, ...]:
    """For each set of positions of the estimator's proxy model. There are none if the step may as well be padded."""
    if any(x.is_meta for x in example.values()):
        return ()
    rows = rows_in({key: tuple(x.shape) for key, x in example.items()})
    layout = ParallelLayout(micro_batch=rows, **estimator.arithmetic)
    passes = passes_for(layout, estimator.base_recipe._replace(packed_attention=attention))
    try:
        with without_warnings():
            sets = live_sets(transform(estimator.model.proxy(rows), *passes.to_fused, *passes.to_unpadded))
        if not sets.costs:
            return ()
        names = example.keys() & map(name_of, feeds_in(sets.masks))
        masks = run(sets.masks, feeds={name: as_array(example[name])[None] for name in names}, steps=1).outputs
    except PirError:
        # The compile meets the same obstacle, and says why the step stays padded.
        return ()
    shares = [masks[str(number)].mean() for number in range(len(sets.costs))]
    if sum(share * cost for share, cost in zip(shares, sets.costs)) >= _NEARLY_ALL * sum(sets.costs):
        return ()
    return tuple(math.ceil(100 * share / _STEP) * _STEP for share in shares)
