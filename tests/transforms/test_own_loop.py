"""The passes that cut a program at its outputs change no number."""

import numpy as np
import pytest
from comparing import assert_same_numbers, inputs_for

from pir_opt import api
from pir_opt.api import Replicate, Shard


def forward(with_loss=False):
    b = api.Builder({"tp": 2})
    x = b.input("x", [4, 8], [Replicate()], stop_gradient=False)
    y = b.tanh(x @ b.parameter("w", [8, 6], [Shard(1)]))
    if with_loss:
        b.output("loss", (y * b.input("y@GRAD", [4, 6])).sum())
    else:
        b.output("y", y)
    return b.build()


def test_a_seed_is_the_gradient_of_a_loss_that_it_weighs():
    seeded = api.transform(forward(), api.Backward(seeded=True))
    params, feeds = inputs_for(seeded, 1)
    got = api.run(seeded, params, feeds)
    expected = api.run(api.transform(forward(with_loss=True), api.Backward()), params, feeds)
    for name in "w@GRAD", "x@GRAD":
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("pipeline", ["own-rows,dist-to-dense", "own-rows,cut-at-outputs", "check-finite"])
def test_the_numbers_stay(pipeline):
    seeded = api.transform(forward(), api.Backward(seeded=True))
    assert_same_numbers(seeded, api.transform(seeded, pipeline))
