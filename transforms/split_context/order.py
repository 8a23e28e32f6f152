"""The order in which the ranks hold a sequence's positions, and attention in that order."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...dialects.dist.placement import REPLICATE, Placement, Shard, TensorDistAttr, splitting_axes
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op
from ...dialects.opdef.terms import Term
from ...dialects.pd_op.attention import numbers_queries_apart

KEPT = ("dropout", "is_test", "rng_name", "softmax_scale", "soft_cap", "mask_value", "has_sink", "sequences")


def backwards(x: Term, dim: int, count: int) -> Term:
    """The last `count` positions."""
    return x.gather(x.call("arange", x.shape[dim] - 1, x.shape[dim] - 1 - count, -1, dtype="int64"), dim)


def chunks(x: Term, dim: int, ways: int) -> Term:
    return x.view(*x.shape[:dim], ways, -1, *x.shape[dim + 1 :])


def merged(x: Term, dim: int) -> Term:
    return x.view(*x.shape[:dim], -1, *x.shape[dim + 2 :])


def halves(x: Term, dim: int, ways: int) -> list[Term]:
    """Of each of so many tiles."""
    return [merged(part, dim) for part in chunks(x, dim, ways).split_with_num(dim + 1, num=2)]


def paired(first: Term, second: Term, dim: int, ways: int) -> Term:
    return merged(first.call("concat", [chunks(first, dim, ways), chunks(second, dim, ways)], dim + 1), dim)


def joined(parts: Sequence[Term], dim: int) -> Term:
    first, second = parts
    return first.call("concat", [first, backwards(second, dim, second.shape[dim])], dim)


class Order:
    """A rank holds a chunk of the sequence's first half, and then the mirrored chunk of its second half, backwards.

    So each half is split in order, and every rank has equal work under a causal mask.
    """

    def __init__(self, axis: int, ways: int, placed: Mapping[SSAValue, TensorDistAttr | None]) -> None:
        self.axis, self.ways, self.placed = axis, ways, placed

    def _dist(self, value: SSAValue) -> TensorDistAttr:
        dist = self.placed[value]
        assert dist is not None
        return dist

    def spread(self, x: Term, like: SSAValue, dim: int, placement: Placement) -> Term:
        """Only our axis splits `dim` then, if any does."""
        dist = self._dist(like)
        others = tuple(REPLICATE if p is Shard(dim) else p for p in dist.reduced.placements)
        spec = x.spec.with_dist(TensorDistAttr(dist.mesh, others).with_axis(self.axis, placement))
        return Term(x.b, x.b.raw("dist.reshard", [x.value], [spec]).results[0])

    def in_text_order(self, x: Term, like: SSAValue, dim: int) -> Term:
        whole = joined(halves(self.spread(x, like, dim, REPLICATE), dim, self.ways), dim)
        return self.spread(whole, like, dim, Shard(dim))

    def dealt(self, x: Term, like: SSAValue, dim: int) -> Term:
        x, half = self.spread(x, like, dim, REPLICATE), x.shape[dim] // 2
        return self.spread(paired(x.part(dim, 0, half), backwards(x, dim, half), dim, self.ways), like, dim, Shard(dim))

    def attention(self, op: Op, given: Sequence[SSAValue], b: Emitter) -> Term:
        """`given` are the operands as they were placed."""
        c, mask = call_of(op), (value := op.operand("attn_mask")) and Term(b, value)
        q, k, v = (Term(b, value) for value in op.operand_values[:3])
        reach_of_halos = (self.ways - 1) * q.shape[1] // (2 * self.ways)
        is_near = not numbers_queries_apart(c) and 0 <= c.window_size_left < reach_of_halos
        # Under a finite `mask_value`, a query that sees no key takes the mean of all.
        if is_near and not c.dropout and c.mask_value is None:
            k, v = (self.spread(x, like, 1, Shard(1)) for x, like in zip((k, v), given[1:]))
            return self._within_windows(op, self.spread(q, given[0], 1, Shard(1)), k, v, mask)
        if mask and numbers_queries_apart(c):
            # Were it split by its keys, the gradient op might rather run whole on every rank.
            mask = self.spread(mask, given[4], 3, REPLICATE)
        dists = map(self._dist, given[:3])
        ways = max(math.prod(d.mesh.shape[axis] for axis in splitting_axes(d.placements, 2)) for d in dists)
        has_groups = k.shape[2] % (2 * ways) == 0 and (not mask or mask.shape[1] == 1)
        # The second group of heads arrives while the first attends.
        queries, *parts = (halves(x, 2, ways) if has_groups else [x] for x in (q, k, v))
        keys = [[self.spread(x, like, 1, REPLICATE) for x, like in zip(own, given[1:])] for own in zip(*parts)]
        outputs = [self._over_all_keys(op, x, own, mask) for x, own in zip(queries, keys)]
        return paired(outputs[0], outputs[1], 2, ways) if has_groups else outputs[0]

    def _over_all_keys(self, op: Op, q: Term, gathered: Sequence[Term], mask: Term | None) -> Term:
        kept, reach = {name: op.attr(name) for name in KEPT}, op.attr("window_size_left")
        (early, late), keys = halves(q, 1, self.ways), [halves(x, 1, self.ways) for x in gathered]
        # A query that sees no key may take the mean of all, so behind a mask none can be left out.
        seen = [joined(parts, 1) if mask else parts[0] for parts in keys]
        first = early.flash_attn(*seen, None, mask, causal=True, window_size_left=reach, query_offset=0, **kept)
        seen = [joined(parts[::-1], 1) for parts in keys]
        mask = mask and (backwards(mask, 3, mask.shape[3]) if mask.shape[3] > 1 else mask)
        second = late.flash_attn(*seen, None, mask, window_size_left=0, window_size_right=reach, query_offset=0, **kept)
        return paired(first[0], second[0], 1, self.ways)

    def _with_halos(self, x: Term, reach: int) -> list[Term]:
        """Each early chunk after the `reach` positions before it, and each late one before those.

        They are passed from neighbour to neighbour. The last rank's late chunk borders on its own early one.
        """
        early, late = ([part] for part in chunks(x, 1, self.ways).split_with_num(2, num=2))
        is_last = x.call("arange", 0, self.ways, 1, dtype="int64").view(-1, 1, 1, 1) > self.ways - 2
        length = early[0].shape[2]
        for passed in range(0, reach, length):
            count = min(reach - passed, length)
            following = x.call("pir.rotate", late[-1].part(2, 0, count), axis=1, shift=-1)
            late.append(is_last.choose(backwards(early[0], 2, count), following))
            early.insert(0, x.call("pir.rotate", early[0].part(2, length - count, count), axis=1, shift=1))
        return [merged(x.call("concat", parts, 2), 1) for parts in (early, late)]

    def _window_masks(self, q: Term, mask: Term | None, reach: int) -> list[Term]:
        """With a row for each rank's keys. What lies before the text's start has come round the circle."""
        size, length = q.shape[1], q.shape[1] // (2 * self.ways)
        starts = q.call("arange", 0, size // 2, length, dtype="int64").view(-1, 1)
        places = starts + q.call("arange", 0, length + reach, 1, dtype="int64")
        masks: list[Term] = []
        for positions in (places - reach, (size - 1) - places):
            is_text = (positions > -1).view(1, 1, *positions.shape)
            if mask:
                whole = mask.broadcast([*mask.shape[:3], size])
                own = whole.gather(positions.maximum(positions.like(0)).view(-1), 3).view(
                    *mask.shape[:2], *places.shape
                )
                hidden = -math.inf if own.spec.is_float else 0 if own.dtype == "bool" else -(1 << 31)
                masks.append(is_text.choose(own, own.like(hidden)))
            else:
                # As numbers of packed sequences, which a GPU has a fused kernel for.
                masks.append(is_text.to("int32"))
        return masks

    def _within_windows(self, op: Op, q: Term, k: Term, v: Term, mask: Term | None) -> Term:
        kept, reach = {name: op.attr(name) for name in KEPT} | {"in_blocks": True}, call_of(op).window_size_left
        (early, late), masks = halves(q, 1, self.ways), self._window_masks(q, mask, reach)
        before, after = zip(*(self._with_halos(x, reach) for x in (k, v)))
        first = early.flash_attn(
            *before, None, masks[0], causal=True, window_size_left=reach, query_offset=reach, **kept
        )
        second = late.flash_attn(
            *after, None, masks[1], window_size_left=0, window_size_right=reach, query_offset=0, **kept
        )
        return paired(first[0], second[0], 1, self.ways)
