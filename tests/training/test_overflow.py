"""A float16 step that overflows changes no weight and no state of the optimizer."""

import math

import pytest
from exporting import on_ranks, torch
from side_by_side import own_rows, trainer_for

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01),
    "adam": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.1),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
    "muon": lambda weights: torch.optim.Muon(weights, 0.02),
}


class WeighsRows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(2))

    def forward(self, x, row_weights):
        for layer in self.layers:
            x = layer(x).tanh()
        return {"loss": (x.float().square().mean(1) * row_weights).mean()}


def trained(kind, overflows, layout=None, changes=None, **options):
    """The weights after two good steps. Wrong state from an overflow between them would show in the second."""
    torch.manual_seed(0)
    model = WeighsRows()
    batch = {"x": torch.randn(4, 8), "row_weights": torch.ones(4)}
    optimizer = OPTIMIZERS[kind](list(model.parameters()))
    trainer = trainer_for(model, optimizer, batch, layout, dtype=torch.float16, **options)
    trainer.step(own_rows(trainer, batch))
    optimizer.param_groups[0].update(changes or {})
    if overflows:
        heavy = batch | {"row_weights": torch.tensor([1e7, 1, 1, 1])}
        assert trainer.step(own_rows(trainer, heavy))["grad_norm"] == math.inf
    assert 0 < trainer.step(own_rows(trainer, batch))["grad_norm"] < math.inf
    trainer.copy_to(model)
    return model.state_dict()


def assert_skipped(kind, **options):
    torch.testing.assert_close(trained(kind, True, **options), trained(kind, False, **options), rtol=0, atol=0)


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_skips(kind, skip_nonfinite):
    assert_skipped(kind, skip_nonfinite=skip_nonfinite)


@pytest.mark.parametrize(("kind", "setting"), [("adamw", "weight_decay"), ("momentum", "momentum")])
def test_a_setting_that_follows_a_schedule_waits_too(kind, setting):
    assert_skipped(kind, changes={setting: 0.5})


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("sgd", {"dp": 2, "zero": 1}), ("muon", {"dp": 2, "zero": 3}), ("momentum", {"pp": 2})],
    ids=str,
)
def test_all_ranks_skip(kind, layout, tmp_path):
    on_ranks(2, tmp_path, lambda _: assert_skipped(kind, layout=layout))
