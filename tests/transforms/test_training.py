import re
from dataclasses import replace

import numpy as np
import pytest
from comparing import assert_same_numbers, inputs_for
from llama import SIZES, llama

from pir_opt import api
from pir_opt.api import Replicate, Shard

TRAINING = (api.Backward(), api.Optimizer(epsilon=0.01))


def deep(layers=8, batch=256, width=8, marked=False):
    b = api.Builder({"dp": 4})
    x = b.input("x", [batch, width], [Shard(0)])
    for i in range(layers):
        with b.layer(f"layer_{i}", recompute=marked):
            x = x + b.tanh(b.gelu(x @ b.parameter(f"w{i}", [width, width], [Replicate()])) * 0.5)
    b.output("loss", (x * x).mean())
    return b.build()


def measured_peak(reference, module):
    """What the simulator holds, which the analysis must foresee."""
    lowered = api.lower(module)
    peak = max(assert_same_numbers(reference, lowered).peak_bytes.values())
    assert api.report(lowered).peak_bytes == peak
    return peak


def test_gradients_match_finite_differences():
    model = llama(replace(SIZES["tiny"], layers=1), 2, 4, dtype="float64")
    params, feeds = inputs_for(model, 1)
    gradients, rng = api.run(api.transform(model, api.Backward()), params, feeds), np.random.default_rng(0)
    for name, array in params.items():
        direction = rng.standard_normal(array.shape) * np.abs(array).mean()
        ahead, behind = (
            api.run(model, params | {name: array + step * direction}, feeds)["loss"][0] for step in (5e-3, -5e-3)
        )
        assert (ahead - behind) / 1e-2 == pytest.approx(
            (gradients[f"{name}@GRAD"][0] * direction).sum(), rel=0.03, abs=1e-4
        ), name


def test_frozen_and_detached_values_get_no_gradient():
    b = api.Builder()
    x, w = b.input("x", [2], stop_gradient=False), b.parameter("w", [2], fill=3)
    b.output("loss", (x * w * w.detach() * b.parameter("frozen", [2], fill=2, trainable=False)).sum())
    result = api.run(api.transform(b.build(), api.Backward()), feeds={"x": [[1.0, 2.0]]})
    assert {name: array.tolist() for name, array in result.outputs.items()} == {
        "loss": [54],
        "w@GRAD": [[6, 12]],
        "x@GRAD": [[18, 18]],
    }


def test_recompute_lowers_the_peak():
    step = api.transform(deep(marked=True), *TRAINING)
    by_marks, by_name = (
        api.transform(step, api.Recompute()),
        api.transform(deep(), *TRAINING, api.Recompute(segments="layer_*")),
    )
    assert measured_peak(step, by_marks) == measured_peak(step, by_name) < 0.6 * measured_peak(step, step)


@pytest.mark.parametrize("strip_names", [False, True])
def test_a_budget_is_met_with_few_flops_or_refused_with_the_lowest_peak(strip_names):
    step = api.transform(deep(), *TRAINING)
    for op in api.ops(step) if strip_names else ():
        op.set_attr("struct_name", None)
    with pytest.raises(api.PirError, match="the lowest that it reaches") as refusal:
        api.transform(step, api.Recompute(budget=1000))
    lowest, highest = int(re.findall(r"\d+", refusal.value.message)[-1]), measured_peak(step, step)
    flops = []
    for budget in (lowest, (lowest + highest) // 2, highest):
        fitted = api.transform(step, api.Recompute(budget=budget))
        assert measured_peak(step, fitted) <= budget
        flops.append(api.report(fitted).flops)
    assert flops[0] > flops[1] > flops[2] == api.report(step).flops


@pytest.mark.parametrize("merging", [[], [api.GradientMerge(steps=2)]])
def test_each_zero_stage_holds_less(merging):
    step = api.transform(deep(batch=4, width=32), *TRAINING)
    staged = [
        api.transform(step, *[api.Zero(stage=stage) for stage in stages], *merging) for stages in ([], [1], [2], [3])
    ]
    peaks = [measured_peak(staged[0], module) for module in staged]
    assert peaks == sorted(set(peaks), reverse=True)


@pytest.mark.parametrize("extra", [[], [api.MasterWeights()], [api.MasterWeights(dtype="f16")], [api.Zero(stage=1)]])
def test_merged_gradients_are_reduced_once_for_each_update(extra):
    step = api.transform(
        llama(replace(SIZES["tiny"], layers=1), 4, 4, dp=2, tp=2), api.Backward(), api.Optimizer(clip=1.0), *extra
    )
    traffic = [api.report(api.transform(step, api.GradientMerge(steps=k))).classes[0].by_axis["dp"] for k in (2, 8)]
    assert traffic[0] == traffic[1]


def test_an_inputs_gradient_is_not_left_scaled():
    b = api.Builder({"dp": 2})
    x = b.input("x", [4, 3], ["shard(0)"], stop_gradient=False)
    b.output("loss", (x * b.parameter("w", [3], ["replicate"], fill=0.5)).sum())
    step = api.transform(b.build(), "backward,optimizer,master-weights{dtype=f16}")
    assert (api.run(api.lower(step), feeds={"x": np.ones((1, 4, 3), "float32")})["x@GRAD"] == 0.5).all()


def test_clipping_acts_on_the_averaged_gradient():
    b = api.Builder()
    b.output("loss", (b.parameter("w", [1], fill=0) * b.input("g", [1])).sum())
    step = api.transform(b.build(), "backward,optimizer{kind=sgd lr=1 clip=2},gradient-merge{steps=2}")
    assert api.run(step, feeds={"g": [[1.0], [2.0], [10.0], [0.0]]})["w"] == -1.5 - 2


def test_a_feed_schedules_the_learning_rate():
    b = api.Builder()
    b.output("loss", b.parameter("w", [1], fill=0).sum())
    assert (
        api.run(api.transform(b.build(), "backward,optimizer{kind=sgd}"), feeds={"learning_rate_0": [1.0, 0.5]})["w"]
        == -1.5
    )


def test_mixed_precision_multiplies_in_16_bits_and_reduces_in_32():
    step = api.transform(llama(replace(SIZES["tiny"], layers=1), 4, 4, dp=2, tp=2), *TRAINING)
    mixed = api.transform(step, api.MasterWeights(), api.Zero(stage=2), api.DistToDense())
    dtypes = {}
    for op in api.ops(mixed):
        name = op.name.removeprefix("pd_op.") + (op.attr("group").label if op.attr("group") else "")
        dtypes.setdefault(name, set()).update(getattr(api.spec_of(result), "dtype", None) for result in op.results)
    assert dtypes["matmul"] == dtypes["matmul_grad"] == dtypes["all_gatherdp"] == {"bfloat16"}
    assert dtypes["mean"] == dtypes["softmax"] == dtypes["reduce_scatterdp"] == {"float32"}
    assert_same_numbers(step, mixed, tolerance=0.05)
