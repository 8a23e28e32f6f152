"""Fused programs give PyTorch's gradients, and are proved."""

from collections import Counter

import numpy as np
import pytest
from exporting import forked, torch
from judging import assert_trains_alike
from tiny_models import causal_model, placed, planned

from pir_opt import api

__all__ = ["forked"]
F = torch.nn.functional
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"}
DECODERS = {
    "gemma2": {"padded": True, "sliding_window": 6, **CAPS},
    "mistral": {"packed": True, "sliding_window": 4},
    "glm": {"padded": True, "pad_token_id": 0},
}


def reference(model, batch):
    loss = model(**batch)
    loss = getattr(loss, "loss", loss)
    loss.backward()
    return {f"{name}@GRAD": p.grad.numpy() for name, p in model.named_parameters()} | {"loss": loss.detach().numpy()}


def assert_right_everywhere(module, weights, batch, expected):
    """In the simulator, in PyTorch and in the proof."""
    lowered = assert_trains_alike(module, weights, batch, expected)
    result = api.run(lowered, weights, {name: tensor[None] for name, tensor in batch.items()}, backend="torch")
    for name, array in expected.items():
        np.testing.assert_allclose(result[name][0], array, 1e-3, 1e-4 * np.abs(array).max(), err_msg=name)
    outlined = api.transform(lowered, api.TuneForTorch(), api.OutlineLayers())
    assert api.check(api.transform(module, api.Backward()), outlined, prove=True).proved


@pytest.mark.sweep(3)
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_is_left_with_no_mask_of_queries_by_keys_and_no_logits(kind, tmp_path, forked):
    model, batch = causal_model(kind, seq=18, **DECODERS[kind])
    module, weights = api.from_torch(model, {name: torch.ones_like(tensor) for name, tensor in batch.items()})
    fused = api.transform(module, api.Fuse())
    names = Counter(op.name.partition(".")[2] for op in api.ops(fused))
    assert names["flash_attn"] == names["swiglu"] + names["geglu"] == 2
    assert names["fused_rotary_position_embedding"] == 4
    assert names["rms_norm"] >= 5 and not names["rsqrt"]
    assert "x18x18x" not in api.to_text(fused) and "x50xf32" not in api.to_text(fused)
    split = placed(fused, tmp_path, dict.fromkeys(batch, "shard(0)"))
    assert_right_everywhere(split, weights, batch, reference(model, batch))


class Head(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.head, self.loss = torch.nn.Embedding(11, 32), torch.nn.Linear(32, 11), loss
        self.head.weight = self.table.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids).sin() / 8), labels)


LOSSES = {
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), label_smoothing=0.2),
    "capped": lambda x, y: F.cross_entropy((3 * (x / 3).tanh()).flatten(0, 1), y.flatten(), reduction="sum"),
    "shifted": lambda x, y: F.cross_entropy(x[:, :-1].reshape(-1, 11) / 2, y[:, 1:].reshape(-1)),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y, label_smoothing=0.1),
    "by sequence": lambda x, y: F.cross_entropy(x.mT, y, reduction="none").sum(1).tanh().mean(),
    "weighted": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), torch.arange(11.0) + 1),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", LOSSES)
def test_a_tied_head_with_a_bias_over_an_unevenly_split_vocabulary(name, tmp_path, forked):
    torch.manual_seed(0)
    model, labels = Head(LOSSES[name]), torch.randint(11, (3, 7))
    batch = {"ids": torch.randint(11, (3, 7)), "labels": labels.masked_fill(labels < 2, -100)}
    module, weights = api.from_torch(model, batch)
    fused = api.transform(module, api.Fuse())
    assert "x11xf32" not in api.to_text(fused)
    split = placed(fused, tmp_path, {"table.weight": "colwise", "head.bias": "colwise"})
    assert "softmax_parts" in api.to_text(api.lower(split))
    assert_right_everywhere(split, weights, batch, reference(model, batch))


@pytest.mark.parametrize("backend", ["sim", "torch"])
def test_a_batch_without_labels_has_no_gradient_and_a_wrong_label_is_refused(backend, forked):
    model, ids = Head(LOSSES["shifted"]), torch.ones(3, 7, dtype=torch.long)
    module, weights = api.from_torch(model, {"ids": ids, "labels": ids})
    step = api.transform(module, api.Fuse(), api.Backward())
    result = api.run(step, weights, {"ids": ids[None], "labels": ids[None] * -100}, backend=backend)
    assert np.isnan(result["loss"]) and not result["table.weight@GRAD"].any()
    with pytest.raises(api.PirError, match="label"):
        api.run(step, weights, {"ids": ids[None], "labels": ids[None] * 11}, backend=backend)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_sums_stay_in_float32_under_master_weights(dtype, tmp_path):
    model, batch = causal_model("llama", layers=1)
    module = placed(api.from_torch(model, batch)[0], tmp_path, {"lm_head.weight": "colwise"})
    step = api.transform(module, api.Fuse(), api.Backward(), api.Optimizer())
    mixed = api.transform(step, api.MasterWeights(dtype=dtype))
    (loss,), (attention,) = ([op for op in api.ops(mixed) if op.name.endswith(end)] for end in ("entropy", "attn"))
    assert {api.spec_of(value).dtype for value in (loss.loss, loss.weight_slope, attention.softmax_lse)} == {"float32"}
    assert api.spec_of(loss.x).itemsize == 2
    assert api.check(step, api.transform(mixed, api.TuneForTorch()), prove=True).proved


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("label_smoothing = 0.0", "label_smoothing = 0.1"),
        ("start_index = #dist", "mine.start = #dist"),
        ("reduce_type = 1", "reduce_type = 0"),
        (
            "q_proj.weight, %model.layers.1.self_attn.k_proj.weight, %model.layers.1.self_attn.v_",
            "q_proj.weight, %model.layers.1.self_attn.v_proj.weight, %model.layers.1.self_attn.k_",
        ),
        ("value = 0.5}", "value = 0.25}"),
    ],
)
def test_a_damaged_fused_program_is_not_proved(right, wrong):
    step, lowered = planned("tp=2", layers=2, num_key_value_heads=4)
    text = api.to_text(lowered)
    assert right in text and api.check(step, api.parse(text), prove=True).proved
    with pytest.raises(api.PirError, match="not proved"):
        api.check(step, api.parse(text.replace(right, wrong)), prove=True)
