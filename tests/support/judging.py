"""Compares an imported model, on a batch split over two ranks, with its framework's loss and gradients."""

import importlib
import sys

import numpy as np
from corpus import SHARED

from pir_opt import api


def shared_module(name):
    """None in a clone without the shared files."""
    if not (SHARED / f"{name}.py").exists():
        return None
    sys.path.append(str(SHARED))
    return importlib.import_module(name)


def split_batch(module, names, tmp_path):
    (tmp_path / "plan.toml").write_text("[mesh]\ndp = 2\n[tensors]\n" + "".join(f'{n} = ["shard(0)"]\n' for n in names))
    return api.transform(module, api.ShardByPlan(plan=str(tmp_path / "plan.toml")))


def assert_trains_alike(placed, weights, batch, expected):
    """`expected` holds outputs and variables by name. Returns the lowered step."""
    lowered = api.lower(api.transform(placed, api.Backward()))
    result = api.run(lowered, weights, {name: np.asarray(array)[None] for name, array in batch.items()})
    for name, array in expected.items():
        actual = result[name][0] if name in result.outputs else result[name]
        np.testing.assert_allclose(actual, array, 2e-3, 1e-3 * np.abs(array).max() + 1e-6, err_msg=name)
    return lowered


def busiest_share(module, lowered):
    """Of one device's FLOPs."""
    one, two = (api.report(step).to_dict()["ranks"] for step in (api.transform(module, api.Backward()), lowered))
    return max(rank["flops"] for rank in two) / one[0]["flops"]
