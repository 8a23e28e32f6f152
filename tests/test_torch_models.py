"""Models as PyTorch's users write them."""

import pytest
from judging import assert_trains_alike, busiest_share, shared_module, split_batch

from pir_opt import api

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
models = shared_module("torch_models")


def reference(model, batch):
    loss = model(**batch)
    loss = getattr(loss, "loss", loss)
    loss.backward()
    gradients = {f"{name}@GRAD": p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
    return gradients | {"loss": loss.detach().numpy()}


@pytest.mark.parametrize("name", models.MODELS if models else [])
def test_a_model_matches_pytorch_on_another_batch_than_it_was_traced_with(name, tmp_path):
    model, batch = models.build(name)
    module, weights = api.from_torch(model, {key: torch.ones_like(tensor) for key, tensor in batch.items()})
    expected = reference(model, batch) | {key: b.numpy() for key, b in model.named_buffers() if key in weights}
    lowered = assert_trains_alike(split_batch(module, batch, tmp_path), weights, batch, expected)
    # Experts that take their tokens sorted are not split yet.
    assert busiest_share(module, lowered) <= 0.65 or name == "mixtral"


def test_a_decoder_under_its_own_plan_has_two_all_reduces_in_each_layer(shared, tmp_path):
    model, batch = models.build("llama")
    module, weights = api.from_torch(model, batch)
    (tmp_path / "plan.toml").write_text(api.plan_from_transformers(model, batch, {"tp": 2}))
    placed = api.transform(module, api.ShardByPlan(plan=str(tmp_path / "plan.toml")))
    lowered = assert_trains_alike(placed, weights, batch, reference(model, batch))
    calls = [op for op in lowered.body.block.first_op.walk() if op.definition.communicates and op.role == "forward"]
    assert [op.name for op in calls if "/layers_1/" in op.attr("struct_name", "")] == ["pd_op.all_reduce"] * 2


class Idioms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.frozen = (
            torch.nn.Parameter(torch.rand(6, 8) + 0.5),
            torch.nn.Linear(8, 8).requires_grad_(False),
        )
        self.up = torch.nn.ConvTranspose1d(6, 4, 3, 2, 1, groups=2)

    def forward(self, x, ids):
        f, x = torch.nn.functional, self.frozen(x * self.weight)
        written = x.clone()
        written[:, 1:5:2, 3] = x[:, :2, 0].exp()
        written[torch.arange(4), ids[:, 0]] = x[:, 0] * 2
        written[x > 1] = 0
        parts = [
            written,
            self.up(x),
            x[:, ids[0], ids[1]],
            x[ids[:, :2] % 4, :, ids[:, 2:4]],
            x.scatter_add(2, ids[..., None].expand(4, 6, 2), x[..., :2]),
            x.max(1).values + x.var(1) + x.clamp(-0.5, 0.2).amax(1) + x.logsumexp(1),
            x.topk(3).values.roll(1, 1).flip(2),
            f.pad(x, (2, -1), value=0.5),
            f.adaptive_avg_pool1d(x, 1) + f.adaptive_avg_pool1d(x, 3),
            f.elu(x)
            + f.softplus(x)
            + f.leaky_relu(x)
            + f.normalize(x, dim=2)
            + f.group_norm(x, 2)
            + f.rms_norm(x, [8]),
            f.avg_pool2d(x[:, None], 3, 2, 1) + f.max_pool2d(x[:, None], 3, 2, 1),
            f.interpolate(x[:, None], scale_factor=2, mode="bilinear"),
            torch.einsum("bij,bkj->bik", x, x) / 8,
            f.cross_entropy(x.transpose(1, 2), ids, torch.linspace(1, 2, 8), ignore_index=2, label_smoothing=0.1),
            f.mse_loss(x, x.flip(1)) + f.binary_cross_entropy_with_logits(x, (x > 0).float()),
            f.scaled_dot_product_attention(x, x, x, (ids > 2)[:, :, None] & (ids > 0)[:, None]),
        ]
        return sum((part * torch.arange(part.numel()).reshape(part.shape).cos()).sum() for part in parts)


def test_idioms_match_pytorch(tmp_path):
    torch.manual_seed(0)
    model, batch = Idioms(), {"x": torch.randn(4, 6, 8), "ids": torch.randint(6, (4, 6))}
    module, weights = api.from_torch(model, batch)
    lowered = assert_trains_alike(split_batch(module, batch, tmp_path), weights, batch, reference(model, batch))
    assert "frozen.weight@GRAD" not in api.to_text(lowered)


def test_a_tied_bfloat16_model_on_the_meta_device_has_one_weight_and_no_values(shared):
    with torch.device("meta"):
        model, _ = models.build("qwen3")
    ids = torch.zeros(4, 8, dtype=torch.long, device="meta")
    module, weights = api.from_torch(model.to(torch.bfloat16), {"input_ids": ids, "labels": ids})
    declared = {
        op.attr("parameter_name"): api.spec_of(op.results[0]) for op in api.ops(module) if op.name == "pir.parameter"
    }
    assert weights == {} and {name: spec.shape for name, spec in declared.items()} == {
        name: tuple(p.shape) for name, p in model.named_parameters()
    }
    assert {spec.dtype for spec in declared.values()} == {"bfloat16"}
    api.transform(module, api.SplitStages(stages=2), api.Backward(), api.Recompute(segments="layers_*"))


def test_all_missing_ops_are_listed_with_the_models_lines():
    class Odd(torch.nn.Module):
        def forward(self, x):
            return (x.lgamma() + (x + 1).lgamma() + x.digamma()).sum()

    with pytest.raises(api.PirError, match=r"2 ops.*\n  2 x aten.lgamma.*test_torch_models.py:\d+\n  1 x aten.digamma"):
        api.from_torch(Odd(), {"x": torch.ones(2)})
