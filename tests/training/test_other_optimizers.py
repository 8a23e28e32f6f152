"""`api.parallelize` calls the `step` of an optimizer that it does not fuse."""

import copy

import pytest
from exporting import on_ranks, torch
from side_by_side import assert_steps_agree, assert_trains, llama, trainer_for


class Halved(torch.optim.AdamW):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad.mul_(0.5)
        super().step()


OPTIMIZERS = {
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3, momentum=0.9),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), 0.05),
    "subclass": lambda model: Halved(model.parameters(), 1e-2, eps=1e-3),
    "maximize": lambda model: torch.optim.SGD(model.parameters(), 1e-2, maximize=True),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("rmsprop", {"pp": 2}),
        ("rmsprop", {"dp": 2, "zero": 1}),
        ("adafactor", {"dp": 2, "zero": 3}),
        ("subclass", {"tp": 2, "sp": 1}),
        ("maximize", {"dp": 2}),
    ],
)
def test_it_trains_as_in_pytorch(name, layout, tmp_path):
    model, batch = llama()
    on_ranks(2, tmp_path, lambda rank: assert_trains(model, [batch] * 3, layout, OPTIMIZERS[name]))


@pytest.mark.parametrize("name", ["rmsprop", "adafactor"])
def test_its_state_is_saved_and_resumed_under_another_layout(name, tmp_path):
    model, batch = llama()
    make = OPTIMIZERS[name]

    def work(rank):
        plain, fresh = copy.deepcopy(model), copy.deepcopy(model)
        optimizer = make(plain)
        trainer = trainer_for(model, make(model), batch, {"dp": 2, "zero": 3})
        assert_steps_agree(trainer, plain, optimizer, [batch] * 2)
        trainer.save(tmp_path / "run")
        trainer = trainer_for(fresh, make(fresh), batch, {"tp": 2})
        trainer.resume(tmp_path / "run")
        assert_steps_agree(trainer, plain, optimizer, [batch] * 2)

    on_ranks(2, tmp_path, work)
