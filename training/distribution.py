"""What `distribute` attaches to a module, so that each of its calls runs a program."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from os import PathLike
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.diagnostics import PirError, UsageError
from ..formats.torch.calling import POSITIONAL, Calling, is_constant
from ..formats.torch.nesting import flattened, is_structure
from ..planning.search.plans import TrainingPlan
from ..torch_runtime.collectives import as_bytes
from .arguments import Arguments
from .batches import BatchForm, rows_in
from .compiling import Compiler
from .forward_pass import ForwardPass, ThroughProgram
from .gradients import trained_links
from .optimizers import NoOptimizers
from .runner import Run, Runner, unwrapped
from .settings import LayoutChoice
from .stepping import follow_all_optimizers

_KEY = "_distribution"
# Of more ways to call the module than this, the one that was used longest ago is compiled again.
_MOST_FORMS = 32


class _Handle:
    """It keeps the distribution out of what a trace may read, and out of a copy of the module."""

    __slots__ = ("distribution",)

    def __init__(self, distribution: Distribution | None = None) -> None:
        self.distribution = distribution

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handle, ()


def distribution_of(model: nn.Module) -> Distribution | None:
    return vars(model).get(_KEY, _Handle()).distribution


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    distribution = distribution_of(model)
    if distribution is None or distribution.is_gathered:
        return model._own_forward(*args, **kwargs)
    return distribution.call(args, kwargs)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    with model.gathered():
        return model._own_generate(*args, **kwargs)


def gathered(model: nn.Module) -> AbstractContextManager[None]:
    """Inside it the module is whole on every rank, and runs its own code. All ranks enter it."""
    distribution = distribution_of(model)
    if distribution is None:
        return nullcontext()
    return distribution.gathered()


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """For DDP's loops. Each backward reduces its gradients, which leaves the same sum in `.grad`."""
    return nullcontext()


