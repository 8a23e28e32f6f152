"""`pir-report`: memory, FLOPs, traffic and estimated time, from shapes alone."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..core.plugins import load_plugin
from .command import argument_parser, run_compiling_command, write_stdout


def _main(argv: Sequence[str] | None) -> None:
    parser = argument_parser(
        "pir-report", "Reports what a program costs on each rank. It lowers the program if need be."
    )
    add = parser.add_argument
    add(
        "input",
        metavar="PROGRAM",
        nargs="?",
        default="-",
        help="a program, or a folder of per-rank Paddle programs",
    )
    add("other", metavar="OTHER", nargs="?", help="a second program, to compare side by side")
    add("--cluster", metavar="FILE", help="a TOML file, or a100 (the default), h100, h100-hbm2e or h200")
    add("--compiled", action="store_true", help="count chains of elementwise ops as fused, as under torch.compile")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--html", metavar="FILE", help="also write a self-contained page")
    add("--all", action="store_true", help="explain every collective in the table, not only the largest")
    arguments = parser.parse_args(argv)

    from ..analysis.cost.cluster import Cluster
    from ..api.files import load
    from ..core.replacing import write_file
    from ..planning.report import report
    from ..planning.table import comparison, table

    for plugin in arguments.load:
        load_plugin(plugin)
    cluster, compiled = Cluster.load(arguments.cluster), arguments.compiled
    first = report(load(arguments.input, arguments.startup, arguments.program), cluster, arguments.input, compiled)
    second = report(load(arguments.other), cluster, arguments.other, compiled) if arguments.other else None
    if arguments.html:
        write_file(arguments.html, first.to_html(second))
    if arguments.json:
        text = json.dumps(first.to_dict() | ({"other": second.to_dict()} if second else {}))
    else:
        tables = [table(one, arguments.all) for one in (first, second) if one]
        text = "\n\n".join([*tables, comparison(first, second)] if second else tables)
    write_stdout(text + "\n")


def main(argv: Sequence[str] | None = None) -> int:
    return run_compiling_command(lambda: _main(argv), is_last=argv is None)
