"""A Trainer logs and saves the same with `api.distribute_trainer` as under DDP."""

import os

import pytest
from exporting import on_ranks, torch
from tiny_models import causal_model

from pir_opt import api

transformers, datasets, tokenizers, safetensors = map(
    pytest.importorskip, ("transformers", "datasets", "tokenizers", "safetensors.torch")
)
pytest.importorskip("accelerate")
LOGGED = "loss", "grad_norm", "eval_loss", "eval_size", "rewards/margins", "reward", "entropy"


def tokenizer():
    words = {f"w{number}": number for number in range(50)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0", eos_token="w2")


def texts(*columns):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 12, (len(columns), 24), generator=generator).tolist()

    def text(length):
        return "".join(f" w{n}" for n in torch.randint(3, 50, (length,), generator=generator))

    return datasets.Dataset.from_dict({name: list(map(text, own)) for name, own in zip(columns, lengths)})


def settings(folder, **more):
    steps = dict(
        max_steps=4, save_steps=2, logging_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    machine = dict(use_cpu=True, ddp_backend="gloo", bf16=False, report_to="none", disable_tqdm=True)
    return steps | machine | dict(output_dir=folder, learning_rate=1e-2, adam_epsilon=1e-3) | more


def model():
    return causal_model("llama", pad_token_id=0)[0]


def plain_trainer(folder, **more):
    data = texts("text").map(lambda row: tokenizer()(row["text"]), remove_columns="text")
    return transformers.Trainer(
        model(),
        transformers.TrainingArguments(**settings(folder, eval_strategy="steps", eval_steps=2, **more)),
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        data,
        data.select(range(5)),
        compute_metrics=lambda seen: {"size": float(abs(seen.predictions[:, 0]).mean())},
    )


def sft(folder):
    trl = pytest.importorskip("trl")
    data = texts("prompt", "completion")
    return trl.SFTTrainer(model(), trl.SFTConfig(**settings(folder)), train_dataset=data, processing_class=tokenizer())


def dpo(folder):
    trl, peft = map(pytest.importorskip, ("trl", "peft"))
    return trl.DPOTrainer(
        model(),
        args=trl.DPOConfig(**settings(folder)),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
    )


def grpo(folder):
    trl = pytest.importorskip("trl")
    config = trl.GRPOConfig(**settings(folder), num_generations=4, max_completion_length=6)

    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    return trl.GRPOTrainer(model(), reward, config, train_dataset=texts("prompt"), processing_class=tokenizer())


def outcome(make, folder, layout=None, checkpoint=None):
    trainer = make(folder)
    if layout is not None:
        api.distribute_trainer(trainer, layout)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model(folder / "end")
    torch.distributed.barrier()
    logged = [entry[key] for entry in trainer.state.log_history for key in LOGGED if key in entry]
    assert len(logged) >= 8
    return logged, safetensors.load_file(next((folder / "end").glob("*.safetensors")))


def on_two_ranks(folder, work):
    def as_torchrun(rank):
        os.environ |= dict(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ |= dict(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        work()

    on_ranks(2, folder, as_torchrun)


def assert_close(got, expected, tolerance=3e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance)


def test_checkpoints_go_both_ways_between_a_split_model_and_ddp(tmp_path):
    def work():
        expected = outcome(plain_trainer, tmp_path / "plain")
        assert_close(outcome(plain_trainer, tmp_path / "ours", "dp=2 zero=3"), expected)
        assert_close(outcome(plain_trainer, tmp_path / "back", None, tmp_path / "ours/checkpoint-2"), expected)
        assert_close(outcome(plain_trainer, tmp_path / "on", "tp=2", tmp_path / "plain/checkpoint-2"), expected)

    on_two_ranks(tmp_path, work)


CASES = {
    "bf16": (lambda folder: plain_trainer(folder, bf16=True), "dp=2", 2e-2),
    "best": (lambda folder: plain_trainer(folder, load_best_model_at_end=True), "dp=2 zero=3", 3e-4),
    "adafactor": (lambda folder: plain_trainer(folder, optim="adafactor"), "dp=2 zero=0", 3e-4),
    "sft": (sft, "tp=2", 3e-4),
    "dpo": (dpo, "dp=2", 3e-4),
    "grpo": (grpo, "dp=2 zero=3", 3e-4),
}


@pytest.mark.parametrize("name", CASES)
def test_it_logs_and_saves_the_same(name, tmp_path):
    make, layout, tolerance = CASES[name]
    if name in ("sft", "dpo", "grpo"):
        pytest.importorskip("trl")

    def work():
        expected = outcome(make, tmp_path / "plain")
        assert_close(outcome(make, tmp_path / "ours", layout), expected, tolerance)

    on_two_ranks(tmp_path, work)


def test_a_trainer_that_wraps_the_model_itself_is_refused(tmp_path):
    trainer = plain_trainer(tmp_path, ddp_backend=None, auto_find_batch_size=True)
    with pytest.raises(api.PirError, match="cannot be combined with auto_find_batch_size"):
        api.distribute_trainer(trainer)
