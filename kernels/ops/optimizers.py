from __future__ import annotations

from typing import Any

import numpy as np

from ..dispatch import kernel
from ..dtypes import Array


def _precise(param: Array, master_param: Array | None, multi_precision: bool) -> Array:
    return master_param if multi_precision and master_param is not None else param


def _like_power(beta: float, power: Array) -> float:
    """A beta arrives in float32. Its power in float64 starts from the decimal number behind that."""
    return float(str(np.float32(beta))) if power.dtype == np.float64 and float(np.float32(beta)) == beta else beta


@kernel("sgd_")
def sgd(param: Array, learning_rate: Array, grad: Array, master_param: Array | None, multi_precision: bool) -> Any:
    updated = _precise(param, master_param, multi_precision) - learning_rate.item() * grad
    return updated, updated if multi_precision else master_param


@kernel("momentum_")
def momentum(
    param: Array,
    grad: Array,
    velocity: Array,
    learning_rate: Array,
    master_param: Array | None,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    multi_precision: bool,
    rescale_grad: float,
) -> Any:
    param = _precise(param, master_param, multi_precision)
    grad = grad * rescale_grad
    if regularization_method == "l2_decay":
        grad = grad + regularization_coeff * param
    velocity = mu * velocity + grad
    updated = param - learning_rate.item() * (grad + mu * velocity if use_nesterov else velocity)
    return updated, velocity, updated if multi_precision else master_param


@kernel("pir.momentum_direction_")
def momentum_direction(grad: Array, velocity: Array, skip_update: Array | None, mu: float, use_nesterov: bool) -> Any:
    new = mu * velocity + (1 - mu) * grad
    is_skipped = skip_update is not None and skip_update.item()
    return velocity if is_skipped else new, (1 - mu) * grad + mu * new if use_nesterov else new


@kernel("adamw_")
def adamw(
    param: Array,
    grad: Array,
    learning_rate: Array,
    moment1: Array,
    moment2: Array,
    moment2_max: Array | None,
    beta1_pow: Array,
    beta2_pow: Array,
    master_param: Array | None,
    skip_update: Array | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
    lr_ratio: float,
    coeff: float,
    with_decay: bool,
) -> Any:
    if skip_update is not None and skip_update.item():
        return param, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param
    rate = learning_rate.item() * lr_ratio
    param = _precise(param, master_param, multi_precision)
    if with_decay:
        param = param * (1 - rate * coeff)
    beta1, beta2 = _like_power(beta1, beta1_pow), _like_power(beta2, beta2_pow)
    moment1 = beta1 * moment1 + (1 - beta1) * grad
    second = moment2 = beta2 * moment2 + (1 - beta2) * grad * grad
    if amsgrad and moment2_max is not None:
        second = moment2_max = np.maximum(moment2_max, moment2)
    correction = np.sqrt(1 - beta2_pow.reshape(()))
    step_size = rate * correction / (1 - beta1_pow.reshape(()))
    updated = param - step_size * (moment1 / (np.sqrt(second) + epsilon * correction))
    if not use_global_beta_pow:
        beta1_pow, beta2_pow = beta1_pow * beta1, beta2_pow * beta2
    return (
        updated,
        moment1,
        moment2,
        moment2_max,
        beta1_pow,
        beta2_pow,
        updated if multi_precision else master_param,
    )


@kernel("adam_")
def adam(
    param: Array,
    grad: Array,
    learning_rate: Array,
    moment1: Array,
    moment2: Array,
    moment2_max: Array | None,
    beta1_pow: Array,
    beta2_pow: Array,
    master_param: Array | None,
    skip_update: Array | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    multi_precision: bool,
    use_global_beta_pow: bool,
    amsgrad: bool,
) -> Any:
    state = moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param
    settings = beta1, beta2, epsilon, multi_precision, use_global_beta_pow, amsgrad
    return adamw(param, grad, learning_rate, *state, skip_update, *settings, lr_ratio=1, coeff=0, with_decay=False)


@kernel("check_finite_and_unscale_")
def check_finite_and_unscale(x: list[Array], scale: Array) -> Any:
    # Paddle's CPU kernel stops unscaling at the first overflow. Like its GPU kernel, this one does not, so that
    # the result does not depend on how the tensors are split.
    inverse = 1 / scale.reshape(())
    return [member * inverse for member in x], [not all(np.isfinite(member).all() for member in x)]


@kernel("update_loss_scaling_")
def update_loss_scaling(
    x: list[Array],
    found_infinite: Array,
    prev_loss_scaling: Array,
    in_good_steps: Array,
    in_bad_steps: Array,
    stop_update: int,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> Any:
    overflowed = found_infinite.item()
    out = list(map(np.zeros_like, x)) if overflowed else x
    scaling = prev_loss_scaling
    if stop_update:
        return out, scaling, in_good_steps, in_bad_steps
    good, bad = (in_good_steps + 1) * (not overflowed), (in_bad_steps + 1) * bool(overflowed)
    if overflowed and bad.item() == decr_every_n_nan_or_inf:
        scaling, bad = np.maximum(scaling * decr_ratio, 1), bad * 0
    elif not overflowed and good.item() == incr_every_n_steps:
        larger = scaling * incr_ratio
        scaling, good = np.where(np.isfinite(larger), larger, scaling), good * 0
    return out, scaling, good, bad


@kernel("pir.hand_over_")
def hand_over(grad: Array, kept: Array, scale: float) -> Array:
    return (grad * scale).astype(kept.dtype)


@kernel("pir.check_finite")
def check_finite() -> tuple[()]:
    """Only the PyTorch runtime keeps a record."""
    return ()
