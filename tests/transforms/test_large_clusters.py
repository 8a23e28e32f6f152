"""Chunks, float8, ZeRO's groups and the V: each trains as the program without it does, and is proved."""

import itertools

import numpy as np
import pytest
from exporting import exported, forked, torch
from mutants import mutants, verdict
from tiny_models import SIZES, causal_model, planned

from pir_opt import api
from pir_opt.analysis.execution.timeline import Job, idle_time, play
from pir_opt.transforms.pipeline.schedules import zero_bubble_v

__all__ = ["forked"]
# Each with the layout that it is compared with.
LAYOUTS = {
    "tp=2 sp=1 tp-overlap=1": "tp=2 sp=1",
    "tp=2 tp-overlap=1 recompute=full": "tp=2",
    "dp=4 zero=3 zero-group=2": "dp=4",
    "pp=2 vpp=2 schedule=zero-bubble-v": "pp=1",
    "dp=2 zero=3 fp8=1": "dp=2 fp8=1",
}
ONE = dict.fromkeys(("dp", "tp", "pp", "cp", "vpp", "micro-batch"), 1) | {"sp": 0, "zero": 0, "recompute": "none"}


def named(module, name):
    return [op for op in module.walk() if op.name == name]


@pytest.mark.parametrize("keys", LAYOUTS)
def test_a_planned_llama_trains_as_without_it_and_its_mutants_are_refused(keys, tmp_path, forked):
    layers = 4 if "pp" in keys else 1
    (step, ranks), (_, plain) = (planned(one, layers, tie_word_embeddings=True) for one in (keys, LAYOUTS[keys]))
    assert api.check(step, ranks, prove=True).proved
    ids = np.random.default_rng(0).integers(50, size=(6, *api.spec_of(named(step, "pd_op.embedding")[0].x).shape))
    feeds = {"input_ids": ids, "labels": ids}
    weights = api.run(plain, {}, {key: x[:2] for key, x in feeds.items()}).parameters
    got, expected = api.run(ranks, weights, feeds, backend="torch"), api.run(plain, weights, feeds)
    np.testing.assert_allclose(got["loss"], expected["loss"], rtol=2e-2 if "fp8" in keys else 1e-4)
    verdicts = {what: verdict(step, one) for what, one in itertools.islice(mutants(ranks, 1, tmp_path), 4)}
    assert not any(fault for _, fault in verdicts.values()) and not all(proved for proved, _ in verdicts.values())


@pytest.mark.sweep(5)
@pytest.mark.parametrize("keys", [*list(LAYOUTS)[::2], "pp=2 vpp=2 schedule=zero-bubble-v", "dp=2 tp=2 sp=1 fp8=1"])
def test_an_imported_model_is_proved(keys):
    model, batch = causal_model("gemma2", layers=4 if "pp" in keys else 2)
    layout = ONE | dict(pair.split("=") for pair in keys.split())
    devices = int(layout["dp"]) * int(layout["tp"]) * int(layout["pp"])
    (plan,) = api.plan(model, devices, 2 * int(layout["dp"]), example=batch, layout=layout)
    assert api.check(plan.source, plan.lowered, prove=True).proved


def test_groups_reduce_across_once_for_each_update():
    calls = [op for op in planned("dp=4 zero=2 zero-group=2", 1, 4)[1].walk() if op.attributes.get("group")]
    across = [op for op in calls if op.attr("group").label == "dp_groups"]
    assert across and all(op.role == "optimize" and op.name == "pd_op.all_reduce" for op in across)


def test_a_bucket_is_reduced_across_the_groups_in_one_call_during_backward():
    step, _ = planned("dp=4", 3, 1)
    ranks = api.transform(step, api.Zero(3, group=2), api.Overlap(whole_layers=True))
    calls = [op for op in named(ranks, "pd_op.all_reduce") if op.attr("group").label == "dp_groups"]
    of_layers = [op for op in calls if "layers" in op.attr("struct_name")]
    assert [op.role for op in of_layers] == ["backward"] * 3
    assert api.check(step, ranks, prove=True).proved


def test_weights_are_gathered_in_8_bits_and_the_head_is_left():
    step, ranks = planned("dp=2 zero=3 fp8=1", 2)
    assert len([op for op in named(step, "pir.scaled_matmul") if op.role == "forward"]) == 2 * 7
    gathered = [api.spec_of(op.out) for op in named(ranks, "pd_op.all_gather") if op.role == "forward"]
    sizes = {kind: sum(spec.size for spec in gathered if spec.dtype == kind) for kind in ("float8_e4m3fn", "float32")}
    assert sizes == {"float8_e4m3fn": 2 * 32 * (2 * 32 + 2 * 16 + 3 * 48), "float32": 2 * 50 * 32 + 5 * 32}


def test_a_router_stays_as_it_is():
    step, _ = planned("fp8=1", 2, model_type="mixtral", num_local_experts=16)
    assert len([op for op in named(step, "pir.scaled_matmul") if op.role == "forward"]) == 2 * 4


def scaled_mm(x, y, dims, kinds):
    """`x @ y` by PyTorch's kernel. The scales of `x` are constant along `dims`, and those of `y` across them."""
    scales = [t.abs().amax(d, keepdim=True) / torch.finfo(k).max for t, d, k in zip((x, y), dims, kinds)]
    small = [(t / scale).to(kind) for t, scale, kind in zip((x, y), scales, kinds)]
    return torch._scaled_mm(small[0].contiguous(), small[1].T.contiguous().T, *scales, out_dtype=torch.float32)


