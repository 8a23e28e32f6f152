"""What an op asks of a device: kernels, each of which takes the longer of its arithmetic and its memory traffic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..dist.tensors import Spec, specs_of
from .schema import Call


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
    # For attention, how many keys a query sees, and which of the device's kernels it is.
    keys: float = 0
    method: str = "fastest"


def bytes_of(specs: Iterable[Spec | None]) -> int:
    return sum(abs(spec.nbytes) for spec in specs if spec)


def read_by(c: Call) -> list[Spec]:
    if c.definition.variadic:
        return [spec for kind in c.arguments["inputs"] for spec in specs_of(kind)]
    ports = (port for port in c.definition.operands if port.mark is None)
    return [spec for port in ports for spec in specs_of(c.arguments[port.name])]


def made_by(c: Call) -> list[Spec]:
    return [spec for kind in c.results or () for spec in specs_of(kind)]


def traffic_of(c: Call) -> int:
    """Of reading each operand and writing each result once."""
    return bytes_of(read_by(c)) + bytes_of(made_by(c))


def product_kernel(flops: float, tensors: Sequence[Spec], made: Spec) -> Kernel:
    rows = tuple(spec.shape[-1] for spec in tensors if spec.ndim)
    return Kernel(bytes_of(tensors), 0, flops, made.dtype, flops / 2 / max(made.size, 1), rows)


# The rest are hooks that several definitions share.


def picking(_: object, c: Call) -> list[Kernel]:
    """It reads only what it yields."""
    return [Kernel(2 * bytes_of(made_by(c)))]


def scattering(_: object, g: Call) -> list[Kernel]:
    """It clears the result, and adds the gradient at its places."""
    return [Kernel(bytes_of(made_by(g))), Kernel(2 * bytes_of([g.out_grad]), g.out_grad.size)]


def overwriting(_: object, c: Call) -> list[Kernel]:
    return [Kernel(bytes_of(read_by(c)))]


def summing(_: object, g: Call) -> list[Kernel]:
    """It passes the gradient on, and sums it for an operand that was broadcast."""
    return [Kernel(bytes_of([g.out_grad, spec])) for spec in made_by(g) if spec.size < g.out_grad.size]


def normalizing_gradient(_: object, g: Call) -> list[Kernel]:
    """The input's gradient and the scale's each read both tensors."""
    return [Kernel(traffic_of(g)), Kernel(2 * g.x.nbytes)]
