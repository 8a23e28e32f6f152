"""Traces a Python number that keeps changing, such as an annealed weight, as an input of the program.

A `TracedNumber` takes its place, and notes the arithmetic that the model does on it. Where it meets a tensor it
becomes a feed. Where the model branches on it, or needs its very value, the trace holds only under a
condition.
"""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Integral, Real
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_MATH = ("exp", "log", "sqrt", "cos", "sin", "tanh")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs", "truth")},
    **{name: getattr(math, name) for name in _MATH},
    "is_integer": lambda value: isinstance(value, Integral),
}
# These functions of PyTorch do the same with a tensor of no dimensions as with a number.
_TAKE_TENSORS = {
    *_ARITHMETIC,
    *_COMPARISONS,
    *(f"{side}{name}" for side in "ri" for name in (*_ARITHMETIC, "div")),
    *("div", "multiply", "subtract", "divide", "true_divide", "floor_divide", "remainder"),
    *("where", "masked_fill", "lerp", "clamp", "clip", "clamp_min", "clamp_max"),
}
FEED_PREFIX = "python_number_"


class Formula(NamedTuple):
    """A function of other formulas and plain numbers. Without a function, it is the value with that one label."""

    function: str | None
    operands: tuple[Any, ...]

    def value(self, numbers: Mapping[str, Any]) -> Any:
        if self.function is None:
            return numbers[self.operands[0]]
        operands = (x.value(numbers) if isinstance(x, Formula) else x for x in self.operands)
        return _FUNCTIONS[self.function](*operands)


class Dependence(NamedTuple):
    """How a trace depends on the numbers."""

    feeds: dict[str, Formula]
    # The trace holds while each of these has its value.
    conditions: dict[Formula, Any]

    def holds(self, numbers: Mapping[str, Any]) -> bool:
        return all(formula.value(numbers) == value for formula, value in self.conditions.items())


def is_number(value: Any) -> bool:
    return issubclass(type(value), Real) and type(value) is not bool


class TracedNumber:
    __slots__ = ("_formula", "_numbers")

    def __init__(self, numbers: Numbers, formula: Formula) -> None:
        self._numbers = numbers
        self._formula = formula

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The model's own `isinstance` must see what it would see outside a trace."""
        return type(self._formula.value(self._numbers.values))

    def _fixed(self) -> Any:
        return self._numbers.decided(self._formula)

    def _apply(self, function: str, *operands: Any) -> Any:
        if not all(type(x) is TracedNumber or issubclass(type(x), Real) for x in operands):
            return NotImplemented
        formula = Formula(function, tuple(x._formula if type(x) is TracedNumber else x for x in operands))
        if function in (*_COMPARISONS, "truth"):
            return self._numbers.decided(formula)
        return TracedNumber(self._numbers, formula)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fixed(), name)

    def __bool__(self) -> bool:
        return self._apply("truth", self)

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """With this, PyTorch lets it pass for a tensor until `Numbers` has replaced it."""
        return NotImplemented


def _define_operators() -> None:
    def define(method: str, function: Callable[..., Any]) -> None:
        setattr(TracedNumber, f"__{method}__", function)

    for name in (*_ARITHMETIC, *_COMPARISONS):
        define(name, lambda self, other, name=name: self._apply(name, self, other))
    for name in _ARITHMETIC:
        define(f"r{name}", lambda self, other, name=name: self._apply(name, other, self))
    for name in ("neg", "pos", "abs"):
        define(name, lambda self, name=name: self._apply(name, self))
    for use in (float, int, operator.index, hash, round, str, repr, format, math.floor, math.ceil, math.trunc):
        define(use.__name__, lambda self, *more, use=use: use(self._fixed(), *more))


_define_operators()


class Numbers(TorchFunctionMode):
    """The numbers of one trace, by their labels."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        self.values = values
        self.dependence = Dependence({}, {})
        self._free: dict[str, Tensor] = {}
        self._taken: dict[Formula, Tensor] = {}

    def number(self, label: str) -> TracedNumber:
        return TracedNumber(self, Formula(None, (label,)))

    def blank_feeds(self) -> dict[str, Tensor]:
        """A trace must have its inputs before it knows how many it needs. Those that stay unread are dropped."""
        count = 0
        if self.values:
            count = len(self.values) + 8
        kinds = (torch.float64, torch.int64)
        return {f"{FEED_PREFIX}{index}": torch.empty((), dtype=kinds[index % 2]) for index in range(2 * count)}

    def decided(self, formula: Formula) -> Any:
        value = self.dependence.conditions[formula] = formula.value(self.values)
        return value

    def _feed(self, number: TracedNumber, has_float64: bool) -> Any:
        formula = number._formula
        is_integer = self.decided(Formula("is_integer", (formula,)))
        if formula not in self._taken:
            name = next((name for name, x in self._free.items() if x.is_floating_point() != is_integer), None)
            if name is None:
                return number._fixed()
            self._taken[formula] = self._free.pop(name)
            self.dependence.feeds[name] = formula
        if is_integer or has_float64:
            return self._taken[formula]
        return self._taken[formula].float()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if TracedNumber not in map(type, leaves):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        has_float64 = any(x is torch.float64 or (torch.is_tensor(x) and x.dtype == torch.float64) for x in leaves)
        if name in ("tensor", "as_tensor") and args and type(args[0]) is TracedNumber:
            return func(self._feed(args[0], has_float64), *args[1:], **kwargs)

        def replaced(x: Any) -> Any:
            if type(x) is not TracedNumber:
                return x
            if name in _TAKE_TENSORS and x is not kwargs.get("alpha"):
                return self._feed(x, has_float64)
            return x._fixed()

        def as_tensor(x: Any) -> Any:
            if is_number(x):
                return torch.scalar_tensor(x, dtype=torch.result_type(args[0], x))
            return x

        args, kwargs = tree_map(replaced, (args, kwargs))
        if name in ("clamp", "clip"):
            # Its bounds are both tensors or both numbers.
            args, kwargs = tree_map(as_tensor, (args, kwargs))
        return func(*args, **kwargs)

    @contextmanager
    def tracing(self, feeds: Mapping[str, Tensor]) -> Iterator[None]:
        """For the call of the model. `feeds` are the trace's own tensors for the `blank_feeds`."""

        def traced(name: str) -> Callable[..., Any]:
            def function(x: Any, *more: Any) -> Any:
                if type(x) is TracedNumber:
                    return x._apply(name, x, *more)
                return _FUNCTIONS[name](x, *more)

            return function

        self.dependence = Dependence({}, {})
        self._free = dict(feeds)
        self._taken = {}
        with ExitStack() as stack:
            if self.values:
                for name in _MATH:
                    stack.enter_context(patch.object(math, name, traced(name)))
                stack.enter_context(self)
            yield
