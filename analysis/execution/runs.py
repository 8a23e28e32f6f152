"""Cuts a job into runs of ops that work for one layer. Equal runs are what `--outline-layers` and the generator share.

An op's `struct_name` is not enough. A bucket has its first member's, and the update of an imported model has none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...core.sizes import is_at_most
from ...dialects.dist.tensors import specs_of
from ...dialects.opdef.operation import Op, kind_of, producer, users_of
from ...dialects.pd_op import CastOp, ConcatOp, DivideOp, PadOp
from ...dialects.pir import Float8ScaleOp, QuantizeOp
from ...dialects.pir.module import in_program, is_variable
from ..layers import OUTSIDE, Layer, LayerNamed
from .order import job_of
from .views import is_view


class Run(NamedTuple):
    layer: Layer
    ops: list[Op]


def is_models_own(op: Op) -> bool:
    """Whether it is arithmetic of the model or its gradient, which no pass moves far from its layer."""
    d = op.definition
    only_moves = d.is_plumbing or d.is_reshard or d.communicates or d.moves_to or d.views or d.inplace or d.publishes
    is_packing = isinstance(op, CastOp | ConcatOp | PadOp | DivideOp | Float8ScaleOp | QuantizeOp) or is_view(op)
    return bool(op.operand_values) and op.role != "optimize" and not (only_moves or is_packing)


def _agreed(layers: Iterable[Layer | None]) -> Layer | None:
    found = set(layers)
    return found.pop() if len(found) == 1 else None


def _is_one_number(value: SSAValue) -> bool:
    return is_at_most(sum(spec.size for spec in specs_of(kind_of(value))), 1)


class Layers:
    """The layer that each op works for. It spreads from the `known` ops, to what they read and to what reads them."""

    def __init__(self, ops: Sequence[Op], known: Mapping[Op, Layer]) -> None:
        self.known, self.by_op, self.by_value = known, dict(known), dict[SSAValue, Layer]()
        # The weights get theirs first, then their updates, and last what only the updates read.
        self._follow_readers(ops)
        for _ in range(2):
            self._follow_operands(ops)
            self._follow_readers(ops)

    @staticmethod
    def of_main(ops: Sequence[Op], named: LayerNamed) -> Layers:
        return Layers(ops, {op: named(op.attr("struct_name", "")) for op in ops if is_models_own(op)})

    def of(self, op: Op) -> Layer:
        return self.by_op.get(op, OUTSIDE)

    def of_value(self, value: SSAValue) -> Layer | None:
        return self.by_op.get(producer(value)) or self.by_value.get(value)

    def _follow_readers(self, ops: Sequence[Op]) -> None:
        for op in (op for op in reversed(ops) if op not in self.by_op):
            users = (map(in_program, users_of(result)) for result in op.results)
            each = [{self.by_op[user] for user in own if user in self.by_op} for own in users]
            self.by_value.update((r, layer) for r, layers in zip(op.results, each) if (layer := _agreed(layers)))
            if layer := _agreed(itertools.chain(*each)):
                self.by_op[op] = layer

    def _follow_operands(self, ops: Sequence[Op]) -> None:
        for op in (op for op in ops if op not in self.by_op):
            operands = op.operand_values[:1] if op.definition.is_optimizer else op.operand_values
            telling = [v for v in operands if producer(v).operand_values or self.of_value(v)]
            telling = (
                [v for v in telling if not _is_one_number(v)]
                or [v for v in telling if not is_variable(producer(v))]
                or telling
            )
            if layer := _agreed(map(self.of_value, telling)):
                self.by_op[op] = layer

    def runs(self, ops: Sequence[Op]) -> list[Run]:
        """What lies amid a layer's arithmetic belongs to its run, as the gather for a later layer does."""
        keys = [(self.of(op), op.role, job_of(op)) for op in ops]
        marks = [index for index, op in enumerate(ops) if op in self.known]
        for before, after in itertools.pairwise(marks):
            if keys[before] == keys[after]:
                # But for the update's early ops, which only one micro-batch runs.
                keys[before:after] = [key if key[1] == "optimize" else keys[before] for key in keys[before:after]]
        grouped = itertools.groupby(zip(keys, ops), key=lambda pair: pair[0])
        return [Run(key[0], [op for _, op in pairs]) for key, pairs in grouped]
