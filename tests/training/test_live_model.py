"""After `api.parallelize`, what is read of the model and the optimizer is current, and what is written counts."""

import copy
import math

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, assert_steps_agree, assert_trains, llama, own_rows, plain_step, trainer_for
from tiny_models import causal_model
from torch.distributed.tensor import DTensor

from pir_opt import api

transformers = pytest.importorskip("transformers")
nn = torch.nn
SETTINGS = {"offset": 0.0}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)
        self.weight, self.scales, self.shift, self.history = 1.0, [1.0, 1.0], torch.zeros(4), []
        self.register_buffer("heat", torch.tensor(1.0))

    def forward(self, x):
        y = self.second(self.first(x).tanh() * self.scales[1]) / self.heat + self.shift + SETTINGS["offset"]
        loss = y.square().mean() * (1.0 if self.training else 2.0)
        return {"loss": loss * min(math.sqrt(self.weight), 2) if self.weight > 0.1 else loss}


BATCH = {"x": torch.arange(32.0).view(4, 8).sin()}


def whole(x):
    if not isinstance(x, DTensor):
        return x.detach().clone()
    own = x.full_tensor() if x.device_mesh.get_coordinate() is not None else None
    torch.distributed.all_gather_object(everyones := [None] * torch.distributed.get_world_size(), own)
    return next(one for one in everyones if one is not None)


def assert_habit_counts(
    habit, model=None, batch=BATCH, layout=None, steps=3, tolerance=2e-4, optimizer=adamw, **options
):
    """The habit runs before each step, on both sides."""
    model = model or Net()
    plain = copy.deepcopy(model)
    ours, theirs = optimizer(model), optimizer(plain)
    trainer = trainer_for(model, ours, batch, layout, **options)
    for step in range(steps):
        with torch.no_grad():
            habit(model, ours, step), habit(plain, theirs, step)
        assert_steps_agree(trainer, plain, theirs, [batch], tolerance)
    return trainer, model, plain


def replace_a_layer(model, optimizer, step):
    if step == 1:
        torch.manual_seed(1)
        model.second = nn.Sequential(model.second, nn.Linear(4, 4))
        optimizer.add_param_group({"params": model.second[1].parameters()})


def scale_the_moments(model, optimizer, step):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state["exp_avg"].mul_(-2)
        state["step"] += 5 * step
    optimizer.load_state_dict(saved)


def swap_and_restore(model, optimizer, step):
    backup = model.first.weight.data
    model.first.weight.data = backup * 0.5 if step == 0 else model.__dict__.pop("backup", backup)
    if step == 0:
        model.backup = backup


HABITS = {
    "mode": lambda model, _, step: model.train(step != 1),
    "buffer": lambda model, *_: model.heat.mul_(2),
    "data": lambda model, *_: model.first.weight.data.mul_(0.5),
    "new data": swap_and_restore,
    "list": lambda model, _, step: model.scales.__setitem__(1, 1.0 + step),
    "new list": lambda model, _, step: setattr(model, "scales", [1.0, 1.0 + step]),
    "constant": lambda model, *_: model.shift.data.add_(1),
    "new constant": lambda model, _, step: setattr(model, "shift", torch.full((4,), float(step))),
    "hook": lambda model, _, step: step == 1 and model.first.register_forward_hook(lambda *call: call[2] * 2),
    "freezing": lambda model, _, step: model.first.requires_grad_(step != 1),
    "layer": replace_a_layer,
    "state": scale_the_moments,
    "no state": lambda _, optimizer, step: step == 2 and optimizer.state.clear(),
    "epsilon": lambda _, optimizer, step: optimizer.param_groups[0].update(eps=0.1**step, betas=(0.9, 0.9 + step / 50)),
    "decay": lambda _, optimizer, step: optimizer.param_groups[0].update(weight_decay=10.0 * step),
}


@pytest.mark.parametrize("name", HABITS)
def test_a_change_counts_at_the_next_step(name):
    assert_habit_counts(HABITS[name], steps=5)


def test_a_global_counts(monkeypatch):
    assert_habit_counts(lambda _, __, step: monkeypatch.setitem(SETTINGS, "offset", float(step)))


@pytest.mark.parametrize("name", ["data", "freezing", "decay"])
def test_a_change_counts_in_sixteen_bits(name):
    assert_habit_counts(HABITS[name], tolerance=0.05, dtype=torch.bfloat16)


def test_a_decay_is_an_input_of_sgd_too():
    assert_habit_counts(HABITS["decay"], optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9))


def test_what_keeps_changing_is_not_compiled_each_time(capsys):
    def anneal(model, optimizer, step):
        model.weight = 8.0 / 1.5**step
        model.history.append(step)
        optimizer.param_groups[0]["weight_decay"] = step / 10

    assert_habit_counts(anneal, steps=14)
    # The start, the first change, and the three ways through the branches on the weight.
    assert capsys.readouterr().err.count("proved") <= 5


