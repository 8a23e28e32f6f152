"""`func.func` and `func.call`. Whatever reads a program sees it with its calls inlined.

A function's ops may differ from call to call in an attribute, such as their layer. Then the op holds a symbol, as in
`struct_name = @layer`, and each call gives the value under that name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ..opdef.operation import Op, kind_of, ops_of, replace_uses, set_ops, walk
from ..opdef.values import from_attribute
from .module import clone_op, inside, programs_of

FUNCTION, CALL, RETURN = "func.func", "func.call", "func.return"
_MOST_OPS = 10_000_000


def _holders(module: ModuleOp) -> list[Block]:
    """A module's functions are for all of it, and a per-rank program has its own."""
    programs = (op for op in programs_of(module) if op.regions and op.regions[0].blocks)
    return [*map(inside, programs), module.body.block]


def has_functions(module: ModuleOp) -> bool:
    return any(op.name in (FUNCTION, CALL) for block in _holders(module) for op in ops_of(block))


def name_of_function(op: Op) -> str:
    """That of a function, or of the one that a call names."""
    found = op.get_attr_or_prop("sym_name" if op.name == FUNCTION else "callee")
    return found.string_value() if isinstance(found, SymbolRefAttr) else from_attribute(found) if found else ""


def body_of(function: Op) -> tuple[Block, list[Op], Op]:
    """Its block, its ops, and the return that follows them."""
    blocks = [block for region in function.regions for block in region.blocks]
    *ops, end = ops_of(blocks[0]) if len(blocks) == 1 and blocks[0].first_op else [None]
    if end is None or end.name != RETURN:
        raise PirError("the function should be one block that ends in func.return", function)
    return blocks[0], ops, end  # pyright: ignore[reportReturnType]


def called_by(ops: Sequence[Op]) -> set[str]:
    return {name_of_function(op) for op in walk(ops) if op.name == CALL}


class _Inliner:
    def __init__(self, functions: Sequence[Op]) -> None:
        self.functions, self.count = dict[str, Op](), 0
        for function in functions:
            if self.functions.setdefault(name_of_function(function), function) is not function:
                raise PirError(f"two functions are called @{name_of_function(function)}", function)

    def inline_all(self, block: Block, callers: Sequence[str] = ()) -> None:
        set_ops(block, list(self._inlined([op for op in ops_of(block) if op.name != FUNCTION], callers)))

    def _inlined(self, ops: Sequence[Op], callers: Sequence[str]) -> Iterator[Op]:
        for op in ops:
            if op.name == CALL:
                yield from self._call(op, callers)
                continue
            for inner in (block for region in op.regions for block in region.blocks):
                self.inline_all(inner, callers)
            yield op

    def _call(self, call: Op, callers: Sequence[str]) -> Iterator[Op]:
        name = name_of_function(call)
        if name not in self.functions or name in callers:
            raise PirError(f"@{name} calls itself" if name in callers else f"there is no function @{name}", call)
        block, ops, end = body_of(self.functions[name])
        for given, declared in ((call.operand_values, block.args), (call.results, end.operand_values)):
            if list(map(kind_of, given)) != list(map(kind_of, declared)):
                raise PirError(f"the types of this call are not those of @{name}", call)
        self.count += len(ops) + 1
        if self.count > _MOST_OPS or len(callers) > 64:
            raise PirError("these calls nest too deeply, or stand for too many ops", call)
        values: dict[SSAValue, SSAValue] = dict(zip(block.args, call.operand_values))
        copies = [clone_op(op, values) for op in ops]
        for op in walk(copies):
            for key, symbol in op.attributes.items():
                if isinstance(symbol, SymbolRefAttr) and symbol.string_value() in call.attributes:
                    op.attributes[key] = call.attributes[symbol.string_value()]
        for result, returned in zip(call.results, end.operand_values):
            replace_uses(result, values.get(returned, returned))
        call.discard()
        yield from self._inlined(copies, [*callers, name])


def inline_calls(module: ModuleOp) -> None:
    """In place, and the functions go."""
    for block in _holders(module):
        ops = ops_of(block)
        functions = [op for op in ops if op.name == FUNCTION]
        called = called_by(ops)
        for function in functions:
            if name_of_function(function) not in called:
                message = "a module with a function holds nothing else, but for the functions that it calls"
                raise PirError(message, function, "call it, or put the other ops into a function too")
        _Inliner(functions).inline_all(block)
