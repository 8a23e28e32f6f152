"""Every op case and its gradient, written in PyTorch, against the NumPy kernels."""

import numpy as np
import pytest
from exporting import DEVICE
from op_case import all_cases, case_ids
from op_evaluation import TOLERANCES, program_for

from pir_opt import api
from pir_opt.codegen.torch.export import program_text
from pir_opt.codegen.torch.writer import can_be_written
from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.dialects.opdef.classes import op_class
from pir_opt.dialects.pir.module import random_ids
from pir_opt.formats.arrays import storable

CASES = all_cases()


@pytest.mark.parametrize("case", CASES, ids=case_ids(CASES))
def test_pytorch_gives_the_same_numbers(case):
    module, feeds = program_for(case)
    if case.op == "flash_attn":
        # The log-sum-exp of a query that sees no key is whatever its kernel leaves.
        may_be_blind = "attn_mask" in case.arguments and case.arguments["attn_mask"].dtype == bool
        for op in [op for op in api.ops(module) if op.attr("output_name") == "out1" and may_be_blind]:
            op.remove()
    expected, names, text = api.run(module, feeds=feeds), {}, program_text(api.lower(module))
    exec(text, names)
    # Dynamo has to follow each op without a break.
    is_traced = case is next(one for one in CASES if one.op == case.op)
    actual = names["Program"](DEVICE, compile=is_traced and "eager").step(
        {name: storable(array) for name, array in feeds.items()}
    )
    for name, ours in expected.outputs.items():
        assert (tuple(actual[name].shape), str(actual[name].dtype)) == (ours.shape, f"torch.{ours.dtype.name}")
        if not random_ids(module):
            tolerance = TOLERANCES.get(ours.dtype.name, 0)
            theirs = actual[name].float() if storable(ours).dtype != ours.dtype else actual[name]
            np.testing.assert_allclose(theirs.cpu().numpy(), storable(ours), tolerance, tolerance, err_msg=name)


def test_every_op_can_be_written():
    built_in = [found for found in known_definitions() if found.dialect in ("pd_op", "pir") and not found.variadic]
    assert [found.name for found in built_in if not can_be_written(object.__new__(op_class(found)))] == []
