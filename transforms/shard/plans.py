"""Plan files: a mesh, placements by tensor name, and pipeline stages."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.slots import result_slots
from ...core.diagnostics import PirError, Position, nearest, require
from ...core.toml_file import TomlFile
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import REPLICATE, Placements, parse_placement
from ...dialects.opdef.operation import Op, spec_of
from ...dialects.pir.module import name_of

VERSION = 1
STYLES = ("colwise", "rowwise")
# For each name, the ops that declare, publish or compute it, with the value.
Names = dict[str, list[tuple[Op, SSAValue]]]


@dataclass
class Plan:
    """Each key is a name or a glob. An exact name wins over a glob, and a later glob over an earlier one."""

    stages: list[Mesh]
    tensors: dict[str, Placements]
    stage_of: dict[str, int] = field(default_factory=dict)
    # For an op, the placements in which it takes its operands.
    ops: dict[str, dict[str, Placements]] = field(default_factory=dict)
    # Weights that are gathered again in backward, and whose gradients are reduced to shards at once.
    regather: dict[str, None] = field(default_factory=dict)
    positions: Mapping[str, Position] = field(default_factory=dict)

    def matches(
        self, patterns: Mapping[str, Any], names: Mapping[str, Any], for_globs: Sequence[str]
    ) -> dict[str, str]:
        """For each name, the pattern that decides it."""
        found: dict[str, str] = {}
        for pattern in sorted(patterns, key=lambda pattern: pattern in names):
            pool = names if "/" in pattern else for_globs
            matched = [pattern] if pattern in names else _reach(pattern, pool)
            if not matched:
                raise PirError(f"no tensor matches '{pattern}'", self.positions.get(pattern), nearest(pattern, pool))
            found.update(dict.fromkeys(matched, pattern))
        return found


def tensor_names(ops: Sequence[Op]) -> Names:
    """Declarations and outputs have their own names. A forward op's result is `<struct_name><op>_<count>`."""
    names: Names = {}
    counts: Counter[str] = Counter()
    for op in ops:
        definition = op.definition
        if definition.declares or definition.publishes:
            names.setdefault(name_of(op), []).append(
                (op, op.results[0] if definition.declares else op.operand_values[0])
            )
        elif op.operand_values and op.role == "forward" and not op.definition.is_plumbing and not definition.is_reshard:
            stem = "/".join(["", *filter(None, op.attr("struct_name", "").split("/")), definition.short_name])
            for index, result in enumerate(result_slots(op)):
                if spec_of(result) is not None:
                    names[f"{stem}_{counts[stem]}" + (f".{index}" if index else "")] = [(op, result)]
            counts[stem] += 1
    return names


def _placements(entry: Any, mesh: Mesh, styles: Sequence[str] = ()) -> Any:
    """Any of `styles` stays a string, whose placement depends on the tensor."""
    if isinstance(entry, dict):
        for axis in entry:
            if axis not in mesh.names:
                raise PirError(f"the mesh has no axis '{axis}'", hint=nearest(axis, mesh.names))
        entry = [entry.get(axis, str(REPLICATE)) for axis in mesh.names]
    entry = [entry] if isinstance(entry, str) else entry
    if not isinstance(entry, list) or not all(isinstance(text, str) for text in entry):
        raise PirError("a tensor needs a list of placements", hint='write "x" = ["shard(0)", "replicate"]')
    if len(entry) != mesh.ndim:
        raise PirError(
            f"{len(entry)} placements for a mesh of rank {mesh.ndim}",
            hint=f"give one for each of {', '.join(mesh.names)}",
        )
    return tuple(text.lower() if text.lower() in styles else parse_placement(text) for text in entry)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(element) is kind for element in value)


