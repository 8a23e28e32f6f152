"""The ways from Paddle and back, against the real thing."""

import os
import sys

import numpy as np
import pytest
from commands import ROOT, pir
from corpus import case_named, over_cases

from pir_opt import api
from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.formats.paddle.versions import paddle_attrs

paddle = pytest.importorskip("paddle") if not os.environ.get("CI") else __import__("paddle")

ENCODER_PLAN = """
[mesh]
dp = 2
mp = 2
[tensors]
"x" = ["shard(0)", "replicate"]
"self_attn.[qkv]_proj.weight" = ["replicate", "shard(1)"]
"self_attn.out_proj.weight" = ["replicate", "shard(0)"]
"linear1.weight" = ["replicate", "shard(1)"]
"linear2.weight" = ["replicate", "shard(0)"]
"""


def loaded_by_paddle(path):
    """Each op's name and job."""
    with paddle.pir_utils.IrGuard():
        program = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(str(path), program)
    return [(op.name(), op.attrs().get("job")) for op in program.global_block().ops]


@pytest.mark.sweep(6)
@over_cases("forward.pir")
def test_paddle_loads_every_rank(case, tmp_path):
    source = case.load() if case.has("train.pir") else api.transform(case.load("forward.pir"), *case.training())
    api.export_paddle(api.transform(source, api.OptimizeCollectives(), api.DistToDense()), tmp_path)
    files = [path for path in tmp_path.glob("rank*.json") if "groups" not in path.name]
    assert len(files) == 2 * np.prod(case.about["grid"])
    for path in files:
        names = [name for name, _ in loaded_by_paddle(path)]
        assert all(name.startswith(("pd_op.", "builtin.")) for name in names)
        assert names or "startup" in path.name


def test_paddle_loads_a_pipeline_with_all_the_training_passes(tmp_path):
    case = case_named("gpt_dropout_recompute")
    passes = "split-stages{stages=2},backward,optimizer{kind=momentum clip=1},master-weights{dtype=f16}"
    passes += ",recompute,zero{stage=3}"
    api.export_paddle(
        api.transform(case.load("forward.pir"), passes, "pipeline{schedule=zero-bubble micro-batches=2},dist-to-dense"),
        tmp_path,
    )
    assert loaded_by_paddle(tmp_path / "rank0.startup.json")
    assert {"backward_w", "send_forward"} <= {job for _, job in loaded_by_paddle(tmp_path / "rank0.json")}


@pytest.mark.parametrize("name", ["encoder_layer", "resnet18", "while_if"])
@pytest.mark.parametrize("suffix", [".json", ".pir"])
def test_paddle_loads_the_zoo_after_a_round_trip(shared, name, suffix, tmp_path):
    pir("opt", shared / "zoo" / f"{name}{suffix}", "-o", tmp_path / "between.mlir")
    pir("opt", tmp_path / "between.mlir", "--emit", "paddle", "-o", tmp_path / "out.json")
    ours, theirs = (loaded_by_paddle(path) for path in (tmp_path / "out.json", shared / "zoo" / f"{name}.json"))
    # The zoo's text names its outputs with shadow_output, and its JSON with fetch.
    names = [[op.replace("builtin.shadow_output", "pd_op.fetch") for op, _ in p] for p in (ours, theirs)]
    assert names[0] == names[1]


def encoder():
    paddle.seed(0)
    layer = paddle.nn.TransformerEncoderLayer(16, 4, 32)
    layer.eval()
    x = np.random.default_rng(0).standard_normal((4, 6, 16), np.float32)
    return layer, x, layer(paddle.to_tensor(x)).numpy()


