"""Micro-batches and padding change no loss in silence."""

import copy
import warnings

import pytest
from exporting import on_ranks, torch

from pir_opt import api
from pir_opt.planning.search.row_sums import row_use
from pir_opt.planning.search.traced import with_rows

F = torch.nn.functional
EXACT = {
    "mean": lambda o, y: F.mse_loss(o, y),
    "over the rows": lambda o, y: (o - y).square().sum() / len(y) + 0.5,
    "numbered rows": lambda o, y: (o[torch.arange(len(y))] - y).square().mean(),
    "stacked means": lambda o, y: torch.stack([o.abs().mean(), (o * y).mean()]).sum().view(()),
    "sum": lambda o, y: 0.5 * F.mse_loss(o, y, reduction="sum"),
    "floored count": lambda o, y: (o.square() * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "count with epsilon": lambda o, y: (o.square() * (y > 0)).sum() / ((y > 0).float().sum() + 1e-9),
    "one count twice": lambda o, y: o.square()[y > 0].mean() + o.abs()[y > 0].mean(),
}
INEXACT = {
    "root": lambda o, y: F.mse_loss(o, y).sqrt(),
    "two counts": lambda o, y: o.square()[y > 0].mean() + o.abs()[y < 0].mean(),
    "count and mean": lambda o, y: o.square()[y > 0].mean() + o.abs().mean(),
    "sum and constant": lambda o, y: (o - y).square().sum() + 1,
    "learnt count": lambda o, y: (o * y).sum() / o.square().sum(),
    "largest": lambda o, y: (o - y).abs().max(),
}
Y = torch.tensor([1.0, 2.0, -1.0, 3.0])


class Regression(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.loss = torch.nn.Linear(3, 1), loss

    def forward(self, x, y, **more):
        return self.loss(self.line(x)[:, 0], y, **more)


def batch_of(**more):
    return {"x": torch.arange(12.0).view(4, 3).sin(), "y": Y, **more}


def trainer_for(model, batch, layout=None):
    layout = {"zero": 0, "tp": 1, "pp": 1} | (layout or {})
    return api.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), batch, 4, layout, dtype=torch.float32)


def assert_step_is_pytorchs(model, batch, layout=None, example=None):
    plain, trainer = copy.deepcopy(model), trainer_for(model, example or batch, layout)
    expected = plain(**batch)
    expected = dict(expected) if isinstance(expected, dict) else {"loss": expected}
    expected = {name: x for name, x in expected.items() if not x.ndim}
    expected["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e9)
    torch.testing.assert_close(trainer.step(batch), expected | {"grad_norm": norm}, rtol=1e-4, atol=0)
    return trainer


@pytest.mark.parametrize("name", EXACT | INEXACT)
def test_which_losses_allow_micro_batches(name):
    module, _ = api.from_torch(Regression((EXACT | INEXACT)[name]), with_rows(batch_of(), 251))
    use = row_use(module, 251, is_prime=True)
    assert not use.mixes and not use.is_positional and (use.merging["loss"] != "none") == (name in EXACT)


@pytest.mark.parametrize("name", ["over the rows", "sum", "floored count"])
def test_micro_batches_give_the_whole_batchs_step(name):
    assert_step_is_pytorchs(Regression(EXACT[name]), batch_of(), {"micro-batch": 1})


def test_each_output_is_merged_in_its_own_way():
    def outputs(o, y, items):
        return {"loss": (o - y).square().sum() / items, "size": o.abs().mean(), "hits": (y > 0).sum()}

    model, batch = Regression(outputs), batch_of(items=torch.tensor(7))
    trainer = assert_step_is_pytorchs(model, batch, {"micro-batch": 2})
    trainer.copy_to(model)
    torch.testing.assert_close(trainer.evaluate(batch), model(**batch))


@pytest.mark.parametrize(
    "loss", [INEXACT["two counts"], lambda o, y: o.square().sum() * (0.3 / len(y)), lambda o, y: (o / len(y)).sum()]
)
def test_another_loss_is_cut_only_on_request_and_with_a_warning(loss):
    def plans(**layout):
        return api.plan(Regression(loss), 1, 4, example=batch_of(), layout=layout)

    with warnings.catch_warnings(action="error", category=api.PirWarning):
        assert {plan.layout["micro-batch"] for plan in plans()} == {4}
    with pytest.warns(api.PirWarning, match="the mean over 2 micro-batches is not the whole batch's loss"):
        plans(**{"micro-batch": 2})


def test_a_scalar_must_be_the_same_on_all_ranks(tmp_path):
    model, batch = Regression(lambda o, y, items: (o - y).square().sum() / items), batch_of(items=torch.tensor(7))

    def work(rank):
        trainer = trainer_for(model, batch, {"dp": 2})
        with pytest.raises(api.PirError, match="'items' has no rows, but differs between the ranks"):
            trainer.step({"x": batch["x"][:2], "y": Y[:2], "items": torch.tensor(3 + rank)})

    on_ranks(2, tmp_path, work)


def test_a_softmax_over_the_positions_is_not_padded():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    ids, places = torch.randint(9, (4, 12)), torch.arange(4)
    batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "start_positions": places, "end_positions": places}
    assert_step_is_pytorchs(model, {key: x[..., :9] for key, x in batch.items()}, example=batch)


class Classifier(torch.nn.Sequential):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels)


def test_a_head_may_count_as_a_layer():
    model = Classifier(torch.nn.Linear(3, 8), torch.nn.GELU(), torch.nn.Linear(8, 5))
    assert_step_is_pytorchs(model, {"x": batch_of()["x"], "labels": torch.arange(4)})
