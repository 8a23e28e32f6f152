"""Builds a program with tensor operators, as NumPy code reads. No weight is allocated."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..core.diagnostics import PirError, Position, require
from ..dialects.dist.mesh import Mesh
from ..dialects.dist.placement import Placement, TensorDistAttr, parse_placement
from ..dialects.dist.tensors import DYNAMIC, Spec, dtype_named
from ..dialects.opdef.emit import Emitter
from ..dialects.opdef.operation import location, spec_of
from ..dialects.opdef.values import to_attribute
from ..dialects.pd_op.shapes import broadcast_shapes
from ..dialects.pir.module import clone_op, extend_startup, new_module
from ..dialects.pir.verify import verify_module
from .tensor import GivenPlacements, Tensor


def _dtype(dtype: DTypeLike) -> str:
    return dtype_named(dtype if isinstance(dtype, str) else np.dtype(dtype).name)


class Builder:
    """`b.softmax(x, axis=-1)` adds the op of that name, with Paddle's operand and attribute names.

    `mesh` is where placements apply unless a call names another. It may be a dict of axis sizes.
    """

    def __init__(self, mesh: Mesh | Mapping[str, int] | None = None) -> None:
        self.mesh = Mesh.of(mesh) if isinstance(mesh, Mapping) else mesh
        self._main, self._startup = Emitter(), Emitter()
        self._names: set[str] = set()
        self._outputs: set[str] = set()
        self._layer, self._segments = "/", 0

    @contextmanager
    def _at_caller(self) -> Iterator[Emitter]:
        """Ops and errors point at the line of the user's code that asked for them."""
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, Tensor.__module__, "contextlib"):
            frame = frame.f_back
        at = Position(frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep), frame.f_lineno, 1)
        self._main.location = self._startup.location = location(to_attribute(at.file), at.line, at.column)
        try:
            yield self._main
        except PirError as error:
            raise error.located(at) from None

    def _dist(self, placements: GivenPlacements | None, mesh: Mesh | None) -> TensorDistAttr | None:
        if placements is None:
            return mesh and TensorDistAttr.replicated(mesh)
        mesh = mesh or self.mesh
        if mesh is None:
            raise PirError("placements need a mesh", hint="give one to Builder, or as mesh=")
        if isinstance(placements, Mapping):
            require(set(placements) <= set(mesh.names), f"the mesh's axes are {', '.join(mesh.names)}")
            placements = [placements.get(axis, "replicate") for axis in mesh.names]
        return TensorDistAttr(
            mesh, tuple(p if isinstance(p, Placement) else parse_placement(str(p)) for p in placements)
        )

    def _declared(self, name: str, shape: Sequence[int | None], dtype: DTypeLike, dist: TensorDistAttr | None) -> Spec:
        require(name not in self._names, f"the name '{name}' is taken")
        spec = Spec(tuple(DYNAMIC if size is None else size for size in shape), _dtype(dtype), dist)
        self._names.add(name)
        return spec

    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        placements: GivenPlacements | None = None,
        dtype: DTypeLike = "float32",
        *,
        mesh: Mesh | None = None,
        stop_gradient: bool = True,
    ) -> Tensor:
        """A tensor that is fed for each micro-batch."""
        with self._at_caller() as b:
            spec = self._declared(name, shape, dtype, self._dist(placements, mesh))
            attrs = {"name": name, "stop_gradient": None if stop_gradient else (False,)}
            return Tensor(self, b.raw("pd_op.data", [], [spec], attrs).results[0])

    def parameter(
        self,
        name: str,
        shape: Sequence[int],
        placements: GivenPlacements | None = None,
        dtype: DTypeLike = "float32",
        *,
        mesh: Mesh | None = None,
        fill: float | None = None,
        std: float | None = None,
        trainable: bool = True,
    ) -> Tensor:
        """A weight. Startup sets it to `fill`, or draws it with deviation `std`, by default 1 / sqrt(shape[0])."""
        with self._at_caller() as b:
            spec = self._declared(name, shape, dtype, self._dist(placements, mesh))
            if fill is None and spec.is_float:
                spread = 1 / math.sqrt(max([*shape[:1], 1])) if std is None else std
                initial = self._startup.gaussian(list(shape), std=spread, dtype=spec.dtype)
            else:
                initial = self._startup.constant(fill or 0, spec.dtype, spec.shape)
            self._startup.raw("pir.set_parameter", [initial], [], {"parameter_name": name})
            attrs = {"parameter_name": name, "trainable": None if trainable else (False,)}
            return Tensor(self, b.raw("pir.parameter", [], [spec], attrs).results[0])

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A number, or a small array whose elements are written into the program."""
        array = np.asarray(value)
        name = _dtype(
            dtype or ("float32" if array.dtype.kind == "f" and not isinstance(value, np.ndarray) else array.dtype)
        )
        with self._at_caller() as b:
            if array.size == 1:
                return Tensor(self, b.constant(array.item(), name, array.shape))
            return Tensor(self, b.assign_value(shape=array.shape, dtype=name, values=array.ravel().tolist()))

    def reshard(self, x: Tensor, placements: GivenPlacements, mesh: Mesh | None = None) -> Tensor:
        with self._at_caller() as b:
            spec = spec_of(x.value).with_dist(self._dist(placements, mesh))
            return Tensor(self, b.raw("dist.reshard", [x.value], [spec]).results[0])

    def output(self, name: str, x: Tensor) -> None:
        with self._at_caller() as b:
            require(name not in self._outputs, f"there is an output '{name}' already")
            self._outputs.add(name)
            b.raw("pir.shadow_output", [self._unwrapped(x)], [], {"output_name": name})

    def _unwrapped(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            require(value.builder is self, "this tensor belongs to another Builder")
            return value.value
        return list(map(self._unwrapped, value)) if isinstance(value, list | tuple) else value

    def _wrapped(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._wrapped, value))
        return Tensor(self, value) if isinstance(value, SSAValue) else value

    def op(self, name: str, /, *operands: Any, **named: Any) -> Any:
        """Adds an op. A name without a dialect is one of `pd_op`. It returns the result, or a tuple of them."""
        with self._at_caller() as b:
            named = {key: _dtype(value) if key == "dtype" else self._unwrapped(value) for key, value in named.items()}
            return self._wrapped(
                b.emit(name if "." in name else f"pd_op.{name}", *map(self._unwrapped, operands), **named)
            )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.op, name)

    def layer_norm(
        self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5
    ) -> Tensor:
        """Over the last dimension."""
        return self.op("layer_norm", x, scale, bias, epsilon=epsilon, begin_norm_axis=x.ndim - 1)[0]

    def where(self, condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
        dtype = next((value.dtype for value in (x, y) if isinstance(value, Tensor)), None)
        tensors = [condition, *(v if isinstance(v, Tensor) else self.constant(v, dtype) for v in (x, y))]
        with self._at_caller():
            shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
        return self.op("where", *(t if t.shape == shape else self.op("expand", t, shape) for t in tensors))

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return self.op("dropout", x, None, p, mode="upscale_in_train")[0]

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss for each position. The classes are the last dimension of `logits`."""
        labels = labels if labels.ndim == logits.ndim else self.op("unsqueeze", labels, [-1])
        return self.op("cross_entropy_with_softmax", logits, labels)[1]

    @contextmanager
    def layer(self, name: str, recompute: bool = False) -> Iterator[None]:
        """Names the ops made inside, for plans and reports. With `recompute`, they are a segment for that pass."""
        outer = self._layer, self._main.common
        self._layer += f"{name}/"
        self._main.common = self._main.common | {"struct_name": to_attribute(self._layer)}
        if recompute:
            self._main.common["fwd_recompute_id"] = to_attribute(self._segments)
            self._segments += 1
        try:
            yield
        finally:
            self._layer, self._main.common = outer

    def build(self) -> ModuleOp:
        """The program so far, with its startup. The builder can go on."""
        values: dict[SSAValue, SSAValue] = {}
        module = new_module([clone_op(op, values) for op in self._main.ops])
        extend_startup(module.body.block, [clone_op(op, values) for op in self._startup.ops])
        verify_module(module)
        return module
