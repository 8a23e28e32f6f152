"""The tables of an emitted program: its variables, feeds, outputs and groups, and what differs from rank to rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...analysis.execution.order import job_of
from ...analysis.execution.timeline import UPDATE_JOBS
from ...analysis.training import readers_of
from ...core.diagnostics import PirError
from ...core.sizes import as_linear, example, symbols_in
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import Partial, Placement, Shard, TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op
from ...dialects.pd_op import FillInplaceOp
from ...dialects.pir import FetchOp, HandOverInplaceOp
from ...dialects.pir.module import (
    LEARNING_RATE,
    MASTER_SUFFIX,
    body_ops,
    inside,
    is_variable,
    is_weight,
    layout_of,
    name_of,
    ranks_of,
)
from .loops import STATEMENT_VARIABLES, rolled
from .syntax import (
    Assign,
    Code,
    Function,
    Items,
    Number,
    call,
    code,
    dtype_literal,
    literal,
    numbered,
    ranks_literal,
    text,
)


@dataclass
class Entry:
    """What the runtime's `Variable` has."""

    name: str
    sharding: Code
    kind: str
    is_set_by_startup: bool = False
    sources: Sequence[str] = ()
    on_host: bool = False

    def code(self) -> Code:
        fields: list[object] = [numbered(self.name), self.sharding, self.kind]
        if self.is_set_by_startup:
            fields.append(True)
        if self.sources:
            fields.append(tuple(map(numbered, self.sources)))
        if self.on_host:
            return call("Variable", *fields, on_host=True)
        return call("Variable", *fields)


def _kind_of_variable(op: Op) -> str:
    users = readers_of(op.results[0])
    for fetch in [user for user in users if isinstance(user, FetchOp)]:
        users += [user for wait in readers_of(fetch.out) for user in readers_of(wait.results[0])]
    if op.flag("is_constant"):
        return "constant"
    if name_of(op).startswith(LEARNING_RATE.removesuffix("0")):
        return "rate"
    if is_weight(op):
        return "weight"
    if any(isinstance(user, HandOverInplaceOp) for user in users):
        return "gradient"
    if any(isinstance(user, FillInplaceOp) and user.role == "optimize" for user in users):
        return "accumulator"
    if any(user.role == "forward" for user in users):
        return "buffer"
    return "state"


def _placement(placement: Placement) -> int | str | None:
    if isinstance(placement, Shard):
        return placement.dim
    if isinstance(placement, Partial):
        return placement.reduce_type
    return None


def _unused(name: str, separator: str, taken: Collection[str]) -> str:
    numbered_names = (f"{name}{separator}{number}" for number in itertools.count(2))
    return next(one for one in itertools.chain([name], numbered_names) if one not in taken)


def _dict_of(name: str, items: Iterable[tuple[str, object]]) -> list[Any]:
    """Statements that fill the dict, in loops over the layers."""
    filling = [Assign((code("{name}[{key}]", name=text(name), key=numbered(k)),), literal(v)) for k, v in items]
    return [Assign((name,), literal({})), *rolled(filling, STATEMENT_VARIABLES)]


