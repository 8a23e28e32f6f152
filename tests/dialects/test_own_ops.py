"""An op is described once: as a formula, or with a kernel in PyTorch. Either way it goes all the way."""

import math

import numpy as np
import pytest
from exporting import exported, forked, torch
from judging import assert_trains_alike
from tiny_models import placed
from torch.nn.functional import softplus
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter

from pir_opt import api
from pir_opt.dialects.pd_op import MatmulOp, ReshapeOp, TanhOp

__all__ = ["forked"]
OFFSET = 0.25


class Softsign(api.OpDef):
    name = "own.softsign"
    attrs = {"knee": api.Attr("f64", 1.0)}

    def formula(self, c, t):
        return t.x / (t.x.abs() + c.knee)


class RowNorm(api.OpDef):
    name = "own.row_norm"
    signature = "x, y -> out"

    def formula(self, c, t):
        return (t.x.call("own.softsign", t.x, knee=2.0) * t.y).square().sum([-1]).sqrt()


class Bend(api.Elementwise):
    name = "own.bend"
    attrs = {"rows": api.Attr("f64")}
    grad = "x, out_grad -> x_grad"


def linear(x):
    """The program has a function of this name too."""
    return x * math.e + OFFSET


@api.torch_kernel("own.bend")
def bend(x, rows):
    return softplus(linear(x)) * rows if rows else x


@torch.library.custom_op("own::bend", mutates_args=())
def their_bend(x: torch.Tensor, rows: float) -> torch.Tensor:
    return bend(x, rows).clone()


@torch.library.custom_op("own::relu", mutates_args=())
def their_relu(x: torch.Tensor) -> torch.Tensor:
    return x + 1


their_bend.register_fake(lambda x, rows: torch.empty_like(x))
their_relu.register_fake(torch.empty_like)
api.import_torch_op("own::bend", "own.bend")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = torch.nn.Linear(4, 6), function

    def forward(self, x):
        return self.function(self.layer(x)).square().mean()


def assert_trains(function, tmp_path, reference=None):
    """On two ranks: in the simulator, in PyTorch and in the proof."""
    batch, theirs = {"x": torch.randn(5, 4)}, Model(reference or function)
    module, weights = api.from_torch(Model(function), batch)
    (loss := theirs(**batch)).backward()
    expected = {f"{name}@GRAD": p.grad.numpy() for name, p in theirs.named_parameters()} | {"loss": loss.item()}
    split = placed(module, tmp_path, {"layer.weight": "shard(0)", "layer.bias": "shard(0)"})
    lowered = assert_trains_alike(split, weights, batch, expected)
    result = api.run(lowered, weights, {"x": batch["x"][None]}, backend="torch")
    for name, array in expected.items():
        np.testing.assert_allclose(result[name][0], array, 1e-4, 1e-6, err_msg=name)
    assert api.check(
        api.transform(split, api.Backward()), api.transform(lowered, api.TuneForTorch()), prove=True
    ).proved


FUNCTIONS = {
    "erfc": lambda x: (x * 4).erfc(),
    "hypot": lambda x: torch.hypot(x, x[:1].cos()),
    "median": lambda x: x.median() * x,
    "median of ties": lambda x: torch.cat([x, x, x[:1]]).median() + x,
    "median along": lambda x: x.median(1, keepdim=True)[0] + x.median(0)[0] * x.median(-2)[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorchs_function_trains(name, tmp_path, forked):
    assert_trains(FUNCTIONS[name], tmp_path)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.float64, 1e-10)])
def test_extreme_values(dtype, error):
    class Extremes(torch.nn.Module):
        def forward(self, x):
            return x.erfc(), torch.hypot(x[:, None], x), x.view(-1, 2).median(1)[0], x.median()

    big = torch.finfo(dtype).max / 4
    x = torch.tensor([0, -2, 2.9, 3.1, 5, 9, 26, big, -1 / big, math.inf, -math.inf, math.nan], dtype=dtype)
    result = api.run(api.from_torch(Extremes(), {"x": x})[0], feeds={"x": x[None]})
    for ours, theirs in zip(result.outputs.values(), Extremes()(x), strict=True):
        np.testing.assert_allclose(ours[0], theirs, error)


def test_a_library_op_with_only_a_torch_kernel_trains(tmp_path, forked):
    assert_trains(lambda x: their_bend(x, 1.5), tmp_path, lambda x: bend(x, 1.5))


def test_a_library_op_is_not_taken_for_atens_of_that_name():
    with pytest.raises(api.PirError, match=r"own\.relu\.default: there is no such op"):
        api.from_torch(Model(their_relu), {"x": torch.ones(2, 4)})


@pytest.mark.parametrize("compile", [False, "eager"])
def test_a_kernel_may_return_its_operand(compile, tmp_path):
    b = api.Builder()
    x = b.input("x", [3]) * 2
    b.output("y", b.exp(b.op("own.bend", x, rows=0.0)) + x)
    found = exported(b.build(), tmp_path)(compile=compile).step({"x": torch.ones(1, 3)})
    torch.testing.assert_close(found["y"], torch.full((1, 3), math.e**2 + 2))