def test_a_sharded_encoder_layer_matches_paddle(tmp_path):
    layer, x, expected = encoder()
    module, weights = api.from_paddle(layer, {"x": [4, 6, 16]})
    (tmp_path / "plan.toml").write_text(ENCODER_PLAN)
    result = api.run(
        api.transform(module, api.ShardByPlan(plan=tmp_path / "plan.toml"), api.DistToDense()),
        weights,
        {"x": x[None]},
    )
    np.testing.assert_allclose(result["out"][0], expected, 1e-4, 1e-5)
    assert max(result.parameter_bytes.values()) < 0.6 * sum(array.nbytes for array in weights.values())
    np.testing.assert_array_equal(layer(paddle.to_tensor(x)).numpy(), expected)


def test_a_layer_with_its_loss_trains_as_in_paddle():
    class Classifier(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.head = (
                paddle.nn.Embedding(11, 8),
                paddle.nn.LayerNorm(8),
                paddle.nn.Linear(8, 5),
            )

        def forward(self, ids, labels):
            hidden = self.norm(self.table(ids).mean(1))
            return paddle.nn.functional.cross_entropy(self.head(hidden + hidden.detach()), labels)

    layer, rng = Classifier(), np.random.default_rng(0)
    feeds = {"ids": rng.integers(11, size=(1, 6, 3)), "labels": rng.integers(5, size=(1, 6, 1))}
    module, weights = api.from_paddle(layer, {"ids": ([6, 3], "int64"), "labels": ([6, 1], "int64")})
    result = api.run(api.transform(module, api.Backward()), weights, feeds)
    layer(*(paddle.to_tensor(array[0]) for array in feeds.values())).backward()
    for key, weight in layer.named_parameters():
        np.testing.assert_allclose(result[f"{key}@GRAD"][0], weight.grad.numpy(), 1e-4, 1e-6)


def test_a_program_comes_with_the_weights_in_its_scope():
    x = np.ones((2, 3), np.float32)
    with paddle.pir_utils.IrGuard():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            y = paddle.tanh(paddle.nn.Linear(3, 4)(paddle.static.data("x", [2, 3])))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        module, weights = api.from_paddle(main)
        (expected,) = executor.run(main, {"x": x}, [y])
    np.testing.assert_allclose(api.run(module, weights, {"x": x[None]})["out"][0], expected, 1e-5)


def test_a_saved_model_gets_its_batch_size_on_the_command_line(tmp_path):
    layer, x, expected = encoder()
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([None, 6, 16], name="x")])
    (tmp_path / "plan.toml").write_text('[mesh]\ndp = 2\n[tensors]\nx = ["shard(0)"]\n')
    np.savez(tmp_path / "feeds.npz", x=x[None])
    pir(
        "opt",
        tmp_path / "model.json",
        "--set-shapes=batch=4",
        f"--shard=plan={tmp_path}/plan.toml",
        "--dist-to-dense",
        "-o",
        tmp_path / "dense.mlir",
    )
    for program in ("model.json", "dense.mlir"):
        pir(
            "run",
            tmp_path / program,
            "--params",
            tmp_path / "model.pdiparams",
            "--feeds",
            tmp_path / "feeds.npz",
            "-o",
            tmp_path / "out.npz",
        )
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["fetch_name_0"][0], expected, 1e-4, 1e-5)


