"""The ops of a step that does not fit its device: a loop over tiles, and transfers to the host's memory and back."""

from __future__ import annotations

from ...core.diagnostics import require
from ..dist.tensors import Spec
from ..opdef.definition import OpDef
from ..opdef.schema import Attr, Call, Inferred


class Tiled(OpDef):
    """Runs its region in at most `count` pieces. In each, it sees a piece of each operand, cut along `dims`.

    The region has the types of the whole tensors, and gives what it would give in one piece. Its ops' sharding rules
    say along which dimension each result is joined, or that the pieces' results are added up.
    """

    name = "pir.tiled"
    signature = "->"
    attrs = {"count": Attr("i64"), "dims": Attr("i64[]")}
    variadic = True
    has_regions = True

    def infer(self, c: Call) -> Inferred:
        require(isinstance(c.count, int) and c.count > 0, "count starts at 1")
        require(c.inputs and len(c.inputs) == len(c.dims), "needs operands, and an entry of dims for each")
        for spec, dim in zip(c.inputs, c.dims):
            require(isinstance(spec, Spec) and 0 <= dim < spec.ndim, f"{spec} has no dimension {dim}")
        return list(c.results or ())

    def flops(self, c: Call) -> int:
        return 0


class _Transfer(OpDef):
    """It only starts. Like a collective with `async_op`, it has one `pir.wait`."""

    has_effect = True

    def flops(self, c: Call) -> int:
        return 0

    def needs_host(self, c: Call) -> bool:
        return True


class Offload(_Transfer):
    """Starts a copy to the host's pinned memory. Only `pir.fetch` can read that."""

    name = "pir.offload"
    moves_to = "host"


class Fetch(_Transfer):
    """Starts a copy to the device, of a result of `pir.offload` or of a variable that is marked `on_host`."""

    name = "pir.fetch"
    moves_to = "device"


class WriteBack(_Transfer):
    """Starts to write a fetched copy over its variable. `started` has no elements, and is there for the `pir.wait`."""

    name = "pir.write_back_"
    signature = "x, variable -> started, variable_out"
    inplace = {"variable_out": "variable"}
    moves_to = "host"

    def infer(self, c: Call) -> Inferred:
        require(c.x is c.variable, f"x is {c.x}, but variable is {c.variable}")
        return [c.x.with_shape((0,)), c.variable]
