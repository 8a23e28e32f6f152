"""Tells which mesh each op runs on, in a program that is only partly annotated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from xdsl.ir import SSAValue

from ...dialects.dist.mesh import Mesh
from ...dialects.opdef.operation import Op, kind_of, ops_of, spec_of, walk
from ...dialects.pir.module import bodies_of, dist_attr_of, inputs_of, is_variable, meshes_in, specs_in
from ..slots import members_of, written_values
from ..training import maker_of, users_of_op


def stated_mesh(op: Op) -> Mesh | None:
    """The mesh that the op's annotation or result types give. A reshard is on its result's."""
    annotation = dist_attr_of(op)
    if annotation is not None and not op.definition.is_reshard and not op.definition.declares:
        return annotation.mesh
    if not op.definition.spans_meshes:
        for result in op.results:
            kind = kind_of(result)
            spec = next(iter(kind), None) if isinstance(kind, tuple) else kind
            if spec and spec.dist:
                return spec.dist.mesh
    return annotation and annotation.mesh


def tensor_inputs(op: Op) -> list[SSAValue]:
    inputs = inputs_of(op)
    if tuple in map(type, map(spec_of, inputs)):
        inputs = [member for value in inputs for member in members_of(value)]
    return list(filter(spec_of, inputs))


class _Assignment:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = [op for op in walk(ops) if not op.definition.is_plumbing]
        self.meshes = {op: mesh for op in self.ops if (mesh := stated_mesh(op))}
        self.progress: dict[Op, int] = {}

    @cached_property
    def position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @cached_property
    def stage_numbers(self) -> dict[Mesh, int]:
        """By their ranks, as plans number them. A mesh over several stages is none."""
        meshes = dict.fromkeys(self.meshes.values())
        stages = [m for m in meshes if not any(set(other.ranks) < set(m.ranks) for other in meshes)]
        return {mesh: index for index, mesh in enumerate(sorted(stages, key=lambda mesh: min(mesh.ranks)))}

    def note_progress(self, op: Op) -> None:
        """How many stages a forward value has come through. One that returns to an earlier stage has gone round."""
        makers = (maker for maker in map(maker_of, tensor_inputs(op)) if maker and not maker.definition.declares)
        reached = max((self.progress.get(maker, 0) for maker in makers), default=0)
        stage = self.stage_numbers.get(self.meshes[op])
        self.progress[op] = reached if stage is None else reached + (stage - reached) % len(self.stage_numbers)

    def is_first_user(self, op: Op, maker: Op) -> bool:
        others = (user for user in users_of_op(maker) if not (user.regions and user.is_ancestor(op)))
        return all(self.position.get(user, len(self.ops)) >= self.position[op] for user in others)

    def from_inputs(self, op: Op) -> Mesh | None:
        makers = [maker for maker in map(maker_of, tensor_inputs(op)) if maker in self.meshes]
        found = list(dict.fromkeys(self.meshes[maker] for maker in makers))
        if len(found) < 2:
            return found[0] if found else None
        if op.definition.spans_meshes:
            return Mesh.union(found)
        written = set(map(maker_of, written_values(op)))
        smallest = min(len(mesh.ranks) for mesh in found)

        def claim(maker: Op) -> tuple[int, ...]:
            # A gradient op runs where its forward op did, and a forward op in the later of its operands' stages.
            is_activation = op.role == "backward" and maker.role == "forward" and bool(maker.operand_values)
            is_stage = len(self.meshes[maker].ranks) == smallest
            # A weight draws its first user to its stage. A tied one is sent to its later users.
            draws = is_variable(maker) and is_stage and self.is_first_user(op, maker)
            progress = self.progress.get(maker, 0) if op.role == "forward" else 0
            return (
                maker in written,
                draws,
                is_activation,
                is_stage,
                not is_variable(maker),
                progress,
                self.position[maker],
            )

        return self.meshes[max(makers, key=claim)]

    def from_users(self, op: Op) -> Mesh | None:
        users = [user for user in users_of_op(op) if user in self.meshes]
        return self.meshes[min(users, key=self.position.__getitem__)] if users else None

    def fill_region(self, op: Op) -> None:
        """Where only the `if` or `while` itself names a mesh, that holds for its body."""
        inner = [one for one in walk([op]) if not one.definition.is_plumbing]
        if op in self.meshes and {self.meshes.get(one, self.meshes[op]) for one in inner} == {self.meshes[op]}:
            self.meshes.update(dict.fromkeys(inner, self.meshes[op]))

    def span_region(self, op: Op) -> None:
        """All ranks that have a part in the body take the branch."""
        ends = [end for body in bodies_of(op) for end in ops_of(body) if end.definition.is_terminator]
        inner = [one for body in bodies_of(op) for one in ops_of(body) if one in self.meshes and one not in ends]
        typed = [spec.dist.mesh for spec in specs_in(op.results) if spec and spec.dist]
        meshes = list(dict.fromkeys([*map(self.meshes.__getitem__, inner), *typed])) or [self.meshes[op]]
        self.meshes.update(dict.fromkeys([op, *ends], Mesh.union(meshes) if meshes[1:] else meshes[0]))


def assign_meshes(ops: Sequence[Op]) -> dict[Op, Mesh]:
    """Empty for a single-device program. The program's lists must be in normal form."""
    state = _Assignment(ops)
    branching = [op for op in state.ops if op.regions]
    if not state.meshes or (len(state.meshes) == len(state.ops) and not branching):
        return state.meshes
    known = list(dict.fromkeys(state.meshes.values()))
    if len(known) == 1 and set(meshes_in(ops)) <= set(known):
        return dict.fromkeys(state.ops, known[0])
    for op in branching:
        state.fill_region(op)
    # A value that only constants and unplaced inputs feed must not draw its later users to its first user's mesh.
    unplaced = [op for op in state.ops if op not in state.meshes]
    for op in state.ops:
        if op not in state.meshes and (mesh := state.from_inputs(op)):
            state.meshes[op] = mesh
        if op in state.meshes and op.role == "forward":
            state.note_progress(op)
    for op in reversed(unplaced):
        if op not in state.meshes and (mesh := state.from_users(op)):
            state.meshes[op] = mesh
    for op in unplaced:
        if op not in state.meshes:
            state.meshes[op] = state.from_inputs(op) or known[0]
    for op in reversed(branching):
        state.span_region(op)
    return state.meshes
