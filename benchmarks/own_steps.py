"""The estimate of our own emitted steps over their time, with the cluster file that `pir-measure` writes here.

pir-measure --device cpu --ranks 2 -o here.toml
torchrun --nproc-per-node 2 benchmarks/own_steps.py here.toml
"""

import runpy
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from common import finish, ratio

from pir_opt import api

ONE = dict.fromkeys(("dp", "tp", "pp", "cp", "ep", "vpp"), 1) | {"sp": 0, "zero": 0, "recompute": "none"}
# Layers, width, the width inside the MLP, the vocabulary, and the positions.
MODELS = {"wide": (2, 768, 2048, 4096, 128), "thin": (8, 64, 176, 512, 32)}
LAYOUTS = {
    "dp": {"dp": 2, "micro-batch": 2},
    "ZeRO 1": {"dp": 2, "micro-batch": 2, "zero": 1},
    "ZeRO 3": {"dp": 2, "micro-batch": 2, "zero": 3},
    "tp": {"tp": 2, "micro-batch": 4},
    "pp": {"pp": 2, "micro-batch": 1},
    "recompute": {"dp": 2, "micro-batch": 2, "recompute": "full"},
}
ROWS = 4


def planned(sizes, layout):
    config = dict(zip(("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"), sizes))
    config |= {"model_type": "llama", "num_attention_heads": max(sizes[1] // 64, 4)}
    return api.plan(config, 2, ROWS, seq=sizes[4], cluster=sys.argv[1], layout=ONE | layout | {"dtype": "f32"})[0]


def seconds_of(plan, sizes):
    with tempfile.TemporaryDirectory() as folder:
        api.export_torch(plan.lowered, f"{folder}/ranks")
        program = runpy.run_path(f"{folder}/ranks/train.py")["program_class"]()()
    ids = torch.randint(sizes[3], (ROWS, sizes[4])).view(program.plan.micro_batches, -1, sizes[4])
    times = []
    for _ in range(11):
        dist.barrier()
        began = time.perf_counter()
        program.step({"input_ids": ids, "labels": ids})
        dist.barrier()
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    errors = []
    for name, sizes in MODELS.items():
        for label, layout in LAYOUTS.items():
            plan = planned(sizes, layout)
            seconds = seconds_of(plan, sizes)
            errors.append(abs(plan.step_seconds / seconds - 1))
            if dist.get_rank() == 0:
                print(f"{name}, {label}: {plan.step_seconds / seconds:.2f} of {seconds * 1e3:.0f} ms; {plan.bound}")
    if dist.get_rank() == 0:
        ratio("the mean error", statistics.mean(errors), 1, 0.15, "")
    dist.destroy_process_group()
    finish()