def test_a_number_of_the_experts_gate_may_keep_changing():
    model, batch = causal_model("gpt_oss", layers=1, rows=4, num_local_experts=4, num_experts_per_tok=2)
    plain = copy.deepcopy(model)
    trainer = trainer_for(model, adamw(model), batch, prove=False)
    optimizer = adamw(plain)
    for limit in 7.0, 3.0, 1.0, 0.5, 0.1:
        for one in model, plain:
            one.model.layers[0].mlp.experts.limit = limit
        assert_steps_agree(trainer, plain, optimizer, [batch])


def test_the_tensors_are_the_same_objects_and_current():
    model = Net()
    weights = list(model.parameters())
    _, _, plain = assert_habit_counts(lambda *_: None, model)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_second_call_goes_on_with_the_optimizers_state():
    model, plain = Net(), Net()
    ours, theirs = adamw(model), adamw(plain)
    plain_step(model, ours, BATCH), plain_step(plain, theirs, BATCH)
    first, second = (trainer_for(model, ours, BATCH, {"micro-batch": size}) for size in (1, 4))
    for trainer in (second, first, second):
        assert_steps_agree(trainer, plain, theirs, [BATCH])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-6)


def edit(model, optimizer, step):
    embedding = model.get_input_embeddings().weight
    embedding.data[3 + step] = 0.5
    embedding[-1].zero_()
    model.load_state_dict({name: x * 0.9 for name, x in model.state_dict().items()})
    model.load_state_dict({name: whole(x) + 0.01 for name, x in model.state_dict().items()})
    for weight in model.parameters():
        weight.data.mul_(1.1)
    scale_the_moments(model, optimizer, step)


@pytest.mark.parametrize(
    ("kind", "layout", "dtype"),
    [
        ("llama", {"dp": 2, "zero": 1}, torch.bfloat16),
        ("llama", {"dp": 2, "zero": 3}, torch.float32),
        ("llama", {"pp": 2}, torch.float32),
        ("gpt2", {"tp": 2}, torch.float32),
    ],
    ids=str,
)
def test_split_weights_are_read_and_written(kind, layout, dtype, tmp_path):
    model, batch = causal_model(kind, rows=4, tie_word_embeddings=True)
    tolerance = 2e-4 if dtype == torch.float32 else 0.05

    def work(rank):
        weights = list(model.eval().parameters())
        trainer, _, plain = assert_habit_counts(edit, model, batch, layout, 2, tolerance, dtype=dtype)
        assert all(a is b and a.dtype == torch.float32 for a, b in zip(weights, model.parameters(), strict=True))
        assert any(isinstance(weight, DTensor) for weight in weights)
        got = {name: whole(x) for name, x in model.state_dict().items()}
        torch.testing.assert_close(got, plain.state_dict(), rtol=0, atol=tolerance)
        with pytest.raises(api.PirError, match="split over the ranks"):
            model(**batch)
        with trainer.gathered():
            torch.testing.assert_close(model.state_dict(), got, rtol=0, atol=0)
            model.lm_head.weight.data.zero_()
        uniform = math.log(model.config.vocab_size)
        assert trainer.evaluate(own_rows(trainer, batch))["loss"].item() == pytest.approx(uniform, 1e-3)

    on_ranks(2, tmp_path, work)


def test_gathered_gives_the_models_own_type_and_keeps_the_masters_exact():
    model, batch = llama(layers=1)
    trainer = trainer_for(model.bfloat16(), adamw(model), batch, dtype=torch.bfloat16)
    trainer.step(batch)
    masters = copy.deepcopy(model.state_dict())
    with trainer.gathered():
        assert model.generate(batch["input_ids"][:1], max_new_tokens=2).shape[1] > 16 and model.dtype == torch.bfloat16
    torch.testing.assert_close(model.state_dict(), masters, rtol=0, atol=0)
    assert any(not torch.equal(x, x.bfloat16().float()) for x in masters.values())


def test_all_ranks_start_from_all_of_rank_0s_weights(tmp_path):
    def work(rank):
        model = Net()
        model.unread = nn.Linear(2, 2)
        plain = copy.deepcopy(model)
        model.first.weight.data[-1, -1] += rank
        model.unread.bias.data += rank
        trainer_for(model, adamw(model), BATCH, {"dp": 2})
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)

    on_ranks(2, tmp_path, work)


def test_a_value_that_differs_between_the_ranks_is_refused_only_if_it_is_read(tmp_path):
    def work(rank):
        model = Net()
        model.rank = rank
        trainer = trainer_for(model, adamw(model), BATCH, {"dp": 2})
        model.weight = 1.0 + rank
        with pytest.raises(api.PirError, match="differs between the ranks"):
            trainer.step(own_rows(trainer, BATCH))

    on_ranks(2, tmp_path, work)


