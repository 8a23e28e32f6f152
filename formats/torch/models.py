"""Turns an exported graph into a program, with its weights."""

from __future__ import annotations

import inspect
import operator
import re
import warnings
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError, Position, counted, require, tally
from ...dialects.dist.tensors import Spec, dtype_named
from ...dialects.opdef.classes import as_attributes
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import location
from ...dialects.opdef.terms import Term
from ...dialects.opdef.values import to_attribute
from ...dialects.pir.module import is_variable, is_weight, name_of, new_module, without_dead_ops
from ...dialects.pir.verify import verify_module
from . import elementwise, layers, movement
from .experts import experts_kept_whole
from .table import CONVERTERS, Out

__all__ = ["elementwise", "layers", "movement", "read_model"]

# PyTorch decomposes all other ops into its core set.
_KEPT_WHOLE = (
    *("linear", "matmul", "baddbmm", "scaled_dot_product_attention", "layer_norm", "cross_entropy_loss", "dropout"),
    *("rms_norm", "silu", "softplus", "hardswish", "tril", "triu", "all", "detach", "adaptive_avg_pool1d"),
)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise PirError("this needs PyTorch", hint="install the extra: pip install '.[torch]'") from None
    return torch


def _spec(tensor: Any) -> Spec:
    require(all(isinstance(size, int) for size in tensor.shape), "its size depends on the data")
    return Spec(tuple(tensor.shape), dtype_named(str(tensor.dtype).removeprefix("torch.")))


def _as_array(tensor: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if _spec(tensor).dtype == "bfloat16":
        return tensor.view(_import_torch().int16).numpy().view(ml_dtypes.bfloat16).copy()
    return np.array(tensor.numpy())


def _position(node: Any) -> Position | None:
    """The innermost line that is the model's own, rather than PyTorch's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame[0])] or frames
    return Position(own[-1][0], int(own[-1][1]), 1) if own else None


def _layer(node: Any) -> str:
    """`model.layers.0.mlp` becomes `/model/layers_0/mlp/`."""
    stack = node.meta.get("nn_module_stack", {}).values()
    paths = [path.removeprefix("model.") for path, _ in stack if path.startswith("model.")]
    return "/" + "".join(f"{part}/" for part in re.sub(r"\.(\d+)", r"_\1", paths[-1]).split(".")) if paths else "/"


class _Graph:
    def __init__(self) -> None:
        self.b, self.values = Emitter(), dict[Any, Any]()
        self.missing: dict[str, list[Position | None]] = {}

    def declare(self, name: str, tensor: Any, kind: str) -> Term:
        if kind == "PARAMETER":
            attrs = {"parameter_name": name, "trainable": (bool(tensor.requires_grad),)}
            return Term(self.b, self.b.raw("pir.parameter", [], [_spec(tensor)], attrs).results[0])
        attrs = {"name": name, "persistable": None if kind == "USER_INPUT" else (True,)}
        return Term(self.b, self.b.raw("pd_op.data", [], [_spec(tensor)], attrs).results[0])

    def convert(self, node: Any) -> None:
        at, expected = _position(node), node.meta.get("val")
        self.b.common = as_attributes({"struct_name": _layer(node)})
        self.b.location = location(to_attribute(at.file), at.line, 1) if at else self.b.location
        label = str(node.target)
        if expected is None and not node.users:
            # An assertion.
            return
        try:
            self.values[node] = self.result_of(node, expected)
        except PirError as error:
            self.missing.setdefault(f"{label}: {error.message}", []).append(at)
            self.values[node] = None
        except _Lost:
            self.values[node] = None
        if self.values[node] is None:
            self.values[node] = self.stand_in(expected)

    def stand_in(self, expected: Any) -> Any:
        """Lets the ops after a missing one be tried too."""
        if isinstance(expected, tuple | list):
            return list(map(self.stand_in, expected))
        is_static = hasattr(expected, "shape") and all(isinstance(size, int) for size in expected.shape)
        return Out(self.b, _spec(expected)).filled(0) if is_static else None

    def value_of(self, node: Any) -> Any:
        if self.values.get(node) is None:
            raise _Lost
        return self.values[node]

    def result_of(self, node: Any, expected: Any) -> Any:
        args, kwargs = _import_torch().fx.node.map_arg((node.args, node.kwargs), self.value_of)
        if node.target is operator.getitem:
            result = args[0][args[1]] if args[1] < len(args[0]) else None
            require(result or not node.users, f"result {args[1]} of {node.args[0].target} is not supported")
            return result and self.fitted(result, expected)
        name = str(node.target).partition(".")[2]
        converter = CONVERTERS.get(name) or CONVERTERS.get(name.partition(".")[0])
        if converter is None or not hasattr(node.target, "_schema"):
            raise PirError("there is no such op here")
        named = node.target._schema.arguments[len(args) :]
        arguments = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in named)]
        parameters = inspect.signature(converter).parameters.values()
        if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
            arguments = arguments[: len(parameters) - 1]
        is_list = isinstance(expected, tuple | list)
        result = converter(Out(self.b, _spec(expected[0] if is_list else expected)), *arguments)
        return result if is_list else self.fitted(result, expected)

    @staticmethod
    def fitted(result: Term, expected: Any) -> Term:
        spec = _spec(expected)
        require(result.shape == spec.shape, f"it would yield {result.spec} instead of {spec}")
        return result.to(spec.dtype)

    def refuse_missing(self) -> None:
        count = counted(len(self.missing), "op")
        require(not self.missing, f"the model uses {count} that cannot be imported:{tally(self.missing)}")


class _Lost(Exception):
    """An operand has no static size. The op that made it has been reported."""


def _exported(model: Any, batch: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The graph of a module that returns only tensors, and their names."""
    torch, names = _import_torch(), list[str]()

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, **tensors: Any) -> Any:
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
    table = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        packet = getattr(torch.ops.aten, name)
        for overload in packet.overloads():
            table.pop(getattr(packet, overload), None)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), experts_kept_whole(torch, model):
            return torch.export.export(Wrapper(), (), tensors, strict=False).run_decompositions(table), names
    except Exception as error:
        raise PirError(f"torch.export cannot trace the model: {str(error).strip()[:2000]}") from error


