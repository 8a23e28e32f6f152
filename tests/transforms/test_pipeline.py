import itertools
import json
from dataclasses import replace

import pytest
from comparing import assert_same_numbers
from corpus import case_named
from llama import SIZES, llama

from pir_opt import api
from pir_opt.analysis.execution.timeline import Job, idle_time, play
from pir_opt.api import B, F
from pir_opt.dialects.opdef.calls import call_of
from pir_opt.dialects.pir.module import schedule_of
from pir_opt.transforms.pipeline.schedules import SCHEDULES
from pir_opt.transforms.prune_ranks.transfers import dependencies

SGD = (api.Backward(), api.Optimizer(kind="momentum", lr=0.1))


def chain(layers=8, skip=False, tied=False):
    b = api.Builder()
    first = x = b.tanh(b.input("x", [4, 8]) @ (shared := b.parameter("w0", [8, 8])))
    for i in range(1, layers):
        x = b.tanh(x @ (shared if tied and i == layers - 1 else b.parameter(f"w{i}", [8, 8])))
    b.output("loss", ((x + first if skip else x) ** 2).mean())
    return b.build()


def scheduled(module, name, count, *passes):
    return api.transform(module, *passes, api.Pipeline(schedule=name, micro_batches=count))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zero-bubble", "interleaved"])
def test_paddles_llama_matches_its_reference(name, tmp_path):
    case, chunks = case_named("llama_1f1b"), 2 if name == "interleaved" else None
    lowered = api.transform(case.load(), api.Pipeline(schedule=name, micro_batches=4, chunks=chunks), api.DistToDense())
    result = case.assert_matches(lowered)
    if name == "1f1b":
        assert [result.peak_micro_batches[rank] for rank in (0, 2, 4, 6)] == [4, 3, 2, 1]
    api.export_paddle(lowered, tmp_path)
    assert json.loads((tmp_path / "rank2.groups.json").read_text())["jobs"][-1] == "optimizer:0"
    case.assert_matches(api.load(tmp_path))


@pytest.mark.parametrize("count", [1, 3, 4, 9])
@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zero-bubble", "interleaved"])
@pytest.mark.parametrize("split_first", [True, False])
def test_skips_and_ties_match_one_device(name, count, split_first):
    model, split = chain(skip=True, tied=True), api.SplitStages(stages=4, chunks=2 if name == "interleaved" else 1)
    staged = scheduled(model, name, count, *((split, *SGD) if split_first else (*SGD, split)))
    assert_same_numbers(api.transform(model, *SGD, api.GradientMerge(steps=count)), api.lower(staged), 2 * count)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("name", ["1f1b", "zero-bubble", "interleaved"])
def test_with_recompute_clipping_and_zero(name, count):
    size, training = (
        replace(SIZES["tiny"], layers=8 if name == "interleaved" else 2),
        (api.Backward(), api.Optimizer(epsilon=0.01, clip=0.1)),
    )
    reference = api.transform(llama(size, 2, 4), *training, api.GradientMerge(steps=count))
    split = api.SplitStages(stages=2, chunks=2 if name == "interleaved" else 1)
    staged = scheduled(llama(size, 2, 4, dp=2, tp=1), name, count, split, *training, api.Recompute(), api.Zero(stage=1))
    assert_same_numbers(reference, api.transform(staged, api.OptimizeCollectives(), api.DistToDense()), 2 * count)