def test_hooks_that_need_gradients_are_refused_by_name():
    def mask(*_):
        pass

    model = Net()
    optimizer = adamw(model)
    trainer = trainer_for(model, optimizer, BATCH)
    with optimizer.register_step_pre_hook(mask), pytest.raises(api.PirError, match="step hook 'mask'"):
        trainer.step(BATCH)
    with (
        model.first.bias.register_post_accumulate_grad_hook(mask),
        pytest.raises(api.PirError, match=r"on first\.bias"),
    ):
        trainer.step(BATCH)
    assert trainer.step(BATCH)["loss"] == pytest.approx(Net()(**BATCH)["loss"].item())


CALLS = 0


class Counting(nn.Linear):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return super().forward(x).mean() * CALLS


class Averaging(nn.Linear):
    mean = None

    def forward(self, x):
        y = super().forward(x).mean()
        self.mean = y.detach() if self.mean is None else 0.9 * self.mean + 0.1 * y.detach()
        return (y - self.mean).square()


@pytest.mark.parametrize(("kind", "name"), [(Counting, "CALLS"), (Averaging, "mean")])
def test_a_forward_that_keeps_state_in_python_is_refused_and_undone(kind, name):
    model = kind(8, 8)
    with pytest.raises(api.PirError, match=f"each forward pass changes the Python value '.*{name}'"):
        trainer_for(model, adamw(model), BATCH)
    assert CALLS == 0 and "mean" not in vars(model)


def test_tracing_leaves_the_module_as_it_was():
    class Logging(Net):
        def forward(self, x):
            self.history.append(x.mean())
            return super().forward(x)

    model = Logging()
    history = model.history
    trainer_for(model, adamw(model), BATCH)
    assert model.history is history and history == []


def test_the_cache_tells_models_apart_by_a_middle_layer_and_by_a_large_constant():
    class Deep(nn.Sequential):
        def forward(self, x):
            return {"loss": (super().forward(x) * table[:8]).square().mean()}

    for factor, value in (1.0, 1.0), (3.0, 1.0), (3.0, 2.0):
        torch.manual_seed(0)
        table, model = torch.full((1 << 18,), value), Deep(*(nn.Linear(8, 8) for _ in range(6)))
        model[3].register_forward_hook(lambda *call, factor=factor: call[2] * factor)
        assert_habit_counts(lambda *_: None, model, steps=1)


def test_a_module_name_may_have_a_colon():
    class Named(nn.ModuleDict):
        def forward(self, x):
            return {"loss": self["head:0"](x).square().mean()}

    assert_habit_counts(lambda *_: None, Named({"head:0": nn.Linear(8, 2)}))


def test_a_dry_run_plays_one_rank_of_many(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    config, batch = llama(layers=1)[0].config, llama(layers=1)[1]
    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        trainer = trainer_for(model, adamw(model), batch, {"dp": 4, "zero": 3}, weights=tmp_path / "is never read")
        assert trainer.data_rank == 3 and "loss" in trainer.step(own_rows(trainer, batch))
        assert 4 * model.lm_head.weight.to_local().numel() == model.lm_head.weight.numel()
        with pytest.raises(ValueError, match="a dry run has no values"):
            trainer.save(tmp_path)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("layout", [{"dp": 2, "zero": 3}, {"tp": 2}], ids=str)
@pytest.mark.parametrize("frozen_at", ["save", "resume", "both"])
def test_a_checkpoint_keeps_the_moments_of_weights_that_rest(frozen_at, layout, tmp_path):
    (model, batch), (later, _) = llama(layers=1), llama(layers=1)
    plain = copy.deepcopy(model)

    def freeze(*models, frozen):
        for one in models:
            one.model.layers[0].mlp.requires_grad_(not frozen)

    def work(rank):
        trainer, optimizer = trainer_for(model, adamw(model), batch, layout), adamw(plain)
        assert_steps_agree(trainer, plain, optimizer, [batch] * 2)
        freeze(model, plain, frozen=frozen_at != "resume")
        assert_steps_agree(trainer, plain, optimizer, [batch])
        trainer.save(tmp_path / "run")
        later_optimizer = adamw(later)
        freeze(later, frozen=frozen_at != "save")
        trainer = trainer_for(later, later_optimizer, batch, layout)
        trainer.resume(tmp_path / "run")
        freeze(later, plain, frozen=False)
        assert_steps_agree(trainer, plain, optimizer, [batch] * 3)

    on_ranks(2, tmp_path, work)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def test_a_pipeline_may_have_nothing_before_its_first_layer(tmp_path):
    model = Stack()
    on_ranks(2, tmp_path, lambda _: assert_trains(model, [BATCH] * 2, {"pp": 2, "vpp": 4, "micro-batch": 2}))
