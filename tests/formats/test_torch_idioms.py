"""Families of PyTorch idioms against PyTorch itself. `x` is [4, 6, 8], and `ids` is [4, 6], below 6."""

import copy
import runpy

import numpy as np
import pytest
from judging import assert_trains_alike, busiest_share, split_batch

from pir_opt import api

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
F, nn = torch.nn.functional, torch.nn


class Model(nn.Module):
    def __init__(self, parts, **members):
        super().__init__()
        self.weight, self.parts = nn.Parameter(torch.rand(6, 8) + 0.5), parts
        for name, member in members.items():
            self.register_buffer(name, member) if torch.is_tensor(member) else self.add_module(name, member)

    def forward(self, x, ids):
        parts = self.parts(self, x * self.weight, ids)
        return sum((part * torch.arange(part.numel()).reshape(part.shape).cos()).sum() for part in parts)


def example():
    return {"x": torch.randn(4, 6, 8), "ids": torch.randint(6, (4, 6))}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(model, tmp_path):
    batch, eager = example(), copy.deepcopy(model)
    loss = eager(**batch)
    loss.backward()
    # A caller's own mode must not matter.
    with torch.no_grad():
        module, weights = api.from_torch(model, example())
    expected = {f"{name}@GRAD": p.grad.numpy() for name, p in eager.named_parameters()}
    expected |= {name: b.numpy() for name, b in eager.named_buffers() if name in weights and not b.is_complex()}
    placed = split_batch(module, batch, tmp_path)
    return module, assert_trains_alike(placed, weights, batch, expected | {"loss": loss.detach().numpy()})


def function(forward, backward):
    """Its `apply` is bound before the import, as a model's file often does."""

    def saving(ctx, *args):
        ctx.save_for_backward(*args)
        return forward(*args)

    methods = {"forward": saving, "backward": lambda ctx, *gradients: backward(*gradients, *ctx.saved_tensors)}
    return type("Own", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}).apply


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=0.25):
        return x.view_as(x), x.argmax(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        return gradient * ctx.factor, None


def own_backwards(m, x, ids):
    def clipped(g, x):
        g = g.clone()
        g[x.abs() > 1] = 0
        return g

    return [
        function(torch.clone, lambda g, x: -g)(x),
        function(torch.round, clipped)(x) * x,
        function(torch.sin, lambda g, x: None)(x) * x,
        *function(lambda x, y: (x * y, x.sum(1)), lambda g, h, x, y: (g * 2 + h[:, None], g * x))(x, m.weight),
        Scaled.apply(x)[0] + torch.zeros_like(x),
    ]


def gradients_off(m, x, ids):
    with torch.no_grad():
        largest, same, row = x.abs().amax(-1, keepdim=True), x.float(), x[:, 0]
        m.average.mul_(0.9).add_(x.mean(0), alpha=0.1)
    with torch.inference_mode():
        smallest = x.amin(1)
    bounded = x.exp().detach().clamp_(max=2)
    return [x / largest, same, row * x[:, 1], smallest.clone() + x[:, 2], x * x.data, x * bounded, x * m.average]


def assigned_buffers(m, x, ids):
    before = x * m.newer
    m.newer, m.older = m.newer * 0.9 + x.detach().mean(0), m.newer
    return [before, x * m.newer * m.older]


def checkpoints(m, x, ids):
    return [checkpoint(m.layer, x, use_reentrant=True), checkpoint(m.layer, x.sin(), use_reentrant=False)]


def complex_rotary(m, x, ids):
    pairs = torch.view_as_complex(x.reshape(4, 6, 4, 2))
    turns = torch.polar(torch.ones(4, 6, 1), ids[..., None].float()) * 0.5
    return [torch.view_as_real(pairs * m.turns[:6].view(1, 6, 4)), (pairs * m.turns[ids].conj() * turns).imag]


def selections(m, x, ids):
    return [x[ids > 2].mean(), x[x > 0].sum(), x.masked_select(ids[..., None] > 0).double().mean()]


def volumes(m, x, ids):
    x = x.view(4, 2, 3, 2, 4)
    pools = F.avg_pool3d(x, 2, 1, 1), F.max_pool3d(x, (2, 1, 3), ceil_mode=True), F.adaptive_avg_pool3d(x, (2, 1, 3))
    return [m.down(x), m.up(x), *pools, F.max_pool2d(x[:, 0, 0], 2)]


def lookups(m, x, ids):
    starts = torch.tensor([0, 5, 5, 20])
    return [
        F.embedding_bag(ids, m.weight, padding_idx=2),
        F.embedding_bag(ids.flatten(), m.weight, starts, mode="sum", per_sample_weights=x[..., 0].flatten()),
        F.embedding_bag(ids.flatten(), m.weight, torch.tensor([0, 0, 7, 24]), include_last_offset=True),
        F.grid_sample(x[:, None], x.view(4, 4, 6, 2).tanh(), align_corners=False),
        torch.cdist(x, x.cos()) + torch.cdist(x, m.weight, p=1) + torch.cdist(x, x),
    ]


FAMILIES = {
    own_backwards: dict,
    gradients_off: lambda: {"average": torch.ones(6, 8)},
    assigned_buffers: lambda: {"newer": torch.randn(6, 8), "older": torch.ones(6, 8)},
    checkpoints: lambda: {"layer": nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))},
    complex_rotary: lambda: {"turns": torch.polar(torch.ones(9, 4), torch.randn(9, 4))},
    selections: dict,
    volumes: lambda: {
        "down": nn.Conv3d(2, 4, (2, 2, 3), (2, 1, 1), (1, 0, 1), (2, 1, 1), 2),
        "up": nn.ConvTranspose3d(2, 3, 2, (2, 1, 2), (1, 0, 0), (1, 0, 1)),
    },
    lookups: dict,
}


