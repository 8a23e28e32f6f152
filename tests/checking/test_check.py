"""pir-check against broken lowerings."""

import random
from dataclasses import replace

import numpy as np
import pytest
from commands import ROOT, pir
from comparing import assert_same_numbers
from llama import SIZES, llama

from pir_opt import api
from pir_opt.dialects.dist.mesh import Group
from pir_opt.dialects.dist.tiles import Offset
from pir_opt.dialects.pir.module import body_ops, clone_module, inside, programs_of, set_body, startup_of


@pytest.fixture(scope="module")
def programs():
    model = llama(replace(SIZES["tiny"], layers=2), 2, 4, dp=2, tp=2, pp=2, sp=True)
    source = api.transform(model, api.Backward(), api.Optimizer(kind="momentum", lr=0.1, clip=0.5))
    return source, api.transform(source, api.Zero(), api.DistToDense())


def remove(op):
    set_body(op.parent, [other for other in body_ops(op.parent) if other is not op])


def dropped_collective(op):
    if op.name == "pd_op.all_reduce":
        return lambda: (op.results[0].replace_all_uses_with(op.operands[0]), remove(op))
    return op.name == "pd_op.send_v2" and (lambda: remove(op))


def wrong_group(op):
    group = op.attr("group")
    return group and len(group.axes) == 1 and (lambda: op.set_attr("group", Group(group.mesh, (1 - group.axes[0],))))


def wrong_reduce_type(op):
    return op.name == "pd_op.all_reduce" and (
        lambda: op.set_attr("reduce_type", 4 if op.attr("reduce_type") == 0 else 0)
    )


def wrong_offset(op):
    def at_zero(value):
        return (
            tuple(map(at_zero, value))
            if isinstance(value, tuple)
            else value.plus
            if isinstance(value, Offset)
            else value
        )

    holders = [op, *(value.op for value in op.operands)] if op.name in ("pd_op.slice", "pd_op.c_embedding") else []
    moved = [(o, name) for o in holders for name in ("value", "start_index") if at_zero(o.attr(name)) != o.attr(name)]
    return moved and (lambda: [o.set_attr(name, at_zero(o.attr(name))) for o, name in moved])


def swapped_sends(op):
    ops = body_ops(op.parent) if op.name == "pd_op.send_v2" else []
    later = next((other for other in ops[ops.index(op) + 1 :] if other.name == op.name), None) if ops else None
    return later and (
        lambda: set_body(op.parent, [x for o in ops if o is not op for x in ([o, op] if o is later else [o])])
    )


def pruned_initialiser(op):
    return (
        op.definition.publishes
        and op.parent_op().name == "pir.startup"
        and "velocity" in op.attr("output_name", "")
        and (lambda: remove(op))
    )


def all_ops(module):
    return [op for p in programs_of(module) for block in (startup_of(inside(p)), inside(p)) for op in body_ops(block)]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "mutation",
    [dropped_collective, wrong_group, wrong_reduce_type, wrong_offset, swapped_sends, pruned_initialiser],
)
def test_every_harmful_mutant_is_caught(programs, mutation, seed):
    source, lowered = programs
    sites = [index for index, op in enumerate(all_ops(lowered)) if mutation(op)]
    caught = 0
    for site in random.Random(seed).sample(sites, min(len(sites), 2)):
        mutant = clone_module(lowered)
        mutation(all_ops(mutant)[site])()
        try:
            api.check(source, mutant)
        except api.PirError:
            caught += 1
        else:
            assert_same_numbers(source, mutant)
    assert caught


def test_the_first_wrong_value_is_named_with_its_rank_and_line(tmp_path):
    example = ROOT / "examples" / "mlp.mlir"
    text = pir("opt", "--dist-to-dense", example).out
    (tmp_path / "wrong.mlir").write_text(text.replace("reduce_type = 0", "reduce_type = 1"))
    message = pir("check", example, tmp_path / "wrong.mlir", status=1).err
    assert "mlp.mlir:13:" in message and "the first wrong value is the result of pd_op.subtract, on rank 0-3" in message


