"""Gives the tokens' all-to-all something to run beside, in a dense program: other chunks, and a shared expert."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from xdsl.ir import Block, SSAValue

from ...analysis.execution.order import job_of
from ...analysis.execution.runs import is_models_own
from ...analysis.execution.storage import Buffer, Storage
from ...analysis.layers import layer_names
from ...core.sizes import divides, example
from ...dialects import pir
from ...dialects.dist.tensors import Kind
from ...dialects.opdef.buffers import is_overwritten
from ...dialects.opdef.calls import flops_of
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, kind_of, producer, replace_uses, spec_of, users_of
from ...dialects.pir import AllToAllVOp
from ...dialects.pir.experts import runs_experts
from ...dialects.pir.module import body_ops, has_effect, inputs_of, set_body

# Each chunk reads all weights again and makes a gradient for them, so more chunks lose what they hide.
_CHUNKS = 2


def _even_dim(ids: SSAValue) -> int | None:
    return next((dim for dim, size in enumerate(spec_of(ids).shape) if divides(_CHUNKS, size)), None)


def _is_worth_cutting(ids: SSAValue, least_bytes: int) -> bool:
    """And whether the rows that these ids route meet nothing but experts on their way."""
    routes = [op for op in users_of(ids) if isinstance(op, AllToAllVOp) and op.ids is ids]
    arrived = {op.out for op in routes if not op.returns}
    experts = {user for value in arrived for user in users_of(value)}
    if not all(runs_experts(op) and {*op.operand_values[:2]} <= arrived for op in experts):
        return False
    results = {op.results[0] for op in experts if spec_of(op.results[0])}
    is_closed = results == {op.x for op in routes if op.returns} and all(
        user in routes for value in results for user in users_of(value)
    )
    is_written = any(is_overwritten(value) for op in routes for value in (op.x, op.ids))
    size = max(example(spec_of(op.out if op.returns else op.x).nbytes) for op in routes)
    return is_closed and not is_written and _even_dim(ids) is not None and size >= _CHUNKS * least_bytes


def cut_routes(block: Block, least_bytes: int) -> None:
    ops, b = body_ops(block), Emitter()
    routing = dict.fromkeys(op.ids for op in ops if isinstance(op, AllToAllVOp))
    cut, parts = {ids for ids in routing if _is_worth_cutting(ids, least_bytes)}, dict[SSAValue, Sequence[SSAValue]]()

    def pieces(value: SSAValue, dim: int | None) -> Sequence[SSAValue]:
        if value not in parts:
            parts[value] = b.split_with_num(value, dim, num=_CHUNKS)
        return parts[value]

    def twin(op: Op, operands: Sequence[SSAValue], results: Sequence[Kind]) -> Sequence[SSAValue]:
        attrs = {name: op.attr(name) for name in op.attributes} | {"rows": op.attr("rows", 0) // _CHUNKS or None}
        return b.raw(op.name, operands, results, attrs).results

    gone: list[Op] = []
    for op in ops:
        b.like(op)
        if isinstance(op, AllToAllVOp) and op.ids in cut:
            spec, dim = spec_of(op.out), _even_dim(op.ids)
            shape = [size // _CHUNKS if op.returns and at == dim else size for at, size in enumerate(spec.shape)]
            pairs = zip(pieces(op.x, dim), pieces(op.ids, dim))
            parts[op.out] = [twin(op, pair, [spec.with_shape(shape)])[0] for pair in pairs]
            if op.returns:
                replace_uses(op.out, b.concat(parts.pop(op.out), dim))
        elif runs_experts(op) and producer(op.operand_values[0]) in gone:
            operands = zip(*(parts[v] if producer(v) in gone else [v] * _CHUNKS for v in op.operand_values))
            parts[op.results[0]], *gradients = zip(*(twin(op, own, [*map(kind_of, op.results)]) for own in operands))
            for result, addends in zip(op.results[1:], gradients):
                replace_uses(result, b.add(*addends) if spec_of(result) else addends[0])
        else:
            b.ops.append(op)
            continue
        gone.append(op)
    for op in gone:
        op.discard()
    set_body(block, b.ops)


def _layers(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """The ops of one job that lie in one layer."""
    named, layer, keys = layer_names(ops), None, list[object]()
    for op in ops:
        layer = named(op.attr("struct_name", "")) if is_models_own(op) else layer
        keys.append((job_of(op), layer))
    return ([op for _, op in run] for _, run in itertools.groupby(zip(keys, ops), key=lambda pair: pair[0]))


def _needs(ops: Sequence[Op], storage: Storage) -> dict[Op, set[Op]]:
    """What has to run before each op. Communication keeps its order, which other programs share."""
    needs, writers, readers, effect = dict[Op, set[Op]](), dict[Buffer, Op](), dict[Buffer, list[Op]](), None
    for op in ops:
        read, written = storage.flat(inputs_of(op)), storage.written_by(op)
        before = [*map(producer, inputs_of(op)), *map(writers.get, read)]
        before += [reader for buffer in written for reader in readers.get(buffer, ())]
        if op.definition.communicates or op.regions or (has_effect(op) and not written):
            before, effect = [*before, effect], op
        needs[op] = {one for other in before if other in needs for one in (other, *needs[other])}
        writers |= dict.fromkeys(written, op)
        for buffer in read:
            readers.setdefault(buffer, []).append(op)
    return needs


def _flops(op: Op) -> int:
    return flops_of(op) if op.definition.is_product else 0


def _filled(ops: Sequence[Op], storage: Storage) -> list[Op]:
    """Each all-to-all starts as early as it can. The products that none of them needs are shared out among them."""
    routes = [op for op in ops if isinstance(op, AllToAllVOp) and op.x is not op.ids]
    if not routes:
        return list(ops)
    needs, done = _needs(ops, storage), dict[Op, None]()
    needed = {*routes, *needs[routes[-1]]}
    spare = [op for op in ops if op not in needed and not any(o.definition.communicates for o in needs[op] - needed)]

    def run(op: Op) -> None:
        """A list's split stays with its op."""
        splits = [user for result in op.results for user in users_of(result) if isinstance(user, pir.SplitOp)]
        done.update(dict.fromkeys(other for other in ops if other in needs[op] or other is op or other in splits))

    for index, route in enumerate(routes):
        run(route)
        free = [op for op in spare if op not in done and _flops(op) and route not in needs[op]]
        free = [op for op in free if needs[op] & needed <= done.keys()]
        share = sum(map(_flops, free)) / (len(routes) - index)
        for op, before in zip(free, itertools.accumulate(map(_flops, free), initial=0)):
            if before < share:
                run(op)
    return [*done, *(op for op in ops if op not in done)]


def fill_routes(block: Block) -> None:
    ops = body_ops(block)
    if any(isinstance(op, AllToAllVOp) for op in ops):
        storage = Storage(ops)
        set_body(block, [op for layer in _layers(ops) for op in _filled(layer, storage)])
