"""Runs the commands, in this process where that is enough."""

import contextlib
import importlib
import io
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(tool, *arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = importlib.import_module(f"pir_opt.tools.{tool}").main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code or 0
    out.flush()
    assert "internal fault" not in err.getvalue(), err.getvalue()
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())


def pir(tool, *arguments, status=0):
    outcome = attempt(tool, *arguments)
    assert outcome.status == status, outcome.err
    return outcome
