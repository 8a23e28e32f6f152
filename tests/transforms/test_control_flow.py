"""Branches and loops from PyTorch and Paddle train on a mesh, with their own framework's gradients."""

import re
from pathlib import Path

import numpy as np
import pytest
from comparing import assert_same_numbers
from exporting import forked, torch

from pir_opt import api
from pir_opt.checking.proof import prove

__all__ = ["forked"]
PLAN = '[mesh]\ndp = 2\ntp = 2\n[tensors]\nx = ["shard(0)", "replicate"]\n'
PLAN += '"up.weight" = ["replicate", "shard({0})"]\n"down.weight" = ["replicate", "shard({1})"]\n'


def assert_trains(module, weights, x, expected, tmp_path, dims=(0, 1), backends=("sim",)):
    """Also the forward program, whose regions stay."""
    (tmp_path / "plan.toml").write_text(PLAN.format(*dims))
    split = api.transform(module, api.ShardByPlan(plan=str(tmp_path / "plan.toml")))
    step = api.transform(split, api.Backward())
    lowered = api.lower(step)
    assert api.check(step, lowered, prove=True).proved
    products = [line for line in api.to_text(lowered).splitlines() if "pd_op.matmul(" in line]
    assert products and all(line.endswith("tensor<3x4xf32>") for line in products)
    for backend in backends:
        result = api.run(lowered, weights, {"x": x[None]}, backend=backend)
        for name, array in expected.items():
            np.testing.assert_allclose(result[name][0], array, 1e-4, 1e-6, err_msg=name)
    forward = api.lower(split)
    assert api.check(split, forward, prove=True).proved
    products = [line for line in api.to_text(forward).splitlines() if "pd_op.matmul(" in line]
    assert products and all(line.endswith("tensor<3x4xf32>") for line in products)
    for backend in backends:
        ((name, loss),) = api.run(forward, weights, {"x": x[None]}, backend=backend).outputs.items()
        np.testing.assert_allclose(loss[0], expected[name], 1e-5)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.function = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4, bias=False), function

    def layer(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, x):
        return self.function(self, x).square().mean()


def branching(m, x):
    """The branch that is not taken yields NaN."""
    return torch.cond(x.sum() > 0, lambda x: m.layer(x.sqrt()), lambda x: m.layer((-x).log()).sinh() * 2, (x,))


def looping(m, x):
    def turn(i, h):
        return i + 1, torch.cond(h.mean() > 0, m.layer, lambda h: m.layer(h) + h, (h,))

    return torch.while_loop(lambda i, h: i < 3, turn, (torch.tensor(0), x))[1]


def plainly(m, x):
    for _ in range(3):
        x = m.layer(x) if x.mean() > 0 else m.layer(x) + x
    return x


REFERENCES = {branching: lambda m, x: m.layer(x.sqrt()) if x.sum() > 0 else m.layer((-x).log()).sinh() * 2}
REFERENCES[looping] = plainly


@pytest.mark.parametrize("function", REFERENCES)
def test_pytorchs_control_flow(function, tmp_path, forked):
    x = torch.rand(6, 4) + 0.1
    module, weights = api.from_torch(Model(function), {"x": x})
    for sign in (1, -1):
        (loss := (model := Model(REFERENCES[function]))(sign * x)).backward()
        expected = {f"{name}@GRAD": weight.grad for name, weight in model.named_parameters()} | {"loss": loss.item()}
        assert_trains(module, weights, sign * x, expected, tmp_path, backends=("sim", "torch"))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def without_gradient(x):
    with torch.no_grad():
        return x.exp()


@pytest.mark.parametrize("part", [torch.Tensor.detach, without_gradient, lambda x: x.data, Reversed.apply])
def test_what_a_branch_tells_autograd_is_kept_or_refused(part):
    def branch(h):
        return h * part(h)

    x, model = torch.ones(2, 4), Model(lambda m, x: branch(m.layer(x)))
    model(x).backward()
    try:
        module, weights = api.from_torch(
            Model(lambda m, x: torch.cond(x.sum() > 0, branch, torch.sin, (m.layer(x),))), {"x": x}
        )
    except api.PirError:
        assert part is not torch.Tensor.detach
        return
    found = api.run(api.transform(module, api.Backward()), weights, {"x": x[None]})
    np.testing.assert_allclose(found["up.weight@GRAD"][0], model.up.weight.grad, 1e-4, 1e-7)


