"""Open axes, reshapes that move nothing, and the rules that unknown ops bring."""

import itertools
import math
import random

import numpy as np
import pytest

from pir_opt import api
from pir_opt.dialects.dist.tiles import as_slices, tile

MESH = {"a": 2, "b": 2}
SHAPES = [(16,), (2, 8), (4, 4), (8, 2), (2, 2, 4), (2, 4, 2)]


def elements(shape, placements, mesh):
    flat = np.arange(math.prod(shape)).reshape(shape)
    dist = api.TensorDistAttr(mesh, placements)
    return [flat[as_slices(tile(shape, dist, rank))].ravel().tolist() for rank in mesh.ranks]


def test_a_reshape_moves_data_only_if_some_rank_lacks_its_elements():
    mesh, free = api.Mesh.of(MESH), 0
    for old, new in itertools.permutations(SHAPES, 2):
        for dims in itertools.product(itertools.product(range(len(old)), range(len(new))), repeat=2):
            before, after = (tuple(map(api.Shard, side)) for side in zip(*dims))
            held = elements(old, before, mesh)
            if held != elements(new, after, mesh) or not all(held):
                continue
            b = api.Builder(MESH)
            b.output("y", b.reshard(b.input("x", old, before).reshape(new), after))
            module = b.build()
            lowered = api.lower(module)
            assert not any(op.definition.communicates for op in api.ops(lowered)), (old, before, new, after)
            assert api.check(module, lowered, prove=True).proved
            free += 1
    assert free > 40


def test_the_proof_refuses_a_reshape_that_keeps_other_elements():
    b = api.Builder(MESH)
    b.output("y", b.input("x", [2, 8], [api.Shard(0), api.Shard(1)]).reshape([16]))
    module = b.build()
    text = api.to_text(api.lower(module))
    swapped = text.replace("2x8xf32, #mesh, [shard(0), shard(1)]", "2x8xf32, #mesh, [shard(1), shard(0)]")
    assert swapped != text
    with pytest.raises(api.PirError, match="not proved"):
        api.check(module, api.parse(swapped), prove=True)


@pytest.mark.parametrize("seed", range(25))
def test_open_axes_are_closed_and_the_others_kept(seed):
    draw = random.Random(seed)
    given = {}

    def placements(name=None):
        given[name] = [draw.choice([api.Open(), api.Open(), api.Replicate(), api.Shard(0), api.Shard(1)]) for _ in MESH]
        return given[name]

    b = api.Builder(MESH)
    x = b.input("x", [8, 8], placements("x"))
    for number in range(2):
        x = b.reshard(b.tanh(x @ b.parameter(f"w{number}", [8, 8], placements(f"w{number}"))), placements())
    b.output("loss", x.mean())
    step = api.transform(b.build(), api.Backward(), api.Optimizer())
    placed = api.transform(step, api.Propagate())
    assert "?" not in api.to_text(placed)
    for op in api.ops(placed):
        if op.definition.declares and (name := op.attr(op.definition.declares)) in given:
            found = api.spec_of(op.results[0]).dist.placements
            assert all(wanted in (api.Open(), own) for wanted, own in zip(given[name], found))
    assert api.check(step, api.lower(step), prove=True).proved


def test_the_proof_names_an_unknown_ops_rule_and_compares_its_attributes():
    module = api.parse("""
        #m = #dist.mesh<[mp = 2]>
        !x = !dist.tensor<4x8xf32, #m, [shard(1)]>
        %x = pd_op.data() {name = "x"} : !x
        %0 = "mine.row_sum"(%x) {power = 2, sharding_rule = "ak->a"} : (!x) -> tensor<4xf32>
        pir.shadow_output(%0) {output_name = "y"}
    """)
    lowered = api.lower(module)
    assert api.check(module, lowered, prove=True).proved.endswith("it trusts the sharding rule of mine.row_sum")
    with pytest.raises(api.PirError, match="not proved"):
        api.check(module, api.parse(api.to_text(lowered).replace("power = 2", "power = 3")), prove=True)


def test_a_parallel_cross_entropy_is_proved_and_so_is_its_export(tmp_path):
    b = api.Builder({"mp": 2})
    logits = b.input("x", [4, 6]) @ b.parameter("w", [6, 8], [api.Shard(1)])
    b.output("loss", b.c_softmax_with_cross_entropy(logits, b.input("k", [4, 1], dtype="int64"))[1].mean())
    step = api.transform(b.build(), api.Backward(), api.Optimizer())
    api.export_paddle(api.lower(step), tmp_path / "ranks")
    for lowered in api.lower(step), api.load(tmp_path / "ranks"):
        assert "c_softmax_with_cross_entropy(" in api.to_text(lowered)
        assert api.check(step, lowered, prove=True).proved
        assert not api.check(step, lowered).not_made
