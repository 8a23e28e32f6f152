"""What the benchmarks share. Each prints ratios from one run, and exits with 1 if one misses its target."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("PIR_OPT_SHARED") or ROOT.parent / "shared")
sys.path.insert(0, str(ROOT / "examples"))
missed = []


def need_shared():
    if not SHARED.is_dir():
        raise SystemExit(f"this benchmark needs the Paddle corpus, which is not at {SHARED}")


def paddle_times():
    """CPU seconds of Paddle's `build_s` and `lower_s` for the 32-layer Llama, for one rank."""
    need_shared()
    command = [sys.executable, "-B", "capture.py", "--time", "llama_32_layers"]
    done = subprocess.run(command, cwd=SHARED / "paddle_capture", capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Paddle's timing failed; is the extra 'paddle' installed?\n{done.stderr[-600:]}")
    return json.loads(done.stdout.strip().splitlines()[-1])


def ratio(label, ours, theirs, target, unit="s", least=0):
    is_met = least * theirs <= ours <= target * theirs * (1 + 1e-9)
    missed.extend([] if is_met else [label])
    figures = f"{ours:.4g} / {theirs:.4g} {unit}"
    wanted = f"{least} to {target}" if least else f"at most {target}"
    print(f"{label:<62}{figures:>24}  = {ours / theirs:5.2f}  ({wanted}){'' if is_met else '  MISSED'}", flush=True)


def finish():
    raise SystemExit(f"missed: {'; '.join(missed)}" if missed else 0)
