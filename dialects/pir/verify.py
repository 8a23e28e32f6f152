"""Verifies a whole module: each op, and what xDSL's own verifier lets pass."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError, require
from ..dist.attributes import Ranks
from ..dist.mesh import Group, Mesh
from ..dist.placement import OpDistAttr
from ..dist.steps import verify_step
from ..dist.tensors import Spec
from ..opdef.buffers import buffer_uses
from ..opdef.calls import verify_op
from ..opdef.operation import ROLES, Op, kinds_of, ops_of, producer, spec_of, users_of
from . import ProgramOp, ScheduleOp, StartupOp, WaitOp
from .adoption import adopted, each_program
from .cuts import cut_of
from .functions import has_functions
from .module import body_ops, clone_module, main_blocks, name_of, programs_of, ranks_of, specs_in
from .spelling import verify_spelling

MAX_NESTING = 32
MAX_MICRO_BATCHES = 1 << 16
_JOB = re.compile(r"\w+:\d{1,5}")


def _all(value: object, check: Callable[[object], object]) -> bool:
    return isinstance(value, tuple) and all(map(check, value))


def _is_jobs(value: object) -> bool:
    return _all(value, lambda job: isinstance(job, str) and _JOB.fullmatch(job))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= MAX_MICRO_BATCHES


# The attributes that passes read from any op.
_COMMON: dict[str, tuple[str, Any]] = {
    "op_dist_attr": ("a #dist.op", OpDistAttr),
    "op_role": (f"one of {', '.join(ROLES)}", (int, str)),
    "layout": ("a #dist.layout", (Spec, str)),
    "layouts": ("a list of #dist.layout", tuple),
    "job": ("a string", str),
    **dict.fromkeys(("chunk_id", "fwd_recompute_id", "bwd_recompute_id", "rng_id"), ("an integer", int)),
}
_STRUCTURE: dict[type[Op], dict[str, Callable[[object], object]]] = {
    ProgramOp: {
        "ranks": lambda value: isinstance(value, Ranks) and 0 < len(value) == len(set(value)) and min(value) >= 0,
        "jobs": lambda value: value is None or _is_jobs(value),
        "rings": lambda value: value is None or _all(value, lambda ring: _all(ring, lambda n: isinstance(n, int))),
    },
    ScheduleOp: {
        "micro_batches": _is_count,
        "stages": lambda value: value is None or _all(value, lambda mesh: isinstance(mesh, Mesh)),
        "order": lambda value: value is None or _all(value, _is_jobs),
    },
    StartupOp: {},
}


def verify_module(module: ModuleOp) -> None:
    if has_functions(module):
        for program in each_program(clone_module(adopted(module, keeps_calls=True))):
            verify_module(adopted(program))
        return
    _verify_block(module.body.block, set(), set(), 0)
    for block in main_blocks(module):
        _verify_outputs(block)
    seen: set[int] = set()
    for program in programs_of(module):
        repeated = seen.intersection(ranks_of(program))
        if repeated:
            raise PirError(f"rank {min(repeated)} has two programs", program)
        seen.update(ranks_of(program))


def _verify_outputs(block: Block) -> None:
    names: set[str] = set()
    for op in body_ops(block):
        if op.definition.publishes:
            if name_of(op) in names:
                raise PirError(f"two outputs are called '{name_of(op)}'", op, "give each its own name")
            names.add(name_of(op))


def _verify_block(block: Block, visible: set[SSAValue], passed: set[object], depth: int) -> None:
    """`passed` holds what has been checked already, since a model repeats its layers."""
    visible.update(block.args)
    previous = None
    for op in ops_of(block):
        try:
            if not visible.issuperset(op.operand_values):
                raise PirError(f"{op.name} uses a value before its definition", hint="define the value first")
            _verify_op(op, passed)
            if "async_op" in op.attributes or isinstance(op, WaitOp) or op.definition.moves_to:
                _verify_overlap(op)
            if type(op) in _STRUCTURE or isinstance(previous, ProgramOp):
                _verify_structure(op, previous)
            if op.regions:
                require(op.definition.has_regions, f"{op.name} cannot hold regions")
                require(depth < MAX_NESTING, f"{op.name} cannot hold regions {depth} deep")
        except PirError as error:
            raise error.located(op) from None
        for region in op.regions:
            for inner in region.blocks:
                _verify_block(inner, set() if op.definition.is_isolated else set(visible), passed, depth + 1)
        visible.update(op.results)
        previous = op


def _verify_op(op: Op, passed: set[object]) -> None:
    definition, attributes = op.definition, op.attributes
    named = definition.declares or definition.publishes
    for name in (named, "struct_name"):
        if name in attributes and not isinstance(attributes[name], StringAttr):
            raise PirError(f"the attribute '{name}' should be a string")
    # Only names differ from layer to layer.
    rest = attributes | {named: named in attributes, "struct_name": None}
    key = (definition, kinds_of(op.operand_values), kinds_of(op.results), *rest, *map(id, rest.values()))
    if definition.settings or key not in passed:
        verify_op(op)
    if key not in passed:
        _verify_attributes(op)
        passed.add(key)


def _verify_overlap(op: Op) -> None:
    if isinstance(op, WaitOp):
        require(producer(op.x) and producer(op.x).flag("async_op"), "pir.wait needs a collective that has async_op")
    elif not op.flag("async_op"):
        require(not op.definition.moves_to, f"{op.name} only starts a transfer, so it needs async_op")
    else:
        can_start = op.definition.communicates not in (None, "send", "exchange") and not op.definition.inplace
        require(can_start or op.definition.moves_to, f"{op.name} cannot have async_op")
        wait, *others = users_of(op.results[0]) or [None]
        # A receive has no operand that another job could overwrite, so it may be waited for in a later one.
        is_near = wait and wait.parent is op.parent and (wait.attr("job") == op.attr("job") or not op.operand_values)
        if not isinstance(wait, WaitOp) or others or not is_near:
            raise PirError(f"{op.name} is only started, so just one pir.wait in its job may read its result")
        # An all-reduce works on a copy.
        writers = (
            [] if op.definition.communicates in ("all_reduce", "recv") else buffer_uses(op.operand_values[0]).writers
        )
        between = op.next_op
        while writers and between is not None and between is not wait:
            if between in writers:
                raise PirError(f"{between.name} overwrites what {op.name} is still reading", between, "wait first")
            between = between.next_op


def _verify_attributes(op: Op) -> None:
    definition = op.definition
    for name, (description, expected) in _COMMON.items():
        if name in op.attributes and not isinstance(op.attr(name), expected):
            raise PirError(f"the attribute '{name}' should be {description}")
    require(op.role in ROLES, f"the attribute 'op_role' should be {_COMMON['op_role'][0]}")
    if (definition.declares or definition.publishes) and name_of(op) is None:
        raise PirError(f"{op.name} needs a string attribute '{definition.declares or definition.publishes}'")
    if definition.communicates and not isinstance(op.attr("group"), Group | None):
        raise PirError("the attribute 'group' should be a #dist.group")
    if definition.is_reshard and spec_of(op.results[0]).dist is None:
        raise PirError(f"{op.name} must yield a !dist.tensor")
    if definition.is_step or definition.cuts_mesh or definition.is_tile_cast:
        dists = (spec.dist for spec in specs_in(op.results) if spec and spec.dist)
        require(not any(dist.is_open for dist in dists), f"{op.name} cannot leave an axis open")
    if definition.is_step and (source := spec_of(op.operand_values[0]).dist) and not source.is_open:
        verify_step(definition.short_name, spec_of(op.operand_values[0]), spec_of(op.results[0]))
    if definition.is_known:
        verify_spelling(op)
    if definition.cuts_mesh:
        cut_of(op)
    annotation = op.attr("op_dist_attr")
    if annotation is not None and annotation.is_complete:
        _verify_annotation(op, annotation)


def _verify_annotation(op: Op, annotation: OpDistAttr) -> None:
    sides = (("operand", annotation.operands, op.operand_values), ("result", annotation.results, op.results))
    for side, entries, values in sides:
        specs = specs_in(values)
        # Paddle lists no operand for shard_tensor.
        if len(entries) != len(specs) and (entries or not op.definition.is_reshard):
            raise PirError(f"op_dist_attr places {len(entries)} {side}s, but {op.name} has {len(specs)}")
        for entry, spec in zip(entries, specs):
            if entry is not None and spec is not None:
                entry.for_rank(spec.ndim)
                require(not entry.is_open, "only a type can leave an axis open, and op_dist_attr cannot")


def _verify_structure(op: Op, previous: Op | None) -> None:
    parent = op.parent_op()
    if isinstance(op, ProgramOp) or isinstance(previous, ProgramOp):
        is_listed = (
            isinstance(parent, ModuleOp) and isinstance(op, ProgramOp) and isinstance(previous, ProgramOp | None)
        )
        require(is_listed, "a module holds either one main program or only pir.program ops")
    else:
        is_first = previous is None or (isinstance(previous, StartupOp) and isinstance(op, ScheduleOp))
        if not is_first or not isinstance(parent, ModuleOp | ProgramOp):
            raise PirError(f"{op.name} must come first in its program, with pir.startup before pir.schedule")
    regions = int(op.definition.has_regions)
    if len(op.regions) != regions or any(len(region.blocks) > 1 for region in op.regions) or op.operand_values:
        raise PirError(f"{op.name} takes no operands and holds {regions} block")
    for region in op.regions:
        if not region.blocks:
            region.add_block(Block())
    for name, check in _STRUCTURE[type(op)].items():
        if not check(op.attr(name)):
            raise PirError(f"{op.name} has a missing or malformed attribute '{name}'")
    if len(op.attr("stages", ())) != len(op.attr("order", ())):
        raise PirError("pir.schedule needs one order for each stage")
