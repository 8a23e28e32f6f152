"""Runs a `pir.tiled` on NumPy arrays, tile by tile."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ..analysis.execution.tiles import Passed, TileLoop, TileProgram
from ..dialects.opdef.operation import Op, ops_of, spec_of
from ..kernels.dispatch import BoundKernel, run_ops
from ..kernels.dtypes import Array, numpy_dtype


class BoundLoop:
    def __init__(self, op: Op, exact: Collection[str]) -> None:
        """`exact` is as for a kernel."""
        self.loop = TileLoop(op)
        self.exact = exact
        self._programs: dict[int, tuple[TileProgram, list[Op | BoundKernel]]] = {}

    def _program(self, units: int) -> tuple[TileProgram, list[Op | BoundKernel]]:
        if units not in self._programs:
            program = self.loop.tile_program(units)
            ops = [op for op in ops_of(program.block) if not op.definition.declares]
            steps = [op if op.definition.is_plumbing else BoundKernel(op, 0, self.exact) for op in ops]
            self._programs[units] = (program, steps)
        return self._programs[units]

    def _dtype(self, value: SSAValue) -> Any:
        if spec_of(value).dtype in self.exact:
            return np.float64
        return numpy_dtype(spec_of(value).dtype)

    def _piece(self, whole: Array, passed: Passed, start: int, stop: int) -> Array:
        if passed.dim is None:
            return whole
        scale = whole.shape[passed.dim] // self.loop.units
        return whole[(slice(None),) * passed.dim + (slice(start * scale, stop * scale),)]

    def __call__(self, inputs: Mapping[SSAValue, Array], rank: int) -> list[Array]:
        units = self.loop.units
        count = self.loop.count
        program, _ = self._program(units // count)
        results = [np.zeros(spec_of(one.outer).shape, self._dtype(one.inner)) for one in program.results]
        for index in range(count):
            start = index * units // count
            stop = (index + 1) * units // count
            program, steps = self._program(stop - start)
            values = {one.inner: self._piece(inputs[one.outer], one, start, stop) for one in program.inputs}
            pieces = {one.inner: self._piece(x, one, start, stop) for one, x in zip(program.results, results)}
            values |= pieces
            run_ops(steps, values, rank)
            for variable, piece in pieces.items():
                piece[...] = values[variable]
        return [x.astype(self._dtype(result)) for x, result in zip(results, self.loop.op.results)]
