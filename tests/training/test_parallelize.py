"""`api.parallelize` on gloo ranks, against plain PyTorch on the whole batch."""

import copy
import os
import time
import warnings
from datetime import timedelta

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, assert_steps_agree, assert_trains, llama, own_rows, trainer_for
from tiny_models import causal_model

from pir_opt import api

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True, scope="module")
def imported_before_forking():
    model, batch = llama(layers=1)
    api.from_torch(model, batch)


@pytest.mark.parametrize("layout", [{"pp": 2}, {"dp": 2, "zero": 3}, {"tp": 2, "sp": 1}, {"cp": 2}], ids=str)
def test_lengths_and_rows_may_change_and_evaluation_shares_the_weights(layout, tmp_path):
    model, batch = llama(tie_word_embeddings=True)

    def work(rank):
        shorter, fewer = ({key: x[box] for key, x in batch.items()} for box in ((..., slice(13)), slice(3)))
        trainer, plain = assert_trains(model, [batch, shorter, fewer], layout)
        torch.testing.assert_close(trainer.evaluate(own_rows(trainer, batch))["loss"], plain(**batch).loss)
        trainer.save_pretrained(tmp_path / "tuned", "20kB")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
        torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)

    on_ranks(2, tmp_path, work)
    assert len(list((tmp_path / "tuned").glob("*.safetensors"))) > 1


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ({"pp": 2, "vpp": 2, "schedule": "zero-bubble-v"}, {"layers": 4}),
        ({"tp": 2, "sp": 1, "tp-overlap": 1}, {}),
        ({"dp": 4, "zero": 3, "zero-group": 2}, {}),
        ({"cp": 2}, {"kind": "mistral", "sliding_window": 3, "padded": True}),
    ],
    ids=str,
)
def test_the_keys_for_large_clusters(layout, config, tmp_path):
    model, batch = causal_model(**{"kind": "llama", "rows": 4} | config)
    on_ranks(layout.get("dp", 2), tmp_path, lambda _: assert_trains(model, [batch] * 2, layout))


def rounded_to_float8(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def test_float8_gives_the_loss_of_rounded_operands(tmp_path):
    model, batch = llama()
    exact, rounding = model(**batch).loss.item(), copy.deepcopy(model)
    for layer in rounding.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded_to_float8(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded_to_float8(inputs[0]))
    expected = rounding(**batch).loss.item()

    def work(rank):
        # The scales are then those of all positions, as in the reference.
        trainer = trainer_for(model, adamw(model), batch, {"dp": 2, "micro-batch": 2, "fp8": 1, "unpad": 0})
        first, second = (trainer.step(own_rows(trainer, batch))["loss"].item() for _ in range(2))
        assert abs(first - expected) < abs(exact - expected) / 20 and second < first

    on_ranks(2, tmp_path, work)


def test_packed_rows_of_several_lengths():
    model, batch = llama(layers=1, packed=True, seq=24)
    assert_trains(
        model, [batch, {key: x[:, :19] for key, x in batch.items()}, {k: x[:, :11] for k, x in batch.items()}]
    )


def test_a_run_from_meta_resumes_under_another_layout(tmp_path):
    plain, batch = llama(layers=1)
    plain.save_pretrained(tmp_path / "start")

    def started(layout):
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(plain.config)
        optimizer = adamw(empty)
        return trainer_for(empty, optimizer, batch, layout, weights=tmp_path / "start"), optimizer

    def work(rank):
        (first, optimizer), reference = started({"dp": 2, "zero": 1}), adamw(plain)
        assert first.resume(tmp_path / "run") is None
        optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 3e-3
        assert_steps_agree(first, plain, reference, [batch])
        first.save(tmp_path / "run", {"row": 4}, wait=False)
        first.step(own_rows(first, batch))
        first.wait()
        second, _ = started({"tp": 2})
        assert second.resume(tmp_path / "run") == {"row": 4} and second.steps == 1
        assert_steps_agree(second, plain, reference, [batch] * 2)

    on_ranks(2, tmp_path, work)


def test_a_model_on_meta_starts_as_its_initializers_would():
    model, batch = llama(layers=1)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    trainer_for(empty, adamw(empty), batch).copy_to(model)
    for name, weight in model.named_parameters():
        assert weight.eq(1).all() if "norm" in name else abs(weight.std() - 0.2) < 0.03, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_stay_near_float32(dtype):
    model, batch = llama(layers=1)
    assert_trains(model, [batch] * 3, tolerance=0.05, dtype=dtype)


@pytest.mark.parametrize("layout", [{"dp": 2, "zero": 1}, {"dp": 2, "zero": 3}, {"tp": 2}, {"pp": 2}], ids=str)
def test_sixteen_bits_with_split_masters(layout, tmp_path):
    model, batch = llama()
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [batch] * 2, layout, tolerance=0.05, dtype=torch.bfloat16))


def test_a_schedule_that_cycles_the_momentum_warns_of_nothing():
    model, batch = llama(layers=1)
    plain = copy.deepcopy(model)
    optimizers = adamw(model), adamw(plain)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(one, 0.02, total_steps=6) for one in optimizers]
    trainer = trainer_for(model, optimizers[0], batch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_steps_agree(trainer, plain, optimizers[1], [batch] * 4, schedules=schedules)


def test_muon_beside_adamw_under_zero(tmp_path):
    def optimizers(model):
        matrices = [weight for name, weight in model.named_parameters() if "proj" in name]
        others = [weight for name, weight in model.named_parameters() if "proj" not in name]
        return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.01, eps=1e-3)]

    model, batch = llama()
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [batch] * 3, {"dp": 2, "zero": 1}, optimizers, 0.02))


