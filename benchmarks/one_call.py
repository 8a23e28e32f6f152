"""What `api.parallelize` costs: in a step on full batches, and at a second start."""

import os
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from common import finish, ratio

from pir_opt import api

SMALL = dict(num_hidden_layers=4, hidden_size=256, num_attention_heads=8, intermediate_size=688, vocab_size=2048)


def seconds_of(work):
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def llama():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    return model, dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (8, 128)))


def job(rank, store, results):
    """The seconds of its start, of a step, and of the emitted program's own step."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    (model, batch), trainers = llama(), []
    arguments = model, torch.optim.AdamW(model.parameters()), batch, 8, "dp=2 micro-batch=4"
    start = seconds_of(lambda: trainers.append(api.parallelize(*arguments, dtype=torch.float32)))
    trainer = trainers[0]
    own = {key: x.chunk(2)[trainer.data_rank] for key, x in batch.items()}
    program = trainer._live.program
    with mock.patch.object(program, "run", wraps=program.run) as run:
        trainer.step(own)
    steps = lambda: trainer.step(own), lambda: program.run(*run.call_args.args)
    times = [[seconds_of(step) for step in steps] for _ in range(63)][3:]
    if rank == 0:
        results.put((start, *map(statistics.median, zip(*times))))
    dist.destroy_process_group()


if __name__ == "__main__":
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PIR_OPT_CACHE=folder, OMP_NUM_THREADS="1")
        # In new processes, since a restart pays for PyTorch's first trace again.
        for name in ("first", "second"):
            mp.spawn(job, (f"{folder}/{name}", results), nprocs=2)
    (first, *_), (second, step, bare) = results.get(), results.get()
    ratio("a cached start, over the first", second, first, 0.2)
    ratio("a step, over the emitted program's own", step, bare, 1.03)
    finish()
