"""The search against each published layout, its CPU time, and its prices against those of the whole programs."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import finish, need_shared, ratio
from measured_runs import plans_for, published_plan, published_rows

from pir_opt import api

LLAMA_70B = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}


def timed(*arguments):
    path, before = Path(tempfile.mkdtemp(), "config.json"), os.times()
    path.write_text(json.dumps(LLAMA_70B))
    job = ["--devices", "1024", "--global-batch", "1024", "--seq", "8192", "--cluster", "h100"]
    subprocess.run([Path(sys.executable).with_name("pir-plan"), path, *job, *arguments], check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    need_shared()
    if not sys.argv[1:]:
        ratio("Llama 3 70B on 1,024 devices: the search", timed(), 60, 1)
        layout = "dp=32 tp=4 pp=8 cp=1 vpp=5 micro-batch=1 sp=1 zero=1 recompute=none"
        ratio("the same: one layout", timed("--layout", layout), 10, 1)
    for row in (row for row in published_rows() if row["id"].startswith(tuple(sys.argv[1:] or [""]))):
        best = plans_for(row, ("fused_attention", "compiled"))[0]
        print(f"{row['id']}: {best.flags}")
        ratio("  against the published layout", best.step_seconds, published_plan(row).step_seconds, 1)
        # Shallower ones are priced whole anyway, and deeper ones take minutes to lower.
        if not 72 < row["layers"] <= 80:
            continue
        report = api.report(best.lowered, row["gpu"])
        for name in ("step_seconds", "peak_bytes"):
            ratio(
                f"  off the report's {name}",
                abs(getattr(best, name) - getattr(report, name)),
                getattr(report, name),
                0.03,
                "",
            )
    finish()
