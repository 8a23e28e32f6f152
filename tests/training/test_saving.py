"""`weights=`, `save_pretrained` and checkpoints lose nothing, and overwrite nothing else."""

import copy
import os
import pathlib

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, assert_trains, llama, trainer_for

from pir_opt import api

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
Auto = transformers.AutoModelForCausalLM


def on_meta(config):
    with torch.device("meta"):
        return Auto.from_config(config)


class Student(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        out = super().forward(input_ids, labels=labels)
        return {"loss": out.loss + (out.logits - self.teacher(input_ids).logits).square().mean()}


def test_weights_fill_what_is_on_meta_and_spare_a_teacher(tmp_path):
    teacher, batch = llama(layers=1)
    plain = Student(teacher.config)
    plain.unread = torch.nn.Linear(2, 2)
    plain.generation_config.update(eos_token_id=[2, 7])
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = Student(teacher.config)
        model.unread = torch.nn.Linear(2, 2)
    plain.teacher = teacher.requires_grad_(False)
    model.teacher = copy.deepcopy(teacher)
    trainer = trainer_for(model, adamw(model), batch, weights=tmp_path)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    trainer.save_pretrained(tmp_path / "tuned")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [2, 7]


def test_weights_that_lack_a_layer_or_that_an_adapter_needed_earlier_are_refused(tmp_path):
    small, batch = llama(layers=1)
    small.save_pretrained(tmp_path)
    deeper, _ = llama(layers=2)
    with pytest.raises(api.PirError, match=r"lacks model\.layers\.1"):
        trainer_for(deeper, adamw(deeper), batch, weights=tmp_path)
    with torch.device("meta"):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
        adapted = peft.get_peft_model(on_meta(small.config), config)
    with pytest.raises(api.PirError, match="init_lora_weights='pissa'"):
        trainer_for(adapted, adamw(adapted), batch, weights=tmp_path)


def resized(base):
    base.resize_token_embeddings(base.config.vocab_size + 4, mean_resizing=False)
    return base


def with_frozen_half(base):
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[5, 7]))
    for name, weight in model.named_parameters():
        weight.requires_grad &= "lora_A" not in name
    return model


def with_own_adapter(base):
    base.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return base


ADAPTED = {
    "frozen half": with_frozen_half,
    "resized": lambda base: peft.get_peft_model(resized(base), peft.LoraConfig(r=2, target_modules=["q_proj"])),
    "add_adapter": with_own_adapter,
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapters_files_are_those_of_peft(name, tmp_path):
    from safetensors.torch import load_file

    base, batch = llama(layers=1)
    base.save_pretrained(tmp_path / "base")
    model = ADAPTED[name](Auto.from_pretrained(tmp_path / "base"))

    def work(rank):
        trainer, plain = assert_trains(model, [batch], {"dp": 2, "zero": 3})
        trainer.save_pretrained(tmp_path / "ours")
        plain.save_pretrained(tmp_path / f"theirs{rank}")

    on_ranks(2, tmp_path, work)
    ours, theirs = (load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("ours", "theirs0"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_what_an_adapter_cannot_hold_is_refused(tmp_path):
    base, batch = llama(layers=1)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    base.model.norm.requires_grad_()
    with pytest.raises(api.PirError, match=r"an adapter cannot hold .*norm\.weight"):
        trainer_for(model, adamw(model), batch).save_pretrained(tmp_path)


@pytest.mark.parametrize(("old", "new"), [("5GB", "5GB"), ("5GB", "20kB"), ("20kB", "20kB"), ("20kB", "5GB")])
def test_the_folder_loads_as_one_model_after_each_change_to_it(old, new, tmp_path, monkeypatch):
    model, batch = llama(layers=1)
    trainer = trainer_for(model, adamw(model), batch)
    trainer.save_pretrained(tmp_path, old)
    versions, seen = [copy.deepcopy(model.state_dict())], []
    trainer.step(batch)
    versions.append(model.state_dict())

    def checking(change):
        def changed(*arguments, **named):
            change(*arguments, **named)
            loaded = Auto.from_pretrained(tmp_path).state_dict()
            seen.append([all(map(torch.equal, loaded.values(), one.values())) for one in versions].index(True))

        return changed

    for name in ("replace", "unlink"):
        monkeypatch.setattr(pathlib.Path, name, checking(getattr(pathlib.Path, name)))
    trainer.save_pretrained(tmp_path, new)
    assert seen[0] == 0 and seen[-1] == 1 and seen == sorted(seen)
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert stored < 1.2 * sum(x.nbytes for x in model.parameters())


def test_weights_that_are_not_finite_replace_nothing(tmp_path):
    model, batch = llama(layers=1)
    trainer = trainer_for(model, adamw(model), batch)
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"lm_head\.weight"):
        trainer.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_runs_code_only_if_it_is_trusted_and_holds_what_the_step_does_not_read(tmp_path):
    model, batch = llama(layers=1)
    model.register_buffer("average", torch.zeros(3))
    trainer, plain = assert_trains(model, [batch])
    model.average += 1
    trainer.save(tmp_path / "run", MakesFolder(tmp_path / "made"))
    optimizer = adamw(plain)
    again = trainer_for(plain, optimizer, batch)
    with pytest.raises(ValueError, match="trust=True"):
        again.resume(tmp_path / "run")
    assert not (tmp_path / "made").exists() and again.steps == 0
    again.resume(tmp_path / "run", trust=True)
    assert (tmp_path / "made").exists() and plain.average.eq(1).all()
    assert {state["step"].item() for state in optimizer.state.values()} == {1}
    torch.testing.assert_close(again.step(batch), trainer.step(batch), rtol=0, atol=0)
