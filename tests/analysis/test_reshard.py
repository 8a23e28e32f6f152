import csv
import itertools
import random

import numpy as np
import pytest
from drawing import for_random
from reshard_peers import largest_buffer, lowered_reshard

from pir_opt import api
from pir_opt.analysis.sharding.reshard_plan import plan_reshard, reshard_bytes
from pir_opt.api import Mesh, Partial, Replicate, Shard, Spec, TensorDistAttr
from pir_opt.runtime.backends.simulator import simulate
from pir_opt.runtime.inputs import Inputs


@pytest.mark.sweep
def test_every_row_is_right_and_moves_no_more_than_the_peers(shared):
    array, ours, bounds = np.random.default_rng(0).standard_normal((1, 64, 64, 64), np.float32), 0, 0
    for row in csv.DictReader((shared / "reshard_peers.csv").open()):
        module = lowered_reshard(row)
        np.testing.assert_allclose(
            simulate(module, Inputs({}, {"x": array}, noisy_partials=True))["y"], array, atol=1e-4
        )
        received = api.report(module).recv_bytes
        assert received <= min(float(size) for name, size in row.items() if name.endswith("_bytes") and size), row
        if row["lower_bound"]:
            ours, bounds = ours + received, bounds + float(row["lower_bound"])
            assert largest_buffer(module) <= 1, row
    assert ours <= 1.02 * bounds


def random_layout(rng, ndim, kinds, ranks):
    shape = rng.choice([[2], [3], [5], [2, 2], [2, 3], [3, 2], [1, 2], [2, 2, 2], [2, 1, 3]])
    mesh = Mesh.unnamed(shape, ranks(int(np.prod(shape))))
    return mesh, lambda: [
        rng.choice([Replicate(), *map(Shard, range(ndim)), Partial(rng.choice(kinds))]) for _ in shape
    ]


@for_random(200)
def test_any_placements_to_any_others(rng, tmp_path):
    seed = rng.randrange(600)
    shape = [rng.choice([1, 2, 3, 5, 6, 7, 12]) for _ in range(rng.randint(0, 3))]
    dtype, kinds = rng.choice(
        [("float64", ["sum", "avg", "max", "min", "prod"]), ("bool", ["any", "all"]), ("int64", ["sum", "max"])]
    )
    mesh, placements = random_layout(rng, len(shape), kinds, range)
    b = api.Builder(mesh)
    x = b.input("x", shape, placements(), dtype)
    if seed % 2:
        mesh, placements = random_layout(rng, len(shape), kinds, lambda count: rng.sample(range(12), count))
    target = TensorDistAttr(mesh, tuple(placements()))
    b.output("y", x.reshard(target.placements, mesh))
    array = np.random.default_rng(seed).integers(-1, 9, [1, *shape]).astype(dtype)
    lowered = api.lower(b.build())
    if seed % 3 == 0:
        api.export_paddle(lowered, tmp_path)
        lowered = api.load(tmp_path)
    np.testing.assert_allclose(simulate(lowered, Inputs({}, {"x": array}, noisy_partials=True))["y"], array, atol=1e-9)


def test_a_byte_crosses_between_meshes_once():
    b, far = api.Builder({"a": 4}), Mesh.of({"a": 4}, range(4, 8))
    b.output("y", b.input("x", [8, 8], [Replicate()]).reshard([Replicate()], far))
    receiving = api.report(b.build()).classes[1]
    assert 4 * receiving.by_axis["stages"]["bytes"] == 8 * 8 * 4


def test_the_search_finishes_on_1024_ranks():
    rng, mesh = random.Random(0), Mesh.of({"a": 4, "b": 8, "c": 4, "d": 8})
    options = [Replicate(), Partial(), *map(Shard, range(4))]
    for _ in range(40):
        src, dst = (
            Spec((1024,) * 4, "float32", TensorDistAttr(mesh, tuple(rng.choices(options, k=4)))) for _ in range(2)
        )
        assert plan_reshard(src, dst).steps[-1].result is dst


def test_no_detour_beats_the_plan_on_three_axes():
    mesh, spec = Mesh.unnamed([2, 2, 2], range(8)), Spec((64, 64, 64), "float32")
    states = list(itertools.product([Replicate(), Shard(0), Shard(1), Shard(2), Partial()], repeat=3))
    layouts = [TensorDistAttr(mesh, state) for state in states]
    targets = [layout for layout in layouts if not layout.partial_status]
    for source, target in zip(random.Random(0).choices(layouts, k=12), random.Random(1).choices(targets, k=12)):
        detours = (reshard_bytes(spec, source, via) + reshard_bytes(spec, via, target) for via in layouts)
        assert reshard_bytes(spec, source, target) == min(detours)
