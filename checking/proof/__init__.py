"""Shows, with no data, that the ranks' outputs and variables equal the source's in exact arithmetic.

It reads the two programs and the ops' rules, and nothing that the passes have noted. docs/proof.md has the method.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...analysis.execution.communication import Event
from ...analysis.execution.matching import Meetings
from ...analysis.execution.order import Execution
from ...analysis.execution.rendezvous import run_together
from ...analysis.training import LABEL_COUNT
from ...core.diagnostics import PirError, counted, require
from ...dialects.opdef.operation import Op
from ...dialects.pir.module import inside, programs_of, schedule_of
from ...dialects.pir.verify import verify_module
from .claims import verify_claims
from .collectives import Arrival, Network
from .rewriting import rewritten
from .schedules import verify_pairing
from .source import Merging, Source
from .step import Findings, StepProof
from .trust import is_from_paddles_text, refuse_what_cannot_run, trusted

_NEEDS = "the proof needs a whole program and its lowering, or a form of it in which --unpad has packed something"


def _merging(source: ModuleOp, programs: Sequence[Op]) -> Merging | None:
    counts = {Execution(inside(program)).micro_batches for program in programs}
    settings = {(program.flag("avg", True), program.attr("weight")) for program in programs}
    require(len(counts) == len(settings) == 1, "the ranks differ in how they merge micro-batches")
    merging, schedule = Merging(counts.pop(), *settings.pop()), schedule_of(source.body.block)
    if schedule is not None:
        own = schedule.attr("micro_batches")
        require(
            own == merging.micro_batches,
            f"a step has {own} micro-batches in the source, but {merging.micro_batches} when lowered",
        )
        return None
    return merging if merging.micro_batches > 1 or merging.weight else None


def prove(source: ModuleOp, lowered: ModuleOp) -> str:
    """Says what has been proved. Raises `PirError` at the first op for which it finds no relation to the source."""
    require(programs_of(lowered) and not programs_of(source), _NEEDS)
    verify_module(lowered)
    refuse_what_cannot_run(lowered)
    is_rounded = is_from_paddles_text(source) != is_from_paddles_text(lowered) or any(
        "rings" in p.attributes for p in programs_of(lowered)
    )
    trust = trusted(source, lowered, is_rounded)
    (source, _), (lowered, windows) = rewritten(source, is_rounded), rewritten(lowered, is_rounded)
    programs = programs_of(lowered)
    numbered, findings, network = Source(source, _merging(source, programs)), Findings(), Network()
    meetings, met = Meetings(programs), dict[Op, tuple[tuple[int, ...], int]]()
    steps = [StepProof(numbered, program, windows, meetings, network, findings) for program in programs]

    def complete(event: Event, arrivals: Sequence[Arrival]) -> list[Any]:
        met.update(dict.fromkeys((a.op for a in arrivals), (event.members, len(met))) if len(arrivals) > 1 else {})
        return [(content, arrivals) for content in network.complete(arrivals)]

    run_together({index: step.run() for index, step in enumerate(steps)}, complete)
    verify_pairing([step.execution for step in steps], met)
    for (what, symbol, layout), claims in findings.claims.items():
        verify_claims(what, symbol, layout, claims)
    changed = [name for name, symbol in numbered.final.items() if symbol is not numbered.inputs[name]]
    wanted = {("output", name) for name in numbered.outputs} | {("variable", name) for name in changed}
    for kind, name in sorted(wanted - findings.named):
        raise PirError(f"no rank has the {kind} '{name}'")
    require(len(findings.loss_scaling) < 2, "the program has loss scales that differ")
    # The count of labels is proved too, but it is `--backward`'s own.
    outputs = numbered.outputs.keys() - {LABEL_COUNT}
    proved = f"{counted(len(outputs), 'output')} and {counted(len(changed), 'updated variable')}"
    return f"{proved} equal the source's in exact arithmetic{numbered.merging or ''}{trust}"
