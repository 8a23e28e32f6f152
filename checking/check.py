"""Shows that a lowered program computes what its source does, and cannot hang."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp

from ..analysis.execution.matching import check_communication
from ..core.caching import without_collection
from ..core.diagnostics import PirError, PirWarning
from ..dialects.pir.adoption import adopted
from ..dialects.pir.module import (
    programs_of,
    ranks_of,
)
from ..runtime.running import runnable
from ..transforms.framework.driver import transform
from . import proof
from .numeric import CheckResult, compare_runs, placed, why_not_run, with_sizes_of
from .paddle_layouts import borrow_layouts, lacks_layouts
from .proof.unpadding import is_unpadded, prove_unpadding
from .static import unset_variables, unshared_randomness


def check(
    source: ModuleOp,
    lowered: ModuleOp,
    *,
    numeric: bool = True,
    seed: int = 0,
    strict: bool = False,
    prove: bool = False,
) -> CheckResult:
    """Raises `PirError` at the first fault. It needs no data: inputs are generated from `seed`.

    With `strict`, a check that could not be made is a fault too. With `prove`, nothing runs, and a proof must hold.
    """
    result = CheckResult()
    source = adopted(source)
    lowered = adopted(lowered)
    if prove and is_unpadded(lowered):
        with _not_proved():
            result.proved = prove_unpadding(source, lowered)
        return result
    source = runnable(source)
    lowered = runnable(lowered)
    if lacks_layouts(lowered):
        lowered = transform(lowered)
        result.warnings += borrow_layouts(placed(source), lowered)
    if programs_of(lowered):
        check_communication(lowered)
        ranks = sum(len(ranks_of(program)) for program in programs_of(lowered))
        result.passed.append(f"the collectives, sends and receives of {ranks} ranks match, and none deadlocks")
    else:
        result.not_made.append("communication, since the second program is not lowered")
    for error in (*unset_variables(source, lowered), *unshared_randomness(lowered)):
        raise error
    result.passed += ["every variable is set before it is read", "recomputed random ops share their randomness"]
    if prove:
        result.proved = _proof(source, lowered)
        return result
    reason = why_not_run(source, lowered) if numeric else "it was not asked for"
    if reason:
        result.not_made.append(f"the numerical comparison, because {reason}")
        if numeric:
            try:
                result.proved = _proof(source, lowered)
            except PirError as error:
                result.not_proved = str(PirWarning(error.message, error.position)).replace("warning: ", "", 1)
    else:
        compare_runs(source, lowered, seed, result)
    # What the caller left out is no surprise.
    missing = result.not_made if numeric else result.not_made[:-1]
    if strict and missing:
        raise PirError("not checked: " + "\n  nor ".join(missing))
    return result


@contextmanager
def _not_proved() -> Iterator[None]:
    try:
        yield
    except PirError as error:
        raise PirError(f"not proved: {error.message}", error.position) from None


@without_collection()
def _proof(source: ModuleOp, lowered: ModuleOp) -> str:
    with _not_proved():
        return proof.prove(with_sizes_of(source, lowered), lowered)
