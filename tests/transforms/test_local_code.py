"""Code on a rank's own tiles and on sub-meshes, and its gradients."""

import numpy as np
import pytest

from pir_opt import api

SHUFFLED = """
#mesh = #dist.mesh<[a = 2, b = 2]>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<4x2xf32, #mesh, [shard(0), replicate]>
%0 = dist.dist_reshape(%w) : !dist.tensor<2x4xf32, #mesh, [shard(1), replicate]>
pir.shadow_output(%0) {output_name = "y"}
"""


def test_dist_reshape_reshapes_each_tile():
    module, w = api.parse(SHUFFLED), np.arange(8.0).reshape(4, 2)
    for program in (module, api.lower(module)):
        assert api.run(program, {"w": w})["y"].tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7]]]


@pytest.mark.parametrize("name", ["local_map", "local_layer", "expert_parallel"])
def test_gradients_match_finite_differences(name, shared):
    folder = shared / "cases" / name
    module, params = api.load(folder / "program.pir"), dict(np.load(folder / "params.npz"))
    feeds, rng = {"x": np.load(folder / "feeds.npz")["x"][:1]}, np.random.default_rng(0)
    loss = "out1" if name == "local_map" else "out"
    step = api.transform(module, api.Backward(loss=loss))
    api.check(step, api.lower(step), strict=True)
    gradients = api.run(api.lower(step), params, feeds)
    assert any(key.endswith("@GRAD") for key in gradients.outputs)
    for key, array in params.items():
        direction, gradient = rng.standard_normal(array.shape), gradients.outputs.get(f"{key}@GRAD", 0)
        ahead, behind = (
            api.run(module, params | {key: array + h * direction}, feeds)[loss].sum() for h in (1e-3, -1e-3)
        )
        # Paddle hands each rank the whole gradient of an average. Only a `grad_dist_attr` of partial(avg) undoes that.
        factor = 2 if key == "local_loss_0.w_0.dist" else 1
        assert factor * (ahead - behind) / 2e-3 == pytest.approx((gradient * direction).sum(), 0.02, 0.01), key


@pytest.mark.parametrize(
    "passes", ["zero{stage=1}", "gradient-merge{steps=2}", "propagate{reset=true}", "cse,canonicalize"]
)
@pytest.mark.parametrize("name", ["local_layer", "expert_parallel"])
def test_it_trains_under_other_passes(name, passes, shared):
    step = api.transform(api.load(shared / "cases" / name / "program.pir"), "backward{loss=out},optimizer{clip=1}")
    assert not api.check(step, api.transform(step, passes, "optimize-collectives,dist-to-dense")).not_made


def test_experts_get_their_pieces_without_traffic(shared):
    lowered = api.lower(api.load(shared / "cases/expert_parallel/program.pir"))
    assert not any(op.name in ("pir.exchange", "pd_op.send_v2") for op in lowered.walk())