@pytest.mark.parametrize(("stages", "count"), [(2, 2), (2, 6), (4, 4), (4, 8), (3, 9)])
@pytest.mark.parametrize(
    ("name", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero-bubble", 1)]
)
@pytest.mark.parametrize(("f", "b", "w"), [(1, 1, 1), (3, 4, 2)])
def test_idle_time_is_the_published_one(name, stages, count, chunks, f, b, w):
    module = scheduled(chain(stages * chunks), name, count, api.SplitStages(stages=stages, chunks=chunks), *SGD)
    header = schedule_of(module.body.block)
    orders = [list(map(Job.parse, order)) for order in header.attr("order")]
    needs = dependencies(api.ops(api.transform(module, api.Partition())), header.attr("stages")).needs
    costs = {"forward": f, "backward": b if name == "zero-bubble" else b + w, "backward_w": w}
    spans = play(orders, needs, lambda stage, job: costs[job.rstrip("0123456789")] / chunks)
    assert idle_time(spans) == pytest.approx(
        (stages - 1) * (f + b - w if name == "zero-bubble" else f + b + w) / chunks
    )


@pytest.mark.parametrize("name", sorted(SCHEDULES))
def test_no_schedule_deadlocks_for_any_count(name):
    for stages in range(1, 7):
        for chunks in (1, 2, 3) if name in ("interleaved", "gpipe") else (1,):
            places = [(place % stages, place // stages) for place in range(stages * chunks)]
            parts = [(s, f"forward{c}") for s, c in places] + [(s, f"backward{c}") for s, c in reversed(places)]
            needs = {part: [before] for before, part in itertools.pairwise(parts)}
            for count in range(1, 20):
                works = (SCHEDULES[name](stage, stages, count, chunks) for stage in range(stages))
                orders = [[Job(f"{work.kind}{work.chunk}", work.micro_batch) for work in order] for order in works]
                assert list(map(len, play(orders, needs, lambda *_: 1))) == list(map(len, orders))


def test_1f1b_holds_few_micro_batches_and_gpipe_all():
    for name, expected in (("1f1b", [4, 3, 2, 1]), ("gpipe", [8] * 4)):
        staged = scheduled(chain(), name, 8, api.SplitStages(stages=4), *SGD)
        result = assert_same_numbers(staged, api.lower(staged), 8)
        assert list(result.peak_micro_batches.values()) == expected


def test_a_schedule_that_would_hang_is_refused_with_its_cycle():
    @api.schedule("eager-first-stage")
    def _(stage, stages, micro_batches, chunks):
        return [F(0), B(0), F(1), B(1)] if stage == 0 else [F(0), F(1), B(0), B(1)]

    try:
        with pytest.raises(api.PirError, match=r"(?s)stage 0 waits at backward:0 .*stage 1 waits at forward:1"):
            scheduled(chain(), "eager-first-stage", 2, api.SplitStages(stages=2), *SGD)
    finally:
        del SCHEDULES["eager-first-stage"]


def test_stages_are_balanced_and_cut_where_one_tensor_crosses():
    staged = api.lower(api.transform(llama(replace(SIZES["tiny"], layers=8), 2, 8), api.SplitStages(stages=4)))
    programs = [list(program.regions[0].block.ops)[1:] for program in staged.body.block.ops]
    flops = [sum(op.definition.flops(call_of(op)) for op in ops) for ops in programs]
    assert max(flops) < 1.2 * min(flops)
    assert [sum(op.name == "pd_op.recv_v2" for op in ops) for ops in programs] == [0, 1, 1, 1]


def test_a_forward_program_and_a_single_stage_are_scheduled_too():
    assert_same_numbers(chain(), api.lower(scheduled(chain(), "1f1b", 3, api.SplitStages(stages=2))), 3)
    reference = api.transform(chain(), *SGD, api.GradientMerge(steps=2))
    assert_same_numbers(reference, api.lower(scheduled(chain(), "zero-bubble", 2, api.SplitStages(stages=1), *SGD)), 4)


def test_a_budget_counts_the_micro_batches_in_flight():
    staged = scheduled(llama(SIZES["tiny"], 4, 16), "zero-bubble", 8, api.SplitStages(stages=2), *SGD)
    budget = int(0.95 * api.report(staged).peak_bytes)
    result = assert_same_numbers(staged, api.transform(staged, api.Recompute(budget=budget), api.DistToDense()), 8)
    assert max(result.peak_bytes.values()) <= budget


def test_a_variable_that_forward_overwrites_is_refused_unless_backward_reads_a_copy():
    def model(copies):
        b = api.Builder()
        statistic, x = b.parameter("statistic", [4, 8], fill=1, trainable=False), b.input("x", [4, 8])
        b.add_(statistic, x * x)
        hidden = (x @ b.parameter("w0", [8, 8])) * (b.assign(statistic) if copies else statistic)
        b.output("loss", (b.tanh(hidden) @ b.parameter("w1", [8, 16])).mean())
        return b.build()

    with pytest.raises(api.PirError, match="reads 'statistic', which another job"):
        scheduled(model(False), "gpipe", 3, api.SplitStages(stages=1), *SGD)
    staged = scheduled(model(True), "gpipe", 3, api.SplitStages(stages=1), *SGD)
    assert_same_numbers(api.transform(model(True), *SGD, api.GradientMerge(steps=3)), api.lower(staged), 6)


def test_an_optimizer_cannot_follow_the_schedule():
    with pytest.raises(api.PirError, match="split into micro-batches already"):
        api.transform(scheduled(chain(), "1f1b", 2, api.SplitStages(), api.Backward()), api.Optimizer())


@pytest.mark.parametrize("order", ["{split},{train},zero{{stage=3}}", "{train},recompute,{split}"])
def test_chunks_with_gathered_weights_or_recomputed_layers(order):
    model, train = llama(SIZES["tiny"], 2, 4, dp=2, tp=1), "backward,optimizer{kind=sgd lr=0.1}"
    staged = scheduled(model, "interleaved", 2, order.format(split="split-stages{stages=2 chunks=2}", train=train))
    assert_same_numbers(api.transform(model, train, api.GradientMerge()), api.lower(staged), 4)


def test_overlap_waits_for_each_gradient_of_a_sum_from_the_next_stage():
    b = api.Builder()
    x = b.input("x", [4, 8]) @ b.parameter("w0", [8, 8])
    y = b.tanh(x) @ b.parameter("w1", [8, 8]) @ b.parameter("w2", [8, 8]) @ b.parameter("w3", [8, 8])
    b.output("loss", (b.tanh(y * x) * x).mean())
    step = scheduled(api.transform(b.build(), *SGD), "1f1b", 2, api.SplitStages(stages=2))
    lowered = api.transform(step, api.Overlap())
    assert api.check(step, lowered).passed
