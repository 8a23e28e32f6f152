"""`pir-reduce`, and what it needs of each step."""

import random
import shlex
import sys
from pathlib import Path

import pytest

from pir_opt import api
from pir_opt.checking.reducing import Reducer
from pir_opt.checking.reducing.cutting import count_of_steps, with_steps
from pir_opt.dialects.pir.verify import verify_module
from pir_opt.tools import reduce

ROOT = Path(__file__).parents[2]


def layers(count):
    b = api.Builder({"dp": 4, "mp": 4})
    x = b.input("x", [16, 32, 64], [api.Shard(0), api.Replicate()])
    for number in range(count):
        up = b.parameter(f"up{number}", [64, 256], [api.Replicate(), api.Shard(1)])
        gate, value = b.split_with_num((x @ up).reshape([16, 32, 128, 2]), 3, num=2)
        x = x + (b.silu(gate) * value).reshape([16, 32, 128]) @ b.parameter(f"down{number}", [128, 64])
    b.output("loss", x.mean())
    return api.transform(b.build(), api.Backward(), api.Optimizer())


def test_any_cut_leaves_a_program_that_lowers():
    module, draw = layers(2), random.Random(0)
    steps = range(count_of_steps(module))
    for _ in range(20):
        cut = with_steps(module, draw.sample(steps, draw.randrange(1, len(steps))))
        verify_module(cut)
        api.lower(api.parse(api.to_text(cut)))


def test_a_fault_that_needs_a_split_keeps_it_on_the_smallest_mesh():
    def sums_across_ranks(text):
        return "pd_op.matmul(" in text and "all_reduce" in api.to_text(api.lower(api.parse(text)))

    small = Reducer(layers(6), sums_across_ranks).run()
    assert len(api.ops(small)) <= 5
    specs = [api.spec_of(result) for op in api.ops(small) for result in op.results]
    assert {len(spec.dist.mesh.ranks) for spec in specs} == {2}
    assert max(size for spec in specs for size in spec.shape) == 2


def test_the_command_shrinks_a_failed_check(tmp_path, capsys):
    api.save(layers(4), tmp_path / "in.mlir")
    opt = [Path(sys.executable).with_name("pir-opt"), "--load", ROOT / "tests/filecheck/plugins/faulty.py"]
    test = f"! {shlex.join(map(str, opt))} --wrong-silu --check-each"
    assert reduce.main([str(tmp_path / "in.mlir"), "--test", test, "-o", str(tmp_path / "out.mlir")]) == 0
    assert [op.name for op in api.ops(api.load(tmp_path / "out.mlir"))] == [
        "pd_op.data",
        "pd_op.silu",
        "pir.shadow_output",
    ]
    assert "came down to 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("test", "message"), [("false", "does not find the fault"), ("no-such-command", "cannot be run")]
)
def test_a_test_that_never_finds_the_fault_is_reported(test, message, tmp_path, capsys):
    assert reduce.main([str(ROOT / "examples/mlp.mlir"), "--test", test, "-o", str(tmp_path / "out.mlir")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.mlir").exists()
