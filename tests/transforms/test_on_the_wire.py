"""What travels, and beside what: merged gradients, the experts' tokens, and the keys of a split sequence."""

import itertools

import numpy as np
import pytest
from exporting import forked
from mutants import mutants, verdict
from tiny_models import causal_model, planned

from pir_opt import api
from pir_opt.analysis.execution.order import Execution
from pir_opt.codegen.torch.export import program_text
from pir_opt.dialects.pir.module import inside, programs_of
from pir_opt.transforms.layout import passes

__all__ = ["forked"]
ONE = dict.fromkeys(("dp", "tp", "pp", "cp", "vpp", "micro-batch"), 1) | {"sp": 0, "zero": 0, "recompute": "none"}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4}


def windowed(size):
    return {"model_type": "mistral", "sliding_window": size}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(passes, "OVERLAP_IN_CHUNKS", api.Overlap(chunks=2))


def last_jobs(ranks, stage=0):
    """The ops of each job, as the last micro-batch runs them."""
    return Execution(inside(programs_of(ranks)[stage])).last_parts


def named(ops, name):
    return [op for op in ops if op.name == name]


def products_beside(ops, start):
    (wait,) = (use.operation for use in start.results[0].uses)
    return [op for op in ops[ops.index(start) : ops.index(wait) if wait in ops else None] if op.definition.is_product]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("keys", "plain", "config"),
    [
        ("dp=2 pp=2 zero=1", "dp=2", {"tie_word_embeddings": True}),
        ("cp=2 recompute=selective", "cp=1", {}),
        ("dp=2 ep=2 tp-overlap=1", "dp=2", EXPERTS),
        ("cp=4", "cp=1", windowed(4)),
    ],
)
def test_it_trains_as_the_plain_program_does_and_its_mutants_are_refused(keys, plain, config, tmp_path, forked):
    step, ranks = planned(keys, 2 if "pp" in keys else 1, **config)
    reference, _ = planned(plain, 2 if "pp" in keys else 1, **config)
    reference = api.transform(reference, "gradient-merge")
    assert api.check(step, ranks, prove=True).proved
    ids = np.random.default_rng(0).integers(50, size=(6, 2 if "dp" in keys else 1, 16))
    feeds = {"input_ids": ids, "labels": ids}
    weights = api.run(reference, {}, {key: x[:2] for key, x in feeds.items()}).parameters
    got, expected = api.run(ranks, weights, feeds, backend="torch"), api.run(reference, weights, feeds)
    np.testing.assert_allclose(got["loss"], expected["loss"], rtol=1e-4)
    verdicts = [verdict(step, one) for _, one in itertools.islice(mutants(ranks, 2, tmp_path), 3)]
    assert not any(fault for _, fault in verdicts) and not all(proved for proved, _ in verdicts)


@pytest.mark.parametrize(("zero", "kind"), [(0, "pd_op.all_reduce"), (1, "pd_op.reduce_scatter")])
def test_merged_gradients_are_reduced_during_the_last_backward(zero, kind):
    step, ranks = planned(f"dp=2 zero={zero}", 3)
    ranks = api.transform(step, *[api.Zero(1)][:zero], api.GradientMerge(), api.OptimizeCollectives(10_000), "overlap")
    jobs = last_jobs(ranks)
    started = [op for op in named(jobs["backward"], kind) if op.role == "optimize"]
    assert sum(api.spec_of(op.x).size for op in started) >= 2 * 50 * 32 + 3 * 32 * (2 * 32 + 2 * 16 + 3 * 48)
    assert sum(bool(products_beside(jobs["backward"], op)) for op in started) >= 3


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_under_zero_1_a_layer_has_one_collective_each_way(micro_batches):
    ops = list(planned("dp=2 zero=1", 4, micro_batches)[1].walk())
    assert len(named(ops, "pd_op.reduce_scatter")) <= 4 + 3 and len(named(ops, "pd_op.all_gather")) <= 4 + 3


def test_a_stage_that_another_waits_for_sends_before_it_reduces():
    ranks = planned("dp=2 pp=2", 4)[1]
    assert [bool(Execution(inside(program)).early) for program in programs_of(ranks)] == [True, False]


@pytest.mark.parametrize(("recompute", "count"), [("none", 2), ("full", 5)])
def test_backward_sends_the_tokens_again_only_under_recompute(recompute, count):
    jobs = last_jobs(planned(f"dp=2 ep=2 recompute={recompute}", 1, **EXPERTS)[1])
    assert [len(named(jobs[name], "pir.all_to_all_v")) for name in ("forward", "backward")] == [3, count]


def test_one_chunk_of_tokens_travels_while_the_other_is_computed():
    jobs = last_jobs(planned("dp=2 ep=2 tp-overlap=1", 1, **EXPERTS)[1])
    for ops in (jobs["forward"], jobs["backward"]):
        _, leaving, returning, _ = (op for op in named(ops, "pir.all_to_all_v") if op.x is not op.ids)
        assert all("expert_ffn" in products_beside(ops, op)[-1].name for op in (leaving, returning))