CROSSED = """
pir.program() {ranks = #dist.ranks<[RANK]>, rings = [[7, 0, 1]]} ({
  %x = pd_op.full() {value = 1.0} : tensor<2xf32>
  pd_op.send_v2(%x) {ring_id = 7, peer = PEER}
  %y = pd_op.recv_v2() {ring_id = 7, peer = PEER} : tensor<2xf32>
})
"""


def test_a_deadlock_names_who_waits_where_for_whom(tmp_path):
    (tmp_path / "crossed.mlir").write_text(
        "".join(CROSSED.replace("RANK", str(r)).replace("PEER", str(1 - r)) for r in (0, 1))
    )
    for command in (["run"], ["run", "--backend", "mpi"], ["check", tmp_path / "crossed.mlir"]):
        message = pir(*command, tmp_path / "crossed.mlir", status=1).err
        assert "deadlock" in message and "rank 0 waits at pd_op.send_v2" in message and "for rank 1" in message


def test_replicas_that_disagree_are_an_error():
    text = pir("opt", "--backward", "--optimizer=kind=sgd", "--dist-to-dense", ROOT / "examples" / "mlp.mlir").out
    rng = np.random.default_rng(0)
    params, feeds = (
        {"w0": rng.normal(size=(16, 32)), "w1": rng.normal(size=(32, 4))},
        {"x": rng.normal(size=(1, 8, 16)), "y": np.ones((1, 8, 4))},
    )
    with pytest.raises(api.PirError, match=r"the replicas of 'w[01]' disagree"):
        api.run(api.parse(text.replace("#mesh, [dp]>", "#mesh, []>")), params, feeds)


def test_it_says_what_it_could_not_check():
    large = llama(replace(SIZES["7b"], layers=2), 64, 1024, dp=64, tp=8, pp=2)
    result = api.check(large, api.lower(large))
    assert "1024 ranks" in result.passed[0] and "too large to run" in result.not_made[0]


def test_check_each_names_the_pass_that_broke_the_program(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "from dataclasses import dataclass\nfrom pir_opt import api\n"
        "@dataclass(frozen=True)\nclass Careless(api.Pass):\n    name = 'careless'\n    def run(self, module):\n"
        "        api.rewrite(module, lambda op, b: b.abs(op.operands[0]) if op.name == 'pd_op.relu' else None)\n"
    )
    passes = [
        "--backward",
        "--optimizer",
        "--gradient-merge",
        "--propagate",
        "--partition",
        "--lower-reshard",
        "--prune-ranks",
        "--dist-to-dense",
    ]
    pir("opt", "--check-each", *passes, ROOT / "examples" / "mlp.mlir")
    broken = pir(
        "opt",
        "--load",
        tmp_path / "plugin.py",
        "--check-each",
        "--mix-to-dist",
        "--careless",
        *passes,
        ROOT / "examples" / "mlp.mlir",
        status=1,
    )
    assert "after --careless" in broken.err


def test_a_mask_of_huge_values_does_not_hide_a_fault():
    b = api.Builder({"mp": 2})
    product = b.input("x", [6, 4], [api.Shard(1)]) @ b.parameter("w", [4, 6], [api.Shard(0)])
    b.output("y", b.tanh(product) + b.triu(b.full(shape=[6, 6], value=-1e9), diagonal=1))
    lowered = api.lower(b.build())
    next(filter(None, map(dropped_collective, all_ops(lowered))))()
    with pytest.raises(api.PirError):
        api.check(b.build(), lowered)


def test_training_that_is_chaotic_is_no_fault():
    b = api.Builder({"dp": 3})
    h = b.input("x", [6, 6], [api.Shard(1)]) @ b.parameter("w", [6, 6], [api.Shard(0)])
    b.output("loss", b.sin(h * h * 300).sum())
    step = api.transform(b.build(), api.Backward(), api.Optimizer(kind="sgd", lr=0.05))
    assert "update 3, by which the source itself diverges" in api.check(step, api.lower(step)).not_made


def test_an_index_that_the_program_computes_with_is_kept_in_range():
    b = api.Builder({"dp": 2})
    ids = b.input("ids", [8, 4], ["shard(0)"], "int64")
    b.output("y", b.embedding(ids + ids, b.parameter("table", [6, 3], ["replicate"])))
    result = api.check(b.build(), api.lower(b.build()))
    assert any("outputs" in line for line in result.passed) and "indices above 1" in result.not_made[0]
