"""Paddle's structural ops, and the ops that hold a module's programs."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace

from ...core.diagnostics import PirError, require
from ..dist.tensors import Spec
from ..opdef.definition import Gradients, OpDef
from ..opdef.emit import Emitter
from ..opdef.rule import ANY_REDUCTION, Rule, factors
from ..opdef.schema import Attr, Call, Inferred
from .types import as_member


class Declaration(OpDef):
    """An op whose result comes from outside the program. Its type is whatever it declares."""

    signature = "-> out"

    def infer(self, c: Call) -> Inferred:
        require(c.results, "needs a result type")
        return c.out

    def rule(self, c: Call) -> Rule:
        return Rule({"out": factors(c.out.ndim)})


class Parameter(Declaration):
    """A variable that lives from step to step."""

    name = "pir.parameter"
    declares = "parameter_name"


class KeywordArgument(Declaration):
    """A keyword argument of Paddle's top block: a variable, found by `name`."""

    name = "pir.keyword_argument"
    declares = "name"


class Publication(OpDef):
    signature = "x ->"
    has_effect = True

    def rule(self, c: Call) -> Rule:
        return Rule({"x": factors(c.x.ndim)}, linear=["x"], carries=ANY_REDUCTION)


class SetParameter(Publication):
    """Gives a variable its value."""

    name = "pir.set_parameter"
    publishes = "parameter_name"


class ShadowOutput(Publication):
    """Names an output. In a startup program, it gives a variable its value."""

    name = "pir.shadow_output"
    publishes = "output_name"


class Null(OpDef):
    """Stands for an optional operand that is left out."""

    name = "pir.null"
    is_plumbing = True
    signature = "->"
    variadic = True

    def infer(self, c: Call) -> Inferred:
        return [None]


class Combine(OpDef):
    """Makes a list of its operands. A write to the list reaches them."""

    name = "pir.combine"
    is_plumbing = packs = True
    signature = "->"
    variadic = True

    def infer(self, c: Call) -> Inferred:
        return [tuple(map(as_member, c.inputs))]


class ListMembers(OpDef):
    """Yields each member of a list."""

    name = "pir.split"
    is_plumbing = unpacks = True
    signature = "->"
    variadic = True

    def infer(self, c: Call) -> Inferred:
        require(len(c.inputs) == 1 and isinstance(c.inputs[0], tuple), "takes one list")
        return list(c.inputs[0])


class ListItem(OpDef):
    """Yields one member of a list."""

    name = "pir.slice"
    is_plumbing = unpacks = True
    signature = "x[] -> out"
    attrs = {"index": Attr("i32")}

    def infer(self, c: Call) -> Inferred:
        require(0 <= c.index < len(c.x), f"index {c.index} is out of range for a list of {len(c.x)}")
        return c.x[c.index]


class StructuralOp(OpDef):
    signature = "->"
    variadic = True
    has_effect = True

    def infer(self, c: Call) -> Inferred:
        return []


class Yield(StructuralOp):
    """Ends a region of `if` or `while`. It is Paddle's `cf.yield`."""

    name = "pir.yield"
    is_terminator = True


class StartupProgram(StructuralOp):
    """Holds the startup program, which runs once and sets the variables."""

    name = "pir.startup"
    is_isolated = True
    has_regions = True


class Program(StructuralOp):
    """Holds the program that the listed `ranks` run. `jobs` is its schedule, and `rings` its concrete groups."""

    name = "pir.program"
    is_isolated = True
    has_regions = True


class Schedule(StructuralOp):
    """Says that a step has `micro_batches` micro-batches and one update. `order` lists each of `stages`' jobs.

    With `sends_early`, a transfer is placed where its tensor is ready, instead of where it is needed.
    """

    name = "pir.schedule"


class Exchange(OpDef):
    """Each rank receives the boxes of its `dst` tile that its `src` tile lacks.

    A rank outside the source mesh has a null operand, and one outside the target mesh a null result.
    """

    name = "pir.exchange"
    signature = "->"
    variadic = True
    attrs = {"src": Attr("any"), "dst": Attr("any")}
    has_effect = True
    communicates = "exchange"

    def infer(self, c: Call) -> Inferred:
        if not all(isinstance(layout, Spec) for layout in (c.src, c.dst)) or c.src.plain is not c.dst.plain:
            raise PirError("src and dst should be layouts of one tensor")
        require(len(c.inputs) == 1 and len(c.results or ()) == 1, "takes one operand and has one result")
        return list(c.results or ())


class Wait(OpDef):
    """Waits for an op with `async_op`, which has only started. Nothing else may read its result.

    `source` is what that op is still reading, which must stay as it is until here.
    """

    name = "pir.wait"
    signature = "x, source? -> out"
    views = {"out": "x"}
    has_effect = may_be_redefined = True

    def flops(self, c: Call) -> int:
        return 0


class PassThrough(OpDef):
    """The same tensor, with the placements of the result type."""

    is_reshard = True

    def rule(self, c: Call) -> Rule:
        return Rule(dict.fromkeys(("x", "out"), factors(c.x.ndim)), linear=["x"], carries=ANY_REDUCTION)

    def flops(self, c: Call) -> int:
        return 0

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        return {"x": v.out_grad}