def test_the_tokens_travel_while_a_shared_expert_is_computed():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model, batch = causal_model("qwen2_moe", layers=1, shared_expert_intermediate_size=24, **sizes)
    (plan,) = api.plan(model, 2, 4, example=batch, layout=ONE | {"dp": 2, "ep": 2})
    for ops in map(last_jobs(plan.lowered).get, ("forward", "backward")):
        for route in named(ops, "pir.all_to_all_v"):
            assert any("shared_expert/" in op.attr("struct_name") for op in products_beside(ops, route))
    assert api.check(plan.source, plan.lowered, prove=True).proved


def test_the_keys_of_some_heads_travel_while_the_others_attend():
    jobs = last_jobs(planned("cp=2", 1)[1])
    for ops, kind in ((jobs["forward"], "pd_op.all_gather"), (jobs["backward"], "pd_op.reduce_scatter")):
        started = [op for op in named(ops, kind) if op.flag("async_op")]
        hidden = [op for op in started if any("flash_attn" in one.name for one in products_beside(ops, op))]
        assert 2 * sum(api.spec_of(op.x).size for op in hidden) == sum(
            api.spec_of(op.x).size for op in named(ops, kind)
        )


@pytest.mark.parametrize("window", [1, 3, 5, 12])
def test_a_rank_receives_only_the_keys_that_its_window_sees(window):
    ops = last_jobs(planned("cp=4 tp=2", 1, seq=32, **windowed(window))[1])["forward"]
    assert not [op for op in named(ops, "pd_op.all_gather") if api.spec_of(op.x).is_float]
    # For keys and values, before an early and a late chunk, of one head of width 8.
    assert sum(api.spec_of(op.results[0]).size for op in named(ops, "pir.exchange")) == 2 * 2 * (window - 1) * 8


@pytest.mark.sweep(3)
@pytest.mark.parametrize("mask", [None, "bool", "float32", "int64"])
@pytest.mark.parametrize("reach", [0, 2, 5, 8])
def test_windows_give_the_values_and_gradients_of_the_whole_sequence(reach, mask):
    b, generator = api.Builder({"dp": 2, "cp": 4}), np.random.default_rng(reach)
    placed = [api.Shard(0), api.Replicate()]
    q, k, v = (b.parameter(name, [4, 24, heads, 4], placed) for name, heads in zip("qkv", (4, 2, 2)))
    hidden = mask and b.input("mask", [4, 1, 1, 24], placed, dtype=mask)
    out = b.op("flash_attn", q, k, v, None, hidden, causal=True, window_size_left=reach)[0]
    b.output("loss", (out * out).sum())
    source = b.build()
    split = api.transform(source, "split-context", "backward")
    assert named(split.walk(), "pir.rotate") or not reach
    weights = {
        name: generator.normal(size=(4, 24, heads, 4)).astype("float32") for name, heads in zip("qkv", (4, 2, 2))
    }
    draws = generator.random((1, 4, 1, 1, 24))
    feeds = {"mask": {"bool": draws > 0.3, "float32": -draws, "int64": (draws > 0.8).cumsum(-1)}[mask]} if mask else {}
    expected = api.run(api.transform(source, "backward"), weights, feeds)
    for got in (api.run(split, weights, feeds), api.run(api.lower(split), weights, feeds)):
        for name in ("loss", "q@GRAD", "k@GRAD", "v@GRAD"):
            np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)
    assert api.check(split, api.lower(split), prove=True).proved


@pytest.mark.parametrize(
    ("keys", "keeps"), [("dp=2 ep=2", True), ("dp=2 zero=3 recompute=full", True), ("recompute=selective", False)]
)
def test_the_experts_gradient_takes_their_first_product_where_memory_is_not_short(keys, keeps):
    step, ranks = planned(keys, 2, **EXPERTS)
    names = {op.name for op in api.ops(ranks)}
    assert ("pir.expert_ffn_grad_from_kept" in names) == keeps != ("pir.expert_ffn_grad" in names)
    assert api.check(step, ranks, prove=True).proved
    assert not api.check(step, ranks).not_made


def test_under_compiled_zero_3_a_layer_takes_three_collectives_with_the_last_norm_among_them():
    step, ranks = planned("dp=2 zero=3 compiled=1", 2, 1, hidden_size=256, intermediate_size=512)
    causes = [op.attr("cause") for op in api.ops(ranks) if op.name in ("pd_op.all_gather", "pd_op.reduce_scatter")]
    sizes = [int(cause.split()[3].rstrip(",")) for cause in causes if cause.startswith("a bucket of")]
    assert (
        len(sizes) == 3 * 2 - 1
        and max(sizes) > min(sizes)
        and not any("norm" in cause for cause in causes if not cause.startswith("a bucket"))
    )
    assert api.check(step, ranks, prove=True).proved
    # The copies out of each gathered bucket and into each reduced one are functions of their own.
    assert program_text(ranks).count("side_by_side=True") >= 3


