"""The CPU time of the search for models at their real sizes: python families.py [NAME...]"""

import sys
import time
import warnings

from common import finish, ratio

from pir_opt import api


def decoder(kind, *sizes, **more):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return {"model_type": kind, **dict(zip(names, sizes)), **more}


WHISPER = {"model_type": "whisper", "d_model": 1280}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 32, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
LLAMA_65B = decoder("llama", 80, 8192, 22016, 64, vocab_size=128000)
# The config, the devices, the global batch, the sequence, and the seconds that the search may take.
JOBS = {
    "Qwen3-30B-A3B": (decoder("qwen3_moe", 48, head_dim=128), 64, 512, 4096, 120),
    "DeepSeek-V3": (decoder("deepseek_v3"), 2048, 8192, 4096, 120),
    "Gemma-3-27B": (decoder("gemma3_text", 62, 5376, 21504, 32, 16, head_dim=128), 64, 256, 4096, 120),
    "gpt-oss-120b": (decoder("gpt_oss"), 256, 1024, 4096, 120),
    "Phi-4": (decoder("phi3", 40, 5120, 17920, 40, 10, vocab_size=100352), 32, 256, 4096, 120),
    "ViT-B": (decoder("vit"), 8, 1024, None, 120),
    "CLIP-B": (decoder("clip"), 8, 1024, None, 120),
    "Whisper-large": (WHISPER, 16, 256, None, 120),
    "GPT-3": ({"model_type": "gpt2", "n_layer": 96, "n_embd": 12288, "n_head": 96}, 1920, 1920, 2048, 120),
    "Llama-65B": (LLAMA_65B | {"num_key_value_heads": 8}, 100_000, 100_000, 4096, 60),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or JOBS:
        config, devices, batch, seq, limit = JOBS[name]
        began = time.process_time()
        best = api.plan(config, devices, batch, seq=seq, cluster="h100")[0]
        ratio(f"{name} on {devices} H100s, over its limit", time.process_time() - began, limit, 1)
        print(f"  {best.step_seconds:.3g} s, MFU {best.mfu:.0%}: {best.flags}", flush=True)
    finish()
