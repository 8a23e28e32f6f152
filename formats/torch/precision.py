"""Marks what a model computes in float32 on purpose: with autocast off, or from tensors that it has widened.

In a float32 model those casts do nothing, so `torch.export` keeps no trace of them.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_CASTS = (Tensor.float, Tensor.to, Tensor.type, Tensor.type_as)
_NAMES_FLOAT32 = re.compile(r"float32|torch\.float\b")


def _names_float32() -> bool:
    """Only the caller's text tells `x.to(torch.float32)` from `x.to(other.dtype)`."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("torch.", "pir_opt.")):
        frame = frame.f_back
    first, last, start, end = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    lines = linecache.getlines(frame.f_code.co_filename)[first - 1 : last] if first and last else []
    call = "".join([*lines[:-1], lines[-1][:end]])[start:] if lines else ""
    return bool(_NAMES_FLOAT32.search(re.split(r"\.(?:to|type|type_as)\(", call)[-1]))


class _Marking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.wide: dict[int, Tensor] = {}
        self.autocast_is_off = [False]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _CASTS:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) or result.dtype != torch.float32 or not args[0].is_floating_point():
                return result
            only_moves = func is Tensor.to and not any(
                isinstance(x, torch.dtype | Tensor) for x in (*args[1:], *kwargs.values())
            )
            is_wide = id(args[0]) in self.wide if only_moves else func is Tensor.float or _names_float32()
            if result is args[0] and is_wide != (id(result) in self.wide):
                # Another name, so that the operand keeps its own mark. It is the same tensor, even under `no_grad`.
                with torch.enable_grad() if result.requires_grad else nullcontext():
                    result = torch.ops.aten.alias(result)
        else:
            floats = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
            is_wide = bool(floats) and (self.autocast_is_off[-1] or all(id(x) in self.wide for x in floats))
            if not is_wide:
                return func(*args, **kwargs)
            with annotate({"in_float32": True}):
                result = func(*args, **kwargs)
        self.wide.update((id(y), y) for y in tree_leaves(result) if is_wide and isinstance(y, Tensor))
        return result


@contextmanager
def float32_marked() -> Iterator[None]:
    mode, enter, leave = _Marking(), torch.autocast.__enter__, torch.autocast.__exit__

    # Export would wrap a region in a graph of its own, which loses the marks. One that changes nothing is left out.
    def entering(autocast: Any) -> Any:
        mode.autocast_is_off.append(not autocast._enabled)
        return enter(autocast) if False in mode.autocast_is_off[1:] else autocast

    def leaving(autocast: Any, *error: Any) -> Any:
        was_entered = False in mode.autocast_is_off[1:]
        mode.autocast_is_off.pop()
        return leave(autocast, *error) if was_entered else False

    with patch.object(torch.autocast, "__enter__", entering), patch.object(torch.autocast, "__exit__", leaving), mode:
        yield
