from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError
from ...core.units import parse_bytes
from ...dialects.pir.module import body_ops
from ..editing.editor import Editor
from ..framework.base import Pass, option
from .budget import within_budget
from .cheapest import Cheapest
from .cloning import clone_segment, segments_in
from .segments import layer_spans, marked_spans, named_spans, read_patterns


@dataclass(frozen=True)
class Recompute(Pass):
    """Runs segments of the forward pass again in backward, so that their activations need not be kept.

    A segment runs from the first to the last op with one `fwd_recompute_id`. Ops with no user inside it or
    with one in another, random ops and ops near an in-place write are kept. A dropout and its clone share a `seed` op.
    `budget` counts the program as it stands, so give it after the other passes that change memory.
    """

    name = "recompute"

    refined: str | Path | None = option(
        None, "a JSON file of {pre_ops, main_ops, suf_ops, num}, whose main ops are kept"
    )
    segments: str | None = option(None, "mark the layers whose struct_name matches these globs, in place of any marks")
    budget: int | str | None = option(None, "recompute only enough for the busiest rank's peak to fit, as in 40GB")
    selective: bool = option(False, "keep the results of fused attention and of most matmuls with weights")
    keep: int | None = option(None, "keep up to this percentage of each segment's bytes, and repeat the quickest ops")
    layers: bool = option(False, "where nothing is marked, make each repeated layer a segment")

    def __post_init__(self) -> None:
        if self.budget is not None:
            parse_bytes(self.budget)
        self.check(self.budget is None or not self.selective, "a budget decides by itself what to keep")
        if self.keep is not None:
            self.check(0 <= self.keep <= 100, "keep lies from 0 to 100")
            self.check(self.budget is None and not self.selective, "keep goes with neither budget nor selective")

    def run(self, module: ModuleOp) -> None:
        block = module.body.block
        patterns = read_patterns(str(self.refined)) if self.refined else []
        editor = Editor(block)
        if not any(op.role == "backward" for op in editor.ops):
            at = body_ops(block)[-1] if editor.ops else None
            raise PirError("there is no backward pass to recompute for", at, "run --backward first")
        spans = named_spans(editor.ops, self.segments) if self.segments else marked_spans(editor.ops)
        if self.layers and not spans:
            spans = layer_spans(editor.ops)
        if self.budget is not None:
            segments = within_budget(module, editor, spans, patterns, parse_bytes(self.budget))
        elif spans:
            segments = segments_in(editor, spans, patterns, self.selective)
            if self.keep is not None:
                cheapest = Cheapest(module, editor)
                segments = [cheapest.part_of(segment, self.keep) for segment in segments]
        else:
            hint = "mark ops with fwd_recompute_id, or give segments=GLOB or budget=BYTES"
            raise PirError("the program has no segment to recompute", editor.ops[0], hint)
        for op in editor.ops if self.segments else ():
            op.set_attr("fwd_recompute_id", None)
        for segment in segments:
            clone_segment(editor, segment)
        editor.finish()
