"""Copies of a program with smaller sizes, or on smaller meshes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...core.diagnostics import PirError
from ...core.sizes import LARGEST
from ...dialects.dist.mesh import Mesh
from ...dialects.dist.placement import TensorDistAttr
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import kind_of, retype
from ...dialects.pir.module import all_ops, bodies_of, body_ops, clone_module, meshes_in, programs_of, specs_in
from ...dialects.pir.verify import verify_module
from ...transforms.editing.meshes import replace_meshes

# The attributes in which a number may be a size.
_WITH_SIZES = ("value", "shape", "normalized_shape", "layout", "layouts", "rng_shape", "vocab_size")


def _divided(value: Any, size: int, factor: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_divided(member, size, factor) for member in value)
    if isinstance(value, Spec):
        return Spec(_divided(value.shape, size, factor), value.dtype, value.dist)
    if type(value) is int and 0 < value < LARGEST and value % size == 0:
        return value // factor
    return value


def _with_size_divided(module: ModuleOp, size: int, factor: int) -> ModuleOp | None:
    """All multiples of the size shrink with it, which keeps a reshape valid. None if the copy does not verify."""
    copy = clone_module(module)
    with suppress(PirError):
        for op in all_ops(copy):
            for value in (*op.results, *(argument for body in bodies_of(op) for argument in body.args)):
                retype(value, _divided(kind_of(value), size, factor))
            for name in op.attributes.keys() & _WITH_SIZES:
                if (smaller := _divided(op.attr(name), size, factor)) != op.attr(name):
                    op.set_attr(name, smaller)
        verify_module(copy)
        return copy
    return None


def _one_size_smaller(module: ModuleOp, floor: int) -> Iterator[ModuleOp]:
    """The largest size first, and for each the largest factor that leaves a valid program."""
    specs = filter(None, specs_in(result for op in all_ops(module) for result in op.results))
    sizes = {size for spec in specs for size in spec.shape if type(size) is int}
    for size in sorted(sizes, reverse=True):
        small = [number for number in range(1, math.isqrt(max(size, 0)) + 1) if size % number == 0]
        factors = {*small, *(size // number for number in small)}
        for factor in sorted(factors, reverse=True):
            if factor > 1 and size // factor >= floor and (copy := _with_size_divided(module, size, factor)):
                yield copy


def smaller_sizes(module: ModuleOp, floor: int) -> Iterator[ModuleOp]:
    """First with all sizes as near to `floor` as they go, and then with one of them smaller."""
    smallest = module
    while smaller := next(_one_size_smaller(smallest, floor), None):
        smallest = smaller
    if smallest is not module:
        yield smallest
        yield from _one_size_smaller(module, floor)


def _on_meshes(module: ModuleOp, meshes: dict[Mesh, Mesh]) -> ModuleOp:
    def of_dist(dist: TensorDistAttr | None) -> TensorDistAttr | None:
        if dist is None:
            return None
        mesh = meshes.get(dist.mesh, dist.mesh)
        return TensorDistAttr(mesh, tuple(dist.placements[dist.mesh.names.index(name)] for name in mesh.names))

    copy = clone_module(module)
    replace_meshes(copy.body.block, lambda mesh: meshes.get(mesh, mesh), of_dist)
    return copy


def smaller_meshes(module: ModuleOp) -> Iterator[ModuleOp]:
    """With all stages on one mesh, without one axis, or with two ranks along it."""
    meshes = meshes_in(body_ops(module.body.block))
    if programs_of(module) or len({(mesh.names, mesh.shape) for mesh in meshes}) != 1:
        return
    axes = dict(zip(meshes[0].names, meshes[0].shape))
    yield _on_meshes(module, dict.fromkeys(meshes, Mesh.of(axes)))
    choices = [{name: size for name, size in axes.items() if name != dropped} for dropped in axes]
    choices += [axes | {name: 2} for name, size in axes.items() if size > 2]
    for smaller in filter(None, choices):
        count = math.prod(smaller.values())
        stages = (Mesh.of(smaller, range(number * count, (number + 1) * count)) for number in range(len(meshes)))
        yield _on_meshes(module, dict(zip(meshes, stages)))
