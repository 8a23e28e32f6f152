"""The proof of `--unpad` holds for what the pass makes, and for nothing that gives other numbers."""

import random
from functools import cache

import numpy as np
import pytest
from commands import ROOT
from tiny_models import causal_model

from pir_opt import api
from pir_opt.dialects.pir.module import clone_module, name_of
from pir_opt.dialects.pir.sizes import feeds_in
from pir_opt.dialects.pir.verify import verify_module

PROGRAMS = sorted(path.stem for path in (ROOT / "tests/filecheck/patterns").glob("pack_*.mlir"))
MODELS = {"llama": {}, "mistral": {"sliding_window": 4}, "gpt2": {}}


def drawn(spec, draw):
    if spec.dtype == "bool":
        return draw.random(spec.shape) < 0.5
    if spec.is_float:
        return draw.normal(size=spec.shape).astype(np.float32)
    return draw.integers(0, 3, spec.shape)


def drawn_text(draw):
    """Rows that are padded on both sides, with labels anywhere."""
    ids = draw.integers(3, 40, (4, 16))
    places = np.arange(16)
    is_text = (places >= draw.integers(0, 5, (4, 1))) & (places < draw.integers(8, 17, (4, 1)))
    labels = np.where(draw.random(ids.shape) < 0.3, ids, -100)
    return {"input_ids": ids, "attention_mask": is_text.astype(np.int64), "labels": labels}


@cache
def case(name):
    """The padded program, the unpadded one, the weights and some batches."""
    draw = np.random.default_rng(0)
    if name in MODELS:
        model, batch = causal_model(name, rows=4, padded=True, **MODELS[name])
        forward, weights = api.from_torch(model.eval(), batch)
        padded = api.transform(forward, api.Fuse())
        batches = [drawn_text(draw) for _ in range(3)]
    else:
        padded = api.load(ROOT / f"tests/filecheck/patterns/{name}.mlir")
        parameters = [op for op in api.ops(padded) if op.name == "pir.parameter"]
        weights = {name_of(op): drawn(api.spec_of(op.results[0]), draw) for op in parameters}
        batches = [{name_of(op): drawn(api.spec_of(op.out), draw) for op in feeds_in(padded)} for _ in range(3)]
    feeds = {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
    return padded, api.transform(padded, api.Unpad(ranks=2)), weights, feeds


def assert_same_outputs(padded, unpadded, weights, feeds):
    expected = api.run(padded, weights, feeds).outputs
    found = api.run(unpadded, weights, feeds).outputs
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*PROGRAMS, *MODELS])
def test_the_pass_is_proved_and_keeps_the_numbers(name):
    padded, unpadded, weights, feeds = case(name)
    assert api.check(padded, api.parse(api.to_text(unpadded)), prove=True).proved.startswith("for every batch")
    assert_same_outputs(padded, unpadded, weights, feeds)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("llama", "number = -100.0", "number = 3.0", "linear_cross_entropy may read other numbers"),
        ("llama", "pd_op.swiglu", "pd_op.multiply", "multiply may read other numbers"),
        ("mistral", "window_size_left = 3", "window_size_left = 2", "flash_attn may read other numbers"),
        ("pack_attention", "{causal = true, sequences", "{sequences", "flash_attn may read other numbers"),
        ("pack_attention", "{query_offset = 0,", "{query_offset = 1,", "flash_attn may read other numbers"),
        ("pack_loss", ", zeros = true", "", "pir.pack may read other numbers"),
        ("pack_by_rule", "number = 0.0", "number = 1.0", "where may read other numbers"),
        (
            "pack_by_rule",
            "pd_op.matmul(%x, %v)",
            "pd_op.matmul(%x, %v) {stop_gradient = [true]}",
            "no such pd_op.matmul",
        ),
    ],
)
def test_a_fault_is_named(name, old, new, message):
    padded, unpadded, *_ = case(name)
    text = api.to_text(unpadded)
    assert old in text
    with pytest.raises(api.PirError, match=f"not proved: .*{message}"):
        api.check(padded, api.parse(text.replace(old, new)), prove=True)


def mutant_of(module, draw):
    """With one operand or one attribute changed, mostly of an op that the pass has added."""
    mutant = clone_module(module)
    ops = list(api.ops(mutant))
    added = [op for op in ops if op.name.startswith("pir.") and op.operands] * 4
    op = draw.choice([*added, *(op for op in ops if op.operands)])
    names = sorted(op.attributes.keys() & {"axes", "start", "causal", "zeros", "number", "window_size_left"})
    if names and draw.random() < 0.4:
        name = draw.choice(names)
        value = op.attr(name)
        if isinstance(value, bool):
            op.set_attr(name, not value)
        elif isinstance(value, tuple):
            op.set_attr(name, value[::-1])
        else:
            op.set_attr(name, value + draw.choice([-1, 1]))
        return mutant
    index = draw.randrange(len(op.operands))
    earlier = [result for other in ops[: ops.index(op)] for result in other.results]
    alike = [value for value in earlier if value.type == op.operands[index].type and value is not op.operands[index]]
    if not alike:
        return None
    op.set_operand(index, draw.choice(alike[-6:]))
    return mutant


