"""`pir-opt`: reads a program, runs passes, and writes the result."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..core.diagnostics import PirError, PirWarning, Position, UsageError, nearest
from ..core.plugins import load_plugin
from ..core.reading import read_text
from ..core.replacing import write_file
from ..dialects.pir.adoption import adopt, each_program
from ..dialects.pir.entries import entry_names
from ..dialects.pir.module import body_ops, meshes_in, programs_of, startup_of
from ..formats.detect import attach_startup, parse_program
from ..formats.mlir.writer import write_mlir
from ..transforms import pass_named, pass_names
from ..transforms.framework.base import PASSES, type_name
from ..transforms.framework.driver import make_pass, parse_pipeline, register_passes, run_passes
from .command import argument_parser, internal_fault, run_compiling_command, write_stdout
from .instruments import Instruments

_SPLIT = re.compile(r"^[ \t]*// -----+[ \t]*$", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^[ \t]*//.*$", re.MULTILINE)
_PIPELINE_FLAGS = ("-p", "--passes", "--pass-pipeline")


def _spellings(flag: str) -> list[str]:
    """Ours, and MLIR's."""
    if flag.startswith(("print-", "timing")):
        return [f"--{flag}", f"--mlir-{flag}"]
    return [f"--{flag}"]


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [PASS...] IN [--startup FILE] [--rank N] [--emit mlir|paddle|torch] [-o OUT]"
    parser = argument_parser("pir-opt", "Runs passes on a program, in the order given.", usage=usage, add_help=False)
    add = parser.add_argument
    add(
        "input",
        metavar="IN",
        nargs="?",
        default="-",
        help=".mlir, Paddle's text or Paddle's JSON (default: standard input)",
    )
    add("-h", "--help", action="store_true", help="show this help")
    add("-o", "--output", metavar="OUT", help="the output file, or the folder under --emit paddle or torch")
    add("--emit", choices=("mlir", "paddle", "torch"), default="mlir", help="the output format")
    add("--rank", metavar="N", type=int, help="keep only this rank's program")
    add(*_PIPELINE_FLAGS, metavar="PIPELINE", help="passes as in 'propagate{reset=true},dist-to-dense'")
    for when in ("before", "after"):
        add(*_spellings(f"print-ir-{when}"), metavar="PASS,...", default="", help=f"print the IR {when} these passes")
    for flag, text in {
        "split-input-file": "treat the parts between '// -----' lines as separate inputs",
        "verify-diagnostics": "check the input's 'expected-error {{...}}' comments, and those on warnings and remarks",
        "verify-each": "verify the IR after every pass, not only after the last",
        "check-each": "compare the program's numbers before and after every pass",
        "print-ir-before-all": "print the IR to standard error before every pass, and every stage inside one",
        "print-ir-after-all": "likewise after each",
        "print-ir-after-change": "print it after a pass only if that has changed it",
        "print-debuginfo": "print source locations",
        "print-op-generic": "print ops in the generic form",
        "allow-unregistered-dialect": "no effect: unknown ops are always read",
        "timing": "print the CPU time of each phase to standard error",
    }.items():
        add(*_spellings(flag), action="store_true", help=text)
    return parser


def describe_passes() -> str:
    lines = ['passes, with options written as --gradient-merge="steps=2 avg=true":']
    for found in filter(None, map(pass_named, sorted({*pass_names(), *PASSES}))):
        lines += [f"  --{found.name}", "      " + inspect.cleandoc(found.__doc__ or "").partition("\n")[0]]
        for field in dataclasses.fields(found):
            spelling = f"{field.name.replace('_', '-')}={type_name(field.type).upper()}"
            default = (
                "" if field.default in (None, dataclasses.MISSING) else f" (default: {str(field.default).lower()})"
            )
            lines.append(f"        {spelling:<20} {field.metadata.get('help', '')}{default}")
    return "\n".join(lines)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[ModulePass]]:
    """Passes are picked out first, so that their order holds and only the ones in use are imported."""
    parser, words = _parser(), list(argv)
    own_flags = parser._option_string_actions
    requests: list[Callable[[], list[ModulePass]]] = []
    rest: list[str] = []
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        if flag in _PIPELINE_FLAGS and (equals or words):
            requests.append(partial(parse_pipeline, value if equals else words.pop(0)))
        elif word == "--":
            rest, words = [*rest, word, *words], []
        elif flag.startswith("--") and flag not in own_flags:
            requests.append(lambda flag=flag, value=value: [_pass_flag(flag, value, list(own_flags))])
        else:
            rest.append(word)
    arguments = parser.parse_args(rest)
    if arguments.emit == "torch" and (arguments.output in (None, "-") or arguments.rank is not None):
        raise UsageError("--emit torch writes one folder for all ranks", hint="give -o DIR, and no --rank")
    for plugin in arguments.load:
        register_passes(load_plugin(plugin))
    if arguments.help:
        print(f"{parser.format_help()}\n{describe_passes()}")
        parser.exit()
    return arguments, [one for request in requests for one in request()]


def _pass_flag(flag: str, options: str, own_flags: list[str]) -> ModulePass:
    if pass_named(flag[2:]) is None:
        raise UsageError(
            f"there is no pass or option {flag}",
            hint=nearest(flag, [*own_flags, *(f"--{n}" for n in pass_names())]),
        )
    return make_pass(flag[2:], options)


