"""What a long training job relies on: resuming, weighed micro-batches, and traffic that the pass order leaves alone."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from comparing import assert_same_numbers, inputs_for
from llama import SIZES, llama

from pir_opt import api
from pir_opt.api import Replicate, Shard

SGD = (api.Backward(loss="loss"), api.Optimizer(kind="sgd", lr=0.5))


def classifier(rows, mesh=None):
    """The mean loss over the labels that are not ignored."""
    b = api.Builder(mesh)
    rowwise = [Shard(0)] if mesh else None
    x, labels = b.input("x", [rows, 4], rowwise), b.input("labels", [rows], rowwise, "int64")
    for i, width in enumerate((4, 6)):
        with b.layer(f"layer_{i}"):
            x = b.tanh(x @ b.parameter(f"w{i}", [4, width]))
    tokens = b.cast(labels >= 0, dtype="float32").sum()
    b.output("tokens", tokens)
    b.output("loss", b.cross_entropy_with_softmax(x, labels.reshape([rows, 1]))[1].sum() / tokens)
    return b.build()


@pytest.mark.parametrize(
    "passes",
    [
        [*SGD, api.GradientMerge(steps=3, weight="tokens")],
        [*SGD, api.GradientMerge(steps=3, weight="tokens", sync_after_accumulate=False)],
        [api.SplitStages(stages=2), *SGD, api.Pipeline(schedule="1f1b", micro_batches=3, weight="tokens")],
    ],
)
def test_micro_batches_weighed_by_their_tokens_give_the_whole_batchs_update(passes):
    params, _ = inputs_for(classifier(4), 1)
    x = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)
    labels = np.array([[1, -100, -100, 5], [-100] * 4, [0, 2, 3, -100]])
    whole = api.run(api.transform(classifier(12), *SGD), params, {"x": [x.reshape(12, 4)], "labels": [labels.ravel()]})
    lowered = api.lower(api.transform(classifier(4, {"dp": 2}), *passes))
    merged = api.run(lowered, params, {"x": x, "labels": labels})
    for name in params:
        np.testing.assert_allclose(merged[name], whole[name], 1e-5, 1e-6)


def test_gradients_can_be_reduced_after_every_micro_batch():
    step = api.transform(classifier(4, {"dp": 2}), *SGD)
    late, early = (
        api.transform(step, api.GradientMerge(steps=4, sync_after_accumulate=flag)) for flag in (True, False)
    )
    assert_same_numbers(late, api.lower(early), 4)
    assert api.report(early).recv_bytes > 3 * api.report(late).recv_bytes


def test_weights_that_match_no_decay_are_not_decayed():
    b = api.Builder()
    weights = [b.parameter(name, [2], fill=1) for name in ("bias", "w_bias")]
    b.output("loss", (b.input("x", [2]) * weights[0] * weights[1]).sum())
    adamw = api.Optimizer(kind="adamw", lr=0.5, weight_decay=0.5, no_decay="bias*")
    result = api.run(api.transform(b.build(), api.Backward(), adamw), feeds={"x": [[0.0, 0.0]]})
    assert (result["bias"].tolist(), result["w_bias"].tolist()) == ([1, 1], [0.75, 0.75])


@pytest.mark.parametrize(
    "passes",
    [
        (api.Zero(stage=3), api.Recompute(segments="block_*")),
        (api.GradientMerge(steps=2), api.Zero(stage=1)),
    ],
)
def test_the_order_of_passes_costs_no_bytes(passes):
    step = api.transform(llama(replace(SIZES["tiny"], layers=2), 4, 4, dp=4), api.Backward(), api.Optimizer())
    one, other = (api.report(api.transform(step, *order)).recv_bytes for order in (passes, passes[::-1]))
    assert one == other


def with_dropout(fused, recompute=False):
    b = api.Builder({"dp": 2})
    x = b.input("x", [8, 4], [Shard(0)])
    with b.layer("layer_0", recompute=recompute):
        h = b.tanh(x @ b.parameter("w", [4, 4], [Replicate()]))
        h = b.fused_dropout_add(h, x, p=0.5)[0] if fused else b.dropout(h, p=0.5)
        h = b.sin(b.sin(h))
    b.output("loss", (h * h).mean())
    return api.transform(b.build(), api.Backward(), api.Optimizer(kind="momentum", lr=0.5))


def test_recompute_clones_fused_dropout_add_with_its_seed():
    step = with_dropout(fused=True, recompute=True)
    recomputed = api.transform(step, api.Recompute())
    assert sum(op.name == "pd_op.fused_dropout_add" for op in api.ops(recomputed)) == 2
    assert_same_numbers(step, api.lower(recomputed))


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_a_run_resumes_with_its_seed_its_masks_and_its_place_in_the_step(stop):
    lowered = api.lower(api.transform(with_dropout(fused=False), api.GradientMerge(steps=3)))
    params, feeds = inputs_for(with_dropout(fused=False), 6)
    whole = api.run(lowered, params, feeds, seed=9)
    with warnings.catch_warnings(action="ignore"):
        first = api.run(lowered, params, feeds, seed=9, steps=stop)
    rest = api.run(lowered, first.state | first.parameters, {"x": feeds["x"][stop:]})
    np.testing.assert_allclose(rest["loss"], whole["loss"][stop:], 1e-6)
    # A partial buffer is saved as its sum, which rounds.
    np.testing.assert_allclose(rest["w"], whole["w"], 1e-6)


def test_placements_answer_to_paddles_names():
    dist = pytest.importorskip("paddle.distributed")
    pairs = [(Shard(1), dist.Shard(1)), (Replicate(), dist.Replicate()), (api.Partial(), dist.Partial())]
    for ours, theirs in pairs:
        for name in ("is_shard", "is_replicated", "is_partial"):
            assert getattr(ours, name)() == getattr(theirs, name)()
    assert Shard(1).get_dim() == 1 and Shard(1).is_shard(1) and not Shard(1).is_shard(0)
    expected = dist.auto_parallel.placement_type.to_dim_map([theirs for _, theirs in pairs], 3)[0]
    assert list(api.to_dim_map([ours for ours, _ in pairs], 3)[0]) == expected
    assert list(api.to_placements(expected, api.Mesh.of({"a": 2, "b": 2, "c": 2}), [2])) == [ours for ours, _ in pairs]


def test_a_maximum_that_also_joins_a_partial_average_keeps_its_gradient():
    b = api.Builder({"a": 2, "b": 3})
    w = b.parameter("w", [6], [Shard(0), Shard(0)])
    top = (b.input("x", [6], [Shard(0), Shard(0)]) * w).max()
    b.output("loss", b.sin(top + b.input("y", [], [Replicate(), api.Partial("avg")])))
    step = api.transform(b.build(), api.Backward())
    assert_same_numbers(step, api.lower(step), micro_batches=40)