def test_a_gradient_op_may_have_a_kernel_of_its_own(tmp_path):
    class Product(api.Elementwise):
        name = "own.product"
        signature = "x, y -> out"
        grad = "x, y, out_grad -> x_grad, y_grad"

    @api.torch_kernel("own.product")
    def product(x, y):
        return x * y

    @api.torch_kernel("own.product_grad")
    def clipped(x, y, out_grad, results):
        return [spec and (out_grad * other).clamp(max=1).view(spec.shape) for spec, other in zip(results, (y, x))]

    b = api.Builder()
    b.output("loss", b.op("own.product", b.parameter("w", [2]), b.input("x", [2])).sum())
    step, weights, feeds = (
        api.transform(b.build(), api.Backward()),
        {"w": torch.ones(2)},
        {"x": torch.tensor([[0.5, 3]])},
    )
    program = exported(step, tmp_path)()
    program.load(weights)
    assert program.step(feeds)["w@GRAD"].tolist() == api.run(step, weights, feeds)["w@GRAD"].tolist() == [[0.5, 1]]


def test_a_kernel_that_cannot_be_written_is_refused(tmp_path):
    class Hidden(api.OpDef):
        name = "own.hidden"

    table = torch.ones(3)

    @api.torch_kernel("own.hidden")
    def hidden(x):
        return x * table

    b = api.Builder()
    b.output("y", b.op("own.hidden", b.input("x", [3])))
    with pytest.raises(api.PirError, match=r"own\.hidden cannot be exported: 'table' cannot be written"):
        api.export_torch(b.build(), tmp_path)


def test_a_formula_alone_runs_trains_exports_and_is_priced_and_proved(tmp_path, forked):
    b = api.Builder({"mp": 2})
    w = b.parameter("w", [3, 8], [api.Shard(1)])
    b.output("loss", b.op("own.row_norm", w, b.input("x", [8])).sum())
    module, w, x = b.build(), torch.randn(3, 8, requires_grad=True), torch.randn(8)
    (loss := (w / (w.abs() + 2) * x).norm(dim=-1).sum()).backward()
    step, weights, feeds = api.transform(module, api.Backward()), {"w": w.detach()}, {"x": x[None]}
    assert api.run(module, weights, feeds)["loss"] == pytest.approx(loss.item(), 1e-5)
    np.testing.assert_allclose(api.run(api.lower(step), weights, feeds, backend="torch")["w@GRAD"][0], w.grad, 1e-4)
    assert api.check(module, api.lower(module), prove=True).proved and api.report(module).step_seconds > 0
    assert "own." not in api.to_text(api.transform(module, api.LegalizeForPaddle()))


def test_the_proof_compares_every_attribute_of_your_op():
    b = api.Builder({"mp": 2})
    b.output("y", b.op("own.bend", b.input("x", [4], [api.Shard(0)]), rows=1.0))
    module = b.build()
    with pytest.raises(api.PirError, match="not proved"):
        api.check(module, api.parse(api.to_text(api.lower(module)).replace("rows = 1", "rows = 3")), prove=True)


def test_a_rewrite_refuses_an_attribute_that_it_does_not_know(monkeypatch):
    definition = api.op_class("pd_op.flash_attn").definition
    monkeypatch.setattr(definition, "attrs", {**definition.attrs, "sink": api.Attr("f64", None)})
    b = api.Builder()
    q = b.parameter("q", [1, 5, 2, 3])
    b.output("loss", b.op("pd_op.flash_attn", q, q, q, None, b.parameter("bias", [1, 2, 5, 5]), sink=2.0)[0].sum())
    with pytest.raises(api.PirError, match="'sink' would be lost"):
        api.transform(b.build(), api.Backward())


def test_traits_say_what_an_op_is():
    assert MatmulOp.has_trait(api.IsProduct) and ReshapeOp.has_trait(api.IsView)
    assert not TanhOp.has_trait(api.IsProduct) and not TanhOp.has_trait(api.IsView)


@pytest.mark.parametrize("way", ["after", "before", "replacing"])
def test_a_new_op_belongs_to_the_side_that_it_was_inserted_on(way):
    b = api.Builder()
    b.output("loss", b.exp(b.parameter("w", [2])).sum())
    step = api.transform(b.build(), api.Backward())
    first = next(op for op in api.ops(step) if op.role == "backward")
    new = TanhOp(api.ops(step)[0].results[0])

    class Before(RewritePattern):
        def match_and_rewrite(self, op, rewriter):
            if op is first and new.parent is None:
                rewriter.insert(new)

    if way == "replacing":
        PatternRewriteWalker(Before()).rewrite_module(step)
    else:
        Rewriter.insert_op(new, InsertPoint.after(first.prev_op) if way == "after" else InsertPoint.before(first))
    assert new.role == ("forward" if way == "after" else "backward")
