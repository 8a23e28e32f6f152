"""Kinds of program that other systems have got wrong, each with its right answer."""

import numpy as np
import pytest
from comparing import communication

from pir_opt import api
from pir_opt.api import Builder, Mesh, Partial, Replicate, Shard
from pir_opt.checking.proof import prove
from pir_opt.dialects.pir.module import inside, programs_of
from pir_opt.runtime.backends.simulator import simulate
from pir_opt.runtime.inputs import Inputs

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
TWO, SQUARE = {"x": 2}, {"x": 2, "y": 2}
FIRST, SECOND = Mesh.of({"x": 1}), Mesh.of({"x": 1}, [1])


def outputs(b, **feeds):
    """Partial feeds arrive as addends of mixed sign."""
    inputs = Inputs({}, {name: np.asarray(array)[None] for name, array in feeds.items()}, noisy_partials=True)
    return {name: array[0] for name, array in simulate(api.lower(b.build()), inputs).outputs.items()}


def applied(function, array, placements, mesh=TWO):
    b = Builder(mesh)
    b.output("y", function(b.input("x", np.shape(array), placements)))
    return outputs(b, x=np.float32(array))["y"]


def as_partial(x):
    """Each rank's own row, as its addend."""
    return x.sum(0)


def test_mean_of_uneven_shards():
    assert applied(lambda x: x.mean(), np.arange(12).reshape(3, 4), [S0]) == pytest.approx(5.5)


def test_nested_uneven_split():
    array, b = np.arange(15).reshape(5, 3), Builder(SQUARE)
    x = b.input("x", [5, 3], [S0, S0])
    assert [api.spec_of(x.value).local(rank).shape[0] for rank in range(4)] == [2, 1, 1, 1]
    np.testing.assert_array_equal(applied(lambda x: x.reshard([R, R]), array, [S0, S0], SQUARE), array)


def test_uneven_gather():
    array = np.arange(8008).reshape(1001, 8)
    np.testing.assert_array_equal(applied(lambda x: x.reshard([R]), array, [S0]), array)


def test_empty_shard():
    array = -1 - np.arange(24).reshape(6, 4)
    assert applied(lambda x: x.builder.flatten(x, start_axis=0, stop_axis=1).max(), array, [S0], {"x": 4}) == -1


def test_constant_added_to_a_partial():
    assert applied(lambda x: x.sum() + 10, np.arange(10), [S0]) == 55
    assert applied(lambda x: x.builder.scale(x.sum(), 1.0, bias=10.0), np.arange(10), [S0]) == 55


def test_non_linear_op_on_a_partial():
    assert applied(lambda x: as_partial(x).max(), [[3, 0], [0, 4]], [S0]) == 4


def test_in_place_op_on_a_partial():
    b = Builder(TWO)
    total = b.input("x", [], [P])
    b.output("own", b.clip_(total, -10.0, 2.0))
    b.output("later", total * 1)
    assert outputs(b, x=np.float32(144)) == {"own": 2, "later": 2}


def test_index_from_a_shard():
    assert applied(lambda x: x.argmax(), [10, 5, 3, 8], [S0]) == 0
    assert applied(lambda x: x.argmax(), [1, 5, 3, 8], [S0]) == 3


def test_weighted_mean():
    assert applied(lambda x: (x[:, 0] * x[:, 1]).sum() / x[:, 1].sum(), [[1, 1], [3, 3]], [S0]) == 2.5


def test_reshape_across_a_split():
    array = np.arange(64).reshape(4, 4, 4)
    np.testing.assert_array_equal(applied(lambda x: x.reshape(8, 8), array, [S1]), array.reshape(8, 8))


def test_two_partial_axes():
    result = applied(lambda x: x.sum([0, 1]).reshard([S0, R]), np.ones((2, 2, 4)), [S0, S1], SQUARE)
    np.testing.assert_array_equal(result, [4] * 4)


def test_reduced_once():
    b, array = Builder(SQUARE), np.arange(16, dtype=np.float32).reshape(4, 4)
    b.output("y", b.input("x", [4, 4], [R, P]).reshard([S1, P]).T.reshard([S0, R]))
    np.testing.assert_allclose(outputs(b, x=array)["y"], array.T, atol=1e-4)
    assert communication(b.build()) == ["all_reduce"]


def test_shape_held_in_an_operand():
    module = api.parse("""
        #mesh = #dist.mesh<[x = 2]>
        %shape = pd_op.full_int_array() {value = [8, 4]} : tensor<2xi64>
        %split = pd_op.gaussian(%shape) : !dist.tensor<8x4xf32, #mesh, [shard(0)]>
        %whole = pd_op.gaussian(%shape) : !dist.tensor<8x4xf32, #mesh, [replicate]>
        pir.shadow_output(%split) {output_name = "split"}
        pir.shadow_output(%whole) {output_name = "whole"}
    """)
    drawn = [op for op in api.ops(api.lower(module)) if op.name == "pd_op.gaussian"]
    assert [op.operands[0].op.attr("value") for op in drawn] == [(4, 4), (8, 4)]
    np.testing.assert_array_equal(api.run(api.lower(module))["split"], api.run(module)["split"])


def two_stages():
    """The gradient of `a` is the feed `p`, and that of `b` the feed `q`."""
    b = Builder()
    first = b.parameter("a", [1], mesh=FIRST, fill=0) * b.input("p", [1], mesh=FIRST)
    second = b.parameter("b", [1], mesh=SECOND, fill=0) * b.input("q", [1], mesh=SECOND)
    b.output("loss", (first.reshard([R], SECOND) + second).sum())
    return b.build()


