"""Which tensors lie side by side in buckets that last as long as the program, so that joining them is free."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import pd_op, pir
from ...dialects.dist.tensors import LOW
from ...dialects.opdef.buffers import buffer_uses, is_overwritten
from ...dialects.opdef.calls import call_of
from ...dialects.opdef.operation import Op, producer, sole_user, spec_of, users_of
from ...dialects.pd_op import (
    AddInplaceOp,
    AssignOutInplaceOp,
    CastOp,
    ConcatOp,
    FillInplaceOp,
    MatmulGradOp,
    MatmulOp,
    ReshapeOp,
)
from ...dialects.pir import CombineOp, WaitOp
from ...dialects.pir.module import in_program, is_variable, name_of
from .order import Execution, job_of
from .per_update import kept_results
from .views import Views, is_view

Members = tuple[SSAValue, ...]


class Sink(NamedTuple):
    """Where the product for a weight's gradient goes: one target, or one for each of the joined weights."""

    targets: Members
    adds: bool


def is_linear_layer(op: Op) -> bool:
    return (
        isinstance(op, MatmulOp | MatmulGradOp) and spec_of(op.y).ndim == 2 <= spec_of(op.x).ndim and not op.transpose_x
    )


def _parts(value: SSAValue) -> tuple[list[Op], Sequence[SSAValue]]:
    """The ops that cut the value along its first dimension, and its parts. Else no op, and the value itself."""
    split = sole_user(value)
    members = (
        sole_user(split.out) if isinstance(split, pd_op.SplitOp) and call_of(split).arguments["axis"] == 0 else None
    )
    return ([split], members.results) if split and isinstance(members, pir.SplitOp) else ([], [value])