@pytest.mark.parametrize("parts", FAMILIES, ids=lambda parts: parts.__name__)
def test_a_family_matches_pytorch(parts, tmp_path):
    assert_matches(Model(parts, **FAMILIES[parts]()), tmp_path)


def test_a_convolution_of_volumes_shares_its_work(tmp_path):
    model = Model(lambda m, x, ids: [m.conv(x.view(4, 2, 3, 2, 4))], conv=nn.Conv3d(2, 16, 3, padding=1))
    assert busiest_share(*assert_matches(model, tmp_path)) <= 0.55


def test_a_complex_buffer_goes_into_the_exported_program_and_back(tmp_path):
    model, other = (Model(complex_rotary, **FAMILIES[complex_rotary]()) for _ in range(2))
    api.export_torch(api.lower(api.from_torch(other, example())[0]), tmp_path / "out")
    program = runpy.run_path(str(tmp_path / "out" / "program.py"))["Program"]()
    program.load(model.state_dict())
    program.copy_to(other)
    assert torch.equal(other.turns, model.turns)


def test_a_gradient_reads_a_buffer_as_it_was_before_its_update(tmp_path):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4))
    assert_matches(Model(lambda m, x, ids: [m.layer(x)], layer=layer), tmp_path)


def hooked(x):
    x.register_hook(torch.neg)
    return x


def clamped_unseen(x):
    x[0].data.clamp_(-1, 1)
    return x * 2


def binarized(x):
    x.data = x.data.sign()
    return x


def written_without_gradients(x):
    with torch.no_grad():
        x.round_()
    return x * 2


