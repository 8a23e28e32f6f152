"""Makes the module's tensors and the optimizer's state the very memory that the program trains.

There is one copy, so what the user reads is current and what the user writes counts. A tensor that is not, or no
longer, the program's is adopted: its value is copied in, and it is pointed there. That one step starts a run, moves to
a program that was compiled anew, and takes a `load_state_dict` of the optimizer.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.diagnostics import PirError, require
from ..formats.torch.holding import HeldTensor, held_by
from ..torch_runtime.collectives import as_bytes
from ..torch_runtime.manifest import Origin
from ..torch_runtime.program import BaseProgram
from ..torch_runtime.world import World
from ..transforms.optimizer.update import state_name
from .optimizers import STATE_KEYS, Optimizers
from .split_tensors import Part, Shards, SplitTensor, become, whole_of


@dataclass
class TensorLink:
    """A tensor of the module or of an optimizer, and the variables that hold it."""

    # The dicts that hold the tensor, with its keys there. A tied weight has several.
    places: list[tuple[dict[str, Any], str]]
    tensor: Any
    origins: dict[str, Origin]
    # Once it is bound: the memory that the tensor has, and its shards unless it is whole on every rank.
    locals: tuple[Tensor, ...] = ()
    shards: Shards | None = None

    def is_intact(self) -> bool:
        if not self.locals or any(table.get(key) is not self.tensor for table, key in self.places):
            return False
        if type(self.tensor) is SplitTensor:
            return self.tensor._shards is self.shards
        is_plain = self.shards is None and not hasattr(self.tensor, "device_mesh")
        return is_plain and self.tensor.is_set_to(self.locals[0])

    def point(self) -> None:
        """Makes the tensor the program's."""
        new = self.locals[0].detach()
        if self.shards is not None:
            new = SplitTensor(self.shards)
        if self.tensor is None or hasattr(type(self.tensor), "full_tensor"):
            # The optimizer had no such state, or the object is a real `DTensor`, which can become nothing else.
            if isinstance(self.tensor, nn.Parameter):
                raise PirError(
                    "the model's weights are distributed already", hint="give it without fully_shard or a tp_plan"
                )
            self.tensor = new
        else:
            become(self.tensor, new)
        for table, key in self.places:
            table[key] = self.tensor

    def let_go(self) -> None:
        """Who has kept the old memory, as with `backup = weight.data`, keeps its values."""
        for local in self.locals:
            if local.numel():
                storage: Any = local.untyped_storage()
                storage._swap_data_ptr_(storage.clone())