class Tables:
    def __init__(self, programs: Sequence[Op]) -> None:
        # The variables, feeds and outputs by their keys. A key is the name, unless several meshes declare that.
        self.variables: dict[str, Entry] = {}
        self.feeds: dict[str, Entry] = {}
        self.outputs: dict[str, Entry] = {}
        self._keys: dict[tuple[bool, str, Spec], str] = {}
        # These hold the name of each table that has been asked for.
        self._shardings: dict[Spec, str] = {}
        self._by_rank: dict[Code, str] = {}
        self._groups: dict[object, tuple[str, Sequence[Sequence[int]]]] = {}
        self._constants: dict[tuple[Code, Spec], int] = {}
        # These are the manifest's fields of the same names.
        self._aliases: dict[str, object] = {}
        self._stored: dict[str, object] = {}
        self._masters: dict[str, object] = {}
        # For a tensor that has no placements, the ranks that name it.
        self._holders: dict[str, list[int]] = {}
        for program in programs:
            for op in body_ops(inside(program)):
                if is_variable(op):
                    self._note_variable(op)
                if (op.definition.declares or op.definition.publishes) and layout_of(op).dist is None:
                    self._holders.setdefault(name_of(op), []).extend(ranks_of(program))

    def _note_variable(self, op: Op) -> None:
        name = name_of(op)
        if aliases := op.attr("aliases"):
            self._aliases[name] = tuple(map(numbered, aliases))
        if ways := op.attr("stored_as"):
            self._stored[name] = tuple(tuple((numbered(key), *rest) for key, *rest in way) for way in ways)
        if name.endswith(MASTER_SUFFIX):
            self._masters[name.removesuffix(MASTER_SUFFIX)] = numbered(name)

    def _placed_type(self, op: Op, program: Op) -> Spec:
        """A tensor that has no placements is whole on the ranks that name it."""
        spec = layout_of(op)
        if not spec.is_known:
            raise PirError(f"'{name_of(op)}' has a dynamic size", op, "fix it with --set-shapes")
        if spec.dist:
            return spec
        ranks = sorted(set(self._holders.get(name_of(op), ranks_of(program))))
        return spec.with_dist(TensorDistAttr.replicated(Mesh.unnamed([len(ranks)], ranks)))

    def key(self, op: Op, program: Op) -> str:
        """Enters what an op of a main program declares or publishes."""
        name = name_of(op)
        spec = self._placed_type(op, program)
        identity = (bool(op.definition.publishes), name, spec)
        if identity in self._keys:
            return self._keys[identity]
        kind = "micro-batch"
        if "jobs" in program.attributes and job_of(op) in UPDATE_JOBS:
            kind = "update"
        if op.definition.publishes:
            entries = self.outputs
        elif is_variable(op):
            entries = self.variables
            kind = _kind_of_variable(op)
        else:
            entries = self.feeds
        key = self._keys[identity] = _unused(name, "@", entries)
        entries[key] = Entry(name, text(self._shardings.setdefault(spec, f"SHARDING_{len(self._shardings)}")), kind)
        entries[key].on_host = op.flag("on_host")
        return key

    def constant(self, elements: Code, spec: Spec) -> Number:
        return Number(self._constants.setdefault((elements, spec), len(self._constants)))

    def group(self, identity: object, label: str, rings: Callable[[], Sequence[Sequence[int]]]) -> str:
        """The name of a process group."""
        if identity not in self._groups:
            self._groups[identity] = (_unused(label, " ", {name for name, _ in self._groups.values()}), rings())
        return self._groups[identity][0]

    def per_rank(self, stem: str, values: Mapping[int, object]) -> Code:
        """An expression for the running rank's value."""
        first, *others = values.values()
        if all(other == first for other in others):
            return literal(first)
        if symbols_in(list(values.values())):
            functions = {rank: code("lambda rank: {value}", value=value) for rank, value in values.items()}
            return code("{function}(rank)", function=self._table(stem, functions))
        return self._table(stem, values)

    def _table(self, stem: str, values: Mapping[int, object]) -> Code:
        name = self._by_rank.setdefault(literal(dict(values)), f"{stem}_{len(self._by_rank)}")
        return text(f"{name}[rank.number]")

    def statements(self) -> list[Any]:
        statements: list[Any] = []
        for spec, name in self._shardings.items():
            mesh = spec.placed.mesh
            placements = tuple(map(_placement, spec.placed.placements))
            shape = tuple(map(example, spec.shape))
            fields = [shape, dtype_literal(spec.dtype), ranks_literal(mesh.ranks), mesh.shape, placements]
            if not spec.is_static:
                fields.append(code("lambda rank: {shape}", shape=spec.shape))
            statements.append(Assign((name,), call("Sharding", *fields)))
        statements += [Assign((name,), table) for table, name in self._by_rank.items()]
        groups = {name: list(map(ranks_literal, rings)) for name, rings in self._groups.values()}
        statements.append(Assign(("GROUPS",), literal(groups)))
        for name, entries in (("VARIABLES", self.variables), ("FEEDS", self.feeds), ("OUTPUTS", self.outputs)):
            statements += _dict_of(name, ((key, entry.code()) for key, entry in entries.items()))
        for name, notes in (("ALIASES", self._aliases), ("STORED", self._stored), ("MASTERS", self._masters)):
            statements += _dict_of(name, notes.items())
        return statements

    def symbols(self) -> list[Code]:
        """The manifest's field, if the program has any."""
        sources: dict[str, Code] = {}
        for (is_output, name, spec), key in self._keys.items():
            for dim, linear in enumerate(map(as_linear, spec.shape)):
                if linear and not is_output and key in self.feeds:
                    symbol, factor, constant = linear
                    source = call("SizeSource", name, dim, factor, constant, symbol.least, symbol.most)
                    sources.setdefault(symbol.name, source)
        if not sources:
            return []
        return [literal(sources)]

    def constants_function(self) -> Function:
        rows = [literal((elements, spec.shape, dtype_literal(spec.dtype))) for elements, spec in self._constants]
        return Function("constants", ("rank",), (code("return {rows}", rows=Items(rows)),))
