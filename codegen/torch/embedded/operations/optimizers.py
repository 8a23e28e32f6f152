"""Updates, and loss scaling."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .common import wide


def sgd_(
    param: Tensor, learning_rate: Tensor, grad: Tensor, master_param: Tensor | None, multi_precision: bool
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    exact.sub_(wide(grad) * learning_rate.reshape(()))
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


def counts_steps(powers: Sequence[Tensor], betas: Sequence[float], known: dict[int, bool]) -> bool:
    """Whether both are the same whole power of their betas, which is all that the fused kernel can be told."""
    if id(powers[0]) not in known:
        first, second = map(float, powers)
        steps = round(math.log(second, betas[1])) if 0 < second < 1 and 0 < betas[1] < 1 else 0
        pairs = zip((first, second), betas)
        known[id(powers[0])] = steps > 0 and all(
            math.isclose(1 - x, 1 - beta**steps, rel_tol=1e-4) for x, beta in pairs
        )
    return known[id(powers[0])]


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
    known: dict[int, bool] | None,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
    lr_ratio: float = 1.0,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    exact = master_param if multi_precision and master_param is not None else param
    rate, decay = (
        learning_rate.reshape(()) if lr_ratio == 1 else learning_rate.reshape(()) * lr_ratio,
        coeff * with_decay,
    )
    state = [exact, moment1, moment2, *([moment2_max] if amsgrad and moment2_max is not None else [])]
    is_alike = all(part.dtype == exact.dtype and part.is_contiguous() for part in state) and exact.numel()
    if is_alike and known is not None and counts_steps((beta1_pow, beta2_pow), (beta1, beta2), known):
        steps = beta2_pow.reshape(()).log().div_(math.log(beta2)).round_().float()
        skips = None if skip_update is None else skip_update.reshape(()).float()
        tensors = [exact], [grad.to(exact.dtype).contiguous()], [moment1], [moment2], state[3:], [steps]
        options: Any = {"beta1": beta1, "beta2": beta2, "eps": epsilon, "amsgrad": amsgrad, "maximize": False}
        torch._fused_adamw_(*tensors, lr=rate.float(), weight_decay=decay, found_inf=skips, **options)
    elif skip_update is None or not skip_update.item():
        moment1.copy_(wide(moment1) * beta1 + wide(grad) * (1 - beta1))
        moment2.copy_(wide(moment2) * beta2 + wide(grad).square() * (1 - beta2))
        second = wide(state[-1].copy_(torch.maximum(state[-1], moment2)) / (1 - beta2_pow.reshape(())))
        exact.copy_(
            wide(exact) * (1 - rate * decay) - rate / (1 - beta1_pow.reshape(())) * moment1 / (second.sqrt() + epsilon)
        )
    param.copy_(exact)
    for power, beta in () if use_global_beta_pow else ((beta1_pow, beta1), (beta2_pow, beta2)):
        power.mul_(beta) if skip_update is None else power.copy_(
            torch.where(skip_update.reshape(()), power, power * beta)
        )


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
