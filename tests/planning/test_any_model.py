"""pir-plan on the models of `transformers`, through the meta device."""

import json

import pytest
from commands import pir
from exporting import exported, on_ranks, torch

from pir_opt import api

transformers = pytest.importorskip("transformers")
TEXT = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
IMAGE = TEXT | {"image_size": 8, "patch_size": 4}
TEXT |= {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
LATENT |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
SOUND = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 16, "vocab_size": 64}
SOUND |= {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 48))}
SOUND |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1, "pad_token_id": 0}
FAMILIES = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS | {"num_experts": 4}, "dp=2 ep=2 zero=1"),
    "deepseek_v3": ("DeepseekV3ForCausalLM", TEXT | EXPERTS | LATENT, "pp=2"),
    "gemma3_text": ("Gemma3ForCausalLM", DECODER | {"sliding_window": 5}, "cp=2"),
    "gpt_oss": ("GptOssForCausalLM", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}, "dp=2 zero=3"),
    "phi3": ("Phi3ForCausalLM", TEXT | {"num_key_value_heads": 2}, "tp=2 sp=1"),
    "vit": ("ViTForImageClassification", IMAGE, "tp=2"),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8}, "dp=2 zero=2"),
    "whisper": ("WhisperForConditionalGeneration", SOUND, "tp=2"),
}
ONE = dict.fromkeys(("dp", "tp", "pp", "cp", "ep", "vpp"), 1) | {"sp": 0, "zero": 0, "recompute": "none"}


def batch_for(kind, rows):
    ids, images = torch.randint(3, 64, (rows, 16)), torch.randn(rows, 3, 8, 8)
    return {
        "vit": {"pixel_values": images, "labels": ids[:, 0] % 2},
        "clip": {"input_ids": ids, "pixel_values": images},
        "whisper": {"input_features": torch.randn(rows, 8, 12), "labels": ids},
    }.get(kind, {"input_ids": ids, "labels": ids})


@pytest.mark.sweep(4)
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_planned_and_proved_and_loads_its_own_checkpoint(kind, tmp_path):
    name, fields, keys = FAMILIES[kind]
    torch.manual_seed(0)
    model = getattr(transformers, name)(transformers.AutoConfig.for_model(kind, **fields))
    model.save_pretrained(tmp_path / "model")
    layout = ONE | dict(pair.split("=") for pair in keys.split()) | {"dtype": "f32"}
    layout["micro-batch"] = 2 // int(layout["dp"])
    job = ["--devices", 2, "--global-batch", 2, "--layout", " ".join(f"{key}={n}" for key, n in layout.items())]
    source, ranks, seq = tmp_path / "step.mlir", tmp_path / "ranks.mlir", [] if kind == "vit" else ["--seq", 16]
    pir("plan", tmp_path / "model", *job, *seq, "-o", ranks, "--write-source", source)
    assert "proved" in pir("check", "--prove", source, ranks).out
    program_class, batch = exported(api.load(ranks), tmp_path / "ranks"), batch_for(kind, 2)
    expected = model(**batch, **({"return_loss": True} if kind == "clip" else {})).loss.item()

    def work(rank):
        program = program_class()
        program.load_safetensors(tmp_path / "model")
        assert program.step({key: x[None] for key, x in batch.items()})["loss"].item() == pytest.approx(expected, 1e-5)

    on_ranks(2, tmp_path, work)


def test_a_module_is_planned_with_its_example_and_optimizer():
    config = transformers.AutoConfig.for_model("phi3", **TEXT | {"hidden_size": 512, "num_hidden_layers": 4})
    with torch.device("meta"):
        model, example = transformers.AutoModelForCausalLM.from_config(config), batch_for("phi3", 1)
    job = {"example": example, "cluster": "h100", "layout": ONE | {"dp": 2, "micro-batch": 2}}
    (adam,), (plain,) = (api.plan(model, 2, 4, **job, optimizer=options) for options in (None, "kind=sgd"))
    moments = 8 * sum(weight.numel() for weight in model.parameters())
    assert adam.peak_bytes - plain.peak_bytes == pytest.approx(moments, rel=0.1)
    assert adam.step_seconds == pytest.approx(api.report(adam.lowered, "h100").step_seconds, rel=0.05)


def test_a_measured_machine_can_be_planned_for(tmp_path, monkeypatch):
    from pir_opt.runtime import measuring

    monkeypatch.setattr(measuring, "_ROUNDS", 1)
    monkeypatch.setattr(measuring, "_SECONDS_IN_A_ROUND", 0.001)
    torch.set_num_threads(1)
    pir("measure", "--device", "cpu", "--ranks", 2, "-o", tmp_path / "here.toml")
    cluster = api.Cluster.load(tmp_path / "here.toml")
    assert cluster.devices_per_node == 2 and cluster.flops != api.Cluster.load("cpu").flops
    (tmp_path / "config.json").write_text(json.dumps(DECODER | {"model_type": "llama"}))
    job = ["--devices", 2, "--global-batch", 2, "--seq", 8, "--top", 1, "--layout", "dp=2 zero=0 dtype=f32"]
    assert "dtype=f32" in pir("plan", tmp_path, *job, "--cluster", tmp_path / "here.toml").out


@pytest.mark.parametrize(
    ("kind", "name", "shapes"),
    [
        ("bert", "BertForMaskedLM", {"input_ids": (1, 8), "labels": (1, 8)}),
        ("videomae", "VideoMAEForVideoClassification", {"pixel_values": (1, 16, 3, 224, 224), "labels": (1,)}),
        ("dpt", "DPTForSemanticSegmentation", {"pixel_values": (1, 3, 384, 384), "labels": (1, 384, 384)}),
        (
            "audio-spectrogram-transformer",
            "ASTForAudioClassification",
            {"input_values": (1, 1024, 128), "labels": (1,)},
        ),
    ],
)
def test_a_config_gives_a_model_with_a_loss_and_its_batch(kind, name, shapes):
    from pir_opt.formats.torch.pretrained import empty_model, example_batch

    model = empty_model({"model_type": kind}, kind)
    assert type(model).__name__ == name
    assert {key: x.shape for key, x in example_batch(model, 8).items()} == shapes
