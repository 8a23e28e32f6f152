"""`pir-reduce`: shrinks a program to the few ops that still show a fault."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..checking.reducing import Reducer
from ..core.diagnostics import PirError, Position, UsageError, counted
from ..core.plugins import load_plugin
from ..core.replacing import write_file
from ..dialects.pir.adoption import each_program
from ..dialects.pir.module import all_ops
from ..formats.detect import attach_startup, read_program
from ..transforms.framework.driver import transform
from .command import argument_parser, run_command

# The statuses by which a shell says that it could not run a command.
_NOT_RUN = (126, 127)


class _Test:
    """Runs the user's command. Each program that has the fault goes to the output, so an interrupt loses nothing."""

    def __init__(self, command: str, output: str, folder: str) -> None:
        self.command = command
        self.output = output
        self.path = Path(folder, "candidate.mlir")
        self.runs = 0

    def __call__(self, text: str) -> bool:
        self.runs += 1
        self.path.write_text(text, "utf-8")
        command = f"{self.command} {shlex.quote(str(self.path))}"
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode in _NOT_RUN:
            raise UsageError(f"the test cannot be run: {done.stderr.decode(errors='replace').strip()}")
        if done.returncode != 0:
            return False
        write_file(self.output, text)
        if sys.stderr.isatty():
            print(f"{counted(len(text.splitlines()), 'line')} after {counted(self.runs, 'test')}", file=sys.stderr)
        return True


def _main(argv: Sequence[str]) -> int:
    parser = argument_parser("pir-reduce", "Shrinks a program to the few ops that still show a fault.")
    parser.add_argument("input", metavar="IN", help=".mlir, Paddle's text or Paddle's JSON")
    parser.add_argument(
        "--test",
        metavar="COMMAND",
        required=True,
        help="the shell's COMMAND FILE exits with 0 while the fault is there",
    )
    parser.add_argument("-o", "--output", metavar="OUT.mlir", required=True, help="the smallest program so far")
    arguments = parser.parse_args(argv)
    if os.path.realpath(arguments.input) == os.path.realpath(arguments.output):
        raise UsageError("the output would overwrite the input", Position(arguments.output))
    for plugin in arguments.load:
        load_plugin(plugin)
    module = read_program(arguments.input, arguments.program)
    if arguments.startup:
        attach_startup(module, arguments.startup)
    programs = [transform(program) for program in each_program(module)]
    with tempfile.TemporaryDirectory(prefix="pir-reduce-") as folder:
        test = _Test(arguments.test, arguments.output, folder)
        for program in programs:
            reducer = Reducer(program, test)
            try:
                small = reducer.run()
            except PirError as error:
                if program is programs[-1] or reducer.is_confirmed or isinstance(error, UsageError):
                    raise
                continue
            before, after = (sum(1 for _ in all_ops(one)) for one in (program, small))
            print(f"{counted(before, 'op')} came down to {after}, in {counted(test.runs, 'test')}")
            break
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(sys.argv[1:] if argv is None else argv))
