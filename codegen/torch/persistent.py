"""The persistent buffers, which outlive a job: variables, the members of lasting buckets, and weights in 8 bits."""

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
from .statements import Outers
from .syntax import Code, Items, call, code, dtype_literal, identifier, numbered


class PersistentBuffers:
    def __init__(
        self,
        outers: Outers,
        variables: Mapping[Buffer, str],
        layers: Layers,
        buckets: Buckets,
        given: Mapping[Buffer, Code] | None = None,
    ) -> None:
        """`variables` has the key of each buffer that is a variable, or that stands for one.

        `given` has the code for what a loop hands to the program for one tile.
        """
        self.given = given or {}
        self.outers = outers
        self.variables = variables
        self.buckets = buckets
        self.storage = buckets.execution.storage
        self.spans = {self.storage.of(value): members for value, members in buckets.spans.items()}
        # The key of each that is no variable. It begins with its layer's number, for a loop to count.
        self.lasting: dict[Buffer, str] = {}
        counts: Counter[str] = Counter()
        for kind, values in (("gradient", buckets.gradients), ("quantized", buckets.per_update)):
            for value in values:
                layer = layers.of_value(value) or OUTSIDE
                stem = kind
                if layer != OUTSIDE:
                    stem = f"{layer.number}.{kind}"
                counts[stem] += 1
                self.lasting[self.storage.of(value)] = f"{stem}_{counts[stem]}"

    def __contains__(self, buffer: Buffer) -> bool:
        return any(buffer in table for table in (self.variables, self.lasting, self.spans, self.given))

    def _key(self, member: SSAValue) -> Code:
        buffer = self.storage.of(member)
        return numbered(self.variables.get(buffer) or self.lasting[buffer])

    def code_for(self, buffer: Buffer) -> Code:
        if buffer in self.given:
            return self.given[buffer]
        spec = buffer_spec(buffer)
        if buffer in self.variables:
            key = self.variables[buffer]
            within_layer = re.split(r"\.\d+\.", key)[-1]
            return self.outers.of(code("rank.state[{key}]", key=numbered(key)), identifier(within_layer), spec)
        if buffer in self.lasting:
            key = self.lasting[buffer]
            return self.outers.of(code("rank.lasting[{key}]", key=numbered(key)), key.strip("0123456789._"), spec)
        assert spec is not None
        return self.span(self.spans[buffer], spec.shape)

    def span(self, members: Sequence[SSAValue], shape: tuple[int, ...]) -> Code:
        """The memory of some neighbours in a bucket, as one tensor."""
        if len(members) == 1 and spec_of(members[0]).shape == shape:
            return self.code_for(self.storage.of(members[0]))
        expression = call("rank.span", self._key(members[0]), self._key(members[-1]), shape)
        return self.outers.of(expression, "joined", spec_of(members[0]).with_shape(shape))

    def is_spent(self, op: Op, value: SSAValue) -> bool:
        """Whether a bucket or an accumulator holds the value, and nothing reads that again after this op."""
        position = self.buckets.position.get(op)
        if position is None:
            return False
        buffer = self.storage.of(value)
        if buffer in self.variables:
            return self.buckets.is_cleared_after(value, position, position)
        return buffer in self.spans and self.buckets.last_read(value) <= position

    def bucket_members(self) -> list[Items]:
        return [Items(map(self._key, members)) for members in self.buckets.rows]

    def lasting_types(self) -> list[tuple[Code, tuple[int, ...], Code]]:
        members = [*self.buckets.gradients, *self.buckets.per_update]
        return [(self._key(member), spec_of(member).shape, dtype_literal(spec_of(member).dtype)) for member in members]