def _take_whole_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a weight that is whole load one that is split."""
    for key, own in chain(module._parameters.items(), module._buffers.items()):
        if hasattr(state.get(prefix + key), "device_mesh") and not hasattr(own, "device_mesh"):
            state[prefix + key] = whole_of(state[prefix + key], World(PirError))


class Binding:
    def __init__(self, model: nn.Module, optimizers: Optimizers, world: World, device: torch.device) -> None:
        self.model = model
        self.optimizers = optimizers
        self.world = world
        self.device = device
        self.program: BaseProgram
        # By the name of the module's tensor, and for the optimizer's state by that and its key.
        self.links: dict[Any, TensorLink] = {}
        # The types that the user gave the module's tensors.
        self.dtypes = {one.name: one.tensor.dtype for one in held_by(model)}
        self._opened: list[TensorLink] = []
        self._hooked: set[nn.Module] = set()
        self.remember()

    def remember(self) -> None:
        self._plain = [link.tensor for link in self.links.values() if link.shards is None]
        self._addresses = list(map(Tensor.data_ptr, self._plain))
        self._split = [vars(link.tensor) for link in self.links.values() if link.shards is not None]
        self._shards = [link.shards for link in self.links.values() if link.shards is not None]
        self._state = self.optimizers.state_values()

    def is_current(self) -> bool:
        """It comes before each step. Whether the module still holds the same objects is for `Watch` to say."""
        state = self.optimizers.state_values()
        return (
            len(state) == len(self._state)
            and all(map(operator.is_, state, self._state))
            and SplitTensor not in map(type, self._plain)
            and list(map(Tensor.data_ptr, self._plain)) == self._addresses
            and [attributes.get("_shards") for attributes in self._split] == self._shards
        )

    def is_intact(self) -> bool:
        tensors = {one.name: one.tensor for one in held_by(self.model)}
        is_held = all(tensors.get(name) is link.tensor for name, link in self._of_module())
        return is_held and all(link.is_intact() for link in self.links.values())

    def fits(self) -> bool:
        """Whether the module still has the tensors that the program was compiled for, and the optimizers theirs."""
        tensors = {one.name: one.tensor for one in held_by(self.model)}
        for key, link in self.links.items():
            origin = next(iter(link.origins.values()))
            tensor = tensors.get(origin.name)
            if tensor is None or tensor.shape != origin.shape:
                return False
            if not isinstance(key, str) and not self.optimizers.holds(tensor):
                return False
        return True

    def _links_to(self, program: BaseProgram) -> dict[Any, TensorLink]:
        plan = program.plan
        held = held_by(self.model)
        tensors = {one.name: one.tensor for one in held}
        places: dict[int, list[tuple[dict[str, Any], str]]] = {}
        for one in held:
            places.setdefault(id(one.tensor), []).append((one.table, one.key))
        links: dict[Any, TensorLink] = {}
        for name in plan.names("weight", "buffer"):
            origin = plan.origin(name)
            tensor: Any = tensors.get(origin.name)
            require(tensor is not None, f"each forward pass changes '{name}', but it is no buffer of the model")
            if tensor.is_complex():
                # The program holds it in pairs of floats, so it is copied in before each run.
                continue
            link = links.setdefault(origin.name, TensorLink(places[id(tensor)], tensor, {}))
            link.origins[plan.masters.get(name, name)] = origin
            for slot, key in STATE_KEYS.items():
                if state_name(name, slot) in plan.variables:
                    state = self.optimizers.state_of(tensor)
                    link = links.setdefault((origin.name, key), TensorLink([(state, key)], state.get(key), {}))
                    link.origins[state_name(name, slot)] = origin
        return links

    @staticmethod
    def _memory(program: BaseProgram, names: Collection[str]) -> list[Any]:
        keys = map(program.own_key, names)
        return [
            (program.plan.variables[key].layout, key in program.rank.state and program.rank.state[key].data_ptr())
            for key in keys
        ]

    def shares_memory_with(self, program: BaseProgram) -> bool:
        """Whether a program can train without being bound, as one for another length can."""
        names = program.plan.names("weight", "buffer", "state")
        is_alike = set(names) == set(self.program.plan.names("weight", "buffer", "state"))
        return is_alike and self._memory(program, names) == self._memory(self.program, names)

    def _attach(self, link: TensorLink, program: BaseProgram, may_be_plain: bool) -> None:
        """The tensor gets its own storage over the variable's memory, so it does not bring a whole bucket along."""
        rank = program.rank
        parts: list[Part] = []
        for name, origin in link.origins.items():
            key = program.own_key(name)
            sharding = program.plan.variables[key].layout
            box = None
            local = torch.empty(0, dtype=sharding.dtype, device=self.device)
            if key in rank.state:
                box = sharding.box(rank.number)
                local = torch.from_dlpack(rank.state[key])
            if may_be_plain and sharding.is_whole_on(self.world.size) and len(link.origins) == 1:
                link.locals = (local.view(origin.shape),)
                return
            parts.append(Part(origin, sharding, box, local, rank.as_dtensor(sharding, local)))
        link.locals = tuple(part.local for part in parts)
        link.shards = Shards(parts)

    def value_of(self, tensor: Any) -> Tensor:
        """All of it, on the device. As under DDP, a tensor that every rank has is rank 0's."""
        if hasattr(tensor, "device_mesh"):
            return whole_of(tensor, self.world)
        if self.world.is_alone:
            return tensor.detach().contiguous()
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        # Every rank copies its own, so that a simulated collective, which moves nothing, leaves no garbage.
        if not tensor.is_meta:
            value.copy_(tensor.detach())
        dist.broadcast(as_bytes(value), 0)
        return value

    def _agreed_forms(self, links: dict[Any, TensorLink], kept: Collection[Any]) -> dict[Any, bool]:
        """For each tensor that any rank has to adopt, whether rank 0 has a value for it."""

        def form(x: Any) -> Any:
            if x is None:
                return None
            return tuple(x.shape), x.dtype, hasattr(x, "device_mesh")

        own = {
            key: (key in kept, form(link.tensor), link.tensor is None or link.tensor.is_meta)
            for key, link in links.items()
        }
        everyones = self.world.all_gather(own)
        found: dict[Any, bool] = {}
        for key in links:
            if not all(forms[key][0] for forms in everyones):
                require(len({forms[key][1] for forms in everyones}) == 1, f"the ranks hold {key!r} in different forms")
                found[key] = not everyones[0][key][2]
        return found

    @torch.no_grad()
    def bind(self, program: BaseProgram) -> set[str]:
        """All ranks call this. Returns the names of the module's tensors that had no values, and still need some."""
        links = self._links_to(program)
        kept: set[Any] = set()
        for key, old in self.links.items():
            new = links.get(key)
            if not old.is_intact():
                old.let_go()
                continue
            is_same = new is not None and new.tensor is old.tensor and new.origins == old.origins
            if is_same and self._memory(program, old.origins) == self._memory(self.program, old.origins):
                kept.add(key)
        adopted = self._agreed_forms(links, kept)
        self._make_meshes(program)

        empty: set[str] = set()
        # PyTorch's optimizers and its clipping take a list of `DTensor`s or one of plain tensors, and no mixture.
        layouts = (program.plan.variables[name].layout for name in program.plan.names("weight"))
        may_mix = not self.optimizers.hands_over or all(layout.is_whole_on(self.world.size) for layout in layouts)
        for key, link in links.items():
            if key not in adopted:
                link.locals = self.links[key].locals
                link.shards = self.links[key].shards
                continue
            if adopted[key] and not self.world.is_dry_run:
                value = self.value_of(link.tensor)
                for name, origin in link.origins.items():
                    program.write(name, origin.part_of(value, program.plan.variables[name].layout.shape))
            elif isinstance(key, str):
                empty.add(key)
            self._attach(link, program, may_be_plain=may_mix or not isinstance(link.tensor, nn.Parameter))
            if not adopted[key]:
                for local in link.locals:
                    local.zero_()
            link.point()
        program.unset.difference_update(program.plan.names("weight", "buffer"))
        self.links = links
        self.program = program
        self._hook_loading()
        return empty

    def _make_meshes(self, program: BaseProgram) -> None:
        """In one order on all ranks, although each will ask for that of its own stage where two hold a weight."""
        shardings = dict.fromkeys(variable.layout for variable in program.plan.variables.values())
        for sharding in shardings:
            if not sharding.is_whole_on(self.world.size):
                program.rank.device_mesh(sharding)

    def _hook_loading(self) -> None:
        if all(link.shards is None for link in self.links.values()):
            return
        for module in set(self.model.modules()) - self._hooked:
            if module._parameters or module._buffers:
                module.register_load_state_dict_pre_hook(_take_whole_tensors)
            self._hooked.add(module)

    def unbound(self) -> Iterator[HeldTensor]:
        """The parameters and buffers that the step does not read, or takes for constants. A tied one comes once."""
        seen = {id(link.tensor) for link in self.links.values()}
        for one in held_by(self.model):
            if id(one.tensor) not in seen and one.is_registered:
                seen.add(id(one.tensor))
                yield one

    def _of_module(self) -> Iterator[tuple[str, TensorLink]]:
        return ((key, link) for key, link in self.links.items() if isinstance(key, str))

    @torch.no_grad()
    def open(self, is_wanted: bool = True) -> None:
        """Makes the module whole, and of its own types. All ranks call this, also those on which it is not wanted."""
        self.close()
        for name, link in self._of_module():
            whole = link.locals[0]
            if link.shards is not None:
                whole = whole_of(SplitTensor(link.shards), self.world)
            whole = whole.to(self.dtypes.get(name, whole.dtype))
            if not is_wanted:
                continue
            link.point()
            if whole is not link.locals[0]:
                become(link.tensor, whole)
                self._opened.append(link)

    @torch.no_grad()
    def close(self) -> None:
        """Takes back what has changed. Where a master is finer than its whole copy, the rest of it stays exact."""
        while self._opened:
            link = self._opened.pop()
            whole = link.tensor
            shape = next(iter(link.origins.values())).shape
            if whole.shape != shape or whole.is_meta or any(table.get(key) is not whole for table, key in link.places):
                # The next step adopts whatever the module has now.
                continue
            pairs = [(link.locals[0], whole.detach())]
            if link.shards is not None:
                pairs = link.shards.own_parts(whole)
                link.shards.is_exposed = True
            for local, own in pairs:
                own = own.to(local.device)
                local.copy_(torch.where(local.to(own.dtype) == own, local, own))
            link.point()
