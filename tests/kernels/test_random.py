"""The random ops: their distributions, their seeds, and that a tile draws its part of the whole."""

import numpy as np
import pytest
from op_case import OpCase
from op_evaluation import build_backward, evaluate

from pir_opt.kernels.dispatch import BoundKernel

SAMPLE = (200, 250)
DRAWS = {"uniform": {"min": -1.0, "max": 3.0}, "gaussian": {}, "truncated_gaussian_random": {}}


def run(op, tile=None, op_id=0, step=0, **arguments):
    """The op's results. `tile` is the global shape and the offset in it."""
    b, feeds, _, _ = OpCase(op, arguments).build()
    *before, last = b.ops
    if tile:
        last.set_attr("rng_shape", tile[0])
        last.set_attr("rng_offset", tile[1])
    return BoundKernel(last, op_id)(list(map(evaluate(before, feeds), last.operands)), step=step)


def test_uniform_fills_its_range_evenly():
    (drawn,) = run("uniform", shape=SAMPLE, min=-1.0, max=3.0)
    counts, _ = np.histogram(drawn, 8, (-1, 3))
    assert counts.sum() == drawn.size
    np.testing.assert_allclose(counts / drawn.size, 1 / 8, atol=0.006)


def test_gaussian_has_the_normal_quantiles():
    (drawn,) = run("gaussian", shape=SAMPLE, mean=1.0, std=2.0)
    np.testing.assert_allclose(np.quantile(drawn, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]), [-3, -1, 1, 3, 5], atol=0.1)


@pytest.mark.parametrize(("a", "b"), [(-1.0, 2.0), (3.0, 9.0), (-9.0, -3.0), (21.0, 22.0)])
def test_truncated_gaussian_is_the_normal_between_its_bounds(a, b):
    (drawn,) = run("truncated_gaussian_random", shape=SAMPLE, mean=1.0, std=2.0, a=a, b=b)
    points = np.linspace(a, b, 10001)
    assert a <= drawn.min() and drawn.max() <= b
    assert drawn.mean() == pytest.approx(np.average(points, weights=np.exp(-((points - 1) ** 2) / 8)), abs=0.02)


@pytest.mark.parametrize("op", DRAWS)
def test_a_tile_is_part_of_the_whole(op):
    (whole,) = run(op, shape=(5, 7), **DRAWS[op])
    (part,) = run(op, tile=((5, 7), (3, 2)), shape=(2, 4), **DRAWS[op])
    np.testing.assert_array_equal(part, whole[3:, 2:6])


@pytest.mark.parametrize("op", DRAWS)
@pytest.mark.parametrize("change", [{"step": 1}, {"op_id": 1}])
@pytest.mark.parametrize("seed", [0, 5])
def test_only_a_seed_repeats_the_numbers(op, change, seed):
    arguments = {"shape": (5, 7), "seed": seed, **DRAWS[op]}
    assert np.array_equal(run(op, **arguments), run(op, **change, **arguments)) == bool(seed)


@pytest.mark.parametrize(("mode", "factor"), [("upscale_in_train", 4 / 3), ("downgrade_in_infer", 1)])
def test_dropout_and_its_gradient_apply_one_mask(mode, factor):
    case = OpCase("dropout", {"x": np.ones(SAMPLE, np.float32), "p": 0.25, "mode": mode}, differentiate=("x",))
    b, feeds, operands, results = case.build()
    _, (out_grad,), gradients = build_backward(case, b, feeds, operands, results)
    out, mask, x_grad = evaluate(b.ops, feeds)([*results, gradients["x"]])
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(out, mask * factor, rtol=1e-6)
    np.testing.assert_allclose(x_grad, out_grad * mask * factor, rtol=1e-6)


def mask_of(shape=(5, 7), **arguments):
    return run("dropout", x=np.ones(shape, np.float32), p=0.5, **arguments)[1]


def test_a_dropout_tile_is_part_of_the_whole():
    np.testing.assert_array_equal(mask_of((2, 4), tile=((5, 7), (3, 2))), mask_of()[3:, 2:6])


def test_a_seed_op_with_the_dropouts_id_gives_the_same_mask():
    (seed,) = run("seed", op_id=4, step=2)
    np.testing.assert_array_equal(mask_of(seed_tensor=seed, op_id=9), mask_of(op_id=4, step=2))


@pytest.mark.parametrize("fix_seed", [False, True])
def test_only_a_fixed_seed_repeats_the_mask(fix_seed):
    assert np.array_equal(mask_of(seed=3, fix_seed=fix_seed), mask_of(seed=3, fix_seed=fix_seed, step=1)) == fix_seed
