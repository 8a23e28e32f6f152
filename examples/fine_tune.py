"""Fine-tunes a pretrained language model on plain text, by default on Python's reference manual.

    torchrun --nproc-per-node 2 examples/fine_tune.py

Started again, it goes on from its last checkpoint, under any layout and on any number of ranks.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

from pir_opt import api


def arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--layout", help='keys as for pir-plan, such as "tp=2"; the others are searched')
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="default: bfloat16 on GPUs")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4, help="rows in an update, over all ranks")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--checkpoints", default="checkpoints", help="a folder that all ranks see")
    parser.add_argument("--output", default="tuned", help="the folder for from_pretrained")
    return parser.parse_args(words)


def rows_of(given, tokenizer):
    """One batch that is held out, and the rows of all steps, in an order that no layout changes."""
    text = given.text.read_text("utf-8") if given.text else " ".join(" ".join(topics.values()).split())
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, given.length, given.length)
    generator = torch.Generator().manual_seed(0)
    rows = rows[torch.randperm(len(rows), generator=generator)]
    held_out, rest = rows[: given.batch], rows[given.batch :]
    order = torch.utils.data.RandomSampler(rest, num_samples=given.steps * given.batch, generator=generator)
    return held_out, rest[list(order)]


def optimizer_for(given, model):
    optimizer = torch.optim.AdamW(model.parameters(), given.rate)
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, given.steps // 10, given.steps)


def as_batch(ids):
    return {"input_ids": ids, "labels": ids}


def batches(trainer, rows):
    sampler = DistributedSampler(rows, trainer.data_ranks, trainer.data_rank, shuffle=False)
    return map(as_batch, DataLoader(rows, trainer.rows, sampler=sampler))


def log(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(given):
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    held_out, rows = rows_of(given, tokenizer)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(given.model))
    optimizer, schedule = optimizer_for(given, model)
    dtype = getattr(torch, given.dtype or ("bfloat16" if torch.cuda.is_available() else "float32"))
    trainer = api.parallelize(
        model, optimizer, as_batch(held_out), given.batch, given.layout, weights=given.model, clip=1.0, dtype=dtype
    )
    if saved := trainer.resume(given.checkpoints):
        schedule.load_state_dict(saved)
        log(f"resumed after step {trainer.steps}, at row {trainer.steps * given.batch}")

    log(f"held-out loss {trainer.evaluate(next(batches(trainer, held_out)))['loss']:.4f}")
    for batch in batches(trainer, rows[trainer.steps * given.batch :]):
        began = time.perf_counter()
        loss, norm = (value.item() for value in map(trainer.step(batch).get, ("loss", "grad_norm")))
        schedule.step()
        speed = given.batch * given.length / (time.perf_counter() - began)
        log(f"step {trainer.steps}: loss {loss:.4f}, gradient norm {norm:.2f}, {speed:.0f} tokens/s")
        if trainer.steps % given.every == 0:
            trainer.save(given.checkpoints, schedule.state_dict(), wait=False)
    log(f"held-out loss {trainer.evaluate(next(batches(trainer, held_out)))['loss']:.4f}")

    trainer.wait()
    trainer.save_pretrained(given.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(given.output)
        tuned = transformers.AutoModelForCausalLM.from_pretrained(given.output, dtype=torch.float32)
        prompt = tokenizer("A class definition", return_tensors="pt")
        log(tokenizer.decode(tuned.generate(**prompt, max_new_tokens=16, do_sample=False)[0]))


if __name__ == "__main__":
    options = arguments()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main(options)
    dist.destroy_process_group()