def test_inputs_are_bound_by_name_and_loose_tensors_come_along():
    class Shifted(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.extras = {"step": paddle.to_tensor([100.0])}

        def forward(self, x, scale=None, bias=None):
            return (x if scale is None else x * scale) - bias + self.extras["step"]

    module, weights = api.from_paddle(Shifted(), {"bias": [1], "x": [1]})
    assert api.run(module, weights, {"x": [[5.0]], "bias": [[2.0]]})["out"] == 103


def test_paddle_runs_a_built_model_with_its_startup(tmp_path):
    b = api.Builder()
    y = b.input("x", [3]) * b.parameter("w", [2, 3], fill=2) + 0 * b.parameter("drawn", [3])
    b.output("loss", b.where(b.input("x2", [3]) > 0, y, -1.0).sum())
    step = api.transform(b.build(), api.Backward(), api.Optimizer(kind="momentum", lr=0.1), api.DistToDense())
    api.export_paddle(step, tmp_path)
    feeds = {"x": np.float32([1, 2, 3]), "x2": np.float32([1, -1, 1])}
    with paddle.pir_utils.IrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        executor, programs = paddle.static.Executor(paddle.CPUPlace()), [paddle.static.Program() for _ in range(2)]
        for program, name in zip(programs, ("rank0.startup.json", "rank0.json")):
            paddle.base.core.deserialize_pir_program(str(tmp_path / name), program)
            executor.run(program, feeds if name == "rank0.json" else {})
        trained = np.array(paddle.static.global_scope().find_var("w").get_tensor())
    np.testing.assert_allclose(trained, api.run(step, feeds={name: x[None] for name, x in feeds.items()})["w"], 1e-6)


def regularized():
    attrs = [
        paddle.ParamAttr(learning_rate=0.25, regularizer=paddle.regularizer.L2Decay(0.5)),
        paddle.ParamAttr(need_clip=False, regularizer=paddle.regularizer.L1Decay(0.1)),
    ]

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.out = paddle.nn.Embedding(6, 4, weight_attr=attrs[0]), paddle.nn.Linear(4, 3, attrs[1])

        def forward(self, ids):
            return (self.out(self.table(ids)) - 2).square().mean()

    paddle.seed(0)
    return Model()


@pytest.mark.parametrize("kind", ["SGD", "Momentum", "AdamW"])
def test_a_param_attr_trains_as_in_paddle(kind):
    model, ids = regularized(), np.array([[0, 3, 5], [1, 3, 3]])
    module, weights = api.from_paddle(model, {"ids": ([3], "int64")})
    step = api.transform(module, api.Backward(), api.Optimizer(kind=kind, lr=0.1, clip=0.2))
    result = api.run(step, weights, {"ids": ids})
    clip = paddle.nn.ClipGradByGlobalNorm(0.2)
    optimizer = getattr(paddle.optimizer, kind)(0.1, parameters=model.parameters(), grad_clip=clip)
    for batch in ids:
        model(paddle.to_tensor(batch)).backward()
        optimizer.step()
        optimizer.clear_grad()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(result[name], tensor.numpy(), 1e-4, 1e-6, err_msg=name)


def marked():
    dist = paddle.distributed
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"])

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = paddle.nn.Linear(4, 6), paddle.nn.Linear(6, 4)
            self.up.weight = dist.shard_tensor(self.up.weight, mesh, [dist.Replicate(), dist.Shard(1)])

        def forward(self, x):
            x = dist.shard_tensor(x, mesh, [dist.Shard(0), dist.Replicate()])
            return self.down(dist.fleet.utils.recompute(self.up, x).tanh()).mean()

    return Model()


def test_a_layer_keeps_its_placements_and_recompute_marks():
    with pytest.warns(api.PirWarning, match="only a part of up.weight"):
        module, weights = api.from_paddle(marked(), {"x": [8, 4]})
    assert sorted(weights) == ["down.bias", "down.weight", "up.bias"]
    weight = next(op for op in api.ops(module) if op.attr("parameter_name") == "up.weight")
    dist = api.spec_of(weight.results[0]).dist
    assert (dist.mesh.names, dist.placements) == (("dp", "mp"), (api.Replicate(), api.Shard(1)))
    assert [op.name for op in api.ops(module) if op.attr("fwd_recompute_id") is not None] == [
        "pd_op.matmul",
        "pd_op.add",
    ]
    step = api.transform(module, api.Backward(), api.Recompute())
    assert not api.check(step, api.lower(step)).not_made


def test_a_lazy_layer_has_no_weights():
    with paddle.LazyGuard():
        model = marked()
    module, weights = api.from_paddle(model, {"x": [8, 4]})
    assert weights == {} and sum(op.name == "pir.parameter" for op in api.ops(module)) == 4


def test_attribute_types_are_paddles():
    sys.path.append(str(ROOT / "docs"))
    import generate_paddle_attributes as generator

    assert generator.TARGET.read_text() == generator.generate()
    assert generator.PORTS.read_text() == generator.generate_ports()
    for definition in known_definitions():
        for name, theirs in paddle_attrs(definition).items():
            ours = definition.attrs.get(name)
            assert not ours or ours.kind in (theirs.kind, "scalar", "int_array"), (definition.name, name)


def run_by_paddle(path, **feeds):
    with paddle.pir_utils.IrGuard():
        program = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(str(path), program)
        fetched = program.global_block().ops[-1].operand_source(0)
        return paddle.static.Executor(paddle.CPUPlace()).run(program, feeds, [fetched])[0]


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("leaky_relu", "negative_slope = 2", [-4, 3]),
        ("leaky_relu", "", [-0.04, 3]),
        ("hardtanh", "t_min = -1, t_max = 1", [-1, 1]),
        ("cumprod", "dim = 0", [-2, -6]),
    ],
)
def test_an_op_that_only_paddle_knows_gets_paddles_attribute_types(op, attributes, expected, tmp_path):
    text = '%x = pd_op.data() {name = "x"} : tensor<2xf32>\n'
    text += f'%y = "pd_op.{op}"(%x) {{{attributes}}} : (tensor<2xf32>) -> tensor<2xf32>\n'
    (tmp_path / "p.mlir").write_text(text + 'pir.shadow_output(%y) {output_name = "y"}')
    pir("opt", tmp_path / "p.mlir", "--emit", "paddle", "-o", tmp_path / "p.json")
    np.testing.assert_allclose(run_by_paddle(tmp_path / "p.json", x=np.float32([-2, 3])), expected, 1e-6)


