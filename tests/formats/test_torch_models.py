"""Models as PyTorch's users write them."""

import re
from functools import cache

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


@cache
def imported(name):
    model, batch = models.build(name)
    module, weights = api.from_torch(model, {key: torch.ones_like(tensor) for key, tensor in batch.items()})
    expected = reference(model, batch) | {key: b.numpy() for key, b in model.named_buffers() if key in weights}
    return model, batch, module, weights, expected


def planned(module, plan, tmp_path):
    (tmp_path / "plan.toml").write_text(plan)
    return api.transform(module, api.ShardByPlan(plan=str(tmp_path / "plan.toml")))


def plan_of(tensors):
    return "[mesh]\nx = 2\n[tensors]\n" + "".join(f'"{glob}" = ["{how}"]\n' for glob, how in tensors.items())


def calls_in(lowered):
    return [op for op in lowered.body.block.first_op.walk() if op.definition.communicates]


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", models.MODELS if models else [])
def test_a_model_matches_pytorch_on_another_batch_than_it_was_traced_with(name, tmp_path):
    _, batch, module, weights, expected = imported(name)
    lowered = assert_trains_alike(split_batch(module, batch, tmp_path), weights, batch, expected)
    assert busiest_share(module, lowered) <= 0.65


# For those whose own plan is missing or leaves layers out.
MEGATRON = {
    "gpt2": ("*.c_attn.* *.c_fc.*", "*.c_proj.*"),
    "bloom": ("*.query_key_value.* *_to_4h.*", "*.dense.* *4h_to_h.*"),
    "mixtral": ("*.[qkv]_proj.* *.gate_up_proj", "*.o_proj.* *.down_proj"),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", *MEGATRON])
def test_a_decoder_under_megatrons_plan_has_two_all_reduces_in_each_layer(name, shared, tmp_path):
    model, batch, module, weights, expected = imported(name)
    if name in MEGATRON:
        styles = zip(MEGATRON[name], ("colwise", "rowwise"))
        plan = plan_of({glob: style for globs, style in styles for glob in globs.split()})
    else:
        plan = api.plan_from_transformers(model, batch, {"tp": 2})
    lowered = assert_trains_alike(planned(module, plan, tmp_path), weights, batch, expected)
    calls = [op for op in calls_in(lowered) if op.role == "forward" and "_1/" in op.attr("struct_name", "")]
    # The parts of a packed weight change places.
    others = [op for op in calls if op.name != "pd_op.all_reduce"]
    assert len(calls) - len(others) == 2 and all(
        re.search("weight|bias|slice|needs up", op.attr("cause")) for op in others
    )
    assert busiest_share(module, lowered) <= 0.65


def test_tokens_travel_to_their_experts_and_no_weight_does(shared, tmp_path):
    _, batch, module, weights, expected = imported("mixtral")
    placed = planned(module, plan_of(dict.fromkeys([*batch, "*.experts.*"], "shard(0)")), tmp_path)
    calls = calls_in(assert_trains_alike(placed, weights, batch, expected))
    assert sum(op.name == "pir.all_to_all_v" and op.role == "forward" for op in calls) == 6
    assert not any("experts" in op.attr("cause") for op in calls if op.name != "pir.all_to_all_v")


def gpt_oss():
    settings = dict(models.DECODER, num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, head_dim=8)
    model, batch = models.build("gpt_oss", {"gpt_oss": (models.CAUSAL, settings)})
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * name.endswith("bias")
    # Some of the gates are then cut off.
    model.model.layers[0].mlp.experts.limit = 0.1
    return model, batch


@pytest.mark.parametrize(("is_known", "round_trips"), [(True, 1), (False, 2)])
def test_experts_with_biases_and_a_gate_of_their_own(shared, tmp_path, is_known, round_trips):
    model, batch = gpt_oss()
    if not is_known:
        model.model.layers[0].mlp.experts._apply_gate = lambda x: x[..., ::2].tanh() * x[..., 1::2]
    module, weights = api.from_torch(model, batch)
    placed = planned(module, plan_of(dict.fromkeys([*batch, "*.experts.*_proj"], "shard(0)")), tmp_path)
    ranks = assert_trains_alike(placed, weights, batch, reference(model, batch))
    assert busiest_share(module, ranks) <= 0.65
    rows = [op for op in calls_in(ranks) if op.name == "pir.all_to_all_v" and op.x is not op.ids]
    assert len(rows) == 4 * round_trips


def test_each_rank_takes_some_columns_of_interleaved_experts(shared, tmp_path):
    model, batch = gpt_oss()
    module, weights = api.from_torch(model, batch)
    styles = {"*.gate_up_proj": "colwise", "*.gate_up_proj_bias": "colwise", "*.down_proj": "rowwise"}
    ranks = assert_trains_alike(planned(module, plan_of(styles), tmp_path), weights, batch, reference(model, batch))
    assert {op.name for op in calls_in(ranks)} == {"pd_op.all_reduce"}


def test_a_decoders_attention_is_causal_and_grouped_and_keeps_only_the_padding_as_a_mask(shared):
    fused = [op for op in api.ops(imported("llama")[2]) if op.name == "pd_op.flash_attn"]
    shapes = {(op.causal, api.spec_of(op.k).shape, api.spec_of(op.attn_mask).shape) for op in fused}
    assert len(fused) == 2 and shapes == {(True, (4, 8, 2, 8), (4, 1, 1, 8))}


def test_written_out_attention_with_merged_heads_is_fused(shared, tmp_path):
    _, batch, module, weights, expected = imported("bloom")
    fused = api.transform(module, api.FuseAttention())
    assert api.to_text(fused).count("flash_attn(") == 2 and "pd_op.softmax" not in api.to_text(fused)
    assert_trains_alike(split_batch(fused, batch, tmp_path), weights, batch, expected)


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
            + f.instance_norm(x)
            + f.adaptive_max_pool2d(x[:, None], 1)[:, 0]
            + f.rms_norm(x, [8]),
            f.avg_pool2d(x[:, None], 3, 2, 1) + f.max_pool2d(x[:, None], 3, 2, 1),
            f.interpolate(x[:, None], scale_factor=2, mode="bilinear"),
            torch.einsum("bij,bkj->bik", x, x) / 8,
            f.cross_entropy(x.transpose(1, 2), ids, torch.linspace(1, 2, 8), ignore_index=2, label_smoothing=0.1),
            f.mse_loss(x, x.flip(1)) + f.binary_cross_entropy_with_logits(x, (x > 0).float()),
            f.scaled_dot_product_attention(x[:, :4], x, x.cos(), is_causal=True, scale=0.2),
            f.scaled_dot_product_attention(x.view(4, 2, 3, 8), x[:, None], x[:, None], x[0, :3, :6], enable_gqa=True),
            f.scaled_dot_product_attention(x, x, x, (ids > 2)[:, :, None] & (ids > 0)[:, None]),
        ]
        return sum((part * torch.arange(part.numel()).reshape(part.shape).cos()).sum() for part in parts)


def test_idioms_match_pytorch(tmp_path):
    torch.manual_seed(0)
    model, batch = Idioms(), {"x": torch.randn(4, 6, 8), "ids": torch.randint(6, (4, 6))}
    module, weights = api.from_torch(model, batch)
    lowered = assert_trains_alike(split_batch(module, batch, tmp_path), weights, batch, reference(model, batch))
    assert "frozen.weight@GRAD" not in api.to_text(lowered)


def test_a_tied_bfloat16_model_on_the_meta_device_has_one_weight_and_only_computed_values(shared):
    with torch.device("meta"):
        model, _ = models.build("qwen3")
    ids = torch.zeros(4, 8, dtype=torch.long, device="meta")
    module, weights = api.from_torch(model.to(torch.bfloat16), {"input_ids": ids, "labels": ids})
    declared = {
        op.attr("parameter_name"): api.spec_of(op.results[0]) for op in api.ops(module) if op.name == "pir.parameter"
    }
    assert list(weights) == ["model.rotary_emb.inv_freq"] and {name: spec.shape for name, spec in declared.items()} == {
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