def _replace_method(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Libraries read from the signature of `forward` which keys a batch may have."""
    own = getattr(model, name)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    signature = inspect.signature(own)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    method.__name__ = name
    vars(model)[f"_own_{name}"] = own
    vars(model)[name] = MethodType(method, model)


def _require_input_grads_once(model: Any) -> None:
    """`transformers` adds the same hook again whenever checkpointing is turned on, which TRL does in every step."""
    if not hasattr(model, "_require_grads_hook"):
        model._own_enable_input_require_grads()


def _form_of(flat: Mapping[str, Any]) -> list[object]:
    """All about the arguments that a program is made for, but their sizes."""
    form: list[object] = []
    for key, value in flat.items():
        if isinstance(value, Tensor):
            form.append((key, value.ndim, value.dtype, value.requires_grad and torch.is_grad_enabled()))
        elif is_structure(key) or is_constant(value):
            form.append((key, value))
        else:
            hint = "pass tensors and plain values, or call the model inside `with model.gathered():`"
            raise PirError(f"the argument '{key}' is a {type(value).__name__}, which a program cannot take", hint=hint)
    return form


class Distribution(Runner):
    def __init__(
        self, model: nn.Module, arguments: Arguments, read: Collection[str] | None, weights: str | PathLike[str] | None
    ) -> None:
        if distribution_of(model) or unwrapped(model) is not model:
            raise UsageError("distribute takes a plain module, but this one is distributed or compiled already")
        if arguments.fixed.get("pp", 1) > 1 or "micro_batch" in arguments.fixed:
            raise UsageError("your own loop has no pipeline, and cuts its batches itself", hint="use parallelize")
        super().__init__(model, arguments.world)
        self.arguments = arguments
        # The fields of the result that are read, or None for all.
        self.read = read
        # It is there from the first call on.
        self.plan: TrainingPlan | None = None
        self._weights = weights
        self._first_versions = self._versions()
        self._is_broadcast = False
        self._compilers: dict[str, Compiler] = {}
        self._gathered = 0
        self._choice: LayoutChoice
        vars(model).update(
            {_KEY: _Handle(self), "gathered": partial(gathered, model), "no_sync": partial(no_sync, model)}
        )
        _replace_method(model, "forward", _forward)
        if hasattr(model, "generate"):
            _replace_method(model, "generate", _generate)
        for module in model.modules():
            if hasattr(type(module), "enable_input_require_grads"):
                _replace_method(module, "enable_input_require_grads", _require_input_grads_once)

    @property
    def is_gathered(self) -> bool:
        return self._gathered > 0

    @property
    def is_split(self) -> bool:
        return self.plan is not None and any(link.shards for link in self._live.binding.links.values())

    def _versions(self) -> dict[str, tuple[int, int]]:
        return {name: (id(weight), weight._version) for name, weight in self._model.named_parameters()}

    def _share_first_weights(self) -> None:
        """The first call does that, but the module's own code may run before, as for GRPO's first answers."""
        if self._weights is not None or any(weight.is_meta for weight in self._model.parameters()):
            hint = "call the model once first, or load it yourself"
            raise PirError("the model gets its weights only at its first call", hint=hint)
        for weight in self._model.parameters():
            shared = weight.detach().cpu().contiguous()
            self._world.broadcast(shared)
            weight.detach().copy_(shared)
        self._is_broadcast = True

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self.plan is None and not self._is_broadcast:
            self._share_first_weights()
        self._gathered += 1
        try:
            with self._live.gathered() if self.is_split else nullcontext():
                yield
        finally:
            self._gathered -= 1

    def _dtype(self) -> torch.dtype | None:
        device = self.arguments.device.type
        if self.arguments.dtype is None and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
        return self.arguments.dtype

    def _agreed_key(self, batch: Mapping[str, Any], dtype: torch.dtype | None) -> str:
        """The ranks run one program, so they must all call the module alike."""
        error = None
        try:
            key = repr((_form_of(flattened(batch)), dtype, self.read, torch.is_grad_enabled()))
        except PirError as caught:
            error = caught
            key = caught.message
        least, most = self._world.ranges([zlib.crc32(key.encode())])
        if least != most:
            keys = self._world.all_gather(key)
            other = next(rank for rank, own in enumerate(keys) if own != keys[0])
            hint = "put a value that differs into a tensor, and use no_grad and autocast on all ranks or on none"
            raise PirError(f"ranks 0 and {other} call the model differently:\n  {keys[0]}\n  {keys[other]}", hint=hint)
        if error is not None:
            raise error
        return key

    def _new_compiler(self, batch: Mapping[str, Any], dtype: torch.dtype | None) -> Compiler:
        form = BatchForm(batch, has_own_scalars=True)
        model: Any = self._model
        differentiable = [key for key, x in form.tensors.items() if x.requires_grad and torch.is_grad_enabled()]
        rows = max(self._world.all_gather(rows_in(form.shapes)))
        # A compiler keeps its example, which should hold no memory and no graph.
        form = BatchForm(form.blank(form.shapes), has_own_scalars=True)
        settings = self.arguments.settings(rows * self._world.size, dtype)
        settings = settings._replace(fixed={**settings.fixed, "pp": 1}, hands_over=True, is_cut=True)
        return Compiler(model, form, settings, self._changing, Calling(model._own_forward, self.read, differentiable))

    def _compiler_for(self, batch: Mapping[str, Any], dtype: torch.dtype | None, trains: bool) -> Compiler:
        key = self._agreed_key(batch, dtype)
        compiler = self._compilers.pop(key, None) or self._new_compiler(batch, dtype)
        if self.plan is None:
            if self._weights is not None and self._versions() != self._first_versions:
                hint = "leave weights= out when you resume or load a state_dict"
                raise PirError("weights= would overwrite what the model has loaded since distribute", hint=hint)
            optimizers = NoOptimizers(self._model, self._world.size)
            self.plan, _ = self._start(compiler, optimizers, self._weights, self.arguments.options(), trains, batch)
            self._choice = compiler.choice
            if self.is_split:
                follow_all_optimizers()
        compiler.choice = self._choice
        self._compilers[key] = compiler
        for oldest in list(self._compilers)[:-_MOST_FORMS]:
            self._programs.forget(self._compilers.pop(oldest))
        return compiler

    def _of_the_group(self, run: Run) -> dict[str, Tensor]:
        """The rows of all ranks that work on one batch together, as those of tensor parallelism do."""
        world = self._world
        tensors = {key: x.detach() for key, x in run.shaped.pad(run.tensors).items()}
        if world.size > 1:
            tensors = {key: torch.atleast_1d(x) for key, x in tensors.items()}
        data_ranks = run.executable.data_ranks
        groups = [[rank for rank, own in enumerate(data_ranks) if own == number] for number in sorted(set(data_ranks))]
        if len(groups[0]) == 1:
            return tensors
        # Every process must make every group.
        handles = [world.process_group(group, "rows") for group in groups]
        for key, x in tensors.items():
            own = x.to(self.arguments.device).contiguous()
            tensors[key] = own.repeat(len(groups[0]), *[1] * (own.ndim - 1))
            if not world.is_dry_run:
                dist.all_gather(
                    list(as_bytes(tensors[key]).chunk(len(groups[0]))), as_bytes(own), handles[data_ranks[world.rank]]
                )
        return tensors

    def _forward_pass(self, run: Run) -> ForwardPass:
        tensors = self._of_the_group(run)
        rows = rows_in({key: tuple(x.shape) for key, x in tensors.items()})
        feeds = self._feeds(run, tensors, (rows, 1), may_deal=False)
        draw = 0
        if run.executable.draws:
            # From PyTorch's own generator, so that its seed and its saved state decide the dropout.
            draw = int(self._world.numbers([int(torch.randint(1 << 48, (), device="cpu"))])[0][0])
        return ForwardPass(run, feeds, draw, self._raise_anomaly)

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        batch = dict(kwargs)
        if args:
            batch = {POSITIONAL: args, **kwargs}
        dtype = self._dtype()
        wanted = [x for x in (*flattened(batch).values(), *self._model.parameters()) if isinstance(x, Tensor)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in wanted)
        grad_mode = torch.is_grad_enabled()
        with (
            torch.autocast(self.arguments.device.type, enabled=False),
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_mode),
        ):
            compiler = self._compiler_for(batch, dtype, trains)
            run = self._run_for(compiler, batch, trains)
            forward_pass = self._forward_pass(run)
            if trains:
                self._train_with(run.program)
                assert compiler.calling is not None
                inputs = list(compiler.calling.differentiable)
                links = trained_links(self._live.binding, run.program)
                tensors = [*(run.tensors[key] for key in inputs), *(link.tensor for link in links)]
                weights = [link for link in self._live.binding.links.values() if isinstance(link.tensor, nn.Parameter)]
                results: Any = ThroughProgram.apply(forward_pass, inputs, links, weights, *tensors)
                outputs = dict(zip(forward_pass.outputs, results))
                forward_pass.returned.update(outputs)
            else:
                with torch.no_grad(), self._live.lent_to(run.program):
                    outputs = forward_pass.forward()
        assert run.executable.result is not None
        return run.executable.result.filled(outputs)
