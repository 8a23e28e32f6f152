"""Runs a program and its lowering on generated inputs, and compares them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from xdsl.dialects.builtin import ModuleOp

from ..analysis.cost.memory import memory_profile
from ..analysis.training import GRADIENT_SUFFIX
from ..core.diagnostics import PirError, PirWarning, position_of, without_warnings
from ..core.sizes import substituted
from ..dialects.dist.tensors import DYNAMIC, FLOATS
from ..dialects.opdef.calls import call_of
from ..dialects.opdef.operation import walk
from ..dialects.pir.module import (
    LEARNING_RATE,
    all_ops,
    body_ops,
    is_variable,
    is_weight,
    layout_of,
    main_blocks,
    name_of,
    programs_of,
    random_ids,
    ranks_of,
    schedule_of,
    specs_in,
    startup_setters,
)
from ..dialects.pir.sizes import feeds_in, symbols_of
from ..kernels.dispatch import can_run, needs_kernel
from ..kernels.dtypes import Array, is_float
from ..runtime.backends.simulator import simulate
from ..runtime.inputs import Inputs, declarations
from ..runtime.interpreter import OperandHook
from ..runtime.results import Result
from ..runtime.running import micro_batches_of
from ..transforms.editing.sizes import set_shapes
from ..transforms.framework.driver import transform
from ..transforms.gradient_merge import GradientMerge
from ..transforms.propagate import Propagate
from .comparison import TOLERANCES, difference, finite_share, first_not_finite, first_wrong_value
from .rare_branches import grown, growth_for_large_logits, trials
from .sampling import DOMAINS, Domain, IndexUse, index_uses, sample

UPDATES = 3
MOST_BYTES = 2 << 30
MOST_FLOPS = 3 * 10**11
MOST_OP_RUNS = 600_000
_DYNAMIC_SIZE = 4
# Paddle's text rounds constants to six digits, so even float64 runs can differ this much.
_EXACT_TOLERANCE = 2e-5
_NUDGE = 1e-12


@dataclass
class CheckResult:
    """What a check that found no fault did and did not cover."""

    passed: list[str] = field(default_factory=list)
    not_made: list[str] = field(default_factory=list)
    warnings: list[PirWarning] = field(default_factory=list)

    # What a proof has shown, or why one that was only tried has failed.
    proved: str | None = None
    not_proved: str | None = None

    def __str__(self) -> str:
        lines = [*(f"ok: {line}" for line in self.passed), *(f"not checked: {line}" for line in self.not_made)]
        return "\n".join([*lines, *filter(None, [self.proved and f"proved: {self.proved}", self.not_proved])])


def _trains(module: ModuleOp) -> bool:
    return any(op.definition.is_optimizer for op in all_ops(module))


def _float_dtypes(module: ModuleOp) -> set[str]:
    return {spec.dtype for op in all_ops(module) for spec in specs_in(op.results) if spec and spec.is_float}


def why_not_run(source: ModuleOp, lowered: ModuleOp) -> str | None:
    lowered = _with_numbers(lowered)
    for op in (*all_ops(source), *all_ops(lowered)):
        if needs_kernel(op) and not can_run(op.definition):
            return f"{op.name} has no kernel"
    main_ops = {op for block in main_blocks(lowered) for op in walk(body_ops(block))}
    if programs_of(lowered) and any("rng_id" not in op.attributes and op in main_ops for op in random_ids(lowered)):
        return "Paddle's random ops draw other numbers on each mesh"
    runs = UPDATES * micro_batches_of(lowered)
    counts = [len(ranks_of(program)) for program in programs_of(lowered)] or [1]
    sized = list(zip(map(body_ops, main_blocks(lowered)), counts))
    if runs * sum(len(ops) * count for ops, count in sized) > MOST_OP_RUNS:
        return f"the program is too large to run: more than {MOST_OP_RUNS} ops over all ranks and micro-batches"
    if runs * sum(op.definition.flops(call_of(op)) * count for ops, count in sized for op in ops) > MOST_FLOPS:
        return f"the program is too large to run: more than {MOST_FLOPS:.0e} FLOPs"
    if sum(memory_profile(block).peak * count for block, count in zip(main_blocks(lowered), counts)) > MOST_BYTES:
        return f"the program is too large to run: its ranks hold more than {MOST_BYTES >> 30} GiB"
    return None


def _set_by_startup(module: ModuleOp) -> set[str]:
    return {name for block in main_blocks(module) for name in startup_setters(block)}


def _made_up_inputs(
    source: ModuleOp, lowered: ModuleOp, micro_batches: int, seed: int, domain: Domain, uses: Mapping[str, IndexUse]
) -> Inputs:
    initialised = _set_by_startup(source) & (
        _set_by_startup(lowered) | (declarations(source).keys() - declarations(lowered).keys())
    )
    params, feeds = {}, {}
    for name, op in declarations(source).items():
        if is_weight(op) or not is_variable(op) or name not in initialised:
            (params if is_variable(op) else feeds)[name] = sample(op, micro_batches, uses.get(name), seed, domain)
    return Inputs(params, feeds, micro_batches, seed, noisy_partials=True)


def _mismatch(
    expected: Result, actual: Result, tolerance: float, before: Mapping[str, Array], whole: bool
) -> tuple[str, str] | None:
    """The first name whose values differ, and how. Without `whole`, only outputs count."""
    for name, array in expected.outputs.items():
        # An optimizer takes the gradients away.
        if not whole and name.endswith(GRADIENT_SUFFIX) and name not in actual.outputs:
            continue
        found = difference(array, actual.outputs[name], tolerance) if name in actual.outputs else "it is missing"
        if found:
            return name, found
    variables = actual.state | actual.parameters
    for name, array in (expected.parameters | expected.state).items() if whole else ():
        start = before[name].astype(array.dtype) if name in before else None
        if name in variables:
            found = difference(array, variables[name], tolerance, start)
        else:
            # Pruning drops state that nothing uses.
            found = (
                "it is missing" if name in expected.parameters and (start is None or (start != array).any()) else None
            )
        if found:
            return name, found
    return None


class _Comparison:
    def __init__(self, source: ModuleOp, lowered: ModuleOp, seed: int, result: CheckResult) -> None:
        self.source, self.lowered, self.seed, self.result = source, lowered, seed, result
        self.whole = _trains(source) or not _trains(lowered)
        merged = micro_batches_of(lowered)
        if self.whole and _trains(source) and merged != micro_batches_of(source):
            if micro_batches_of(source) != 1 or programs_of(source):
                raise PirError(
                    f"a step has {micro_batches_of(source)} micro-batches in the source, but {merged} when lowered"
                )
            holder = (programs_of(lowered) or [schedule_of(lowered.body.block)])[0]
            avg, weight = bool(holder and holder.flag("avg", True)), holder.attr("weight", "") if holder else ""
            self.source = transform(source, GradientMerge(steps=merged, avg=avg, weight=weight))
        self.per_update = merged if self.whole else 1
        self.runs = UPDATES * merged if self.whole else 1
        self.dtypes = _float_dtypes(source)
        theirs = declarations(lowered)
        if any(
            name in theirs and layout_of(op).dtype != layout_of(theirs[name]).dtype
            for name, op in declarations(source).items()
        ):
            self.dtypes |= _float_dtypes(lowered)

    def run(self) -> None:
        tolerance = max((TOLERANCES[dtype] for dtype in self.dtypes), default=0.0)
        inputs, expected = self._reference()
        is_exact = tolerance > TOLERANCES["float32"]
        actual = self._run_lowered(inputs)
        if isinstance(actual, Result) and (lost := first_not_finite(expected, actual)):
            raise self._explained(self._differs(lost), inputs, tolerance)
        found = self._difference(inputs, expected, actual, tolerance)
        plain = inputs
        if found or is_exact:
            # Rounding can grow without bound, as in Adam's first steps. Float64 tells it from a fault.
            inputs, tolerance, is_exact = replace(inputs, exact=self.dtypes & set(FLOATS)), _EXACT_TOLERANCE, True
            found = self._difference(inputs, simulate(self.source, inputs), self._run_lowered(inputs), tolerance)
        while found and self.runs > self.per_update and self._is_chaotic(inputs):
            self.result.not_made.append(f"update {self.runs // self.per_update}, by which the source itself diverges")
            self.runs -= self.per_update
            inputs = replace(inputs, micro_batches=self.runs)
            found = self._difference(inputs, simulate(self.source, inputs), self._run_lowered(inputs), tolerance)
        if found:
            raise self._explained(found, inputs, tolerance)
        what = f"{len(expected.outputs)} outputs"
        if self.whole:
            what += f" and {len(expected.parameters) + len(expected.state)} variables over {self.runs} micro-batches"
        else:
            self.result.not_made.append("the updates, since the source does not train")
        self.result.passed.append(
            f"{what} match within {tolerance:g}" + (" when both run in float64" if is_exact else "")
        )
        if self.whole:
            self._compare_rare_branches(replace(plain, exact=self.dtypes & set(FLOATS)))
        self._compare_large_logits(plain)
        self._compare_startups(inputs)

    def _reference(self) -> tuple[Inputs, Result]:
        """A program may compute with an index before it uses it, and then needs smaller ones than its table allows."""
        uses = index_uses([op for block in main_blocks(self.source) for op in body_ops(block)])
        try:
            return self._reference_for(uses)
        except PirError:
            if all(use.limit <= 2 for use in uses.values()):
                raise
        self.result.not_made.append("indices above 1, since the source did not take all that its tables allow")
        return self._reference_for({name: IndexUse(min(use.limit, 2)) for name, use in uses.items()})

    def _reference_for(self, uses: Mapping[str, IndexUse]) -> tuple[Inputs, Result]:
        tries: list[tuple[Inputs, Result]] = []
        has_special = any(use.special for use in uses.values())
        for special, domain in itertools.product((True, False) if has_special else (False,), DOMAINS):
            chosen = uses if special else {name: IndexUse(use.limit) for name, use in uses.items()}
            inputs = _made_up_inputs(self.source, self.lowered, self.runs, self.seed, domain, chosen)
            try:
                tries.append((inputs, simulate(self.source, inputs)))
            except PirError:
                # The program computes with a label before it is ignored.
                if special:
                    continue
                raise
            if finite_share(tries[-1][1]) == 1:
                if has_special and not special:
                    self.result.not_made.append("ignored labels and padding, which the source did not take")
                return tries[-1]
        self.result.not_made.append("values that are NaN or infinite in the source too, on the generated inputs")
        return max(tries, key=lambda pair: finite_share(pair[1]))

    def _run_lowered(self, inputs: Inputs, hook: OperandHook | None = None) -> Result | PirError:
        try:
            return simulate(self.lowered, inputs, on_operands=hook)
        except PirError as error:
            return error

    def _is_chaotic(self, inputs: Inputs) -> bool:
        """Whether the source, in float64, fails to match itself once its weights are nudged."""
        params = {n: a.astype(float) * (1 + _NUDGE) if is_float(a.dtype) else a for n, a in inputs.params.items()}
        plain, nudged = (simulate(self.source, one) for one in (inputs, replace(inputs, params=params)))
        return _mismatch(plain, nudged, _EXACT_TOLERANCE, inputs.params, self.whole) is not None

    def _differs(self, found: tuple[str, str]) -> PirError:
        named = [op for op in all_ops(self.source) if op.definition.declares or op.definition.publishes]
        at = next((op for op in reversed(named) if name_of(op) == found[0]), None)
        return PirError(f"'{found[0]}' differs from the source's: {found[1]}", at)

    def _difference(
        self, inputs: Inputs, expected: Result, actual: Result | PirError, tolerance: float
    ) -> PirError | None:
        if isinstance(actual, PirError):
            return actual
        found = _mismatch(expected, actual, tolerance, inputs.params, self.whole)
        return found and self._differs(found)

    def _compare_rare_branches(self, inputs: Inputs) -> None:
        for trial in trials(self.source, self.lowered, replace(inputs, micro_batches=self.per_update)):
            if isinstance(trial, str):
                self.result.not_made.append(f"{trial}, which could not be brought about in both programs")
                continue
            run = replace(inputs, micro_batches=trial.updates * self.per_update)
            expected = simulate(self.source, run, on_operands=trial.in_source)
            if finite_share(expected) < 1:
                self.result.not_made.append(f"a run {trial.what}, since the source is not finite then")
            elif error := self._difference(run, expected, self._run_lowered(run, trial.in_lowered), _EXACT_TOLERANCE):
                raise PirError(f"{trial.what}, {error.message}", error.position)
            else:
                self.result.passed.append(f"they match {trial.what}")

    def _compare_large_logits(self, inputs: Inputs) -> None:
        """Sharp softmaxes magnify any rounding, so this asks only that no value be lost."""
        if not any(op.definition.logits for op in all_ops(self.source)):
            return
        declared = declarations(self.source).items()
        names = {name for name, op in declared if layout_of(op).is_float and (is_weight(op) or not is_variable(op))}
        # Float16 overflows on large values in any program.
        inputs = replace(inputs, micro_batches=self.per_update, exact=self.dtypes & {"float16"})
        factor = growth_for_large_logits(self.source, inputs, names - {LEARNING_RATE})
        if factor is None:
            self.result.not_made.append("large logits, since the source is not finite then")
            return
        large, larger = (grown(inputs, names - {LEARNING_RATE}, n) for n in (factor, 2 * factor))
        actual = self._run_lowered(large)
        lost = None if isinstance(actual, PirError) else first_not_finite(simulate(self.source, large), actual)
        error = actual if isinstance(actual, PirError) else lost and self._differs(lost)
        if not error:
            self.result.passed.append("no value turns infinite or NaN with large logits")
        elif finite_share(simulate(self.source, larger)) < 1:
            self.result.not_made.append("large logits, since the source is close to an overflow itself then")
        else:
            raise PirError(f"with large logits, {error.message}", error.position)

    def _explained(self, error: PirError, inputs: Inputs, tolerance: float) -> PirError:
        try:
            culprit = (
                None
                if programs_of(self.source)
                else first_wrong_value(placed(self.source), self.lowered, inputs, tolerance)
            )
        except PirError:
            culprit = None
        if culprit is None:
            return error
        there = position_of(culprit.lowered_op)
        message = f"the first wrong value is the result of {culprit.source_op.name}, on rank {culprit.ranks}"
        return PirError(f"{message}{f' ({there})' if there else ''}\n  in the end, {error.message}", culprit.source_op)

    def _compare_startups(self, inputs: Inputs) -> None:
        """The runs above replace the weights, so their initial values are compared apart."""
        shared = _set_by_startup(self.source) & _set_by_startup(self.lowered)
        if shared.isdisjoint(inputs.params) or any("rng_id" not in op.attributes for op in random_ids(self.lowered)):
            return
        given = {name: array for name, array in inputs.params.items() if name not in shared}
        start = Inputs(given, {}, 0, self.seed, self.dtypes)
        found = _mismatch(simulate(self.source, start), simulate(self.lowered, start), _EXACT_TOLERANCE, {}, whole=True)
        if found:
            raise PirError(f"startup sets '{found[0]}' otherwise than the source's does: {found[1]}")
        self.result.passed.append("startup sets the same initial values")


def placed(source: ModuleOp) -> ModuleOp:
    with without_warnings():
        return source if programs_of(source) else transform(source, Propagate())


def with_sizes_of(module: ModuleOp, other: ModuleOp) -> ModuleOp:
    """With the numbers and symbols that the other program has for its dynamic sizes."""
    theirs = {name_of(feed): layout_of(feed).shape for feed in feeds_in(other)}
    shapes = {}
    for feed in feeds_in(module):
        shape = theirs.get(name_of(feed))
        if shape and shape != layout_of(feed).shape and DYNAMIC not in shape and not layout_of(feed).is_static:
            shapes[name_of(feed)] = shape
    if shapes:
        module = transform(module)
        set_shapes(module, shapes)
    return module


def _with_numbers(module: ModuleOp) -> ModuleOp:
    """Each symbol gets another value, so that two which a program confuses show."""
    symbols = sorted(symbols_of(module), key=lambda symbol: symbol.name)
    values = {symbol: min(symbol.least + 2 + number, symbol.most) for number, symbol in enumerate(symbols)}
    shapes = {
        name_of(feed): [
            _DYNAMIC_SIZE if size == DYNAMIC else substituted(size, values) for size in layout_of(feed).shape
        ]
        for feed in feeds_in(module)
        if not layout_of(feed).is_static
    }
    if shapes:
        module = transform(module)
        set_shapes(module, shapes)
    return module


def compare_runs(source: ModuleOp, lowered: ModuleOp, seed: int, result: CheckResult) -> None:
    lowered = _with_numbers(with_sizes_of(lowered, source))
    _Comparison(_with_numbers(with_sizes_of(source, lowered)), lowered, seed, result).run()
