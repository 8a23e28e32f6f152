from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from ...dialects.dist.tensors import Spec
from ..dispatch import kernel
from ..dtypes import Array

Results = Sequence[Spec | None]

_ERF_STEPS = 4096
# From here on, erf is 1 in float64.
_ERF_LIMIT = 6
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting from `shape`."""
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    axes = tuple(i for i, size in enumerate(gradient.shape) if i < added or shape[i - added] != size)
    return gradient.sum(axes).reshape(shape)


def _gradients(results: Results, x: Array, y: Array, of_x: Callable[[], Any], of_y: Callable[[], Any]) -> Any:
    """Computes only the gradients that the op yields."""
    wanted = zip(results, (x, y), (of_x, of_y))
    return tuple(spec and summed_to(compute(), operand.shape) for spec, operand, compute in wanted)


def register_unary(functions: dict[str, Callable[[Array], Any]]) -> None:
    def adapted(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
        return lambda x: function(x)

    for name, function in functions.items():
        kernel(name)(adapted(function))


def register_binary(functions: dict[str, Callable[[Array, Array], Any]]) -> None:
    def adapted(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
        return lambda x, y: function(x, y)

    for name, function in functions.items():
        kernel(name)(adapted(function))


register_binary(
    {
        "add": np.add,
        "subtract": np.subtract,
        "multiply": np.multiply,
        "maximum": np.maximum,
        "minimum": np.minimum,
        "fmod": np.fmod,
    }
)


@kernel("divide")
def divide(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return x / y
    if x.size and not y.all():
        raise ZeroDivisionError("integer division by zero")
    return (x - np.fmod(x, y)) // y


@kernel("add_grad")
def add_grad(x: Array, y: Array, out_grad: Array, results: Results) -> Any:
    return _gradients(results, x, y, lambda: out_grad, lambda: out_grad)


@kernel("subtract_grad")
def subtract_grad(x: Array, y: Array, out_grad: Array, results: Results) -> Any:
    return _gradients(results, x, y, lambda: out_grad, lambda: -out_grad)


@kernel("multiply_grad")
def multiply_grad(x: Array, y: Array, out_grad: Array, results: Results) -> Any:
    return _gradients(results, x, y, lambda: out_grad * y, lambda: out_grad * x)


@kernel("divide_grad")
def divide_grad(x: Array, y: Array, out: Array, out_grad: Array, results: Results) -> Any:
    return _gradients(results, x, y, lambda: out_grad / y, lambda: -out_grad * out / y)


@kernel("elementwise_pow")
def elementwise_pow(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return x**y
    # A negative power of an integer rounds towards zero.
    return np.where((y >= 0) | (np.abs(x) == 1), x ** np.abs(y), 0)


@kernel("pow")
def power(x: Array, y: float) -> Array:
    """Paddle converts the exponent to the tensor's dtype."""
    return x ** _as_element(y, x)


@cache
def _erf_table(dtype: np.dtype[Any]) -> Array:
    return np.array([math.erf(i / _ERF_STEPS) for i in range(_ERF_LIMIT * _ERF_STEPS + 1)], dtype)


def _erf_slope(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


def erf(x: Array) -> Array:
    """NumPy has no erf. Three Taylor terms around the nearest entry of a table are exact to float64's rounding."""
    size = np.minimum(np.abs(x), _ERF_LIMIT)
    index = np.rint(np.fmin(size, _ERF_LIMIT) * _ERF_STEPS)
    near = index / _ERF_STEPS
    step = size - near
    series = step * (1 - step * (near - step * (2 * near * near - 1) / 3))
    return np.copysign(_erf_table(x.dtype)[index.astype(np.intp)] + _erf_slope(near) * series, x)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu_slope(x: Array) -> Array:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


register_unary(
    {
        "square": np.square,
        "sqrt": np.sqrt,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "reciprocal": np.reciprocal,
        "abs": np.abs,
        "exp": np.exp,
        "log": np.log,
        "sin": np.sin,
        "cos": np.cos,
        "erf": erf,
        "tanh": np.tanh,
        "sigmoid": sigmoid,
        # As in Paddle, a NaN is not above zero.
        "relu": lambda x: np.where(x > 0, x, 0),
        "rectify": lambda x: np.maximum(x, 0),
        "silu": lambda x: x * sigmoid(x),
    }
)


def _gelu_curve(x: Array, approximate: bool) -> Array:
    return np.tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x)) if approximate else erf(x * math.sqrt(0.5))


@kernel("gelu")
def gelu(x: Array, approximate: bool) -> Array:
    return 0.5 * x * (1 + _gelu_curve(x, approximate))


@kernel("gelu_grad")
def gelu_grad(x: Array, out_grad: Array, approximate: bool) -> Array:
    curve = _gelu_curve(x, approximate)
    bend = (1 - curve * curve) * (1 + 3 * _GELU_CUBIC * x * x) if approximate else np.exp(-0.5 * x * x)
    return out_grad * 0.5 * (1 + curve + _GELU_SLOPE * x * bend)


@kernel("swiglu")
def swiglu(x: Array, y: Array | None) -> Array:
    gate, value = np.split(x, 2, -1) if y is None else (x, y)
    return gate * sigmoid(gate) * value


@kernel("swiglu_grad")
def swiglu_grad(x: Array, y: Array | None, out_grad: Array) -> Any:
    gate, value = np.split(x, 2, -1) if y is None else (x, y)
    gradients = out_grad * value * silu_slope(gate), out_grad * gate * sigmoid(gate)
    return (np.concatenate(gradients, -1), None) if y is None else gradients


def _as_element(number: float, x: Array) -> Any:
    """Paddle converts a setting to the tensor's dtype before it computes."""
    if x.dtype.kind not in "iu":
        return number
    limits = np.iinfo(x.dtype)
    return int(min(max(number, limits.min), limits.max))


@kernel("clip")
def clip(x: Array, min: float, max: float) -> Array:
    if min > max:
        raise ValueError(f"min is {min}, which is above max, {max}")
    return np.clip(x, _as_element(min, x), _as_element(max, x))


@kernel("where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@kernel("where_grad")
def where_grad(condition: Array, x: Array, y: Array, out_grad: Array, results: Results) -> Any:
    return _gradients(results, x, y, lambda: np.where(condition, out_grad, 0), lambda: np.where(condition, 0, out_grad))


@kernel("scale")
def scale(x: Array, scale: float, bias: float, bias_after_scale: bool) -> Array:
    factor, offset = _as_element(scale, x), _as_element(bias, x)
    if offset == 0:
        return x * factor
    return x * factor + offset if bias_after_scale else (x + offset) * factor


# Kernels never write to an array, so a copy may be the array itself. The dispatcher does the casting.
kernel("cast", "assign", "memcpy", "share_data_", "assign_out_", "pir.wait")(lambda x: x)
kernel("assign_grad")(lambda out_grad: out_grad)


@kernel("add_n")
def add_n(inputs: list[Array]) -> Array:
    return reduce(np.add, inputs)


@kernel("increment_")
def increment(x: Array, value: float) -> Array:
    return x + _as_element(value, x)


@kernel("fill_")
def fill(x: Array, value: float) -> Array:
    return np.full_like(x, _as_element(value, x))


register_unary({"log1p": np.log1p, "expm1": np.expm1, "floor": np.floor, "ceil": np.ceil, "atan": np.arctan})
