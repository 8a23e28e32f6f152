"""PyTorch's real CUDA code, its allocator, NCCL's process group and Inductor, over kernels that compute nothing.

`make null-gpu` runs these for an H100 and for an A100. They see which kernels run, and when the host waits.
"""

import ctypes
import os
import socket
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from side_by_side import FIXED, adamw
from tiny_models import causal_model
from torch._inductor import config as inductor
from torch.distributed import _symmetric_memory
from torch.testing._internal.distributed.fake_pg import FakeStore

from pir_opt import api
from pir_opt.torch_runtime.operations import attention
from pir_opt.torch_runtime.state import ProgramState

IS_HOPPER = os.environ.get("NULLGPU_ARCH", "90") == "90"
SLOW_ATTENTION = {"bmm", "_scaled_dot_product_efficient_attention"}
SIZES = dict(hidden_size=128, intermediate_size=256, head_dim=32, vocab_size=64, rows=2, seq=128)
WAITS = 1
CALLS_ON_DEVICE = 8
# The first two would go by times and numbers from the device.
inductor.triton.autotune_pointwise = False
inductor.joint_graph_constant_folding = False
inductor.compile_threads = 1


def count(index):
    counter = ctypes.CDLL(None).nullgpu_count
    counter.restype = ctypes.c_long
    return counter(index)


