"""Gradient ops, which take their types and sharding rules from the op that they differentiate."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from xdsl.ir import SSAValue

from ...core.diagnostics import require
from .emit import Emitter
from .rule import WHOLE, Rule
from .schema import DEFINITIONS, Call, Inferred, NotConstant, OpSchema

# What a gradient op has in common with its forward op.
_SHARED = ("is_product", "looks_up", "precision", "wide_ports", "is_fused", "restated", "position", "is_proved_split")


class Gradient(OpSchema):
    @property
    def _forward(self) -> OpSchema:
        assert self.forward is not None
        return self.forward

    def _forward_call(self, g: Call) -> Call:
        """The forward op's call, as far as the gradient op shows it."""
        known = {**dict(zip((port.name for port in self.results), g.results or ())), **g.arguments}

        def find(name: str, missing: Any) -> Any:
            return known[name] if name in known else known.get(f"{name}_grad", missing)

        forward = self._forward
        arguments = {port.name: find(port.name, NotConstant if port.is_setting else None) for port in forward.operands}
        arguments |= {name: known.get(name, attr.default) for name, attr in forward.attrs.items()}
        return Call(forward, arguments, [find(port.name, None) for port in forward.results])

    def infer(self, c: Call) -> Inferred:
        custom = self._forward.grad_infer(c)
        if custom is not None:
            return custom
        forward = self._forward
        incoming = next(port.name for port in self.operands if port.name.endswith("_grad"))
        if all(port.name in self.operand_index for port in forward.operands):
            self._check_incoming(c, incoming)
        elif len(self.results) == 1:
            self._check_same_shapes(c, incoming)
        return [c.arguments.get(port.name.removesuffix("_grad"), c.arguments[incoming]) for port in self.results]

    def _check_incoming(self, c: Call, incoming: str) -> None:
        call = self._forward_call(c)
        try:
            outs = self._forward.infer(call)
        except NotConstant:
            return
        names = [port.name for port in self._forward.results]
        out = outs[names.index(incoming.removesuffix("_grad"))] if isinstance(outs, list) else outs
        self._check_shape(c, incoming, out)

    def _check_same_shapes(self, c: Call, incoming: str) -> None:
        self._check_shape(c, incoming, c.arguments.get(incoming.removesuffix("_grad")))

    @staticmethod
    def _check_shape(c: Call, incoming: str, out: Any) -> None:
        given = c.arguments[incoming]
        if out is not None and not isinstance(out, tuple) and out.is_known and given.is_known:
            require(out.shape == given.shape, f"{incoming} is {given}, but the forward op yields {out}")

    def rule(self, c: Call) -> Rule:
        forward = self._forward.rule(self._forward_call(c))
        # What the forward op reduces by itself stays whole, unless `grad_rule` frees it.
        whole = str.maketrans(dict.fromkeys(forward.exchanged, WHOLE))
        dims: dict[str, Any] = {}
        for port in (*self.operands, *self.results):
            found = forward.dims.get(port.name, forward.dims.get(port.name.removesuffix("_grad")))
            if found is not None:
                dims[port.name] = found.translate(whole) if isinstance(found, str) else list(found)
        incoming = "+".join(port.name for port in self.operands if port.name.endswith("_grad"))
        complete = all(port.name in dims or getattr(c, port.name) is None for port in self.results)
        return self._forward.grad_rule(c, Rule(dims, linear=[incoming], along=forward.along) if complete else Rule())

    def flops(self, c: Call) -> int:
        wanted = sum(result is not None for result in c.results or ())
        try:
            return self._forward.grad_flops(self._forward_call(c), wanted)
        except NotConstant:
            return 0

    def workspace(self, c: Call) -> int:
        return self._forward.workspace(c)

    def compiled_workspace(self, c: Call) -> int:
        return self._forward.compiled_workspace(c)

    def needs_host(self, c: Call) -> bool:
        return self._forward.grad_needs_host(c)

    def is_pure(self, c: Call) -> bool:
        return self._forward.grad_is_pure(c)


def gradient_of(forward: OpSchema) -> OpSchema:
    fields = {
        "name": f"{forward.name}_grad",
        "__doc__": f"The gradient of `{forward.short_name}`.",
        "signature": forward.grad,
        "attrs": forward.attrs if forward.grad_attrs is None else forward.grad_attrs,
        "strides": forward.grad_strides,
        "in_torch": forward.grad_in_torch,
        "in_paddle": forward.in_paddle,
        "forward": forward,
        **{name: getattr(forward, name) for name in _SHARED},
    }
    return type("Gradient", (Gradient,), fields)()


def emit_gradient(
    c: Call, b: Emitter, v: SimpleNamespace, needed: Collection[str]
) -> dict[str, SSAValue | list[SSAValue]]:
    forward = c.definition.pure_form or c.definition
    gradient = DEFINITIONS[f"{forward.name}_grad"]
    names = [port.name.removesuffix("_grad") for port in gradient.results]
    if not any(name in needed for name in names):
        return {}
    arguments = {port.name: getattr(v, port.name) for port in gradient.operands}
    arguments |= {name: c.arguments[name] for name in gradient.attrs if name in forward.attrs}
    types = [c.arguments[name] if name in needed else None for name in names]
    values = b.emit(gradient.name, results=types, **arguments)
    return {name: value for name, value in zip(names, values if len(names) > 1 else [values]) if name in needed}
