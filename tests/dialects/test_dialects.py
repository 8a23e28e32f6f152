"""The dialects, as an xDSL user meets them."""

import subprocess
import sys

import numpy as np
import pytest
from commands import BIN, ROOT, pir
from comparing import assert_same_numbers
from corpus import over_cases
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute
from xdsl.parser import Parser
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriter, PatternRewriteWalker
from xdsl.rewriter import InsertPoint
from xdsl.traits import Pure

from pir_opt import api
from pir_opt.dialects import dist, pd_op
from pir_opt.dialects import pir as structure
from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.dialects.opdef.classes import class_name
from pir_opt.dialects.registry import new_context
from pir_opt.transforms.dist_to_dense import split_by_tile_shape
from pir_opt.transforms.dist_to_dense.patterns import PATTERNS, EraseDistributedTypes

EXAMPLE = ROOT / "examples" / "mlp.mlir"
MESH = api.Mesh.of({"a": 2})
STAGES = [
    "--split-stages",
    "--backward",
    "--optimizer=clip=1",
    "--zero",
    "--pipeline=schedule=zero-bubble micro-batches=2",
    "--propagate",
    "--partition",
    "--optimize-collectives",
    "--prune-ranks",
    "--dist-to-dense",
]


def data(name, shape, *placements):
    types = [dist.DistTensorType.of(shape, "float32", dist.TensorDistAttr(MESH, list(placements)))]
    return pd_op.DataOp(name=name, results=types) if placements else pd_op.DataOp(name=name, shape=shape)


def test_every_op_is_a_class_of_its_dialect():
    homes = {"dist": dist, "pd_op": pd_op, "pir": structure}
    for definition in known_definitions():
        if definition.dialect in homes:
            assert getattr(homes[definition.dialect], class_name(definition)).name == definition.name
    assert (pd_op.LayerNormGradOp.name, pd_op.AddInplaceOp.name) == ("pd_op.layer_norm_grad", "pd_op.add_")


def test_a_program_built_from_classes_runs():
    x, w = data("x", [4, 6], dist.Shard(1)), data("w", [2, 6], dist.Shard(1))
    product = pd_op.MatmulOp(x, w, transpose_y=True)
    assert (product.x, product.y, product.transpose_x, product.transpose_y) == (x.out, w.out, False, True)
    assert str(product.out.type) == "tensor<4x2xf32>"
    whole = dist.ReshardOp(product, dist.TensorDistAttr(MESH, [dist.Replicate()]))
    joined = pd_op.ConcatOp([whole, whole], 1)
    total = pd_op.SumOp(joined, [0])
    module = ModuleOp([x, w, product, whole, joined, total, structure.ShadowOutputOp(total, output_name="y")])
    module.verify()
    feeds = {"x": np.arange(24.0).reshape(1, 4, 6), "w": np.arange(12.0).reshape(1, 2, 6)}
    expected = np.tile((feeds["x"][0] @ feeds["w"][0].T).sum(0), 2)
    np.testing.assert_allclose(api.run(api.lower(module), feeds=feeds)["y"][0], expected)
    with pytest.raises(api.PirError, match="mismatched shapes"):
        pd_op.MatmulOp(x, w)


def test_placements_are_attributes():
    assert (dist.Shard, dist.TensorDistAttr) == (api.Shard, api.TensorDistAttr)
    for attribute in (dist.Shard(1), dist.Replicate(), dist.Partial("max"), dist.TensorDistAttr(MESH, [dist.Shard(0)])):
        assert Parser(new_context(), Attribute.__str__(attribute)).parse_attribute() is attribute
        assert type(attribute).new(attribute.parameters) is attribute


def test_traits():
    traits = (Pure, api.WritesInPlace, api.Communicates, api.DrawsRandomNumbers)
    for cls, expected in zip((pd_op.MatmulOp, pd_op.AddInplaceOp, pd_op.AllGatherOp, pd_op.DropoutOp), traits):
        assert [trait for trait in traits if cls.has_trait(trait)] == [expected]


def test_an_op_cannot_be_defined_twice():
    with pytest.raises(api.PirError, match=r"pd_op\.matmul is defined twice"):
        type("Mine", (api.OpDef,), {"name": "pd_op.matmul"})
    assert api.op_class("pd_op.matmul") is pd_op.MatmulOp


