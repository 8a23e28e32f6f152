"""Updates, and loss scaling."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .common import wide, widened_where_emulated


def _exact(param: Tensor, master_param: Tensor | None, multi_precision: bool) -> Tensor:
    """The copy of the weight that the update is made on."""
    if multi_precision and master_param is not None:
        return master_param
    return param


def _write_unless(skips: Tensor | None, old: Tensor, new: Tensor) -> None:
    if skips is not None:
        new = torch.where(skips.reshape(()), old, new)
    old.copy_(new)


def sgd_(
    param: Tensor, learning_rate: Tensor, grad: Tensor, master_param: Tensor | None, multi_precision: bool
) -> None:
    exact = _exact(param, master_param, multi_precision)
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
    exact = _exact(param, master_param, multi_precision)
    grad = wide(grad)
    if rescale_grad != 1:
        grad = grad * rescale_grad
    if regularization_method:
        grad = grad.add(exact, alpha=regularization_coeff)
    direction = velocity.mul_(mu).add_(grad)
    if use_nesterov:
        direction = grad.add(velocity, alpha=mu)
    sgd_(param, learning_rate, direction, master_param, multi_precision)


def momentum_direction_(
    grad: Tensor, velocity: Tensor, skip_update: Tensor | None, mu: float, use_nesterov: bool
) -> Tensor:
    new = velocity.lerp(grad, 1 - mu)
    _write_unless(skip_update, velocity, new)
    if use_nesterov:
        return grad.lerp(new, mu)
    return new


@widened_where_emulated
def orthogonalize(x: Tensor, steps: int, coefficients: Sequence[float], epsilon: float) -> Tensor:
    """Newton and Schulz's iteration, on the side whose Gram matrix is the smaller."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps, coefficients, epsilon).mT
    a, b, c = coefficients
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=epsilon)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def squared_norm(x: Tensor) -> Tensor:
    """A compiler fuses the square into the sum. Eagerly, the dot product is the one kernel."""
    flat = wide(x).flatten()
    if torch.compiler.is_compiling():
        return flat.square().sum().reshape(1)
    return flat.dot(flat).reshape(1)


class _Adam(NamedTuple):
    """One weight's update. `state` has the weight, its two moments, and under AMSGrad the largest second one."""

    state: list[Tensor]
    rate: Tensor
    betas: tuple[float, float]
    powers: tuple[Tensor, Tensor]
    epsilon: float
    decay: float
    skips: Tensor | None

    def suits_kernel(self) -> bool:
        weight = self.state[0]
        is_alike = all(part.dtype == weight.dtype and part.is_contiguous() for part in self.state)
        return is_alike and weight.numel() > 0 and not torch.compiler.is_compiling()

    def by_kernel(self, grad: Tensor, factor: Any, spends_grad: bool) -> None:
        weight, first, second, *largest = self.state
        inverse = None
        if spends_grad:
            # The kernel divides the gradient by a scale, in place.
            inverse = torch.ones_like(self.rate, dtype=torch.float32) / factor
        elif factor is not None:
            grad = grad * factor
        found_inf = None
        if self.skips is not None:
            found_inf = self.skips.reshape(()).float()
        # The power of the larger beta is the last to underflow.
        beta = max(self.betas)
        steps = self.powers[self.betas.index(beta)].reshape(()).log().div_(math.log(beta)).round_().float()
        torch._fused_adamw_(
            [weight],
            [grad.to(weight.dtype).contiguous()],
            [first],
            [second],
            largest,
            [steps],
            lr=self.rate.float(),
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.decay,
            eps=self.epsilon,
            amsgrad=bool(largest),
            maximize=False,
            grad_scale=inverse,
            found_inf=found_inf,
        )

    def by_formula(self, grad: Tensor, factor: Any) -> None:
        weight, first, second, *largest = self.state
        beta1, beta2 = self.betas
        if factor is None:
            grad = wide(grad)
        else:
            grad = grad * factor
        new_first = (wide(first) * beta1 + grad * (1 - beta1)).to(first.dtype)
        new_second = (wide(second) * beta2 + grad.square() * (1 - beta2)).to(second.dtype)
        divisor = new_second
        if largest:
            divisor = torch.maximum(largest[0], new_second)
        corrections = [(1 - power.reshape(())).to(self.rate.dtype) for power in self.powers]
        root = (wide(divisor) / corrections[1]).sqrt() + self.epsilon
        new_weight = wide(weight) * (1 - self.rate * self.decay) - self.rate / corrections[0] * new_first / root
        for old, new in zip(self.state, (new_weight, new_first, new_second, divisor)):
            _write_unless(self.skips, old, new)

    def count_step(self) -> None:
        # A compiler does better with the plain products.
        if self.skips is None and not torch.compiler.is_compiling():
            torch._foreach_mul_(list(self.powers), list(self.betas))
            return
        for power, beta in zip(self.powers, self.betas):
            _write_unless(self.skips, power, power * beta)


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
    exact = _exact(param, master_param, multi_precision)
    state = [exact, moment1, moment2]
    if amsgrad and moment2_max is not None:
        state.append(moment2_max)
    rate = learning_rate.reshape(())
    if lr_ratio != 1:
        rate = rate * lr_ratio
    adam = _Adam(state, rate, (beta1, beta2), (beta1_pow, beta2_pow), epsilon, coeff * with_decay, skip_update)
    if counts_steps and adam.suits_kernel():
        adam.by_kernel(grad, factor, spends_grad)
    else:
        adam.by_formula(grad, factor)
    if exact is not param:
        param.copy_(exact)
    if not use_global_beta_pow:
        adam.count_step()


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
    overflowed = found_infinite.reshape(())
    scale = prev_loss_scaling
    for member in x:
        member.masked_fill_(overflowed, 0)
    if not stop_update:
        good = in_good_steps.add_(1).mul_(~overflowed)
        bad = in_bad_steps.add_(1).mul_(overflowed)
        shrinks = overflowed & (bad == decr_every_n_nan_or_inf)
        grows = ~overflowed & (good == incr_every_n_steps)
        larger = torch.where(grows & (scale * incr_ratio).isfinite(), scale * incr_ratio, scale)
        scale.copy_(torch.where(shrinks, (scale * decr_ratio).clamp(min=1), larger))
        good.mul_(~grows)
        bad.mul_(~shrinks)


def hand_over_(grad: Tensor, kept: Tensor, scale: float) -> None:
    torch.mul(grad, scale, out=kept)