@pytest.mark.parametrize("backend", ["sim", "torch"])
@pytest.mark.parametrize("scales", ["tensor", "row"])
def test_the_three_products_are_pytorchs_under_any_split(scales, backend, forked):
    b = api.Builder({"x": 2})
    x, w = b.parameter("x", [32, 48], [api.Shard(0)]), b.parameter("w", [48, 16], [api.Shard(0)])
    b.output("y", y := x @ w)
    b.output("loss", (y @ b.input("head", [16, 16], [api.Replicate()]) * b.input("g", [32, 16], [api.Shard(0)])).sum())
    module, generator = b.build(), torch.Generator().manual_seed(0)
    named(module, "pir.shadow_output")[0].detach()
    x, w, g = (torch.randn(shape, generator=generator) for shape in ((32, 48), (48, 16), (32, 16)))
    step = api.lower(api.transform(module, api.Float8(scales=scales), api.Backward()))
    got = api.run(step, {"x": x, "w": w}, {"g": g[None], "head": torch.eye(16)[None]}, backend=backend)
    near, dims = torch.float8_e4m3fn, ((0, 1), (0, 1)) if scales == "tensor" else (1, 0)
    far = torch.float8_e5m2 if scales == "tensor" else near
    expected = {
        "loss": (scaled_mm(x, w, dims, (near, near)) * g).sum(),
        "x@GRAD": scaled_mm(g, w.T, dims, (far, near)),
        "w@GRAD": scaled_mm(x.T, g, dims, (near, far)),
    }
    for name, tensor in expected.items():
        np.testing.assert_allclose(got[name][0], tensor, rtol=1e-4, atol=1e-4, err_msg=name)


def test_float8_follows_bfloat16_over_200_steps(tmp_path):
    config, losses = SIZES | {"model_type": "llama", "num_hidden_layers": 2, "initializer_range": 0.02}, []
    # Each token follows from the one before it, up to a draw among four.
    draws = torch.randint(4, (200, 1, 8, 32), generator=torch.Generator().manual_seed(0))
    for fp8 in (0, 1):
        (plan,) = api.plan(config, 1, 8, seq=32, layout=ONE | {"micro-batch": 8, "fp8": fp8}, optimizer="lr=0.003")
        program = exported(plan.lowered, tmp_path / str(fp8))()
        losses.append([program.step({"input_ids": ids, "labels": ids})["loss"].item() for ids in draws.cumsum(-1) % 50])
    assert losses[0][-1] < 0.5 * losses[0][0]
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.02)


@pytest.mark.parametrize(("stages", "count"), [(1, 1), (2, 1), (3, 4), (4, 8), (4, 13), (8, 16)])
def test_the_v_has_no_bubble_but_its_start_and_holds_no_more_than_1f1b(stages, count):
    works = [zero_bubble_v(stage, stages, count, 2) for stage in range(stages)]
    route = [*((s, 0) for s in range(stages)), *((s, 1) for s in reversed(range(stages)))]
    path = [(s, f"forward{c}") for s, c in route] + [(s, f"backward{c}") for s, c in reversed(route)]
    needs = {later: {earlier} for earlier, later in itertools.pairwise(path)}
    needs |= {(s, f"backward_w{c}"): {(s, f"backward{c}")} for s, c in route}
    spans = play([[Job(f"{w.kind}{w.chunk}", w.micro_batch) for w in own] for own in works], needs, lambda *_: 1)
    assert all(len(set(own)) == len(own) == 6 * count for own in works)
    assert count < 2 * stages - 1 or idle_time(spans) == stages - 1
    changes = {"forward": 1, "backward": 0, "backward_w": -1}
    assert max(max(itertools.accumulate(changes[w.kind] for w in own)) for own in works) <= 2 * stages


def test_the_search_takes_the_new_keys_unless_the_layout_is_given():
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192}
    job, layout = {"seq": 2048, "cluster": "h100", "top": 1}, ONE | {"pp": 4}
    assert "schedule" not in api.plan(config, 4, 8, layout=layout, **job)[0].layout
    del layout["vpp"]
    assert "zero-bubble" in api.plan(config, 4, 8, layout=layout, **job)[0].layout["schedule"]


@pytest.mark.parametrize("keys", ["dp=2 pp=2 zero=2", "dp=4 pp=2 zero=3 zero-group=2"])
def test_a_tied_weights_gradient_is_sent_only_for_the_update(keys):
    step, ranks = planned(keys, 2, tie_word_embeddings=True, dtype="bfloat16")
    sent = [op for op in named(ranks, "pd_op.send_v2") if op.role != "optimize"]
    assert [api.spec_of(op.x).shape for op in sent] == [(1, 16, 32)] * 2
    assert api.check(step, ranks, prove=True).proved and not api.check(step, ranks).not_made


def test_merged_gradients_are_scattered_in_buckets_beside_backward():
    scatters = named(planned("dp=2 zero=2", 4)[1], "pd_op.reduce_scatter")
    assert len(scatters) <= 4 + 3 and sum(op.flag("async_op") for op in scatters) >= 4
