"""pir-plan: its programs are the models that they claim to be, and its prices are the report's."""

import json
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from commands import ROOT, pir
from llama import SIZES, llama

from pir_opt import api
from pir_opt.formats.decoder_config import decoder_config
from pir_opt.planning.search.chunks import balanced_chunks
from pir_opt.planning.search.decoder import DecoderModel
from pir_opt.planning.search.estimate import estimate_of
from pir_opt.planning.search.estimator import Estimator
from pir_opt.transforms.layout.keys import ParallelLayout, fixed_keys
from pir_opt.transforms.layout.passes import Recipe

TINY = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"intermediate_size": 24, "vocab_size": 30, "initializer_range": 0.3, "model_type": "llama"}
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 8, "vocab_size": 30}
GPT2 |= {"initializer_range": 0.3, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS = {
    "llama": (TINY | {"rope_parameters": ROPE | {"original_max_position_embeddings": 16}}, "cp=2 tp=2 sp=1 zero=3"),
    "mistral": (
        TINY | {"model_type": "mistral", "sliding_window": 3, "attention_bias": True},
        "cp=2 dp=2 recompute=selective",
    ),
    "qwen2": (TINY | {"model_type": "qwen2", "tie_word_embeddings": True}, "pp=2 vpp=2 tp=2 zero=0"),
    "qwen3": (TINY | {"model_type": "qwen3", "head_dim": 6, "pad_token_id": 3}, "cp=2 fused-attention=0 zero=1"),
    "mixtral": (TINY | {"model_type": "mixtral", "num_local_experts": 4}, "dp=2 ep=2 tp=2 sp=1 zero=1"),
    "gpt2": (GPT2, "dp=2 pp=2 zero=2 recompute=full"),
}
LLAMA_8B = TINY | {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"intermediate_size": 14336, "vocab_size": 128256}
WHOLE = {key: value for key, value in ParallelLayout()._asdict().items() if key not in ("dp", "accumulate")}


def gpt2_weights(theirs):
    names = {"wte": "embed_tokens", "wpe": "embed_positions", "ln_f": "norm", "h.": "layers.", "transformer": "model"}
    names |= {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm", "attn.c_proj": "self_attn.o_proj"}
    names |= {"mlp.c_fc": "mlp.up_proj", "mlp.c_proj": "mlp.down_proj"}
    for name, array in theirs.items():
        array = array.T if ".c_" in name else array
        for old, new in names.items():
            name = name.replace(old, new)
        for letter, part in zip("qkv", np.split(array, 3)) if "c_attn" in name else [("", array)]:
            yield name.replace("attn.c_attn", f"self_attn.{letter}_proj"), part


@pytest.mark.parametrize("kind", MODELS)
def test_a_config_gives_the_model_of_transformers(kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config, layout = MODELS[kind][0], ParallelLayout.of(f"{MODELS[kind][1]} dtype=f32")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    weights = dict(gpt2_weights(weights)) if kind == "gpt2" else weights
    weights = {name: w.reshape(len(w), 2, -1, 16) if "gate_up" in name else w for name, w in weights.items()}
    ids = torch.randint(30, (2, layout.dp, 8))
    (plan,) = api.plan(config, layout.devices, 2 * layout.dp, seq=8, layout=layout.to_dict())
    step, ranks = plan.source, plan.lowered
    losses = api.run(ranks, weights, {"input_ids": ids, "labels": ids})["loss"]
    assert losses == pytest.approx([model(input_ids=row, labels=row).loss.item() for row in ids], rel=1e-5)
    assert api.check(step, ranks, prove=True).proved


def test_the_best_plan_is_written_proved_and_priced_alike(tmp_path):
    config, out, source = (tmp_path / name for name in ("config.json", "out.mlir", "source.mlir"))
    config.write_text(json.dumps(TINY | {"hidden_size": 512, "intermediate_size": 2048}))
    job = [
        "--devices",
        4,
        "--global-batch",
        4,
        "--seq",
        256,
        "--cluster",
        "h100",
        "--layout",
        "compiled=1 tp=2",
        "--top",
        2,
    ]
    plans = json.loads(pir("plan", config, *job, "--json", "-o", out, "--write-source", source).out)["plans"]
    assert len(plans) == 2 and plans[0]["step_seconds"] <= plans[1]["step_seconds"]
    assert all(plan["layout"]["tp"] == 2 and plan["fits"] for plan in plans)
    assert "proved" in pir("check", "--prove", source, out).out
    report = json.loads(pir("report", out, "--cluster", "h100", "--json").out)
    for name in plans[0].keys() - {"layout", "bound"}:
        assert plans[0][name] == pytest.approx(report[name]), name


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "layout",
    [
        "tp=2 pp=2 vpp=2 sp=1 zero=1",
        "zero=3 recompute=selective micro-batch=4",
        "cp=2 pp=2 zero=2 recompute=full",
        "tp=2 pp=2 sp=1 zero=2",
        "pp=2 zero=3",
        "pp=2 vpp=2 schedule=zero-bubble-v",
    ],
)
def test_a_proxy_model_estimates_the_whole(layout):
    layout = ParallelLayout.of(f"dp=4 {layout}")
    model = DecoderModel(decoder_config(LLAMA_8B | {"num_hidden_layers": 9}), 2048, layout)
    estimator = Estimator(model, api.Cluster.load("h100"), 64, layout, Recipe())
    whole = estimate_of(estimator.compile(layout).ranks, estimator.cluster)
    sampled = estimator.estimate(layout)
    assert (sampled.step_seconds, sampled.model_flops) == pytest.approx((whole.step_seconds, whole.model_flops), 0.03)
    assert sampled.peak_bytes == pytest.approx(whole.peak_bytes, 0.05)


def test_context_parallelism_halves_the_work_of_causal_attention():
    def flops(cp):
        config = TINY | {"num_hidden_layers": 1}
        return api.report(api.plan(config, cp, 1, seq=16384, layout=WHOLE | {"cp": cp})[0].lowered).flops

    assert flops(4) / flops(1) == pytest.approx(0.25, rel=0.01)


def test_stages_count_the_embedding_and_the_head():
    assert balanced_chunks(16, 4, 1, 0.0, 0.0) == (4, 4, 4, 4)
    assert balanced_chunks(14, 4, 1, 0.0, 2.0) == (4, 4, 4, 2)
    assert balanced_chunks(14, 4, 2, 1.0, 1.0) == (1, 2, 2, 2, 2, 2, 2, 1)


def test_when_nothing_fits_it_says_what_would():
    with pytest.raises(api.PirError, match=r"nothing fits on 1 device.* more than") as error:
        api.plan(LLAMA_8B, 1, 4, seq=1024, layout="recompute=full tiles=1 offload=none")
    assert error.value.hint == "2 devices would do"
    (plan,) = api.plan(LLAMA_8B, 1, 4, seq=1024, layout=WHOLE)
    assert not plan.fits and plan.peak_bytes > 16 * 8e9


def test_a_layout_that_needs_16_bit_accumulators_says_so():
    config, cluster = LLAMA_8B | {"num_hidden_layers": 2}, replace(api.Cluster.load("a100"), memory=17e9)
    with pytest.warns(api.PirWarning, match="accumulate in bf16"):
        (plan,) = api.plan(config, 4, 8, seq=128, layout=WHOLE | {"zero": 1}, cluster=cluster)
    assert plan.fits and "accumulate=bf16" in plan.flags


@pytest.mark.parametrize("layout", ["dp=2 tp=2 sp=1 zero=1", "dp=2 pp=2 zero=2 recompute=full"])
def test_a_forward_program_is_laid_out(layout):
    forward = llama(replace(SIZES["tiny"], layers=2), 4, 8)
    keys = WHOLE | fixed_keys(layout) | {"micro_batch": 2}
    (plan,) = api.plan(forward, 4, 8, layout=keys)
    assert "mean of 2 gradients" in api.check(plan.source, plan.lowered, prove=True).proved
    assert plan.step_seconds == api.report(plan.lowered).step_seconds


def test_the_table_has_the_flags_of_each_plan():
    job = [ROOT / "examples" / "mlp.mlir", "--devices", 2, "--global-batch", 16]
    first = pir("plan", *job, "--top", 2).out.splitlines()[1]
    assert pir("plan", *job, "--layout", first.split('"')[1]).out.splitlines()[1].split() == first.split()


@pytest.mark.parametrize(
    ("changes", "flags", "status", "message"),
    [
        ({"model_type": "lama"}, [], 1, "model_type 'lama'"),
        ({"num_hidden_layers": 10**9}, [], 1, "the limit is 2048"),
        ({"head_dim": 1 << 30}, [], 1, "the limit is 16384"),
        ({"max_position_embeddings": 1 << 31}, [], 1, "the limit is"),
        ({}, ["--devices", "0"], 2, "devices should lie from 1"),
        ({"hidden_size": "wide"}, [], 1, "hidden_size should be a positive integer"),
        ({"rope_scaling": {"rope_type": "llama3"}}, [], 1, "rotary embedding are malformed"),
        ({}, ["--layout", "tp=4"], 1, "tp does not divide the 2 heads of keys"),
        ({}, ["--layout", "dp=3"], 1, "is not 4"),
        ({}, ["--layout", "zero=4"], 2, "zero is one of 0, 1, 2, 3"),
        ({}, ["--layout", "microbatch=1"], 2, "micro-batch"),
        ({}, ["--top", "0"], 2, "top should lie from 1"),
    ],
)
def test_bad_input_is_explained(tmp_path, changes, flags, status, message):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes))
    with warnings.catch_warnings(action="error"):
        job = ["--devices", 4, "--global-batch", 4, "--seq", 8, "--top", 1, "--layout", "dp=4 zero=0 recompute=none"]
        assert message in pir("plan", tmp_path, *job, *flags, status=status).err


