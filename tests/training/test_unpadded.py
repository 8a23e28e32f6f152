"""Each rank's batch runs as it is given, padding changes no number, and no work goes into it."""

import copy
import random

import pytest
from exporting import on_ranks, torch
from side_by_side import adamw, assert_trains, llama, plain_step, trainer_for
from tiny_models import SIZES, causal_model

from pir_opt import api
from pir_opt.codegen.torch.export import program_text
from pir_opt.transforms.layout.passes import passes_for

transformers = pytest.importorskip("transformers")
F = torch.nn.functional


def bert(task="MaskedLM", **config):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.AutoConfig.for_model(config.pop("kind", "bert"), **sizes | config)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def seq2seq(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=40, d_model=16, decoder_start_token_id=0, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


MODELS = {
    "llama": lambda: causal_model("llama")[0],
    "window": lambda: causal_model("mistral", sliding_window=4)[0],
    "gpt2": lambda: causal_model("gpt2", n_positions=40)[0].eval(),
    "experts": lambda: causal_model("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=8)[0],
    "bert": bert,
}


def drawn_batch(draw, rows, side):
    """Rows of any length with any labels, as a collator pads them. Some padding has a label."""
    length = draw.randint(5, 30)
    generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
    ids = torch.randint(3, 40, (rows, length), generator=generator)
    lengths = torch.tensor([length, *(draw.randint(2, length) for _ in range(rows - 1))])[:, None]
    places = torch.arange(length)
    if side == "packed":
        return {"input_ids": ids, "position_ids": places % lengths, "labels": ids.masked_fill(places % 3 == 0, -100)}
    is_text = places < lengths if side == "right" else places >= length - lengths
    counts = (torch.rand(ids.shape, generator=generator) < 0.4) & (is_text | (draw.random() < 0.3))
    counts[0, -2] = True
    return {"input_ids": ids * is_text, "attention_mask": is_text.long(), "labels": ids.masked_fill(~counts, -100)}


def reference_step(model, optimizer, batches, shift):
    """Each rank's batch goes through the model as it is, and counts with its labels."""
    counts = [(batch["labels"][..., shift:] != -100).sum() for batch in batches]

    class Whole(torch.nn.Module):
        def forward(self):
            return {"loss": sum(model(**batch).loss * count for batch, count in zip(batches, counts)) / sum(counts)}

    whole = Whole()
    whole.model = model
    return plain_step(whole, optimizer, {})


def assert_trains_on(model, steps, layout=None, shift=1, **options):
    """Each step has a batch for each data rank. Returns the programs."""
    plain, rank = copy.deepcopy(model), torch.distributed.get_rank() if len(steps[0]) > 1 else 0
    trainer, optimizer = trainer_for(model, adamw(model), steps[0][rank], layout, **options), adamw(plain)
    for batches in steps:
        got, expected = trainer.step(batches[trainer.data_rank]), reference_step(plain, optimizer, batches, shift)
        torch.testing.assert_close({key: got[key] for key in expected}, expected, rtol=5e-4, atol=0)
    return trainer._programs.all


LAYOUTS = [
    {"dp": 2, "micro-batch": 2},
    {"dp": 2, "zero": 3, "recompute": "full"},
    {"tp": 2, "sp": 1, "micro-batch": 2},
    {"pp": 2},
    {"cp": 2, "micro-batch": 2},
    {"tp": 2, "micro-batch": 4},
]


@pytest.mark.sweep(5)
@pytest.mark.parametrize("seed", range(40))
def test_any_masks_and_labels_give_pytorchs_numbers_in_one_unpadded_program(seed, tmp_path):
    draw = random.Random(seed)
    name, layout = list(MODELS)[(seed + seed // 5) % 5], LAYOUTS[seed // 5 % len(LAYOUTS)]
    side = draw.choice(["right", "left", "right" if name == "bert" else "packed"])
    ranks = layout.get("dp", 1)
    steps = [[drawn_batch(draw, 4 // ranks, side) for _ in range(ranks)] for _ in range(3)]
    model = MODELS[name]()

    def work(rank):
        (program,) = assert_trains_on(model, steps, layout, shift=int(name != "bert"))
        assert program.unpadding

    on_ranks(2, tmp_path, work)


def test_a_batch_without_a_mask_gets_plain_causal_attention_at_any_length():
    model, batch = llama(layers=1)
    trainer = trainer_for(model, adamw(model), batch, {"micro-batch": 4, "unpad": 0})
    (program,) = trainer._programs.all
    assert program.sizes and "Scores(0, None, 0," in program.text and "cumsum" not in program.text


def test_lengths_from_64_to_2048_take_one_program_and_one_round_of_compiling():
    draw, (model, _) = random.Random(0), llama(layers=1)
    trainer, graphs = None, []
    for length in 64, 200, 2048, 77:
        batch = {key: x.repeat(1, 410)[:, :length] for key, x in drawn_batch(draw, 4, "right").items()}
        trainer = trainer or trainer_for(model, adamw(model), batch, {"micro-batch": 4}, compile="eager")
        trainer.step(batch)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert len(trainer._programs._started) == 1 and len(set(graphs)) == 1


def test_the_matmuls_see_only_live_tokens_and_the_head_only_labels():
    model, batch = llama(layers=2, seq=64)
    batch["attention_mask"] = (torch.arange(64) < torch.tensor([64, 8, 8, 8])[:, None]).long()
    batch["labels"] = batch["input_ids"].masked_fill((batch["attention_mask"] == 0) | (torch.arange(64) < 4), -100)
    flops = []
    for unpad in 1, 0:
        own = copy.deepcopy(model)
        trainer = trainer_for(own, adamw(own), batch, {"micro-batch": 4, "unpad": unpad})
        with torch.profiler.profile(with_flops=True) as profile:
            trainer.step(batch)
        flops.append(sum(event.flops for event in profile.events() if "mm" in event.name))
    assert flops[0] < 88 / 256 * flops[1]


def test_attention_may_stay_padded_as_on_a_gpu(monkeypatch):
    from pir_opt.training import lowering

    def with_padded_attention(layout, recipe):
        return passes_for(layout, recipe._replace(packed_attention=recipe.packed_attention and "none"))

    monkeypatch.setattr(lowering, "passes_for", with_padded_attention)
    draw = random.Random(0)
    steps = [[drawn_batch(draw, 4, "left")] for _ in range(2)]
    (program,) = assert_trains_on(MODELS["llama"](), steps, {"micro-batch": 2})
    assert program.unpadding and not program.unpadding.is_complete


def test_a_plan_file_is_unpadded_too(tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text(
        "[mesh]\ndp = 2\n[tensors]\n"
        + "".join(f'{key} = ["shard(0)"]\n' for key in ("input_ids", "attention_mask", "labels"))
    )
    draw = random.Random(5)
    steps = [[drawn_batch(draw, 2, "right") for _ in range(2)] for _ in range(2)]
    model = MODELS["llama"]()

    def work(rank):
        assert only(assert_trains_on(model, steps, plan=plan)).unpadding.is_complete

    on_ranks(2, tmp_path, work)


@pytest.mark.parametrize(
    ("model", "is_complete"),
    [
        # Its attention has a bias, and so stays padded.
        (lambda: seq2seq("t5", d_kv=8, d_ff=32, num_layers=1, num_heads=2), False),
        (lambda: seq2seq("bart", encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8), True),
    ],
    ids=["t5", "bart"],
)
def test_two_sequences_are_padded_apart(model, is_complete, tmp_path):
    draw, model = random.Random(1), model()

    def pair():
        return drawn_batch(draw, 2, "right") | {"labels": drawn_batch(draw, 2, "right")["labels"]}

    steps = [[pair(), pair()] for _ in range(2)]

    def work(rank):
        program = only(assert_trains_on(model, steps, {"dp": 2, "micro-batch": 2}, shift=0))
        assert program.unpadding.is_complete == is_complete

    on_ranks(2, tmp_path, work)


@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_a_classifier_of_sequences_is_padded(kind, tmp_path):
    draw = random.Random(2)
    model = bert("SequenceClassification", kind=kind, pad_token_id=0, use_cache=False)
    model.config.problem_type = "single_label_classification"
    labels = {"labels": torch.tensor([0, 1])}
    steps = [[drawn_batch(draw, 2, "right") | labels for _ in range(2)] for _ in range(2)]
    on_ranks(2, tmp_path, lambda _: assert_trains_on(model, steps, {"dp": 2, "micro-batch": 2}, shift=0))


def only(items):
    (item,) = items
    return item


class Custom(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.model, self.loss = causal_model("llama", layers=1)[0], loss

    def forward(self, input_ids, attention_mask):
        logits = self.model(input_ids, attention_mask).logits
        return {"loss": self.loss(logits, input_ids, attention_mask)}


def log_probabilities(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


UNNOTICED = {
    "masked": lambda x, ids, mask: -(log_probabilities(x, ids) * mask[:, 1:]).sum() / mask[:, 1:].sum(),
    "pooled": lambda x, _, mask: ((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).square().mean(),
    "first": lambda x, *_: x[:, 0].square().mean(),
}
NOTICED = {
    "mean": lambda x, *_: x.logsumexp(-1).square().mean(),
    "last": lambda x, ids, _: log_probabilities(x, ids)[:, -3:].mean(),
    "by the length": lambda x, ids, mask: (x[..., 0] * mask).sum() / ids.shape[1],
    "mask before the shift": lambda x, ids, mask: (log_probabilities(x, ids) * mask[:, :-1]).sum(),
    "softmax": lambda x, *_: x[..., 0].log_softmax(1)[:, 0].mean(),
    "reversed": lambda x, _, mask: (x[..., 0] * mask.flip(1)).sum(),
}


@pytest.mark.parametrize("name", UNNOTICED | NOTICED)
def test_a_length_is_padded_only_if_the_program_shows_that_nothing_notices(name):
    model, draw = Custom((UNNOTICED | NOTICED)[name]), random.Random(3)
    batches = [drawn_batch(draw, 4, "right") for _ in range(2)]
    batches = [{key: batch[key] for key in ("input_ids", "attention_mask")} for batch in batches]
    plain = copy.deepcopy(model)
    trainer, optimizer = trainer_for(model, adamw(model), batches[0], {"micro-batch": 4}), adamw(plain)
    for batch in batches:
        torch.testing.assert_close(trainer.step(batch), plain_step(plain, optimizer, batch), rtol=5e-4, atol=0)
    (size,) = only(trainer._programs.all).sizes
    assert bool(size.why_not) == (name in NOTICED)


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_label_behind_left_padding_is_read_from_a_query_whose_keys_a_bias_hides(kind):
    model, batch = causal_model(kind, rows=4, padded=True)
    assert_trains(model, [batch] * 2, {"micro-batch": 4})


def test_a_query_that_sees_no_key_under_a_finite_mask_sees_no_added_one():
    model, ids = causal_model("llama", layers=1)[0], torch.arange(3, 39).view(4, 9)
    model.set_attn_implementation("eager")
    mask = (torch.arange(9) >= torch.tensor([0, 2, 5, 7])[:, None]).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    assert_trains_on(model, [[batch], [batch | {"attention_mask": mask.flip(1)}]], {"micro-batch": 4})


def test_a_threshold_in_the_models_code_is_kept_on_both_sides():
    model = Custom(lambda x, ids, mask: UNNOTICED["masked"](x, ids, mask) * (2 if ids.shape[1] > 20 else 1))
    plain, ids = copy.deepcopy(model), torch.arange(120).view(4, 30) % 37
    batches = [{"input_ids": ids[:, :n], "attention_mask": (ids[:, :n] < 35).long()} for n in (9, 19, 21, 30, 20)]
    trainer, optimizer = trainer_for(model, adamw(model), batches[0], {"micro-batch": 4}), adamw(plain)
    for batch in batches:
        torch.testing.assert_close(trainer.step(batch), plain_step(plain, optimizer, batch), rtol=5e-4, atol=0)
    assert len(trainer._programs._classes) == 2


def assert_trains_as_ddp(model, steps, layout):
    """Each step has a batch for each rank. Returns the programs."""
    plain = copy.deepcopy(model)
    trainer, optimizer = trainer_for(model, adamw(model), steps[0][torch.distributed.get_rank()], layout), adamw(plain)
    for batches in steps:
        optimizer.zero_grad()
        loss = sum(plain(**batch)["loss"] for batch in batches) / len(batches)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        got = trainer.step(batches[trainer.data_rank])
        torch.testing.assert_close((got["loss"], got["grad_norm"]), (loss.detach(), norm), rtol=5e-4, atol=0)
    return trainer._programs.all


def text_of(length, seed):
    ids = torch.randint(3, 40, (2, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": (ids > 5).long()}


@pytest.mark.parametrize("name", ["mean", "last"])
def test_where_padding_would_show_each_rank_runs_its_own_length(name, tmp_path):
    model = Custom(NOTICED[name])
    steps = [[text_of(9, 0), text_of(14, 1)], [text_of(30, 2), text_of(5, 3)]]
    on_ranks(2, tmp_path, lambda _: only(assert_trains_as_ddp(model, steps, {"dp": 2, "zero": 1})))


def test_one_program_takes_every_length_up_to_the_end_of_a_table_of_positions(tmp_path):
    model = bert("MaskedLM", max_position_embeddings=16)
    texts = [[text_of(9, 0), text_of(12, 1)], [text_of(16, 2), text_of(5, 3)]]
    steps = [[text | {"labels": text["input_ids"]} for text in step] for step in texts]

    def work(rank):
        trainer = trainer_for(model, adamw(model), steps[0][rank], {"dp": 2})
        for step in steps:
            trainer.step(step[rank])
        only(trainer._programs.all)

    on_ranks(2, tmp_path, work)


def test_ranks_of_different_lengths_are_refused_where_a_common_value_is_divided_by_the_length(tmp_path):
    model = Custom(NOTICED["by the length"])

    def work(rank):
        batch = text_of(9 + rank, rank)
        with pytest.raises(api.PirError, match="'input_ids' has other sizes on other ranks, and padding it would"):
            trainer_for(model, adamw(model), batch, {"dp": 2}).step(batch)

    on_ranks(2, tmp_path, work)


def test_any_count_of_rows_takes_the_same_program():
    model, draw = MODELS["llama"](), random.Random(4)
    only(assert_trains_on(model, [[drawn_batch(draw, rows, "right")] for rows in (4, 3, 1, 7)], {"micro-batch": 2}))


class Captioned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.images = torch.nn.Embedding(9, 4), torch.nn.Linear(3, 4)

    def forward(self, text, images):
        is_image = (text["ids"] == 0)[..., None]
        x = self.words(text["ids"]).masked_scatter(is_image, self.images(images[0]))
        return {"loss": (x.cumsum(1) * text["weights"][..., None]).square().mean()}


def captioned(images):
    ids = (torch.arange(10) % 8 + 1).index_fill(0, torch.arange(images) * 2, 0).view(2, 5)
    return {"text": {"ids": ids, "weights": torch.rand(2, 5)}, "images": [torch.randn(images, 3)]}


def test_a_batch_may_be_nested_and_have_any_number_of_images_on_each_rank(tmp_path):
    model = Captioned()
    steps = [[captioned(3), captioned(5)], [captioned(1), captioned(4)]]
    on_ranks(2, tmp_path, lambda _: only(assert_trains_as_ddp(model, steps, {"dp": 2})))


def test_whisper_takes_labels_up_to_the_end_of_its_table():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config |= dict(vocab_size=40, num_mel_bins=8, d_model=16, max_source_positions=10, max_target_positions=50)
    config |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config))
    steps = [[{"input_features": torch.randn(4, 8, 20), "labels": torch.randint(3, 40, (4, n))}] for n in (12, 49)]
    assert_trains_on(model, steps, {"micro-batch": 4}, shift=0)


def test_the_plan_has_the_time_of_the_examples_live_positions_and_the_memory_of_a_full_batch():
    model, batch = llama(layers=2, seq=512)
    batch["attention_mask"] = (torch.arange(512) < torch.tensor([512, 64, 64, 64])[:, None]).long()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    plans = []
    for unpad in 1, 0:
        own = copy.deepcopy(model)
        plans.append(trainer_for(own, adamw(own), batch, {"micro-batch": 4, "unpad": unpad}).plan)
    unpadded, padded = plans
    assert unpadded.peak_bytes == padded.peak_bytes
    assert 0.1 < unpadded.mfu * unpadded.step_seconds / (padded.mfu * padded.step_seconds) < 0.4
    assert unpadded.step_seconds < padded.step_seconds


def test_a_matmul_in_8_bits_is_unpadded():
    model = causal_model("llama", hidden_size=32, intermediate_size=32, head_dim=16)[0]
    batch = drawn_batch(random.Random(6), 4, "right")
    exact = model(**batch).loss.item()
    trainer = trainer_for(model, adamw(model), batch, {"micro-batch": 4, "fp8": 1})
    assert 0 < abs(trainer.step(batch)["loss"].item() - exact) < 0.01
    assert only(trainer._programs.all).unpadding.is_complete


def collectives_of(model, layout, monkeypatch):
    """Their causes, in the unpadded program of the first of two ranks."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from pir_opt.training import lowering

    causes = []

    def noting(ranks):
        causes.extend(op.attr("cause", "") for op in api.ops(ranks) if op.definition.communicates)
        return program_text(ranks)

    monkeypatch.setattr(lowering, "program_text", noting)
    monkeypatch.setattr("pir_opt.training.compiling.read_entry", lambda key: None)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        batch = drawn_batch(random.Random(7), 4 // layout.get("dp", 1), "right")
        trainer = trainer_for(model, adamw(model), batch, {"micro-batch": 2} | layout)
        assert only(trainer._programs.all).unpadding.is_complete
    finally:
        torch.distributed.destroy_process_group()
    return causes


def test_tokens_travel_to_their_experts_whatever_their_count(monkeypatch):
    causes = collectives_of(MODELS["experts"](), {"dp": 2, "ep": 2}, monkeypatch)
    assert "tokens go to their experts" in causes
    assert not any("expert_ffn" in cause for cause in causes)


def test_context_parallelism_splits_the_gradient_of_attention_and_the_head(monkeypatch):
    causes = collectives_of(MODELS["llama"](), {"cp": 2}, monkeypatch)
    assert not any("flash_attn_grad needs q" in cause for cause in causes)
    assert not any("pd_op.matmul needs" in cause for cause in causes)


def test_experts_on_two_ranks_give_pytorchs_numbers(tmp_path):
    draw = random.Random(8)
    steps = [[drawn_batch(draw, 2, "left") for _ in range(2)] for _ in range(2)]
    model = MODELS["experts"]()
    on_ranks(2, tmp_path, lambda _: only(assert_trains_on(model, steps, {"dp": 2, "ep": 2, "micro-batch": 2})))


def test_a_plan_for_longer_rows_than_the_examples_still_cuts_the_batch():
    model, batch = llama(layers=1)
    assert only(trainer_for(model, adamw(model), batch, {"micro-batch": 2}, longest=40)._programs.all).is_row_wise


def test_experts_are_evaluated_in_inference_mode():
    model = MODELS["experts"]()
    batch = drawn_batch(random.Random(9), 4, "right")
    expected = model(**batch).loss.detach()
    trainer = trainer_for(model, adamw(model), batch, {"micro-batch": 4})
    with torch.inference_mode():
        torch.testing.assert_close(trainer.evaluate(batch)["loss"], expected)
