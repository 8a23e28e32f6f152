"""`--tile`, `--offload` and `recompute=auto`: the same numbers, in less memory, and proved."""

import itertools
import re

import pytest
from comparing import assert_same_numbers
from mutants import mutants, verdict
from tiny_models import planned

from pir_opt import api

EVERYTHING = "offload=activations+optimizer+weights"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("base", "keys", "options"),
    [
        ("", "tiles=4", {"seq": 128}),
        ("recompute=full micro-batch=2", "tiles=3", {"seq": 131, "micro_batches": 1}),
        ("recompute=full fused-attention=0", "tiles=2", {"seq": 128}),
        ("", "recompute=auto keep=40", {}),
        ("", "offload=activations", {}),
        ("", "offload=optimizer", {"micro_batches": 1}),
        ("", "offload=optimizer offload-share=40", {}),
        ("", "offload=weights", {}),
        ("dp=2", f"tiles=2 {EVERYTHING}", {"micro_batches": 1}),
        ("dp=2 zero=1", f"tiles=2 {EVERYTHING}", {}),
        ("dp=2 zero=3 compiled=1", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", {"micro_batches": 1}),
        ("tp=2 sp=1", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", {}),
        ("tp=2 tp-overlap=1 recompute=selective", f"tiles=2 {EVERYTHING}", {}),
        ("cp=2 recompute=full", f"tiles=2 {EVERYTHING}", {}),
        ("pp=2 schedule=zero-bubble", f"tiles=2 {EVERYTHING}", {"micro_batches": 3}),
        ("dp=2 ep=2", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", EXPERTS),
    ],
)
def test_each_key_keeps_the_numbers_and_is_proved(base, keys, options):
    _, plain = planned(base, **options)
    step, fitted = planned(f"{base} {keys}", **options)
    api.check(step, fitted, prove=True)
    result = assert_same_numbers(plain, fitted, 2 * options.get("micro_batches", 2))
    assert api.report(fitted).peak_bytes < api.report(plain).peak_bytes
    if "ep=" not in base and "compiled" not in base:
        assert max(result.peak_bytes.values()) == api.report(fitted).peak_bytes


def without_the_first(name, text):
    """The readers of that op's first result take its operand instead."""
    line = next(line for line in text.splitlines() if re.search(name, line))
    made, operand = re.search(r"(%\w+).* = \S+\((%\w+)", line).groups()
    head, tail = text.split(line + "\n")
    return head + re.sub(made + r"\b", operand, tail)


def read_before_it_is_back(text):
    (fetched,) = re.search(r"(%\w+) = pir.fetch", text).groups()
    return without_the_first(rf"pir.wait\({fetched}\)", text)


def read_on_the_host(text):
    return without_the_first("pir.fetch", read_before_it_is_back(text))


def never_written_back(text):
    (started,) = re.search(r"(%\w+), %\w+ = pir.write_back_", text).groups()
    return re.sub(rf".*({started}, %\w+ = |pir.wait\({started},).*\n", "", text)


def written_over_another(text):
    return re.sub(r"(pir.write_back_\(%\w+, %\S+)moment1", r"\1moment2", text, count=1)


def cut_along_what_is_summed(text):
    return text.replace("dims = [1, 1]", "dims = [2, 2]", 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (read_before_it_is_back, "just one pir.wait"),
        (read_on_the_host, "reads a tensor that is on the host"),
        (never_written_back, "never reaches the host"),
        (written_over_another, "a copy that was fetched from it"),
        (cut_along_what_is_summed, "other numbers on these tiles"),
    ],
)
def test_a_faulty_transfer_or_loop_is_refused(damage, message, tmp_path):
    step, fitted = planned("tiles=2 offload=activations+optimizer", layers=2, micro_batches=1)
    (tmp_path / "mutant.mlir").write_text(damage(api.to_text(fitted)))
    with pytest.raises(api.PirError, match=message):
        api.check(step, api.load(tmp_path / "mutant.mlir"), prove=True)


@pytest.mark.parametrize("seed", range(2))
def test_no_wrong_mutant_is_proved(seed, tmp_path):
    step, fitted = planned(f"tiles=2 {EVERYTHING}", layers=1, micro_batches=1 + seed)
    verdicts = {what: verdict(step, one) for what, one in itertools.islice(mutants(fitted, seed, tmp_path), 8)}
    assert not {what: fault for what, (_, fault) in verdicts.items() if fault}
    assert not all(is_proved for is_proved, _ in verdicts.values())
