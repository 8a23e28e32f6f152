"""The small programs in ../shared/cases and ../shared/faults, through the commands."""

import numpy as np
import pytest
from commands import pir
from shared_cases import CASES, given, lowered

from pir_opt import api


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_reference_numbers(name, shared, tmp_path):
    folder = shared / "cases" / name
    pir("run", lowered(folder, tmp_path), *given(folder), "-o", tmp_path / "out.npz", "--state")
    actual = np.load(tmp_path / "out.npz")
    for key, array in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(actual[key], array, 1e-4, 2e-5, err_msg=key)


@pytest.mark.parametrize("name", ["resume_dropout", "resume_mid_accumulation"])
def test_a_resumed_run_equals_a_whole_one(name, shared, tmp_path):
    folder = shared / "cases" / name
    program, stop = lowered(folder, tmp_path), int((folder / "resume_after.txt").read_text())
    np.savez(tmp_path / "rest.npz", **{key: array[stop:] for key, array in np.load(folder / "feeds.npz").items()})
    whole, state, resumed = (tmp_path / f"{stem}.npz" for stem in ("whole", "state", "resumed"))
    pir("run", program, *given(folder), "--seed", 5, "-o", whole)
    pir("run", program, *given(folder), "--seed", 5, "--steps", stop, "--state", "-o", state)
    assert pir("run", program, "--params", state, "--feeds", tmp_path / "rest.npz", "-o", resumed).err == ""
    for key, array in np.load(whole).items():
        actual = np.load(resumed)[key]
        np.testing.assert_allclose(
            actual, array if actual.shape == array.shape else array[stop:], 1e-5, 1e-7, err_msg=key
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misspelt_attribute", "the nearest name is transpose_y"),
        ("step_gathers_a_partial", "all_gather"),
        ("step_reduces_a_shard", "all_reduce"),
        ("step_relabels_other_tiles", "relabel"),
        ("two_outputs_one_name", "'y'"),
    ],
)
def test_a_faulty_program_is_refused(name, message, shared):
    assert message in pir("opt", shared / "faults" / f"{name}.mlir", status=1).err


@pytest.mark.parametrize("flags", [[], ["--dist-to-dense"]])
def test_a_label_out_of_range_stops_the_run(flags, shared, tmp_path):
    pir("opt", shared / "faults/label_out_of_range.mlir", *flags, "-o", tmp_path / "p.mlir")
    assert "99" in pir("run", tmp_path / "p.mlir", "--feeds", shared / "faults/label_out_of_range.npz", status=1).err


def test_ranks_with_empty_shards_are_no_deadlock(shared):
    assert "step" in pir("report", shared / "faults/report_with_empty_shards.mlir").out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clip_norm_not_reduced", "above the bound for clipping"),
        ("overflow_not_shared", "an overflow in one rank's gradients"),
        ("overflows_in_float32", "inf instead of"),
        ("wrong_ignore_index", "differs from the source's"),
    ],
)
def test_a_damaged_lowering_is_caught_and_a_sound_one_passes(name, message, shared, tmp_path):
    folder = shared / "faults/damaged" / name
    assert message in pir("check", folder / "source.mlir", folder / "lowered.mlir", status=1).err
    pir("opt", folder / "source.mlir", "--dist-to-dense", "-o", tmp_path / "sound.mlir")
    pir("check", "--strict", folder / "source.mlir", tmp_path / "sound.mlir")


def test_a_reshard_on_three_axes_moves_no_more_than_the_best_peer(shared):
    assert api.report(api.load(shared / "faults/reshard_behind_the_peers.mlir")).recv_bytes <= 262_144
