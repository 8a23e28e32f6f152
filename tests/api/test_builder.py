import numpy as np
import pytest

from pir_opt import api

ARRAY = np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)
EXPRESSIONS = [
    "2 - x / 4 + 3 * -x",
    "1 / (abs(x) + 1) ** 0.5",
    "x[1]",
    "x[-1, 1:3]",
    "x[..., ::2]",
    "x[:, None, ::-1, -2]",
    "x[None, ..., 3:1:-1, None]",
    "x.T.reshape(5, -1) @ x.transpose(0, 1, 2).reshape((12, 5))",
    "x.swapaxes(0, -1).sum(1, keepdims=True)",
    "x.mean((0, 2)) + x.max() - x.min(0).prod(-1)",
    "x.argmax(-1) + x.argmax()",
    "((x > 0) & ~(x >= 1) | (x == x[0])).any(0)",
    "(x * 3).astype('int32').astype(np.float32)",
    "np.arange(5, dtype=np.float32) * x",
    "(x > 0).mean() + (x > 0) * 2 + 2**x",
    "x.argmax(0) / 2 + x.argmax(0) * np.float32(0.5) + (x.argmax(0) < 0.5) + x.argmax(0).mean()",
    "x.sum(()) + x[np.int64(1)] * len(x)",
    "x[x.argmax(0)[:, :1]]",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_sharded_tensor_reads_like_numpy(expression):
    b = api.Builder({"a": 2, "b": 2})
    b.output("y", eval(expression, {"np": np, "x": b.input("x", ARRAY.shape, ["shard(0)", api.Shard(-1)])}))
    actual = api.run(api.lower(b.build()), feeds={"x": ARRAY[None]})["y"][0]
    expected = eval(expression, {"np": np, "x": ARRAY})
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


def test_dims_mapping_both_ways():
    mesh = api.Mesh.of({"dp": 2, "mp": 2, "sp": 2})
    dist = api.TensorDistAttr.from_dims_mapping(mesh, [-1, 2, 0], {1: "max"})
    assert dist.placements == (api.Shard(2), api.Partial("max"), api.Shard(1))
    assert (dist.dims_mapping(3), dist.partial_status) == ([-1, 2, 0], {1: "max"})


def test_a_distributed_type_has_a_global_and_a_local_shape():
    type_ = api.Builder({"dp": 2}).input("x", [5, 3], [api.Shard(0)]).value.type
    assert (type_.global_shape, type_.local_shape(0), type_.local_shape(1)) == ((5, 3), (3, 3), (2, 3))
