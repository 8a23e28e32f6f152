"""Training on torch.distributed, with a process for each rank."""

import contextlib
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from commands import BIN, pir
from comparing import assert_same_numbers, inputs_for
from corpus import over_cases
from exporting import exported, forked, on_ranks, torch
from llama import SIZES, llama
from shared_cases import CASES, given, lowered

from pir_opt import api
from pir_opt.api import Mesh, Replicate, Shard
from pir_opt.codegen.torch.export import program_text
from pir_opt.dialects.opdef.emit import Emitter
from pir_opt.dialects.pir.module import new_module

__all__ = ["forked"]


@pytest.mark.sweep(6)
@over_cases("expected.npz")
def test_a_corpus_program_trains_to_the_reference(case, forked):
    step = case.load() if case.has("train.pir") else api.transform(case.load("forward.pir"), *case.training())
    case.assert_matches(api.transform(step, *case.merging(), api.OptimizeCollectives(), api.Overlap()), backend="torch")


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_reference_numbers(name, shared, tmp_path, forked):
    folder = shared / "cases" / name
    pir("run", lowered(folder, tmp_path), *given(folder), "--backend", "torch", "-o", tmp_path / "out.npz", "--state")
    for key, array in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[key], array, 1e-4, 2e-5, err_msg=key)


def model(ways=2, rows=5, dropout=0.0, mesh=None):
    b = api.Builder(mesh or {"dp": ways})
    x = b.input("x", [rows, 7], [Shard(0)])
    for i in range(4):
        with b.layer(f"layer_{i}", recompute=True):
            x = b.tanh(x @ b.parameter(f"w{i}", [7, 7], [Replicate()]) + b.parameter(f"b{i}", [7], [Replicate()]))
            x = b.dropout(x, dropout) if dropout else x
    b.output("loss", (x * x).mean())
    return b.build()


TRAIN = "backward,optimizer{lr=0.01 epsilon=0.01 clip=0.1}"


@pytest.mark.parametrize(
    "passes",
    [
        f"{TRAIN},recompute,zero{{stage=3}},gradient-merge{{steps=4}},overlap",
        f"{TRAIN},zero{{stage=2}},optimize-collectives,overlap{{memory=0}}",
        f"split-stages,{TRAIN},zero{{stage=1}},pipeline{{schedule=zero-bubble micro-batches=4}},overlap",
        f"split-stages{{chunks=2}},{TRAIN},recompute,pipeline{{schedule=interleaved micro-batches=4}},overlap",
        f"split-stages,{TRAIN},master-weights{{dtype=f16 loss-scale=1e7}},pipeline{{schedule=gpipe micro-batches=2}}",
    ],
)
def test_training_passes_on_uneven_shards_of_a_mesh_out_of_order(passes, forked):
    step = api.transform(model(mesh=Mesh.of({"dp": 3}, [2, 0, 1])), passes)
    assert_same_numbers(step, step, 8, 2e-2 if "f16" in passes else 2e-4, backend="torch")


def test_a_planned_decoder_over_a_split_sequence(forked):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    config |= {"intermediate_size": 16, "vocab_size": 20, "initializer_range": 0.3}
    layout = "dp=1 tp=2 pp=1 cp=2 vpp=1 micro-batch=1 sp=1 zero=1 recompute=none dtype=f32"
    ranks = api.plan(config, 4, 2, seq=8, layout=layout)[0].lowered
    assert_same_numbers(ranks, ranks, 4, backend="torch")


def test_a_llama_with_every_kind_of_parallelism(forked):
    step = api.transform(
        llama(SIZES["tiny"], 2, 8, 1, 2, 2, sp=True), TRAIN, "recompute,pipeline{micro-batches=2},overlap"
    )
    assert_same_numbers(step, step, 4, backend="torch")