class _Session:
    def __init__(self, arguments: argparse.Namespace, passes: list[ModulePass]) -> None:
        self.arguments, self.passes = arguments, passes
        self.instruments = Instruments(arguments)

    def _transform(self, program: ModuleOp) -> None:
        arguments = self.arguments
        if arguments.startup:
            attach_startup(program, arguments.startup)
        with self.instruments.watching(program):
            run_passes(program, self.passes, arguments.verify_each or arguments.check_each)
        if arguments.rank is not None or arguments.emit != "mlir":
            adopt(program)
        if arguments.rank is not None:
            from ..transforms.dist_to_dense.binding import keep_rank

            keep_rank(program, arguments.rank)

    def process(self, text: str, file: str) -> str | None:
        """Returns the output, unless it went to a folder."""
        arguments = self.arguments
        with self.instruments.timed("read"):
            module = parse_program(text, file, arguments.program, keeps_function=arguments.emit == "mlir")
        if arguments.emit != "mlir" and entry_names(module):
            adopt(module)
        for program in each_program(module):
            self._transform(program)
        with self.instruments.timed("write"):
            if arguments.emit == "mlir":
                return write_mlir(module, arguments.print_debuginfo, arguments.print_op_generic)
            if arguments.emit == "paddle":
                return self.paddle(module)
            from ..codegen.torch.export import write_torch_folder

            write_torch_folder(arguments.output, module)
            return None

    def paddle(self, module: ModuleOp) -> str | None:
        from ..codegen.paddle.export import write_paddle_folder
        from ..dialects.pir.module import inside, ranks_of, schedule_of
        from ..formats.paddle.json_writer import write_paddle_json
        from ..formats.paddle.sizes import read_sizes_at_run_time
        from ..formats.paddle.text_writer import write_paddle_text
        from ..transforms.legalize_for_paddle import programs_for_paddle
        from ..transforms.prune_ranks import prune_ranks

        out, block = self.arguments.output or "-", module.body.block
        suffix = os.path.splitext(out)[1]
        wants_folder = out != "-" and (
            os.path.isdir(out) or (suffix not in (".pir", ".json", ".txt") and not os.path.exists(out))
        )
        if wants_folder and not programs_of(module) and not meshes_in(body_ops(block)):
            prune_ranks(module)
        if programs_of(module):
            programs = programs_for_paddle(module)
            if wants_folder:
                write_paddle_folder(out, programs)
                return None
            if sum(len(ranks_of(program)) for program in programs_of(module)) > 1:
                if out != "-" and os.path.exists(out):
                    raise PirError("this is a file, but the ranks' programs need a folder", Position(out))
                raise UsageError("--emit paddle writes a program for each rank", hint="give -o DIR, or --rank N")
            block = inside(next(programs))
        if startup_of(block) is not None or schedule_of(block) is not None:
            warnings.warn(
                PirWarning("one Paddle file holds only the main program, so startup and schedule are left out"),
                stacklevel=1,
            )
        read_sizes_at_run_time(block)
        return (write_paddle_json if suffix == ".json" else write_paddle_text)(body_ops(block))

    def verified(self, text: str, file: str) -> tuple[str, list[PirError | PirWarning]]:
        from .expectations import unmet_expectations

        output, errors = "", []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PirWarning)
            try:
                # Only `.mlir` has comments, so for the other formats these lines are blanked.
                output = self.process(_COMMENT_LINE.sub("", text), file) or ""
            except PirError as error:
                errors.append(error)
        return output, unmet_expectations(
            text, file, [*errors, *(w.message for w in caught if isinstance(w.message, PirWarning))]
        )


def _reducing_command(argv: Sequence[str], path: str) -> str:
    """It keeps whatever gives an internal fault under the same flags."""
    flags = shlex.join(word for word in argv if word != path)
    test = f'fails() {{ pir-opt {flags} "$1" 2>&1 | grep -q "internal fault"; }}; fails'
    return shlex.join(["pir-reduce", "IN" if path == "-" else path, "--test", test, "-o", "small.mlir"])


def _main(argv: Sequence[str]) -> int:
    arguments, passes = _parse(argv)
    session = _Session(arguments, passes)
    file, text = read_text(arguments.input)
    if not text.strip():
        raise PirError("the input is empty", Position(file, 1, 1), "give .mlir, Paddle's text or Paddle's JSON")
    outputs: list[str | None] = []
    faults: list[PirError | PirWarning] = []
    lines_before = 0
    for chunk in _SPLIT.split(text) if arguments.split_input_file else [text]:
        # Blank lines in place of the earlier parts keep the line numbers.
        padded, lines_before = "\n" * lines_before + chunk, lines_before + chunk.count("\n")
        try:
            output, unmet = (
                session.verified(padded, file) if arguments.verify_diagnostics else (session.process(padded, file), [])
            )
        except UsageError:
            raise
        except PirError as error:
            output, unmet = "", [error.located(Position(file, 1, 1))]
        except (OSError, MemoryError):
            raise
        except Exception as error:
            first_line = padded.count("\n", 0, len(padded) - len(padded.lstrip())) + 1
            output, unmet = "", [internal_fault(error, _reducing_command(argv, arguments.input))]
            if arguments.split_input_file:
                unmet[0].position = Position(file, first_line, 1)
        outputs.append(output)
        faults += unmet
    for fault in faults:
        print(fault, file=sys.stderr)
    joined = "// -----\n".join(output or "" for output in outputs)
    if arguments.output in (None, "-"):
        write_stdout(joined)
    elif not faults and None not in outputs:
        write_file(arguments.output, joined)
    return 1 if faults else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_compiling_command(lambda: _main(sys.argv[1:] if argv is None else argv), is_last=argv is None)
