"""Turns a parameter into a `DTensor` and back, and keeps the object that the user and the optimizer hold.

Python cannot change an object's class to `DTensor`, which has slots. So it becomes a `SplitTensor`, which passes every
operation on to a `DTensor` and says that it is one.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..core.diagnostics import PirError
from ..torch_runtime.collectives import as_bytes
from ..torch_runtime.manifest import Origin, Sharding
from ..torch_runtime.world import World

# These concern the object and its type, and not its elements.
_METADATA = {
    *("__get__", "__set__", "__delete__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "requires_grad_", "retain_grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
}
_VIEW_ATTRIBUTES = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real")]
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
# A `DTensor` would do these on a copy, or on each shard as if that were all.
_NEED_THE_WHOLE = {
    *("__getitem__", "__setitem__", "select", "narrow", "chunk", "split", "unbind", "fill_diagonal_", "index_fill_"),
    *("normal_", "uniform_", "bernoulli_", "kaiming_uniform_", "erfinv_"),
}
_DATA: Any = Tensor.data
_set_class = vars(object)["__class__"].__set__


class Part(NamedTuple):
    """One variable of the program. `local` is this rank's shard, which has no elements if it is not on the mesh."""

    origin: Origin
    sharding: Sharding
    box: tuple[slice, ...] | None
    local: Tensor
    dtensor: Any


class Shards:
    """Where a tensor of the model lies. Tensor parallelism holds a packed weight in several parts."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        first = parts[0]
        self.shape = first.origin.shape
        self.mesh = first.dtensor.device_mesh
        self.is_here = first.box is not None
        # The one `DTensor` that is all of it, if there is one.
        self.dtensor = None
        if first.sharding.shape == self.shape:
            self.dtensor = first.dtensor
        # Whether the user has had a chance to write to it.
        self.is_exposed = False

    def gather(self) -> Tensor:
        """A copy of all of it. The ranks of its mesh call this together, and the others get zeros."""
        whole = self.parts[0].local.new_zeros(self.shape)
        if self.is_here:
            for part in self.parts:
                part.origin.part_of(whole, part.sharding.shape).copy_(part.dtensor.full_tensor())
        return whole

    def own_parts(self, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each shard of this rank, and what belongs there of a whole tensor."""
        whole = whole.detach().expand(self.shape).contiguous()
        here = (part for part in self.parts if part.box is not None)
        return [(part.local, part.origin.part_of(whole, part.sharding.shape)[part.box]) for part in here]

    def scatter(self, whole: Tensor) -> None:
        for local, own in self.own_parts(whole):
            local.copy_(own)

    def replicated(self, whole: Tensor) -> Any:
        return DTensor.from_local(
            whole, self.mesh, [Replicate()] * self.mesh.ndim, shape=whole.shape, stride=whole.stride()
        )


class SplitTensor(Tensor):
    _shards: Shards
    # For a view: its size, its strides and its offset in the whole tensor.
    _view: tuple[Any, Any, Any] | None

    @staticmethod
    def __new__(cls: Any, shards: Shards, view: tuple[Any, Any, Any] | None = None) -> Any:  # pyright: ignore
        local = shards.parts[0].local
        shape = shards.shape
        if view is not None:
            shape = view[0]
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        self._shards = shards
        self._view = view
        return self

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return DTensor

    @property
    def device_mesh(self) -> Any:
        return self._shards.mesh

    @property
    def placements(self) -> Any:
        if self._is_direct:
            return self._as_dtensor().placements
        return (Replicate(),) * self._shards.mesh.ndim

    @property
    def _is_direct(self) -> bool:
        return self._shards.dtensor is not None and self._view is None

    def _in(self, whole: Tensor) -> Tensor:
        if self._view is None:
            return whole
        return whole.as_strided(*self._view)

    def _as_dtensor(self) -> Any:
        self._shards.is_exposed = True
        if self._is_direct:
            return self._shards.dtensor
        return self._shards.replicated(self._in(self._shards.gather()))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(DTensor, name):
            raise AttributeError(name)
        return getattr(self._as_dtensor(), name)

    def __deepcopy__(self, memo: Any) -> Any:
        copied = copy.deepcopy(self._as_dtensor(), memo)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copied, self.requires_grad)
        return copied

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func == _DATA.__set__:
            return become(args[0], args[1].detach())
        if func == _DATA.__get__ or (name == "detach" and not args[0]._is_direct):
            return SplitTensor(args[0]._shards, args[0]._view)
        if name in _METADATA and func not in _VIEW_ATTRIBUTES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return _Operation(func, name, args, kwargs).run()


def written_by(func: Any, args: Any, kwargs: Any) -> Any:
    """The argument that a function of PyTorch writes to, if any."""
    name = getattr(func, "__name__", "")
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return next(iter([*args, *kwargs.values()]), None)
    return kwargs.get("out")


