"""Real numbers from the kernels that Inductor writes for a GPU, under Triton's interpreter."""

import torch

from pir_opt.torch_runtime.operations.optimizers import adamw_
from pir_opt.torch_runtime.rank import SIDE_BY_SIDE

SHAPES = [(64,), (8, 64), (8, 64), (40, 64), (64,)]


def update(rate, factor, *states):
    for weight, grad, first, second, power1, power2, master in states:
        tensors = (weight, grad, rate, first, second, None, power1, power2, master, None)
        adamw_(*tensors, 0.9, 0.999, 1e-8, factor, multi_precision=True, with_decay=True)


def interpreted(_):
    import triton.language as tl
    from torch._inductor import config
    from triton.language.extra import libdevice

    # The interpreter has no libdevice, and the compiled launcher no interpreted kernels.
    libdevice.sqrt = lambda x: tl.sqrt(x)
    config.use_static_cuda_launcher = config.joint_graph_constant_folding = config.triton.autotune_pointwise = False
    config.compile_threads = 1
    config.force_disable_caches = True

    def state(shape):
        return [*torch.rand(4, *shape), torch.tensor([0.9]), torch.tensor([0.999]), torch.rand(shape)]

    expected = [torch.tensor([0.01]), torch.tensor(0.5), *map(state, SHAPES)]
    found = torch.utils._pytree.tree_map(lambda x: x.cuda(), expected)
    update(*expected)
    torch.compile(update, fullgraph=True, options=SIDE_BY_SIDE)(*found)
    torch.testing.assert_close(torch.utils._pytree.tree_map(lambda x: x.cpu(), found), expected)


def test_weights_that_are_updated_side_by_side(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.multiprocessing.spawn(interpreted)
