"""Runs a deep model with only one layer of each kind, so that tracing it does not take longer with its depth."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def _stacks(model: nn.Module, path: str = "") -> Iterator[tuple[str, list[nn.Module]]]:
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleList | nn.Sequential) and not re.search(r"\d$", name):
            yield path + name, list(child)
        elif not re.search(r"\d$", name):
            yield from _stacks(child, f"{path}{name}.")


def _weights(layer: nn.Module) -> object:
    return [(name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters()]


def _settings(layer: nn.Module) -> object:
    """Floats and numbers of layers differ without changing the cost."""
    plain = (bool, int, str, type(None))
    own = ((key, value) for module in layer.modules() for key, value in vars(module).items())
    named = [
        (key, value)
        for key, value in own
        if isinstance(value, plain) and not re.search("idx|index|_id$|number|^_", key)
    ]
    return [*map(type, layer.modules())], named


def _stand_ins(layers: Sequence[nn.Module]) -> dict[int, int]:
    """For each layer that need not run, one that is like it. That one keeps neighbours with weights like its own."""
    weights = list(map(_weights, layers))
    kinds = [repr(pair) for pair in zip(weights, map(_settings, layers))]
    inner, chosen, kept = range(1, len(layers) - 1), dict[str, int](), {0, len(layers) - 1}
    for index in sorted(inner, key=lambda index: not weights[index - 1] == weights[index] == weights[index + 1]):
        kept.add(chosen.setdefault(kinds[index], index))
    for index in chosen.values():
        for step in (-1, 1):
            nearest = next(
                other for other in range(index + step, len(layers) if step > 0 else -1, step) if other in kept
            )
            kept |= set() if weights[nearest] == weights[index + step] else {index + step}
    return {index: chosen[kinds[index]] for index in inner if index not in kept}


@contextmanager
def layers_skipped(model: nn.Module) -> Iterator[dict[tuple[str, int], int]]:
    """Yields, by its stack and its number, each layer that was skipped, and the number of its stand-in."""
    skipped, last = dict[tuple[str, int], int](), dict[str, Any]()

    def forward(path: str, index: int, like: int | None, run: Any, *args: Any, **kwargs: Any) -> Any:
        given = {id(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        # Only a layer that takes what the one before it gave can pass that on.
        if like is not None and any(id(x) in given for x in tree_leaves(last.get(path))[:1]):
            skipped[path, index] = like
        else:
            last[path] = run(*args, **kwargs)
        return last[path]

    with ExitStack() as stack:
        for path, layers in _stacks(model):
            stand_ins = _stand_ins(layers) if len(set(layers)) == len(layers) else {}
            for index, layer in enumerate(layers) if stand_ins else ():
                stack.enter_context(
                    patch.object(layer, "forward", partial(forward, path, index, stand_ins.get(index), layer.forward))
                )
        yield skipped
