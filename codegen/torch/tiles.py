"""Writes a `pir.tiled` as a loop around the statements for one tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.execution.order import Execution
from ...analysis.execution.storage import Buffer
from ...analysis.execution.tiles import Passed, TileLoop
from ...core.sizes import Symbol, bounds, example, size_of
from ...dialects.opdef.operation import Op, spec_of
from .statements import Statement
from .syntax import Code, Outer, Temporary, call, code, dtype_literal, literal, text

# From the program for one tile, and the code for each of its feeds and variables, to its statements.
WriteTile = Callable[[Execution, Mapping[Buffer, Code]], list[Statement]]


def _units_in_a_tile(loop: TileLoop) -> Any:
    """Where the tiles differ, it is a symbol that the runtime's `tiles` sets."""
    if isinstance(loop.units, int) and loop.units % loop.count == 0:
        return loop.units // loop.count
    count = loop.op.attr("count")
    _, most = bounds(loop.units)
    return size_of(Symbol("tile", most=max(int(most), 2), example=-(-example(loop.units) // count)))


def _parameter(passed: Passed, whole: Code, stem: str) -> Code:
    if passed.dim is not None:
        whole = call("tile.of", whole, passed.dim)
    return literal(Outer(stem, spec_of(passed.inner), whole))


def loop_statements(
    op: Op, code_for: Callable[[SSAValue], Code], results: Sequence[Temporary], write: WriteTile
) -> Iterator[Statement]:
    loop = TileLoop(op)
    program = loop.tile_program(_units_in_a_tile(loop))
    given: dict[Buffer, Code] = {one.inner: _parameter(one, code_for(one.outer), "given") for one in program.inputs}
    rounding: list[Statement] = []
    for one, result in zip(program.results, results):
        spec = spec_of(one.outer).with_dtype(spec_of(one.inner).dtype)
        total = result
        if spec is not spec_of(one.outer):
            total = Temporary("total", spec, result.layer)
            rounded = code("{total}.to({dtype})", total=total, dtype=dtype_literal(spec_of(one.outer).dtype))
            rounding.append(Statement.assigning(op, [result], rounded, unpacks=False, is_pure=False))
        function = "torch.zeros" if one.dim is None else "torch.empty"
        blank = call(function, spec.shape, dtype=dtype_literal(spec.dtype), device=text("rank.device"))
        yield Statement.assigning(op, [total], blank, unpacks=False, is_pure=False)
        given[one.inner] = _parameter(one, literal(total), "result")
    head = code("for tile in {tiles}", tiles=call("rank.tiles", loop.units, op.attr("count")))
    yield Statement.looping(op, head, write(Execution(program.block), given))
    yield from rounding
