"""A step of the exported program against DDP, FSDP2 and DTensor, on the same `transformers` Llama and layout.

    torchrun --nproc-per-node 2 benchmarks/torch_speed.py [--same-products]

The two sides take turns, and each counts with its median step. Compiled, the peers have each layer and the loss under
`torch.compile`. `--same-products` keeps our side from choosing oneDNN, so that both multiply with the same kernel.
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
COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
RATE = 1e-3


def ours(model, module, batch, tensors, passes, compiles):
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.toml")
        lines = "".join(f'"{name}" = ["{how}"]\n' for name, how in tensors.items())
        plan.write_text(f"[mesh]\ndp = {dist.get_world_size()}\n[tensors]\n{lines}")
        api.export_torch(api.transform(module, api.Fuse(), api.ShardByPlan(plan=plan), *passes), Path(folder, "ranks"))
        program = runpy.run_path(f"{folder}/ranks/train.py")["program_class"]()(compile=compiles)
    program.load(dict([*model.named_parameters(), *model.named_buffers()]))
    feeds = {name: tensor[None] for name, tensor in batch.items()}
    return lambda: program.step(feeds)["loss"].item()


def theirs(model, batch):
    # One group for each kind of tensor, as the fused kernel needs.
    kinds = {type(weight): [] for weight in model.parameters()}
    for weight in model.parameters():
        kinds[type(weight)].append(weight)
    optimizer = torch.optim.AdamW([{"params": weights} for weights in kinds.values()], RATE, fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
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


def peer(model, compiles):
    model = copy.deepcopy(model)
    if compiles:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    return model


def compare(compiles, rounds):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, use_cache=False))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (8, 128)))
    own = {name: tensor.chunk(dist.get_world_size())[dist.get_rank()] for name, tensor in batch.items()}
    module, mesh = api.from_torch(model, batch)[0], init_device_mesh("cpu", (dist.get_world_size(),))
    replicated, sharded, parallel = (peer(model, compiles) for _ in range(3))
    for layer in (*sharded.model.layers, sharded):
        fully_shard(layer, mesh=mesh)
    styles = {path: ColwiseParallel() for path, _ in model.named_modules() if path.endswith(COLUMNS)}
    styles |= {path: RowwiseParallel() for path, _ in model.named_modules() if path.endswith(ROWS)}
    parallelize_module(parallel, mesh, styles | {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    by_batch = dict.fromkeys(batch, "shard(0)")
    by_weight = {f"*{name}.weight": "rowwise" if name in ROWS else "colwise" for name in (*COLUMNS, *ROWS, "lm_head")}
    for label, step, tensors, zero in (
        ("DDP", theirs(torch.nn.parallel.DistributedDataParallel(replicated), own), by_batch, []),
        ("FSDP2", theirs(sharded, own), by_batch, [api.Zero(stage=3)]),
        ("DTensor tensor parallelism", theirs(parallel, batch), by_weight, []),
    ):
        # The peers share their layers' code, and with it the count of recompilations.
        torch.compiler.reset()
        passes = [api.Backward(), api.Optimizer(lr=RATE), *zero, api.OptimizeCollectives(), api.Overlap()]
        steps = [ours(model, module, batch, tensors, passes, compiles), step]
        seconds, losses = median_seconds(steps, rounds), torch.tensor([one() for one in steps])
        dist.all_reduce(losses)
        assert torch.isclose(*losses, rtol=2e-2), f"the two sides train differently: {losses}"
        if dist.get_rank() == 0:
            ratio(
                f"{'a compiled' if compiles else 'an eager'} step, against {label}", *seconds, 0.9 if compiles else 1.0
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=23)
    parser.add_argument("--same-products", action="store_true")
    given = parser.parse_args()
    if given.same_products:
        torch.backends.mkldnn.is_available = lambda: False
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for compiles in (False, True):
        compare(compiles, given.rounds)
    dist.destroy_process_group()
    finish()
