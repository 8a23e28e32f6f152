"""Where the tensors are that outlive a job: variables, and the members of lasting buckets."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from ...analysis.execution.buckets import Buckets
from ...analysis.execution.runs import Layers
from ...analysis.execution.storage import Buffer, buffer_spec
from ...analysis.layers import OUTSIDE
from ...dialects.opdef.operation import Op, spec_of
from .literals import Code, dtype_literal, identifier, indexed, literal
from .values import Values


class Homes:
    """`variables` has the key of each buffer that is a variable, or that stands for one."""

    def __init__(self, values: Values, variables: Mapping[Buffer, str], layers: Layers, buckets: Buckets) -> None:
        self.values, self.variables, self.buckets = values, variables, buckets
        storage, counts = buckets.execution.storage, Counter[int | None]()
        self.spans = {storage.of(value): members for value, members in buckets.spans.items()}
        self.gradients: dict[Buffer, str] = {}
        for member in buckets.gradients:
            layer = layers.of_value(member) or OUTSIDE
            place = None if layer == OUTSIDE else layer.number
            counts[place] += 1
            self.gradients[storage.of(member)] = f"{'' if place is None else f'{place}.'}gradient_{counts[place]}"

    def _key(self, member: SSAValue) -> Code:
        buffer = self.buckets.execution.storage.of(member)
        return indexed(self.variables.get(buffer) or self.gradients[buffer])

    def is_at_home(self, buffer: Buffer) -> bool:
        return buffer in self.variables or buffer in self.gradients or buffer in self.spans

    def name(self, buffer: Buffer) -> Code:
        spec = buffer_spec(buffer)
        if buffer in self.variables:
            key = self.variables[buffer]
            return self.values.outer(f"state[{indexed(key)}]", identifier(re.split(r"\.\d+\.", key)[-1]), spec)
        if buffer in self.gradients:
            return self.values.outer(f"rank.gradients[{indexed(self.gradients[buffer])}]", "gradient", spec)
        assert spec is not None
        return self.span(self.spans[buffer], spec.shape)

    def span(self, members: Sequence[SSAValue], shape: tuple[int, ...]) -> Code:
        """The memory of some neighbours in a bucket, as one tensor."""
        if len(members) == 1 and spec_of(members[0]).shape == shape:
            return self.name(self.buckets.execution.storage.of(members[0]))
        expression = f"rank.span({self._key(members[0])},¶{self._key(members[-1])}, {literal(shape)})"
        return self.values.outer(expression, "joined", spec_of(members[0]).with_shape(shape))

    def is_spent(self, op: Op, value: SSAValue) -> bool:
        """Whether a bucket or an accumulator holds the value, and nothing reads that again after this op."""
        position, buffer = self.buckets.position.get(op), self.buckets.execution.storage.of(value)
        if position is not None and buffer in self.variables:
            return self.buckets.is_cleared_after(value, position, position)
        return position is not None and buffer in self.spans and self.buckets.last_read(value) <= position

    def tables(self) -> tuple[list[Code], list[tuple[Code, tuple[int, ...], Code]]]:
        """The keys of each bucket's members, and the types of those that are no variables."""
        rows = [Code(f"⟦{'¦'.join(map(self._key, row))}⟧") for row in self.buckets.rows]
        specs = ((member, spec_of(member)) for member in self.buckets.gradients)
        return rows, [(self._key(member), spec.shape, dtype_literal(spec.dtype)) for member, spec in specs]
