"""Paddle's own training dumps of ops that we decompose, and the ops that only its GPU build takes."""

import numpy as np
import pytest

from pir_opt import api

paddle = pytest.importorskip("paddle")
F, C = paddle.nn.functional, paddle._C_ops
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


X, IMAGES, ROWS = normal(4, 6, 8), normal(2, 4, 6, 6), np.array([3, 0])
CASES = {
    "bmm": (lambda x: paddle.bmm(x, x), normal(2, 4, 4)),
    "einsum": (lambda x, y: paddle.einsum("abc,cd->abd", x, y), X, normal(8, 3)),
    "relu6": (lambda x: F.relu6(x * 4), X),
    "selu": (F.selu, X),
    "hardsigmoid": (F.hardsigmoid, X),
    "softplus twice": (lambda x: F.softplus(F.softplus(x)), X),
    "elu in place": (lambda x: C.elu_(x * 2, 1.0), X),
    "flip": (lambda x: paddle.flip(x, 1), X),
    "roll": (lambda x: paddle.roll(x, 2, 1), X),
    "unbind": (lambda x: paddle.unbind(x, 1)[2], X),
    "topk": (lambda x: paddle.topk(x, 2)[0], X),
    "scatter": (paddle.scatter, X, ROWS, normal(2, 6, 8)),
    "index_add": (lambda x, k, y: paddle.index_add(x, k, 0, y), X, ROWS, normal(2, 6, 8)),
    "put_along_axis": (lambda x, k: paddle.put_along_axis(x, k, 1.0, 1), normal(2, 4), ROWS[:, None]),
    "huber": (lambda x, y: F.smooth_l1_loss(x, y, "none"), X, normal(4, 6, 8)),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "max_pool": (lambda x: F.max_pool2d(x, 2), IMAGES),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, weight=w, bias=b), IMAGES, normal(4), normal(4)),
    "conv2d_transpose": (F.conv2d_transpose, IMAGES, normal(4, 3, 3, 3)),
    "logsumexp": (lambda x: paddle.logsumexp(x, 1), X),
    "lgamma": (lambda x: paddle.lgamma(x * 3), X),
    "digamma": (lambda x: paddle.digamma(x.abs() * 3 + 0.2), X),
    "erfinv": (lambda x: paddle.erfinv(x.tanh()), X),
    "linear_v2": (lambda x, w, b: C.linear_v2(x, w, b, False), X, normal(8, 3), normal(3)),
    "var": (lambda x: C.var(x, [1], False, True, 1.0), X),
    "std": (lambda x: C.std(x, [1, 2], True, False, 0.0), X),
    "nansum": (lambda x: C.nansum(x, [1], None, False), X),
}
# The same in other ops, for those whose kernel only a GPU has.
STAND_INS = {
    "linear_v2": lambda x, w, b: x @ w + b,
    "var": lambda x: x.var(1),
    "std": lambda x: x.std([1, 2], unbiased=False, keepdim=True),
    "nansum": lambda x: x.sum(1),
}


def dump(function, arrays, with_gradients=True):
    """Paddle's text of the function, and of the gradients of its sine's sum."""
    program = paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program, paddle.static.Program()):
            inputs = [paddle.static.data(f"x{index}", x.shape, x.dtype.name) for index, x in enumerate(arrays)]
            floats = [x for x, array in zip(inputs, arrays) if array.dtype.kind == "f"]
            for x in floats:
                x.stop_gradient = False
            outputs = function(*inputs)
            if with_gradients:
                outputs = [outputs, *paddle.static.gradients([outputs.sin().sum()], floats)]
            for index, value in enumerate(outputs):
                C.set_persistable_value(value, f"out{index}")
    finally:
        paddle.disable_static()
    return api.parse(str(program))


def assert_gives(module, arrays, expected):
    outputs = api.run(module, feeds={f"x{index}": x[None] for index, x in enumerate(arrays)}).outputs
    assert len(outputs) == len(expected)
    for index, array in enumerate(expected):
        np.testing.assert_allclose(outputs[f"out{index}"][0], array, rtol=2e-4, atol=2e-4)


