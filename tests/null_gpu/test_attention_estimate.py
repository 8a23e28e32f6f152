"""The estimate prices the kernel of attention that the runtime takes."""

import itertools

import pytest
import torch

from pir_opt import api
from pir_opt.dialects.opdef.calls import call_of
from pir_opt.dialects.pd_op.attention import method_of
from pir_opt.torch_runtime.operations import attention, attention_kernels
from pir_opt.torch_runtime.operations.attention_flash import Flash
from pir_opt.torch_runtime.operations.attention_flex import Flex
from pir_opt.torch_runtime.operations.attention_scores import AttentionUse, Scores

LENGTH = 64
MASKS = {
    "none": None,
    "padded": ([2, 1, 1, LENGTH], "bool"),
    "packed": ([2, 1, 1, LENGTH], "int64"),
    "any": ([2, 1, LENGTH, LENGTH], "bool"),
}
KERNELS = {attention_kernels.CudnnKernel: "fastest", attention_kernels.EfficientKernel: "efficient"}


def estimated(shape, dtype, mask, window, dropout, cap, fill):
    b = api.Builder({"x": 1})
    q = b.input("q", shape, [api.Replicate()], dtype=dtype)
    given = mask and b.input("mask", mask[0], [api.Replicate()], dtype=mask[1])
    options = {
        "causal": True,
        "dropout": dropout,
        "window_size_left": window or -1,
        "soft_cap": cap,
        "mask_value": fill,
    }
    b.output("out", b.flash_attn(q, q, q, None, given, **options)[0])
    (op,) = (op for op in api.ops(b.build()) if op.name == "pd_op.flash_attn")
    return method_of(call_of(op))


def taken(shape, dtype, mask, window, dropout, cap, fill):
    q = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
    given = mask and torch.empty(mask[0], dtype=getattr(torch, mask[1]), device="cuda")
    use = AttentionUse(q, q, q, given, Scores(0, window, 0, 0.1, cap, fill), dropout)
    method = attention._method_for(use, lambda function, dynamic, always: function)
    if isinstance(method, Flex):
        return "flex"
    if not isinstance(method, Flash):
        return KERNELS.get(type(method.kernel), "written out")
    # Below Hopper it is also the fastest.
    if torch.cuda.get_device_capability() < (9, 0) and not (mask or window or dropout):
        return "fastest"
    return "flash"


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 64), ("float16", 8), ("bfloat16", 320), ("float32", 64)])
def test_the_estimate_names_the_kernel_that_runs(dtype, width, mask):
    for options in itertools.product((None, 9), (0.0, 0.1), (None, 30.0), (None, -5.0, -1e30)):
        case = [2, LENGTH, 4, width], dtype, MASKS[mask], *options
        assert estimated(*case) == taken(*case), case
