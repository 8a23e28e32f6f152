import numpy as np
from op_inputs import Inputs, case, native

make = Inputs(5)
normal, positive = make.normal, make.positive


def one(value, dtype="float32"):
    return np.array([value], dtype)


def step(op, shape=(5, 7), paddle=native, **changes):
    arguments = {"param": normal(*shape), "grad": normal(*shape), "learning_rate": np.array(0.1, np.float32)}
    if op == "momentum_":
        arguments |= {"velocity": normal(*shape), "mu": 0.9}
    elif op != "sgd_":
        arguments |= {"moment1": normal(*shape), "moment2": positive(*shape), "beta1": 0.9, "beta2": 0.99}
        arguments |= {"beta1_pow": one(0.81), "beta2_pow": one(0.9801), "epsilon": 1e-3}
    arguments |= changes
    return case(op, paddle=without_nulls(op) if paddle is native else paddle, **arguments)


def without_nulls(op):
    def call(**arguments):
        results = native(op)(**arguments)
        return [result if result is not None and result._is_initialized() else None for result in results]

    return call


def with_master(op, **changes):
    """Paddle's CPU kernels ignore `master_param`, so the reference is a float32 step of the master."""

    def reference(param, master_param, multi_precision, **rest):
        updated, *others, _ = without_nulls(op)(param=master_param, **rest)
        return [updated.astype(param.dtype), *others, updated]

    master = normal(5, 7)
    param = master.astype(np.float16)
    return step(op, paddle=reference, param=param, master_param=master, multi_precision=True, **changes)


def at_scaled_rate(learning_rate, lr_ratio, **rest):
    """On the CPU, Paddle applies `lr_ratio` only to the decay. On a GPU, as here, it scales the whole step."""
    return without_nulls("adamw_")(learning_rate=learning_rate * lr_ratio, **rest)


def rescaled(grad, rescale_grad, **rest):
    """Paddle's CPU kernel ignores `rescale_grad`."""
    return without_nulls("momentum_")(grad=grad * rescale_grad, **rest)


def only_the_flag(**arguments):
    return [None, native("check_finite_and_unscale_")(**arguments)[1]]


def loss_scaling(found, good, bad, scale=8.0, stop_update=0):
    def reference(x, found_infinite, prev_loss_scaling, in_good_steps, in_bad_steps, stop_update, **attrs):
        import paddle

        tensors = x, found_infinite, prev_loss_scaling, in_good_steps, in_bad_steps
        return paddle._C_ops.update_loss_scaling_(*tensors, *attrs.values(), bool(stop_update))

    return case(
        "update_loss_scaling_",
        paddle=reference,
        x=[normal(5, 3), normal(7)],
        found_infinite=one(found, "bool"),
        prev_loss_scaling=one(scale),
        in_good_steps=one(good, "int32"),
        in_bad_steps=one(bad, "int32"),
        stop_update=stop_update,
        incr_every_n_steps=3,
        decr_every_n_nan_or_inf=2,
        incr_ratio=2.0,
        decr_ratio=0.5,
    )


CASES = []
for op in ("sgd_", "momentum_", "adam_", "adamw_"):
    CASES += [step(op), step(op, (3,), learning_rate=one(0.5)), step(op, ()), with_master(op)]
for op in ("adam_", "adamw_"):
    CASES += [
        step(op, amsgrad=True, moment2_max=positive(5, 7)),
        step(op, use_global_beta_pow=True),
        *(step(op, skip_update=one(skip, "bool")) for skip in (False, True)),
    ]
CASES += [
    step("momentum_", use_nesterov=True, regularization_method="l2_decay", regularization_coeff=0.1),
    step("momentum_", paddle=rescaled, rescale_grad=0.25),
    step("adamw_", with_decay=True, coeff=0.3),
    step("adamw_", paddle=at_scaled_rate, with_decay=True, coeff=0.3, lr_ratio=0.5),
    with_master("adamw_", with_decay=True, coeff=0.3),
    case("check_finite_and_unscale_", x=[normal(5, 3), normal(7), normal()], scale=one(8)),
    case(
        "check_finite_and_unscale_",
        paddle=only_the_flag,
        x=[normal(5, 3), np.array([1, 2, 3, np.inf, 5], np.float32)],
        scale=one(8),
    ),
    case("check_finite_and_unscale_", paddle=None, x=[], scale=one(8)),
    *(loss_scaling(found, good, bad) for found in (False, True) for good, bad in [(0, 1), (2, 0)]),
    loss_scaling(True, 0, 1, scale=1.5),
    loss_scaling(False, 2, 0, scale=3e38),
    loss_scaling(True, 0, 1, stop_update=1),
]
CASES += [
    case("pir.momentum_direction_", paddle=None, param=normal(5, 7), grad=normal(5, 7), velocity=normal(5, 7)),
    case("pir.hand_over_", paddle=None, param=normal(5, 7), grad=normal(5, 7), kept=normal(5, 7), scale=0.5),
    *(case("pir.orthogonalize", paddle=None, x=normal(3, *shape), steps=2) for shape in ((4, 6), (6, 4))),
]