def read_model(model: Any, batch: Mapping[str, Any]) -> tuple[ModuleOp, dict[str, NDArray[Any]]]:
    """The program, and the values of its weights and buffers."""
    program, names = _exported(model, batch)
    graph, signature, nodes = _Graph(), program.graph_signature, {node.name: node for node in program.graph.nodes}
    held = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    first_names = {id(tensor): name for name, tensor in reversed(held.items())}
    keys = iter(key for key, value in batch.items() if _import_torch().is_tensor(value))
    declared: dict[str, Term] = {}
    by_target: dict[str, Term] = {}
    weights: dict[str, NDArray[Any]] = {}
    for entry in signature.input_specs:
        node, kind = nodes[entry.arg.name], entry.kind.name
        if kind == "USER_INPUT":
            graph.values[node] = graph.declare(next(keys), node.meta["val"], kind)
            continue
        path = entry.target.removeprefix("model.")
        tensor = held[path] if path in held else program.constants[entry.target]
        name = first_names.get(id(tensor), path)
        if name not in declared:
            declared[name] = graph.declare(name, tensor, kind)
            weights |= {} if tensor.is_meta else {name: _as_array(tensor)}
        graph.values[node] = by_target[entry.target] = declared[name]
    for node in program.graph.nodes:
        if node.op == "call_function":
            graph.convert(node)
    graph.refuse_missing()
    graph.b.common, outputs = {}, iter(names)
    for entry in signature.output_specs:
        result = graph.values[nodes[entry.arg.name]]
        if entry.kind.name == "USER_OUTPUT":
            graph.b.raw("pir.shadow_output", [result.value], [], {"output_name": next(outputs)})
        elif entry.kind.name != "USER_INPUT_MUTATION":
            require(entry.kind.name == "BUFFER_MUTATION", f"the model's forward changes '{entry.target}'")
            result.detached().assign_out_(by_target[entry.target])
    ops = without_dead_ops(graph.b.ops)
    unused = {op for op in ops if is_variable(op) and not is_weight(op) and op.results[0].first_use is None}
    module = new_module([op for op in ops if op not in unused])
    for op in unused:
        weights.pop(name_of(op), None)
    verify_module(module)
    return module, weights
