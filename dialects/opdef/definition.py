"""`OpDef`: everything that passes know about an op, stated once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from xdsl.ir import SSAValue

from ...core.caching import bounded_cache
from ..dist.tensors import specs_of
from .calls import call_of
from .emit import Emitter
from .gradient import emit_gradient, gradient_of
from .local import Local
from .operation import Op, is_list, kind_of, spec_of
from .schema import DEFINITIONS, Call, Inferred, NotConstant, OpSchema, Port, register
from .terms import Term
from .work import Kernel

# What stands for an op's results: a value, a list of them for a list or for several results, or None.
Emitted = SSAValue | Sequence[SSAValue | Sequence[SSAValue] | None] | None
Formula = Term | Sequence[Term | None]
Gradients = Mapping[str, SSAValue | list[SSAValue] | None]


class OpDef(OpSchema):
    """Subclass this with a `name` to add an op. `OpSchema` lists the other fields and hooks."""

    def __init_subclass__(cls) -> None:
        if "name" not in cls.__dict__:
            return
        # Either of the two implies the other.
        if cls.is_product or cls.precision == "low":
            cls.is_product, cls.precision = True, cls.precision or "low"
        is_complete = cls.rule is not OpSchema.rule and (cls.grad is not None or cls.backward is not OpDef.backward)
        cls.is_composite = cls.formula is not OpDef.formula and not (is_complete or cls.is_fused)
        definition = cls()
        register(definition)
        if cls.pure_form is not None:
            return
        if cls.grad is not None:
            register(gradient_of(definition))
        if cls.has_inplace_form:
            written = {definition.results[0].name: definition.operands[0].name}
            doc = f"`{definition.short_name}`, written over its first operand."
            define(f"{cls.name}_", cls, doc, inplace=written, pure_form=definition)

    def infer(self, c: Call) -> Inferred:
        """With a formula, the default is what that yields."""
        if type(self).formula is OpDef.formula:
            return super().infer(c)
        b = Emitter()
        operands = [_stand_in(b, port, c.arguments[port.name]) for port in self.operands]
        return [term and term.spec for term in _terms(b, c, operands)]

    def localize(self, c: Call, local: Local) -> Emitted:
        """Adapts the op to one rank's tiles, where running it on them unchanged would be wrong.

        Either updates it through `local` and returns None, or emits other ops and returns their results.
        """
        return None

    def backward(self, c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]) -> Gradients:
        """Emits the gradients of the `needed` operands, and returns them by operand name.

        `v` has the op's operands, its results and each `<result>_grad`, which is None where there is none.
        The default emits the op that `grad` declares.
        """
        return emit_gradient(c, b, v, needed)

    def grad_localize(self, g: Call, local: Local) -> Emitted:
        """The gradient op's `localize`."""
        return None

    def formula(self, c: Call, t: SimpleNamespace) -> Formula:
        """The op in other ops: a term for each result. `t` has a `Term` for each operand, or None for a null.

        It stands in wherever the op has no kernel, and the proof reads it in the op's place.
        """
        raise NotImplementedError

    def grad_formula(self, g: Call, t: SimpleNamespace) -> Formula:
        """The gradient op's `formula`."""
        raise NotImplementedError

    def kernels(self, c: Call, /) -> Iterable[Kernel]:
        """What a device runs for the op. The default is one kernel, which passes over each tensor once."""
        raise NotImplementedError

    def grad_kernels(self, g: Call, /) -> Iterable[Kernel]:
        raise NotImplementedError

    @property
    def is_differentiable(self) -> bool:
        return self.grad is not None or type(self).backward is not OpDef.backward


def define(name: str, base: type[OpDef], doc: str, **fields: object) -> OpSchema:
    """Defines an op that differs from `base` only in data."""
    type(base.__name__, (base,), {"name": name, "__doc__": doc, **fields})
    return DEFINITIONS[name]


@bounded_cache
def hook_of(definition: OpSchema, name: str) -> Any:
    """The method that a definition overrides. A gradient op's is `grad_<name>` of its forward op."""
    for owner, method in ((definition.forward, f"grad_{name}"), (definition, name)):
        if isinstance(owner, OpDef) and getattr(type(owner), method) is not getattr(OpDef, method):
            return getattr(owner, method)
    return None


def localizer_of(definition: OpSchema) -> Callable[[Call, Local], Emitted] | None:
    """The hook that adapts an op to one rank's tiles, if it has one."""
    return hook_of(definition, "localize")


def has_formula(definition: OpSchema) -> bool:
    return hook_of(definition, "formula") is not None


def _stand_in(b: Emitter, port: Port, argument: Any) -> SSAValue:
    if argument is NotConstant:
        raise NotConstant(port.name)
    return b.operand(port, argument) if port.is_setting else b.raw("pd_op.data", [], [argument]).results[0]


def _terms(b: Emitter, c: Call, operands: Sequence[SSAValue]) -> Sequence[Term | None]:
    terms: dict[str, Term | list[Term] | None] = dict.fromkeys(c.definition.operand_index)
    for port, value in zip(c.definition.operands, operands):
        if is_list(value):
            terms[port.name] = [
                Term(b, member) for member in b.raw("pir.split", [value], specs_of(kind_of(value))).results
            ]
        else:
            terms[port.name] = spec_of(value) and Term(b, value)
    found = hook_of(c.definition, "formula")(c, SimpleNamespace(**terms))
    return [found] if isinstance(found, Term) else found


def emit_formula(b: Emitter, op: Op, operands: Sequence[SSAValue] | None = None) -> list[SSAValue | None]:
    """Returns what stands for each of the op's results. `operands` take the place of its own."""
    terms = _terms(b, call_of(op), op.operand_values if operands is None else operands)
    pairs = zip(terms, map(spec_of, op.results), strict=True)
    return [spec and term and term.to(spec.dtype).value for term, spec in pairs]