def test_a_loop_whose_count_depends_on_the_data_runs_but_has_no_gradient():
    def halving(m, x):
        return torch.while_loop(lambda h: h.abs().max() > 0.01, lambda h: (h / 2,), (m.layer(x),))[0]

    x = torch.ones(2, 4)
    module, weights = api.from_torch(Model(halving), {"x": x})
    with torch.no_grad():
        h = Model(halving).layer(x)
        while h.abs().max() > 0.01:
            h = h / 2
    assert api.run(module, weights, {"x": x[None]})["loss"] == pytest.approx(h.square().mean().item(), 1e-5)
    with pytest.raises(api.PirError, match="its count depends on the data"):
        api.transform(module, api.Backward())


def test_paddles_control_flow(tmp_path):
    paddle = pytest.importorskip("paddle")

    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = paddle.nn.Linear(4, 8), paddle.nn.Linear(8, 4, bias_attr=False)

        def layer(self, x):
            return self.down(self.up(x).tanh())

        def forward(self, x):
            h = paddle.static.nn.cond(x.sum() > 0, lambda: self.layer(x), lambda: self.layer(x * x) + x)
            start = paddle.zeros([1], "int64")
            _, h = paddle.static.nn.while_loop(lambda i, h: i < 2, lambda i, h: [i + 1, self.layer(h)], [start, h])
            return h.square().mean()

    paddle.seed(0)
    layer, x = Layer(), np.random.default_rng(0).random((6, 4), np.float32)
    module, weights = api.from_paddle(layer, [paddle.static.InputSpec([6, 4], "float32", "x")])
    assert {"pd_op.if", "pd_op.while"} <= {op.name for op in api.ops(module)}
    for sign in (1, -1):
        layer.clear_gradients()
        h = paddle.to_tensor(sign * x)
        h = layer.layer(h) if sign > 0 else layer.layer(h * h) + h
        (loss := layer.layer(layer.layer(h)).square().mean()).backward()
        expected = {f"{name}@GRAD": weight.grad.numpy() for name, weight in layer.named_parameters()}
        assert_trains(module, weights, sign * x, expected | {"out": loss.item()}, tmp_path, (1, 0))


def split_regions():
    text = (Path(__file__).parents[1] / "filecheck/transforms/dist_to_dense_regions.mlir").read_text()
    return [api.parse(part) for part in text.split("// -----")]


@pytest.mark.parametrize("index", range(3))
def test_split_regions_are_proved_and_run_in_pytorch(index, forked):
    source = split_regions()[index]
    lowered = api.lower(source)
    assert api.check(source, lowered, prove=True).proved
    assert_same_numbers(source, lowered, 4, backend="torch")


@pytest.mark.parametrize(
    "index, old, new", [(0, "tanh", "sin"), (0, "3.0", "4.0"), (1, "sin", "cos"), (2, "exp", "sin")]
)
def test_a_wrong_body_is_not_proved(index, old, new):
    source = split_regions()[index]
    wrong = api.parse(api.to_text(api.lower(source)).replace(old, new))
    with pytest.raises(api.PirError, match=r"no relation to the source|holds"):
        prove(source, wrong)


def test_ranks_that_could_disagree_on_a_branch_are_refused(tmp_path):
    text = api.to_text(api.lower(split_regions()[1]))
    unreduced = re.sub(r"pd_op.all_reduce\((%\w+)\).* :", r"pd_op.assign(\1) :", text, count=1)
    with pytest.raises(api.PirError, match="could disagree on the condition"):
        api.export_torch(api.parse(unreduced), tmp_path / "out")
