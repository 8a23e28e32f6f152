"""What the training passes share: roles, new variables, and ops put beside existing ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from xdsl.ir import Block, SSAValue

from ...analysis.sharding.stages import chunk_of
from ...analysis.training import maker_of
from ...core.diagnostics import PirError
from ...dialects import pir
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import ROLES, Op, is_list, producer, spec_of, users_of
from ...dialects.opdef.values import to_attribute
from ...dialects.pir import CombineOp
from ...dialects.pir.module import (
    MASTER_SUFFIX,
    body_ops,
    extend_startup,
    inputs_of,
    is_variable,
    name_of,
    set_body,
    startup_of,
    startup_setters,
    without_dead_ops,
)
from .meshes import put_on, settle_meshes
from .normal_form import refresh_list_types


def _settle_roles(ops: Sequence[Op]) -> None:
    """No op comes in an earlier phase than its inputs. A constant or a list belongs to its earliest user."""
    phases: dict[Op, int] = {}
    for op in ops:
        phase = 2 if op.definition.is_optimizer else 0 if op.definition.is_plumbing else ROLES.index(op.role)
        for value in inputs_of(op) if phase < 2 else ():
            phase = max(phase, phases.get(producer(value), 0))
        if op.operand_values or op.definition.has_effect:
            phases[op] = phase
    roles = list(map(to_attribute, ROLES))
    for op in reversed(ops):
        if isinstance(op, CombineOp) or not (op in phases or op.definition.declares):
            users = (user for result in op.results for user in users_of(result))
            phases[op] = min((phases.get(user, 0) for user in users), default=ROLES.index(op.role))
        op.attributes["op_role"] = roles[phases.get(op, 0)]


class Editor:
    """A program in normal form, to which a training pass adds ops and variables. `finish` writes it back."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.ops, self.meshes = settle_meshes(block)
        _settle_roles(self.ops)
        self.has_stages = len(set(self.meshes.values())) > 1
        self.startup = Emitter()
        self.removed: set[Op] = set()
        self._declarations = Emitter(op_role="forward")
        self._declared = {(name_of(op), self.meshes.get(op)): op.results[0] for op in self.ops if is_variable(op)}
        self._initialised: set[str] = set()
        self._initial_values = startup_setters(block)
        self._before: dict[Op | None, list[Emitter]] = {}
        self._after: dict[Op, list[Emitter]] = {}
        self._emitters: list[tuple[Emitter, Mesh | None]] = []

    @cached_property
    def position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    def mesh_of(self, value: SSAValue) -> Mesh | None:
        return self.meshes.get(maker_of(value))

    def _emitter(self, place: list[Emitter], like: Op, changes: dict[str, object]) -> Emitter:
        b = Emitter()
        chunk = chunk_of(like)
        job = like.attr("job") if changes.get("op_role", like.role) == like.role else None
        b.like(like, **{"chunk_id": chunk if chunk >= 0 else None, "job": job, **changes})
        place.append(b)
        self._emitters.append((b, self.meshes.get(like)))
        return b

    def before(self, op: Op, like: Op | None = None, **changes: object) -> Emitter:
        """An emitter for ops that run just before `op`, with its mesh and role or those of `like`."""
        return self._emitter(self._before.setdefault(op, []), like or op, changes)

    def after(self, op: Op, **changes: object) -> Emitter:
        return self._emitter(self._after.setdefault(op, []), op, changes)

    def at_end(self, like: Op, **changes: object) -> Emitter:
        return self._emitter(self._before.setdefault(None, []), like, changes)

    def remove(self, op: Op) -> None:
        self.removed.add(op)
        op.discard()

    def variable(self, name: str, spec: Spec, mesh: Mesh | None, initial: float | SSAValue, at: Op) -> SSAValue:
        """Declares a variable once for each mesh. It starts as a constant, or as a copy of a weight."""
        value = self._declared.get((name, mesh))
        if value is not None:
            if spec_of(value).plain is not spec.plain:
                raise PirError(f"the name '{name}' is taken by a variable of type {spec_of(value)}", producer(value))
            return value
        self._declarations.location = self.startup.location = at.location
        op = self._declarations.raw("pd_op.data", [], [spec], {"name": name, "persistable": (True,)})
        if mesh is not None:
            self.meshes[op] = mesh
            put_on([op], mesh if spec.dist is None else None)
        if name not in self._initialised:
            if isinstance(initial, SSAValue):
                first = self.startup.cast(self._initial_value(producer(initial)), dtype=spec.dtype)
            else:
                first = self.startup.constant(initial, spec.dtype, spec.shape)
            self.initialise(name, first)
        return self._declared.setdefault((name, mesh), op.results[0])

    def scalar(self, name: str, dtype: str, mesh: Mesh | None, initial: float, at: Op) -> SSAValue:
        return self.variable(name, Spec((1,), dtype, mesh and TensorDistAttr.replicated(mesh)), mesh, initial, at)

    def initialise(self, name: str, value: SSAValue, is_weight: bool = False) -> None:
        """Sets a variable in startup, in place of whatever set it before."""
        self._initialised.add(name)
        kind, key = ("pir.set_parameter", "parameter_name") if is_weight else ("pir.shadow_output", "output_name")
        if name in self._initial_values:
            self.remove(self._initial_values[name])
        self._initial_values[name] = self.startup.raw(kind, [value], [], {key: name})

    def setter_of(self, name: str) -> Op | None:
        return self._initial_values.get(name)

    def _initial_value(self, weight: Op) -> SSAValue:
        setter = self.setter_of(name_of(weight))
        if setter is not None:
            return setter.operand_values[0]
        attrs = {"parameter_name": name_of(weight)}
        return self.startup.raw("pir.parameter", [], [spec_of(weight.results[0]).plain], attrs).results[0]

    def _spliced(self) -> list[Op]:
        ops, held_back = list(self._declarations.ops), []

        def add(emitters: Sequence[Emitter]) -> None:
            for b in emitters:
                ops.extend(op for op in b.ops if op not in self.removed)

        for op in self.ops:
            # A list's combine and split stay next to their op.
            if isinstance(op, CombineOp):
                held_back.append(op)
            elif not isinstance(op, pir.SplitOp):
                add(self._before.get(op, ()))
                if op not in self.removed:
                    splits = [users_of(result)[0] for result in op.results if is_list(result)]
                    ops += [*held_back, op, *splits]
                    if held_back or splits:
                        refresh_list_types(op)
                held_back = []
                add(self._after.get(op, ()))
        add(self._before.get(None, ()))
        return ops

    def finish(self) -> None:
        for b, mesh in self._emitters if self.has_stages else ():
            put_on(b.ops, mesh)
        set_body(self.block, self._spliced())
        startup = startup_of(self.block)
        if startup is not None and self.startup.ops:
            set_body(startup, without_dead_ops([op for op in body_ops(startup) if op not in self.removed]))
        extend_startup(self.block, self.startup.ops)


def redirect(value: SSAValue, new: SSAValue, users: Callable[[Op], bool]) -> None:
    """Makes the ops for which `users(op)` holds read `new`. A list goes with the op that it is made for."""
    for use in list(value.uses):
        user: Any = use.operation
        owner = users_of(user.results[0])[0] if isinstance(user, CombineOp) and user.results[0].first_use else user
        if new is not value and user is not producer(new) and users(owner):
            user.set_operand(use.index, new)


def master_of(editor: Editor, weight: Op) -> SSAValue:
    spec, name = spec_of(weight.results[0]).with_dtype("float32"), name_of(weight) + MASTER_SUFFIX
    return editor.variable(name, spec, editor.meshes.get(weight), weight.results[0], weight)