@pytest.mark.parametrize("name", [*PROGRAMS, "mistral"])
def test_no_mutant_is_proved_that_gives_other_numbers(name):
    padded, unpadded, weights, feeds = case(name)
    draw = random.Random(0)
    refused = 0
    for _ in range(80):
        mutant = mutant_of(unpadded, draw)
        if mutant is None:
            continue
        try:
            verify_module(mutant)
            api.check(padded, mutant, prove=True)
        except api.PirError as error:
            refused += error.message.startswith("not proved")
        else:
            assert_same_outputs(padded, mutant, weights, feeds)
    assert refused


def test_a_write_in_place_between_a_pack_and_its_reader_is_noticed():
    padded, unpadded, *_ = case("pack_broadcasting_op")
    lines = api.to_text(unpadded).splitlines()
    place = next(index for index, line in enumerate(lines) if "pir.pack(%by_row" in line)
    lines.insert(place, "%written = pd_op.relu_(%by_row) : tensor<4x1x8xf32>")
    with pytest.raises(api.PirError, match=r"not proved: .*add may read other numbers"):
        api.check(padded, api.parse("\n".join(lines)), prove=True)


GATED = """
%x = pd_op.data() {name = "x"} : tensor<4x6x8xf32>
%gate = pd_op.data() {name = "gate", stop_gradient = [STOPS]} : tensor<4x6x1xf32>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
WRITE
%y = pd_op.matmul(%x, %w) : tensor<4x6x8xf32>
%kept = pd_op.multiply(%y, %gate) : tensor<4x6x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}
"""


def gated(stops="true", write=""):
    return api.parse(GATED.replace("STOPS", stops).replace("WRITE", write))


@pytest.mark.parametrize("change", [{"stops": "false"}, {"write": "%0 = pd_op.exp_(%gate) : tensor<4x6x1xf32>"}])
def test_a_mask_that_takes_a_gradient_or_is_written_hides_nothing(change):
    assert "pir.pack" in api.to_text(api.transform(gated(), api.Unpad()))
    assert "pir.pack" not in api.to_text(api.transform(gated(**change), api.Unpad()))


def test_a_mask_that_takes_a_gradient_is_not_proved_to_hide():
    text = api.to_text(api.transform(gated(), api.Unpad())).replace("stop_gradient = [true]", "stop_gradient = [false]")
    with pytest.raises(api.PirError, match="multiply may read other numbers"):
        api.check(gated("false"), api.parse(text), prove=True)


def test_the_host_knows_the_places_by_their_names():
    text = api.to_text(api.transform(gated(), api.Unpad(fed=True))).replace('"live_places_0"', '"other"')
    with pytest.raises(api.PirError, match="the host feeds the places of this set as 'live_places_0'"):
        api.check(gated(), api.parse(text), prove=True)


def test_a_spare_slot_gets_no_zeros_from_attention_that_a_norm_would_divide_by():
    padded = api.parse("""
%x = pd_op.data() {name = "x"} : tensor<4x6x2x8xf32>
%mask = pd_op.data() {name = "mask"} : tensor<4x6x1x1xi1>
%w = pir.parameter() {parameter_name = "w"} : tensor<8x8xf32>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%q = pd_op.matmul(%x, %w) : tensor<4x6x2x8xf32>
%a, %0, %1, %2 = pd_op.flash_attn(%q, %q, %q) {causal = true}
    : tensor<4x6x2x8xf32>, none, tensor<4x2x6xf32>, tensor<2xi64>
%size = pd_op.abs(%a) : tensor<4x6x2x8xf32>
%sign = pd_op.divide(%a, %size) : tensor<4x6x2x8xf32>
%b, %3, %4, %5 = pd_op.flash_attn(%sign, %sign, %sign) {causal = true}
    : tensor<4x6x2x8xf32>, none, tensor<4x2x6xf32>, tensor<2xi64>
%kept = pd_op.where(%mask, %b, %zero) : tensor<4x6x2x8xf32>
pir.shadow_output(%kept) {output_name = "kept"}
""")
    draw = np.random.default_rng(0)
    feeds = {name_of(op): drawn(api.spec_of(op.out), draw)[None] for op in feeds_in(padded)}
    weights = {"w": draw.normal(size=(8, 8)).astype(np.float32)}
    assert_same_outputs(padded, api.transform(padded, api.Unpad(ranks=2)), weights, feeds)
