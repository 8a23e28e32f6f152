"""Decides in which type each op of a traced model computes.

A model that will train in 16 bits is traced with 16-bit weights. Whatever it widens itself then shows in the trace, as
it would in PyTorch. A trace in float32 cannot show that, so there the ops are marked for `--master-weights`.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_CASTS = (Tensor.float, Tensor.to, Tensor.type, Tensor.type_as)
# These three sets follow the policies of PyTorch's autocast on a GPU, by the names of the functions.
_MATMULS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "addmv", "addbmm"),
    *("baddbmm", "einsum", "tensordot", "multi_dot", "linalg_multi_dot", "linalg_matmul", "expert_ffn"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_NEED_FLOAT32 = {
    *("sum", "mean", "prod", "cumsum", "cumprod", "var", "std", "var_mean", "std_mean", "logsumexp", "logcumsumexp"),
    *("softmax", "log_softmax", "softmin", "softplus", "log_sigmoid", "normalize", "cosine_similarity"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "rsqrt", "tan", "sinh", "cosh", "asin", "acos"),
    *("erfinv", "norm", "linalg_norm", "linalg_vector_norm", "renorm", "dist", "cdist", "pdist", "pairwise_distance"),
    *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
}
# A power only needs more range than float16 has, which bfloat16 does have.
_NEED_RANGE = {"pow", "__pow__", "__rpow__", "square"}
# These read only the type or the shape of their other tensor.
_LOOK_AT_OTHERS = {"to", "type_as", "expand_as", "view_as", "reshape_as", "new_tensor", "__set__"}
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class _Mode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # For each autocast region that the model is inside of, whether it turns autocast off.
        self.regions: list[bool] = []

    @property
    def autocast_is_off(self) -> bool:
        return bool(self.regions) and self.regions[-1]


class _SixteenBits(_Mode):
    """Brings the operands of each op to one type. A model that is written for float32 never had to."""

    def __init__(self, low: torch.dtype) -> None:
        super().__init__()
        self.low = low

    def _common_type(self, name: str, args: Any, kwargs: Any, floats: list[Tensor]) -> torch.dtype | None:
        """The type that all operands are cast to, or None to leave them as they are."""
        dtypes = {x.dtype for x in floats}
        if name in _LOOK_AT_OTHERS or not dtypes <= {self.low, torch.float32}:
            return None
        is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place or "out" in kwargs or kwargs.get("inplace"):
            if floats[0] is args[0] and "out" not in kwargs:
                return args[0].dtype
            return None
        if name in _MATMULS:
            if self.low in dtypes and not self.autocast_is_off:
                return self.low
            return torch.float32
        overflows = name in _NEED_RANGE and self.low == torch.float16
        if (name in _NEED_FLOAT32 or name.endswith("_loss") or overflows) and kwargs.get("dtype") is None:
            return torch.float32
        # As in PyTorch's own promotion, a tensor without dimensions does not widen one that has some.
        if len({x.dtype for x in floats if x.ndim}) > 1:
            return torch.float32
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        floats = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
        if not floats:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        dtype = self._common_type(name, args, kwargs, floats)

        def cast(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != dtype:
                return x.to(dtype)
            return x

        if dtype is not None and any(x.dtype != dtype for x in floats):
            args, kwargs = tree_map(cast, (args, kwargs))
        if name in _MATMULS and dtype == torch.float32 and not torch.compiler.is_dynamo_compiling():
            # `--float8` leaves such a matmul alone.
            with annotate({"in_float32": True}):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class _Marking(_Mode):
    """Marks the ops that run with autocast off, or only on tensors that the model has cast to float32.

    In float32 `x.to(y.dtype)` is such a cast too. To take it for one can only keep more precision than was meant.
    """

    def __init__(self) -> None:
        super().__init__()
        self.wide: dict[int, Tensor] = {}

    def _cast(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != torch.float32 or not args[0].is_floating_point():
            return result
        names_a_type = any(isinstance(x, torch.dtype | Tensor) for x in (*args[1:], *kwargs.values()))
        if func is Tensor.to and not names_a_type and id(args[0]) not in self.wide:
            return result
        if result is args[0] and id(result) not in self.wide:
            # Under another name, the operand stays unmarked. It is the same tensor, even under `no_grad`.
            with torch.enable_grad() if result.requires_grad else nullcontext():
                result = torch.ops.aten.alias(result)
        self.wide[id(result)] = result
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _CASTS:
            return self._cast(func, args, kwargs)
        floats = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
        if not floats or not (self.autocast_is_off or all(id(x) in self.wide for x in floats)):
            return func(*args, **kwargs)
        with annotate({"in_float32": True}):
            result = func(*args, **kwargs)
        self.wide.update((id(y), y) for y in tree_leaves(result) if isinstance(y, Tensor))
        return result


@contextmanager
def computing_in(dtype: torch.dtype | None) -> Iterator[None]:
    """For the call of the model inside a trace. Without a 16-bit `dtype`, the model's own types hold."""
    mode: _Mode = _Marking()
    if dtype is not None and dtype.itemsize == 2:
        mode = _SixteenBits(dtype)
    enter = torch.autocast.__enter__
    leave = torch.autocast.__exit__

    # Export would wrap a region in a graph of its own, which loses the marks. So a region is entered only if it turns
    # autocast on, or lies inside one that does.
    def entering(autocast: Any) -> Any:
        mode.regions.append(not autocast._enabled)
        if all(mode.regions):
            return autocast
        return enter(autocast)

    def leaving(autocast: Any, *error: Any) -> Any:
        was_entered = not all(mode.regions)
        mode.regions.pop()
        return was_entered and leave(autocast, *error)

    with patch.object(torch.autocast, "__enter__", entering), patch.object(torch.autocast, "__exit__", leaving), mode:
        yield
