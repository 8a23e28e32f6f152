"""Turns an exported graph into a program, with its weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, require
from ...dialects.opdef.operation import Op
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import is_variable, is_weight, name_of, new_module, without_dead_ops
from ...dialects.pir.verify import verify_module
from .complex import from_pairs
from .decompositions import decomposition_table
from .experts import experts_kept_whole
from .graph import Graph, position


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise PirError("this needs PyTorch", hint="install the extra: pip install '.[torch]'") from None
    return torch


def _as_array(tensor: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.dtype == _import_torch().bfloat16:
        return tensor.view(_import_torch().int16).numpy().view(ml_dtypes.bfloat16).copy()
    return np.array(tensor.numpy())


@contextmanager
def _assignments_kept(model: Any) -> Iterator[None]:
    """Export sees a buffer change only in place, so `self.buffer = new` becomes a last `copy_`."""
    before = [(layer, name, old) for layer in model.modules() for name, old in layer.named_buffers(recurse=False)]
    yield
    updates = []
    for layer, name, old in before:
        if (new := getattr(layer, name)) is not old:
            setattr(layer, name, old)
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise PirError(f"{type(layer).__name__} gives its buffer '{name}' another shape or dtype")
            updates.append((old, new.detach().clone()))
    for old, new in updates:
        old.copy_(new)


def _refuse_nested_data(torch: Any, batch: Mapping[str, Any]) -> None:
    for key, value in batch.items():
        arrays = (isinstance(leaf, torch.Tensor | np.ndarray) for leaf in torch.utils._pytree.tree_leaves(value))
        if not torch.is_tensor(value) and any(arrays):
            hint = "wrap the model in one that takes each tensor as an argument"
            raise PirError(f"'{key}' holds data but is no tensor, so it would become a constant", hint=hint)


def _exported(model: Any, batch: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The graph of a module that returns only tensors, and their names."""
    torch, names = _import_torch(), list[str]()
    from .autograd import autograd_kept, refuse_hooks

    refuse_hooks(model)
    _refuse_nested_data(torch, batch)

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, **tensors: Any) -> Any:
            with _assignments_kept(self.model), autograd_kept():
                result = self.model(**{**batch, **tensors})
            loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
            if torch.is_tensor(loss) and getattr(loss, "ndim", None) == 0:
                found = {"loss": loss}
            elif isinstance(result, Mapping):
                found = {key: value for key, value in result.items() if torch.is_tensor(value)}
            else:
                leaves = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(result))
                found = {f"out{index or ''}": leaf for index, leaf in enumerate(leaves)}
            names[:] = found
            return tuple(found.values())

    # Copies, since export takes two arguments that are one tensor for one input.
    tensors = {key: value.clone() for key, value in batch.items() if torch.is_tensor(value)}
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), experts_kept_whole(torch, model):
            with torch.enable_grad():
                program = torch.export.export(Wrapper(), (), tensors, strict=False)
            return program.run_decompositions(decomposition_table(torch)), names
    except PirError:
        raise
    except Exception as error:
        raise PirError(f"torch.export cannot trace the model: {str(error).strip()[:2000]}") from error


def _refuse_incoming_gradients(graph: Graph, live: set[Op]) -> None:
    from .autograd import INCOMING_GRADIENT

    for node, term in graph.values.items():
        if node.target is INCOMING_GRADIENT and term.value.owner in live:
            raise PirError("the backward of this Function is not linear in the gradient that it gets", position(node))


def read_model(model: Any, batch: Mapping[str, Any]) -> tuple[ModuleOp, dict[str, NDArray[Any]]]:
    """The program, and the values of its weights and buffers."""
    program, names = _exported(model, batch)
    graph, signature, nodes = Graph(), program.graph_signature, {node.name: node for node in program.graph.nodes}
    held = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    first_names = {id(tensor): name for name, tensor in reversed(held.items())}
    keys = iter(key for key, value in batch.items() if _import_torch().is_tensor(value))
    declared: dict[str, Term] = {}
    by_target: dict[str, Term] = {}
    weights: dict[str, NDArray[Any]] = {}
    has_loop = any(str(node.target) == "while_loop" for node in nodes.values())
    for entry in signature.input_specs:
        node, kind = nodes[entry.arg.name], entry.kind.name
        if kind == "USER_INPUT":
            graph.values[node] = graph.declare(next(keys), node.meta["val"], kind)
            continue
        path = entry.target.removeprefix("model.")
        tensor = held[path] if path in held else program.constants[entry.target]
        if has_loop and kind == "CONSTANT_TENSOR" and tensor.numel() == 1 and not tensor.is_meta:
            # A loop's count must be known for its gradient.
            graph.values[node] = graph.number(tensor)
            continue
        name = first_names.get(id(tensor), path)
        is_changed = entry.target in signature.buffers_to_mutate.values()
        is_paired = tensor.is_complex() and kind != "PARAMETER" and not is_changed
        if name not in declared:
            real = _import_torch().view_as_real(tensor.resolve_conj()) if is_paired else tensor
            declared[name] = graph.declare(name, real, kind)
            weights |= {} if tensor.is_meta else {name: _as_array(real)}
        term = by_target[entry.target] = declared[name]
        # A copy, since gradients may need the old value.
        graph.values[node] = from_pairs(term) if is_paired else term.assign() if is_changed else term
    graph.convert_all(program.graph)
    graph.b.common, outputs = {}, iter(names)
    for entry in signature.output_specs:
        result = graph.values[nodes[entry.arg.name]]
        if entry.kind.name == "USER_OUTPUT":
            name = next(outputs)
            require(isinstance(result, Term), f"the output '{name}' is complex, or its size depends on the data")
            graph.b.raw("pir.shadow_output", [result.value], [], {"output_name": name})
        elif entry.kind.name != "USER_INPUT_MUTATION":
            require(entry.kind.name == "BUFFER_MUTATION", f"the model's forward changes '{entry.target}'")
            result.detached().assign_out_(by_target[entry.target])
    ops = without_dead_ops(graph.b.ops)
    _refuse_incoming_gradients(graph, set(ops))
    unused = {op for op in ops if is_variable(op) and not is_weight(op) and op.results[0].first_use is None}
    module = new_module([op for op in ops if op not in unused])
    for op in unused:
        weights.pop(name_of(op), None)
    verify_module(module)
    return module, weights
