"""Turns an exported graph into a program, with its weights."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._subclasses import FakeTensor
from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, require, warn
from ...dialects.dist.tensors import LOW
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, producer, spec_of, users_of
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import extend_startup, is_variable, is_weight, name_of, new_module, without_dead_ops
from ...dialects.pir.verify import verify_module
from ..stored_forms import as_attribute, whole_piece
from .autograd import INCOMING_GRADIENT, refuse_hooks
from .calling import Calling
from .changing import Changing
from .complex import from_pairs
from .graph import Graph, position
from .guards import Guards
from .holding import HeldTensor, held_by, refuse_shared_memory, stand_ins, swapped
from .nesting import flattened
from .numbers import FEED_PREFIX, Dependence
from .plans import own_styles
from .sizes import TracedSizes, Varying, input_tensors
from .stored import stored_forms, without_adapter
from .tracing import Outputs, exported
from .wide_weights import with_wide_weights

# A constant of up to so many elements is written into the startup program.
_LARGEST_CONSTANT = 1 << 17


class Imported(NamedTuple):
    module: ModuleOp
    # The variables that have values. They are the model's own tensors, where it holds them.
    tensors: dict[str, Tensor]
    dependence: Dependence
    # The sizes at which the model's code takes the way that the program has.
    guards: Guards
    sizes: TracedSizes


def as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
    return np.array(tensor.numpy())


def _refuse_incoming_gradients(graph: Graph, live: set[Op]) -> None:
    for node, term in graph.values.items():
        if node.target is INCOMING_GRADIENT and term.value.owner in live:
            raise PirError("the backward of this Function is not linear in the gradient that it gets", position(node))


def _with_buffers_in_their_layers(ops: list[Op], copies: Sequence[Op], writes: Sequence[Sequence[Op]]) -> list[Op]:
    """Export reads a changing buffer first and writes it last, which would be in different stages of a pipeline."""
    place: dict[Op, float] = {op: index for index, op in enumerate(ops)}
    for write in writes:
        maker = producer(write[0].operand_values[0])
        for step, op in enumerate(write, 1):
            place[op] = place[maker] + step / 10 if maker.operand_values and maker not in copies else place[op]
            op.set_attr("struct_name", maker.attr("struct_name"))
    for copy in (copy for copy in copies if copy in place):
        first = min(
            (*users_of(copy.results[0]), *users_of(copy.operand_values[0])),
            key=lambda op: math.inf if op is copy else place[op],
        )
        place[copy] = place[first] - 0.01
        copy.set_attr("struct_name", first.attr("struct_name"))
    return sorted(ops, key=place.__getitem__)


def _note_other_names(ops: Sequence[Op], model: Any, held: Sequence[HeldTensor]) -> None:
    """Tied weights have several names, and a checkpoint may hold a weight in another form."""
    names, forms = dict[int, list[str]](), stored_forms(model)
    for one in held:
        names.setdefault(id(one.tensor), []).append(one.name)
    by_first = {own[0]: own for own in names.values()}
    for op in (op for op in ops if is_variable(op) and name_of(op) in by_first):
        own, shape = by_first[name_of(op)], spec_of(op.results[0]).shape
        ways = [forms[name] for name in own if name in forms]
        renamed = [way[0].key for way in ways if len(way) == 1 and way[0] == whole_piece(way[0].key, shape)]
        aliases = [
            name for name in dict.fromkeys([*own, *renamed]) if name != without_adapter(own[0]) and name != own[0]
        ]
        op.set_attr("aliases", aliases or None)
        op.set_attr("stored_as", as_attribute(*ways) if ways and not renamed else None)


def _startup(ops: Sequence[Op], tensors: Mapping[str, Tensor]) -> list[Op]:
    """No checkpoint holds a constant."""
    b = Emitter()
    for op in (op for op in ops if op.flag("is_constant") and name_of(op) in tensors):
        spec = spec_of(op.results[0])
        if 0 < spec.size <= _LARGEST_CONSTANT:
            value = b.assign_value(
                values=tensors[name_of(op)].flatten().tolist(), shape=list(spec.shape), dtype=spec.dtype
            )
            b.raw("pir.shadow_output", [value], [], {"output_name": name_of(op)})
    return b.ops


class _Reader:
    def __init__(
        self,
        program: Any,
        held: Sequence[HeldTensor],
        traced: Mapping[int, Tensor],
        live: Collection[str],
        sizes: TracedSizes,
    ) -> None:
        """The values of the `live` tensors are not known before a step."""
        self.program = program
        self.held = {one.name: one for one in held}
        self.traced = traced
        self.live = live
        self.graph = Graph(sizes)
        self.nodes = {node.name: node for node in program.graph.nodes}
        self.first_names = {id(one.tensor): one.name for one in reversed(held)}
        self.has_loop = any(str(node.target) == "while_loop" for node in self.nodes.values())
        self.declared: dict[str, Term] = {}
        self.by_target: dict[str, Term] = {}
        self.tensors: dict[str, Tensor] = {}
        self.copies: list[Op] = []

    def variable(self, target: str, kind: str) -> Any:
        own = self.held.get(target.removeprefix("model."))
        tensor = self.traced.get(id(own.tensor), own.tensor) if own else self.program.constants[target]
        is_live = own is not None and self.first_names[id(own.tensor)] in self.live
        has_values = not (tensor.is_meta or isinstance(tensor, FakeTensor) or is_live)
        if self.has_loop and kind == "CONSTANT_TENSOR" and tensor.numel() == 1 and has_values:
            # A loop's count must be known for its gradient.
            return self.graph.number(tensor)
        name = self.first_names[id(own.tensor)] if own else target.removeprefix("model.")
        is_changed = target in self.program.graph_signature.buffers_to_mutate.values()
        is_paired = tensor.is_complex() and kind != "PARAMETER" and not is_changed
        if name not in self.declared:
            real = torch.view_as_real(tensor.resolve_conj()) if is_paired else tensor
            self.declared[name] = self.graph.declare(name, real, kind)
            is_constant = not (is_changed or (own and own.is_saved))
            producer(self.declared[name].value).set_attr("is_constant", is_constant or None)
            if has_values or (own and not own.tensor.is_meta and not is_live):
                self.tensors[name] = real if has_values or own is None else own.tensor
        term = self.by_target[target] = self.declared[name]
        if is_changed:
            # A copy, since gradients may need the old value.
            term = term.assign()
            self.copies.append(producer(term.value))
        return from_pairs(term) if is_paired else term

    def ops(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[Op]:
        graph, signature, keys, names = self.graph, self.program.graph_signature, iter(inputs), iter(outputs)
        for entry in signature.input_specs:
            node, kind = self.nodes[entry.arg.name], entry.kind.name
            require(
                kind != "TOKEN", "the model calls an op with a side effect, such as a print or a check of its result"
            )
            is_fed = kind == "USER_INPUT"
            graph.values[node] = (
                graph.declare(next(keys), node.meta["val"], kind) if is_fed else self.variable(entry.target, kind)
            )
        graph.convert_all(self.program.graph)
        graph.b.common, writes = {}, list[list[Op]]()
        for entry in signature.output_specs:
            result = graph.values[self.nodes[entry.arg.name]]
            if entry.kind.name == "USER_OUTPUT":
                name = next(names)
                require(isinstance(result, Term), f"the output '{name}' is complex, or its size depends on the data")
                graph.b.raw("pir.shadow_output", [result.value], [], {"output_name": name})
            elif entry.kind.name != "USER_INPUT_MUTATION":
                require(entry.kind.name == "BUFFER_MUTATION", f"the model's forward changes '{entry.target}'")
                result.detached().assign_out_(self.by_target[entry.target])
                writes.append(graph.b.ops[-2:])
        ops = without_dead_ops(graph.b.ops)
        _refuse_incoming_gradients(graph, set(ops))
        return _with_buffers_in_their_layers(ops, self.copies, writes)


def _note_weights(
    ops: list[Op], model: Any, dtype: torch.dtype | None, trained: Collection[str] | None, has_masters: bool
) -> list[Op]:
    """Says of each weight whether it is trained, in which type it is stored, and how the model would have it split."""
    weights = dict(model.named_parameters())
    styles = own_styles(model)
    declarations = [op for op in ops if is_weight(op)]
    for op in declarations:
        op.set_attr("tp_style", styles.get(name_of(op)))
        if trained is not None:
            op.set_attr("trainable", (name_of(op) in trained,))
    if dtype is None or dtype.itemsize != 2:
        return ops

    def has_master(op: Op) -> bool:
        return has_masters and op.flag("trainable")

    ops = with_wide_weights(ops, lambda op: has_master(op) or weights[name_of(op)].dtype != dtype)
    for op in declarations:
        is_narrowed = spec_of(op.results[0]).dtype in LOW and weights[name_of(op)].dtype != dtype
        if is_narrowed and not has_master(op):
            op.set_attr("in_float32", True)
    return without_dead_ops(ops)


def _without_unread_inputs(ops: list[Op], warns: bool) -> list[Op]:
    """Weights stay, and so do the tensors of the batch."""
    kept: list[Op] = []
    for op in ops:
        if op.definition.declares and not is_weight(op) and op.results[0].first_use is None:
            if is_variable(op) or name_of(op).startswith(FEED_PREFIX):
                continue
            if warns:
                warn(f"the model does not read '{name_of(op)}'")
        kept.append(op)
    return kept


def read_model(
    model: Any,
    batch: Mapping[str, Any],
    outputs: Outputs = (),
    dtype: torch.dtype | None = None,
    trained: Collection[str] | None = None,
    loads: bool = True,
    changing: Changing | None = None,
    varying: Varying | None = None,
    has_masters: bool = True,
) -> Imported:
    """Traces the model on a batch of these shapes.

    `dtype` is that of the arithmetic, and `trained` names the weights that get gradients. By default both are as the
    model has them. A program that never `loads` a checkpoint need not know how those hold its weights. The
    `varying` dimensions become symbols. Without `has_masters`, a trained weight is stored in the model's own type.
    """
    changing = changing or Changing()
    varying = varying or {}
    dims = [dim for own in varying.values() for dim in own]
    refuse_hooks(model, has_autograd=isinstance(outputs, Calling))
    refuse_shared_memory(model)
    held = held_by(model)
    traced = stand_ins(model, held, dtype)
    with swapped(held, traced):
        trace = exported(model, flattened(batch), outputs, dtype, changing, dims)
    sizes = TracedSizes(input_tensors(trace.program, trace.inputs), varying)
    reader = _Reader(trace.program, held, traced, changing.tensors, sizes)
    ops = reader.ops(trace.inputs, trace.outputs)
    ops = _note_weights(ops, model, dtype, trained, has_masters)
    if isinstance(outputs, Calling):
        for op in ops:
            if op.definition.declares and not is_variable(op) and name_of(op) in outputs.differentiable:
                op.set_attr("stop_gradient", (False,))
    # The Trainer hands every model arguments that few of them read.
    ops = _without_unread_inputs(ops, warns=not isinstance(outputs, Calling))
    declared = {name_of(op) for op in ops if is_variable(op)}
    tensors = {name: tensor for name, tensor in reader.tensors.items() if name in declared}
    if loads:
        _note_other_names(ops, model, held)
    module = new_module(ops)
    extend_startup(module.body.block, _startup(ops, tensors))
    verify_module(module)
    return Imported(module, tensors, trace.dependence, Guards.of(trace.program, trace.inputs, dims), sizes)
