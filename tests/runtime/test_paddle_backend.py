"""Training in Paddle's executor, with a process for each rank."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT
from comparing import assert_same_numbers, inputs_for
from corpus import case_named

from pir_opt import api
from pir_opt.api import Replicate, Shard

paddle = pytest.importorskip("paddle") if not os.environ.get("CI") else __import__("paddle")


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["llama_tp_only", "mlp_grad_merge", "mlp_zero3"])
def test_a_corpus_program_trains_to_the_reference(name):
    """benchmarks/paddle_corpus.py runs them all."""
    case = case_named(name)
    case.assert_matches(api.transform(case.load(), *case.merging()), backend="paddle")


def model(ways=2, rows=6):
    b = api.Builder({"dp": ways})
    x = b.input("x", [rows, 4], [Shard(0)])
    for i in range(2):
        with b.layer(f"layer_{i}"):
            x = b.tanh(x @ b.parameter(f"w{i}", [4, 4], [Replicate()]))
    b.output("loss", (x * x).mean() + x.max())
    return api.transform(b.build(), api.Backward(), api.Optimizer(kind="momentum", lr=0.1))


def test_a_run_with_an_empty_tile_stops_and_resumes_within_a_step():
    step = api.transform(model(ways=2, rows=1), api.GradientMerge(steps=3))
    params, feeds = inputs_for(step, 6)
    with pytest.warns(api.PirWarning, match="lead to no update"):
        first = api.run(step, params, feeds, backend="paddle", steps=2)
    rest = api.run(step, first.state | first.parameters, {"x": feeds["x"][2:]}, backend="paddle")
    whole = api.run(step, params, feeds)
    np.testing.assert_allclose(np.concatenate([first["loss"], rest["loss"]]), whole["loss"], 1e-4)
    np.testing.assert_allclose(rest["w0"], whole["w0"], 1e-4, 1e-6)


def test_jobs_that_interleave_keep_their_micro_batches_apart():
    step = api.transform(model(ways=1), api.Pipeline(schedule="gpipe", micro_batches=3))
    assert_same_numbers(step, step, 6, backend="paddle")


def test_a_master_weight_starts_from_the_given_weight_and_is_updated():
    b = api.Builder()
    b.output(
        "loss", (b.cast(b.parameter("w", [2], dtype="bfloat16", fill=0), dtype="float32") * b.input("x", [2])).sum()
    )
    step = api.transform(b.build(), api.Backward(), api.Optimizer(kind="sgd", lr=2**-10))
    result = api.run(step, {"w": [1.0, 2.0]}, {"x": np.ones((4, 2))}, backend="paddle")
    assert result["w_fp32_master_0"].tolist() == [1 - 2**-8, 2 - 2**-8]
    assert result["w"].tolist() == [1 - 2**-8, 2]


def test_shards_draw_different_numbers_and_copies_the_same():
    b = api.Builder({"dp": 2})
    x = b.input("x", [2, 64], [Shard(0)])
    split, copied = b.parameter("split", [2, 64], [Shard(0)]), b.parameter("copied", [64], [Replicate()])
    with b.layer("layer_0", recompute=True):
        dropped = b.dropout(x * split, p=0.5)
        loss = b.sin(b.sin(dropped)).sum()
    b.output("dropped", dropped)
    b.output("replicas", b.dropout(copied, p=0.5))
    b.output("loss", loss)
    step = api.transform(b.build(), api.Backward(), api.Recompute())
    # Replicas that disagree would be an error.
    result = api.run(step, feeds={"x": np.ones((2, 2, 64))}, backend="paddle")
    masks = (result["dropped"] != 0).reshape(4, 64)
    assert len({mask.tobytes() for mask in masks}) == 4 and (result["split"][0] != result["split"][1]).all()
    np.testing.assert_array_equal(result["split@GRAD"] != 0, result["dropped"] != 0)


def test_the_exported_script_runs_under_paddles_launcher(tmp_path):
    step = api.transform(model(), api.GradientMerge(steps=2))
    params, feeds = inputs_for(step, 4)
    np.savez(tmp_path / "params.npz", **params)
    np.savez(tmp_path / "feeds.npz", **feeds)
    api.export_paddle(api.lower(step), tmp_path / "ranks")
    assert "pir_opt" not in (tmp_path / "ranks/train.py").read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = f"127.0.0.1:{free.getsockname()[1]}"
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--master", master, "--host", "127.0.0.1"]
    script = ["ranks/train.py", "--params", "params.npz", "--feeds", "feeds.npz", "-o", "out.npz"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*launcher, "--nproc_per_node", "2", *script], cwd=tmp_path, env=environment, check=True, timeout=240
    )
    expected = api.run(step, params, feeds)
    for name, array in (expected.outputs | expected.parameters).items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], array, 1e-4, 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("passes", "options", "reason"),
    [
        (["split-stages{stages=2}"], {}, "cannot send from one rank to another"),
        (["backward,optimizer,master-weights{dtype=bf16}"], {}, "no cpu kernel for pd_op.matmul in bfloat16"),
        ([], {"device": "cuda"}, "needs 4 GPUs"),
    ],
)
def test_what_paddle_cannot_run_here_is_refused(passes, options, reason):
    if options and paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle may have the GPUs")
    module = api.transform(api.load(ROOT / "examples/mlp.mlir"), *passes)
    with pytest.raises(api.PirError, match=reason):
        api.run(module, *inputs_for(module, 1), backend="paddle", **options)