@pytest.mark.parametrize("tied", [False, True])
def test_under_compiled_zero_3_only_the_first_gather_is_waited_for_and_those_beside_the_layers_need_no_call(tied):
    step, ranks = planned("dp=2 zero=3 compiled=1", 3, 1, tie_word_embeddings=tied, vocab_size=4096)
    ops = api.ops(ranks)
    gathers = [op for op in named(ops, "pd_op.all_gather") if "weight" in op.attr("cause")]
    calls = [op for op in gathers if not op.flag("starts_with_next")]
    assert [op.role for op in calls] == ["forward"] * 3 + ["backward"] * 2
    # These are the embedding, the last norm and the head.
    assert len(gathers) - len(calls) == 3
    assert all(products_beside(ops, op) for op in calls[1:])
    assert api.check(step, ranks, prove=True).proved


def test_under_compiled_zero_3_norms_in_float32_take_no_calls_of_their_own(forked):
    model, batch = causal_model("gemma", layers=3, hidden_size=128, intermediate_size=512)
    plans = [
        api.plan(model, 2, 2, example=batch, layout=ONE | {"dp": 2} | keys, top=1)[0]
        for keys in ({"zero": 3, "compiled": 1}, {})
    ]
    ops = api.ops(plans[0].lowered)
    gathers = [op for op in named(ops, "pd_op.all_gather") if "weight" in op.attr("cause")]
    assert {api.spec_of(op.x).dtype for op in gathers} == {"bfloat16", "float32"}
    assert sum(not op.flag("starts_with_next") for op in gathers) == 3 + 2
    assert len(named(ops, "pd_op.reduce_scatter")) <= 3 + 2
    assert [op.role for op in named(ops, "pd_op.gelu")].count("backward") > 3
    assert api.check(plans[0].source, plans[0].lowered, prove=True).proved
    feeds = {key: x.expand(3, -1, -1).numpy() for key, x in batch.items()}
    got, expected = (api.run(plan.lowered, model.state_dict(), feeds, backend="torch") for plan in plans)
    np.testing.assert_allclose(got["loss"], expected["loss"], rtol=1e-2)


@pytest.mark.parametrize("keys", ["dp=2 ep=2 tp-overlap=1", "dp=2 ep=2 tp=2 recompute=full"])
def test_experts_with_biases_take_one_round_trip_each_way_and_are_proved(keys):
    model, batch = causal_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    layout = ONE | {"micro-batch": 2} | dict(key.split("=") for key in keys.split())
    text = " ".join(f"{key}={value}" for key, value in layout.items())
    (plan,) = api.plan(model, 2 * int(layout["tp"]), 4, example=batch, layout=text, top=1)
    rows = [op for op in named(api.ops(plan.lowered), "pir.all_to_all_v") if op.x is not op.ids]
    # The first cuts each into two chunks, and the second sends forward's again.
    assert len(rows) == 2 * (8 if "overlap" in keys else 6)
    assert api.check(plan.source, plan.lowered, prove=True).proved


def test_zero_3_keeps_no_gathered_weight_of_the_experts_for_backward():
    model, batch = causal_model("mixtral", num_local_experts=3)
    (plan,) = api.plan(model, 2, 4, example=batch, layout=ONE | {"dp": 2, "zero": 3, "micro-batch": 2, "ep": 1}, top=1)
    gradients = [op for op in api.ops(plan.lowered) if op.name.startswith("pir.expert_ffn_grad")]
    assert len(gradients) == 2 and all(op.up.owner.role == op.down.owner.role == "backward" for op in gradients)
    assert api.check(plan.source, plan.lowered, prove=True).proved


def test_two_layers_of_experts_on_one_routing_keep_their_own_first_products():
    b = api.Builder({"dp": 1})
    x = b.tanh(b.parameter("w", [8, 6]))
    ids = b.input("ids", [8], dtype="int64")
    weights = [(b.parameter(f"up{n}", [4, 2, 5, 6]), b.parameter(f"down{n}", [4, 6, 5])) for n in range(2)]
    first, second = (b.op("pir.expert_ffn", x, ids, *own) for own in weights)
    b.output("loss", (b.tanh(first) + second).sum())
    step = api.transform(b.build(), api.Backward())
    ranks = api.transform(step, api.TuneForTorch(keep_experts=True))
    gradients = named(api.ops(ranks), "pir.expert_ffn_grad_from_kept")
    assert [op.kept.owner.up for op in gradients] == [op.up for op in gradients] and len(gradients) == 2
    assert api.check(step, ranks, prove=True).proved

    gradients[0].set_operand(5, gradients[1].kept)
    with pytest.raises(api.PirError, match="not proved"):
        api.check(step, ranks, prove=True)
