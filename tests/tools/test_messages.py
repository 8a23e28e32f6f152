"""Wrong or unusual input, and an unusual shell, get a clear answer."""

import json
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from commands import BIN, ROOT, attempt

from pir_opt import api
from pir_opt.api.files import load_arrays

MLP = ROOT / "examples/mlp.mlir"


def test_ragged_feeds_are_refused():
    b = api.Builder()
    b.output("y", b.input("x", [2]) * 2)
    with pytest.raises(api.PirError, match="the feed 'x'"):
        api.run(b.build(), feeds={"x": [[1.0, 2.0], [3.0]]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--backward", "--optimizer=lr=1e300"], "lr"), (["--split-stages=stages=1000000000"], "stages")],
)
def test_an_absurd_option_is_refused(flags, message):
    outcome = attempt("opt", MLP, *flags)
    assert outcome.status and message in outcome.err


def test_a_closed_standard_output_is_an_error():
    done = subprocess.run(["sh", "-c", '"$0" "$1" >&-', BIN / "pir-opt", MLP], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "error: standard output is closed")


def test_sigterm_leaves_no_temporary_file(tmp_path):
    script = f"""
import signal, os
from pir_opt.core.replacing import replacing
from pir_opt.tools.command import run_command
def body():
    with replacing({str(tmp_path / "out")!r}) as file:
        assert os.listdir({str(tmp_path)!r})
        signal.raise_signal(signal.SIGTERM)
run_command(body)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_a_safetensors_file_may_begin_like_a_zip_file(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode().ljust(0x4B50)
    (tmp_path / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", 2.5))
    assert (tmp_path / "w.safetensors").read_bytes()[:2] == b"PK"
    assert load_arrays(tmp_path / "w.safetensors")["w"].tolist() == [2.5]


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "."])
def test_a_sharded_checkpoint_is_read(name, tmp_path):
    files = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for size, (key, file) in enumerate(files.items(), 1):
        safetensors.numpy.save_file({key: np.ones(size, np.float32)}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert {key: array.size for key, array in load_arrays(tmp_path / name).items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("version", "flag"), [("HYDRA build details:", "-launcher"), ("mpiexec (Open MPI) 5.0", "--oversubscribe")]
)
def test_each_mpi_launcher_gets_only_its_own_flags(version, flag, tmp_path, monkeypatch):
    pytest.importorskip("mpi4py")
    (tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'\n")
    (tmp_path / "mpiexec").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert {"-launcher", "--oversubscribe"} & set(api.mpi_command(2, ["true"])[0]) == {flag}


def test_recompute_says_that_it_keeps_an_unknown_op():
    module = api.parse("""
        %w = pir.parameter() {parameter_name = "w"} : tensor<4xf32>
        %0 = pd_op.sin(%w) {fwd_recompute_id = 0} : tensor<4xf32>
        %1 = "mine.noise"(%0) {stop_gradient = true} : (tensor<4xf32>) -> tensor<4xf32>
        %2 = pd_op.multiply(%0, %1) : tensor<4xf32>
        %3 = pd_op.squared_l2_norm(%2) {fwd_recompute_id = 0} : tensor<1xf32>
        pir.shadow_output(%3) {output_name = "loss"}
    """)
    with pytest.warns(api.PirWarning, match="mine.noise"):
        step = api.transform(module, api.Backward(), api.Recompute())
    assert sum(op.name == "mine.noise" for op in api.ops(step)) == 1
