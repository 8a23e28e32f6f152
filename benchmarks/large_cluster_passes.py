"""What each pass for large clusters saves by the cost model: python large_cluster_passes.py [KEY...]

An 8-layer Llama of width 5,120 at 4,096 tokens on H100s, compiled, against the same layout without the key.
"""

import sys

from common import finish, ratio

from pir_opt import api

LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 5120, "intermediate_size": 13824}
LLAMA |= {"num_attention_heads": 40, "vocab_size": 32000}
ONE = dict.fromkeys(("dp", "tp", "pp", "cp", "vpp", "micro-batch", "compiled"), 1)
ONE |= {"sp": 0, "zero": 0, "recompute": "none"}
# The layout, its micro-batches, what is added to it, and the target.
CASES = {
    "tp-overlap": ({"tp": 8, "sp": 1}, 8, {"tp-overlap": 1}, 0.93),
    "fp8": ({}, 8, {"fp8": 1}, 0.8),
    "zero-group": ({"dp": 256, "zero": 3}, 1, {"zero-group": 8}, 0.95),
    "zero-bubble-v": ({"pp": 4}, 8, {"vpp": 2, "schedule": "zero-bubble-v"}, 0.88),
}


def seconds(layout, micro_batches):
    devices, batch = layout["dp"] * layout["tp"] * layout["pp"], layout["dp"] * layout["micro-batch"] * micro_batches
    return api.plan(LLAMA, devices, batch, seq=4096, cluster="h100", layout=layout)[0].step_seconds


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        layout, count, added, target = CASES[name]
        ratio(
            f"{name}, with {count} micro-batches",
            seconds(ONE | layout | added, count),
            seconds(ONE | layout, count),
            target,
        )
    finish()
