"""The update against `torch.optim`'s, in the simulator and in the emitted program."""

import copy

import numpy as np
import pytest
from exporting import forked, torch
from tiny_models import causal_model, placed

from pir_opt import api

__all__ = ["forked"]
BACKENDS = pytest.mark.parametrize("backend", ["sim", "torch"])


class Two(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(*sizes, bias=False) for sizes in ((4, 6), (6, 4))))
        self.head = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.layers(x).tanh()).square().mean()


def assert_updates_agree(options, optimizers, backend, tmp_path, rows=None, tolerance=1e-4):
    torch.manual_seed(0)
    model, rows = Two(), torch.randn(4, 4, 4) if rows is None else rows
    module, weights = api.from_torch(copy.deepcopy(model), {"x": rows[0]})
    step = api.transform(placed(module, tmp_path, {"x": "shard(0)"}), f"backward,optimizer{{{options} grad-norm=true}}")
    ranks = api.lower(api.transform(step, "zero{stage=1}"))
    assert api.check(step, ranks, prove=True).proved
    result, optimizers, norms = api.run(ranks, weights, {"x": rows}, backend=backend), optimizers(model), []
    for x in rows:
        model.zero_grad()
        model(x).backward()
        norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]))
        for optimizer in optimizers if norms[-1].isfinite() else ():
            optimizer.step()
    np.testing.assert_allclose(result["grad_norm"].ravel(), norms, rtol=10 * tolerance)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(result[name], weight.detach(), atol=tolerance, err_msg=name)


@BACKENDS
@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.01, 0.3), (0.9999, 0.999999)])
def test_adam_is_right_for_any_betas(betas, backend, tmp_path, forked):
    options = f"kind=adam lr=0.01 epsilon=0.001 beta1={betas[0]} beta2={betas[1]}"
    assert_updates_agree(options, lambda m: [torch.optim.Adam(m.parameters(), 0.01, betas, 1e-3)], backend, tmp_path)


@BACKENDS
def test_an_update_that_is_not_finite_can_be_skipped(backend, tmp_path, forked):
    rows = torch.arange(64.0).view(4, 4, 4).cos()
    rows[1, 3, 0] = torch.nan
    options = "lr=0.01 epsilon=0.001 skip-nonfinite=true"
    assert_updates_agree(
        options, lambda m: [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3)], backend, tmp_path, rows
    )


@BACKENDS
def test_muon_takes_the_hidden_matrices(backend, tmp_path, forked):
    def optimizers(model):
        muon = torch.optim.Muon(model.layers.parameters(), 0.01, 0.01, 0.9, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(model.head.parameters(), 0.01, eps=1e-3)]

    # Both iterate in bfloat16.
    assert_updates_agree("kind=muon lr=0.01 epsilon=0.001", optimizers, backend, tmp_path, tolerance=2e-3)


@pytest.mark.parametrize("cutting", ["gradient-merge{steps=2}", "split-stages,pipeline{micro-batches=2}"])
def test_micro_batches_count_by_their_valid_labels(cutting):
    model, batch = causal_model("llama")
    batch["labels"][0, 4:] = -100
    module, weights = api.from_torch(model, {key: x[:1] for key, x in batch.items()})
    step = api.transform(module, api.Backward(weighted=True), api.Optimizer(kind="sgd", lr=1.0), cutting)
    result = api.run(api.lower(step), weights, {key: x[:, None] for key, x in batch.items()})
    model(**batch).loss.backward()
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(result[name], (weight - weight.grad).detach(), atol=1e-5, err_msg=name)
