"""A size from its text."""

import ast
import operator
from typing import Any

from ..diagnostics import PirError, require
from .polynomials import Symbol, size_of, smaller

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def _read(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.Name(id=name):
            return size_of(Symbol(name))
        case ast.UnaryOp(op=ast.USub()):
            return -_read(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_read(node.left), _read(node.right))
        case ast.Call(func=ast.Name(id="min"), args=[first, second]):
            return smaller(_read(first), _read(second))
        case ast.Call(func=ast.Name(id=name), args=[]):
            fields = {str(keyword.arg): operator.index(_read(keyword.value)) for keyword in node.keywords}
            symbol = Symbol(name, **fields)
            require(0 <= symbol.least <= symbol.most, f"'{name}' needs 0 <= least <= most")
            return size_of(symbol)
    raise SyntaxError


def read_size(text: str) -> Any:
    """The reverse of `text_of` with `Symbol.declaration`."""
    try:
        return _read(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, ValueError, ZeroDivisionError):
        raise PirError(f"'{text}' is not a size", hint="write 2 * rows, or length(least=2, most=4096) - 1") from None
