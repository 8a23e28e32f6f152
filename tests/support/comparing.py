"""Compares a program with what passes make of it, on seeded inputs."""

import numpy as np

from pir_opt import api
from pir_opt.checking.sampling import index_uses, sample
from pir_opt.dialects.pir.module import is_variable, is_weight
from pir_opt.runtime.inputs import declarations


def inputs_for(module, micro_batches, seed=0):
    limits, params, feeds = index_uses(api.ops(module)), {}, {}
    for name, op in declarations(module).items():
        if is_weight(op) or not is_variable(op):
            (params if is_weight(op) else feeds)[name] = sample(op, micro_batches, limits.get(name), seed)
    return params, feeds


def assert_same_numbers(reference, candidate, micro_batches=2, tolerance=2e-4, **options):
    """Returns the candidate's result."""
    params, feeds = inputs_for(reference, micro_batches)
    expected, actual = api.run(reference, params, feeds), api.run(candidate, params, feeds, **options)
    assert expected.outputs
    for name, array in (expected.outputs | expected.parameters).items():
        wanted, got = (np.asarray(a, np.float64) for a in (array, actual[name]))
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * np.abs(wanted).max(initial=0), err_msg=name)
    return actual


def communication(module):
    """The kinds of the first program's communication ops, in order."""
    first = next(iter(api.lower(module).body.block.ops)).regions[0].block.ops
    return [op.definition.communicates for op in first if op.definition.communicates]
