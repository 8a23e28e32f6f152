"""The user's own loop on two CPU ranks, with `api.distribute` and without. oneDNN is off, so all use one kernel.

The Trainer and TRL's SFTTrainer run on the chat lengths of the shared folder. A plain loop runs on full batches.
"""

import csv
import os
import statistics
import sys
import tempfile
import time

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from common import SHARED, finish, need_shared, ratio
from torch.distributed.fsdp import fully_shard

from pir_opt import api

ROWS = 8
STEPS = 6
LONGEST = 512
WORDS = 4096


def llama():
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=6, hidden_size=256, intermediate_size=688, num_attention_heads=4)
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=WORDS, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def chats():
    with (SHARED / "lengths.csv").open() as file:
        pairs = [(int(row["prompt"]), int(row["answer"])) for row in csv.DictReader(file) if row["set"] == "alpaca"]
    torch.manual_seed(0)
    rows = []
    for prompt, answer in [pair for pair in pairs if pair[0] < LONGEST - 1][: 2 * ROWS * STEPS]:
        ids = torch.randint(3, WORDS, (min(prompt + answer, LONGEST),)).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return datasets.Dataset.from_list(rows)


class Clock(transformers.TrainerCallback):
    """The first epoch compiles, so it takes the time of the others."""

    def on_epoch_begin(self, args, state, control, **_):
        if state.global_step == STEPS:
            self.began = time.perf_counter()

    def on_train_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.began


def trainer_of(kind, folder):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="0", eos_token="2")
    settings = dict(output_dir=folder, num_train_epochs=3, per_device_train_batch_size=ROWS, save_strategy="no")
    settings |= dict(use_cpu=True, ddp_backend="gloo", bf16=False, ddp_find_unused_parameters=False)
    settings |= dict(report_to="none", disable_tqdm=True, activation_checkpointing=False)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    if kind == "Trainer":
        return transformers.Trainer(llama(), transformers.TrainingArguments(**settings), collator, chats())
    config = trl.SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer(llama(), config, collator, chats(), processing_class=tokenizer)


def trainer_seconds(kind, folder):
    seconds = []
    losses = []
    for is_ours in True, False:
        trainer = trainer_of(kind, folder)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := Clock())
        if is_ours:
            api.distribute_trainer(trainer)
        losses.append(trainer.train().training_loss)
        seconds.append(clock.seconds)
    assert abs(losses[0] - losses[1]) < 1e-3, losses
    return seconds


def sharded(model):
    for part in *model.model.layers, model:
        fully_shard(part)
    return model


def loop_seconds(layout, peer):
    """The two take turns. The loss is computed outside the model."""
    models = api.distribute(llama(), f"{layout} recompute=none"), peer(llama())
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-4, fused=True) for model in models]
    ids = torch.randint(WORDS, (ROWS, 256))
    times = [], []
    for _ in range(18):
        for model, optimizer, own in zip(models, optimizers, times):
            dist.barrier()
            began = time.perf_counter()
            logits = model(input_ids=ids).logits
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[2:]) for own in times]


def job(rank, folder, names, results):
    os.environ |= dict(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.backends.mkldnn.is_available = lambda: False
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = {name: JOBS[name][0](folder) for name in names}
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


JOBS = {
    "Trainer": (lambda folder: trainer_seconds("Trainer", folder), 0.5),
    "SFTTrainer": (lambda folder: trainer_seconds("SFTTrainer", folder), 0.5),
    "DDP": (lambda _: loop_seconds("dp=2 zero=0", torch.nn.parallel.DistributedDataParallel), 1),
    "FSDP2": (lambda _: loop_seconds("dp=2 zero=3", sharded), 1),
}

if __name__ == "__main__":
    need_shared()
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PIR_OPT_CACHE=folder, OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
        torch.multiprocessing.spawn(job, (folder, sys.argv[1:] or list(JOBS), results), 2)
    for name, seconds in results.get().items():
        ratio(f"ours, over {name} as it is", *seconds, JOBS[name][1])
    finish()
