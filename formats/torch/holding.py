"""The tensors that a module holds: stand-ins for them, and the values that its own initializers give them."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...core.diagnostics import PirError


class HeldTensor(NamedTuple):
    """One name of a parameter, a buffer or a plain attribute. `table` is the module's dict for its kind."""

    name: str
    table: dict[str, Any]
    key: str
    tensor: Tensor
    # Whether it is a parameter or a buffer, and whether it is in the `state_dict` too.
    is_registered: bool
    is_saved: bool


def held_by(model: nn.Module) -> list[HeldTensor]:
    found: list[HeldTensor] = []
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers, vars(module)):
            is_registered = table is not vars(module)
            for key, tensor in table.items():
                if isinstance(tensor, Tensor):
                    is_saved = is_registered and key not in module._non_persistent_buffers_set
                    found.append(HeldTensor(f"{path}.{key}".lstrip("."), table, key, tensor, is_registered, is_saved))
    return found


@contextmanager
def swapped(held: Collection[HeldTensor], new: Mapping[int, Tensor]) -> Iterator[None]:
    """`new` goes by the `id` of a tensor, so that tied ones stay tied."""
    changed = [one for one in held if id(one.tensor) in new]
    try:
        for one in changed:
            one.table[one.key] = new[id(one.tensor)]
        yield
    finally:
        for one in changed:
            one.table[one.key] = one.tensor


def like(tensor: Tensor, new: Tensor) -> Tensor:
    """`new` as a parameter, if `tensor` is one."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(new, tensor.requires_grad)
    return new


def _initialize(chain: list[nn.Module]) -> None:
    """As when it is built: PyTorch's own initializers, those of `transformers`, and last those of `peft`."""
    for module, method in itertools.product(chain, ("reset_parameters", "_reset_parameters")):
        getattr(module, method, lambda: None)()
    for index, module in enumerate(chain):
        owner: Any = next((outer for outer in chain[index:] if hasattr(type(outer), "_init_weights")), None)
        if owner is not None:
            owner._init_weights(module)
    adapters: Any = next((module.peft_config for module in chain if hasattr(module, "peft_config")), None)
    for layer in (module for module in chain if hasattr(module, "reset_lora_parameters")):
        adapted: Any = layer
        for adapter in adapted.active_adapters:
            adapted.reset_lora_parameters(adapter, adapters[adapter].init_lora_weights)


def initial_values(model: nn.Module, names: Collection[str], seed: int = 0) -> Iterator[tuple[str, Tensor]]:
    """For those of the tensors that an initializer sets. One module's are in memory at a time."""
    held = held_by(model)
    blanks = {
        id(one.tensor): like(one.tensor, torch.empty(one.tensor.shape, dtype=one.tensor.dtype, device="meta"))
        for one in held
    }
    wanted = (one for one in held if one.name in names)
    with swapped(held, blanks):
        for number, (path, group) in enumerate(itertools.groupby(wanted, lambda one: one.name.split(".")[:-1])):
            chain = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
            own, runs = list(group), list[list[Tensor]]()
            # Integers have no NaN. They count as set if two different fillings end alike.
            for fill in (0, 1)[: 2 - all(one.tensor.is_floating_point() for one in own)]:
                for one in own:
                    shape, dtype = one.tensor.shape, one.tensor.dtype
                    one.table[one.key] = like(
                        one.tensor, torch.full(shape, torch.nan if dtype.is_floating_point else fill, dtype=dtype)
                    )
                with torch.no_grad(), torch.random.fork_rng([]):
                    torch.default_generator.manual_seed(hash((seed, number)) % (1 << 63))
                    _initialize(chain)
                runs.append([one.table[one.key].detach() for one in own])
            for one, first, last in zip(own, runs[0], runs[-1]):
                one.table[one.key] = blanks[id(one.tensor)]
                if not first.is_meta and torch.equal(first, last):
                    yield one.name, first


def _traced_type(tensor: Tensor, arithmetic: torch.dtype | None) -> torch.dtype:
    """Weights are traced in the type of the arithmetic. Buffers, such as running statistics, are kept in float32."""
    if arithmetic is None or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return tensor.dtype
    if isinstance(tensor, nn.Parameter):
        return arithmetic
    return torch.float32


def stand_ins(model: nn.Module, held: Collection[HeldTensor], arithmetic: torch.dtype | None) -> dict[int, Tensor]:
    """On the host, so that a model on any device is traced as one on a CPU. Weights take no memory there.

    A model on `meta` has lost what it computed when it was built, so its initializers compute that again.
    """
    lost = {one.name: one for one in held if one.tensor.is_meta and not one.is_saved}
    found = {id(lost[name].tensor): value for name, value in initial_values(model, lost)} if lost else {}
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    for tensor in (one.tensor for one in held):
        dtype = _traced_type(tensor, arithmetic)
        if id(tensor) in found:
            found[id(tensor)] = found[id(tensor)].to(dtype)
        elif tensor.is_meta or isinstance(tensor, nn.Parameter) or hasattr(tensor, "device_mesh"):
            shape = tensor.shape
            with mode:
                blank = torch.empty(shape, dtype=dtype)
            found[id(tensor)] = like(tensor, blank)
        else:
            found[id(tensor)] = tensor.detach().to("cpu", dtype)
    return found


def refuse_shared_memory(model: nn.Module) -> None:
    """Two weights in the same memory would be trained apart."""
    weights = (
        (name, w) for name, w in model.named_parameters() if w.numel() and not w.is_meta and type(w) is nn.Parameter
    )
    spans = sorted(
        (
            str(w.device),
            w.data_ptr(),
            w.data_ptr() + w.itemsize * (1 + sum((n - 1) * s for n, s in zip(w.shape, w.stride()))),
            name,
        )
        for name, w in weights
    )
    for (device, _, end, first), (other, start, _, second) in itertools.pairwise(spans):
        if device == other and start < end:
            hint = "tie them as one Parameter, or give each a clone"
            raise PirError(f"the parameters '{first}' and '{second}' share their memory", hint=hint)
