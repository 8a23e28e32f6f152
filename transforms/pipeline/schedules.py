"""Pipeline schedules. Each is a function that lists one stage's jobs in order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar


class Work(NamedTuple):
    kind: str
    micro_batch: int
    chunk: int


def F(micro_batch: int, chunk: int = 0) -> Work:
    """The forward pass."""
    return Work("forward", micro_batch, chunk)


def B(micro_batch: int, chunk: int = 0) -> Work:
    """The backward pass. In a schedule that also has `W`, only the gradients of the inputs."""
    return Work("backward", micro_batch, chunk)


def W(micro_batch: int, chunk: int = 0) -> Work:
    """The gradients of the weights."""
    return Work("backward_w", micro_batch, chunk)


Schedule = Callable[[int, int, int, int], Iterable[Work]]
S = TypeVar("S", bound=Schedule)
SCHEDULES: dict[str, Schedule] = {}


def schedule(*names: str) -> Callable[[S], S]:
    """Registers `function(stage, stages, micro_batches, chunks)` for `--pipeline="schedule=NAME"`."""

    def register(function: S) -> S:
        SCHEDULES.update(dict.fromkeys(map(str.lower, names), function))
        return function

    return register


def schedule_named(name: str) -> Schedule | None:
    plain = name.lower().replace("_", "-")
    return next((function for own, function in SCHEDULES.items() if own.replace("_", "-") == plain), None)


def _alternating(forwards: Sequence[Work], backwards: Sequence[Work], warm_up: int) -> list[Work]:
    steady = [job for pair in zip(forwards[warm_up:], backwards) for job in pair]
    return [*forwards[:warm_up], *steady, *backwards[len(steady) // 2 :]]


@schedule("gpipe", "fthenb")
def gpipe(stage: int, stages: int, micro_batches: int, chunks: int) -> list[Work]:
    forwards = [F(i, chunk) for chunk in range(chunks) for i in range(micro_batches)]
    return forwards + [B(i, chunk) for chunk in reversed(range(chunks)) for i in range(micro_batches)]


@schedule("1f1b")
def one_forward_one_backward(stage: int, stages: int, micro_batches: int, chunks: int) -> list[Work]:
    return _alternating([F(i) for i in range(micro_batches)], [B(i) for i in range(micro_batches)], stages - stage - 1)


@schedule("interleaved", "vpp")
def interleaved(stage: int, stages: int, micro_batches: int, chunks: int) -> list[Work]:
    # A round of micro-batches goes through every chunk. One that is shorter than the pipeline would stall it.
    count = max(1, micro_batches // stages)
    rounds = [range(-(-i * micro_batches // count), -(-(i + 1) * micro_batches // count)) for i in range(count)]
    forwards = [F(i, chunk) for group in rounds for chunk in range(chunks) for i in group]
    backwards = [B(i, chunk) for group in rounds for chunk in reversed(range(chunks)) for i in group]
    return _alternating(forwards, backwards, 2 * (stages - stage - 1) + (chunks - 1) * len(rounds[0]))


@schedule("zero-bubble", "zb-h1", "zbh1")
def zero_bubble(stage: int, stages: int, micro_batches: int, chunks: int) -> list[Work]:
    """1F1B, in which stage s puts off each weight gradient by s micro-batches."""
    jobs: list[Work] = []
    for job in one_forward_one_backward(stage, stages, micro_batches, chunks):
        jobs += [job, W(job.micro_batch - stage)] if job.kind == "backward" and job.micro_batch >= stage else [job]
    return jobs + [W(i) for i in range(max(micro_batches - stage, 0), micro_batches)]


@schedule("zero-bubble-v", "zb-v", "zbv")
def zero_bubble_v(stage: int, stages: int, micro_batches: int, chunks: int) -> list[Work]:
    """Of Qi and others, "Pipeline Parallelism with Controllable Memory". Chunk 1 goes back through the stages."""
    later, planned = stages - stage, max(micro_batches, 2 * stages - 1)
    rounds = [
        # It works on chunk 0 until the first micro-batch returns, and on both until that one's gradient does.
        (2 * later - 1, [(F, 0)]),
        (stage, [(F, 1), (F, 0)]),
        (later, [(F, 1), (B, 1), (W, 1)]),
        (planned - stages, [(F, 0), (B, 0), (W, 0), (F, 1), (B, 1), (W, 1)]),
        # At the end, the gradients that other stages wait for come first.
        (stage, [(B, 0), (B, 1)]),
        (later, [(B, 0), (W, 0)]),
        (stage, [(W, 1)]),
        (stage, [(W, 0)]),
    ]
    numbers = defaultdict[object, Iterator[int]](itertools.count)
    steps = (step for count, own in rounds for step in own * count)
    jobs = (kind(next(numbers[kind, chunk]), chunk) for kind, chunk in steps)
    return [job for job in jobs if job.micro_batch < micro_batches]
