"""What one op asks of a device: kernels, each of which takes the longer of its arithmetic and its memory traffic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...core.caching import bounded_cache
from ...dialects.dist.tensors import Spec, specs_of
from ...dialects.opdef.schema import Call
from ...dialects.pd_op.elementwise import Elementwise
from ...dialects.pir.experts import expected_rows
from ...dialects.pir.head_loss import chunk_rows
from .cluster import Cluster

# The head width for which a device's attention efficiency is stated.
_HEAD = 128


class Kernel(NamedTuple):
    traffic: float
    # The elements whose addresses it works out one by one.
    indexed: float = 0
    # For a product: its FLOPs, its type, and the length of its contracted dimension.
    flops: float = 0
    dtype: str = "float32"
    depth: float = math.inf
    # The lengths of the rows that it loads and stores.
    rows: tuple[int, ...] = ()
    # For attention, how many keys a query sees.
    keys: float = 0

    def seconds(self, cluster: Cluster) -> float:
        rates = cluster.rates
        rate = cluster.flops * (rates.attention_efficiency if self.keys else rates.efficiency)
        work = self.flops * (1 + rates.ramp / max(self.depth, 1))
        if self.keys:
            # Softmax is the ramp of each block of scores, and the blocks at the mask's edge are worked in full.
            work *= (1 + 2 * rates.ramp / self.keys) / (1 + rates.ramp / _HEAD)
        if self.dtype in ("float16", "bfloat16"):
            rate *= math.gcd(rates.alignment, *self.rows) / rates.alignment
        else:
            rate *= rates.float32_share
        return rates.launch + max(work / rate, self.traffic / rates.memory_bandwidth, self.indexed / rates.element_rate)


Pricing = Callable[[Call], Iterable[Kernel]]
_PRICINGS: dict[str, Pricing] = {}


def _prices(*names: str) -> Callable[[Pricing], Pricing]:
    def register(function: Pricing) -> Pricing:
        _PRICINGS.update({name if "." in name else f"pd_op.{name}": function for name in names})
        return function

    return register


def _bytes(specs: Iterable[Spec | None]) -> int:
    return sum(abs(spec.nbytes) for spec in specs if spec)


def _read(c: Call) -> list[Spec]:
    if c.definition.variadic:
        return [spec for kind in c.arguments["inputs"] for spec in specs_of(kind)]
    ports = (port for port in c.definition.operands if port.mark is None)
    return [spec for port in ports for spec in specs_of(c.arguments[port.name])]


def _made(c: Call) -> list[Spec]:
    return [spec for kind in c.results or () for spec in specs_of(kind)]


def _traffic(c: Call) -> int:
    return _bytes(_read(c)) + _bytes(_made(c))


def _plain(c: Call, is_strided: bool) -> Kernel:
    """It reads each operand and writes each result once."""
    read, made = _read(c), _made(c)
    definition = c.definition.forward or c.definition.pure_form or c.definition
    size = max((spec.size for spec in made), default=0)
    is_mixed = any(1 < spec.size < size or spec.itemsize < made[0].itemsize for spec in read if spec.is_float and made)
    indexed = size if is_strided or (is_mixed and isinstance(definition, Elementwise)) else 0
    dtype = next((spec.dtype for spec in read if definition.precision == "low"), "float32")
    return Kernel(_traffic(c), indexed, c.definition.flops(c), dtype)


def _product(flops: float, tensors: Sequence[Spec], made: Spec) -> Kernel:
    rows = tuple(spec.shape[-1] for spec in tensors if spec.ndim)
    return Kernel(_bytes(tensors), 0, flops, made.dtype, flops / 2 / max(made.size, 1), rows)


@_prices("matmul", "matmul_grad")
def _matmul(c: Call) -> list[Kernel]:
    out, made = c.out_grad if c.definition.forward else c.out, _made(c)
    return [_product(c.definition.flops(c) / len(made), (c.x, c.y, out), result) for result in made]


@_prices("conv2d", "conv2d_grad")
def _convolution(c: Call) -> list[Kernel]:
    """A filter that is more than a product over the channels wants them last, so the images are transposed."""
    out, made = c.out_grad if c.definition.forward else c.out, _made(c)
    tensors, flops = (c.input, c.filter, out), c.definition.flops(c) / max(len(made), 1)
    copies = [Kernel(2 * _bytes(tensors))] if math.prod(c.filter.shape[2:]) > 1 and c.data_format != "NHWC" else []
    return [kernel for result in made for kernel in (_product(flops, tensors, result)._replace(rows=()), *copies)]


@_prices("flash_attn", "flash_attn_grad")
def _attention(c: Call) -> list[Kernel]:
    flops, widths = c.definition.flops(c), c.q.shape[3] + c.v.shape[3]
    keys = flops / (5 if c.definition.forward else 2) / max(math.prod(c.q.shape[:3]) * widths, 1)
    main = Kernel(_traffic(c), 0, flops, c.q.dtype, widths / 2, keys=max(keys, 1))
    # The gradient first takes a product of each row of the output, and sums the queries' gradient in float32.
    return [main, Kernel(2 * c.q.nbytes), Kernel(3 * c.q.nbytes)] if c.definition.forward else [main]


@_prices("pir.expert_ffn", "pir.expert_ffn_grad")
def _experts(c: Call) -> list[Kernel]:
    """The rows are sorted by expert and put back. The products are grouped, and the activation lies between them."""
    rows, (_, parts, inner, width) = expected_rows(c), c.up.shape
    products = (2 if c.down else 1) * (3 if c.definition.forward else 1)
    traffic = (_bytes([c.up, c.down]) + rows * (2 * width + (parts + 1) * inner) * c.x.itemsize) / 2
    product = Kernel(traffic, 0, c.definition.flops(c) / products, c.x.dtype, min(width, inner))
    moves = Kernel(rows * (4 * width + 5 * inner * bool(c.down)) * c.x.itemsize)
    return [*[product] * products, *[moves] * (3 if c.definition.forward else 1)]


@_prices("pir.linear_cross_entropy", "pir.linear_cross_entropy_grad", "pir.softmax_parts")
def _head_loss(c: Call) -> list[Kernel]:
    """For each chunk of rows: the logits, a softmax that reads them twice, and a product for each gradient."""
    rows, width = chunk_rows(c), c.x.shape[-1]
    inputs, logits = (c.x.with_shape((rows, size)) for size in (width, c.weight.size // max(width, 1)))
    tensors, flops = (inputs, c.weight, logits), 2 * rows * c.weight.size
    wanted = (c.results or [])[-3:-1] if "log_sum" in c.arguments or c.definition.grad else []
    kernels = [_product(flops, tensors, logits), Kernel((3 if any(wanted) else 2) * logits.nbytes, 0)]
    kernels += [_product(flops, tensors, made) for made, spec in zip((inputs, c.weight), wanted) if spec]
    return kernels * math.ceil(c.label.size / rows)


@_prices("add_grad", "subtract_grad", "expand_grad")
def _passed_on(c: Call) -> list[Kernel]:
    kernels = [Kernel(_bytes([c.out_grad, spec])) for spec in _made(c) if spec.size < c.out_grad.size]
    is_negated = c.definition.short_name == "subtract_grad" and c.y_grad
    return kernels + ([Kernel(2 * c.y_grad.nbytes)] if is_negated else [])


@_prices("multiply_grad", "divide_grad")
def _by_the_other(c: Call) -> Iterable[Kernel]:
    """A gradient is worked out at the full size, and then summed to that of its operand."""
    full = c.out_grad
    for grad, other in ((c.x_grad, c.y), (c.y_grad, c.x)):
        if grad:
            yield Kernel(_bytes([full, other, full]), full.size * (1 < other.size < full.size))
            yield from [Kernel(_bytes([full, grad]))] * (grad.size < full.size)


@_prices("square_grad", "pow_grad")
def _by_the_slope(c: Call) -> list[Kernel]:
    return [Kernel(2 * c.x.nbytes), Kernel(3 * c.x.nbytes)]


@_prices("swiglu", "swiglu_grad")
def _gated(c: Call) -> list[Kernel]:
    half = c.x.nbytes if c.y else c.x.nbytes / 2
    return [Kernel(2 * half), *[Kernel(3 * half)] * (3 if c.definition.forward else 1)]


@_prices("fused_rotary_position_embedding", "fused_rotary_position_embedding_grad")
def _rotation(c: Call) -> list[Kernel]:
    """A product with the cosines, and one with the sines for each half."""
    halves = [Kernel(1.5 * spec.nbytes, spec.size / 2) for spec in _made(c)]
    return [*(Kernel(2 * spec.nbytes, spec.size) for spec in _made(c)), *halves, *halves]


@_prices("add_n")
def _sums(c: Call) -> list[Kernel]:
    return [Kernel(3 * _bytes(_made(c)))] * (len(_read(c)) - 1)


@_prices("embedding", "c_embedding", "gather", "take_along_axis", "slice", "strided_slice")
def _picking(c: Call) -> list[Kernel]:
    return [Kernel(2 * _bytes(_made(c)))]


@_prices("assign_out_", "fill_")
def _overwriting(c: Call) -> list[Kernel]:
    return [Kernel(_bytes(_read(c)))]


@_prices("embedding_grad", "c_embedding_grad", "gather_grad", "take_along_axis_grad", "slice_grad")
def _scattering(c: Call) -> list[Kernel]:
    return [Kernel(_bytes(_made(c))), Kernel(2 * _bytes([c.out_grad]), c.out_grad.size)]


@_prices("softmax", "log_softmax", "softmax_grad", "log_softmax_grad")
def _softmax(c: Call) -> list[Kernel]:
    return [Kernel(_traffic(c), sum(spec.size for spec in _made(c)))]


@_prices("layer_norm_grad", "rms_norm_grad")
def _norm_grad(c: Call) -> list[Kernel]:
    """The input's gradient and the scale's each read both tensors."""
    return [Kernel(_traffic(c)), Kernel(2 * c.x.nbytes)]


@_prices("cross_entropy_with_softmax")
def _cross_entropy(c: Call) -> list[Kernel]:
    """A row of logits does not stay in the cache, so the softmax reads it three times. It is then exponentiated."""
    return [Kernel(4 * c.input.nbytes), Kernel(2 * c.input.nbytes)]


@bounded_cache
def kernels_of(c: Call, is_strided: bool = False) -> list[Kernel]:
    """For an op that is no view."""
    pricing = _PRICINGS.get(c.definition.name)
    return list(pricing(c)) if pricing else [_plain(c, is_strided)] if _read(c) or _made(c) else []


@bounded_cache
def op_seconds(c: Call, cluster: Cluster, is_strided: bool = False) -> float:
    return sum(kernel.seconds(cluster) for kernel in kernels_of(c, is_strided))
