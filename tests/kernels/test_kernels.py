"""Every op's kernel and gradient, against Paddle in eager mode."""

import ml_dtypes
import numpy as np
import pytest
from op_case import all_cases, case_ids
from op_evaluation import TOLERANCES, build_backward, by_result, evaluate, members, paddle_arguments

from pir_opt.dialects.dist.tensors import Spec
from pir_opt.dialects.opdef.calls import call_of
from pir_opt.dialects.opdef.rule import WHOLE
from pir_opt.kernels.dtypes import is_float

CASES = all_cases()


def over_cases(chosen):
    pairs = zip(CASES, case_ids(CASES))
    return pytest.mark.parametrize("case", [pytest.param(case, id=name) for case, name in pairs if chosen(case)])


@pytest.fixture(scope="module")
def paddle():
    return pytest.importorskip("paddle")


def assert_same(ours, theirs, what):
    for mine, tensor in zip(members(ours), members(theirs), strict=True):
        expected = tensor if isinstance(tensor, np.ndarray) else tensor.numpy()
        if expected.dtype == np.uint16:  # How Paddle hands out bfloat16.
            expected = expected.view(ml_dtypes.bfloat16)
        assert (mine.shape, mine.dtype) == (expected.shape, expected.dtype), what
        if is_float(mine.dtype):
            tolerance = TOLERANCES[mine.dtype.name]
            np.testing.assert_allclose(
                mine.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance, err_msg=what
            )
        else:
            np.testing.assert_array_equal(mine, expected, err_msg=what)


@over_cases(lambda case: True)
def test_verifies_and_runs_and_its_rules_fit(case):
    b, feeds, operands, results = case.build()
    if case.differentiate:
        build_backward(case, b, feeds, operands, results)
    evaluate(b.ops, feeds)
    for call in map(call_of, b.ops):
        for name, dims in call.sharding_rule.dims.items():
            specs = [spec for spec in members(getattr(call, name)) if isinstance(spec, Spec)]
            for spec, letters in zip(specs, [dims] * len(specs) if isinstance(dims, str) else dims):
                named = letters.replace(WHOLE, "")
                assert len(letters) == spec.ndim and len(set(named)) == len(named), (call.definition.name, name)


@over_cases(lambda case: case.paddle)
def test_results_match_paddle(paddle, case):
    b, feeds, _, results = case.build()
    content = evaluate(b.ops, feeds)
    expected = by_result(case.paddle(**paddle_arguments(paddle, case)), results)
    assert len(expected) <= len(results)
    for index, (result, theirs) in enumerate(zip(results, expected)):
        if theirs is not None:
            assert_same(content(result), theirs, f"result {index}")


@over_cases(lambda case: case.paddle and case.differentiate)
def test_gradients_match_paddle(paddle, case):
    b, feeds, operands, results = case.build()
    seeded, out_grads, gradients = build_backward(case, b, feeds, operands, results)
    content = evaluate(b.ops, feeds)
    arguments = paddle_arguments(paddle, case, case.differentiate)
    outputs = members(by_result(case.paddle(**arguments), results)[seeded])
    seeds = paddle_arguments(paddle, type(case)(case.op, {"seeds": out_grads}))["seeds"]
    paddle.autograd.backward(outputs, seeds)
    for name in case.differentiate:
        assert_same(content(gradients[name]), [tensor.grad for tensor in members(arguments[name])], f"{name}_grad")
