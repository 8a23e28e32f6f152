"""One rank of a run that `mpi_launch` has started."""

import json
import sys
from pathlib import Path

from ...core.diagnostics import PirError
from ...core.plugins import load_plugin
from ...core.replacing import write_file
from ...formats.detect import read_program
from ..inputs import Inputs, Progress
from .mpi import library, run_own_rank
from .mpi_launch import COUNTS, SECTIONS, map_arrays, save_arrays
from .processes import print_progress


def _work(folder: Path, is_first: bool) -> None:
    job = json.loads((folder / "job.json").read_text())
    for plugin in job["plugins"]:
        load_plugin(plugin)
    params, feeds = (map_arrays(folder, section, job[section]) for section in ("params", "feeds"))
    inputs = Inputs(params, feeds, job["micro_batches"], job["seed"], progress=Progress(*job["progress"]))
    report = print_progress if is_first else None
    result = run_own_rank(read_program(folder / "program.mlir"), inputs, job["variables"], report)
    if is_first:
        names = {section: save_arrays(folder, section, getattr(result, section)) for section in SECTIONS}
        write_file(folder / "result.json", json.dumps(names | {key: getattr(result, key) for key in COUNTS}))


def main() -> None:
    folder, world = Path(sys.argv[1]), library().COMM_WORLD
    try:
        _work(folder, world.rank == 0)
    except Exception as caught:
        error = caught if isinstance(caught, PirError) else PirError(f"{type(caught).__name__}: {caught}")
        facts = [f"rank {world.rank}: {error.message}", error.position, error.hint]
        write_file(folder / f"error{world.rank}.json", json.dumps(facts))
        world.Abort(1)


if __name__ == "__main__":
    main()
