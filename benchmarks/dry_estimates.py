"""The estimated peak and launches of ten jobs, against those of a dry run on an H100 that computes nothing:

python ../shared/gpu/null_gpu.py python benchmarks/dry_estimates.py [JOB ...]

It needs the CUDA build of PyTorch, as in `.cuda` after `make null-gpu`. The models have four layers.
"""

import ctypes
import multiprocessing
import sys
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from common import finish, ratio
from torch.testing._internal.distributed.fake_pg import FakeStore

from pir_opt import api

FIXED = dict(dp=1, tp=1, pp=1, cp=1, ep=1, vpp=1, micro_batch=1, sp=0, zero=0, recompute="none", unpad=0)
LLAMA = dict(model_type="llama", vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
QWEN = dict(model_type="qwen3", hidden_size=2048, intermediate_size=6144, num_attention_heads=16, num_key_value_heads=8)
LAUNCHES = 0


class Job(NamedTuple):
    config: dict
    length: int
    layout: dict
    compile: bool
    micro_batches: int = 1
    head: str = "AutoModelForCausalLM"


JOBS = {
    "llama-zero3": Job(LLAMA, 8192, dict(dp=8, zero=3), True),
    "llama-eager": Job(LLAMA, 4096, {}, False),
    "llama-tp": Job(LLAMA, 8192, dict(tp=4, sp=1), True, micro_batches=2),
    "llama-offload": Job(LLAMA, 32768, dict(recompute="full", tiles=4, offload="activations+optimizer"), False),
    "qwen3-zero1": Job(QWEN, 4096, dict(dp=4, zero=1, micro_batch=2, recompute="full"), True),
    "mistral-cp": Job(dict(model_type="mistral", sliding_window=None), 16384, dict(cp=2, zero=1), False),
    "gemma2": Job(dict(model_type="gemma2", attn_logit_softcapping=None), 2048, dict(micro_batch=2), False),
    "mixtral": Job(dict(model_type="mixtral", num_local_experts=2), 4096, dict(dp=8, zero=3), False),
    "gpt2": Job(dict(model_type="gpt2"), 1024, dict(micro_batch=16), True),
    "bert": Job(dict(model_type="bert"), 512, dict(dp=2, micro_batch=32), False, head="AutoModelForMaskedLM"),
}


def launches():
    count = ctypes.CDLL(None).nullgpu_count
    count.restype = ctypes.c_long
    return count(LAUNCHES)


def launches_of(step):
    """The fake process group copies once for each rank, where NCCL has one kernel."""
    surplus = 0

    def counted_once(collective):
        def call(*args, **kwargs):
            nonlocal surplus
            before = launches()
            work = collective(*args, **kwargs)
            surplus += launches() - before - 1
            return work

        return call

    names = ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
    before = launches()
    with mock.patch.multiple(dist, **{name: counted_once(getattr(dist, name)) for name in names}):
        step()
    return launches() - before - surplus


def started(job):
    """A step, and the program that is estimated for it."""
    # The first two would go by times and numbers from the device.
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.joint_graph_constant_folding = False
    torch._inductor.config.compile_threads = 1
    layout = FIXED | job.layout
    ranks = layout["dp"] * layout["tp"] * layout["cp"]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    sizes = dict(num_hidden_layers=4, max_position_embeddings=job.length, use_cache=False)
    with torch.device("meta"):
        model = getattr(transformers, job.head).from_config(transformers.AutoConfig.for_model(**job.config | sizes))
    rows = layout["micro_batch"] * job.micro_batches
    batch = dict.fromkeys(("input_ids", "labels"), torch.full((rows, job.length), 5))
    keys = layout | {"compiled": int(job.compile)}
    (plan,) = api.plan(model.train(), ranks, rows * layout["dp"], example=batch, layout=keys, cluster="h100", top=1)
    lowered = plan.lowered
    optimizer = torch.optim.AdamW(model.parameters())
    options = dict(clip=1.0, compile=job.compile, prove=False)
    trainer = api.parallelize(model, optimizer, batch, rows * layout["dp"], layout, **options)
    return lambda: trainer.step(batch), lowered


def measured(job):
    step, lowered = started(job)
    (estimate,) = api.report(lowered, "h100").classes
    step()
    step()
    torch.cuda.reset_peak_memory_stats()
    count = launches_of(step)
    return (estimate.peak_bytes / 2**30, torch.cuda.max_memory_allocated() / 2**30), (estimate.launches, count)


if __name__ == "__main__":
    names = sys.argv[1:] or list(JOBS)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (peaks, counts) in zip(names, pool.imap(measured, [JOBS[name] for name in names])):
            ratio(f"{name}: the estimated peak over the allocator's", *peaks, 1.05, "GiB", least=0.95)
            ratio(f"{name}: the estimated launches over the counted", *counts, 1.1, "", least=0.9)
    finish()
