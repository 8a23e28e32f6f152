"""Offloading on a GPU. The stream sanitizer of PyTorch cannot be turned off, so it gets a process of its own."""

import copy

import pytest
import torch
import torch.distributed as dist
from test_cuda_path import IS_HOPPER, SIZES, ops_of, step_of
from tiny_models import causal_model
from torch.cuda._sanitizer import CUDASanitizerErrors, cuda_sanitizer
from torch.testing._internal.distributed.fake_pg import FakeStore

from pir_opt import api

EVERYTHING = {"tiles": 2, "offload": "activations+optimizer+weights", "recompute": "auto", "keep": 40}


def under_the_sanitizer(_, layout):
    cuda_sanitizer.enable()
    step = step_of("llama", EVERYTHING | layout)
    ops_of(step)
    # Without its waits, the same step has a race.
    torch.cuda.Event.wait = lambda *_: None
    with pytest.raises(CUDASanitizerErrors):
        step()


def test_no_stream_races_with_another_and_the_host_never_waits():
    """The two GPUs share this code, so one has a single micro-batch and the other has two."""
    torch.multiprocessing.spawn(under_the_sanitizer, ({"micro-batch": 2 if IS_HOPPER else 1},))


@pytest.mark.parametrize("keys", ["dp=2 zero=0", "dp=2 zero=3"])
def test_the_state_of_the_users_own_optimizer_takes_no_memory_of_the_device(keys):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model, batch = causal_model("llama", **SIZES)
    api.distribute(model, f"{keys} offload=optimizer", compile=False, prove=False)
    optimizer = torch.optim.AdamW(model.parameters())
    model(**batch).loss.backward()
    before = torch.cuda.memory_allocated()
    for _ in range(2):
        optimizer.step()
        assert torch.cuda.memory_allocated() == before
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert len(optimizer.state) == len(list(model.parameters())) and optimizer.param_groups[0]["foreach"] is None
    dist.destroy_process_group()
