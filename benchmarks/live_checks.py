"""What it costs that the model stays the user's: the checks before a step, and the memory that a rank holds."""

import gc
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from common import finish, ratio

from pir_opt import api

# SmolLM2-135M.
CONFIG = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
CONFIG |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "use_cache": False}


def bytes_in_tensors():
    """Memory that several tensors share counts once."""
    gc.collect()
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu)
    spans = sorted({(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in plain})
    total = end = 0
    for start, size in spans:
        total += max(start + size - max(start, end), 0)
        end = max(end, start + size)
    return total


def job(rank, store, results):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    share = sum(weight.nbytes for weight in model.parameters()) / 2
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(1, 16, dtype=torch.long))
    layout = "dp=2 tp=1 pp=1 cp=1 vpp=1 micro-batch=1 sp=0 zero=3 recompute=none"
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = api.parallelize(model, optimizer, batch, 2, layout, dtype=torch.float32, prove=False)
    trainer.step(batch)
    # Beside the weights: Adam's two moments, and the gradients' buckets.
    program = trainer._live.program
    others = 2 * share + sum(x.nbytes for x in program.rank.lasting.values())
    held = bytes_in_tensors() - others
    times = []
    for _ in range(200):
        dist.barrier()
        began = time.perf_counter()
        trainer._live.train_with(trainer._prepared(batch, trains=True).program)
        times.append(time.perf_counter() - began)
    if rank == 0:
        results.put((statistics.median(times), held, share))
    dist.destroy_process_group()


if __name__ == "__main__":
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PIR_OPT_CACHE=folder, OMP_NUM_THREADS="1")
        mp.spawn(job, (f"{folder}/store", results), nprocs=2)
    seconds, held, share = results.get()
    ratio("all that comes before a step, in ms", seconds * 1000, 1, 2, "")
    ratio("the weights that a rank holds under ZeRO 3, over its share", held, share, 1.01, "B")
    finish()