def test_a_comment_in_a_config_is_named_as_such(tmp_path):
    (tmp_path / "config.json").write_text('// Llama\n{"model_type": "llama"}')
    assert "JSON" in pir("plan", tmp_path / "config.json", "--devices", 1, "--global-batch", 1, status=1).err


def test_an_h200_is_never_slower_than_an_h100():
    slow, fast = (api.Cluster.load(name) for name in ("h100", "h200"))
    assert fast.flops >= slow.flops and fast.rates.contention <= slow.rates.contention
    for key in ("efficiency", "attention_efficiency", "memory_bandwidth", "element_rate", "float8_speedup"):
        assert getattr(fast.rates, key) >= getattr(slow.rates, key), key


def test_a_rate_in_bits_is_an_eighth_of_one_in_bytes(tmp_path):
    clusters = []
    for rate in ("400Gb/s", "50GB/s"):
        (tmp_path / "cluster.toml").write_text(f'[network]\nbandwidth = "{rate}"')
        clusters.append(api.Cluster.load(tmp_path / "cluster.toml"))
    assert clusters[0].between == clusters[1].between


def test_the_table_says_what_bounds_a_plan_and_why_others_lost(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    table = pir("plan", tmp_path, "--devices", 4, "--global-batch", 4, "--seq", 512, "--top", 1).out
    assert re.search(r"computing \d+%", table) and re.search(r"data parallel alone: it needs .* more memory", table)