@pytest.fixture(autouse=True)
def own_process_group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def ops_of(step, may_wait=False):
    """Those of a third call."""
    step()
    step()
    waits = count(WAITS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert may_wait or count(WAITS) == waits
    return Counter(event.name.removeprefix("aten::") for event in profile.events())


def step_of(kind, layout=None, options=None, ranks=1, **config):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model, batch = causal_model(kind, **SIZES | config)
    layout = FIXED | {"micro-batch": 2} | (layout or {})
    options = {"compile": False, "prove": False, "clip": 1.0} | (options or {})
    trainer = api.parallelize(model.train(), adamw(model), batch, 2 * layout["dp"], layout, **options)
    return lambda: trainer.step(batch)


@pytest.mark.parametrize("compile", [False, True])
def test_a_llama(compile):
    ops = ops_of(step_of("llama", options={"compile": compile}))
    kernel = "_scaled_dot_product_cudnn_attention_backward" if IS_HOPPER else "_flash_attention_backward"
    assert ops[kernel] == 2, [name for name in ops if "attention" in name]


@pytest.mark.parametrize(
    ("layout", "collective"),
    [
        ({"dp": 2, "zero": 1}, "reduce_scatter"),
        ({"dp": 2, "zero": 3, "recompute": "full"}, "reduce_scatter"),
        ({"tp": 2, "sp": 1}, "allgather"),
        ({"cp": 2}, "allgather"),
    ],
)
def test_layouts(layout, collective):
    assert any(collective in name for name in ops_of(step_of("llama", layout, ranks=2)))


@pytest.mark.skipif(not IS_HOPPER, reason="an A100 has no matmul in 8 bits")
@pytest.mark.parametrize("padded", [False, True])
def test_matmuls_in_8_bits(padded):
    assert ops_of(step_of("llama", {"fp8": 1}, padded=padded))["_scaled_mm"] == 2 * 7 * 3


EXPERTS = dict(num_local_experts=4, sliding_window=40)


def test_experts_and_a_window():
    ops = ops_of(step_of("mixtral", **EXPERTS), may_wait=not IS_HOPPER)
    assert ops["_flash_attention_backward"] == 2 and bool(ops["_grouped_mm"]) == IS_HOPPER


def test_experts_in_a_cuda_graph():
    assert "mm" not in ops_of(step_of("mixtral", options={"cuda_graph": True}, **EXPERTS))


def test_a_step_that_needs_the_host_is_not_captured():
    with pytest.raises(ValueError, match=r"cannot hold pd_op\.flash_attn"):
        step_of("llama", options={"cuda_graph": True}, attention_dropout=0.1)


@pytest.mark.parametrize("rows", ["padded", "packed"])
def test_masks_with_dropout_and_layer_norms(rows):
    ops = ops_of(step_of("gpt2", **{rows: True}))
    assert ops["_flash_attention_backward"] == 2 and ops["native_layer_norm_backward"] == 5
    assert not SLOW_ATTENTION & ops.keys()


def test_padded_batches_of_any_length_and_layers_of_any_scale_share_flex_attention():
    torch._dynamo.reset()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    config = dict(layers=9, padded=True, attn_pdrop=0.0, scale_attn_by_inverse_layer_idx=True, seq=400)
    model, batch = causal_model("gpt2", **SIZES | config)
    trainer = api.parallelize(model, adamw(model), batch, 2, FIXED | {"micro-batch": 2}, compile=False, prove=False)
    graphs = []
    for length in 400, 300, 350, 333:
        own = {key: x[:, :length] for key, x in batch.items()}
        ops = ops_of(lambda own=own: trainer.step(own))
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert not SLOW_ATTENTION & ops.keys() and graphs[1] == graphs[-1]


def test_padding_under_a_finite_mask_with_a_soft_cap():
    ops = ops_of(step_of("gemma2", padded=True))
    assert any("flex_attention_backward" in name for name in ops) and not SLOW_ATTENTION & ops.keys()


def test_sinks():
    ops = ops_of(step_of("gpt_oss", num_local_experts=4, num_experts_per_tok=2, sliding_window=40), not IS_HOPPER)
    assert ops["_flash_attention_backward"] and not SLOW_ATTENTION & ops.keys()


def test_a_loop_of_ones_own():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model, batch = causal_model("llama", **SIZES)
    api.distribute(model, "dp=2 zero=3", compile=False, prove=False)
    optimizer = torch.optim.RMSprop(model.parameters())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(batch["input_ids"]).logits
        logits.float().square().mean().backward()
        optimizer.step()

    ops_of(step)
    assert all(weight.grad.is_cuda for weight in model.parameters())


@pytest.mark.parametrize(
    ("dtype", "scores", "kernel"),
    [
        (torch.bfloat16, (8, 5, 0, 1.0, None, None), "_flash_attention_backward"),
        (torch.float32, (4, 3, 0, 1.0, None, None), "_scaled_dot_product_efficient_attention_backward"),
        (torch.float64, (0, None, 0, 1.0, None, None), "bmm"),
        (torch.bfloat16, (0, None, 0, 1.0, 5.0, -1e30), "tanh_"),
    ],
)
def test_the_other_kernels_of_attention(dtype, scores, kernel):
    q, k = (torch.empty(2, length, heads, 16, dtype=dtype, device="cuda") for length, heads in ((12, 4), (20, 2)))

    def step():
        out, _, lse, _ = attention.flash_attn(q, k, k, None, attention.Scores(*scores))
        grads = attention.flash_attn_grad(q, k, k, out, lse, None, out, attention.Scores(*scores))
        assert [x.shape for x in (out, *grads)] == [q.shape, q.shape, k.shape, k.shape]

    assert ops_of(step)[kernel]


def trainer_and_ops(layout):
    model, batch = causal_model("llama", **SIZES)
    trainer = api.parallelize(model, adamw(model), batch, 2, FIXED | layout, compile=False, prove=False)
    return trainer, ops_of(lambda: trainer.step(batch))


def pipeline_and_save(folder):
    trainer, ops = trainer_and_ops({"pp": 2})
    assert ops["c10d::send"] and ops["c10d::recv_"]
    for wait in True, False:
        trainer.save(folder, wait=wait)
    trainer.wait()
    trainer.resume(folder)


def gather_in_one_call():
    _, ops = trainer_and_ops({"dp": 2, "zero": 3, "compiled": 1})
    assert ops["c10d::allgather_into_tensor_coalesced_"]


class Workspace:
    """A null GPU cannot map another's memory, so this stands in for that. PyTorch's pipelining is the real one."""

    world_size = 2

    def __init__(self, group_name, min_size):
        self.rank = dist.get_rank()

    def barrier(self, channel=0):
        pass

    def get_buffer(self, rank, shape, dtype, storage_offset=0):
        return torch.empty(shape, dtype=dtype, device="cuda")


def matmuls_on_symmetric_memory():
    layout = {"tp": 2, "sp": 1, "tp-overlap": 1, "micro-batch": 2}
    _symmetric_memory.get_symm_mem_workspace = Workspace
    for are_peers in True, False:
        with mock.patch.object(torch.cuda, "can_device_access_peer", return_value=are_peers):
            _, ops = trainer_and_ops(layout)
        for name in "fused_all_gather_matmul", "fused_matmul_reduce_scatter":
            assert bool(ops[f"symm_mem::{name}"]) == are_peers


def in_one_of_two(rank, port, folder):
    os.environ |= dict(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank)
    on_first_device = count(CALLS_ON_DEVICE)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2, device_id=device)
    # Whether a tensor is finite would be read from the device.
    ProgramState.not_finite = lambda *_: []
    pipeline_and_save(folder)
    gather_in_one_call()
    matmuls_on_symmetric_memory()
    assert rank == 0 or count(CALLS_ON_DEVICE) == on_first_device
    dist.destroy_process_group()


def test_two_processes_under_nccl_keep_each_to_its_own_device(tmp_path, capfd):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(in_one_of_two, (port, tmp_path / "run"), 2)
    assert "unbatched" not in capfd.readouterr().err and len(list((tmp_path / "run").glob("checkpoint-*"))) == 2
