"""Every op case and its gradient, exported and run by Paddle's executor."""

import re

import numpy as np
import pytest
from op_case import all_cases, case_ids
from op_evaluation import TOLERANCES, build_backward, evaluate, members
from op_inputs import Inputs, case

from pir_opt import api
from pir_opt.codegen.paddle.export import write_paddle_folder
from pir_opt.dialects.pir.module import new_module, random_ids
from pir_opt.kernels.dtypes import widened
from pir_opt.runtime.backends.paddle.launch import require_kernels
from pir_opt.transforms.legalize_for_paddle import programs_for_paddle
from pir_opt.transforms.legalize_for_paddle.on_cpu import spell_for_cpu

paddle = pytest.importorskip("paddle")
normal = Inputs(0).normal
EMPTY, ONE = np.zeros((0, 3), np.float32), np.float32([0.5])
CASES = [
    *all_cases(),
    *(
        case("pad", paddle=None, x=np.ones((2, 3), t), pad_value=0, paddings=[1, 0, 0, 2])
        for t in ("?", "i1", "u1", "f2")
    ),
    case("pad", paddle=None, x=normal(*[2] * 7), pad_value=1.5, paddings=[0, 1] * 7),
    case("slice", paddle=None, input=normal(*[2] * 7), starts=[1, 0], ends=[2, 1], axes=[2, 6], infer_flags=[1, 1]),
    *(case(op, "x", None, x=EMPTY, axis=[0]) for op in ("sum", "min", "prod")),
    case("matmul", "x y", None, x=EMPTY.T, y=EMPTY),
    case("matmul", "y", None, x=EMPTY, y=normal(3, 2)),
    case("add", "y", None, x=EMPTY, y=normal(3)),
    case("concat", "x", None, x=[EMPTY, normal(2, 3)], axis=0),
    case("squared_l2_norm", paddle=None, x=EMPTY),
    case("embedding", "weight", None, x=np.zeros(0, "int64"), weight=normal(4, 3)),
    case("layer_norm", "x scale", None, x=EMPTY, scale=normal(3), begin_norm_axis=1),
    case("check_finite_and_unscale_", paddle=None, x=[EMPTY, normal(2)], scale=ONE),
    case("sgd_", paddle=None, param=EMPTY, grad=EMPTY, learning_rate=ONE),
    case("momentum_", paddle=None, param=EMPTY, grad=EMPTY, velocity=EMPTY, learning_rate=ONE, mu=0.9),
    case(
        "adamw_",
        paddle=None,
        **dict.fromkeys(("param", "grad", "moment1", "moment2"), EMPTY),
        **dict.fromkeys(("learning_rate", "beta1_pow", "beta2_pow"), ONE),
        beta1=0.9,
        beta2=0.9,
        epsilon=0.1,
    ),
]
# Paddle's CPU kernels stop unscaling at an overflow, and divide by a zero factor for the gradient of a product.
LOOSE = ("check_finite_and_unscale_", "prod")


def run_in_paddle(folder, feeds):
    with paddle.pir_utils.IrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        program = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(str(folder / "job.main.rank0.json"), program)
        ops = program.global_block().ops
        declared = {op.attrs()["name"] for op in ops if op.name() == "pd_op.data"}
        raw = {n: a.view(np.uint16) if a.dtype.name == "bfloat16" else a for n, a in feeds.items() if n in declared}
        outputs = [op.operand_source(0) for op in ops if op.name() == "builtin.shadow_output"]
        seed = {"@random": np.int32([1])} if "@random" in declared else {}
        return paddle.static.Executor(paddle.CPUPlace()).run(program, raw | seed, outputs)


@pytest.mark.parametrize("case", CASES, ids=case_ids(CASES))
def test_paddle_runs_the_export_to_the_same_numbers(case, tmp_path):
    b, feeds, operands, results = case.build()
    # Attention's other results serve only its own gradient.
    shown = results[:1] if case.op == "flash_attn" else results
    values = [member for result in shown if result for member in members(result)]
    if case.differentiate:
        gradients = build_backward(case, b, feeds, operands, results)[2]
        values += [member for name in case.differentiate for member in members(gradients[name])]
    expected = evaluate(b.ops, feeds)(values)
    for index, value in enumerate(values):
        b.raw("pir.shadow_output", [value], [], {"output_name": f"y{index}"})
    module = api.lower(new_module(b.ops))
    if re.search(
        "expert_ffn|float8|quantize|scaled_matmul|momentum_direction|hand_over", case.op
    ) or case.arguments.get("dropout"):
        with pytest.raises(api.PirError, match="Paddle has no"):
            api.export_paddle(module, tmp_path)
        return
    programs = list(programs_for_paddle(module))
    spell_for_cpu(programs)
    try:
        require_kernels(programs, "cpu")
    except api.PirError as error:
        pytest.skip(error.message)
    write_paddle_folder(tmp_path, programs)
    actual = run_in_paddle(tmp_path, feeds)
    is_loose = case.op in LOOSE and not all(np.isfinite(array).all() for array in actual)
    for ours, theirs in zip(expected, actual, strict=True):
        # Without training, Paddle's dropout yields no mask.
        if theirs is None and case.arguments.get("is_test"):
            continue
        theirs = theirs.view(ours.dtype) if ours.dtype.name == "bfloat16" else theirs
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        if not random_ids(module) and not (is_loose and ours.dtype != bool):
            tolerance = TOLERANCES.get(ours.dtype.name, 0)
            np.testing.assert_allclose(widened(theirs), widened(ours), tolerance, tolerance)
