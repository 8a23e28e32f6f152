"""Which ops PyTorch spells in others before they are imported."""

from __future__ import annotations

from typing import Any
from unittest.mock import patch

# PyTorch decomposes all other ops into its core set.
_KEPT_WHOLE = (
    *("linear", "matmul", "baddbmm", "scaled_dot_product_attention", "layer_norm", "cross_entropy_loss"),
    *("rms_norm", "silu", "softplus", "hardswish", "tril", "triu", "all", "detach", "adaptive_avg_pool1d", "bilinear"),
    # The decompositions of these have other gradients than their kernels, at a kink or in saturation.
    *("hardsigmoid", "celu", "_prelu_kernel", "sinc", "std.correction", "std_mean.correction", "_safe_softmax"),
    *("binary_cross_entropy", "nll_loss_forward", "nll_loss2d_forward", "max_unpool2d", "max_unpool3d"),
    *("xlogy.Tensor", "special_xlog1py.default", "special_entr"),
    # These have no converter. Whole, they are refused by their own name, and bring no check of their result along.
    *(f"linalg_{name}" for name in ("cholesky", "inv", "ldl_factor", "lu_factor", "solve", "tensorinv")),
)
# Core ops for which PyTorch has a decomposition that it does not use by itself.
_ALSO_DECOMPOSED = ("grid_sampler_2d", "affine_grid_generator", "tril_indices", "triu_indices")


def _held_inside(x: Any, low: float, high: float) -> Any:
    """Stands in for `clamp`, since on the border the sampler's kernel gives the grid no gradient."""
    return x.masked_fill(x <= low, low).masked_fill(x >= high, high)


def decomposition_table(torch: Any) -> Any:
    table = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        name, *overloads = name.split(".")
        packet = getattr(torch.ops.aten, name)
        for overload in overloads or packet.overloads():
            table.pop(getattr(packet, overload), None)
    table.update(torch._decomp.get_decompositions([getattr(torch.ops.aten, name).default for name in _ALSO_DECOMPOSED]))
    sampler = torch.ops.aten.grid_sampler_2d.default
    table[sampler] = patch.object(torch, "clamp", _held_inside)(table[sampler])
    return table