def test_older_json_is_upgraded(tmp_path):
    text = """
    %x = pd_op.data() {name = "x"} : tensor<2xf32>
    %0 = "pd_op.leaky_relu"(%x) {negative_slope = 0.5} : (tensor<2xf32>) -> tensor<2xf32>
    %1 = "pd_op.repeat_interleave"(%0) {repeats = 2, axis = 0} : (tensor<2xf32>) -> tensor<4xf32>
    pir.shadow_output(%1) {output_name = "y"}
    """
    (tmp_path / "p.mlir").write_text(text)
    pir("opt", tmp_path / "p.mlir", "--emit", "paddle", "-o", tmp_path / "new.json")
    old = (tmp_path / "new.json").read_text().replace('"version":4', '"version":1').replace("a_f64", "a_f32")
    added = ',{"AT":{"#":"0.a_i64","D":-1},"N":"output_size"}'
    assert added in old
    (tmp_path / "old.json").write_text(old.replace(added, ""))
    pir("opt", tmp_path / "old.json", "--emit", "paddle", "-o", tmp_path / "upgraded.json")
    for name in ("old.json", "upgraded.json"):
        assert run_by_paddle(tmp_path / name, x=np.float32([-2, 3])).tolist() == [-1, -1, 3, 3]


def test_shard_layer_places_every_weight():
    dist = paddle.distributed

    def by_columns(name, layer, mesh):
        if isinstance(layer, paddle.nn.Linear):
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(1)])

    with paddle.LazyGuard():
        model = dist.shard_layer(paddle.nn.Sequential(paddle.nn.Linear(4, 6)), dist.ProcessMesh([0, 1]), by_columns)
    module, _ = api.from_paddle(model, {"x": [2, 4]})
    found = {
        op.attr("parameter_name"): api.spec_of(op.results[0]).dist
        for op in api.ops(module)
        if op.name == "pir.parameter"
    }
    assert {name: dist.placements for name, dist in found.items()} == {
        "0.weight": (api.Shard(1),),
        "0.bias": (api.Replicate(),),
    }
    assert not api.check(module, api.lower(module)).not_made