def test_an_adapter_is_saved_for_peft(tmp_path):
    """The adapters of the experts' two weights are nested."""
    peft = pytest.importorskip("peft")
    base, batch = causal_model("qwen3_moe", rows=4, layers=1, num_experts=2, num_experts_per_tok=1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.gradient_checkpointing_enable()
    trainer, plain = assert_trains(model, [batch] * 2)
    trainer.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(loaded(**batch).loss, plain(**batch).loss, rtol=1e-4, atol=0)


class Distilled(torch.nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher.requires_grad_(False).eval()

    def forward(self, input_ids):
        with torch.no_grad():
            target = (self.teacher(input_ids).logits / 2).softmax(-1)
        logits = self.student(input_ids).logits
        return {"loss": -(target * logits.log_softmax(-1)).sum(-1).mean(), "spread": logits.square().mean()}


def test_a_second_frozen_model_and_another_output(tmp_path):
    (student, batch), (teacher, _) = llama(layers=1), llama(layers=1, intermediate_size=16)
    model, batch = Distilled(student, teacher), {"input_ids": batch["input_ids"]}

    def work(rank):
        trainer, plain = assert_trains(model, [batch] * 2, {"dp": 2, "zero": 3})
        torch.testing.assert_close(trainer.evaluate(own_rows(trainer, batch)), plain(**batch))

    on_ranks(2, tmp_path, work)


def vit():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    return model, {"pixel_values": torch.randn(4, 3, 8, 8), "labels": torch.tensor([0, 1, 1, 0])}


def t5():
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config.dropout_rate, config.decoder_start_token_id = 0.0, 0
    ids, labels = torch.randint(2, 40, (4, 12)), torch.randint(2, 40, (4, 6))
    labels[1, 3:] = -100
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return transformers.T5ForConditionalGeneration(config), batch


@pytest.mark.sweep(3)
@pytest.mark.parametrize("built", [vit, t5])
@pytest.mark.parametrize("layout", [{"dp": 2, "zero": 2}, {"tp": 2}], ids=str)
def test_other_kinds_of_model(built, layout, tmp_path):
    torch.manual_seed(0)
    model, batch = built()
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [batch] * 2, layout))


def test_pytorchs_own_wrappers_are_left_out(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    plain, batch = llama(layers=1)
    model = copy.deepcopy(plain)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])

    def work(rank):
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        trainer = trainer_for(wrapped, adamw(model), batch, {"dp": 2})
        assert_steps_agree(trainer, plain, adamw(plain), [batch])
        trainer.save_pretrained(tmp_path / "tuned")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
        torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
        with pytest.raises(api.PirError, match="distributed already"):
            trainer_for(fully_shard(plain), adamw(plain), batch)

    on_ranks(2, tmp_path, work)


def test_a_plan_file_replaces_the_search(tmp_path):
    model, batch = llama(layers=1)
    (tmp_path / "plan.toml").write_text(api.plan_from_transformers(model, batch, {"dp": 1, "tp": 2}))
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [batch] * 2, plan=tmp_path / "plan.toml"))


def test_a_second_start_is_cached_unless_the_model_has_changed(capsys):
    model, batch = llama(layers=1)
    for has_changed in (True, False, True):
        assert_trains(copy.deepcopy(model), [batch])
        printed = capsys.readouterr().err
        assert ("compiling" in printed) == has_changed and "pir-opt: proved: " in printed
        model.model.norm.variance_epsilon = model.model.norm.variance_epsilon if has_changed else 0.5


def test_what_is_refused():
    model, batch = llama(layers=1)
    with pytest.raises(api.PirError, match="float16 and cuda_graph need"):
        trainer_for(model, torch.optim.RMSprop(model.parameters()), batch, dtype=torch.float16)
    optimizer = adamw(model)
    trainer = trainer_for(model, optimizer, batch)
    with pytest.raises(api.PirError, match="the example had input_ids, labels"):
        trainer.step({"input_ids": batch["input_ids"]})


def test_one_rank_that_fails_stops_all_with_its_message(tmp_path):
    model, batch = llama(layers=1)

    def work(rank):
        trainer = trainer_for(model, adamw(model), batch, {"tp": 2})
        with pytest.raises(api.PirError, match="the batch has wrong"):
            trainer.step({"wrong": batch["labels"]} if rank else batch)
        with pytest.raises(api.PirError, match="ranks 0 and 1 have one data_rank, but pass different rows"):
            trainer.step({key: x.roll(rank, 0) for key, x in batch.items()})

    on_ranks(2, tmp_path, work)


def test_a_timeout_names_the_collective_with_its_layer_and_group(tmp_path):
    model, batch = llama()
    (tmp_path / "plan.toml").write_text('[mesh]\ntp = 2\n[tensors]\n"*.1.mlp.down_proj.weight" = ["rowwise"]')

    def work(rank):
        trainer = trainer_for(model, adamw(model), batch, {"unpad": 0}, plan=tmp_path / "plan.toml")
        if rank:
            # It agrees on the shapes, and then never comes.
            trainer._prepared(batch, trains=True)
            while not (tmp_path / "message").exists():
                time.sleep(0.1)
        else:
            with pytest.raises(Exception) as caught:
                trainer.step(batch)
            (tmp_path / "message").write_text(str(caught.value))
        os._exit(0)

    on_ranks(2, tmp_path, work, timeout=timedelta(seconds=3))
    message = (tmp_path / "message").read_text()
    assert "all_reduce" in message and "model.layers.1" in message and "'tp'" in message, message
