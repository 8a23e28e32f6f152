"""Runs examples/fine_tune.py from a wheel, kills it, and resumes it under another layout, beside plain PyTorch."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from common import ROOT, finish, ratio
from fine_tune import arguments, optimizer_for, rows_of

OPTIONS = ["--steps", "6", "--every", "3", "--length", "32"]
LOSS = re.compile(r"step (\d+): loss ([\d.]+)")


def installed(folder):
    """An environment that finds the package only there."""
    source = folder / "source"
    files = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    for file in files:
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, source / file)
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    shutil.copy(source / "examples" / "fine_tune.py", folder)
    shutil.rmtree(source)
    return os.environ | {"PYTHONPATH": str(folder / "site"), "PIR_OPT_CACHE": str(folder / "cache")}


def started(folder, environment, layout):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "fine_tune.py"]
    return subprocess.Popen(
        [*command, *OPTIONS, "--layout", layout], cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    )


def kill(launcher):
    ranks = subprocess.run(["pgrep", "-P", str(launcher.pid)], capture_output=True, text=True).stdout.split()
    for process in (*ranks, launcher.pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    launcher.wait()


def plain_losses():
    given = arguments(OPTIONS)
    _, rows = rows_of(given, transformers.AutoTokenizer.from_pretrained(given.model))
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype="float32").train()
    optimizer, schedule = optimizer_for(given, model)
    for ids in rows.split(given.batch):
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


with tempfile.TemporaryDirectory() as name:
    folder, text = Path(name), ""
    environment = installed(folder)
    first = started(folder, environment, "dp=2 zero=3")
    for line in first.stdout:
        text += line
        if line.startswith("step 4"):
            break
    while first.poll() is None and not (folder / "checkpoints" / "checkpoint-1").exists():
        time.sleep(0.1)
    kill(first)
    second = started(folder, environment, "pp=2")
    text += second.communicate()[0]
print(text)
assert second.returncode == 0 and "resumed after step 3, at row 12" in text
losses = {int(step): float(loss) for step, loss in LOSS.findall(text)}
for step, expected in enumerate(plain_losses(), 1):
    ratio(f"the error of step {step}'s loss, over plain PyTorch's", abs(losses[step] - expected), expected, 1e-3, "")
finish()
