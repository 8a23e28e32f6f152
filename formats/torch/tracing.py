"""Has `torch.export` trace a model, and refuses what the trace would freeze."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from traceback import format_tb
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from ...core.diagnostics import PirError, nearest
from ..frames import last_frame
from .autograd import autograd_kept, refuse_hooks
from .decompositions import decomposition_table
from .experts import experts_kept_whole
from .precision import float32_marked
from .python_state import changes, plain_attributes, python_state


@contextmanager
def _assignments_kept(model: Any) -> Iterator[None]:
    """Export sees a buffer change only in place, so `self.buffer = new` becomes a last `copy_`."""
    before = [(layer, name, old) for layer in model.modules() for name, old in layer.named_buffers(recurse=False)]
    yield
    updates = []
    for layer, name, old in before:
        if (new := getattr(layer, name)) is not old:
            setattr(layer, name, old)
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise PirError(f"{type(layer).__name__} gives its buffer '{name}' another shape or dtype")
            updates.append((old, new.detach().clone()))
    for old, new in updates:
        old.copy_(new)


def _refuse_nested_data(batch: Mapping[str, Any]) -> None:
    for key, value in batch.items():
        arrays = (isinstance(leaf, torch.Tensor | np.ndarray) for leaf in tree_leaves(value))
        if not torch.is_tensor(value) and any(arrays):
            hint = "wrap the model in one that takes each tensor as an argument"
            raise PirError(f"'{key}' holds data but is no tensor, so it would become a constant", hint=hint)


def named_outputs(result: Any, others: Collection[str] | None) -> dict[str, Any]:
    """Beside a loss come the `others`, or for None all that are one number."""
    if hasattr(result, "loss") and not isinstance(result, Mapping):
        result = {name: getattr(result, name) for name in getattr(result, "_fields", None) or vars(result)} | {
            "loss": result.loss
        }
    if isinstance(result, Mapping):
        found = {key: value for key, value in result.items() if torch.is_tensor(value)}
    elif torch.is_tensor(result) and result.ndim == 0:
        found = {"loss": result}
    else:
        leaves = filter(torch.is_tensor, tree_leaves(result))
        found = {f"out{index or ''}": leaf for index, leaf in enumerate(leaves)}
    for name in (name for name in others or () if name not in found):
        raise PirError(f"the model has no output '{name}'", hint=nearest(name, found))
    if "loss" not in found or found["loss"].ndim:
        return found
    names = [name for name, x in found.items() if x.ndim == 0] if others is None else others
    return {name: found[name] for name in ("loss", *names)}


class _Call(NamedTuple):
    outputs: list[str]
    # What it has changed in Python, and the attributes that it has left, which export puts back.
    changed: list[str]
    attributes: dict[Any, dict[str, object]]


class _Wrapper(torch.nn.Module):
    """It returns only tensors."""

    def __init__(self, model: Any, batch: Mapping[str, Any], others: Collection[str] | None, noted: Any) -> None:
        super().__init__()
        self.model = model

        def forward(**tensors: Any) -> Any:
            before = python_state(model)
            with _assignments_kept(model), autograd_kept(), float32_marked():
                found = named_outputs(model(**{**batch, **tensors}), others)
            noted(_Call(list(found), changes(before, python_state(model)), plain_attributes(model)))
            return tuple(found.values())

        self.call = forward

    def forward(self, **tensors: Any) -> Any:
        return self.call(**tensors)


def exported(model: Any, batch: Mapping[str, Any], others: Collection[str] | None) -> tuple[Any, list[str]]:
    """The graph, and the names of its outputs."""
    refuse_hooks(model)
    _refuse_nested_data(batch)
    # New ones, since export takes two arguments that are one tensor for one input.
    tensors = {key: torch.empty(x.shape, dtype=x.dtype) for key, x in batch.items() if torch.is_tensor(x)}
    calls: list[_Call] = []
    wrapper = _Wrapper(model, batch, others, calls.append)

    def is_repeated(program: Any) -> bool:
        """What the first call sets is harmless if the second leaves it, and computes the same."""
        with ExitStack() as stack:
            for module, attributes in calls[0].attributes.items():
                stack.enter_context(patch.dict(vars(module), attributes))
            again = torch.export.export(wrapper, (), tensors, strict=False)
        return not calls[-1].changed and str(again.graph) == str(program.graph)

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), experts_kept_whole(torch, model):
            # Export would otherwise write the whole graph's code anew for each `no_grad` in it.
            with torch.enable_grad(), preserve_node_meta(), _use_lazy_graph_module(True):
                program = torch.export.export(wrapper, (), tensors, strict=False)
                frozen = [] if not calls[0].changed or is_repeated(program) else calls[0].changed
            if frozen:
                hint = "draw with torch.rand, and count in a buffer"
                raise PirError(
                    f"each forward pass changes {' and '.join(frozen[:3])}, which a trace would freeze", hint=hint
                )
            return program.run_decompositions(decomposition_table(torch)), calls[0].outputs
    except PirError:
        raise
    except GuardOnDataDependentSymNode as error:
        message = "torch.export cannot trace the model: its Python code depends on a tensor's values"
        hint = "use torch.cond or torch.where; for transformers, set a layerdrop to 0"
        raise PirError(message, last_frame("".join(format_tb(error.__traceback__)), outside="torch"), hint) from error
    except Exception as error:
        raise PirError(f"torch.export cannot trace the model: {str(error).strip()[:2000]}") from error