def test_clip_norm_over_stages():
    step = api.transform(two_stages(), "backward,optimizer{kind=sgd lr=1 clip=1},dist-to-dense")
    result = api.run(step, feeds={"p": [[3.0]], "q": [[4.0]]})
    assert (result["a"].item(), result["b"].item()) == pytest.approx((-0.6, -0.8))


@pytest.mark.parametrize("kind", ["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("then", ["zero{stage=2 axis=x}", "pipeline{micro-batches=1}"])
def test_overflow_on_one_stage(kind, then):
    step = api.transform(
        two_stages(), f"backward,optimizer{{kind={kind}}},master-weights{{dtype=f16}},{then},dist-to-dense"
    )
    once = api.run(step, feeds={"p": [[1.0]], "q": [[1.0]]})
    later = api.run(step, feeds={"p": [[1.0], [np.inf], [np.inf]], "q": [[1.0]] * 3})
    assert once["a"] != 0 and once["b"] != 0
    for name, array in (once.parameters | once.state).items():
        assert "steps" in name or "scaling" in name or later[name] == array, name
    assert later["loss_scaling_0"] == once["loss_scaling_0"] / 2


@pytest.mark.parametrize("kind", ["sgd", "momentum", "adamw"])
def test_skipping_for_two_reasons_is_proved_against_float32(kind):
    source = api.transform(two_stages(), f"backward,optimizer{{kind={kind} skip-nonfinite=true grad-norm=true}}")
    ranks = api.transform(source, "master-weights{dtype=f16},dist-to-dense")
    assert "no gradient overflows" in prove(source, ranks)


def test_an_overflow_leaves_a_forward_output_named_grad_norm_alone():
    b = Builder(TWO)
    b.output("grad_norm", b.input("own", [1], [R]) * 2)
    b.output("loss", (b.parameter("w", [1], [R], fill=1) * b.input("g", [1], [R])).sum())
    step = api.transform(b.build(), "backward,optimizer{kind=sgd},master-weights{dtype=f16},dist-to-dense")
    result = api.run(step, feeds={"own": [[3.0]], "g": [[np.inf]]})
    assert result["w"] == 1
    assert result["grad_norm"] == 6


def test_low_precision_accumulation():
    b = Builder(TWO)
    b.output("loss", (b.parameter("w", [1], [R], "bfloat16", fill=0) * b.input("g", [1], [R], "bfloat16")).sum())
    step = api.transform(b.build(), "backward,optimizer{kind=sgd lr=1},gradient-merge{steps=5 avg=false},dist-to-dense")
    assert api.run(step, feeds={"g": [[256.0], [1], [1], [1], [1]]})["w_fp32_master_0"] == -260


def test_dropout_under_recompute(tmp_path):
    b = Builder(TWO)
    with b.layer("drop", recompute=True):
        y = b.dropout(b.parameter("ones", [64], [S0], fill=1), 0.5)
        b.output("y", y)
        b.output("loss", y.sum())
    step = api.transform(b.build(), "backward,recompute,dist-to-dense")
    assert sum(op.name == "pd_op.dropout" for op in api.ops(step)) == 2
    api.export_paddle(step, tmp_path)
    for module in (step, api.load(tmp_path)):
        result = api.run(module, steps=2)
        np.testing.assert_array_equal(result["ones@GRAD"], result["y"])
        assert 0 < result["y"].mean() < 2 and (result["y"][0] != result["y"][1]).any()


@pytest.mark.parametrize("mesh", [None, FIRST])
def test_tied_weight_on_two_stages(mesh):
    b = Builder()
    tied = b.parameter("w", [1], mesh=mesh, fill=1)
    hidden = (b.input("x", [1], mesh=FIRST) * tied).reshard([R], SECOND)
    b.output("loss", (hidden + b.input("y", [1], mesh=SECOND) * tied).sum())
    step = api.transform(b.build(), "backward,optimizer{kind=sgd lr=1},pipeline{micro-batches=2},dist-to-dense")
    holders = [any(op.attr("parameter_name") == "w" for op in inside(program).ops) for program in programs_of(step)]
    assert holders == [True, mesh is None]
    # A run fails if the copies differ.
    assert api.run(step, feeds={"x": [[2.0], [2]], "y": [[3.0], [3]]})["w"] == 1 - 5


def test_crossing_sends():
    b = Builder()
    x, y = b.input("x", [2], mesh=FIRST), b.input("y", [2], mesh=SECOND)
    there, here = x.reshard([R], SECOND), y.reshard([R], FIRST)
    b.output("first", here - x)
    b.output("second", there * y)
    result = outputs(b, x=np.float32([1, 2]), y=np.float32([5, 7]))
    assert (result["first"].tolist(), result["second"].tolist()) == ([4, 5], [5, 14])


def test_receives_swapped():
    b = Builder()
    x = b.input("x", [2], mesh=FIRST) * b.parameter("w", [2], mesh=FIRST, fill=1)
    doubled, shifted = x * 2, x + 100
    b.output(
        "y",
        shifted.reshard([R], SECOND) - doubled.reshard([R], SECOND) * b.parameter("v", [2], mesh=SECOND, fill=1),
    )
    for passes in ("dist-to-dense", "pipeline{micro-batches=2},dist-to-dense"):
        result = api.run(api.transform(b.build(), passes), feeds={"x": [[1.0, 2], [3, 4]]})
        assert result["y"].tolist() == [[99, 98], [97, 96]]
