"""Steps on a real GPU, against plain PyTorch on the CPU. `make gpu` runs these, with all ranks sharing that GPU."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from exporting import DEVICE
from side_by_side import FIXED, adamw, own_rows, plain_step
from tiny_models import causal_model

from pir_opt import api

SIZES = dict(
    hidden_size=128, intermediate_size=256, head_dim=32, vocab_size=64, rows=4, seq=256, initializer_range=0.05
)
NO_DROPOUT = dict(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
OFFLOADED = {"tiles": 2, "offload": "activations+optimizer+weights", "recompute": "auto", "keep": 40}
# The kind of model, its config, the layout, and the options of `parallelize`.
JOBS = {
    "eager": ("llama", {}, {}, {"compile": False}),
    "float32": ("llama", {}, {}, {"compile": False, "dtype": torch.float32}),
    "compiled": ("llama", {}, {}, {}),
    "padded": ("llama", {"padded": True}, {}, {}),
    "packed": ("llama", {"packed": True}, {}, {}),
    "window": ("mistral", {"sliding_window": 40}, {}, {}),
    "sinks": ("gpt_oss", EXPERTS | {"sliding_window": 40}, {}, {}),
    "finite mask": ("gemma2", {"padded": True}, {}, {}),
    "layer norms": ("gpt2", NO_DROPOUT | {"padded": True}, {}, {}),
    "experts": ("mixtral", EXPERTS, {}, {}),
    "offloaded": ("llama", {"layers": 4}, OFFLOADED, {}),
    "CUDA graph": ("llama", {}, {}, {"cuda_graph": DEVICE == "cuda"}),
    "zero 1": ("llama", {"padded": True}, {"dp": 2, "zero": 1}, {}),
    "zero 3": ("llama", {}, {"dp": 2, "zero": 3}, {}),
    "tp": ("llama", {}, {"tp": 2, "sp": 1, "tp-overlap": 1}, {}),
    "cp": ("llama", {}, {"cp": 2}, {}),
    "pp": ("llama", {}, {"pp": 2}, {}),
    "ep": ("mixtral", EXPERTS, {"dp": 2, "ep": 2}, {}),
}


def train(rank, ranks, name, folder):
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = {"cuda": "nccl", "cpu": "gloo"}[DEVICE]
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(minutes=5), ranks, rank)
    kind, config, layout, options = JOBS[name]
    model, batch = causal_model(kind, **SIZES | config)
    plain = copy.deepcopy(model)
    optimizer = adamw(plain)
    layout = FIXED | {"micro-batch": 2} | layout
    trainer = api.parallelize(model, adamw(model), batch, 4, layout, clip=1.0, device=DEVICE, **options)
    tolerance = 1e-3 if options.get("dtype") == torch.float32 else 0.1
    for step in range(4):
        got = trainer.step(own_rows(trainer, batch))
        for key, expected in plain_step(plain, optimizer, batch).items():
            torch.testing.assert_close(got[key].float().cpu(), expected, rtol=tolerance, atol=0)
        if step == 1:
            trainer.save(folder / "run")
            trainer.step(own_rows(trainer, batch))
            trainer.resume(folder / "run")
    dist.destroy_process_group()


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_saves_and_resumes_as_pytorch_does(name, tmp_path):
    layout = FIXED | JOBS[name][2]
    ranks = layout["dp"] * layout["tp"] * layout["cp"] * layout["pp"]
    torch.multiprocessing.spawn(train, (ranks, name, tmp_path), ranks)
