"""A folder of per-rank Paddle programs: `rankN.pir`, `rankN.startup.pir`, their JSON, and `rankN.groups.json`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, Position, require
from ...core.reading import read_text
from ...core.sizes import Size, symbols_in
from ...dialects.dist.attributes import Ranks
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import TensorDistAttr, parse_placement
from ...dialects.dist.tensors import Spec, dtype_named
from ...dialects.opdef.operation import Op
from ...dialects.pir import ProgramOp, StartupOp
from ...dialects.pir.module import MERGE_SETTINGS, body_ops, holder, inside, name_of, new_module, ranks_of, startup_of
from ...dialects.pir.verify import verify_module
from ..detect import read_program
from .json_reader import parse_json
from .json_writer import write_paddle_json
from .sizes import with_minus_ones
from .text_writer import write_paddle_text

_MAIN = re.compile(r"rank(\d{1,7})\.(?:pir|json)")


def _section(op: Op) -> str | None:
    return "inputs" if op.definition.declares else "outputs" if op.definition.publishes else None


def _multiple_in(size: int) -> int:
    """What a symbolic size is always a multiple of."""
    if not isinstance(size, Size):
        return 1
    return math.gcd(*(factor for _, factor in size.terms))


def layout_entry(layout: Spec) -> dict[str, Any]:
    entry: dict[str, Any] = {"shape": with_minus_ones(layout.shape), "dtype": layout.dtype}
    if symbols_in(layout):
        entry["multiples"] = list(map(_multiple_in, layout.shape))
    if layout.dist:
        mesh = layout.dist.mesh
        entry |= {"mesh": dict(zip(mesh.names, mesh.shape)), "ranks": mesh.ranks}
        entry |= {"placements": list(map(str, layout.dist.placements))}
    return entry


def _layouts(ops: Sequence[Op]) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {"inputs": {}, "outputs": {}}
    for op in ops:
        section, layout = _section(op), op.attr("layout")
        if section and layout:
            found[section].setdefault(name_of(op), []).append(layout_entry(layout))
    return found


def rank_files(program: Op) -> Iterator[tuple[str, str]]:
    """The names and texts of the files for a program that is bound to one rank."""
    stem, main = f"rank{ranks_of(program)[0]}", body_ops(inside(program))
    for suffix, ops in (("", main), (".startup", body_ops(startup_of(inside(program))))):
        yield f"{stem}{suffix}.pir", write_paddle_text(ops)
        yield f"{stem}{suffix}.json", write_paddle_json(ops)
    facts: dict[str, Any] = {"rings": {ring[0]: ring[1:] for ring in program.attr("rings", ())}}
    facts |= {name: program.attr(name) for name in ("jobs", *MERGE_SETTINGS) if name in program.attributes}
    yield f"{stem}.groups.json", json.dumps(facts | {"layouts": _layouts(main)}) + "\n"


def _assign_jobs(ops: Sequence[Op], names: set[str]) -> None:
    """Paddle's `jobs` name no ops. Its scheduler splits a program by role, and takes the transfers out."""
    role = "optimize"
    for op in reversed(ops):
        role = op.role if op.attr("op_role", -1) != -1 else role
        if "job" not in op.attributes:
            apart = {("forward", "recv"): "recv_forward", ("backward", "send"): "send_backward"}
            kinds = (
                ["optimizer", "optimize"]
                if role == "optimize"
                else [apart.get((role, op.definition.communicates or "")), role]
            )
            options = (f"{kind}{chunk}" for kind in kinds if kind for chunk in ("", op.attr("chunk_id", 0)))
            op.set_attr("job", next((option for option in options if option in names), role))


def _restore_layouts(ops: Sequence[Op], layouts: Any) -> None:
    for op in ops:
        entries = layouts.get(_section(op), {}).get(name_of(op)) if _section(op) else None
        if entries:
            entry = entries.pop(0) if len(entries) > 1 else entries[0]
            placements = tuple(map(parse_placement, entry["placements"]))
            dist = TensorDistAttr(Mesh.of(entry["mesh"], list(map(int, entry["ranks"]))), placements)
            op.set_attr("layout", Spec(tuple(entry["shape"]), dtype_named(entry["dtype"]), dist))


def _read_ops(folder: Path, stem: str) -> list[Op] | None:
    path = next((path for suffix in (".pir", ".json") if (path := folder / f"{stem}{suffix}").exists()), None)
    return path and body_ops(read_program(path).body.block)


def _read_rank(folder: Path, rank: int) -> Op:
    main, startup = _read_ops(folder, f"rank{rank}") or [], _read_ops(folder, f"rank{rank}.startup")
    file, text = read_text(folder / f"rank{rank}.groups.json")
    facts = parse_json(text, file)
    program = holder(ProgramOp, [holder(StartupOp, startup), *main] if startup else main, ranks=Ranks([rank]))
    try:
        program.set_attr("rings", [(int(ring), *map(int, members)) for ring, members in facts["rings"].items()])
        if facts.get("jobs"):
            require(all(re.fullmatch(r"\w+:\d{1,5}", job) for job in facts["jobs"]), "a job is not like forward:0")
            for name in ("jobs", *MERGE_SETTINGS):
                program.set_attr(name, facts.get(name))
            _assign_jobs(main, {job.partition(":")[0] for job in facts["jobs"]})
        _restore_layouts(main, facts.get("layouts", {}))
    except PirError as error:
        raise error.located(Position(file, 1, 1)) from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise PirError("malformed groups file", Position(file, 1, 1), 'expected {"rings": {"12": [0, 1]}}') from None
    return program


def read_paddle_folder(path: str | Path) -> ModuleOp:
    folder = Path(path)
    ranks = sorted({int(found[1]) for entry in folder.iterdir() if (found := _MAIN.fullmatch(entry.name))})
    if not ranks:
        raise PirError(
            "the folder holds no rankN.pir", Position(str(folder)), "give a file, or a folder of Paddle programs"
        )
    module = new_module([_read_rank(folder, rank) for rank in ranks])
    verify_module(module)
    return module
