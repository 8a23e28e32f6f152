"""Runs exported PyTorch programs without paying for a new interpreter each time."""

import gc
import os
import runpy

import pytest

from pir_opt import api
from pir_opt.runtime.backends.torch import launch, worker

torch = pytest.importorskip("torch")
# `make gpu` sets it, for the tests that can run on either.
DEVICE = os.environ.get("PIR_OPT_TEST_DEVICE", "cpu")
# PyTorch makes its thread pool anew after a fork, and gloo's threads would race for that.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@pytest.fixture
def forked(monkeypatch):
    """The ranks of `backend="torch"` are forks of this process."""

    def start_ranks(folder, count, report):
        try:
            worker.run_ranks(folder)
        except torch.multiprocessing.ProcessExitedException:
            raise api.PirError((folder / "error").read_text()) from None

    torch.set_num_threads(1)
    monkeypatch.setattr(launch, "start_ranks", start_ranks)


def exported(module, folder):
    """The class `Program`."""
    api.export_torch(module, folder)
    return runpy.run_path(str(folder / "train.py"))["program_class"]()


def on_ranks(count, folder, function, **options):
    """Calls `function(rank)` in each of `count` processes of one group."""

    def run(rank):
        # A full collection would copy every page that this process shares with its parent.
        gc.freeze()
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=count, **options)
        function(rank)
        torch.distributed.barrier()

    torch.set_num_threads(1)
    store = (folder / f"store{len(list(folder.iterdir()))}").as_uri()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.start_processes(run, (), count, start_method="fork")
