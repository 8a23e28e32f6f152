"""Kernels on infinities, NaN, zeros and integers, against Paddle."""

import numpy as np
import pytest
from op_evaluation import by_result, evaluate, paddle_arguments
from op_inputs import case

from pir_opt import api

NAN, INF = np.nan, np.inf
FLOATS = np.array([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -2.5, 100, -100, 1e-30], np.float32)
INTEGERS = np.array([0, 1, -1, 2, -2, 3, -7, 11])
X, Y = (grid.ravel().copy() for grid in np.meshgrid(FLOATS, FLOATS))
ROWS = np.array([[1, NAN, 3], [NAN, 2, 1], [2, 1, NAN], [INF, 1, INF], [-INF, -INF, -INF], [0, -0.0, 0]], np.float32)


def paddle_argmax(x, axis):
    return x.argmax(axis)


def paddle_argmin(x, axis):
    return x.argmin(axis)


CASES = [
    *(case(op, x=FLOATS) for op in ("relu", "exp", "tanh", "abs", "log", "square", "isnan", "isfinite")),
    *(case(op, x=X, y=Y) for op in ("add", "multiply", "divide", "maximum", "minimum")),
    # Odd powers are left out: Paddle's CPU kernel drops the sign of an infinite result.
    *(case("pow", x=FLOATS, y=y) for y in (0.0, 2.0, -2.0)),
    *(case("pow", x=INTEGERS, y=y) for y in (0.0, 2.0, 3.0, 2.5)),
    case("pow", x=np.array([3, -3]), y=39.0),
    case("exp", x=INTEGERS),
    case("clip", x=FLOATS, min=-1.0, max=1.0),
    *(case(op, x=ROWS, axis=[1]) for op in ("sum", "mean", "max", "min")),
    case("argmax", paddle=paddle_argmax, x=ROWS, axis=1),
    case("argmin", paddle=paddle_argmin, x=ROWS, axis=1),
]


@pytest.mark.parametrize("case", CASES, ids=[case.op for case in CASES])
def test_edge_values_match_paddle(case):
    paddle = pytest.importorskip("paddle")
    b, feeds, _, results = case.build()
    ours = evaluate(b.ops, feeds)(results[0])
    theirs = by_result(case.paddle(**paddle_arguments(paddle, case)), results)[0].numpy()
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-7)


@pytest.mark.parametrize("backend", ["sim", "mpi"])
def test_a_maximum_over_ranks_keeps_a_nan(backend):
    if backend == "mpi":
        pytest.importorskip("mpi4py")
    b = api.Builder({"dp": 2})
    b.output("y", b.input("x", [2, 3], [api.Shard(0)]).max(0))
    result = api.run(api.lower(b.build()), feeds={"x": [[[NAN, 1, 1], [2, NAN, 2]]]}, backend=backend)
    np.testing.assert_array_equal(result["y"], [[NAN, NAN, 2]])