@pytest.mark.parametrize(
    ("idiom", "message"),
    [
        (hooked, "hook on a gradient"),
        (clamped_unseen, "changed in place"),
        (written_without_gradients, "changed in place"),
        (binarized, "assigns to .data"),
        (lambda x: x.detach_(), "gradient off in place"),
        (function(torch.clone, lambda g, x: g.clamp(-1, 1)), "not linear"),
        (function(torch.clone, lambda g, x: g / g.detach().norm()), "not linear"),
        (function(torch.clone, lambda g, x: g + 0.1 * x), "not linear"),
        (function(torch.clone, lambda g, x: torch.ones_like(x)), "not linear"),
        (lambda x: x[x > 0].exp().sum(), "only the whole sum and mean"),
        (lambda x: x.split((x[0, 0, :2] > 0).long().tolist())[1], "size that depends on the data"),
        (lambda x: torch.linalg.inv(x[..., :6]), "linalg_inv"),
        (lambda x: torch.complex(x, x).exp().real, "complex"),
    ],
)
def test_what_would_change_the_numbers_is_refused_at_the_models_line(idiom, message):
    with pytest.raises(api.PirError, match=message) as error:
        api.from_torch(Model(lambda m, x, ids: [idiom(x)]), example())
    assert "test_torch_idioms.py:" in str(error.value)


def test_backward_hooks_are_refused():
    model = Model(lambda m, x, ids: [m.layer(x)], layer=nn.Linear(8, 8))
    model.weight.register_hook(torch.neg)
    model.layer.register_full_backward_hook(lambda *_: None)
    with pytest.raises(api.PirError, match="remove those on weight, layer"):
        api.from_torch(model, example())


@pytest.mark.parametrize(("key", "nested"), [(0, lambda x: [x]), ("a", lambda x: {"a": x})])
def test_a_nested_tensor_is_an_input(key, nested):
    module, _ = api.from_torch(Model(lambda m, x, ids: [ids[key] * 2]), example() | {"ids": nested(torch.ones(4))})
    assert f'name = "ids.{key}"' in api.to_text(module)


def test_an_array_is_not_baked_in():
    with pytest.raises(api.PirError, match="'ids' holds an array"):
        api.from_torch(Model(lambda m, x, ids: [x]), example() | {"ids": torch.ones(4).numpy()})


def test_a_branch_on_data_is_refused():
    with pytest.raises(api.PirError):
        api.from_torch(Model(lambda m, x, ids: [x, x.sin() if x.sum() > 0 else x.cos()]), example())


class Draws(nn.Module):
    def forward(self, x):
        return [
            torch.rand(x.shape),
            torch.empty_like(x).uniform_(-1, 3),
            torch.randn_like(x),
            torch.normal(x, 2.0),
            torch.empty_like(x).normal_(1, 0.5),
            torch.bernoulli(x),
            x.new_empty(x.shape).bernoulli_(0.8),
            torch.randint(-2, 3, x.shape),
            torch.randint_like(x, 4),
            torch.empty_like(x).exponential_(2),
            F.dropout1d(x[..., None], 0.25),
            torch.randperm(x.numel()) / x.numel(),
        ]


def test_draws_follow_pytorchs_distributions(tmp_path):
    batch = {"x": torch.full((200, 100), 0.3)}
    module, _ = api.from_torch(Draws(), batch)
    result = api.run(api.lower(split_batch(module, batch, tmp_path)), {}, {"x": batch["x"][None]})
    for (name, ours), theirs in zip(result.outputs.items(), Draws()(**batch), strict=True):
        sides = (np.sort(np.ravel(side)).astype(float) for side in (ours, theirs))
        assert np.abs(np.subtract(*sides)).mean() < 0.03 * theirs.float().std(), name


def test_a_recomputed_layer_drops_the_same_paths(tmp_path):
    class DropPath(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin() * x.new_empty(4, 1, 1).bernoulli_(0.5)

    batch = example()
    module, _ = api.from_torch(Model(lambda m, x, ids: [m.block(x).exp()], block=DropPath(8, 8)), batch)
    source = api.transform(split_batch(module, batch, tmp_path), api.Backward())
    lowered = api.lower(api.transform(source, api.Recompute(segments="block")))
    assert api.to_text(lowered).count("pd_op.sin(") == 2
    assert api.check(source, lowered, prove=True).proved
