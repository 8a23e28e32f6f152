"""Converts the nodes of an exported graph, and collects those that it cannot."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...core.diagnostics import PirError, Position, counted, require, tally
from ...core.sizes import Size, example
from ...dialects.dist.tensors import Spec, dtype_named
from ...dialects.opdef.classes import as_attributes
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import location
from ...dialects.opdef.terms import Term
from ...dialects.opdef.values import to_attribute
from ..frames import last_frame
from . import elementwise, images, layers, losses, movement, random, reductions
from .complex import Complex, with_complex_operands
from .control_flow import CONTROL_FLOW
from .selection import Selection, from_selection, selection
from .sizes import TracedSizes
from .table import CONVERTERS, Out

__all__ = ["Graph", "elementwise", "images", "layers", "losses", "movement", "position", "random", "reductions"]


def _dtype(tensor: Any) -> str:
    """Of one part, for a complex tensor."""
    return dtype_named(str(tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype).removeprefix("torch."))


def position(node: Any) -> Position | None:
    """The model's own line, unless it is made of PyTorch's layers alone."""
    trace = node.meta.get("stack_trace") or ""
    return last_frame(trace, outside="torch") or last_frame(trace)


def _layer(node: Any) -> str:
    """`model.layers.0.mlp` becomes `/model/layers_0/mlp/`."""
    stack = node.meta.get("nn_module_stack", {}).values()
    paths = [path.removeprefix("model.") for path, _ in stack if path.startswith("model.")]
    return "/" + "".join(f"{part}/" for part in re.sub(r"\.(\d+)", r"_\1", paths[-1]).split(".")) if paths else "/"


def _called(converter: Callable[..., Any], *args: Any) -> Any:
    """With as many of `args` as it takes."""
    parameters = inspect.signature(converter).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return converter(*(args if takes_all else args[: len(parameters)]))


class Graph:
    def __init__(self, sizes: TracedSizes) -> None:
        self.b = Emitter()
        self.sizes = sizes
        self.values: dict[Any, Any] = {}
        self.missing: dict[str, list[Position | None]] = {}

    def _has_known_shape(self, tensor: Any) -> bool:
        return hasattr(tensor, "shape") and all(map(self.sizes.follows_from_shapes, tensor.shape))

    def _spec(self, tensor: Any) -> Spec:
        require(hasattr(tensor, "shape"), "it turns data into a Python number")
        require(self._has_known_shape(tensor), "its size depends on the data")
        return Spec(tuple(map(self.sizes.of, tensor.shape)), _dtype(tensor))

    def _is_number(self, node: Any) -> bool:
        """Whether it is arithmetic on sizes, of which the trace has the whole formula."""
        return self.sizes.follows_from_shapes(node.meta.get("val"))

    def declare(self, name: str, tensor: Any, kind: str) -> Term:
        require(not tensor.is_complex(), f"'{name}' is complex, which only a constant buffer may be")
        if kind == "PARAMETER":
            attrs = {"parameter_name": name, "trainable": (bool(tensor.requires_grad),)}
            return Term(self.b, self.b.raw("pir.parameter", [], [self._spec(tensor)], attrs).results[0])
        attrs = {"name": name, "persistable": None if kind == "USER_INPUT" else (True,)}
        return Term(self.b, self.b.raw("pd_op.data", [], [self._spec(tensor)], attrs).results[0])

    def number(self, tensor: Any) -> Term:
        return Out(self.b, self._spec(tensor)).filled(tensor.item())

    def convert_all(self, graph: Any) -> None:
        self._convert_needed(graph)
        count = counted(len(self.missing), "op")
        require(not self.missing, f"the model uses {count} that cannot be imported:{tally(self.missing)}")

    def _convert_needed(self, graph: Any) -> None:
        """Leaves out what no output needs, such as assertions."""
        needed = {graph.output_node()}
        for node in reversed(graph.nodes):
            if node in needed and not self._is_number(node):
                needed.update(node.all_input_nodes)
        for node in graph.nodes:
            if node in needed and node.op == "call_function":
                self.convert(node)
            elif node.op == "get_attr":
                self.values[node] = operator.attrgetter(node.target)(graph.owning_module)

    def _call(self, module: Any, arguments: Sequence[Any]) -> list[Term]:
        self.values.update(zip(module.graph.find_nodes(op="placeholder"), arguments))
        self._convert_needed(module.graph)
        (returned,) = self.resolved(module.graph.output_node().args)
        results = returned if isinstance(returned, list) else [returned]
        require(all(isinstance(result, Term) for result in results), "a branch or a body yields what is no real tensor")
        return results

    def convert(self, node: Any) -> None:
        at, expected = position(node), node.meta.get("val")
        self.b.common = as_attributes(
            {"struct_name": _layer(node), "in_float32": node.meta.get("custom", {}).get("in_float32")}
        )
        self.b.location = location(to_attribute(at.file), at.line, 1) if at else self.b.location
        label = str(node.target)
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
        zeros = Out(self.b, self._spec(expected)).filled(0) if self._has_known_shape(expected) else None
        return Complex(zeros, zeros) if zeros and expected.is_complex() else zeros

    def value_of(self, node: Any) -> Any:
        if self.values.get(node) is None:
            raise _Lost
        return self.values[node]

    def resolved(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self.resolved, argument))
        return self.value_of(argument) if hasattr(argument, "all_input_nodes") else argument

    def result_of(self, node: Any, expected: Any) -> Any:
        if self._is_number(node) and isinstance(expected, torch.SymFloat):
            return self.sizes.as_tensor(self.b, expected)
        if self._is_number(node):
            return self.sizes.of(expected)
        if node.target is operator.getitem:
            results, index = self.resolved(node.args)
            result = results[index] if index < len(results) else None
            require(
                self._has_known_shape(expected),
                f"a result of {node.args[0].target} has a size that depends on the data",
            )
            require(result, f"result {index} of {node.args[0].target} is not supported")
            return self.fitted(result, expected)
        if any(x.op == "get_attr" for x in node.all_input_nodes):
            require(
                str(node.target) in CONTROL_FLOW, f"of control flow, only {' and '.join(CONTROL_FLOW)} are supported"
            )
            return CONTROL_FLOW[str(node.target)](self.b, self._call, *self.resolved(node.args))
        args, overload = self.resolved(node.args), str(node.target).removeprefix("aten.").removeprefix("prims.")
        overload = overload.replace(".", "::", 1) if overload == str(node.target) else overload
        require(hasattr(node.target, "_schema"), "there is no such op here")
        named = node.target._schema.arguments[len(args) :]
        args += self.resolved([node.kwargs.get(argument.name, argument.default_value) for argument in named])
        for index, argument in enumerate(node.target._schema.arguments):
            if isinstance(args[index], Size) and isinstance(argument.type, torch.TensorType | torch.NumberType):
                args[index] = Term(self.b, self.b.constant(args[index], "int64"))
        name, is_list = overload.partition(".")[0], isinstance(expected, tuple | list)
        converter = CONVERTERS.get(overload) or CONVERTERS.get(name)
        convert = converter and partial(_called, converter)
        operands = [self.values[operand] for operand in node.all_input_nodes]
        if any(isinstance(x, Complex) for x in operands):
            require(not is_list, "it is not supported on complex tensors")
            result = with_complex_operands(name, convert, Out(self.b, self._spec(expected)), args)
        elif any(isinstance(x, Selection) for x in operands):
            require(hasattr(expected, "dtype"), "it reads the size of what a mask selects")
            result = from_selection(name, _dtype(expected), args)
        elif not (result := selection(name, args)):
            if convert is None:
                raise PirError("there is no such op here")
            out = Out(self.b, self._spec(expected[0] if is_list else expected))
            # No converter has to mind an empty result.
            is_empty = out.spec.size == 0 and not (is_list and any(self._spec(one).size != 0 for one in expected))
            result = self.stand_in(expected) if is_empty else convert(out, *args)
        return result if is_list or isinstance(result, Selection) else self.fitted(result, expected)

    def fitted(self, result: Any, expected: Any) -> Any:
        require(isinstance(result, Complex) == expected.is_complex(), "it is not supported on complex tensors")
        spec = self._spec(expected)
        parts = result if isinstance(result, Complex) else [result]
        # PyTorch may write a size with quotients otherwise than we do.
        is_alike = tuple(map(example, parts[0].shape)) == tuple(map(example, spec.shape))
        require(is_alike, f"it would yield {parts[0].spec} instead of {spec}")
        parts = [part.view(*spec.shape).to(spec.dtype) for part in parts]
        return Complex(*parts) if isinstance(result, Complex) else parts[0]


class _Lost(Exception):
    """An operand has no static size. The op that made it has been reported."""
