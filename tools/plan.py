"""`pir-plan`: the best layouts for a model and a cluster."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..core.plugins import load_plugin
from .command import argument_parser, run_command, write_stdout


def _main(argv: Sequence[str] | None) -> None:
    parser = argument_parser("pir-plan", "Finds the fastest layouts that fit, for a model and a cluster.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a forward program, a config.json, a checkpoint's folder, or a name on the hub")
    add("--devices", metavar="N", type=int, required=True, help="how many devices")
    add("--global-batch", metavar="B", type=int, required=True, help="the sequences of one update")
    add("--seq", metavar="S", type=int, help="the length of a sequence (default: the model's longest)")
    add("--cluster", metavar="C", help="a TOML file, or a100 (the default), h100, h100-hbm2e, h200 or b200")
    add("--optimizer", metavar='"K=V ..."', help="the options of pir-opt's --optimizer (default: AdamW, with clip=1)")
    add("--layout", metavar='"K=V ..."', help='fixes keys, as in "tp=8 zero=1"; the rest are searched')
    add("--top", metavar="K", type=int, default=5, help="how many plans to print")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("-o", "--output", metavar="OUT.mlir", help="write the best plan's lowered step")
    add("--write-source", metavar="FILE", help="write the same step before lowering, for pir-check")
    given = parser.parse_args(argv)

    from ..api.files import load, save
    from ..planning.search.explaining import obvious_layouts, plan_table
    from ..planning.search.inputs import config_at
    from ..planning.search.plans import plan

    for plugin in given.load:
        load_plugin(plugin)
    model = given.model if config_at(given.model) else load(given.model, given.startup, given.program)
    settings = {"seq": given.seq, "cluster": given.cluster, "layout": given.layout, "top": given.top}
    plans = plan(
        model, given.devices, given.global_batch, exact=bool(given.output), optimizer=given.optimizer, **settings
    )
    if given.write_source:
        save(plans[0].source, given.write_source)
    if given.output:
        save(plans[0].lowered, given.output)
    if given.json:
        write_stdout(json.dumps({"plans": [one.to_dict() for one in plans]}) + "\n")
    else:
        write_stdout(plan_table(plans, () if given.layout else obvious_layouts(plans[0])) + "\n")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))
