"""Small decoders, planned from a config or imported from `transformers`."""

import pytest

from pir_opt import api
from pir_opt.formats.decoder_config import decoder_config
from pir_opt.planning.search.decoder import DecoderModel
from pir_opt.transforms.layout.keys import ParallelLayout
from pir_opt.transforms.layout.passes import Recipe, compile_layout

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 50, "initializer_range": 0.2}
TRAINING = "backward,optimizer{lr=0.01 epsilon=0.01 clip=0.5}"


def planned(keys, layers=4, micro_batches=2, dtype="float32", seq=16, peers=0, **config):
    """The step and its lowering."""
    layout = ParallelLayout.of(keys)._replace(dtype={"float32": "f32", "bfloat16": "bf16"}[dtype])
    config = decoder_config(SIZES | {"model_type": "llama", "num_hidden_layers": layers} | config)
    model, chunks = DecoderModel(config, seq, layout), layout.pp * layout.vpp
    optimizer = api.Optimizer(lr=0.01, epsilon=0.01, clip=0.5)
    recipe = Recipe(micro_batches, optimizer, is_low_already=model.is_low, chunk_layers=[layers // chunks] * chunks)
    return compile_layout(model.forward(layout.rows, micro_batches), layout, recipe._replace(peers=peers))


def causal_model(kind, layers=2, rows=2, seq=16, padded=False, packed=False, **config):
    """The model and a batch. One padded row begins with its padding, so that a query sees no key."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = SIZES | {"num_hidden_layers": layers, "head_dim": 8, "use_cache": False, "eos_token_id": 2} | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **config))
    ids = torch.randint(3, config["vocab_size"], (rows, seq))
    batch = {"input_ids": ids, "labels": ids.clone()}
    if padded:
        kept = batch["attention_mask"] = torch.ones_like(ids)
        kept[0, :5] = kept[-1, -3:] = 0
        batch["labels"] = ids.masked_fill(kept == 0, -100)
    if packed:
        batch["position_ids"] = torch.stack([torch.arange(seq) % (seq // 3 + row) for row in range(rows)])
    return model, batch


def placed(module, tmp_path, tensors, ways=2):
    lines = "".join(f'"{glob}" = ["{how}"]\n' for glob, how in tensors.items())
    (tmp_path / "plan.toml").write_text(f"[mesh]\nx = {ways}\n[tensors]\n{lines}")
    return api.transform(module, api.ShardByPlan(plan=str(tmp_path / "plan.toml")))
