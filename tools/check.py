"""`pir-check`: shows that a lowered program computes what its source does, and cannot hang."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from ..core.plugins import load_plugin
from .command import argument_parser, run_command


def _main(argv: Sequence[str] | None) -> None:
    parser = argument_parser("pir-check", "Checks a lowered program against its source. It needs no data.")
    parser.add_argument("source", metavar="SOURCE", help="the program before lowering; --startup belongs to it")
    parser.add_argument(
        "lowered", metavar="LOWERED", help="a lowered program, or a folder of Paddle's per-rank programs"
    )
    parser.add_argument("--static", action="store_true", help="make only the checks that need no run")
    parser.add_argument("--strict", action="store_true", help="fail where a check could not be made")
    parser.add_argument("--prove", action="store_true", help="run nothing, and fail unless a proof holds; for any size")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="the seed of the generated inputs")
    arguments = parser.parse_args(argv)
    if arguments.seed < 0:
        parser.error("--seed cannot be negative")

    from ..api.files import load
    from ..checking.check import check

    for plugin in arguments.load:
        load_plugin(plugin)
    source, lowered = load(arguments.source, arguments.startup, arguments.program), load(arguments.lowered)
    result = check(
        source,
        lowered,
        numeric=not arguments.static,
        seed=arguments.seed,
        strict=arguments.strict,
        prove=arguments.prove,
    )
    for warning in result.warnings:
        print(warning, file=sys.stderr)
    print(result)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))
