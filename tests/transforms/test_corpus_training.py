"""The training passes, on Paddle's programs."""

import json
from collections import Counter

import numpy as np
import pytest
from corpus import case_named, is_single_step, over_cases

from pir_opt import api
from pir_opt.analysis.execution.communication import received_bytes
from pir_opt.analysis.execution.order import Execution
from pir_opt.dialects.pir.module import inside, programs_of, ranks_of, without_dead_ops


@pytest.mark.sweep(6)
@over_cases("forward.pir", "expected.npz")
def test_forward_program_trains_to_the_reference(case):
    passes = [*case.training(), *[api.Recompute()] * case.about["recompute"]]
    passes += [api.Zero(stage=case.about["zero"])] if case.about["zero"] else []
    case.assert_matches(api.transform(case.load("forward.pir"), *passes, *case.merging(), api.DistToDense()))


@over_cases("train.pir", where=lambda case: not is_single_step(case))
def test_gradient_merge_matches_and_reduces_once(case):
    case.assert_matches(api.transform(case.load(), *case.merging(), api.DistToDense()))

    def update_traffic(steps):
        program = programs_of(api.transform(case.load(), api.GradientMerge(steps=steps), api.DistToDense()))[0]
        ops = [one.op for _, part in Execution(inside(program)).step() for one in part]
        on_data_axis = [op for op in ops if op.attr("group") and op.attr("group").label == "d0"]
        return sum(received_bytes(op, ranks_of(program)[0], {}) for op in on_data_axis)

    assert update_traffic(2) == update_traffic(8)
    assert bool(update_traffic(2)) == (case.about["grid"][1] > 1)


def clones(module):
    ops = without_dead_ops(api.ops(module))
    return Counter((op.attr("bwd_recompute_id"), op.name) for op in ops if "bwd_recompute_id" in op.attributes)


@over_cases("before_recompute.pir")
def test_recompute_clones_what_paddle_does_and_keeps_every_bit(case, tmp_path):
    (tmp_path / "refined.json").write_text(json.dumps(case.about["refined"]))
    source = case.load("before_recompute.pir")
    recomputed = api.transform(source, api.Recompute(refined=str(tmp_path / "refined.json")))
    assert clones(recomputed) == clones(case.load())
    before, after = (case.run(api.lower(module)) for module in (source, recomputed))
    for name, array in (before.outputs | before.parameters).items():
        np.testing.assert_array_equal(after[name], array, err_msg=name)
    if case.about["model"] == "Llama":
        assert max(after.peak_bytes.values()) < max(before.peak_bytes.values())


@pytest.mark.parametrize("name", ["mlp_3d", "llama_sp", "gpt_dp_tp", "mlp_tp"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_on_paddles_training_program(name, stage):
    case = case_named(name)
    case.assert_matches(api.transform(case.load("train.json"), api.Zero(stage=stage, axis="dp"), api.DistToDense()))


@pytest.mark.parametrize("name", ["mlp_3d", "mlp_tp", "mlp_loss_scaling_pp", "llama_3d_clip", "gpt_dp_tp"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_mixed_precision_stays_near_the_reference(name, dtype):
    case = case_named(name)
    result = case.run(api.transform(case.load(), api.MasterWeights(dtype=dtype), api.DistToDense()))
    expected, start = (np.load(case.folder / f"{file}.npz") for file in ("expected", "params"))
    np.testing.assert_allclose(result["loss_0"], expected["loss_0"], rtol=2e-2)
    for weight, array in result.parameters.items():
        if not np.array_equal(start[weight], expected[weight]):
            master = result[f"{weight}_fp32_master_0"]
            np.testing.assert_array_equal(master.astype(array.dtype), array)
            moved = master - start[weight].astype(array.dtype).astype(np.float32)
            wanted = expected[weight] - start[weight]
            assert np.linalg.norm(moved - wanted) < 0.25 * np.linalg.norm(wanted), weight