class Buckets:
    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.position: dict[Operation, int] = {op: index for index, op in enumerate(execution.ops)}
        names = Counter(map(name_of, execution.variables.values()))
        self._variables = {value for value, op in execution.variables.items() if names[name_of(op)] == 1}
        self.rows: list[Members] = []
        self.places: dict[SSAValue, tuple[int, int]] = {}
        # The members that are no variables, and what the first micro-batch makes for all.
        self.gradients: list[SSAValue] = []
        self.per_update = kept_results(execution.ops, execution.per_update)
        # For a result that is the memory of some members, those.
        self.spans: dict[SSAValue, Members] = {}
        self.sinks: dict[Op, Sink] = {}
        # The ops that have nothing left to do.
        self.absorbed: set[Op] = set()
        for op in execution.ops:
            if isinstance(op, ConcatOp):
                self._join(op)
            elif op.definition.communicates == "all_reduce":
                members = (op.operand_values[0],)
                if self._may_reduce_in_place(op, members, [self._arrived(op)]):
                    self.spans[op.results[0]] = members
            elif op.definition.communicates == "all_gather":
                self._gather_in_place(op)
        for op in execution.ops:
            if isinstance(op, MatmulGradOp) and spec_of(op.y_grad) and spec_of(op.y).size and is_linear_layer(op):
                self._sink(op)

    def views(self) -> Views:
        owners = {value: members[0] for value, members in self.spans.items()}
        return Views(
            self.execution.ops, self.execution.storage, owners, [*self.gradients, *self.per_update], self.absorbed
        )

    def are_neighbours(self, members: Sequence[SSAValue]) -> bool:
        row, first = self.places.get(members[0], (-1, 0))
        return all(self.places.get(member) == (row, first + index) for index, member in enumerate(members))

    def _lay(self, members: Members) -> bool:
        is_new = self.places.keys().isdisjoint(members) and len(set(members)) == len(members)
        if is_new:
            self.places.update((member, (len(self.rows), index)) for index, member in enumerate(members))
            self.rows.append(members)
        return is_new or self.are_neighbours(members)

    def last_read(self, value: SSAValue) -> float:
        """Of the value's memory, also through views. An output, a send or a transfer reads it at any time."""
        return max(map(self._last_read_by, users_of(value)), default=0.0)

    def _last_read_by(self, user: Op) -> float:
        d = user.definition
        if user not in self.position or d.publishes or d.communicates == "send" or d.moves_to:
            return math.inf
        if d.is_plumbing or d.aliased_operands or is_view(user):
            return max([self.position[user], *map(self.last_read, user.results)])
        return self.position[user]

    def is_cleared_after(self, variable: SSAValue, since: int, until: float) -> bool:
        """Whether the variable's next use after `since` fills it, later than `until`."""
        readers, writers = buffer_uses(variable)
        uses = [op for op in (*readers, *writers) if self.position.get(op, math.inf) > since]
        first = min(uses, key=lambda op: self.position.get(op, -1), default=None)
        is_later = self.position.get(first, -1) > until if first else False
        return is_later and isinstance(first, FillInplaceOp) and job_of(first) == job_of(self.execution.ops[since])

    @staticmethod
    def _arrived(collective: Op) -> SSAValue:
        user = sole_user(collective.results[0])
        return user.results[0] if isinstance(user, WaitOp) else collective.results[0]

    def _may_reduce_in_place(self, op: Op, members: Sequence[SSAValue], parts: Sequence[SSAValue]) -> bool:
        """Accumulators that are cleared once their sums have been used can hold those sums."""
        return not op.definition.inplace and all(
            member in self._variables
            and spec_of(member).is_float
            and self.is_cleared_after(member, self.position[op], self.last_read(part))
            for member, part in zip(members, parts)
        )

    def _gather_in_place(self, op: Op) -> None:
        """An updated shard is gathered straight into its weight, if nothing reads that meanwhile."""
        arrived = self._arrived(op)
        store = sole_user(arrived)
        if not isinstance(store, AssignOutInplaceOp) or store.x is not arrived or store.output not in self._variables:
            return
        weight = store.output
        is_near = store in self.position and job_of(store) == job_of(op)
        if not is_near or spec_of(weight) is not spec_of(arrived) or store.results[0].first_use:
            return
        for user in users_of(weight):
            # The shard that the update writes is a copy, and no view.
            is_copy = is_view(user) and user in self.position and all(map(is_overwritten, user.results))
            if is_copy and self.position[user] < self.position[op]:
                continue
            if user is not store and self._last_read_by(user) >= self.position[op]:
                return
        self.spans[op.results[0]] = (weight,)
        self.absorbed.add(store)

    def _join(self, op: ConcatOp) -> None:
        listed, spec, axis = producer(op.x), spec_of(op.out), call_of(op).arguments["axis"]
        is_flat = isinstance(axis, int) and spec.is_static and math.prod(spec.shape[:axis]) == 1
        if not is_flat or not isinstance(listed, CombineOp) or is_overwritten(op.out):
            return
        makers = [producer(value) for value in listed.operand_values]
        reshapes = [maker for maker in makers if isinstance(maker, ReshapeOp) and sole_user(maker.out) is listed]
        members = tuple(
            m.operand_values[0] if m in reshapes else value for m, value in zip(makers, listed.operand_values)
        )
        users = users_of(op.out)
        readers = list(map(in_program, users))
        if not readers or not all(spec_of(member).size for member in members) or not self.position.keys() >= {*readers}:
            return
        span = [min(self.position[one] for one in (op, *reshapes)), max(self.position[reader] for reader in readers)]
        if all(self._stays(member, op, *span) for member in members):
            is_only_read = all(isinstance(r, MatmulOp | MatmulGradOp | WaitOp) or _starts_bucket(r) for r in users)
            if is_only_read and all(job_of(reader) == job_of(op) for reader in readers) and self._lay(members):
                self._absorb(op, members, reshapes)
                self._reduce(op, members)
        elif all(map(self._is_gradient, members)) and self._reduced_parts(op, members) and self._lay(members):
            self.gradients += members
            self._absorb(op, members, reshapes)
            self._reduce(op, members)

    def _stays(self, member: SSAValue, op: Op, start: int, end: int) -> bool:
        """Whether it is a variable that nothing writes while its bucket is read."""
        writers = buffer_uses(member).writers if member in self._variables else None
        is_apart = op.role == "optimize" or all(isinstance(w, Op) and w.role == "optimize" for w in writers or ())
        return (
            writers is not None and is_apart and not any(start <= self.position.get(w, start) <= end for w in writers)
        )

    def _is_gradient(self, member: SSAValue) -> bool:
        """With several micro-batches under way, each would need a bucket of its own."""
        maker = producer(member)
        is_made = maker.role != "forward" and maker.operand_values and not maker.regions and not is_variable(maker)
        is_own = member not in self.spans and not maker.definition.aliased_operands and not is_overwritten(member)
        is_read_once = sole_user(member) is not None and spec_of(member).is_float
        return bool(
            self.execution.micro_batches == 1
            and is_made
            and is_own
            and is_read_once
            and not maker.definition.communicates
        )

    def _absorb(self, op: ConcatOp, members: Members, reshapes: Sequence[ReshapeOp]) -> None:
        self.spans[op.out] = members
        self.spans.update((reshape.out, (reshape.x,)) for reshape in reshapes)
        self.absorbed.update([op, *reshapes])

    def _reduced_parts(self, op: ConcatOp, members: Members) -> tuple[list[Op], list[SSAValue]] | None:
        """The all-reduce of the bucket and the ops that unpack its result, and each member's sum."""
        reduction = sole_user(op.out)
        if reduction is None or reduction.definition.communicates != "all_reduce" or reduction.definition.inplace:
            return None
        splits, parts = _parts(self._arrived(reduction))
        if [spec_of(part).size for part in parts] != [spec_of(member).size for member in members]:
            return None
        reshapes = {part: user for part in parts if isinstance(user := sole_user(part), ReshapeOp)}
        sums = [reshapes[part].out if part in reshapes else part for part in parts]
        is_used_up = all(self.last_read(one) < math.inf for one in sums) and not any(map(is_overwritten, reshapes))
        return ([reduction, *splits, *reshapes.values()], sums) if splits and is_used_up else None

    def _reduce(self, op: ConcatOp, members: Members) -> None:
        (reduction, *unpacking), sums = self._reduced_parts(op, members) or ([op], [])
        if sums and (members[0] not in self._variables or self._may_reduce_in_place(reduction, members, sums)):
            self.spans[reduction.results[0]] = members
            for member, part, total in zip(members, _parts(self._arrived(reduction))[1], sums):
                self.spans[part] = self.spans[total] = (member,)
            self.absorbed.update(unpacking)

    def _sink(self, op: MatmulGradOp) -> None:
        """A weight's gradient that is only widened, and then added to a variable or put into a bucket."""
        absorbed, parts = _parts(op.y_grad) if op.transpose_y else ([], [op.y_grad])
        targets, between = list[SSAValue](), [list[SSAValue]([op.y_grad])]
        for part in parts:
            chain, user = [part], sole_user(part)
            if isinstance(user, CastOp) and spec_of(part).dtype in LOW and spec_of(user.out).dtype == "float32":
                absorbed.append(user)
                chain, user = [part, user.out], sole_user(user.out)
            if isinstance(user, AddInplaceOp) and self._may_add_early(user, chain[-1], op):
                absorbed.append(user)
                targets.append(user.x)
            elif chain[-1] in self.places:
                targets.append(chain.pop())
            between.append(chain)
        kinds = {(target in self._variables, spec_of(target).dtype) for target in targets}
        if len(targets) == len(parts) and len(kinds) == 1 and not any(map(is_overwritten, itertools.chain(*between))):
            self._lay(tuple(targets))
            self.sinks[op] = Sink(tuple(targets), targets[0] in self._variables)
            self.absorbed.update(absorbed)
            for target, chain in zip([targets[0], *targets], between):
                self.spans.update((value, (target,)) for value in chain if value is not target)

    def _may_add_early(self, addition: AddInplaceOp, addend: SSAValue, product: Op) -> bool:
        total, start, end = addition.x, self.position[product], self.position.get(addition, -1)
        if total not in self._variables or spec_of(total) is not spec_of(addend) or job_of(addition) != job_of(product):
            return False
        return start < end and not any(
            start < self.position.get(op, end - 1) < end for op in buffer_uses(total).readers
        )


def _starts_bucket(op: Op) -> bool:
    return op.definition.communicates in ("all_reduce", "all_gather") and not op.definition.inplace
