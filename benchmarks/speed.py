"""CPU time and memory of whole processes, as ratios from one run: speed.py [paddle] [ops] [ranks] [startup]."""

import compileall
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from common import ROOT, SHARED, finish, paddle_times, ratio
from llama import SIZES, llama

from pir_opt import api

BIN = Path(sys.executable).parent
TRAINING = ["--backward", "--optimizer=clip=1"]
EVERY_PASS = [
    "--mix-to-dist",
    *TRAINING,
    "--master-weights",
    "--recompute",
    "--zero=stage=1",
    "--pipeline=micro-batches=8",
    "--propagate",
    "--partition",
    "--optimize-collectives",
    "--lower-reshard",
    "--prune-ranks",
    "--dist-to-dense",
    "--remove-useless-comm",
]


def run(command, *arguments):
    """CPU seconds, peak bytes, and what the command wrote to standard error."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([BIN / command, *arguments], stdout=subprocess.DEVNULL, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if process.returncode:
            raise SystemExit(log.read())
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, log.read()


def best(count, *commands):
    """Each command's least time. They take turns, so that a slow spell of the machine hits them alike."""
    return list(map(min, zip(*([run(*command)[0] for command in commands] for _ in range(count)))))


def against_paddle(folder):
    large, out = SHARED / "large" / "llama_32_layers", ("-o", folder / "out.mlir")
    lowering = ("pir-opt", "--dist-to-dense", large / "train.pir", *out)
    passes = ("--backward", "--optimizer", "--propagate=reset=true", "--dist-to-dense")
    rounds = [(paddle_times(), *best(2, lowering, ("pir-opt", *passes, large / "forward.pir", *out))) for _ in range(3)]
    build, lower = (min(times[key] for times, _, _ in rounds) for key in ("build_s", "lower_s"))
    ratio("lowering 32 ranks / Paddle's passes for one", min(one[1] for one in rounds), lower, 0.5)
    ratio(
        "forward program to lowered step / Paddle's build and passes", min(one[2] for one in rounds), build + lower, 0.2
    )


def write_models(folder):
    for layers in (30, 300):
        size = replace(SIZES["tiny"], layers=layers)
        api.save(staged := llama(size, 4, 8, 2, 2, 4), folder / f"staged{layers}.mlir")
        api.save(llama(size, 4, 8), folder / f"plain{layers}.mlir")
        step = api.transform(staged, api.Backward(), api.Optimizer(clip=1.0))
        print(f"  {layers} layers: a training step of {len(api.ops(step))} ops", flush=True)


def with_more_ops(folder):
    (folder / "plan.toml").write_text('[mesh]\ndp = 2\n[tensors]\ntokens = ["shard(0)"]\n"block*" = ["replicate"]\n')
    others = [
        f"--shard=plan={folder}/plan.toml",
        "--split-stages=stages=4",
        *TRAINING,
        "--gradient-merge",
        "--print-rules",
    ]
    # In a process of its own, because a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_models, folder).result()
    phases, memory = {30: {}, 300: {}}, {}
    for layers in (30, 300, 30, 300, 30):
        for passes, name in ((EVERY_PASS, "staged"), (others, "plain")):
            total, peak, log = run("pir-opt", "--timing", *passes, folder / f"{name}{layers}.mlir")
            memory[layers] = max(memory.get(layers, 0), peak / 1e6)
            for seconds, phase in [*re.findall(r"([\d.]+) s  (\S+)", log), (total, "the whole process")]:
                if name == "staged" or phase in [flag.partition("=")[0] for flag in others if flag not in TRAINING]:
                    phases[layers].setdefault(phase, []).append(float(seconds))
    for phase in phases[30]:
        small, large = (min(phases[layers][phase]) for layers in (30, 300))
        # Below 20 ms, the clock says little.
        ratio(f"ten times the ops: {phase}", large, max(small, 0.02), 12)
    ratio("ten times the ops: memory", memory[300], memory[30], 12, "MB")
    ratio("ten times the ops: memory / 1.5 GB", memory[300], 1500, 1, "MB")


def with_more_ranks(folder):
    commands = []
    for dp in (2, 64):
        step, dense = folder / f"step{dp}.mlir", folder / f"dense{dp}.mlir"
        api.save(api.transform(llama(SIZES["7b"], 64, 512, dp, 4, 4), api.Backward(), api.Optimizer(clip=1.0)), step)
        lowering = ("pir-opt", "--dist-to-dense", step, "-o", dense)
        commands.append([lowering, ("pir-report", "--json", step), ("pir-check", "--static", step, dense)])
    for few, many in zip(*commands):
        ratio(f"1,024 ranks / 32: {few[0]}", *best(3, many, few), 1.5)


def start_up(folder):
    (folder / "empty.mlir").write_text("builtin.module {}")
    commands = ("pir-opt", "--dist-to-dense", ROOT / "examples" / "mlp.mlir"), ("xdsl-opt", folder / "empty.mlir")
    ratio("lowering a small file / xdsl-opt on an empty one", *best(9, *commands), 1.5)


if __name__ == "__main__":
    # As an install from a wheel does.
    for marker in ROOT.glob("*/py.typed"):
        compileall.compile_dir(marker.parent, quiet=1)
    parts = {"paddle": against_paddle, "ops": with_more_ops, "ranks": with_more_ranks, "startup": start_up}
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            parts[part](Path(scratch))
    finish()
