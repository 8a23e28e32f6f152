"""What an op is, as data and as questions about one use of it. `OpDef` adds the hooks that build other ops."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from ...core.caching import bounded_cache
from ...core.diagnostics import PirError
from ..dist.tensors import Kind, Spec
from .rule import Rule

REQUIRED: Any = object()
_PORT = re.compile(r"(\w+)(\[\])?(\?)?(?::(shape|ints|int|int64|float))?")

DEFINITIONS: dict[str, OpSchema] = {}

# What `infer` gives: the result's kind, or a list with one for each result.
Inferred = Kind | list[Kind]
# A result has its operand's elements in another shape, some of them, in another order, as they are, or repeated.
Strides = Literal["regrouped", "cut", "transposed", "passed", "repeated"]


@dataclass(frozen=True)
class Attr:
    """An attribute, with the type that Paddle gives it.

    `kind` is bool, i32, i64, f32, f64, str, dtype, place, int_array or scalar, with `[]` for an array.
    """

    kind: str
    default: Any = REQUIRED


@dataclass(frozen=True)
class Port:
    """An operand or result in a signature.

    `x[]` is a list, and `x?` may be null. `x:shape` is read only for its shape and dtype. `axis:ints`,
    `axis:int` (32 bits), `axis:int64` and `p:float` are settings that Paddle passes as small tensors.
    """

    name: str
    is_list: bool
    optional: bool
    mark: str | None

    @cached_property
    def shape_only(self) -> bool:
        return self.mark == "shape"

    @cached_property
    def is_setting(self) -> bool:
        return self.mark is not None and self.mark != "shape"


def _ports(text: str) -> tuple[Port, ...]:
    ports: list[Port] = []
    for word in text.replace(",", " ").split():
        found = _PORT.fullmatch(word)
        if not found:
            raise ValueError(f"'{word}' is not an operand or result")
        ports.append(Port(found[1], bool(found[2]), bool(found[3]), found[4]))
    return tuple(ports)


class NotConstant(Exception):
    """A setting is computed at run time, so the compiler cannot tell what the op does with it."""


class Call:
    """One use of an op, without its placements. Equal uses share one `Call`.

    By name, it has each operand's `Spec` (a tuple for a list, None for a null), each setting's and each
    attribute's value, and each result's `Spec`. `results` is None while the op is being built.
    """

    def __init__(self, definition: OpSchema, arguments: Mapping[str, Any], results: Sequence[Any] | None) -> None:
        self.definition = definition
        self.arguments = arguments
        self.results = results
        self.is_verified = False
        self.__dict__.update(zip((port.name for port in definition.results), results or ()))
        self.__dict__.update((name, value) for name, value in arguments.items() if value is not NotConstant)

    def __getattr__(self, name: str) -> Any:
        if self.arguments.get(name) is NotConstant:
            raise NotConstant(name)
        raise AttributeError(f"{self.definition.name} has no '{name}'")

    def with_arguments(self, **changed: Any) -> Call:
        return _changed(self, *changed.items())

    @cached_property
    def sharding_rule(self) -> Rule:
        try:
            return self.definition.rule(self)
        except NotConstant:
            return Rule()


@bounded_cache
def _changed(call: Call, *items: tuple[str, Any]) -> Call:
    return Call(call.definition, {**call.arguments, **dict(items)}, call.results)


class OpSchema:
    """The part of a definition that builds nothing. The op's xDSL class and its traits are made from it."""

    name: ClassVar[str]
    # Operands and results in Paddle's order, as in "x, bias?, axis:ints -> out". See `Port`.
    signature: ClassVar[str] = "x -> out"
    attrs: ClassVar[Mapping[str, Attr]] = {}
    # The signature of `<name>_grad`, which is then defined too. It names this op's operands, results and
    # `<result>_grad`, and yields `<operand>_grad`.
    grad: ClassVar[str | None] = None
    # The gradient op's attributes, where they differ from this op's.
    grad_attrs: ClassVar[Mapping[str, Attr] | None] = None
    # Results that are an operand's own buffer, updated: result name to operand name.
    inplace: ClassVar[Mapping[str, str]] = {}
    # Results that are an operand's own buffer, unchanged.
    views: ClassVar[Mapping[str, str]] = {}
    # Also defines `<name>_`, which writes its first result over its first operand.
    has_inplace_form: ClassVar[bool] = False
    # The op stays although nothing uses its results.
    has_effect: ClassVar[bool] = False
    # It contracts its operands, as a matrix product, a convolution and attention do. Its precision is then "low". Such
    # ops decide placements and stages, and count towards MFU.
    is_product: ClassVar[bool] = False
    # It is a product with a one-hot matrix, which only copies rows.
    looks_up: ClassVar[bool] = False
    # How its results, and those of its gradient op, are views where tensors have strides.
    strides: ClassVar[Strides | None] = None
    grad_strides: ClassVar[Strides | None] = None
    # Under mixed precision, "low" ops get 16-bit operands and "high" ops float32 ones. The rest follow theirs.
    precision: ClassVar[Literal["low", "high"] | None] = None
    # The operands and results, of this op and of its gradient op, that stay in float32 although the op is "low".
    wide_ports: ClassVar[Sequence[str]] = ()
    # The emitted PyTorch program runs it as a whole, even if it has a formula.
    is_fused: ClassVar[bool] = False
    # How PyTorch runs it and its gradient op, if not by their formulas: a template such as "{x}.erfc()".
    in_torch: ClassVar[str | None] = None
    grad_in_torch: ClassVar[str | None] = None
    # Whether Paddle has an op of this name, if that is one of `pd_op`. Otherwise Paddle gets the formula.
    in_paddle: ClassVar[bool] = True
    # The op has a formula, and no rule or no gradient of its own. Passes that need those put the formula in its place.
    is_composite: ClassVar[bool] = False
    # The attributes and settings that only restate a type or a device. The proof compares all others.
    restated: ClassVar[Sequence[str]] = ()
    # The attribute that says where the rank's tile begins, along the dimension that `counts_along` names.
    position: ClassVar[str | None] = None
    # The proof can follow the op although `localize` adapts it: that only adapts types and positions, or has a lemma.
    is_proved_split: ClassVar[bool] = False
    # The members of its lists may be on different meshes, and each rank sees only its own.
    spans_meshes: ClassVar[bool] = False
    # Any number of operands and results, which the signature does not name.
    variadic: ClassVar[bool] = False
    has_regions: ClassVar[bool] = False
    is_known: ClassVar[bool] = True
    # The op gives its result a name, held in this attribute: it declares an input or a variable.
    declares: ClassVar[str | None] = None
    # The op gives its operand a name, held in this attribute: an output, or in startup a variable's first value.
    publishes: ClassVar[str | None] = None
    # The op only moves its operand to other placements.
    is_reshard: ClassVar[bool] = False
    # The op is one step of a reshard, and whether ranks then exchange data.
    is_step: ClassVar[bool] = False
    moves_data: ClassVar[bool] = False
    # The op takes a distributed tensor to the rank's own tile, or back.
    is_tile_cast: ClassVar[bool] = False
    # The op takes a tensor to its pieces on sub-meshes, or back.
    cuts_mesh: ClassVar[Literal["split", "join"] | None] = None
    # The op only arranges values: it runs nowhere and costs nothing. It may pack them into a list, or unpack one.
    is_plumbing: ClassVar[bool] = False
    packs: ClassVar[bool] = False
    unpacks: ClassVar[bool] = False
    # The op's regions are programs of their own, which see no outer value.
    is_isolated: ClassVar[bool] = False
    is_terminator: ClassVar[bool] = False
    # The operand that the op exponentiates, and that `pir-check` therefore makes large.
    logits: ClassVar[str | None] = None
    # The gradient op draws this op's random numbers again.
    grad_redraws: ClassVar[bool] = False
    # A user's own definition of this name takes its place.
    may_be_redefined: ClassVar[bool] = False
    # The op is an optimizer's update, with operands `param` and `grad`.
    is_optimizer: ClassVar[bool] = False
    # For a communication op of a dense program: all_reduce, all_gather, reduce_scatter, all_to_all, broadcast,
    # send, recv or exchange.
    communicates: ClassVar[str | None] = None
    # For a transfer between a device and its host, where the tensor goes.
    moves_to: ClassVar[Literal["host", "device"] | None] = None
    # For a gradient op, the op that it differentiates. For an in-place form, the op that it is a form of.
    forward: ClassVar[OpSchema | None] = None
    pure_form: ClassVar[OpSchema | None] = None

    def __init__(self) -> None:
        operands, _, results = self.signature.partition("->")
        self.operands, self.results = _ports(operands), _ports(results)
        self.operand_index = {port.name: index for index, port in enumerate(self.operands)}
        self.settings = [(index, port) for index, port in enumerate(self.operands) if port.is_setting]
        self.has_lists = self.variadic or "[]" in self.signature
        is_redrawn = self.forward is not None and self.forward.grad_redraws
        self.may_be_random = is_redrawn or type(self).is_random is not OpSchema.is_random
        self.dialect, _, self.short_name = self.name.partition(".")
        # An unknown op is taken at its name's word.
        self.may_write = bool(self.inplace) or (not self.is_known and self.name.endswith("_"))
        aliases = {**self.views, **self.inplace}
        # For each result that is an operand's own buffer, that operand's index.
        self.aliased_operands = {
            i: self.operand_index[aliases[port.name]] for i, port in enumerate(self.results) if port.name in aliases
        }

    @property
    def is_differentiable(self) -> bool:
        return False

    def infer(self, c: Call) -> Inferred:
        """The result's `Spec`, or a list with one entry for each result. A list result is a tuple.

        Raises `PirError` if the operands do not fit. The default is the first operand's type.
        """
        return getattr(c, self.operands[0].name)

    def rule(self, c: Call) -> Rule:
        """The sharding rule. Under the default, every tensor is replicated."""
        return Rule()

    def flops(self, c: Call) -> int:
        """Floating-point operations. The default is one for each element of the first result."""
        first = c.results[0] if c.results else None
        return first.size if isinstance(first, Spec) and first.is_float and self.operands else 0

    def grad_flops(self, c: Call, wanted: int) -> int:
        """Those of the gradient op for this call, where it yields `wanted` gradients."""
        return wanted * self.flops(c)

    def workspace(self, c: Call) -> int:
        """The bytes that the op, or its gradient op, holds only while it runs."""
        return 0

    def compiled_workspace(self, c: Call) -> int:
        """The same under `torch.compile`."""
        return self.workspace(c)

    def counts_along(self, c: Call) -> tuple[str, int] | None:
        """The operand and the dimension on whose positions the result depends, also for the gradient op's call."""
        return None

    def is_random(self, c: Call) -> bool:
        return False

    def needs_host(self, c: Call) -> bool:
        """Whether the op seeds a generator or reads a tensor on the host each time that it runs."""
        return self.is_random(c)

    def is_pure(self, c: Call) -> bool:
        """Whether the op may be compiled as one function with its neighbours."""
        return not (self.needs_host(c) or self.communicates or self.declares or self.publishes)

    def reads_on_device(self, c: Call, setting: str) -> bool:
        """Whether the op uses that setting as a tensor if it is computed at run time. Otherwise the host reads it."""
        return False

    def index_limits(self, c: Call) -> dict[str, int]:
        """For each operand that holds indices, the bound that they stay below."""
        return {}

    def special_indices(self, c: Call) -> dict[str, int]:
        """For each such operand, the index that it treats apart, as an ignored label."""
        return {}

    def constant(self, c: Call) -> tuple[float, ...] | None:
        """The flat elements of the result, where the attributes alone give them."""
        return None

    def grad_needs_host(self, g: Call) -> bool:
        return False

    def grad_is_pure(self, g: Call) -> bool:
        return not self.grad_needs_host(g)

    def grad_infer(self, g: Call) -> Inferred:
        """Overrides the gradient op's `infer`, which by default gives each gradient its operand's type."""
        return None

    def grad_rule(self, g: Call, derived: Rule) -> Rule:
        """Adjusts the gradient op's rule, which is derived from this op's."""
        return derived


def register(definition: OpSchema) -> None:
    earlier = DEFINITIONS.get(definition.name)
    if (
        earlier is not None
        and earlier.is_known
        and not (earlier.forward or earlier.pure_form or earlier).may_be_redefined
    ):
        raise PirError(f"the op {definition.name} is defined twice", hint="give yours a name in a dialect of your own")
    DEFINITIONS[definition.name] = definition
