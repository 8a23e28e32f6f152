"""Fits a `transformers.Trainer` to a model that `distribute` has taken.

It uses what the Trainer documents: `model_wrapped`, its callbacks, and the methods that a subclass may override.
"""

# pyright: reportPrivateImportUsage=false, reportMissingImports=false
from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
import transformers
from torch import nn

from ..core.diagnostics import PirError, UsageError
from ..formats.torch.calling import LOSS
from ..torch_runtime.world import World
from .distribution import Distribution, distribution_of
from .split_tensors import whole_of

# These split, wrap or rebuild the model themselves.
_RIVALS = ("deepspeed", "fsdp", "torch_compile", "auto_find_batch_size", "parallelism_config", "use_liger_kernel")


class _AlreadyParallel(nn.parallel.DistributedDataParallel):
    """The Trainer leaves a model alone that is wrapped already, and finds the model inside one of this class."""

    def __init__(self, module: Any) -> None:
        nn.Module.__init__(self)
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)

    def no_sync(self) -> AbstractContextManager[None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.module.no_sync()


class _WholeState(transformers.TrainerCallback):
    """The Trainer saves the optimizer on rank 0 alone, so all ranks gather its state just before."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.wholes: dict[int, torch.Tensor] = {}

    def gather(self) -> None:
        world = World(PirError)
        for state in self.trainer.optimizer.state.values():
            for value in state.values():
                if hasattr(value, "device_mesh"):
                    whole = whole_of(value, world)
                    if self.trainer.args.should_save:
                        self.wholes[id(value)] = whole.cpu()

    def swap_in(self, optimizer: Any, saved: dict[str, Any]) -> None:
        saved["state"] = {
            index: {key: self.wholes.get(id(value), value) for key, value in state.items()}
            for index, state in saved["state"].items()
        }

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer = self.trainer.optimizer
        # `accelerate` has wrapped it.
        getattr(optimizer, "optimizer", optimizer).register_state_dict_post_hook(self.swap_in)

    def on_save(self, *_: Any, **__: Any) -> None:
        self.wholes.clear()


@contextmanager
def _reading(distribution: Distribution, fields: tuple[str, ...]) -> Iterator[None]:
    before = distribution.read
    distribution.read = fields
    try:
        yield
    finally:
        distribution.read = before


def _read_only_the_loss(trainer: Any, distribution: Distribution) -> None:
    """The Trainer's own `compute_loss` reads nothing else of a model that is given its labels."""
    compute_loss = trainer.compute_loss
    if getattr(compute_loss, "__func__", None) is not transformers.Trainer.compute_loss:
        return

    @wraps(compute_loss)
    def reading(model: Any, inputs: Mapping[str, Any], return_outputs: bool = False, **others: Any) -> Any:
        has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        if return_outputs or has_own_loss or distribution.read is not None:
            return compute_loss(model, inputs, return_outputs, **others)
        with _reading(distribution, (LOSS,)):
            return compute_loss(model, inputs, **others)

    trainer.compute_loss = reading


def _save_whole(trainer: Any, distribution: Distribution) -> None:
    save_model = trainer.save_model
    state = _WholeState(trainer)
    trainer.add_callback(state)

    @wraps(save_model)
    def saving(output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_checkpoint = _internal_call and trainer.optimizer is not None and not trainer.args.save_only_model
        if is_checkpoint and distribution.is_split:
            state.gather()
        with distribution.gathered():
            save_model(output_dir, _internal_call)

    trainer.save_model = saving


def require_suitable(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise UsageError(f"distribute_trainer takes a transformers.Trainer, not a {type(trainer).__name__}")
    rivals = [name for name in _RIVALS if getattr(trainer.args, name, None)]
    if trainer.model_init is not None:
        rivals.append("model_init")
    if rivals:
        raise UsageError(f"distribute_trainer cannot be combined with {rivals[0]}", hint="leave that out")


def adapt_trainer(trainer: Any) -> None:
    distribution = distribution_of(trainer.model)
    assert distribution is not None
    # This adds autocast, as for `bf16=True`, and no DDP.
    trainer.accelerator.prepare_model(trainer.model, device_placement=False, evaluation_mode=True)
    trainer.model_wrapped = _AlreadyParallel(trainer.model)
    _read_only_the_loss(trainer, distribution)
    _save_whole(trainer, distribution)
