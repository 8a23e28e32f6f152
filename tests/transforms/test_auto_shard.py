import re
from dataclasses import replace

import pytest
from comparing import assert_same_numbers
from corpus import over_cases
from llama import SIZES, llama

from pir_opt import api
from pir_opt.api import Replicate, Shard
from pir_opt.dialects.pir.module import body_ops
from pir_opt.transforms.auto_shard.model import CostModel
from pir_opt.transforms.shard import strip_placements

TRAINING = (api.Backward(), api.Optimizer())
# Slow enough that sharding pays off even for a tiny model.
SLOW = api.Cluster("slow", 1e6, 10**9, 8, api.Link(1e7, 0), api.Link(1e6, 0))
MEDIUM = replace(SIZES["1b"], layers=4)


@pytest.mark.sweep(5)
@over_cases(
    "forward.pir", "expected.npz", where=lambda case: case.about["grid"][0] == 1 and not case.about["recompute"]
)
def test_corpus_models_without_their_annotations(case):
    model = case.load("forward.pir")
    strip_placements(model.body.block)
    mesh = "dp:{1},mp:{2}".format(*case.about["grid"])
    planned = api.transform(model, api.AutoShard(mesh=mesh, cluster=SLOW), *case.training(), *case.merging())
    case.assert_matches(api.lower(planned))
    assert api.report(planned).flops < 0.5 * api.report(api.transform(model, *case.training(), *case.merging())).flops


@pytest.mark.parametrize("is_step", [False, True])
def test_the_written_plan_gives_the_same_program(is_step, tmp_path):
    model = api.transform(llama(SIZES["tiny"], 4, 8), *TRAINING[: 2 * is_step])
    planned = api.transform(
        model, api.AutoShard(devices=4, cluster=SLOW, memory="330kB", write_plan=tmp_path / "plan.toml")
    )
    assert api.to_text(api.transform(model, api.ShardByPlan(plan=tmp_path / "plan.toml"))) == api.to_text(planned)
    assert len((tmp_path / "plan.toml").read_text().splitlines()) < 60
    assert_same_numbers(model, api.lower(planned), tolerance=2e-3)


def test_it_beats_plans_made_by_hand():
    def seconds(module):
        return api.report(api.transform(module, *TRAINING)).step_seconds

    ours = seconds(api.transform(llama(MEDIUM, 4, 1024, dtype="bfloat16"), api.AutoShard(mesh="dp:2,mp:2")))
    assert ours <= min(seconds(llama(MEDIUM, 4, 1024, dp, 4 // dp, dtype="bfloat16")) for dp in (1, 2, 4))


def test_less_memory_is_kept_to_until_nothing_fits():
    model = llama(MEDIUM, 8, 1024, dtype="bfloat16")

    def planned(memory):
        return api.report(api.transform(model, api.AutoShard(mesh="dp:8", memory=memory), *TRAINING))

    with pytest.raises(api.PirError, match="no plan fits") as refusal:
        planned("1MB")
    least, free = int(re.search(r"needs (\d+)", refusal.value.message)[1]), planned(None)
    for memory in (least, (least + free.peak_bytes) // 2):
        tight = planned(memory)
        assert tight.peak_bytes <= memory < free.peak_bytes and tight.step_seconds >= free.step_seconds


def test_annotations_stay():
    b = api.Builder({"dp": 2, "mp": 2})
    hidden = (b.input("x", [64, 16]) @ b.parameter("pinned", [16, 32], [Shard(1), Shard(0)])).reshard(
        [Replicate(), Shard(0)]
    )
    b.output("loss", (b.tanh(hidden) @ b.parameter("free", [32, 8])).mean())
    planned = api.transform(b.build(), api.AutoShard(cluster=SLOW))
    kept = [
        api.spec_of(op.results[0]).dist.placements
        for op in api.ops(planned)
        if op.name == "dist.reshard" or op.attr("parameter_name") == "pinned"
    ]
    assert kept == [(Shard(1), Shard(0)), (Replicate(), Shard(0))]
    assert_same_numbers(b.build(), api.lower(planned))


def test_a_step_with_dropout_is_planned():
    b = api.Builder()
    b.output("loss", b.dropout(b.input("x", [8, 4]) @ b.parameter("w", [4, 4]), 0.5).mean())
    step = api.transform(b.build(), *TRAINING)
    assert_same_numbers(step, api.transform(step, api.AutoShard(mesh="dp:2", cluster=SLOW), api.DistToDense()))


def test_it_says_when_time_runs_out():
    with pytest.raises(api.PirError, match="the time limit ran out"):
        api.transform(llama(MEDIUM, 8, 1024), api.AutoShard(mesh="dp:2,mp:4", time_limit=1e-9))


def test_equal_layers_are_found_even_if_the_caches_fill_up(monkeypatch):
    ops = body_ops(llama(MEDIUM, 8, 128).body.block)
    expected = CostModel(ops, set(), 2).classes
    assert len(set(expected.values())) < len(expected) / 2
    monkeypatch.setattr("pir_opt.core.caching.LIMIT", 1)
    ops = body_ops(llama(MEDIUM, 8, 136).body.block)
    assert list(CostModel(ops, set(), 2).classes.values()) == list(expected.values())
