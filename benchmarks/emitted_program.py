"""How the emitted program grows with a model's depth: its length, and its first compiled step on two CPU ranks.

It also compares the memory that a step allocates on a CPU with the report's.
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from common import finish, ratio

from pir_opt import api

SIZES = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2, vocab_size=96)
WHOLE = dict(dp=2, tp=1, pp=1, cp=1, vpp=1, micro_batch=1, sp=0, zero=0, recompute="none")
LAYOUTS = {"dp": {}, "ZeRO 3, recompute": dict(zero=3, recompute="full"), "tp with sp": dict(dp=1, tp=2, sp=1)}
LAYOUTS["two chunks on two stages"] = dict(dp=1, pp=2, vpp=2)


def llama(layers, layout):
    config = SIZES | {"model_type": "llama", "num_hidden_layers": layers}
    return api.plan(config, 2, 4, seq=32, layout=WHOLE | layout)[0].lowered


def gemma(layers):
    config = transformers.Gemma3TextConfig(**SIZES, num_hidden_layers=layers, sliding_window=8, head_dim=16)
    with torch.device("meta"):
        model, ids = transformers.Gemma3ForCausalLM(config), torch.zeros(2, 32, dtype=torch.long)
    module, _ = api.from_torch(model, {"input_ids": ids, "labels": ids, "use_cache": False})
    return api.transform(module, api.Fuse(), api.Backward(), api.Optimizer(clip=1.0), api.MasterWeights())


def length(module):
    with tempfile.TemporaryDirectory() as folder:
        api.export_torch(module, folder)
        return Path(folder, "program.py").read_text().count("\n")


def first_step(module):
    """The seconds of a whole run of one step, with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        api.export_torch(module, f"{folder}/ranks")
        ids = np.arange(128).reshape(2, -1, 32) % SIZES["vocab_size"]
        np.savez(f"{folder}/feeds.npz", input_ids=ids, labels=ids)
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "ranks/train.py"]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
        start = time.perf_counter()
        subprocess.run(
            [*command, "--feeds", "feeds.npz", "--compile"],
            cwd=folder,
            env=environment,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - start


def memory(layout, **config):
    """The report's peak, and that of the allocations which the profiler sees."""
    config = SIZES | dict(model_type="llama", num_hidden_layers=4, hidden_size=128, intermediate_size=384) | config
    plan = api.plan(config | {"vocab_size": 4000}, 1, 8, seq=512, layout=WHOLE | dict(dp=1, micro_batch=4) | layout)[0]
    with tempfile.TemporaryDirectory() as folder:
        api.export_torch(plan.lowered, folder)
        program = runpy.run_path(f"{folder}/program.py")["Program"](compile=bool(layout.get("compiled")))
        feeds = dict.fromkeys(("input_ids", "labels"), torch.randint(4000, (2, 4, 512)))
        program.step(feeds)
        with torch.profiler.profile(profile_memory=True) as profile:
            program.step(feeds)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = max(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]))
    return plan.peak_bytes / 1e6, (allocated + sum(tensor.nbytes for tensor in program.rank.state.values())) / 1e6


if __name__ == "__main__":
    for layout in ({}, {"fused_loss": 0}, {"recompute": "full"}, {"compiled": 1}):
        ratio(f"memory, {layout}: measured against the report", *reversed(memory(layout)), 1.1, "MB")
    ratio("the same with experts", *reversed(memory({}, model_type="mixtral", num_local_experts=4)), 1.1, "MB")
    for label, layout in LAYOUTS.items():
        ratio(f"Llama, {label}: 48 layers against 12", *(length(llama(n, layout)) for n in (48, 12)), 1.25, "lines")
    ratio("Gemma 3, imported: 48 layers against 12", length(gemma(48)), length(gemma(12)), 1.25, "lines")
    for label in ("dp", "ZeRO 3, recompute"):
        deep, shallow = (first_step(llama(layers, LAYOUTS[label])) for layers in (32, 4))
        ratio(f"{label}: the first step of 32 layers against 4", deep, shallow, 1.5)
        ratio(f"{label}: the same against two minutes", deep, 120, 1.0)
    finish()
