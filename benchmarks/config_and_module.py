"""Whether a config and its module of `transformers` get the same estimates, under each kind of layout."""

import math

import torch
import transformers
from common import finish, ratio

from pir_opt import api

LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "use_cache": False}
MIXTRAL = LLAMA | {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8, "num_hidden_layers": 4}
GPT2 = {"model_type": "gpt2", "n_embd": 2048, "n_head": 16, "n_layer": 8, "n_positions": 4096, "use_cache": False}
USUAL = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vpp": 1, "micro-batch": 1, "sp": 0, "zero": 1}
USUAL |= {"recompute": "none", "accumulate": "f32"}
JOBS = [
    (LLAMA, "dp=2 tp=4 sp=1"),
    (LLAMA, "dp=2 cp=4"),
    (LLAMA, "dp=2 pp=4"),
    (LLAMA, "dp=2 tp=2 pp=2 vpp=2 sp=1"),
    (LLAMA, "dp=2 tp=2 cp=2 sp=1 zero=3 recompute=full"),
    (MIXTRAL, "dp=8 ep=8"),
    (MIXTRAL, "dp=4 ep=4 tp=2 sp=1"),
    (MIXTRAL, "dp=4 ep=2 pp=2 recompute=full"),
    (GPT2, "dp=2 tp=4 sp=1"),
]

for config, keys in JOBS:
    layout = USUAL | dict(word.split("=") for word in keys.split())
    devices = math.prod(int(layout[key]) for key in ("dp", "tp", "pp", "cp"))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).train()
        example = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 4096, dtype=torch.long))
    job = {"cluster": "h100", "layout": layout, "exact": True}
    plans = api.plan(config, devices, 32, seq=4096, **job)[0], api.plan(model, devices, 32, example=example, **job)[0]
    for figure, unit in ("step_seconds", "s"), ("peak_bytes", "B"):
        smaller, larger = sorted(getattr(plan, figure) for plan in plans)
        ratio(f"{config['model_type']} {keys}", larger, smaller, 1.02, unit)
finish()
