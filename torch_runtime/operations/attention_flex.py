"""PyTorch's `flex_attention`, which skips the blocks that padding or packing hides, and can cap the scores.

Every setting is a tensor, so that layers which differ in their scale or window share the compiled kernels.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .attention_scores import AttentionUse
from .common import Compiled, version_of

# Each type, width of a head and kind of size needs its own kernels, and one model may have several of each.
_MOST_VARIANTS = 128
# A finite `mask_value` from here down leaves a hidden key no weight beside one that is seen.
_HIDING = -9000.0
# What has been built from each mask. It lasts as long as the mask does, so all layers share it.
_HIDINGS: Any = WeakTensorKeyDictionary()
# By the memory of a log-sum-exp, which the program keeps for just as long as backward may come.
_GRAPHS: WeakKeyDictionary[Any, _Graph] = WeakKeyDictionary()


def suits_flex(use: AttentionUse) -> bool:
    if not use.q.is_cuda or use.q.dtype == torch.float64 or min(use.q.shape[3], use.v.shape[3]) < 16:
        return False
    mask_value = use.scores.mask_value
    if use.dropout or (mask_value is not None and mask_value > _HIDING):
        return False
    if use.mask is None:
        return bool(use.scores.soft_cap)
    return use.hides_keys or use.has_segments


@functools.cache
def _number(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def _segments_of(use: AttentionUse) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys. A query sees the keys of its own segment."""
    rows = len(use.q)
    of_queries = torch.ones(rows, use.queries, dtype=torch.int32, device=use.q.device)
    of_keys = of_queries.new_ones(rows, use.keys)
    if use.has_segments:
        for segments, numbers in zip((of_queries, of_keys), use.sequence_numbers()):
            segments.copy_(numbers)
    elif use.mask is not None:
        of_keys.copy_(use.mask[:, 0, 0, : use.keys])
    return of_queries, of_keys


def _reach(use: AttentionUse) -> tuple[int, int]:
    """The least and the most by which the index of a key that a query sees exceeds the query's."""
    scores = use.scores
    least = -use.queries
    if scores.left is not None:
        least = scores.first - scores.left
    most = use.keys
    if scores.right is not None:
        most = scores.first + scores.right
    return least, most


def _sees_no_key(use: AttentionUse, of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Sorted by segment and then by index, the keys that a query sees are neighbours."""
    least, most = _reach(use)
    keys = torch.arange(use.keys, device=of_keys.device)
    queries = torch.arange(use.queries, device=of_keys.device)
    in_order = (of_keys.long() * use.keys + keys).sort().values
    segment_starts = of_queries.long() * use.keys
    starts = torch.searchsorted(in_order, segment_starts + (queries + least).clamp(0, use.keys))
    stops = torch.searchsorted(in_order, segment_starts + (queries + most + 1).clamp(0, use.keys))
    return stops <= starts


def _visibility(
    use: AttentionUse, of_queries: Tensor, of_keys: Tensor, sees_all: Tensor | None
) -> Callable[..., Tensor]:
    earliest, latest = (of_keys.new_full((), bound) for bound in _reach(use))

    def is_seen(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ahead = key - query
        seen = (ahead >= earliest) & (ahead <= latest) & (of_keys[row, key] == of_queries[row, query])
        if sees_all is None:
            return seen
        return seen | sees_all[row, query]

    return is_seen


def _block_mask(is_seen: Callable[..., Tensor], q: Tensor, k: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(is_seen, q.shape[0], None, q.shape[2], k.shape[2], q.device)


def _scoring(scale: Tensor, cap: Tensor | None, added: Tensor | None) -> Callable[..., Tensor]:
    def scored(score: Tensor, row: Tensor, _head: Tensor, query: Tensor, _key: Tensor) -> Tensor:
        score = score * scale
        if cap is not None:
            score = cap * (score / cap).tanh()
        if added is not None:
            # The sum rounds the score as the model's does. Taking it off again keeps the log-sum-exp exact.
            score = (score + added[row, query]) - added[row, query]
        return score

    return scored


class _Hiding(NamedTuple):
    """Under a finite `mask_value`, a query that sees no key attends to all, with that value `added` to their scores."""

    blocks: Any
    added: Tensor | None


def _forward(
    q: Tensor, k: Tensor, v: Tensor, blocks: Any, scale: Tensor, cap: Tensor | None, added: Tensor | None
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    asked: Any = {"scale": 1.0, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    out, more = flex_attention(q, k, v, _scoring(scale, cap, added), blocks, **asked)
    return out, more.lse  # pyright: ignore


class _Graph(NamedTuple):
    """Only autograd reaches the kernel of the gradient, so its graph is kept from forward."""

    inputs: list[Tensor]
    strides: list[tuple[int, ...]]
    out: Tensor
    lse: Tensor
    added: Tensor | None


class Flex:
    def __init__(self, use: AttentionUse, compiled: Compiled) -> None:
        self.use = use
        self.compiled = compiled
        self.tensors = (use.q, use.k, use.v)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Only once it is compiled does it hold no scores. A size becomes dynamic when it first changes."""
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            return self.compiled(function, dynamic=None, always=True)(*arguments)

    def _new_hiding(self) -> _Hiding:
        use = self.use
        segments = _segments_of(use)
        sees_all = None
        added = None
        if use.scores.mask_value is not None:
            sees_all = _sees_no_key(use, *segments)
            added = sees_all * _number(use.scores.mask_value, use.q.device)
        is_seen = _visibility(use, *segments, sees_all)
        return _Hiding(self._run(_block_mask, is_seen, use.q, use.k), added)

    def _hiding(self) -> _Hiding:
        use = self.use
        if use.mask is None:
            return self._new_hiding()
        built = _HIDINGS.setdefault(use.mask, {})
        key = (version_of(use.mask), len(use.q), use.queries, use.scores.first, _reach(use), use.scores.mask_value)
        if key not in built:
            built[key] = self._new_hiding()
        return built[key]

    def _graph(self) -> _Graph:
        scores = self.use.scores
        device = self.use.q.device
        cap = None
        if scores.soft_cap:
            cap = _number(scores.soft_cap, device)
        blocks, added = self._hiding()
        inputs = [x.detach().requires_grad_() for x in self.tensors]
        with torch.enable_grad():
            out, lse = self._run(_forward, *inputs, blocks, _number(scores.scale, device), cap, added)
        return _Graph(inputs, [x.stride() for x in inputs], out, lse, added)

    def forward(self, random: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor | None]:
        graph = self._graph()
        # The program decides whether these are kept or computed again, so the graph lets go of them.
        for x in graph.inputs:
            x.data = x.new_empty(0)
        lse = graph.lse.detach().clone(memory_format=torch.contiguous_format)
        if graph.added is not None:
            lse += graph.added[:, None]
        _GRAPHS[lse.untyped_storage()] = graph
        return graph.out.detach(), lse, None

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, seed: Tensor | None) -> Sequence[Tensor]:
        graph = _GRAPHS.pop(lse.untyped_storage(), None)
        if graph is None or graph.strides != [x.stride() for x in self.tensors]:
            graph = self._graph()
        for x, given in zip(graph.inputs, self.tensors):
            x.data = given
        if out.data_ptr() == graph.out.data_ptr():
            return torch.autograd.grad(graph.out, graph.inputs, grad)
        # Behind a sink the output is another, and the other kernels would take that one's product with the gradient.
        lse_grad = ((graph.out.detach() - out) * grad).sum(3, dtype=graph.lse.dtype)
        return torch.autograd.grad((graph.out, graph.lse), graph.inputs, (grad, lse_grad))
