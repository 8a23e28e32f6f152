"""Starts the processes of a run on this machine, for every back end."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
Report = Callable[[int], None] | None
_PROGRESS = b"pir-opt progress "


class Failure(NamedTuple):
    process: int
    # The end of what it printed.
    log: str


def print_progress(done: int) -> None:
    """In the first process, for the `report` of the one that started it."""
    print(f"{_PROGRESS.decode()}{done}", flush=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(ranks: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(max(1, usable_cores() // ranks)))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """`mpiexec` has to stop its ranks itself. Forks go with their group."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(2)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_processes(
    command: Sequence[str], environments: Sequence[Mapping[str, str]], folder: Path, report: Report = None
) -> Failure | None:
    """One process for each environment. If one fails, all stop."""
    logs, processes = [folder / f"log{index}" for index in range(len(environments))], list[subprocess.Popen[bytes]]()
    with ExitStack() as stack:
        for log, environment in zip(logs, environments):
            with log.open("wb") as file:
                pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **pipes))  # pyright: ignore
            stack.callback(_stop, processes[-1])
        first, unfinished, statuses = stack.enter_context(logs[0].open("rb")), b"", [None]
        while None in statuses and not any(statuses):
            time.sleep(0.02)
            statuses = [process.poll() for process in processes]
            *lines, unfinished = (unfinished + first.read()).split(b"\n")
            for line in lines:
                if report and line.startswith(_PROGRESS):
                    report(int(line.removeprefix(_PROGRESS)))
    for index in (index for index, status in enumerate(statuses) if status):
        lines = [line for line in logs[index].read_bytes().strip().splitlines() if not line.startswith(_PROGRESS)]
        return Failure(index, b"\n".join(lines[-12:]).decode(errors="replace"))
    return None
