import os
import subprocess

import numpy as np
import pytest
from commands import BIN, ROOT, pir
from comparing import assert_same_numbers, inputs_for
from corpus import case_named

from pir_opt import api
from pir_opt.api import Mesh, Partial, Replicate, Shard

if not os.environ.get("CI"):
    pytest.importorskip("mpi4py")


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", ["mlp_3d", "llama_sp", "llama_3d_clip", "mlp_loss_scaling_pp"])
def test_corpus_case(name):
    case = case_named(name)
    case.assert_matches(api.lower(case.load()), backend="mpi")


def test_1f1b():
    case = case_named("llama_1f1b")
    case.assert_matches(api.transform(case.load(), api.Pipeline(micro_batches=4), api.DistToDense()), backend="mpi")


def test_16_bit_weights_with_merged_gradients():
    case = case_named("mlp_bf16_master")
    case.assert_matches(api.transform(case.load(), *case.merging()), backend="mpi")


def test_every_kind_of_step_with_uneven_and_empty_shards():
    b, options = api.Builder({"a": 2, "b": 2}), [Replicate(), Shard(0), Shard(1), Partial("sum"), Partial("max")]
    layouts = [[p, q] for p in options for q in options]
    for i, source in enumerate(layouts):
        x = b.input(f"x{i}", [5, 1 + i % 4], source)
        for step in (3, 7, 11):
            b.output(f"y{i}_{step}", b.tanh(x.reshard(layouts[(i * step + 1) % len(layouts)])))
        b.output(f"z{i}", x.reshard([Shard(0)], Mesh.of({"c": 3}, [4, 2, 0])))
    assert_same_numbers(b.build(), b.build(), backend="mpi")


def test_a_failing_rank_stops_all_with_its_own_error():
    b = api.Builder({"dp": 2})
    b.output("y", b.parameter("table", [4, 2], [Replicate()])[b.input("ids", [2], [Shard(0)], "int64")].sum() ** 2)
    with pytest.raises(api.PirError, match=r"rank 1: pd_op.embedding"):
        api.run(b.build(), feeds={"ids": np.array([[0, 9]])}, backend="mpi")


def test_under_the_users_own_mpiexec(tmp_path):
    example = ROOT / "examples" / "mlp.mlir"
    params, feeds = inputs_for(api.load(example), 2)
    np.savez(tmp_path / "params.npz", **params)
    np.savez(tmp_path / "feeds.npz", **feeds)
    arguments = [example, "--params", tmp_path / "params.npz", "--feeds", tmp_path / "feeds.npz", "-o"]
    pir("run", *arguments, tmp_path / "sim.npz")
    for count, status in ((4, 0), (2, 1)):
        command, environment = api.mpi_command(
            count, [BIN / "pir-run", *arguments, tmp_path / "mpi.npz", "--backend", "mpi"]
        )
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stderr
    assert "start it with -n 4" in done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "mpi.npz")["loss"], np.load(tmp_path / "sim.npz")["loss"], 1e-5)
