"""Tiles, offloading and `recompute=auto` on gloo ranks, against plain PyTorch on the whole batch."""

import copy

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, assert_trains, llama, plain_step, trainer_for
from tiny_models import causal_model

from pir_opt import api

ALL = {"tiles": 3, "offload": "activations+optimizer+weights", "recompute": "auto", "keep": 40}


@pytest.fixture(autouse=True, scope="module")
def imported_before_forking():
    model, batch = llama(layers=1)
    api.from_torch(model, batch)


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ({"dp": 2, "zero": 3, "micro-batch": 2}, {"padded": True, "tie_word_embeddings": True}),
        ({"tp": 2, "sp": 1}, {}),
        ({"cp": 2}, {}),
        ({"pp": 2}, {"layers": 4}),
        ({"dp": 2, "ep": 2, "zero": 1}, {"kind": "mixtral", "num_local_experts": 4}),
        ({"dp": 2, "micro-batch": 2}, {"kind": "gpt2", "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
    ],
    ids=str,
)
def test_with_each_kind_of_parallelism(layout, config, tmp_path, capfd):
    model, batch = causal_model(**{"kind": "llama", "rows": 4} | config)
    shorter = {key: x[:, :12] for key, x in batch.items()}
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [batch, shorter, batch], layout | ALL))
    assert "stay" not in capfd.readouterr().err


def test_an_offloaded_run_is_evaluated_saved_and_resumed_without(tmp_path):
    model, batch = llama()
    trainer, plain = assert_trains(model, [batch], ALL | {"offload-share": 50})
    torch.testing.assert_close(trainer.evaluate(batch)["loss"], plain(**batch).loss)
    trainer.save(tmp_path)
    expected = [trainer.step(batch)["loss"] for _ in range(2)]
    other, _ = llama()
    resumed = trainer_for(other, adamw(other), batch)
    resumed.resume(tmp_path)
    torch.testing.assert_close([resumed.step(batch)["loss"] for _ in range(2)], expected)


def test_16_bits_and_compiled_tiles():
    model, batch = llama()
    assert_trains(
        model, [batch] * 2, ALL | {"micro-batch": 4}, tolerance=3e-2, dtype=torch.bfloat16, compile="aot_eager"
    )


def test_in_a_loop_of_ones_own(tmp_path):
    model, batch = llama()

    def work(rank):
        plain = copy.deepcopy(model)
        api.distribute(model, {"dp": 2, "zero": 3} | ALL)
        optimizers = adamw(model), adamw(plain)
        for _ in range(2):
            got = plain_step(model, optimizers[0], batch)
            torch.testing.assert_close(got["loss"], plain_step(plain, optimizers[1], batch)["loss"])

    on_ranks(2, tmp_path, work)
