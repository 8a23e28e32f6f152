"""pir-check --prove: what it proves, what it never does, and the lemmas that it relies on."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from commands import ROOT, pir
from corpus import case_named, need_shared, over_cases
from llama import SIZES, llama
from mutants import mutants, verdict
from proving import TRAINING_PASSES, fuzz_pair, under_each_pass

from pir_opt import api
from pir_opt.checking.proof.lemmas import LEMMAS, emit_lemma
from pir_opt.dialects.opdef.operation import replace_uses
from pir_opt.dialects.pir.module import body_ops, clone_module, set_body

ALL_AT_ONCE = "recompute,zero{stage=1},pipeline{schedule=1f1b micro-batches=4},optimize-collectives,overlap"


def small_llama(**degrees):
    model = llama(replace(SIZES["tiny"], layers=2), 3, 5, **degrees)
    return api.transform(model, "backward,optimizer{kind=adamw clip=1}")


def ops_named(module, name):
    return [op for op in module.walk() if op.name == f"pd_op.{name}"]


def refusal(source, lowered):
    with pytest.raises(api.PirError) as error:
        api.check(source, lowered, prove=True)
    return error.value


def test_each_training_pass_on_uneven_shards():
    pairs = list(under_each_pass("llama", small_llama(dp=2, tp=2, sp=True), TRAINING_PASSES[4::2]))
    assert len(pairs) == len(TRAINING_PASSES[4::2])
    for _, source, lowered in pairs:
        assert "1 output and 105 updated variables equal" in api.check(source, lowered, prove=True).proved


@over_cases("paddle", where=lambda case: case.name.startswith(("mlp", "llama_sp")))
def test_paddles_own_folders(case):
    assert api.check(case.load(), api.load(case.folder / "paddle"), prove=True).proved


def test_paddles_faulty_dropout_is_not_proved():
    case = case_named("gpt_dropout_recompute")
    assert "randomness" in refusal(case.load(), api.load(case.folder / "paddle")).message


def test_the_damaged_programs_are_not_proved(shared):
    folders = list((shared / "faults" / "damaged").iterdir())
    assert folders
    for folder in folders:
        refusal(api.load(folder / "source.mlir"), api.load(folder / "lowered.mlir"))


@pytest.mark.parametrize("seed", [0, 11, 54, 65, 100, 125, 204])
def test_random_programs_with_empty_and_padded_tiles(seed):
    need_shared()
    assert api.check(*fuzz_pair(seed)[1:], prove=True).proved


@pytest.mark.parametrize("seed", [114, 123, 133])
def test_no_wrong_mutant_is_proved(seed, tmp_path):
    need_shared()
    _, source, lowered = fuzz_pair(seed)
    verdicts = {what: verdict(source, one) for what, one in itertools.islice(mutants(lowered, seed, tmp_path), 10)}
    assert not {what: fault for what, (_, fault) in verdicts.items() if fault}
    assert not all(is_proved for is_proved, _ in verdicts.values())


def test_a_fault_is_found_at_a_size_that_cannot_run(tmp_path):
    model = llama(replace(SIZES["70b"], layers=2), 4, 4096, dp=4, tp=2, pp=2, sp=True, dtype="bfloat16")
    source = api.transform(model, "backward,optimizer{kind=adamw clip=1}")
    text = api.to_text(api.transform(source, ALL_AT_ONCE))
    paths = [tmp_path / name for name in ("source.mlir", "right.mlir", "wrong.mlir")]
    for path, content in zip(paths, (api.to_text(source), text, text.replace("pd_op.silu(", "pd_op.sigmoid(", 1))):
        path.write_text(content)
    assert "\nproved: 1 output" in pir("check", paths[0], paths[1]).out
    plain = pir("check", paths[0], paths[2]).out
    assert "not checked: the numerical comparison" in plain and "not proved" in plain
    error = pir("check", "--prove", paths[0], paths[2], status=1).err
    assert "not proved: on rank 0, pd_op.sigmoid has no relation to the source" in error
    assert "wrong.mlir:" in error and "needed: the source applies pd_op.silu" in error


def test_a_missing_reduction_says_what_the_rank_holds():
    b = api.Builder({"dp": 2, "mp": 2})
    x, w = b.input("x", [8, 6], ["shard(0)", "shard(1)"]), b.parameter("w", [6, 3], ["replicate", "shard(0)"])
    b.output("y", b.tanh(x @ w))
    lowered = api.lower(b.build())
    (reduction,) = ops_named(lowered, "all_reduce")
    replace_uses(reduction.results[0], reduction.operands[0])
    message = refusal(b.build(), lowered).message
    assert "on rank 0, pd_op.tanh" in message
    assert "holds rows 0-3 of a result of matmul" in message and "half of a pending sum over mp" in message


def test_a_wrong_first_value_is_not_proved():
    source = small_llama(dp=1, tp=2)
    lowered = api.lower(source)
    ops_named(lowered, "gaussian")[-1].set_attr("std", 0.3)
    assert "the first value of" in refusal(source, lowered).message


def tiny_step(dropout=0.0):
    b = api.Builder({"dp": 2})
    x, w = b.input("x", [8, 4], ["shard(0)"]), b.parameter("w", [4, 4], ["replicate"])
    with b.layer("layer", recompute=True):
        hidden = (b.dropout(x @ w, dropout) if dropout else b.tanh(x @ w)) @ w
    b.output("loss", (hidden * hidden).mean())
    return api.transform(b.build(), "backward,optimizer{kind=sgd}")


@pytest.mark.parametrize("passes", ["master-weights{dtype=f16}", "gradient-merge,zero{stage=2}"])
def test_indexing_along_an_axis(passes):
    b = api.Builder({"dp": 2})
    x, ids = b.input("x", [4, 3], ["shard(0)"], stop_gradient=False), b.input("ids", [4, 1], dtype="int64")
    scores = x @ b.parameter("w", [3, 5])
    written = b.put_along_axis(scores, ids, b.tanh(b.take_along_axis(scores, ids, axis=1)), axis=1)
    b.output("loss", (written * written).mean())
    source = api.transform(b.build(), "backward,optimizer")
    assert api.check(source, api.lower(api.transform(source, passes)), prove=True).proved


GROUP, BACKWARD = "group = #dist.group<#mesh, [dp]>", 'job = "backward", op_role = "backward"'
BY_RANK = "#dist.offset<#mesh, [dp], size = 128, plus = 16>"
NAN = """%zero = pd_op.full() {value = 0.0} : tensor<4x4xf32>
%nan = pd_op.divide(%zero, %zero) : tensor<4x4xf32>
%odd = pd_op.add(\\2, %nan) : tensor<4x4xf32>"""
UNLESS_NAN = """%log = pd_op.log(\\2) : tensor<4x4xf32>
%fine = pd_op.isfinite(%log) : tensor<4x4xi1>
%odd = pd_op.where(%fine, \\2, %log) : tensor<4x4xf32>"""


@pytest.mark.parametrize(
    ("passes", "pattern", "damage"),
    [
        (
            "gradient-merge",
            r"(pd_op.add_\(%w_GRAD_MERGE.*)",
            f"\\1\n%more = pd_op.all_reduce_(%w_GRAD_MERGE) {{{GROUP}, {BACKWARD}, reduce_type = 0}} : tensor<4x4xf32>",
        ),
        ("master-weights{dtype=f16}", r"value = 1024.0", f"value = {BY_RANK}"),
        ("master-weights{dtype=f16}", r"value = 0(} : tensor<1xi32>)", f"value = {BY_RANK}\\1"),
        ("recompute", r"((%\d+) = pd_op.seed.*)", r"\1\n%next = pd_op.increment_(\2) {value = 1.0} : tensor<1xi32>"),
        ("recompute", r"size = 8>, 0\]", "size = 8>]"),
        ("propagate", r"(%\d+ = pd_op.tanh\()(%\d+)", NAN + r"\n\1%odd"),
        ("propagate", r"(%\d+ = pd_op.tanh\()(%\d+)", UNLESS_NAN + r"\n\1%odd"),
    ],
    ids=["accumulator", "loss scale", "its counter", "seed", "random offset", "zero over zero", "isfinite"],
)
def test_subtle_damage_is_not_proved(passes, pattern, damage):
    source = tiny_step(0.5 * (passes == "recompute"))
    text = api.to_text(api.lower(api.transform(source, passes)))
    assert api.check(source, api.parse(text), prove=True).proved
    damaged, count = re.subn(pattern, damage, text, count=1)
    assert count and "not proved" in refusal(source, api.parse(damaged)).message


def test_an_average_of_integers_is_not_exact():
    b = api.Builder({"dp": 2})
    b.output("y", b.input("x", [8, 4], ["shard(0)"], "int64").sum(0))
    twice = f"%mean = pd_op.all_reduce(\\2) {{{GROUP}, reduce_type = 4}} : tensor<4xi64>\n\\1%mean"
    damaged, count = re.subn(r"(%\d+ = pd_op.all_reduce\()(%\d+)", twice, api.to_text(api.lower(b.build())))
    assert count and "not proved" in refusal(b.build(), api.parse(damaged)).message


def test_masters_of_weights_that_the_user_gives():
    source = api.transform(api.load(ROOT / "examples" / "mlp.mlir"), "backward,optimizer")
    assert api.check(source, api.lower(api.transform(source, "master-weights")), prove=True).proved


def test_every_lemma_holds_on_numbers():
    b, rng = api.Builder(), np.random.default_rng(0)
    ids, soft = b.input("ids", [5], dtype="int64"), b.input("soft", [5, 4], dtype="float64")
    table = b.parameter("table", [4, 4], dtype="float64")
    x = b.embedding(ids, table) * b.embedding(ids, table, padding_idx=2) + soft
    parts = [
        b.softmax(x, axis=0),
        b.log_softmax(x),
        x.max(1),
        x @ table,
        x.min(0, keepdims=True),
        b.cross_entropy_with_softmax(x, ids[:, None], ignore_index=1)[1],
        b.cross_entropy_with_softmax(x, soft, soft_label=True)[1],
    ]
    b.output("loss", sum(b.sin(part).sum() for part in parts))
    step = api.transform(b.build(), "backward")
    spelt, used = clone_module(step), set()
    ops = []
    for op in body_ops(spelt.body.block):
        emitter = api.Emitter().like(op)
        values = emit_lemma(emitter, op) if op.name in LEMMAS else []
        used.update([op.name] * bool(values))
        for old, new in zip(op.results, values):
            replace_uses(old, new)
        ops += [*emitter.ops, op]
    set_body(spelt.body.block, ops)
    assert used == LEMMAS.keys()
    feeds = {"ids": np.array([[0, 2, 1, 3, 2]]), "soft": rng.random((1, 5, 4))}
    expected, found = (api.run(module, {"table": np.eye(4) + 0.3}, feeds) for module in (step, spelt))
    for name in ("loss", "table@GRAD"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-9)


CHUNKED = """
#mesh = #dist.mesh<[mp = 3]>
%x = pd_op.data() {name = "x"} : !dist.tensor<12x16xf32, #mesh, [shard(0)]>
%w = pd_op.data() {name = "w"} : !dist.tensor<16x9xf32, #mesh, [shard(1)]>
%g = dist.reshard(%x) : !dist.tensor<12x16xf32, #mesh, [replicate]>
%y = pd_op.matmul(%g, %w) : tensor<12x9xf32>
%z = pd_op.tanh(%y) : tensor<12x9xf32>
pir.shadow_output(%z) {output_name = "z"}
"""


@pytest.mark.parametrize("along", ["rows", "depth"])
@pytest.mark.parametrize("chunks", [(0, 1), (0, 0), (1, 0)])
def test_a_gather_and_its_product_in_chunks(along, chunks):
    """A chunk twice is wrong, and so are rows in another order."""

    def in_chunks(op, b):
        if op.name != "pd_op.matmul":
            return None
        gather, parts = op.x.owner, []
        axis, size = (0, 2) if along == "rows" else (1, 8)
        for i in chunks:
            bounds = [i * size], [(i + 1) * size]
            x = b.all_gather(b.slice(gather.x, *bounds, axes=[axis]), nranks=3, group=gather.attr("group"))
            parts.append(b.matmul(x, op.y if along == "rows" else b.slice(op.y, *bounds, axes=[0])))
        if along == "depth":
            return b.add(*parts)
        return b.reshape(b.concat([b.reshape(part, [3, 2, 3]) for part in parts], 1), [12, 3])

    source = api.parse(CHUNKED)
    lowered = api.lower(source)
    api.rewrite(lowered, in_chunks)
    if chunks == (0, 1) or (along, chunks) == ("depth", (1, 0)):
        assert api.check(source, lowered, prove=True).proved
    else:
        with pytest.raises(api.PirError, match="not proved"):
            api.check(source, lowered, prove=True)


@pytest.mark.parametrize("ways", [2, 3])
def test_writing_and_reading_at_indices_of_a_split_weight_that_is_updated(ways):
    b = api.Builder({"mp": ways})
    w, ids = b.parameter("w", [8, 3], [api.Shard(0)]), b.input("ids", [5, 3], dtype="int64")
    written = b.put_along_axis(w, ids, b.input("x", [5, 3]), axis=0, reduce="add")
    b.output("loss", b.tanh(written).sum() + b.take_along_axis(w, ids, axis=0).sum())
    step = api.transform(b.build(), api.Backward(), api.Optimizer())
    assert api.check(step, api.lower(step), prove=True).proved


def test_close_constants_differ_and_the_verdict_names_what_it_trusts():
    forward = api.load(ROOT / "examples" / "mlp.mlir")
    step, other = (api.transform(forward, api.Backward(), api.Optimizer(beta2=b)) for b in (0.999999, 0.9999994))
    assert "not proved" in refusal(step, api.lower(other)).message
    assert "trusts" not in api.check(step, api.lower(step), prove=True).proved
    narrow = api.lower(api.transform(step, "master-weights{dtype=f16}"))
    assert "trusts that no gradient overflows" in api.check(step, narrow, prove=True).proved


def test_a_program_whose_startup_is_gone_is_not_proved():
    step = api.transform(api.load(ROOT / "examples" / "mlp.mlir"), "backward,optimizer")
    ranks = api.lower(step)
    for op in [op for op in ranks.walk() if op.name == "pir.startup"]:
        op.detach()
    assert "startup" in str(refusal(step, ranks))