@pytest.mark.parametrize("stage", range(len(STAGES) + 1))
@pytest.mark.parametrize("name", ["spell-squares", "expand-squares"])
def test_a_plain_pass_works_at_any_stage(name, stage, request):
    plugin = ROOT / "tests/filecheck/plugins/plain_passes.py"
    if name == "expand-squares":
        plugin = request.getfixturevalue("shared") / "faults" / "expand_squares.py"
    changed = pir("opt", "--load", plugin, EXAMPLE, *STAGES[:stage], f"--{name}", *STAGES[stage:]).out
    assert "pd_op.square(" not in changed
    assert_same_numbers(api.parse(pir("opt", EXAMPLE, *STAGES).out), api.parse(changed), micro_batches=4)


def test_an_op_put_after_another_takes_that_ones_job():
    module = api.parse(pir("opt", EXAMPLE, *STAGES).out)
    last = next(op for op in api.ops(module) if op.attr("job") == "forward" and op.operands and op.results)
    last.next_op.set_attr("job", "backward")
    last.next_op.operands = [value for value in last.next_op.operands if value is not last.results[0]]
    new = PatternRewriter(last).insert(pd_op.ScaleOp(last.results[0], 2.0), InsertPoint.after(last))
    assert new.attr("job") == new.scale.owner.attr("job") == "forward" and new.location is last.location


def test_a_recreated_random_op_keeps_its_numbers():
    b = api.Builder(MESH)
    b.output("y", b.dropout(b.input("x", [8, 4], [dist.Shard(0)]), 0.5))
    module = api.lower(b.build())
    changed = api.transform(module)
    old = next(op for op in api.ops(changed) if isinstance(op, pd_op.DropoutOp))
    PatternRewriter(old).replace(old, pd_op.DropoutOp(old.x, None, old.p, mode=old.mode))
    assert_same_numbers(module, changed, tolerance=0)


@over_cases(
    "train.pir", "expected.npz", where=lambda case: case.name in ("llama_3d_clip", "gpt_dp_tp", "mlp_zero3", "absent")
)
def test_xdsls_own_walker_lowers_with_the_patterns(case):
    module = api.transform(case.load(), api.OptimizeCollectives(), api.PruneRanks())
    split_by_tile_shape(module)
    PatternRewriteWalker(GreedyRewritePatternApplier(list(PATTERNS))).rewrite_module(module)
    module = api.parse(api.to_text(module))
    PatternRewriteWalker(EraseDistributedTypes()).rewrite_module(module)
    assert "!dist.tensor" not in api.to_text(module)
    case.assert_matches(module)


@pytest.mark.sweep(6)
@over_cases("train.pir", "expected.npz")
def test_clean_ups_keep_the_corpus_numbers(case):
    clean_ups = "cse,canonicalize,dce"
    case.assert_matches(api.transform(case.load(), clean_ups, *case.merging(), "dist-to-dense", clean_ups))


def test_equal_ops_around_a_write(shared):
    x = np.linspace(-1, 1, 4)[None]
    result = api.run(
        api.transform(api.load(shared / "faults/equal_ops_around_a_write.mlir"), "cse,canonicalize,dce"), feeds={"x": x}
    )
    np.testing.assert_allclose([result["a"], result["b"]], np.tanh([x, 2 * x]), 1e-6)


def test_the_type_checker_knows_the_fields(tmp_path):
    if not (BIN / "basedpyright").exists():
        pytest.skip("needs the extra 'lint'")
    (tmp_path / "pir_opt").mkdir()
    for folder in ("core", "dialects"):
        (tmp_path / "pir_opt" / folder).symlink_to(ROOT / folder)
    (tmp_path / "pyrightconfig.json").write_text('{"include": ["mine.py"], "typeCheckingMode": "standard"}')
    code = "from pir_opt.dialects.pd_op import MatmulOp\ndef f(op: MatmulOp) -> bool:\n"
    code += "    MatmulOp(op.x, op.out, transpose_y=True)\n"
    (tmp_path / "mine.py").write_text(code + "    return op.transpose_z\n")
    report = subprocess.run(
        [BIN / "basedpyright", "--pythonpath", sys.executable], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert '"transpose_z"' in report and "1 error," in report