def test_tokens_go_to_their_experts_through_fused_attention(forked):
    b = api.Builder(Mesh.of({"ep": 2}, [1, 0]))
    x, ids = b.input("x", [1, 6, 2, 4], [Shard(1)]), b.input("ids", [6, 2], [Shard(0)], "int64")
    q = x * b.parameter("w", [4], [Replicate()])
    rows = b.flash_attn(q, b.sin(q).reshard([Replicate()]), x, causal=True)[0].reshape(6, 2, 4)
    up, down = b.parameter("up", [4, 2, 3, 4], [Shard(0)]), b.parameter("down", [4, 4, 3], [Shard(0)])
    b.output("loss", b.tanh(b.op("pir.expert_ffn", rows, ids - 1, up, down)).sum())
    step = api.transform(b.build(), TRAIN, "overlap")
    assert "query_offset" in api.to_text(step) and "all_to_all_v" in api.to_text(step)
    params, _ = inputs_for(step, 1)
    rng = np.random.default_rng(0)
    feeds = {"x": rng.normal(size=(2, 1, 6, 2, 4)), "ids": rng.integers(0, 5, (2, 6, 2))}
    expected, actual = (api.run(step, params, feeds, backend=backend) for backend in ("sim", "torch"))
    for name in ("loss", "w", "up", "down"):
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-6)


def test_shards_draw_different_numbers_and_copies_and_recomputed_ops_the_same(forked):
    b = api.Builder({"dp": 2})
    x = b.input("x", [2, 64], [Shard(0)])
    split, copied = b.parameter("split", [2, 64], [Shard(0)]), b.parameter("copied", [64], [Replicate()])
    with b.layer("layer_0", recompute=True):
        dropped = b.dropout(x * split, p=0.5)
        loss = b.sin(b.sin(dropped)).sum()
    b.output("dropped", dropped)
    b.output("replicas", b.dropout(copied, p=0.5))
    b.output("loss", loss)
    # Replicas that disagree would be an error.
    result = api.run(api.transform(b.build(), "backward,recompute"), feeds={"x": np.ones((2, 2, 64))}, backend="torch")
    masks = (result["dropped"] != 0).reshape(4, 64)
    assert len({mask.tobytes() for mask in masks}) == 4 and (result["split"][0] != result["split"][1]).all()
    np.testing.assert_array_equal(result["split@GRAD"] != 0, result["dropped"] != 0)


def test_a_run_with_dropout_resumes_within_a_step(forked):
    step = api.transform(model(dropout=0.3), TRAIN, "gradient-merge{steps=3}")
    params, feeds = inputs_for(step, 6)
    whole = api.run(step, params, feeds, backend="torch", seed=4)
    with pytest.warns(api.PirWarning, match="lead to no update"):
        first = api.run(step, params, feeds, backend="torch", steps=4, seed=4)
    rest = api.run(step, first.state | first.parameters, {"x": feeds["x"][4:]}, backend="torch")
    np.testing.assert_allclose(np.concatenate([first["loss"], rest["loss"]]), whole["loss"], 1e-5)
    np.testing.assert_allclose(rest["w0"], whole["w0"], 1e-5, 1e-7)


def test_a_checkpoint_resumes_under_another_layout_and_outlives_a_kill(tmp_path):
    plain = api.transform(model(), TRAIN, "gradient-merge{steps=2}")
    params, feeds = inputs_for(plain, 6)
    expected, saved = api.run(plain, params, feeds), tmp_path / "checkpoints"
    before = exported(api.transform(model(3), TRAIN, "zero{stage=3},gradient-merge{steps=2}"), tmp_path / "a")
    after = exported(api.transform(model(1), "split-stages", TRAIN, "pipeline{micro-batches=2}"), tmp_path / "b")

    def first(rank):
        program = before()
        program.load(params)
        program.step({"x": feeds["x"][:2]})
        program.save(saved)
        state = program.state_dict()["w0_moment1_0"]
        assert state.to_local().shape[0] == (3, 3, 1)[rank] and state.full_tensor().shape == (7, 7)
        program.step({"x": feeds["x"][2:4]})
        # Every tile is written, and the process dies before the checkpoint is named.
        type(saved).rename = lambda *_: os._exit(9)
        with contextlib.suppress(RuntimeError):
            program.save(saved, keep=1)
        os._exit(9)

    def second(rank):
        program, module = after(), torch.nn.ParameterDict({name: torch.zeros(a.shape) for name, a in params.items()})
        assert program.resume(saved) and program.done == 2
        losses = torch.cat([program.step({"x": feeds["x"][start : start + 2]})["loss"] for start in (2, 4)])
        np.testing.assert_allclose(losses, expected["loss"][2:], 1e-4)
        program.copy_to(module)
        for name, weight in module.items():
            np.testing.assert_allclose(weight.detach(), expected[name], 1e-4, 1e-6)

    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        on_ranks(3, tmp_path, first)
    assert list(saved.glob("unfinished-*/*.distcp"))
    on_ranks(2, tmp_path, second)


