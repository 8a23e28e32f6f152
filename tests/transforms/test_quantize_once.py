"""Weights that only an update's first micro-batch quantizes give the numbers that quantizing in each one gives."""

import numpy as np
import pytest
from exporting import exported, forked, torch
from tiny_models import planned

from pir_opt import api

__all__ = ["forked"]


def without_marks(ranks):
    plain = ranks.clone()
    for op in api.ops(plain):
        op.set_attr("per_update", None)
    return plain


def batches(count, rows=1):
    ids = torch.randint(50, (count, rows, 16), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize(
    "keys", ["dp=2 zero=3", "dp=2 zero=1 recompute=full", "tp=2 sp=1 tp-overlap=1", "pp=2 vpp=2 schedule=zero-bubble-v"]
)
def test_each_update_has_its_own_weights_in_8_bits(keys, forked):
    step, ranks = planned(f"{keys} fp8=1", 4 if "pp" in keys else 1)
    assert any(op.flag("per_update") for op in api.ops(ranks))
    assert api.check(step, ranks, prove=True).proved
    feeds = batches(6, 2 if "dp" in keys else 1)
    got, expected = (api.run(one, {}, feeds, backend="torch") for one in (ranks, without_marks(ranks)))
    np.testing.assert_allclose(got["loss"], expected["loss"], rtol=1e-6)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    _, ranks = planned("fp8=1", 1, 3)
    return [exported(one, tmp_path_factory.mktemp("exported")) for one in (ranks, without_marks(ranks))]


def test_the_later_micro_batches_quantize_no_weight(programs):
    counts = []
    for program in programs:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            program().step(batches(3))
        counts.append(sum(event.name == "aten::amax" for event in profile.events()))
    assert counts[1] - counts[0] == 2 * 7


def test_weights_that_are_loaded_in_the_middle_of_an_update_are_quantized(programs):
    losses = []
    for program in (one() for one in programs):
        program.run(batches(1), 1)
        for key, shard in program.rank.state.items():
            if program.plan.variables[key].kind == "weight":
                shard.mul_(1.5)
        losses.append(program.run(batches(4), 4)["loss"])
    torch.testing.assert_close(*losses)


def test_a_weight_that_is_fed_is_quantized_in_each_micro_batch(programs):
    losses = []
    for program in (one() for one in programs):
        variable = next(one for one in program.plan.variables.values() if "up_proj" in one.name)
        weights = torch.randn(3, *variable.layout.shape, generator=torch.Generator().manual_seed(0))
        losses.append(program.step(batches(3) | {variable.name: weights})["loss"])
    torch.testing.assert_close(*losses)
