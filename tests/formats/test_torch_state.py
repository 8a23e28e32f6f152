"""What a trace would freeze is refused, and what a model says of precision and outputs is kept."""

import random

import numpy as np
import pytest
from exporting import torch

from pir_opt import api

X = {"x": torch.ones(2, 4)}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function, self.calls = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), function, 0

    def forward(self, x):
        return self.function(self, self.first(x))


def counting(model, x):
    model.calls += 1
    return x.sum() * model.calls


def otherwise_at_first(model, x):
    is_first, model.calls = model.calls == 0, 1
    return x.mean() if is_first else x.sum()


def test_an_attribute_that_is_set_once_is_only_a_cache():
    def function(model, x):
        model.calls = len(x)
        return x.sum() * model.calls

    model = Model(function)
    module, weights = api.from_torch(model, X)
    assert model.calls == 0
    np.testing.assert_allclose(
        api.run(module, weights, {"x": X["x"][None].numpy()})["loss"][0], model(**X).item(), 1e-5
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (otherwise_at_first, "'calls'"),
        (lambda _, x: x.sum() if x.max() > 0 else x.mean(), r"test_torch_state.py:\d+.* depends on a tensor's values"),
        (lambda _, x: x.sum() * random.random(), "Python's random numbers"),
        (lambda _, x: x.sum() * np.random.rand(), "NumPy's random numbers"),
        (counting, "'calls'"),
    ],
)
def test_state_in_python_is_refused(function, message):
    with pytest.raises(api.PirError, match=message):
        api.from_torch(Model(function), X)


def test_two_weights_that_share_memory_are_refused():
    model = Model(lambda model, x: model.second(x).sum())
    model.second.weight = torch.nn.Parameter(model.first.weight.T)
    with pytest.raises(api.PirError, match=r"first\.weight.*second\.weight"):
        api.from_torch(model, X)


def without_autocast(model, x):
    with torch.autocast("cpu", enabled=False):
        return model.second(x).sum()


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda model, x: model.second(x).sum(), ["bfloat16", "bfloat16"]),
        (lambda model, x: (x.float() @ model.second.weight.float()).sum(), ["bfloat16", "float32"]),
        (without_autocast, ["bfloat16", "float32"]),
    ],
)
def test_float32_on_purpose_stays_so_under_master_weights(function, types):
    step = api.transform(api.from_torch(Model(function), X)[0], "backward,optimizer,master-weights")
    products = [op for op in api.ops(step) if op.definition.is_product and op.role == "forward"]
    assert [api.spec_of(op.results[0]).dtype for op in products] == types


def test_other_outputs_come_beside_the_loss():
    model = Model(lambda _, x: {"loss": x.sum(), "largest": x.max(), "logits": x})
    module, weights = api.from_torch(model, X, outputs=["largest"])
    result = api.run(module, weights, {"x": X["x"][None]})
    assert {key: x.item() for key, x in result.outputs.items()} == pytest.approx(
        {key: model(**X)[key].item() for key in ("loss", "largest")}
    )
