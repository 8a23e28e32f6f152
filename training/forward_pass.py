"""One forward pass of a distributed module, for as long as autograd may ask for its backward."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..analysis.training import GRADIENT_SUFFIX
from ..core.diagnostics import PirError
from ..torch_runtime.rank import Anomaly
from .batches import OwnRows
from .binding import TensorLink
from .gradients import gradient_of
from .padding import padded
from .runner import Run

_FORWARD = 0
_BACKWARD = 1


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _versions(links: Iterable[TensorLink]) -> list[int]:
    """They grow with each write to a weight that autograd would see."""
    found: list[int] = []
    for link in links:
        if link.shards is None:
            found.append(link.locals[0]._version)
        else:
            found += [tensor._version for part in link.shards.parts for tensor in (part.local, part.dtensor)]
    return found


class ForwardPass:
    def __init__(self, run: Run, feeds: dict[str, Any], draw: int, on_anomaly: Callable[..., None]) -> None:
        """`on_anomaly` gets the first op that was not finite and the job's results, in a program that checks for it."""
        self.run = run
        self.program = run.program
        self.feeds = feeds
        self.draw = draw
        self.on_anomaly = on_anomaly
        self.saved: dict[Any, Any] | None = None
        self.anomaly: Anomaly | None = None
        # The shape, with its padding, and the type of each output.
        self.outputs: dict[str, tuple[torch.Size, torch.dtype]] = {}
        # The buffers as forward has left them. Another call, or the user, may change them before backward.
        self.buffers: dict[str, Tensor] = {}
        # What the user has got, for as long as they hold it.
        self.returned: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def takes_gradient(self, output: str) -> bool:
        return output + GRADIENT_SUFFIX in self.program.plan.feeds

    def _job(self, number: int, feeds: Mapping[str, Any], saved: dict[Any, Any]) -> dict[str, Tensor]:
        rank = self.program.rank
        rank.anomaly = self.anomaly
        with rank.world.sharing_errors(), torch.autocast(rank.device.type, enabled=False):
            outputs = self.program.run_job(number, feeds, saved, self.draw)
        self.anomaly = rank.anomaly
        return outputs

    def _check(self, results: Iterable[Tensor]) -> None:
        if self.run.executable.request.finds_anomalies:
            self.on_anomaly(self.anomaly, results)

    def _without_padding(self, name: str, x: Tensor) -> Tensor:
        shapes = {key: tuple(given.shape) for key, given in self.run.tensors.items()}
        for size, target in self.run.shaped.targets:
            for dim in size.outputs.get(name, ()):
                x = x.narrow(dim, 0, x.shape[dim] - target + size.of(shapes))
        return x

    def forward(self) -> dict[str, Tensor]:
        """The user may write to an output, so it shares no memory with what backward reads, or with a weight."""
        self.saved = {}
        shards = self._job(_FORWARD, self.feeds, self.saved)
        self._check(shards.values())
        held = [
            *tree_leaves(list(self.saved.values())),
            *self.program.rank.state.values(),
            *self.program.rank.constants,
        ]
        taken = {_address(x) for x in held if isinstance(x, Tensor)}
        outputs: dict[str, Tensor] = {}
        for name, shard in shards.items():
            self.outputs[name] = (shard.shape, shard.dtype)
            output = self._without_padding(name, shard)
            if _address(output) in taken or not output.is_contiguous():
                output = output.clone(memory_format=torch.contiguous_format)
            taken.add(_address(output))
            # Autograd forbids a write to a view that a function has returned.
            outputs[name] = output.detach()
        return outputs

    def keep_buffers(self) -> None:
        variables = self.program.plan.variables
        self.buffers = {key: x.clone() for key, x in self.program.rank.state.items() if variables[key].kind == "buffer"}

    def _refuse_watched_outputs(self) -> None:
        reach = self.run.executable.reach
        assert reach is not None
        for name, x in self.returned.items():
            if name in reach.inner and (x.retains_grad or x._backward_hooks):
                message = f"other outputs are computed from '{name}', and autograd cannot see that part of its gradient"
                raise PirError(message, hint="call the model inside `with model.gathered():`")

    def _unreached(self, gradients: Sequence[Tensor | None]) -> frozenset[str]:
        """The weights that are only behind outputs which no rank has used. As under DDP, they get no gradient."""
        reach = self.run.executable.reach
        assert reach is not None
        if len(set(reach.weights.values())) < 2:
            return frozenset()
        _, is_used = self.program.rank.world.ranges([gradient is not None for gradient in gradients])
        used = (reach.weights.get(name, ()) for name in compress(self.outputs, is_used))
        return frozenset[str]().union(*reach.weights.values()).difference(*used)

    def _seeds(self, gradients: Sequence[Tensor | None]) -> dict[str, Any]:
        rank = self.program.rank
        seeds: dict[str, Any] = {}
        for (name, (shape, dtype)), gradient in zip(self.outputs.items(), gradients):
            if not self.takes_gradient(name):
                continue
            if gradient is None:
                gradient = torch.zeros((), dtype=dtype, device=rank.device).expand(shape)
            seed: Any = padded(gradient, shape, 0)
            if shape:
                seed = OwnRows(seed, rank.world.rank, rank.world.size)
            seeds[name + GRADIENT_SUFFIX] = [seed]
        return seeds

    def backward(
        self, gradients: Sequence[Tensor | None], inputs: Sequence[str], links: Sequence[TensorLink]
    ) -> list[Tensor | None]:
        """From the outputs' gradients to those of the inputs with these names, and of these weights."""
        self._refuse_watched_outputs()
        with patch.dict(self.program.rank.state, self.buffers):
            return self._backward(gradients, inputs, links)

    def _backward(
        self, gradients: Sequence[Tensor | None], inputs: Sequence[str], links: Sequence[TensorLink]
    ) -> list[Tensor | None]:
        if self.saved is None:
            # The graph was retained, but the first backward has used up what forward had kept.
            if self.run.executable.writes_buffers:
                raise PirError("a model that updates its buffers takes only one backward for each forward pass")
            self.forward()
        saved = self.saved
        assert saved is not None
        self.saved = None
        with self.program.handing_over() as shards:
            outputs = self._job(_BACKWARD, self.feeds | self._seeds(gradients), saved)
        self._check([*outputs.values(), *shards.values()])
        found: list[Tensor | None] = []
        for name in inputs:
            gradient = outputs.get(name + GRADIENT_SUFFIX)
            given = self.run.tensors[name]
            if gradient is not None:
                gradient = (
                    gradient[*map(slice, given.shape)].reshape(given.shape).to(given.device, given.dtype, copy=True)
                )
            found.append(gradient)
        unreached = self._unreached(gradients)
        for link in links:
            if all(name in unreached or origin.name in unreached for name, origin in link.origins.items()):
                found.append(None)
            else:
                found.append(gradient_of(link, self.program, shards))
        return found


class ThroughProgram(torch.autograd.Function):
    """Of all `weights`, `links` are the trained ones. The tensors are the inputs that take a gradient, then those."""

    @staticmethod
    def forward(
        ctx: Any,
        forward_pass: ForwardPass,
        inputs: Sequence[str],
        links: Sequence[TensorLink],
        weights: Sequence[TensorLink],
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        outputs = forward_pass.forward()
        ctx.forward_pass = forward_pass
        ctx.inputs = inputs
        ctx.links = links
        ctx.weights = weights
        ctx.versions = _versions(weights)
        forward_pass.keep_buffers()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if not forward_pass.takes_gradient(name)))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise PirError("a distributed module has no second derivative, which create_graph=True asks for")
        if _versions(ctx.weights) != ctx.versions:
            raise PirError("a weight was written to between this forward pass and its backward")
        return None, None, None, None, *ctx.forward_pass.backward(gradients, ctx.inputs, ctx.links)
