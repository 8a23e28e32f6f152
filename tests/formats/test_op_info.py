"""A quick part of `benchmarks/op_info.py`, and edges that PyTorch's own samples do not reach."""

import numpy as np
import pytest

from pir_opt import api

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
op_info = pytest.importorskip("op_info")
F = torch.nn.functional

OPS = [
    *("acos", "atan2", "clamp", "div.floor_rounding", "remainder", "sinc", "xlogy", "std_mean", "argmin", "relu"),
    *("max.reduction_with_dim", "scatter_reduce.amax", "relu6", "hardswish", "celu", "binary_cross_entropy"),
    *("nll_loss", "max_unpool2d", "adaptive_max_pool1d"),
]


def test_pytorchs_own_samples_hold():
    infos = {op_info.name_of(info).removeprefix("nn.functional."): info for info in op_info.infos.op_db}
    samples = [sample for name in OPS for sample in op_info.samples_of(infos[name], 1)]
    assert len(samples) > 2 * len(OPS)
    assert {sample.label: lines for sample, lines in op_info.compare(samples).items()} == {}


class Applied(torch.nn.Module):
    def __init__(self, functions, values):
        super().__init__()
        self.functions, self.weights = functions, torch.nn.ParameterList(x.clone() for x in values)

    def forward(self):
        results = {f"y{i}": function(x) for i, (function, x) in enumerate(zip(self.functions, self.weights))}
        return results | {"total": sum(y.float().sum() for y in results.values())}


IMAGE = [[[[1.0, 2.0, 4.0, 8.0], [3.0, 9.0, 5.0, 7.0], [6.0, 0.5, 2.5, 1.5]]]]
EDGES = [
    (lambda x: F.grid_sample(torch.tensor(IMAGE), x, "bilinear", "border", True), [[[[1.0, 0.3]]]], torch.float32),
    (lambda x: F.interpolate(x, size=1, mode="bilinear"), IMAGE, torch.float32),
    (lambda x: F.interpolate(x, scale_factor=(1.2, 0.3), mode="bilinear"), IMAGE, torch.float32),
    (lambda x: F.interpolate(x, scale_factor=(2.2, 1.2)), IMAGE, torch.float32),
    (lambda x: x / 2e5, [3e4, -7.0], torch.half),
    (lambda x: x * 2e5, [1e-3, 0.0], torch.half),
    (lambda x: x * torch.tensor(1e-9) + x / torch.tensor(1e6), [6e4, 500.0], torch.half),
    (torch.var, [40.0, -40.0] * 50, torch.half),
    (lambda x: x.std(1), [[0.1] * 7, [0.7] * 7], torch.float32),
    (lambda x: torch.fmod(x, 7) + x % -3, [1e20, -2500.0], torch.bfloat16),
    (lambda x: torch.div(x, 0.25, rounding_mode="trunc") + x, [3e25, -0.3], torch.float32),
    (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.tensor([1.0, 0.0, 0.0])), [30.0, 30.0, -120.0], torch.float32),
]


def test_edges_hold():
    model = Applied([edge[0] for edge in EDGES], [torch.tensor(values, dtype=dtype) for _, values, dtype in EDGES])
    module, weights = api.from_torch(model, {})
    expected = model()
    expected.pop("total").backward()
    expected |= {f"{name}@GRAD": weight.grad for name, weight in model.named_parameters()}
    for back_end, run in op_info.back_ends(api.transform(module, api.Backward(loss="total"))).items():
        outputs = run(weights, {})
        for name, wanted in expected.items():
            ours = outputs[name][0].astype(np.float64)
            np.testing.assert_allclose(ours, wanted.detach().double(), 1e-2, err_msg=f"{name} in {back_end}")


def test_dropouts_gradient_has_its_mask():
    module, weights = api.from_torch(Applied([torch.nn.Dropout(0.2)], [torch.ones(5000)]), {})
    for run in op_info.back_ends(api.transform(module, api.Backward(loss="total"))).values():
        outputs = run(weights, {})
        np.testing.assert_array_equal(outputs["y0"], outputs["weights.0@GRAD"])
        assert set(np.unique(outputs["y0"])) == {0, 1.25} and outputs["y0"].mean() == pytest.approx(1, abs=0.03)
