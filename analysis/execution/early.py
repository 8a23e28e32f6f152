"""Where the update's collectives that have `starts_early` run: in the last job before it, once their sums are whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...dialects.opdef.operation import Op, producer
from ...dialects.pir.module import inputs_of, is_variable
from ..layers import OUTSIDE, layer_names
from .storage import Buffer, Storage


def _runs(update: Sequence[Op], sums: Iterable[Buffer], storage: Storage) -> Iterator[list[Op]]:
    """The update's first ops, cut after each early one. They read nothing but the sums, constants and each other."""
    known, run = set(sums), list[Op]()
    for op in update:
        for buffer in storage.flat(inputs_of(op)):
            maker = producer(buffer[0] if isinstance(buffer, tuple) else buffer)
            if buffer not in known and (maker.operand_values or maker.definition.declares or maker.role != op.role):
                return
        if op.definition.declares or op.definition.publishes:
            return
        known.update(storage.flat(op.results))
        run.append(op)
        if op.flag("starts_early"):
            yield run
            run = []


def _ends_of_layers(job: Sequence[Op]) -> list[int]:
    """For each op, the position after its layer's last. A layer stays in one piece, so that it is compiled as one."""
    named = layer_names(job)
    layers = [named(op.attr("struct_name", "")) for op in job]
    ends = {layer: index + 1 for index, layer in enumerate(layers)}
    return [index + 1 if layer == OUTSIDE else ends[layer] for index, layer in enumerate(layers)]


def with_early_ops(parts: Mapping[str, list[Op]], last: str, update: str, storage: Storage) -> dict[str, list[Op]]:
    """A job that sends stays as it is: another stage waits for it, and the reductions then have the bubble."""
    job, touched = parts[last], dict[Buffer, int]()
    if not any(op.flag("starts_early") for op in parts[update]) or any(
        o.definition.communicates == "send" for o in job
    ):
        return {}
    for op, end in zip(job, _ends_of_layers(job)):
        touched |= {buffer: max(end, touched.get(buffer, 0)) for buffer in storage.flat(inputs_of(op))}
    written = (
        buffer for name, ops in parts.items() if name != update for op in ops for buffer in storage.written_by(op)
    )
    sums = {buffer for buffer in written if not isinstance(buffer, tuple) and is_variable(producer(buffer))}
    merged, position, count = list[Op](), 0, 0
    for run in _runs(parts[update], sums, storage):
        due = max(position, *(touched.get(buffer, 0) for op in run for buffer in storage.flat(inputs_of(op))))
        merged += [*job[position:due], *run]
        position, count = due, count + len(run)
    return {last: [*merged, *job[position:]], update: parts[update][count:]}
