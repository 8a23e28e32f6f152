"""Updates, and loss scaling."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .common import wide, widened_where_emulated


def sgd_(
    param: Tensor, learning_rate: Tensor, grad: Tensor, master_param: Tensor | None, multi_precision: bool
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    exact.sub_(wide(grad) * learning_rate.reshape(()))
    if exact is not param:
        param.copy_(exact)


def momentum_(
    param: Tensor,
    grad: Tensor,
    velocity: Tensor,
    learning_rate: Tensor,
    master_param: Tensor | None,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    multi_precision: bool,
    rescale_grad: float,
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    grad = wide(grad) if rescale_grad == 1 else wide(grad) * rescale_grad
    grad = grad.add(exact, alpha=regularization_coeff) if regularization_method else grad
    velocity.mul_(mu).add_(grad)
    sgd_(
        param, learning_rate, grad.add(velocity, alpha=mu) if use_nesterov else velocity, master_param, multi_precision
    )


def momentum_direction_(
    grad: Tensor, velocity: Tensor, skip_update: Tensor | None, mu: float, use_nesterov: bool
) -> Tensor:
    new = velocity.lerp(grad, 1 - mu)
    velocity.copy_(new if skip_update is None else torch.where(skip_update.reshape(()), velocity, new))
    return grad.lerp(new, mu) if use_nesterov else new


@widened_where_emulated
def orthogonalize(x: Tensor, steps: int, coefficients: Sequence[float], epsilon: float) -> Tensor:
    is_tall, (a, b, c) = x.shape[1] > x.shape[2], coefficients
    x = x.mT if is_tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=epsilon)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def squared_norm(x: Tensor) -> Tensor:
    """A compiler fuses the square into the sum. Eagerly, the product is the one kernel."""
    flat = wide(x).flatten()
    return (flat.square().sum() if torch.compiler.is_compiling() else flat.dot(flat)).reshape(1)


def adamw_(
    param: Tensor,
    grad: Tensor,
    learning_rate: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    moment2_max: Tensor | None,
    beta1_pow: Tensor,
    beta2_pow: Tensor,
    master_param: Tensor | None,
    skip_update: Tensor | None,
    beta1: float,
    beta2: float,
    epsilon: float,
    factor: Any = None,
    spends_grad: bool = False,
    counts_steps: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    """The gradient still lacks its `factor`. With `spends_grad`, it may be overwritten."""
    exact = master_param if multi_precision and master_param is not None else param
    rate = learning_rate.reshape(()) if lr_ratio == 1 else learning_rate.reshape(()) * lr_ratio
    skips, decay = None if skip_update is None else skip_update.reshape(()), coeff * with_decay
    state = [exact, moment1, moment2, *([moment2_max] if amsgrad and moment2_max is not None else [])]
    is_alike = all(part.dtype == exact.dtype and part.is_contiguous() for part in state) and exact.numel()
    if is_alike and counts_steps and not torch.compiler.is_compiling():
        # The kernel divides the gradient by a scale, in place.
        inverse = torch.ones_like(rate, dtype=torch.float32) / factor if spends_grad else None
        grad = (grad if spends_grad or factor is None else grad * factor).to(exact.dtype).contiguous()
        power = beta2_pow if beta2 >= beta1 else beta1_pow
        steps = power.reshape(()).log().div_(math.log(max(beta1, beta2))).round_().float()
        options: Any = {"beta1": beta1, "beta2": beta2, "eps": epsilon, "amsgrad": amsgrad, "maximize": False}
        options |= {"grad_scale": inverse, "found_inf": None if skips is None else skips.float(), "weight_decay": decay}
        torch._fused_adamw_([exact], [grad], [moment1], [moment2], state[3:], [steps], lr=rate.float(), **options)
    else:
        grad = wide(grad) if factor is None else grad * factor
        first = (wide(moment1) * beta1 + grad * (1 - beta1)).to(moment1.dtype)
        second = (wide(moment2) * beta2 + grad.square() * (1 - beta2)).to(moment2.dtype)
        largest = torch.maximum(state[3], second) if state[3:] else second
        root = (wide(largest) / (1 - beta2_pow.reshape(())).to(rate.dtype)).sqrt() + epsilon
        weight = wide(exact) * (1 - rate * decay) - rate / (1 - beta1_pow.reshape(())).to(rate.dtype) * first / root
        for old, new in zip(state, (weight, first, second, largest)):
            old.copy_(new if skips is None else torch.where(skips, old, new))
    if exact is not param:
        param.copy_(exact)
    if skips is None and not use_global_beta_pow:
        torch._foreach_mul_([beta1_pow, beta2_pow], [beta1, beta2])
    elif skips is not None and not use_global_beta_pow:
        for power, beta in ((beta1_pow, beta1), (beta2_pow, beta2)):
            power.copy_(torch.where(skips, power, power * beta))


def check_finite_and_unscale_(x: Sequence[Tensor], scale: Tensor) -> Any:
    is_finite = torch.stack([scale.new_ones((), dtype=torch.bool), *(member.isfinite().all() for member in x)])
    for member in x:
        member.mul_(1 / scale.reshape(()))
    return ~is_finite.all().reshape(1)


def update_loss_scaling_(
    x: Sequence[Tensor],
    found_infinite: Tensor,
    prev_loss_scaling: Tensor,
    in_good_steps: Tensor,
    in_bad_steps: Tensor,
    stop_update: int,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> None:
    overflowed, scale = found_infinite.reshape(()), prev_loss_scaling
    for member in x:
        member.masked_fill_(overflowed, 0)
    if not stop_update:
        good, bad = in_good_steps.add_(1).mul_(~overflowed), in_bad_steps.add_(1).mul_(overflowed)
        shrinks, grows = overflowed & (bad == decr_every_n_nan_or_inf), ~overflowed & (good == incr_every_n_steps)
        larger = torch.where(grows & (scale * incr_ratio).isfinite(), scale * incr_ratio, scale)
        scale.copy_(torch.where(shrinks, (scale * decr_ratio).clamp(min=1), larger))
        good.mul_(~grows)
        bad.mul_(~shrinks)
