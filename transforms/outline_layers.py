from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from ..analysis.execution.order import job_of
from ..analysis.execution.runs import Layers
from ..analysis.layers import OUTSIDE, Layer, LayerNamed, layer_names
from ..dialects.opdef.operation import Op, kind_of, replace_uses, set_ops, users_of
from ..dialects.pir.adoption import adopt
from ..dialects.pir.module import all_ops, body_ops, clone_op, main_blocks, set_body
from .dist_to_dense import dist_to_dense, is_lowered
from .framework.base import Pass

# Where an op stands and what it is called. Ops that differ only in these do the same.
_PER_CALL = ("struct_name", "cause", "job", "chunk_id", "rng_id", "fwd_recompute_id", "bwd_recompute_id", "bucket")


class _Call(NamedTuple):
    layer: Layer
    ops: Sequence[Op]
    arguments: list[SSAValue]
    results: list[SSAValue]

    @staticmethod
    def of(layer: Layer, ops: Sequence[Op]) -> _Call:
        inside, made = set(ops), {result: None for op in ops for result in op.results}
        arguments = {value: None for op in ops for value in op.operand_values if value not in made}
        return _Call(layer, ops, list(arguments), [value for value in made if not inside.issuperset(users_of(value))])

    def key(self) -> Hashable:
        values = [*self.arguments, *(result for op in self.ops for result in op.results)]
        numbers = {value: index for index, value in enumerate(values)}
        bodies = (
            (
                op.name,
                *map(numbers.get, op.operand_values),
                *((n, n in _PER_CALL or a) for n, a in sorted(op.attributes.items())),
            )
            for op in self.ops
        )
        return *bodies, *map(kind_of, values), *map(numbers.get, self.results)


def _stays_outside(op: Op) -> bool:
    return bool(op.definition.publishes or op.regions or op.properties)


def _function(name: str, calls: Sequence[_Call]) -> tuple[func.FuncOp, list[dict[str, Attribute]]]:
    """Also the attributes that each call gives it."""
    first, symbols, counts = calls[0], dict[tuple[Attribute, ...], str](), Counter[str]()
    block = Block(arg_types=[value.type for value in first.arguments])
    values: dict[SSAValue, SSAValue] = dict(zip(first.arguments, block.args))
    copies = [clone_op(op, values) for op in first.ops]
    for copy, *originals in zip(copies, *(call.ops for call in calls)):
        for key in (key for key in _PER_CALL if key in copy.attributes):
            column = tuple(op.attributes[key] for op in originals)
            if len(set(column)) > 1:
                if column not in symbols:
                    symbols[column] = f"{key}_{counts[key]}"
                    counts[key] += 1
                copy.attributes[key] = SymbolRefAttr(symbols[column])
    set_ops(block, [*copies, func.ReturnOp(*(values[value] for value in first.results))])
    types = [value.type for value in first.arguments], [value.type for value in first.results]
    given = [{symbol: column[index] for column, symbol in symbols.items()} for index in range(len(calls))]
    return func.FuncOp(name, types, Region(block), "private"), given


def _outline(block: Block, named: LayerNamed) -> None:
    ops = body_ops(block)
    layers, parts, groups = Layers.of_main(ops, named), list[Op | _Call](), dict[Hashable, list[_Call]]()
    for layer, run in layers.runs([op for op in ops if not op.definition.declares]):
        for stays, group in itertools.groupby(run, lambda op, layer=layer: layer == OUTSIDE or _stays_outside(op)):
            own = list(group)
            if stays or all(op.definition.is_plumbing or not op.operand_values for op in own):
                parts += own
            else:
                parts.append(call := _Call.of(layer, own))
                groups.setdefault(call.key(), []).append(call)
    functions, counts, callees = list[func.FuncOp](), Counter[str](), dict[Op, tuple[str, dict[str, Attribute]]]()
    for calls in groups.values():
        stem = re.sub(
            r"\W", "_", f"{calls[0].layer.family}_{job_of(calls[0].ops[-1]).rstrip('0123456789')}", flags=re.ASCII
        )
        name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        function, given = _function(name, calls)
        functions.append(function)
        callees |= {call.ops[0]: (name, attributes) for call, attributes in zip(calls, given)}
    made = {}
    for part in parts:
        if isinstance(part, _Call):
            name, attributes = callees[part.ops[0]]
            made[part.ops[0]] = func.CallOp(name, part.arguments, [value.type for value in part.results])
            made[part.ops[0]].attributes = attributes
    # Only now, since a later call reads an earlier one's old results.
    for part in (part for part in parts if isinstance(part, _Call)):
        for old, new in zip(part.results, made[part.ops[0]].results):
            replace_uses(old, new)
    ordered = [made[part.ops[0]] if isinstance(part, _Call) else part for part in parts]
    for op in (op for part in parts if isinstance(part, _Call) for op in part.ops):
        op.discard()
    set_body(block, [*functions, *_with_declarations(ops, parts, ordered)])


def _with_declarations(ops: Sequence[Op], parts: Sequence[Op | _Call], ordered: Sequence[Op]) -> list[Op]:
    """Each goes just before the part in which it stood."""
    starts = {part.ops[0] if isinstance(part, _Call) else part: new for part, new in zip(parts, ordered)}
    result, current = list[Op](), list[Op]()
    for op in ops:
        if op in starts:
            result += current
            current = [starts[op]]
        elif op.definition.declares:
            result.append(op)
    return result + current


@dataclass(frozen=True)
class OutlineLayers(Pass):
    """Makes each distinct layer of each job a `func.func`, and the job a list of calls. It lowers the program first.

    Attributes in which the calls differ, such as `struct_name`, stand on the calls. `--emit torch` writes the same
    layers as functions, whether or not this pass has run.
    """

    name = "outline-layers"
    accepts_pruned = True

    def run(self, module: ModuleOp) -> None:
        if not is_lowered(module):
            dist_to_dense(module)
        named = layer_names(list(all_ops(module)))
        for block in main_blocks(module):
            _outline(block, named)
        adopt(module, keeps_calls=True)
