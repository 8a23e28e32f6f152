"""Every op, on random meshes and placements, against one device."""

import itertools
import warnings

import numpy as np
import pytest
from drawing import for_random
from op_case import all_cases, case_ids
from op_evaluation import program_for

from pir_opt import api
from pir_opt.analysis.sharding.strategies import space_of
from pir_opt.analysis.slots import operand_slots
from pir_opt.api import Mesh, Partial, Replicate, Shard, TensorDistAttr
from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.dialects.opdef.classes import op_class
from pir_opt.dialects.opdef.definition import OpDef
from pir_opt.dialects.opdef.operation import producer, retype, spec_of
from pir_opt.dialects.pir.module import clone_module
from pir_opt.kernels.dispatch import can_run, needs_kernel
from pir_opt.runtime.backends.simulator import simulate
from pir_opt.runtime.inputs import Inputs
from pir_opt.transforms.editing.parallel_loss import with_collectives_apart

CASES = all_cases()
MESHES = [
    Mesh.of(axes) for axes in ({"a": 2}, {"a": 3}, {"a": 4}, {"a": 2, "b": 2}, {"a": 3, "b": 2}, {"a": 1, "b": 2})
]


def random_placement(rng, spec, has_ties):
    # The addends of a sum are rounded, which would break a tie.
    kinds = ["sum", "avg", "max", "min"] if spec.dtype in ("float32", "float64") and not has_ties else []
    return rng.choice(
        [Replicate(), *map(Shard, [*range(spec.ndim)] * 2), *map(Partial, rng.sample(kinds, len(kinds) // 4))]
    )


def place_at_random(rng, ops, mesh, feeds):
    for op in ops:
        spec = spec_of(op.results[0]) if op.name == "pd_op.data" else None
        if spec is not None:
            has_ties = (
                spec.is_float
                and (np.modf(np.nan_to_num(feeds[op.attr("name")].astype(float), posinf=0, neginf=0) * 4)[0] == 0).any()
            )
            retype(
                op.results[0],
                spec.with_dist(TensorDistAttr(mesh, tuple(random_placement(rng, spec, has_ties) for _ in mesh.shape))),
            )


def force_strategies(rng, ops, mesh):
    """Gives each op a strategy that its rule allows, whatever it costs, so that the whole rule is put to the test."""
    for op in ops:
        if (
            not op.definition.is_plumbing
            and op.operands
            and not op.definition.publishes
            and not op.definition.spans_meshes
        ):
            space = space_of(op)
            passing = [choice for kind in space.rule.carries for choice in space.passing(Partial(kind))]
            combinations = itertools.product([*space.splits.values(), *passing] or [space.replicate], repeat=mesh.ndim)
            allowed = [choices for choices in combinations if space.allows(choices, mesh)]
            if allowed:
                annotation = space.annotation(rng.choice(allowed), mesh)
                op.set_attr("op_dist_attr", annotation)
                for value, dist in zip(operand_slots(op), annotation.operands):
                    is_noisy = dist and set(dist.partial_status.values()) <= {"sum", "avg", "max", "min"}
                    if is_noisy and producer(value).name == "pd_op.data" and spec_of(value).itemsize > 2:
                        retype(value, spec_of(value).with_dist(dist))


@pytest.mark.parametrize("case", CASES, ids=case_ids(CASES))
@for_random(1, shrinks=False)
def test_lowered_op_matches_one_device(case, rng):
    source, feeds = program_for(case)
    # In float64, a wrong rule cannot hide in the rounding, and rounding cannot pass for a wrong rule.
    inputs = Inputs({}, feeds, exact=("float16", "bfloat16", "float32"), noisy_partials=True)
    expected = simulate(source, inputs)
    # Each case gets meshes of its own.
    rng.seed(f"{rng.random()}{case.op}{[array.shape for array in feeds.values()]}")
    for index in range(3):
        module, mesh = clone_module(source), rng.choice(MESHES)
        ops = api.ops(module)
        place_at_random(rng, ops, mesh, feeds)
        if index:
            force_strategies(rng, ops, mesh)
        for op in ops:
            if op.name == "pir.combine":
                retype(op.results[0], tuple(map(spec_of, op.operands)))
        with warnings.catch_warnings():
            warnings.simplefilter("error", api.PirWarning)
            actual = simulate(with_collectives_apart(api.lower(module)), inputs)
        for name, array in expected.outputs.items():
            np.testing.assert_allclose(
                actual[name].astype(float), array.astype(float), 1e-6, 1e-6, err_msg=api.to_text(module)
            )


def test_every_op_has_a_kernel_a_rule_and_a_case():
    exercised = {op.name for case in CASES for op in api.ops(program_for(case)[0])}
    for definition in (found for found in known_definitions() if found.dialect in ("dist", "pd_op", "pir")):
        op = object.__new__(op_class(definition))
        # Passes put a composite op's formula in its place, whose ops are checked here.
        if needs_kernel(op) and not (definition.variadic or definition.is_composite or definition.name in ONLY_DENSE):
            assert can_run(definition), f"{definition.name} has no kernel"
            if type(definition).rule is OpDef.rule:
                assert definition.short_name in ALWAYS_WHOLE, f"{definition.name} has no sharding rule"
            assert (definition.pure_form or definition).name in exercised or definition.name in exercised, (
                f"{definition.name} has no case"
            )


ONLY_DENSE = ("pir.wait", "pir.check_finite", "pir.expert_ffn_keeping", "pir.expert_ffn_grad_from_kept")
# These make a tensor from their attributes, and each rank makes all of it. The last works on a tile already.
ALWAYS_WHOLE = ("arange", "assign_value", "assign_value_", "seed", "softmax_parts")
