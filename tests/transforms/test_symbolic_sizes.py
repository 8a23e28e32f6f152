"""A program with symbols is lowered, proved and written once, and gives the right numbers for every size."""

import itertools
import random
import subprocess
import sys

import numpy as np
import pytest

from pir_opt import api
from pir_opt.core.sizes import (
    Symbol,
    Undecided,
    bounds,
    larger,
    read_size,
    size_of,
    sliced_range,
    smaller,
    substituted,
    text_of,
)

SYMBOLS = Symbol("a", 1, 7), Symbol("b", 2, 6)


def drawn_formula(draw, depth):
    """A function that works on numbers and on sizes alike."""
    if not depth:
        number = draw.randint(-3, 5)
        return draw.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    x, y = drawn_formula(draw, depth - 1), drawn_formula(draw, draw.randrange(depth))
    divisor = draw.randint(2, 4)
    return draw.choice(
        [
            lambda *s: x(*s) + y(*s),
            lambda *s: x(*s) - y(*s),
            lambda *s: x(*s) * y(*s),
            lambda *s: x(*s) // divisor,
            lambda *s: x(*s) % divisor,
            lambda *s: x(*s) // s[1],
            lambda *s: smaller(x(*s), y(*s)),
            lambda *s: larger(x(*s), y(*s)),
            lambda *s: sliced_range(s[0] * s[1], slice(-divisor, None, 2))[1] + x(*s),
        ]
    )


def test_sizes_agree_with_integers_and_stay_within_their_bounds():
    draw = random.Random(0)
    for _ in range(300):
        formula = drawn_formula(draw, 3)
        size = formula(*map(size_of, SYMBOLS))
        assert read_size(text_of(size, Symbol.declaration)) == size
        least, most = bounds(size)
        for values in itertools.product(range(1, 8), range(2, 7)):
            assert least <= substituted(size, dict(zip(SYMBOLS, values))) == formula(*values) <= most


def test_what_depends_on_the_value_is_never_answered():
    a = size_of(Symbol("a", 1, 7, example=5))
    assert a < 8 and 2 * a > a
    for question in lambda: a < 6, lambda: range(a), lambda: bool(a - 1), lambda: 1 / a, lambda: a * 0.5:
        with pytest.raises(Undecided):
            question()


MLP = """
#m = #dist.mesh<[dp = 2, mp = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<?x?x4xf32, #m, [shard(0), PLACEMENT]>
%t = pd_op.data() {name = "t"} : tensor<?x6xf32>
%w = pir.parameter() {parameter_name = "w"} : !dist.tensor<4x6xf32, #m, [replicate, shard(1)]>
%y = pd_op.matmul(%x, %w) : tensor<?x?x6xf32>
%one = pd_op.full_int_array() {value = [1]} : tensor<1xi64>
%pooled = pd_op.mean(%y, %one) : tensor<?x6xf32>
%error = pd_op.subtract(%pooled, %t) : tensor<?x6xf32>
%square = pd_op.square(%error) : tensor<?x6xf32>
%all = pd_op.full_int_array() {value = []} : tensor<0xi64>
%loss = pd_op.mean(%square, %all) : tensor<f32>
pir.shadow_output(%loss) {output_name = "loss"}
"""


def arrays(rows, length):
    numbers = np.random.default_rng(rows)
    feeds = {"x": numbers.normal(size=(2, rows, length, 4)), "t": numbers.normal(size=(2, rows, 6))}
    return {"w": numbers.normal(size=(4, 6))}, feeds


def trained(placement):
    return api.transform(api.parse(MLP.replace("PLACEMENT", placement)), "backward,optimizer{kind=sgd lr=0.1}")


@pytest.mark.parametrize("placement", ["replicate", "shard(1)", "shard(2)"])
def test_one_lowering_is_proved_and_runs_at_any_size(placement):
    step = api.parse(api.to_text(trained(placement)))
    lowered = api.parse(api.to_text(api.lower(step)))
    assert api.check(step, lowered, prove=True).proved
    for sizes in (2, 2), (6, 10):
        got, expected = api.run(lowered, *arrays(*sizes)), api.run(step, *arrays(*sizes))
        np.testing.assert_allclose(got.outputs["loss"], expected.outputs["loss"], rtol=1e-5)
        np.testing.assert_allclose(got.parameters["w"], expected.parameters["w"], rtol=1e-4)


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_the_frameworks_get_a_program_that_reads_its_sizes(backend, tmp_path):
    pytest.importorskip(backend)
    text = MLP.replace("PLACEMENT", "shard(2)").replace("dp = 2", "dp = 1")
    step = api.transform(api.parse(text), "backward,optimizer{kind=sgd lr=0.1}")
    getattr(api, f"export_{backend}")(api.lower(step), tmp_path / "out")
    params, feeds = arrays(3, 5)
    np.savez(tmp_path / "p.npz", **params)
    np.savez(tmp_path / "f.npz", **feeds)
    launcher = {"torch": ["torch.distributed.run", "--standalone"], "paddle": ["paddle.distributed.launch"]}[backend]
    command = [sys.executable, "-m", *launcher, "--nproc_per_node", "2", "out/train.py"]
    subprocess.run([*command, "--params", "p.npz", "--feeds", "f.npz", "-o", "o.npz"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["w"], api.run(step, params, feeds).parameters["w"], 1e-4)


def test_a_size_that_the_lowering_cannot_take_is_refused():
    lowered = api.lower(trained("replicate"))
    with pytest.raises(api.PirError, match="dimension 0 of 'x' is 3, but the program needs 2 \\* n0"):
        api.run(lowered, *arrays(3, 4))


def test_the_proof_refuses_what_is_right_for_only_one_size():
    source = api.parse(
        """
        #m = #dist.mesh<[dp = 2]>
        %x = pd_op.data() {name = "x"} : !dist.tensor<?x4xf32, #m, [replicate]>
        %r = dist.reshard(%x) : !dist.tensor<?x4xf32, #m, [shard(0)]>
        pir.shadow_output(%r) {output_name = "y"}
        """
    )
    text = api.to_text(api.lower(source))
    assert 'size = "2 * n0"' in text
    with pytest.raises(api.PirError):
        api.check(source, api.parse(text.replace('size = "2 * n0"', "size = 2")), prove=True)


def test_a_model_is_imported_with_symbols_unless_its_code_needs_more_than_bounds():
    torch = pytest.importorskip("torch")

    class Scaled(torch.nn.Module):
        def forward(self, x):
            if self.is_picky and x.shape[1] % 2:
                return x
            return x[:, 1:].flip(1) * x.shape[1] ** -0.5

    model, options = Scaled(), {"dynamic": {"x": {1: "length"}}}
    model.is_picky = False
    module, _ = api.from_torch(model, {"x": torch.ones(2, 4)}, **options)
    x = torch.randn(2, 7)
    np.testing.assert_allclose(api.run(module, {}, {"x": x.numpy()[None]}).outputs["out"][0], model(x), rtol=1e-6)
    model.is_picky = True
    with pytest.raises(api.PirError, match="takes its way only where"):
        api.from_torch(model, {"x": torch.ones(2, 4)}, **options)
