"""Moves collectives earlier. It works on the whole program, so that all ranks keep one order."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...analysis.execution.order import job_of
from ...analysis.execution.runs import is_models_own
from ...analysis.execution.storage import Accesses
from ...analysis.layers import repeated_layers
from ...analysis.sharding.meshes import stated_mesh
from ...dialects import pir
from ...dialects.dist import AllGatherOp, AllReduceOp, ReduceScatterOp
from ...dialects.opdef.operation import Op, is_list, producer, spec_of, users_of
from ...dialects.pd_op import AddNOp, CastOp, MatmulGradOp, ReshapeGradOp, TransposeGradOp
from ...dialects.pir import CombineOp
from ...dialects.pir.module import is_weight
from ..editing.splitting import split_off
from .buckets import UpdateBuckets, accumulates, bytes_of, call_kind


def _is_weight(value: SSAValue) -> bool:
    """Or its copy in 8 bits."""
    op = producer(value)
    return bool(op) and is_weight(producer(op.x) if isinstance(op, pir.QuantizeOp) else op)


def _is_weight_gather(op: Op) -> bool:
    is_move = (
        op.definition.moves_data and spec_of(op.operand_values[0]).placed.mesh is spec_of(op.results[0]).placed.mesh
    )
    return is_move and op.role != "optimize" and _is_weight(op.operand_values[0])


def bytes_of_a_layer(ops: Sequence[Op]) -> int:
    """The most that one repeated layer's weights take, or else one weight, as gathered and with float32 gradients."""
    layer_of, sizes = repeated_layers(ops), dict[object, dict[SSAValue, int]]()
    for op in (op for op in ops if op.role == "forward" and not op.definition.is_plumbing):
        for weight in filter(_is_weight, op.operand_values):
            spec = spec_of(op.results[0] if op.definition.is_reshard else weight)
            sizes.setdefault(layer_of(op.attr("struct_name", "")) or weight, {})[weight] = 4 * spec.largest_tile.size
    repeated = [layer for key, layer in sizes.items() if isinstance(key, tuple)]
    return max((sum(layer.values()) for layer in repeated or sizes.values()), default=0)


def follows_a_scatter(op: Op) -> bool:
    return isinstance(op, AllReduceOp) and isinstance(producer(op.x), ReduceScatterOp)


class _Call(NamedTuple):
    """Gathers that start as one. The buckets `beside` the main one keep their own tensors."""

    bucket: list[Op]
    beside: list[list[Op]]

    @property
    def ops(self) -> list[Op]:
        return [*itertools.chain(*self.beside), *self.bucket]


def start_operands_together(ops: Sequence[Op]) -> None:
    """Gathers in a row for one op, such as the ids and the gradient for an embedding's, share a call."""
    for op, following in itertools.pairwise(ops):
        if not isinstance(op, AllGatherOp) or not isinstance(following, AllGatherOp):
            continue
        if "bucket" in op.attributes or call_kind(op) != call_kind(following):
            continue
        if set(users_of(op.out)) == set(users_of(following.out)):
            op.set_attr("starts_with_next", True)