def test_safetensors_load_by_tiles_and_masters_follow(tmp_path):
    from safetensors.numpy import save_file

    step = api.transform(model(), TRAIN, "master-weights,zero{stage=3}")
    params, _ = inputs_for(step, 1)
    save_file({name: array.astype(np.float32) for name, array in params.items()}, tmp_path / "model.safetensors")
    kind = exported(step, tmp_path / "ranks")

    def run(rank):
        program = kind()
        program.load_safetensors(tmp_path)
        state = program.state_dict()
        assert torch.equal(state["w1"].full_tensor(), torch.tensor(params["w1"].astype(np.float32)).bfloat16())
        assert torch.equal(state["w1_fp32_master_0"].full_tensor(), state["w1"].full_tensor().float())

    on_ranks(2, tmp_path, run)


def test_names_never_become_code_and_wrong_inputs_are_refused(tmp_path):
    program = exported(with_an_odd_name(), tmp_path)()
    with pytest.raises(KeyError, match="nothing has loaded or fed"):
        program.step({"x": torch.ones(1, 2)})
    with pytest.raises(ValueError, match=r"has shape \[3\], but the program declares \[2\]"):
        program.load({NAME: torch.ones(3)})
    program.load({NAME: torch.ones(2)})
    with pytest.raises(ValueError, match="holds 2 micro-batches, but a step has 1"):
        program.step({"x": torch.ones(2, 2)})
    assert program.step({"x": torch.ones(1, 2)})[NAME + "y"].tolist() == [[2, 2]]


# Any of this would break the program if it became code.
NAME = "w\"\\'\n{rank} 1/0 \u00e9 x_1"


def with_an_odd_name():
    b = Emitter(struct_name=f"/{NAME}/import/", cause=NAME)
    w = b.raw("pir.parameter", [], [api.Spec((2,), "float32")], {"parameter_name": NAME}).results[0]
    b.raw("pir.shadow_output", [b.add(w, b.data(name="x", shape=(2,)))], [], {"output_name": NAME + "y"})
    return new_module(b.ops)


def test_if_and_while_become_pythons_own(shared, forked):
    module = api.load(shared / "zoo/while_if.json")
    assert "    while " in program_text(api.lower(module))
    assert_same_numbers(module, module, backend="torch")


def test_the_error_of_one_rank_stops_all(tmp_path):
    b = api.Builder({"dp": 2})
    b.output(
        "loss", b.tanh(b.parameter("table", [4, 2], [Replicate()])[b.input("ids", [2], [Shard(0)], "int64")].sum())
    )
    with pytest.raises(api.PirError, match="rank 1: IndexError: index out of range"):
        api.run(b.build(), feeds={"ids": [[0, 9]]}, backend="torch")


def test_under_torchrun_the_script_and_pir_run_give_the_same(tmp_path):
    step = api.transform(model(), TRAIN, "zero{stage=1},gradient-merge{steps=2}")
    params, feeds = inputs_for(step, 4)
    np.savez(tmp_path / "params.npz", **params)
    np.savez(tmp_path / "feeds.npz", **feeds)
    api.save(step, tmp_path / "step.mlir")
    pir("opt", tmp_path / "step.mlir", "--emit", "torch", "-o", tmp_path / "ranks")
    assert "pir_opt" not in (tmp_path / "ranks/program.py").read_text() + (tmp_path / "ranks/train.py").read_text()
    expected = api.run(step, params, feeds)
    for out, command in {"a": ["ranks/train.py"], "b": [BIN / "pir-run", "step.mlir", "--backend", "torch"]}.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
        arguments = ["--params", "params.npz", "--feeds", "feeds.npz", "-o", f"{out}.npz"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [*launcher, "--nproc-per-node", "2", *command, *arguments],
            cwd=tmp_path,
            env=environment,
            check=True,
            timeout=240,
        )
        for name, array in (expected.outputs | expected.parameters).items():
            np.testing.assert_allclose(np.load(tmp_path / f"{out}.npz")[name], array, 1e-4, 1e-6, err_msg=name)
