"""Runs examples/sft.py, kills it and resumes it, beside the same run without our line."""

import ast
import os
import signal
import subprocess
import sys
import tempfile

from common import ROOT, finish, ratio


def losses(folder, *options, killed_after=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PIR_OPT_CACHE": folder}
    command = [*launcher, ROOT / "examples" / "sft.py", *options]
    found = []
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as run:
        for line in run.stdout:
            if line.startswith("{'loss'"):
                found.append(float(ast.literal_eval(line)["loss"]))
            if len(found) == killed_after:
                subprocess.run(["pkill", "-KILL", "-P", str(run.pid)], check=True)
                run.send_signal(signal.SIGKILL)
                return found
    assert run.returncode == 0
    return found


with tempfile.TemporaryDirectory() as folder:
    expected = losses(folder, "--plain", "--output", "plain")
    before = losses(folder, killed_after=4)
    after = losses(folder)
assert len(expected) == 6 and len(after) == 3, (expected, after)
for step, loss in [*enumerate(before, 1), *enumerate(after, 4)]:
    theirs = expected[step - 1]
    ratio(f"the error of step {step}'s loss, over the plain run's", abs(loss - theirs), theirs, 1e-3, "")
finish()
