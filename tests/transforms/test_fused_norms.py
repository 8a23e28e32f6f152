"""The fused norms that are decomposed, against their formulas. A CPU build of Paddle cannot trace most of them."""

import numpy as np
import pytest

from pir_opt import api
from pir_opt.dialects.dist.tensors import Spec
from pir_opt.dialects.opdef.emit import Emitter
from pir_opt.dialects.pir.module import new_module

rng = np.random.default_rng(0)
x, r = rng.standard_normal((2, 4, 3, 6), dtype="float32")
w, s, b = rng.standard_normal((3, 6), dtype="float32")
FEEDS = {"x": x, "r": r, "w": w, "s": s, "b": b}
PLAIN = {"begin_norm_axis": 2, "quant_scale": -1.0}
ALPHA = {**PLAIN, "residual_alpha": 2.0}


def inverse(x):
    return (np.mean(x * x, -1) + 0.1) ** -0.5


def rms(x):
    return x * inverse(x)[..., None]


def centered(x):
    return x - x.mean(-1, keepdims=True)


def program(name, operands, attrs, results):
    e = Emitter()
    values = [
        e.data(name=key, shape=FEEDS[key].shape) if key in FEEDS else e.raw("pir.null", [], [None]).results[0]
        for key in operands
    ]
    op = e.raw(f"pd_op.{name}", values, [Spec(a.shape, "float32") for a in results], {"epsilon": 0.1, **attrs})
    for index, result in enumerate(op.results):
        e.raw("pir.shadow_output", [result], [], {"output_name": f"out{index}"})
    return new_module(e.ops)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "expected"),
    [
        ("fused_rms_norm_ext", "xw", {}, [rms(x) * w]),
        ("fast_rms_norm", "xw", {}, [rms(x) * w, inverse(x)]),
        ("fused_rms_norm_quant", "x--w-", PLAIN, [rms(x) * w]),
        ("fused_rms_norm_quant", "xbrws", PLAIN, [rms(x + b + r) * w + s, x + b + r, inverse(x + b + r)]),
        ("fast_ln", "xws", {}, [rms(centered(x)) * w + s, x.mean(-1), inverse(centered(x))]),
        ("fused_bias_residual_layernorm", "xbrws", ALPHA, [rms(centered(x + b + 2 * r)) * w + s, x + b + 2 * r]),
        ("fused_bias_residual_layernorm", "xbr--", ALPHA, [x + b + 2 * r]),
    ],
)
def test_a_fused_norm_matches_its_formula(name, operands, attrs, expected):
    module = api.transform(program(name, operands, attrs, expected), api.Decompose())
    result = api.run(module, {}, {key: FEEDS[key][None] for key in operands if key in FEEDS})
    for index, array in enumerate(expected):
        np.testing.assert_allclose(result[f"out{index}"][0], array, 1e-5, 1e-5)


def test_a_norm_that_quantises_is_not_decomposed():
    with pytest.warns(api.PirWarning, match="it quantises its result"):
        api.transform(program("fused_rms_norm_quant", "x--w-", PLAIN | {"quant_scale": 0.5}, [x]), api.Decompose())
