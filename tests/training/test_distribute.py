"""From outside, a module that `api.distribute` has taken behaves as it does under DDP."""

import copy
import random
from collections import namedtuple
from contextlib import nullcontext
from functools import partial

import pytest
from exporting import on_ranks, torch
from side_by_side import FIXED, llama
from test_unpadded import MODELS, drawn_batch

from pir_opt import api

transformers = pytest.importorskip("transformers")
nn = torch.nn
dist = torch.distributed
KEYS = {key: value for key, value in FIXED.items() if key != "micro-batch"}
LAYOUTS = [{"dp": 2}, {"dp": 2, "zero": 3}, {"tp": 2}, {"tp": 2, "sp": 1}, {"dp": 2, "zero": 1}, {"cp": 2}]


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def pair(model, layout=None, **options):
    """The distributed module, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return api.distribute(model, KEYS | (layout or {}), **options), plain


def mean_gradients(plain):
    found = {name: x.grad.clone() for name, x in plain.named_parameters() if x.grad is not None}
    if dist.is_initialized():
        for gradient in found.values():
            dist.all_reduce(gradient)
            gradient /= dist.get_world_size()
    return found


def assert_close(got, expected, tolerance=2e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance)


def assert_same_gradients(model, plain, tolerance=2e-4):
    got = {name: whole(x.grad) for name, x in model.named_parameters() if x.grad is not None}
    assert_close(got, mean_gradients(plain), tolerance)


def assert_alike(model, plain, loop, tolerance=2e-4):
    """`loop` takes a module, runs its backward, and returns what it has seen."""
    assert_close(loop(model), loop(plain), tolerance)
    assert_same_gradients(model, plain, tolerance)


@pytest.mark.sweep(5)
@pytest.mark.parametrize("seed", range(30))
def test_each_rank_gets_its_own_outputs_and_the_mean_gradient(seed, tmp_path):
    name = list(MODELS)[(seed + seed // 5) % 5]
    model = MODELS[name]()

    def work(rank):
        draw = random.Random(2 * seed + rank)
        ours, plain = pair(model, LAYOUTS[seed // 5])
        for rows in 2 + rank, 3, 2:
            batch = drawn_batch(draw, rows, "right")

            def loop(module, batch=batch):
                out = module(**batch)
                logits = out.logits * batch["attention_mask"][..., None]
                (out.loss + logits.square().mean()).backward()
                return out.loss, out.logits

            assert_alike(ours, plain, loop)

    on_ranks(2, tmp_path, work)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_loss_that_alone_is_read_is_unpadded(layout, tmp_path):
    def work(rank):
        draw = random.Random(rank)
        ours, plain = pair(llama()[0], layout, outputs=("loss",))
        for _ in range(3):
            batch = drawn_batch(draw, 3, "right")
            assert_alike(ours, plain, lambda module, batch=batch: (3 * module(**batch).loss).backward())
        (program,) = vars(ours)["_distribution"].distribution._programs.all
        assert program.unpadding
        with pytest.raises(AttributeError, match="outputs= does not name it"):
            ours(**batch).logits.sum()

    on_ranks(2, tmp_path, work)


Result = namedtuple("Result", "first rest")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = nn.Linear(4, 8)
        self.outer = nn.Linear(8, 4)
        self.unused = nn.Linear(2, 2)

    def forward(self, x, others=None, scale=1.0):
        hidden = self.inner(x).tanh()
        if others is not None:
            hidden = hidden + others["shift"][0]
        return Result(self.outer(hidden) * scale, {"hidden": [hidden], "best": hidden.argmax(-1), "note": "text"})


def test_positional_arguments_nested_outputs_and_gradients_of_inputs(tmp_path):
    def loop(module):
        torch.manual_seed(dist.get_rank())
        x = torch.randn(3, 4, requires_grad=True)
        out = module(x, {"shift": [torch.randn(3, 8)]}, scale=2.0)
        assert type(out) is Result and out.rest["note"] == "text"
        out.first.mul_(3)
        (out.first.sum() + out.rest["hidden"][0].square().sum()).backward()
        return out.first, out.rest["best"], x.grad

    on_ranks(2, tmp_path, lambda rank: assert_alike(*pair(Nested(), {"dp": 2, "zero": 3}), loop))


def test_several_forward_passes_are_alive_at_once():
    def loop(module):
        torch.manual_seed(0)
        first = module(torch.randn(3, 4)).first
        with torch.no_grad():
            target = module(torch.randn(3, 4)).first
        second = module(first).first
        third = module(torch.randn(5, 4), scale=0.5).first
        loss = (second - target).square().sum() + third.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    assert_alike(*pair(Nested()), loop)


def test_hooks_see_the_gradients_and_may_change_them():
    def loop(module):
        seen = []
        module.inner.weight.register_hook(lambda gradient: 2 * gradient)
        module.outer.bias.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        for _ in range(2):
            module(torch.ones(3, 4)).first.square().sum().backward()
        return seen

    assert_alike(*pair(Nested()), loop)


OPTIMIZERS = {
    "adafactor": lambda weights: torch.optim.Adafactor(weights, 0.05),
    "adafactor of transformers": lambda weights: transformers.Adafactor(weights),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 1e-3, eps=1e-3),
    "fused": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-3, fused=True),
}


def test_gathering_between_two_backward_passes_keeps_the_gradients_and_the_hooks(tmp_path):
    def loop(module):
        module.inner.weight.register_hook(lambda gradient: 2 * gradient)
        for _ in range(2):
            module(torch.ones(3, 4)).first.square().sum().backward()
            with getattr(module, "gathered", nullcontext)():
                seen = module.inner.weight.detach().clone()
        return seen

    on_ranks(2, tmp_path, lambda rank: assert_alike(*pair(Nested(), {"dp": 2, "zero": 3}), loop))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_from_before_the_call_trains_split_weights(name, tmp_path):
    def work(rank):
        model, batch = llama()
        plain = copy.deepcopy(model)
        optimizers = [OPTIMIZERS[name](module.parameters()) for module in (model, plain)]
        api.distribute(model, KEYS | {"dp": 2, "zero": 3})
        for _ in range(3):
            losses = []
            for module, optimizer in zip((model, plain), optimizers):
                losses.append(module(**batch).loss)
                losses[-1].backward()
                nn.utils.clip_grad_norm_(module.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            assert_close(*losses)

    on_ranks(2, tmp_path, work)


def test_batch_norm_keeps_each_ranks_statistics_and_eval_uses_them():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    x = torch.randn(6, 2, 4, 4)

    def loop(module):
        module.train()(x).square().sum().backward()
        return module.eval()(x[:3]), module[1].running_var

    assert_alike(*pair(model), loop)


def test_checkpointing_asks_for_recompute_and_turning_it_off_and_on_compiles_nothing(capsys):
    ours, plain = pair(llama()[0], {"recompute": "full"})
    batch = llama()[1]
    for _ in range(3):
        capsys.readouterr()
        ours.gradient_checkpointing_disable()
        ours.gradient_checkpointing_enable()
        assert_alike(ours, plain, lambda module: module(**batch).loss.backward())
    assert "pir-opt" not in capsys.readouterr().err


def test_autocast_gives_the_type_of_the_arithmetic():
    model, batch = llama()

    def loop(module):
        with torch.autocast("cpu", torch.bfloat16):
            out = module(**batch)
        out.loss.backward()
        return out.loss, out.logits.dtype == torch.bfloat16

    assert_alike(*pair(model), loop, tolerance=2e-2)


def test_dropout_follows_the_seed_and_backward_has_forwards_mask():
    model = api.distribute(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), KEYS)
    x = torch.randn(1, 8)
    torch.manual_seed(1)
    first, second = model(x), model(x)
    torch.manual_seed(1)
    assert torch.equal(model(x), first) and not torch.equal(first, second)
    first.sum().backward()
    assert torch.equal(model[0].bias.grad, 2.0 * (first[0] != 0))


def test_a_write_to_a_weight_before_backward_is_refused():
    model = api.distribute(Nested(), KEYS)
    loss = model(torch.ones(3, 4)).first.sum()
    with torch.no_grad():
        model.outer.weight.mul_(2)
    with pytest.raises(api.PirError, match="written to between"):
        loss.backward()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("scale", torch.full((4,), 2.0))

    def forward(self, x):
        hidden = self.body(x) * self.scale
        return {"hidden": hidden, "first": self.first(hidden), "second": self.second(hidden)}


def test_a_weight_behind_an_unused_output_gets_no_gradient():
    ours, plain = pair(TwoHeads())
    assert_alike(ours, plain, lambda module: module(torch.ones(3, 4))["first"].sum().backward())
    assert ours.second.weight.grad is None


def test_backward_has_the_buffers_of_its_own_forward_pass():
    def loop(module):
        loss = module(torch.ones(3, 4))["first"].sum()
        module.scale = module.scale * 3
        (loss + module(torch.ones(3, 4))["second"].sum()).backward()

    assert_alike(*pair(TwoHeads()), loop)


def test_an_incomplete_gradient_of_an_output_is_refused():
    out = api.distribute(TwoHeads(), KEYS)(torch.ones(3, 4))
    out["hidden"].retain_grad()
    with pytest.raises(api.PirError, match=r"other outputs are computed from 'out\.hidden'"):
        out["first"].sum().backward()


def test_a_stored_activation_is_refused():
    model, seen = TwoHeads(), []
    model.body.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    with pytest.raises(api.PirError, match="stores a tensor in"):
        api.distribute(model, KEYS)(torch.ones(3, 4))


def test_weights_that_are_yet_to_be_loaded_overwrite_nothing(tmp_path):
    model, batch = llama(layers=1)
    model.save_pretrained(tmp_path)
    api.distribute(model, KEYS, weights=tmp_path)
    with pytest.raises(api.PirError, match="only at its first call"):
        model.generate(batch["input_ids"])
    model.load_state_dict(model.state_dict())
    with pytest.raises(api.PirError, match="would overwrite"):
        model(**batch)


def test_a_pickled_module_is_a_plain_one(tmp_path):
    model = api.distribute(TwoHeads(), KEYS)
    expected = model(torch.ones(3, 4))
    torch.save(model, tmp_path / "model.pt")
    assert_close(torch.load(tmp_path / "model.pt", weights_only=False)(torch.ones(3, 4)), expected)


def test_ranks_that_call_the_model_differently_are_refused(tmp_path):
    def work(rank):
        model = api.distribute(Nested(), KEYS | {"dp": 2})
        with pytest.raises(api.PirError, match="ranks 0 and 1 call the model differently"):
            model(torch.ones(3, 4), scale=1.0 + rank)

    on_ranks(2, tmp_path, work)


class Rooted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * x.sqrt()
        return {"loss": x.mean()}


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("way", ["distribute", "parallelize"])
def test_an_anomaly_is_named_with_its_rank_layer_and_line(way, tmp_path):
    def work(rank):
        model = Rooted()
        for weight in model.parameters():
            nn.init.ones_(weight)
        batch = {"x": torch.ones(2, 4) - 2 * rank}
        if way == "distribute":
            api.distribute(model, KEYS | {"dp": 2})
            step = partial(model, **batch)
        else:
            optimizer = torch.optim.SGD(model.parameters())
            trainer = api.parallelize(model, optimizer, batch, 4, FIXED | {"dp": 2}, dtype=torch.float32)
            step = partial(trainer.step, batch)
        line = Rooted.forward.__code__.co_firstlineno + 2
        with torch.autograd.detect_anomaly(), pytest.raises(api.PirError) as caught:
            step()
        assert all(part in str(caught.value) for part in ("rank 1", "sqrt", f"test_distribute.py:{line}"))
        assert all(weight.isfinite().all() for weight in model.parameters())

    on_ranks(2, tmp_path, work)
