"""Paddle's real training programs, lowered and compared with Paddle's own numbers and traffic."""

import re

import pytest
from corpus import all_cases, case_named, exported_traffic, is_single_step, over_cases, traffic

from pir_opt import api
from pir_opt.dialects.pir.module import body_ops, inside, is_variable, is_weight, name_of, programs_of, startup_of

OPTIMIZED = "propagate{reset=true},optimize-collectives,dist-to-dense"


def weights_by_rank(folder):
    programs = map(inside, programs_of(api.load(folder)))
    return [{name_of(op): api.spec_of(op.results[0]) for op in body_ops(p) if is_weight(op)} for p in programs]


@pytest.mark.sweep(6)
@over_cases("train.json")
def test_json_lowers_to_text_that_reads_again(case):
    text = api.to_text(api.lower(case.load("train.json")))
    assert api.to_text(api.parse(text)) == text
    assert "!dist.tensor" not in text


@pytest.mark.sweep(7)
@over_cases("train.pir", "paddle")
def test_export_holds_paddles_parameters_and_moves_no_more(case, tmp_path):
    ours, _ = exported_traffic(api.lower(case.load()), tmp_path)
    assert weights_by_rank(tmp_path) == weights_by_rank(case.folder / "paddle")
    assert ours <= traffic().busiest(case.folder / "paddle")[0]
    for program in map(inside, programs_of(api.load(tmp_path))):
        initialised = {name_of(op) for op in body_ops(startup_of(program)) if op.definition.publishes}
        assert initialised <= {name_of(op) for op in body_ops(program) if is_variable(op)}


@pytest.mark.sweep(6)
@over_cases("train.pir", "expected.npz", where=is_single_step)
def test_numbers_before_and_after_lowering(case):
    source = case.load()
    case.assert_matches(source)
    lowered = api.parse(api.to_text(api.lower(source)))
    case.assert_matches(lowered)
    assert not api.check(source, lowered).not_made


@pytest.mark.sweep(6)
@over_cases("train.pir", "expected.npz", where=is_single_step)
def test_own_placements_match_and_move_no_more(case, tmp_path):
    lowered = api.transform(case.load(), OPTIMIZED)
    case.assert_matches(lowered)
    limit = {"mlp_tp": 0.1, "gpt_dp_tp": 0.92}.get(case.name, 1)
    assert exported_traffic(lowered, tmp_path)[0] <= limit * traffic().busiest(case.folder / "paddle")[0]


@pytest.mark.sweep
def test_fewer_communication_ops_than_paddle(shared, tmp_path):
    cases = [case for case in all_cases() if case.has("train.pir", "paddle") and is_single_step(case)]
    ours = sum(exported_traffic(api.transform(case.load(), OPTIMIZED), tmp_path)[1] for case in cases)
    assert ours <= 0.65 * sum(traffic().busiest(case.folder / "paddle")[1] for case in cases)


@pytest.mark.sweep(7)
@over_cases("paddle", where=lambda case: case.name != "gpt_dropout_recompute")
def test_paddles_own_lowering_passes_the_check(case):
    result = api.check(case.load(), api.load(case.folder / "paddle"))
    assert not result.not_made
    assert bool(result.warnings) == (case.about["zero"] == 1)


def test_paddles_recomputed_dropout_is_a_fault():
    case = case_named("gpt_dropout_recompute")
    with pytest.raises(api.PirError, match="does not share its original's randomness"):
        api.check(case.load(), api.load(case.folder / "paddle"))


@pytest.mark.sweep
def test_every_paddle_file_survives_a_round_trip(shared):
    ranks = [path for path in shared.glob("corpus/*/paddle/*.pir") if re.fullmatch(r"rank\d+", path.stem)]
    for path in [*(shared / "zoo").iterdir(), *ranks]:
        text = api.to_text(api.load(path))
        assert api.to_text(api.parse(text)) == text, path
