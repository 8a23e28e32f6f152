"""Picks what to recompute so that the peak fits a budget."""

import math
from collections.abc import Callable, Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...analysis.cost.memory import memory_profile
from ...analysis.sharding.cuts import balanced_cuts, spine_of
from ...core.diagnostics import PirError, without_warnings
from ...dialects.dist.mesh import Mesh
from ...dialects.pir.module import (
    clone_module,
    inside,
    programs_of,
    ranks_of,
)
from ..dist_to_dense import dist_to_dense
from ..editing.editor import Editor
from .cheapest import Cheapest
from .cloning import Segment, clone_segment, segments_in
from .segments import Pattern, Spans, layer_spans

# A percentage of what a segment keeps for backward.
_STEP = 10


def _apply(block: Block, segments: Sequence[Segment]) -> None:
    editor = Editor(block)
    for segment in segments:
        clone_segment(editor, segment)
    editor.finish()


def _peaks(module: ModuleOp, segments: Sequence[Segment]) -> dict[int, int]:
    """For one rank of each class, its peak with these segments recomputed."""
    trial = clone_module(module)
    _apply(trial.body.block, segments)
    with without_warnings():
        dist_to_dense(trial)
    return {ranks_of(program)[0]: memory_profile(inside(program)).peak for program in programs_of(trial)}


def _steps(cheapest: Cheapest, segments: Sequence[Segment]) -> list[Segment]:
    """All segments in turn keep a little less. A step takes the place of its segment's earlier ones."""
    steps = (cheapest.part_of(segment, keep) for keep in range(100 - _STEP, -1, -_STEP) for segment in segments)
    return [step for step in dict.fromkeys(steps) if step.positions]


def _taken(steps: Sequence[Segment], counts: dict[Mesh | None, int]) -> list[Segment]:
    """The first steps of each stage."""
    latest: dict[object, Segment] = {}
    for mesh, count in counts.items():
        for step in [step for step in steps if step.mesh is mesh][:count]:
            latest[step.number, mesh, step.chunk] = step
    return sorted(latest.values(), key=lambda step: step.positions)


def _fit(
    steps: Sequence[Segment], budget: int, peaks: Callable[[Sequence[Segment]], dict[int, int]]
) -> list[Segment] | int:
    """The fewest steps that fit, or else the peak with all of them. All stages are bisected at once."""
    enough = {step.mesh: sum(other.mesh is step.mesh for other in steps) for step in steps}
    lowest = max(peaks(_taken(steps, enough)).values())
    if lowest > budget:
        return lowest
    too_few = dict.fromkeys(enough, -1)
    while any(enough[mesh] - too_few[mesh] > 1 for mesh in enough):
        counts = {mesh: (enough[mesh] + too_few[mesh] + 1) // 2 for mesh in enough}
        found = peaks(_taken(steps, counts))
        for mesh, count in counts.items():
            fits = all(peak <= budget for rank, peak in found.items() if mesh is None or rank in mesh)
            (enough if fits else too_few)[mesh] = count
    return _taken(steps, enough)


def _own_spans(editor: Editor) -> Iterator[Spans]:
    """Ways to segment a program that the user has not marked."""
    yield layer_spans(editor.ops)
    spine = spine_of(editor.ops)
    for parts in (
        dict.fromkeys(max(1, round(math.sqrt(len(spine)) * share)) for share in (0.25, 0.5, 1)) if spine else ()
    ):
        yield {
            i: (editor.position[run[0]], editor.position[run[-1]]) for i, run in enumerate(balanced_cuts(spine, parts))
        }


def within_budget(
    module: ModuleOp, editor: Editor, spans: Spans, patterns: Sequence[Pattern], budget: int
) -> list[Segment]:
    lowest = max(_peaks(module, []).values())
    if lowest <= budget:
        return []
    for segmentation in [spans] if spans else filter(None, _own_spans(editor)):
        outcome = _fit(
            _steps(Cheapest(module, editor), segments_in(editor, segmentation, patterns)),
            budget,
            lambda taken: _peaks(module, taken),
        )
        if not isinstance(outcome, int):
            return outcome
        lowest = min(lowest, outcome)
    message = f"recompute cannot bring the peak down to {budget} bytes: the lowest that it reaches is {lowest}"
    raise PirError(message, editor.ops[0], "raise the budget, or shard more")