class _Operation:
    """One call of a function of PyTorch that has a `SplitTensor` among its arguments."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        self.func = func
        self.name = name
        self.arguments = (args, kwargs)
        self.tensors: list[Any] = [x for x in tree_leaves(self.arguments) if isinstance(x, Tensor)]
        self.target = written_by(func, args, kwargs)

    def run(self) -> Any:
        split = [x for x in self.tensors if isinstance(x, DTensor)]
        has_plain = any(x.ndim and not isinstance(x, DTensor) for x in self.tensors)
        are_direct = all(x._is_direct for x in split if type(x) is SplitTensor)
        are_alike = len({x.device_mesh for x in split}) == 1 and not has_plain
        if self.target is None and has_plain and self.name != "__getitem__":
            hint = "call the model inside `with trainer.gathered():`, or take a weight's full_tensor()"
            raise PirError(f"the model's weights are split over the ranks, so {self.name} cannot take one", hint=hint)
        needs_whole = not are_direct or self.name in _NEED_THE_WHOLE
        if needs_whole and self.target is None and type(self.tensors[0]) is SplitTensor and len(split) == 1:
            return self.read_whole(self.tensors[0])
        writes_a_dtensor = any(type(x) is DTensor for x in tree_leaves(self.target))
        if self.target is None or writes_a_dtensor or (are_alike and not needs_whole):
            args, kwargs = tree_map(lambda x: x._as_dtensor() if type(x) is SplitTensor else x, self.arguments)
            result = self.func(*args, **kwargs)
        else:
            result = self.write_whole()
        if self.target is None or result is None:
            return result
        return self.target

    def read_whole(self, source: SplitTensor) -> Any:
        """A view of the gathered copy becomes a view of the shards, so that a write to it counts."""
        shards = source._shards
        whole = shards.gather()
        args, kwargs = tree_map(lambda x: source._in(whole) if x is source else x, self.arguments)

        def wrapped(x: Tensor) -> Any:
            if x.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr():
                return SplitTensor(shards, (x.shape, x.stride(), x.storage_offset()))
            return shards.replicated(x)

        return tree_map_only(Tensor, wrapped, self.func(*args, **kwargs))

    @torch.no_grad()
    def write_whole(self) -> Any:
        written = {id(x): x for x in tree_leaves(self.target) if type(x) is SplitTensor}
        wholes: dict[int, Tensor] = {}
        for key, x in written.items():
            if self.name == "copy_" and x._view is None:
                wholes[key] = x._shards.parts[0].local.new_empty(x.shape)
            else:
                wholes[key] = x._shards.gather()

        def plain(x: Any) -> Any:
            if id(x) in written:
                return x._in(wholes[id(x)])
            if isinstance(x, DTensor):
                return whole_of(x, World(PirError))
            return x

        args, kwargs = tree_map(plain, self.arguments)
        result = self.func(*args, **kwargs)
        for key, x in written.items():
            x._shards.is_exposed = True
            x._shards.scatter(wholes[key])
        return result


def whole_of(x: Any, world: World) -> Tensor:
    """All of a `DTensor`, on every rank, also on those that are not on its mesh. All ranks call this."""
    is_here = x.device_mesh.get_coordinate() is not None
    if type(x) is SplitTensor:
        whole = x._in(x._shards.gather()).contiguous()
    elif is_here:
        whole = x.detach().full_tensor().contiguous()
    else:
        whole = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.device_mesh.size() < world.size and not world.is_alone:
        dist.broadcast(as_bytes(whole), world.all_gather(is_here).index(True))
    return whole


def become(tensor: Any, new: Any) -> None:
    """Gives the object the memory, the type and the device of `new`, which is used up."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if type(new) is DTensor:
        new = whole_of(new, World(PirError))
    if new.is_floating_point() or new.is_complex():
        new.requires_grad_(tensor.requires_grad)
    kind = Tensor
    for name in ("_shards", "_view", "_is_param"):
        vars(tensor).pop(name, None)
    if type(new) is SplitTensor:
        kind = SplitTensor
        vars(tensor).update(vars(new), _is_param=is_parameter)
    elif is_parameter:
        kind = nn.Parameter
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    gradient = tensor.grad
    torch._C._swap_tensor_impl(tensor, new)
    _set_class(new, type(tensor))
    _set_class(tensor, kind)
    if gradient is not None and (gradient.shape, gradient.dtype, gradient.device) == (
        tensor.shape,
        tensor.dtype,
        tensor.device,
    ):
        tensor.grad = gradient
    # The object still has its hooks, but autograd knew of them through the memory that it had before.
    for name, own in hooks.items():
        if own is not None:
            setattr(tensor, name, own)
