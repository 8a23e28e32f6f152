import os
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT
from gpt2 import fetch, gpt2, next_logits, read_weights, sharded

from pir_opt import api

MODEL = "distilbert/distilgpt2"


def example(name, *arguments, status=0, **environment):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=400)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_mlp_tutorial():
    output = example("mlp_tutorial.py")
    assert output.count("// After --") == 7 and "ok: 1 outputs" in output


def test_llama_with_every_kind_of_parallelism():
    output = example("llama.py", "--pp", "2", "--sp", "--recompute", "--zero", "1", "--micro-batches", "2", "--check")
    assert "8 ranks" in output and "not checked" not in output


@pytest.fixture(scope="module")
def model_folder():
    try:
        return fetch(MODEL)
    except (api.PirError, ImportError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def test_sharded_gpt2_matches_one_device(model_folder):
    config, weights = read_weights(model_folder)
    model, tokens = gpt2(config, weights, 6), [464, 3139, 50256, 4881]
    lowered = sharded(model, 4)
    whole, split = (next_logits(module, weights, tokens, 6) for module in (model, lowered))
    np.testing.assert_allclose(split["logits"], whole["logits"], atol=1e-3, rtol=0)
    assert max(split.parameter_bytes.values()) < 0.3 * whole.parameter_bytes[0]
    assert {op.definition.communicates for op in api.ops(lowered)} == {None, "all_reduce"}


def test_gpt2_continues_a_prompt_on_mpi(model_folder):
    output = example("gpt2.py", "--model", model_folder, "--prompt", "The United States of", "--tokens", "2")
    assert "The United States of America" in output and "rank 1 holds" in output


def test_gpt2_says_when_it_cannot_download(tmp_path):
    output = example("gpt2.py", status=1, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "cannot download openai-community/gpt2" in output and "Traceback" not in output