@pytest.mark.filterwarnings("error::pir_opt.core.diagnostics.PirWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_dumped_gradient_is_paddles(name):
    function, *arrays = CASES[name]
    tensors = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") for x in arrays]
    out = STAND_INS.get(name, function)(*tensors)
    gradients = paddle.grad(out.sin().sum(), [x for x in tensors if not x.stop_gradient])
    assert_gives(dump(function, arrays), arrays, [x.numpy() for x in (out, *gradients)])


def test_nextafter_is_exact():
    x = np.array([0, 1, -1, 2, 1e-45, 1.2e-38, 3.4028235e38, np.inf, -np.inf, 0.3, 1.9999999], "float32")
    for y in (np.full_like(x, np.inf), np.full_like(x, -np.inf), x):
        module = dump(lambda x, y: [paddle.nextafter(x, y)], [x, y], with_gradients=False)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(
                api.run(module, feeds={"x0": x[None], "x1": y[None]}).outputs["out0"][0], np.nextafter(x, y)
            )


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
def test_a_fused_epilogue_is_a_linear_layer_and_its_activation(activation):
    arrays = [normal(4, 8), normal(8, 128), normal(128)]
    module = dump(lambda *xs: C.fused_gemm_epilogue(*xs, False, False, activation)[:1], arrays, with_gradients=False)
    out = F.linear(*map(paddle.to_tensor, arrays))
    assert_gives(module, arrays, [{"none": out, "relu": F.relu(out), "gelu": F.gelu(out, True)}[activation].numpy()])


def test_a_linear_layers_gradients_are_added_to_the_earlier_ones():
    arrays = x, g, weight, bias = [X, normal(4, 6, 3), normal(8, 3), normal(3)]
    types = [f"tensor<{'x'.join(map(str, array.shape))}xf32>" for array in arrays]
    lines = [f'%x{index} = pd_op.data() {{name = "x{index}"}} : {own}' for index, own in enumerate(types)]
    signature = f"({', '.join(types)}) -> ({', '.join(types[2:])})"
    lines.append(f'%0, %1 = "pd_op.fused_linear_param_grad_add"(%x0, %x1, %x2, %x3) : {signature}')
    lines += [f'pir.shadow_output(%{index}) {{output_name = "out{index}"}}' for index in range(2)]
    module = api.parse("\n".join(lines))
    assert_gives(module, arrays, [weight + np.einsum("abc,abd->cd", x, g), bias + g.sum((0, 1))])


def test_tokens_go_to_experts_and_back_as_in_paddles_reference():
    from paddle.incubate.nn.functional.moe_gate_dispatch import math_moe_gate_dispatch

    arrays = [normal(8, 5), normal(8, 4)]
    expected = [x.numpy() for x in math_moe_gate_dispatch(*map(paddle.to_tensor, arrays), None, 2, 8, True)]
    combined = (expected[0][expected[2].T] * expected[1][..., None]).sum(1)

    results = "tensor<32x5xf32>, tensor<8x2xf32>, tensor<2x8xi32>, tensor<4xi64>, tensor<8x2xi32>"
    text = f"""
        %x = pd_op.data() {{name = "x0"}} : tensor<8x5xf32>
        %s = pd_op.data() {{name = "x1"}} : tensor<8x4xf32>
        %0, %1, %2, %3, %4 = "pd_op.moe_gate_dispatch"(%x, %s) {{k = 2, capacity = 8, use_pad = true}}
            : (tensor<8x5xf32>, tensor<8x4xf32>) -> ({results})
        %t = pd_op.transpose(%2) {{perm = [1, 0]}} : tensor<8x2xi32>
        %5 = "pd_op.moe_combine"(%0, %1, %t) : (tensor<32x5xf32>, tensor<8x2xf32>, tensor<8x2xi32>) -> tensor<8x5xf32>
    """
    text += "\n".join(f'pir.shadow_output(%{index}) {{output_name = "out{index}"}}' for index in range(6))
    assert_gives(api.parse(text), arrays, [*expected, combined])
