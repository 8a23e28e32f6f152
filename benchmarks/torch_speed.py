"""A step of the exported program against DDP, FSDP2 and DTensor, on the same `transformers` Llama and layout.

    torchrun --nproc-per-node 2 benchmarks/torch_speed.py
    torchrun --nproc-per-node 1 benchmarks/torch_speed.py --device cuda     # the 1B Llama in bf16, against eager

The two sides take turns, and each counts with its median step.
"""

import argparse
import copy
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from common import finish, ratio
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pir_opt import api

SMALL = dict(num_hidden_layers=4, hidden_size=256, num_attention_heads=8, intermediate_size=688, vocab_size=2048)
LARGE = dict(
    num_hidden_layers=22, hidden_size=2048, num_attention_heads=32, num_key_value_heads=4, intermediate_size=5632
)
COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
RATE = 1e-3


def ours(model, module, batch, tensors, passes, device, **options):
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.toml")
        lines = "".join(f'"{name}" = ["{how}"]\n' for name, how in tensors.items())
        plan.write_text(f"[mesh]\ndp = {dist.get_world_size()}\n[tensors]\n{lines}")
        api.export_torch(api.transform(module, api.ShardByPlan(plan=plan), *passes), Path(folder, "ranks"))
        program = runpy.run_path(f"{folder}/ranks/train.py")["program_class"]()(device, **options)
    program.load(dict([*model.named_parameters(), *model.named_buffers()]))
    feeds = {name: tensor[None] for name, tensor in batch.items()}
    return lambda: program.step(feeds)["loss"].item()


def theirs(model, batch, updates=True):
    # One group for each kind of tensor, as the fused kernel needs.
    kinds = {type(weight): [] for weight in model.parameters()}
    for weight in model.parameters():
        kinds[type(weight)].append(weight)
    optimizer = torch.optim.AdamW([{"params": weights} for weights in kinds.values()], RATE, fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        if updates:
            optimizer.step()
        return loss.item()

    return step


def median_seconds(steps, rounds):
    seconds = [[] for _ in steps]
    for _ in range(rounds):
        for step, times in zip(steps, seconds):
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[3:]) for times in seconds]


def on_cpus(rounds):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, use_cache=False))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (8, 128)))
    own = {name: tensor.chunk(dist.get_world_size())[dist.get_rank()] for name, tensor in batch.items()}
    module, mesh = api.from_torch(model, batch)[0], init_device_mesh("cpu", (dist.get_world_size(),))
    sharded, parallel = copy.deepcopy(model), copy.deepcopy(model)
    for layer in (*sharded.model.layers, sharded):
        fully_shard(layer, mesh=mesh)
    styles = {path: ColwiseParallel() for path, _ in model.named_modules() if path.endswith(COLUMNS)}
    styles |= {path: RowwiseParallel() for path, _ in model.named_modules() if path.endswith(ROWS)}
    parallelize_module(parallel, mesh, styles | {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    by_batch = dict.fromkeys(batch, "shard(0)")
    by_weight = {f"*{name}.weight": "rowwise" if name in ROWS else "colwise" for name in (*COLUMNS, *ROWS, "lm_head")}
    for label, step, tensors, zero in (
        ("DDP", theirs(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), own), by_batch, []),
        ("FSDP2", theirs(sharded, own), by_batch, [api.Zero(stage=3)]),
        ("DTensor tensor parallelism", theirs(parallel, batch), by_weight, []),
    ):
        passes = [api.Backward(), api.Optimizer(lr=RATE), *zero, api.OptimizeCollectives(), api.Overlap()]
        steps = [ours(model, module, batch, tensors, passes, "cpu"), step]
        seconds, losses = median_seconds(steps, rounds), torch.tensor([one() for one in steps])
        dist.all_reduce(losses)
        assert torch.isclose(*losses, rtol=2e-2), f"the two sides train differently: {losses}"
        if dist.get_rank() == 0:
            ratio(f"a step, against {label}", *seconds, 1.0)


def on_a_gpu(rounds):
    """Forward and backward, as `h200/steps.json` has them."""
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LARGE, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(32000, (4, 2048)))
    module, weights = api.from_torch(model, batch)[0], torch.cuda.memory_allocated()
    for label, compiles in (("eager PyTorch", False), ("torch.compile", True)):
        program = ours(
            model, module, batch, dict.fromkeys(batch, "shard(0)"), [api.Backward()], "cuda", compile=compiles
        )
        steps, peaks = [program, theirs(torch.compile(model) if compiles else model, batch, updates=False)], []
        ratio(f"time, against {label}", *median_seconds(steps, rounds), 1.0)
        for step in steps:
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step()
            peaks.append(torch.cuda.max_memory_allocated() - before + weights)
        ratio(f"memory, against {label}", *peaks, 1.0, "B")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=23)
    given = parser.parse_args()
    dist.init_process_group("nccl" if given.device == "cuda" else "gloo")
    torch.manual_seed(0)
    (on_a_gpu if given.device == "cuda" else on_cpus)(given.rounds)
    dist.destroy_process_group()
    finish()
