"""What the importer makes of the code between an expert's two matmuls."""

import pytest
import torch
import torch.nn.functional as F
from tiny_models import causal_model
from transformers.activations import ACT2FN

from pir_opt import api
from pir_opt.formats.torch.gates import gate_of


def halves(combined):
    def gate(x):
        first, second = x.chunk(2, dim=-1)
        return combined(first, second)

    return gate


def written_between(first, second):
    second.mul_(2)
    return F.silu(first) * second


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", "silu"),
        ("relu", "relu"),
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
    ],
)
def test_the_activations_of_transformers(name, activation):
    expected = {"activation": activation}
    assert gate_of(ACT2FN[name], has_gate=False) == expected
    assert gate_of(halves(lambda first, second: ACT2FN[name](first) * second), has_gate=True) == expected


def test_limits_a_slope_and_a_shift():
    def gate(x):
        first = x[..., ::2].clamp(min=None, max=7.0)
        return (torch.clamp(x[..., 1::2], -7.0, 7.0) + 1) * (first * torch.sigmoid(first * 1.7))

    assert gate_of(gate, True) == {"activation": "silu", "slope": 1.7, "shift": 1, "limit": 7.0, "interleaved": True}


@pytest.mark.parametrize(
    "combined",
    [
        lambda first, second: F.silu(second) * first,
        lambda first, second: F.silu(first) * first,
        lambda first, second: F.silu(first).clamp(max=7.0) * second.clamp(-7.0, 7.0),
        lambda first, second: F.silu(first.clamp(max=7.0)) * second.clamp(-6.0, 7.0),
        lambda first, second: F.silu(first.clamp(max=7.0)) * second,
        lambda first, second: F.silu(first) * torch.add(second, 1, alpha=2),
        lambda first, second: first * torch.sigmoid(second * 1.7) * second,
        lambda first, second: F.silu(first) * second if len(first) > 1 else first,
        written_between,
    ],
)
def test_a_gate_that_differs_at_all_is_not_taken_for_one_that_the_op_knows(combined):
    assert gate_of(halves(combined), has_gate=True) is None


def test_a_hook_on_the_activation_is_left_with_nothing_from_the_trace():
    model, batch = causal_model("mixtral", layers=1, num_local_experts=4)
    seen = []
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, __, out: seen.append(out))
    api.from_torch(model, batch)
    assert not seen
