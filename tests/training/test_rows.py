"""How a model uses the rows of its batch decides what each rank and each micro-batch may see."""

import copy

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, llama, own_rows, trainer_for

from pir_opt import api
from pir_opt.planning.search.row_sums import row_use

F = torch.nn.functional


def time_major(p, y):
    x = (p[:, None] * torch.arange(3.0)).T.reshape(-1).tanh()
    return (x.view(3, -1).sum(0) - y).square().mean()


def written_by_row(p, y):
    table = torch.zeros(len(p), 3)
    table[torch.arange(len(p)), (y > 0).long()] = p
    return table[torch.arange(len(p)), (y > 1).long()].mean()


ROW_WISE = {
    "time major": time_major,
    "numbered": written_by_row,
    "two views": lambda p, y: torch.sub(*torch.cat([p, p * y]).tanh().chunk(2)).square().mean(),
    "noise": lambda p, y: (p + 0 * torch.randn(len(p)) + torch.ones(1).repeat(len(p))).square().mean(),
}
MIXING = {
    "pairwise": lambda p, y: F.softplus(-(p[:, None] - p[None]) * (y[:, None] - y[None]).sign()).mean(),
    "softmax": lambda p, y: -(y.softmax(0) * p.log_softmax(0)).sum(),
    "cox": lambda p, y: -((p - p.exp().cumsum(0).log()) * (y > 0)).mean(),
    "class counts": lambda p, y: ((p - y) ** 2 * torch.where(y > 0, (y <= 0).sum(), (y > 0).sum() + 1)).mean(),
    "contrastive": lambda p, y: F.cross_entropy(p[:, None] * y[None], torch.arange(len(p))),
    "sorted": lambda p, y: p[y.argsort()].diff().relu().mean(),
}
POSITIONAL = {
    "halves": lambda p, y: -F.logsigmoid(p[: len(p) // 2] - p[len(p) // 2 : len(p) // 2 * 2]).mean(),
    "chunks": lambda p, y: -F.logsigmoid(torch.sub(*p.chunk(2))).mean(),
    "alternate": lambda p, y: (p[::2] * p[1::2]).mean(),
    "mixup": lambda p, y: F.mse_loss(0.7 * p + 0.3 * p.flip(0), 0.7 * y + 0.3 * y.roll(1, 0)),
    "groups": lambda p, y: (p.view(-1, 2).softmax(1) * y.view(-1, 2)).sum() / (y > 0).sum(),
    "weighted by place": lambda p, y: (p * torch.arange(len(p))).square().mean(),
}


class Scored(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
        self.head, self.loss = torch.nn.Linear(8, 1), loss

    def forward(self, x, y):
        scores = self.head(self.layers(x))[:, 0]
        return {"loss": self.loss(scores, y), "scores": scores.detach()}


BATCH = {"x": torch.arange(64.0).view(8, 8).sin() * 9, "y": torch.arange(8.0).cos() * 2}


@pytest.mark.parametrize("name", ROW_WISE | MIXING | POSITIONAL)
def test_the_sharding_rules_tell_how_rows_are_used(name):
    module, _ = api.from_torch(Scored((ROW_WISE | MIXING | POSITIONAL)[name]), BATCH)
    use = row_use(module, 8, is_prime=False)
    assert use.is_positional == (name in POSITIONAL)
    assert use.mixes == (name in MIXING) or use.is_positional


def assert_step_sees(model, pieces, layout):
    """The update is that of the mean loss over the pieces of the batch."""
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = api.parallelize(model, optimizer, BATCH, 8, layout, dtype=torch.float32)
    own = {key: x.chunk(trainer.data_ranks)[trainer.data_rank] for key, x in BATCH.items()}
    torch.testing.assert_close(trainer.evaluate(own)["scores"], plain(**own)["scores"])
    losses = [plain(x, y)["loss"] for x, y in zip(*(x.chunk(pieces) for x in BATCH.values()))]
    (sum(losses) / pieces).backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    torch.testing.assert_close(trainer.step(own)["loss"], sum(losses) / pieces)
    with trainer.gathered():
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_loss_that_mixes_rows_sees_the_whole_batch(tmp_path):
    def work(rank):
        for layout, loss in zip(["pp=2", "dp=2"] * 3, MIXING.values()):
            assert_step_sees(Scored(loss), 1, layout)

    on_ranks(2, tmp_path, work)


def test_a_loss_that_picks_rows_by_position_sees_each_ranks_alone(tmp_path):
    def work(rank):
        for loss in POSITIONAL.values():
            assert_step_sees(Scored(loss), 2, "dp=2")

    on_ranks(2, tmp_path, work)


def test_a_middle_layer_that_the_search_skips_may_be_the_one_that_mixes(tmp_path):
    model = Scored(F.mse_loss)
    model.layers[3].register_forward_hook(lambda _, __, y: y - y.mean(0))
    on_ranks(2, tmp_path, lambda _: assert_step_sees(model, 1, "pp=2"))


class Preferring(torch.nn.Module):
    """As TRL's DPO: the rows are `[chosen; rejected]`, and the reference is the model without its adapter."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def margins(self, input_ids):
        logits = self.policy(input_ids=input_ids).logits[:, :-1]
        chosen, rejected = logits.log_softmax(-1).gather(-1, input_ids[:, 1:, None]).sum((1, 2)).chunk(2)
        return chosen - rejected

    def forward(self, input_ids):
        with torch.no_grad(), self.policy.disable_adapter():
            reference = self.margins(input_ids)
        return -F.logsigmoid(0.1 * (self.margins(input_ids) - reference)).mean()


def test_dpo_with_an_adapter_is_ddps(tmp_path):
    peft = pytest.importorskip("peft")
    base, batch = llama(layers=1)
    model = Preferring(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)))
    pairs = batch["input_ids"].chunk(2)
    expected = sum(map(model, pairs)) / 2

    def work(rank):
        trainer = trainer_for(model, adamw(model), {"input_ids": pairs[rank]}, {"dp": 2, "micro-batch": 2, "zero": 3})
        torch.testing.assert_close(trainer.step({"input_ids": pairs[rank]})["loss"], expected)

    on_ranks(2, tmp_path, work)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2, "sp": 1}], ids=str)
def test_an_evaluation_gives_every_output_for_this_ranks_rows_and_positions(layout, tmp_path):
    model, batch = llama(layers=1, output_hidden_states=True)
    batch = {key: x[:3, :13] for key, x in batch.items()}
    plain = copy.deepcopy(model)

    def work(rank):
        trainer = trainer_for(model, adamw(model), llama(layers=1)[1], layout)
        got, expected = trainer.evaluate(own_rows(trainer, batch)), plain(**own_rows(trainer, batch))
        torch.testing.assert_close(
            [got["logits"], got["hidden_states.1"]], [expected.logits, expected.hidden_states[1]]
        )
        torch.testing.assert_close(got["loss"], plain(**batch).loss)
        assert got["label_count"] == (batch["labels"][:, 1:] != -100).sum()

    on_ranks(2, tmp_path, work)


class Noisy(torch.nn.Linear):
    def forward(self, x):
        noise = torch.rand(len(x), 1)
        return {"loss": super().forward(x * noise).square().mean(), "noise": noise.mean()}


def test_no_draw_comes_twice_in_evaluations_or_after_a_resume_with_other_micro_batches(tmp_path):
    batch, drawn = {"x": BATCH["x"][:4]}, []
    for size in (1, 4, 1):
        model = Noisy(8, 8)
        trainer = trainer_for(model, adamw(model), batch, {"micro-batch": size})
        trainer.resume(tmp_path)
        drawn += [run(batch)["noise"].item() for run in (trainer.step, trainer.evaluate) * 2]
        trainer.save(tmp_path)
    assert len(set(drawn)) == len(drawn)
