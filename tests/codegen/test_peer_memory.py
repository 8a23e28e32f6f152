"""Matmuls that are one op with their collective. `tests/null_gpu` runs PyTorch's pipelining of the two."""

import pytest
from exporting import exported, on_ranks, torch
from side_by_side import FIXED
from tiny_models import SIZES, causal_model, planned

from pir_opt import api
from pir_opt.analysis.execution.fused_collectives import fused_collectives
from pir_opt.analysis.execution.order import Execution
from pir_opt.dialects.pir.module import inside, programs_of
from pir_opt.torch_runtime.peer_memory import Seat, are_peers

dist = torch.distributed


def through_gloo(patch, calls):
    """PyTorch's own code shapes the operands and the results. Only what it moves between the GPUs goes another way."""
    from torch.distributed import _symmetric_memory as symmetric

    def gather_and_consume(shard, consume, gathered, group_name, is_needed):
        assert shard.is_contiguous()
        calls.append("gather")
        group = dist.distributed_c10d._resolve_process_group(group_name)
        dist.all_gather(list(gathered.chunk(group.size())), shard, group)
        for source, block in enumerate(gathered.chunk(group.size())):
            consume(block, source)

    def produce_and_exchange(produce, received, group_name):
        calls.append("scatter")
        group = dist.distributed_c10d._resolve_process_group(group_name)
        sent = torch.empty_like(received)
        for target, block in enumerate(sent.chunk(group.size())):
            produce(target, block)
        dist.all_to_all_single(received, sent, group=group)

    patch.setattr(symmetric, "_pipelined_all_gather_and_consume", gather_and_consume)
    patch.setattr(symmetric, "_pipelined_produce_and_all2all", produce_and_exchange)
    library = torch.library.Library("symm_mem", "IMPL")
    library.impl("fused_all_gather_matmul", symmetric._fused_all_gather_matmul, "CPU")
    library.impl("fused_matmul_reduce_scatter", symmetric._fused_matmul_reduce_scatter, "CPU")
    return library


@pytest.mark.parametrize(("keys", "gathers"), [("micro-batch=1", 4), ("micro-batch=3 recompute=full", 6)])
def test_it_trains_as_with_plain_collectives_on_symmetric_memory_and_without(keys, gathers, tmp_path, monkeypatch):
    step, ranks = planned(f"tp=2 sp=1 tp-overlap=1 {keys}", 1, peers=8)
    assert api.check(step, ranks, prove=True).proved
    fused_program = exported(ranks, tmp_path / "fused")
    plain_program = exported(planned(f"tp=2 sp=1 {keys}", 1)[1], tmp_path / "plain")
    ids = torch.randint(50, (4, 3 if "=3" in keys else 1, 16))
    feeds = {"input_ids": ids, "labels": ids}

    def train(rank):
        calls = []
        library = through_gloo(monkeypatch, calls)
        expected = plain_program().run(feeds, 4)["loss"]
        for is_symmetric in False, True:
            program = fused_program()
            for fused in program.rank.fused.values():
                fused.is_symmetric = is_symmetric
            torch.testing.assert_close(program.run(feeds, 4)["loss"], expected)
        assert calls.count("gather") >= 4 * gathers and calls.count("scatter") >= 4 * 2
        del library

    on_ranks(2, tmp_path, train)


def test_a_models_batches_of_any_length_take_them(tmp_path):
    model, batch = causal_model("qwen2", layers=1)
    layout = "dp=1 tp=2 sp=1 tp-overlap=1 micro-batch=2 recompute=none"

    def train(rank):
        alone, _ = causal_model("qwen2", layers=1)
        optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (model, alone)]
        trainer = api.parallelize(
            model, optimizers[0], batch, 2, layout, dtype=torch.float32, cluster="h100", compile=False, prove=False
        )
        for length in 16, 10, 7:
            own = {key: x[:, :length] for key, x in batch.items()}
            expected = alone(**own).loss
            expected.backward()
            optimizers[1].step()
            optimizers[1].zero_grad()
            assert float(trainer.step(own)["loss"]) == pytest.approx(expected.item(), rel=1e-4)
        assert trainer._live.program.rank.fused

    on_ranks(2, tmp_path, train)


@pytest.mark.parametrize(
    ("cluster", "keys", "vocabulary", "is_fused"),
    [
        ("", "sp=1", 64, True),
        ("", "sp=1 dp=2 zero=3", 64, True),
        ("", "sp=1", 50, False),
        ("", "sp=0", 64, False),
        ("", "sp=1 tiles=2", 64, False),
        ("[node]\ndevices = 2", "sp=1", 64, False),
        ("[device]\npeer_memory = 0", "sp=1", 64, False),
    ],
)
def test_only_a_sequence_that_is_split_among_peers_takes_them(cluster, keys, vocabulary, is_fused, tmp_path):
    (tmp_path / "cluster.toml").write_text(f'preset = "h100"\n{cluster}')
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 4, "vocab_size": vocabulary}
    layout = FIXED | {"tp": 4, "tp-overlap": 1} | dict(key.split("=") for key in keys.split())
    rows = int(layout["dp"])
    (plan,) = api.plan(config, 4 * rows, rows, seq=16, cluster=tmp_path / "cluster.toml", layout=layout, top=1)
    ops = Execution(inside(programs_of(plan.lowered)[0])).ops
    marked = {op for op in ops if op.flag("with_matmul")}
    assert bool(marked) == is_fused
    assert {fused.collective for fused in fused_collectives(ops)} == marked


@pytest.mark.parametrize(
    ("seats", "expected"),
    [
        ([("a", 0, [1, 2]), ("a", 1, [0])], True),
        ([("a", 0, [1]), ("a", 1, [])], False),
        ([("a", 0, [1]), ("b", 1, [0])], False),
        ([("a", 0, [1]), ("a", 0, [1])], False),
    ],
)
def test_peers_have_gpus_of_their_own_on_one_host_and_read_each_others_memory(seats, expected):
    assert are_peers([Seat(*seat) for seat in seats]) == expected