def read_plan(path: str) -> Plan:
    file = TomlFile(path)
    table = file.table(file.data, "", ("version", "regather", "mesh", "tensors", "ops", "stages"))
    with file.at("version"):
        require(table.get("version", VERSION) == VERSION, f"this release reads plans of version {VERSION}")
    with file.at("regather"):
        require(_is_list_of(table.get("regather", []), str), "regather is a list of names")
    with file.at("mesh"):
        axes = table.get("mesh")
        if not axes or not isinstance(axes, dict) or not all(type(size) is int for size in axes.values()):
            raise PirError("a plan needs a [mesh] with a size for each axis", hint="write [mesh], then dp = 2")
        mesh = Mesh.of(axes)
    plan = Plan([], {}, regather=dict.fromkeys(table.get("regather", [])))
    for name, entry in _flattened(file.table(table.get("tensors", {}), "tensors")).items():
        with file.at(name):
            plan.tensors[name] = _placements(entry, mesh, STYLES)
    for name, entry in file.table(table.get("ops", {}), "ops").items():
        with file.at(name):
            plan.ops[name] = {operand: _placements(given, mesh) for operand, given in file.table(entry, name).items()}
    with file.at("stages"):
        require(_is_list_of(table.get("stages", []), dict), "each stage is a [[stages]] table")
        for index, stage in enumerate(table.get("stages") or [{}]):
            file.table(stage, "stages", ("tensors", "ranks"))
            patterns, ranks = stage.get("tensors", []), stage.get("ranks")
            require(
                _is_list_of(patterns, str) and _is_list_of(ranks or [], int),
                "a stage lists tensors by name, and ranks by number",
            )
            plan.stages.append(Mesh.of(axes, ranks) if ranks is not None else mesh.shifted(index * len(mesh.ranks)))
            for pattern in patterns:
                require(plan.stage_of.setdefault(pattern, index) == index, f"'{pattern}' is listed in two stages")
    plan.positions = {key: file.position(key) for key in (*plan.tensors, *plan.stage_of, *plan.ops, *plan.regather)}
    return plan


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `linear_0.w_0` as nested tables."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_nested = isinstance(value, dict) and not all(isinstance(inner, str) for inner in value.values())
        flat |= _flattened(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat


def _reach(pattern: str, names: Iterable[str]) -> list[str]:
    """A glob reaches an op's result only if it spells a path, so that "*" means the inputs and weights."""
    return [name for name in names if ("/" in pattern or not name.startswith("/")) and fnmatchcase(name, pattern)]


def _with_globs(entries: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Names that differ only in one number, and are all placed alike, become one glob."""
    short: dict[str, Any] = {}
    covered: set[str] = set()
    for name in (name for name in entries if name not in covered):
        numbers = () if re.search(r"[][*?]", name) else re.finditer(r"_?\d+", name)
        globs = {glob: _reach(glob, names) for glob in (f"{name[: n.start()]}*{name[n.end() :]}" for n in numbers)}
        alike = {
            g: found
            for g, found in globs.items()
            if len(found) > 1 and all(entries.get(n, ...) == entries[name] for n in found)
        }
        best = max(alike, key=lambda glob: len(alike[glob]), default=name)
        short[best] = entries[name]
        covered.update(alike.get(best, ()))
    return short


def plan_text(plan: Plan, names: Sequence[str], heading: str) -> str:
    """For a plan with one stage. `names` are all the program's tensors, so that no glob takes in too many."""
    import tomlkit
    from tomlkit.items import KeyType, SingleKey

    def entry(given: Placements | Mapping[str, Placements]) -> object:
        if not isinstance(given, Mapping):
            return list(map(str, given))
        operands = tomlkit.inline_table()
        operands.update({name: entry(placements) for name, placements in given.items()})
        return operands

    def section(entries: Mapping[str, object]) -> dict[SingleKey, object]:
        return {SingleKey(name, KeyType.Basic): entry(given) for name, given in _with_globs(entries, names).items()}

    mesh = plan.stages[0]
    table = {
        "version": VERSION,
        "regather": list(_with_globs(plan.regather, names)),
        "mesh": dict(zip(mesh.names, mesh.shape)),
        "tensors": section(plan.tensors),
        "ops": section(plan.ops),
        "stages": [] if mesh.ranks == tuple(range(len(mesh.ranks))) else [{"ranks": mesh.ranks}],
    }
    return f"# {' '.join(heading.split())}\n" + tomlkit.dumps({key: value for key, value in table.items() if value})