class Hoister:
    def __init__(self, ops: Sequence[Op], limit: int, bucket_size: int, small: int = 0) -> None:
        self.ops = ops
        self.limit = limit
        self.accesses = Accesses(ops)
        self.buckets = UpdateBuckets(ops, bucket_size, small)
        self.position = {op: index for index, op in enumerate(ops)}
        # The ops that go just before each position.
        self.due: dict[int, list[Op]] = {}
        self.moved: set[Op] = set()

    def move(self, ops: Sequence[Op], position: int) -> None:
        # A list's combine and split stay next to their op.
        while isinstance(self.ops[position], pir.SplitOp) or isinstance(self.ops[position - 1], CombineOp):
            position += 1
        if position < min(map(self.position.__getitem__, ops)) or len(ops) > 1:
            self.due.setdefault(position, []).extend(ops)
            self.moved.update(ops)

    def _bytes_in_a_layer(self, gathers: Sequence[Op]) -> int:
        sizes = Counter[tuple[str, object]]()
        for op in gathers:
            sizes[op.role, self.buckets.layer_of(op)] += bytes_of([op])
        return max((size for (_, layer), size in sizes.items() if layer), default=self.limit)

    def gather_ahead(self, by_one_layer: bool) -> None:
        """Weights are gathered as soon as no more than `limit` bytes of gathered ones wait for their use."""
        parts: dict[object, list[Op]] = {}
        for op in filter(_is_weight_gather, self.ops):
            if not self.accesses.written_between(op.operand_values[0], -1, self.position[op]):
                parts.setdefault((job_of(op), spec_of(op.results[0]).placed.mesh), []).append(op)
        for gathers in parts.values():
            limit = self.limit
            if by_one_layer:
                limit = self._bytes_in_a_layer(gathers)
            waiting: deque[_Call] = deque()
            calls = self._calls(self._declared_in_time(self.buckets.grouped(gathers)))
            for call in calls:
                waiting.append(call)
                while len(waiting) > 1 and sum(bytes_of(later.bucket) for later in list(waiting)[1:]) > limit:
                    waiting.popleft()
                # It follows the gather whose result is used next, which stays where it is needed or has moved already.
                after = self._needed_at(waiting[0])
                if call is calls[0]:
                    after = self._before_kept_layers(call)
                after = max(after, *map(self._declared_at, call.ops))
                for bucket in (*call.beside, call.bucket):
                    self.buckets.mark(bucket)
                    # In one order for forward and backward, the shards can lie in their bucket.
                    bucket.sort(key=self._declared_at)
                for op in itertools.chain(*call.beside):
                    op.set_attr("starts_with_next", True)
                self.move(call.ops, min(after + 1, self._needed_at(call)))

    def _needed_at(self, call: _Call) -> int:
        return min(map(self.position.__getitem__, call.ops))

    def _before_kept_layers(self, first: _Call) -> int:
        """Backward's first gather runs beside the layer whose weights forward has kept, if there is one."""
        gather = first.bucket[0]
        needed_at = self._needed_at(first)
        if gather.role != "backward" or not self.buckets.small:
            return needed_at
        for op in self.ops[:needed_at]:
            is_near = job_of(op) == job_of(gather) and is_models_own(op) and stated_mesh(op) is stated_mesh(gather)
            if is_near and self.buckets.layer_of(op):
                return self.position[op] - 1
        return needed_at

    def _calls(self, buckets: Sequence[list[Op]]) -> list[_Call]:
        """With whole layers, what cannot lie in a layer's bucket shares its call.

        That is a large weight beside the layers, such as the head's, or weights of another type, such as float32 norms.
        """
        calls: list[_Call] = []
        by_layer: dict[object, _Call] = {}
        # The layers' own large buckets come first, so that the others find them.
        for bucket in sorted(buckets, key=lambda own: (self.buckets.layer_of(own[0]) is None, -bytes_of(own))):
            first = bucket[0]
            layer = self.buckets.nearest_layer(first)
            call = by_layer.get((call_kind(first), layer))
            if call and self._may_join(call, bucket):
                call.beside.append(bucket)
                continue
            calls.append(_Call(bucket, []))
            if layer and self.buckets.layer_of(first):
                by_layer.setdefault((call_kind(first), layer), calls[-1])
        return sorted(calls, key=self._needed_at)

    def _may_join(self, call: _Call, bucket: list[Op]) -> bool:
        joined = _Call(call.bucket, [*call.beside, bucket])
        if max(map(self._declared_at, joined.ops)) >= self._needed_at(joined):
            return False
        return self.buckets.layer_of(bucket[0]) is None or bytes_of(bucket) <= self.buckets.small

    def _declared_at(self, gather: Op) -> int:
        return self.position[producer(gather.operand_values[0])]

    def _declared_in_time(self, buckets: Sequence[list[Op]]) -> list[list[Op]]:
        """A bucket falls apart if its first member is needed before all its weights are declared."""
        kept: list[list[Op]] = []
        for bucket in buckets:
            is_possible = max(map(self._declared_at, bucket)) < self.position[bucket[0]]
            kept += [bucket] if is_possible else [[op] for op in bucket]
        return sorted(kept, key=lambda bucket: self.position[bucket[0]])

    def scatter_together(self) -> None:
        """The gradients that backward reduces to shards wait for the last of their bucket."""
        scatters = (
            op
            for op in self.ops
            if isinstance(op, ReduceScatterOp) and op.role == "backward" and not self.accesses.is_written(op.x)
        )
        for bucket in self.buckets.grouped(op for op in scatters if self._is_only_for_the_update(op)):
            last = self.position[bucket[-1]]
            users = [user for op in bucket for user in users_of(op.results[0])]
            if len(bucket) > 1 and all(self.position[user] > last or accumulates(user) for user in users):
                self.buckets.mark(bucket)
                self.move([*bucket, *filter(accumulates, users)], last)
        # Those of the update come together when they move into backward.
        for bucket in self.buckets.grouped(
            o for o in self.ops if isinstance(o, ReduceScatterOp) and o.role == "optimize"
        ):
            self.buckets.mark(bucket)

    @staticmethod
    def _is_only_for_the_update(op: Op) -> bool:
        def is_late(user: Op) -> bool:
            others = (other for other in users_of(user.operand_values[0]) if other is not user)
            return user.role == "optimize" or (accumulates(user) and all(one.role == "optimize" for one in others))

        return all(map(is_late, users_of(op.results[0])))

    def regather_ahead(self) -> None:
        """What backward gathers again, from a tensor that forward has kept, starts one product earlier."""
        product = None
        for op in self.ops:
            if isinstance(op, MatmulGradOp):
                product = op
            elif (
                product and isinstance(op, AllGatherOp) and "bwd_recompute_id" in op.attributes and op not in self.moved
            ):
                source = op.operand_values[0]
                is_near = job_of(product) == job_of(op) and stated_mesh(product) is stated_mesh(op)
                if is_near and producer(source).role == "forward" and not self.accesses.is_written(source):
                    self.move([op], self.position[product])

    def _leading_to(self, op: Op) -> tuple[list[Op], Op]:
        """The sums and views that only prepare the op's operands, and the latest op before them."""
        ops, makers = [op], list[Op]()
        for value in op.operand_values:
            maker = producer(value)
            is_cheap = isinstance(maker, AddNOp | CombineOp | ReshapeGradOp | TransposeGradOp) or (
                maker.definition.is_step and not maker.definition.moves_data
            )
            is_free = maker not in self.moved and not self.accesses.is_written(value) if not is_list(value) else True
            own, latest = self._leading_to(maker) if is_cheap and is_free else ([], maker)
            ops, makers = own + ops, [*makers, latest]
        return ops, max(makers, key=self.position.__getitem__)

    def reduce_beside_weight_gradients(self) -> None:
        """A product's gradient becomes two ops, so that the input's is reduced while the weight's is computed."""
        for op in self.ops:
            if not isinstance(op, AllReduceOp | ReduceScatterOp) or op.role != "backward" or "bucket" in op.attributes:
                continue
            ops, product = self._leading_to(op)
            if not isinstance(product, MatmulGradOp) or job_of(product) != job_of(op) or op in self.moved:
                continue
            read = [value for own in ops for value in own.operand_values if not is_list(value)]
            is_plain = all(map(spec_of, product.results)) and not any(map(self.accesses.is_written, read))
            if is_plain and product.results[1] not in read:
                later = sorted(
                    {own for own in ops if self.position[own] > self.position[product]}, key=self.position.__getitem__
                )
                self.moved.update(later)
                twin = split_off(product, (False, True))
                self.position[twin] = self.position[product]
                self.due.setdefault(self.position[product] + 1, [])[:0] = [*later, twin]

    def chain(self, value: SSAValue) -> list[Op]:
        """The casts and steps of the update that lead to a value, or nothing if backward has made it."""
        op = producer(value)
        is_cheap = isinstance(op, CastOp) or (op.definition.is_step and not op.definition.moves_data)
        return (
            [*self.chain(op.operand_values[0]), op]
            if is_cheap and op.role == "optimize" and op not in self.moved
            else []
        )

    def _done_with(self, op: Op) -> Op:
        """A collective gets the time of the next product, so that the one that follows it need not wait."""
        later = itertools.islice(self.ops, self.position[op], None) if isinstance(op, ReduceScatterOp) else ()
        own = itertools.takewhile(lambda other: other.role != "optimize", later)
        alike = (other for other in own if other.definition.is_product and job_of(other) == job_of(op))
        return next((other for other in alike if stated_mesh(other) is stated_mesh(op)), op)

    def reduce_in_backward(self) -> None:
        """Each reduction of the update, or bucket of them, goes right after the last gradient that it needs."""
        units: dict[object, list[Op]] = {}
        for op in self.ops:
            if isinstance(op, AllReduceOp | ReduceScatterOp) and op.role != "forward" and op not in self.moved:
                units.setdefault(op.attr("bucket", op), []).append(op)
        self._start_in_backward(units.values())

    def reduce_across_groups(self) -> None:
        """The reductions across ZeRO's groups follow those within, in the same buckets."""
        units: dict[object, list[Op]] = {}
        for op in filter(follows_a_scatter, self.ops):
            scatter = producer(op.operand_values[0])
            units.setdefault(op.attr("bucket", scatter.attr("bucket", op)), []).append(op)
        self._start_in_backward(units.values())
        for members in units.values():
            if self.moved.issuperset(members):
                self.buckets.mark(members)

    def _start_in_backward(self, units: Iterable[list[Op]]) -> None:
        for members in units:
            chains = [self.chain(op.operand_values[0]) for op in members]
            sources = [(chain or [op])[0].operand_values[0] for chain, op in zip(chains, members)]
            ops = list(dict.fromkeys([*(op for chain in chains for op in chain), *members]))
            makers = list(map(producer, sources))
            is_written = any(map(self.accesses.is_written, (*sources, *(op.results[0] for op in ops[: -len(members)]))))
            if is_written or not self.moved.isdisjoint(makers) or any(maker.role == "optimize" for maker in makers):
                continue
            last = self._done_with(max(makers, key=self.position.__getitem__))
            is_in_reach = all(job_of(maker) == job_of(last) or maker.role == "forward" for maker in makers)
            if last.role == "backward" and is_in_reach and self.position[last] < self.position[ops[0]]:
                if any(self.position[user] <= self.position[last] for op in ops for user in users_of(op.results[0])):
                    continue
                self.move(ops, self.position[last] + 1)
                for op in self.moved.intersection(ops):
                    op.set_attr("op_role", "backward")
                    op.set_attr("job", last.attr("job"))

    def ordered(self) -> list[Op]:
        staying = ([] if op in self.moved else [op] for op in self.ops)
        return [op for position, own in enumerate(staying) for op in (*self.due.get(position, ()), *own)]
