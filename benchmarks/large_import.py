"""Llama 3 70B, from the `meta` device to the training step of 1,024 ranks."""

import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers
from common import finish, ratio
from plan_search import LLAMA_70B

from pir_opt import api

if __name__ == "__main__":
    config = transformers.AutoConfig.for_model(**LLAMA_70B, max_position_embeddings=8192, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batch = {name: torch.zeros(128, 8192, dtype=torch.long) for name in ("input_ids", "labels")}
    module, plan = api.from_torch(model, batch)[0], Path(tempfile.mkdtemp(), "plan.toml")
    plan.write_text(api.plan_from_transformers(model, batch, {"dp": 128, "tp": 8}))
    api.lower(api.transform(module, api.ShardByPlan(plan=plan), api.Backward(), api.Optimizer(), api.Zero(stage=1)))
    ratio("CPU time", time.process_time(), 120, 1)
    ratio("memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 4, 1, "GB")
    finish()
