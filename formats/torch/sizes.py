"""Turns the symbolic numbers of `torch.export` into our sizes."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from ...core.diagnostics import PirError
from ...core.sizes import LARGEST, Symbol, Undecided, larger, may_equal, size_of, smaller
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.terms import Term

# A tensor's key in the batch, and one of its dimensions.
Dim = tuple[str, int]
# For the name of each symbol, the dimensions that it stands for.
Varying = Mapping[str, Sequence[Dim]]

# These go by the names of PyTorch's classes for `sympy`.
_OF_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": smaller,
    "Max": larger,
}
_OF_FLOATS: dict[str, Callable[..., Term]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *terms: functools.reduce(operator.mul, terms),
    "Min": lambda *terms: functools.reduce(lambda x, y: x.minimum(y), terms),
    "Max": lambda *terms: functools.reduce(lambda x, y: x.maximum(y), terms),
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Pow": lambda x, y: x.elementwise_pow(y),
    "FloatPow": lambda x, y: x.elementwise_pow(y),
    "OpaqueUnaryFn_sqrt": lambda x: x.sqrt(),
    "OpaqueUnaryFn_log": lambda x: x.log(),
}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": lambda x, y: not may_equal(x, y),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def input_tensors(program: Any, inputs: Sequence[str]) -> dict[str, Any]:
    """The trace's own tensors for the batch."""
    nodes = {node.name: node for node in program.graph.nodes}
    return dict(zip(inputs, (nodes[name].meta["val"] for name in program.graph_signature.user_inputs)))


class TracedSizes:
    """A name whose dimensions the model's code has fixed gets no symbol."""

    def __init__(self, tensors: Mapping[str, Any], varying: Varying) -> None:
        self.values: dict[Any, Any] = {}
        self.shape_env: Any = None
        for name, dims in varying.items():
            # A sequence of one position has nothing left once it is shifted.
            least = 1 + any(dim for _, dim in dims)
            self._name(name, [tensors[key].shape[dim] for key, dim in dims], least)

    def _name(self, name: str, sizes: Sequence[Any], least: int) -> None:
        nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        own = [node.expr for node in nodes if node.expr.is_Symbol and node.expr not in self.values]
        if not own:
            return
        self.shape_env = nodes[0].shape_env
        value = nodes[0].hint
        if value and len(nodes) == len(sizes) and not any(node.expr.is_Integer for node in nodes):
            ranges = [self.shape_env.var_to_range[symbol] for symbol in own]
            least = max(min(least, value), *(int(one.lower) for one in ranges))
            most = min(int(min(one.upper, LARGEST)) for one in ranges)
            most = min([most, *self._ceilings(own)])
            value = size_of(Symbol(name, least, most, value))
        self.values.update(dict.fromkeys(own, value))

    def _ceilings(self, symbols: Sequence[Any]) -> Iterator[int]:
        """A slice of a table of positions gives the guard `min(512, length) == length`, which is a bound."""
        for guard in self.shape_env.guards:
            sides: Any = guard.expr.args
            if not isinstance(guard.expr, sympy.Eq):
                continue
            for least, size in itertools.permutations(sides):
                is_own = self.shape_env.replace(size) in symbols
                if is_own and type(least).__name__ == "Min" and size in least.args:
                    yield from (int(number) for number in least.args if number.is_Integer)

    def follows_from_shapes(self, number: Any) -> bool:
        """Otherwise it depends on the data."""
        if isinstance(number, torch.SymInt | torch.SymFloat):
            return number.node.expr.free_symbols <= self.values.keys()
        return isinstance(number, int)

    def of(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        return self._integer(size.node.expr)

    def _integer(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self.values:
            return self.values[expression]
        name = type(expression).__name__
        if name in _OF_INTEGERS:
            return functools.reduce(_OF_INTEGERS[name], map(self._integer, expression.args))
        if name in ("CeilToInt", "FloorToInt") and type(expression.args[0]).__name__ == "IntTrueDiv":
            top, bottom = map(self._integer, expression.args[0].args)
            if name == "CeilToInt":
                return -(-top // bottom)
            return top // bottom
        raise Undecided(f"the size {expression}")

    def as_tensor(self, b: Emitter, number: Any) -> Term:
        """For a float that Python has worked out from sizes."""

        def term(expression: Any) -> Term:
            if expression.is_Number:
                return Term(b, b.constant(float(expression), "float64"))
            if expression.is_integer:
                return Term(b, b.constant(self._integer(expression), "float64"))
            function = _OF_FLOATS.get(type(expression).__name__)
            if function is None:
                raise Undecided(f"the number {expression}")
            return function(*map(term, expression.args))

        return term(number.node.expr)

    def _holds(self, condition: Any) -> bool:
        if isinstance(condition, sympy.And):
            return all(map(self._holds, condition.args))
        if isinstance(condition, sympy.Or):
            return any(map(self._holds, condition.args))
        if not condition.is_Relational:
            return condition is sympy.true
        try:
            return _COMPARISONS[condition.rel_op](*map(self._integer, condition.args))
        except Undecided:
            return False

    def require_no_guards(self) -> None:
        """A program says only the bounds of its symbols, so the trace must hold for all values between those."""
        if self.shape_env is None:
            return
        for guard in self.shape_env.guards:
            condition = self.shape_env.replace(guard.expr)
            if not self._holds(condition):
                names = {symbol: sympy.Symbol(str(size)) for symbol, size in self.values.items()}
                message = f"the model's code takes its way only where {condition.xreplace(names)}"
                raise PirError(message, hint="leave that size fixed")
