"""Weights go from a checkpoint into an emitted program and back, whole or not at all."""

import json

import pytest
from exporting import exported, torch
from tiny_models import causal_model

from pir_opt import api

transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")


def program_for(model, batch, folder, *passes):
    """From the meta device, so that it has no value of the model's."""
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config).train(model.training)
    step = api.transform(api.from_torch(empty, batch)[0], "backward,optimizer{lr=0.001}", *passes)
    return exported(step, folder / "ranks")()


def loss_of(program, batch):
    return program.step({key: x[None] for key, x in batch.items()})["loss"].item()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_neox", {}),
        ("gemma2", {"tie_word_embeddings": True}),
    ],
)
def test_files_are_read_as_transformers_reads_them(kind, config, tmp_path):
    model, batch = causal_model(kind, layers=1, **config)
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    program = program_for(model, batch, tmp_path)
    assert program.load_safetensors(tmp_path) == []
    assert loss_of(program, batch) == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, batch = causal_model("llama", layers=1, tie_word_embeddings=True)
    program = program_for(model, batch, tmp_path_factory.mktemp("llama"))
    return model, batch, type(program)


@pytest.mark.parametrize("prefix", ["module.", "base_model.model.", "_orig_mod."])
@pytest.mark.parametrize("unsaved", ["lm_head.weight", "model.embed_tokens.weight"])
def test_wrappers_and_either_name_of_a_tied_weight(llama, prefix, unsaved, tmp_path):
    model, batch, program = *llama[:2], llama[2]()
    tensors = {prefix + name: x for name, x in model.state_dict().items() if name != unsaved}
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    program.load_safetensors(tmp_path)
    assert loss_of(program, batch) == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_an_incomplete_or_quantized_checkpoint_is_refused(llama, tmp_path):
    model, program, file = llama[0], llama[2](), tmp_path / "model.safetensors"
    tensors, name = dict(model.named_parameters()), "model.layers.0.mlp.up_proj.weight"
    safetensors.save_file({key: x for key, x in tensors.items() if key != name}, file)
    with pytest.raises(KeyError, match=f"lacks {name}"):
        program.load_safetensors(file)
    assert program.load_safetensors(file, strict=False) == [name]
    safetensors.save_file(tensors | {f"{name}_scale_inv": torch.ones(1)}, file)
    with pytest.raises(ValueError, match="quantized"):
        program.load_safetensors(file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: "gone.safetensors"}}))
    with pytest.raises(FileNotFoundError, match=r"gone\.safetensors"):
        program.load_safetensors(tmp_path)


def test_a_feed_that_nothing_reads_and_an_id_that_does_not_fit(llama, tmp_path):
    model, batch, program = *llama[:2], llama[2]()
    program.load(model.state_dict())
    with pytest.warns(UserWarning, match="does not read attention_mask"):
        loss_of(program, batch | {"attention_mask": batch["labels"]})
    narrow = program_for(model, batch | {"input_ids": batch["input_ids"].int()}, tmp_path)
    narrow.load(model.state_dict())
    with pytest.raises(ValueError, match="input_ids"):
        loss_of(narrow, batch | {"input_ids": batch["input_ids"] + (1 << 32)})


def test_float32_weights_come_back_from_the_masters(tmp_path):
    model, batch = causal_model("llama", layers=1)
    program = program_for(model, batch, tmp_path, "master-weights")
    program.load(model.state_dict())
    loss_of(program, batch)
    program.copy_to(model)
    assert all(weight.ne(weight.bfloat16()).any() for weight in model.parameters())
