from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from ...dialects.dist.tensors import Spec
from ...dialects.dist.tiles import Shape
from ..dispatch import kernel
from ..dtypes import Array
from ..random import Random

_normal_quantile = np.vectorize(NormalDist().inv_cdf, otypes=[np.float64])


def _seeded(random: Random, seed: int) -> Random:
    return random.with_key(seed) if seed else random


@kernel("uniform")
def uniform(shape: Shape, min: float, max: float, seed: int, random: Random) -> Array:
    return min + (max - min) * _seeded(random, seed).uniform(shape)


@kernel("gaussian")
def gaussian(shape: Shape, mean: float, std: float, seed: int, random: Random) -> Array:
    """The Box-Muller transform."""
    random = _seeded(random, seed)
    radius = np.sqrt(-2 * np.log(random.uniform(shape)))
    return mean + std * radius * np.cos(2 * np.pi * random.uniform(shape, stream=1))


@kernel("truncated_gaussian_random")
def truncated_gaussian_random(
    mean: float, std: float, a: float, b: float, seed: int, random: Random, results: list[Spec]
) -> Array:
    # Probabilities are precise only in the lower tail, so a range above the mean is drawn mirrored.
    scale = -std if a > mean else std
    low, high = (math.erfc((mean - bound) / scale / math.sqrt(2)) / 2 for bound in (a, b))
    levels = low + (high - low) * _seeded(random, seed).uniform(results[0].shape)
    return np.clip(mean + scale * _normal_quantile(np.clip(levels, 1e-300, 1 - 1e-16)), a, b)


@kernel("seed")
def seed_(seed: int, random: Random) -> Array:
    return np.array([seed or random.key])


def _dropped(x: Array, mask: Array | None, p: float, is_test: bool, mode: str) -> Array:
    upscales = mode == "upscale_in_train"
    if is_test or mask is None:
        return x if upscales else x * (1 - p)
    return np.where(mask, x / (1 - p) if upscales else x, 0)


def _dropout_random(random: Random, seed_tensor: Array | None, seed: int, fix_seed: bool) -> Random:
    if seed_tensor is not None:
        return random.with_key(seed_tensor.item())
    return random.with_key(seed) if fix_seed else random


def _mask(shape: Shape, p: float, is_test: bool, random: Random) -> Array:
    return np.ones(shape, bool) if is_test or p == 0 else random.uniform(shape) >= p


@kernel("dropout")
def dropout(
    x: Array, seed_tensor: Array | None, p: float, is_test: bool, mode: str, seed: int, fix_seed: bool, random: Random
) -> tuple[Array, Array]:
    mask = _mask(x.shape, p, is_test, _dropout_random(random, seed_tensor, seed, fix_seed))
    return _dropped(x, mask, p, is_test, mode), mask


@kernel("fused_dropout_add")
def fused_dropout_add(
    x: Array,
    y: Array,
    seed_tensor: Array | None,
    p: float,
    is_test: bool,
    mode: str,
    seed: int,
    fix_seed: bool,
    random: Random,
) -> tuple[Array, Array]:
    random = _dropout_random(random, seed_tensor, seed, fix_seed)
    return _dropped(x, _mask(x.shape, p, is_test, random), p, is_test, mode) + y, np.array([random.key, 0])


@kernel("fused_dropout_add_grad")
def fused_dropout_add_grad(
    seed_offset: Array, out_grad: Array, p: float, is_test: bool, mode: str, random: Random
) -> tuple[Array, Array]:
    mask = _mask(out_grad.shape, p, is_test, random.with_key(int(seed_offset[0])))
    return _dropped(out_grad, mask, p, is_test, mode), out_grad


@kernel("dropout_grad")
def dropout_grad(mask: Array | None, out_grad: Array, p: float, is_test: bool, mode: str) -> Array:
    return _dropped(out_grad, mask, p, is_test, mode)
