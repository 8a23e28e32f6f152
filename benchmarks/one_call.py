"""What `api.parallelize` costs: in a step, in padding, and at a second start.

torchrun --nproc-per-node 2 benchmarks/one_call.py
"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from common import finish, ratio

from pir_opt import api
from pir_opt.training.batches import Padding

SMALL = dict(num_hidden_layers=4, hidden_size=256, num_attention_heads=8, intermediate_size=688, vocab_size=2048)


def seconds_of(work):
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def measured():
    model, trainers = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), []
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (8, 128)))

    def start():
        optimizer = torch.optim.AdamW(model.parameters())
        trainers.append(api.parallelize(model, optimizer, batch, 8, "dp=2 micro-batch=4", dtype=torch.float32))

    first, second = seconds_of(start), seconds_of(start)
    yield "a cached start, over the first", second, first, 0.2
    trainer, feeds = trainers[0], {key: x[None] for key, x in batch.items()}
    own = {key: x.chunk(2)[trainer.data_rank] for key, x in batch.items()}
    steps = lambda: trainer.step(own), lambda: trainer._current.step(feeds)
    times = [[seconds_of(step) for step in steps] for _ in range(63)][3:]
    yield "a step, over the emitted program's own", *map(statistics.median, zip(*times)), 1.03
    lengths = range(64, 2049)
    padded = [Padding(model, batch).bucket("", length, 1) for length in lengths]
    yield "the programs for lengths from 64 to 2,048", len(set(padded)), 1, 12, ""
    yield "the padding among their tokens", sum(padded) - sum(lengths), sum(padded), 0.2, ""


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as os.environ["PIR_OPT_CACHE"]:
        for figures in measured():
            if dist.get_rank() == 0:
                ratio(*figures)
    dist.destroy_process_group()
    finish()
