"""`pir-run`: runs a program, on the simulator or on real ranks."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..core.diagnostics import warn
from ..core.plugins import load_plugin
from .command import ProgressLine, argument_parser, run_command

_SHOWN = 8


def _main(argv: Sequence[str] | None) -> None:
    parser = argument_parser("pir-run", "Runs a program at any stage of lowering. It takes and returns global arrays.")
    add = parser.add_argument
    add("input", metavar="PROGRAM", nargs="?", default="-", help="a program, or a folder that --emit paddle wrote")
    add(
        "--params",
        metavar="FILE",
        help="initial values by name: .npz, .safetensors, a checkpoint's index.json or .pdiparams",
    )
    add("--feeds", metavar="FILE", help="inputs by name; the first axis counts micro-batches")
    add(
        "--backend",
        choices=("sim", "mpi", "paddle", "torch"),
        default="sim",
        help="all ranks in one process, or a process for each under MPI, Paddle's executor or torch.distributed",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the back end paddle or torch computes")
    add("--steps", metavar="N", type=int, help="how many micro-batches to run (default: all that the feeds hold)")
    add("--seed", metavar="N", type=int, help="the seed of all random ops (default: a resumed run's, or 0)")
    add(
        "--state",
        action="store_true",
        help="also write all else that a run is, so that the output can resume it as --params",
    )
    add("-o", "--output", metavar="OUT.npz", help="where to write the outputs and the final parameters")
    arguments = parser.parse_args(argv)

    import numpy as np

    from ..api.files import load, load_arrays
    from ..formats.arrays import storable, write_npz
    from ..runtime.backends import mpi
    from ..runtime.backends.torch import launch
    from ..runtime.running import run

    for plugin in arguments.load:
        load_plugin(plugin)
    module = load(arguments.input, arguments.startup, arguments.program)
    params, feeds = (load_arrays(path, module) if path else {} for path in (arguments.params, arguments.feeds))
    settings = {
        "backend": arguments.backend,
        "device": arguments.device,
        "steps": arguments.steps,
        "seed": arguments.seed,
        "plugins": arguments.load,
    }
    result = run(module, params, feeds, on_progress=ProgressLine("micro-batches"), **settings)
    if arguments.backend == "mpi" and mpi.is_launched() and mpi.library().COMM_WORLD.rank:
        return
    if arguments.backend == "torch" and launch.is_launched() and os.environ["RANK"] != "0":
        return
    if arguments.output:
        variables = result.progress | result.state | result.parameters if arguments.state else result.parameters
        for name in result.outputs.keys() & variables.keys():
            held = "variable" if arguments.state else "output"
            warn(
                f"'{name}' is both an output and a variable, and the file holds only the {held}",
                hint="rename the output",
            )
        write_npz(arguments.output, result.outputs | variables if arguments.state else variables | result.outputs)
    for name, array in result.outputs.items():
        values = np.array2string(
            storable(array).ravel(), threshold=_SHOWN, edgeitems=3, precision=6, max_line_width=200
        )
        print(f"{name} {list(array.shape)}: {values}")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _main(argv))
