"""The search takes tiles, offloading and `recompute=auto` only where memory asks for them."""

from dataclasses import replace

import pytest
from side_by_side import FIXED
from tiny_models import causal_model

from pir_opt import api
from pir_opt.analysis.cost.cluster import Host

LLAMA = {"model_type": "llama", "num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 8192}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}


def best(memory, seq=4096, layout=None, **cluster):
    cluster = replace(api.Cluster.load("h100"), memory=memory, **cluster)
    return api.plan(LLAMA, 1, 1, seq=seq, layout=layout, cluster=cluster, top=1)[0]


def test_nothing_moves_while_there_is_room():
    plan = best(80e9)
    assert not {"tiles", "offload", "keep"} & plan.layout.keys() and plan.host_bytes == 0


def test_less_memory_moves_more_and_costs_more():
    roomy, tight, tighter = (best(memory, layout="recompute=full tiles=1") for memory in (80e9, 12e9, 6e9))
    assert tight.fits and tighter.fits and "offloading" in tight.bound
    assert 0 < tight.host_bytes < tighter.host_bytes
    assert roomy.step_seconds < tight.step_seconds < tighter.step_seconds


def test_a_long_sequence_is_tiled():
    plan = best(12e9, 1 << 17, "recompute=full")
    assert plan.fits and plan.layout["tiles"] > 1 and "activations" in plan.layout["offload"]


def test_auto_needs_no_layers():
    model, batch = causal_model("llama", layers=1)
    (plan,) = api.plan(model, 1, 1, example=batch, layout=FIXED | {"recompute": "auto"})
    assert plan.layout["recompute"] == "none"


def test_a_plan_must_fit_the_host():
    with pytest.raises(api.PirError, match="nothing fits") as error:
        best(6e9, layout="tiles=1", host=Host(memory=2 * 10**9))
    assert "may offload 1.8" in error.value.hint


@pytest.mark.parametrize("memory", [21e9, 30e9])
def test_auto_is_never_slower_than_the_best_fixed_choice_that_fits(memory):
    kinds = ("auto", "none", "selective", "full")
    auto, *others = (best(memory, 8192, FIXED | {"recompute": kind}) for kind in kinds)
    assert auto.fits and auto.step_seconds <= min(plan.step_seconds for plan in others if plan.fits)
