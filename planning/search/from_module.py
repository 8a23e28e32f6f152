"""A model of PyTorch. The search scales the rows of a shallow trace, and only a plan's program is traced whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from ...analysis.cost.cluster import Cluster
from ...analysis.layers import Layer
from ...core.diagnostics import PirError, require, without_warnings
from ...dialects.dist.tensors import DYNAMIC, Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import kind_of, retype
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import all_ops, body_ops, clone_module, is_weight, name_of, set_body
from ...dialects.pir.verify import verify_module
from ...formats.torch.models import Imported, read_model
from ...formats.torch.plans import own_styles
from ...formats.torch.shallow import layers_skipped
from ...transforms.backward import find_loss
from ...transforms.framework.base import Pass
from ...transforms.fuse_attention import fuse_attention
from ...transforms.shard.styles import declare_parts
from .from_program import Program
from .layout import Layout
from .row_sums import Merging, float_constants, row_sums
from .sampling import layers_of
from .stages import Price
from .training import lowered

# The sample has so many rows that a size tells whether it counts them.
_PRIMES = (251, 257, 263, 269, 271, 277)


def with_rows(batch: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Only the types count. A tensor without dimensions has no rows."""
    return {
        key: torch.empty(rows, *x.shape[1:], dtype=x.dtype, device="meta") if torch.is_tensor(x) and x.ndim else x
        for key, x in batch.items()
    }


def _rescaled(module: ModuleOp, prime: int, rows: int) -> ModuleOp:
    """Good enough for a price, but not to be trained."""

    def scaled(value: Any) -> Any:
        if isinstance(value, Spec):
            return value.with_shape(scaled(value.shape))
        if isinstance(value, tuple):
            return tuple(map(scaled, value))
        counts_rows = type(value) in (int, float) and 0 < abs(value) < 1 << 53 and value % prime == 0
        return scaled(value // prime) * rows if counts_rows else value

    module = clone_module(module)
    for op in all_ops(module):
        for result in op.results:
            retype(result, scaled(kind_of(result)))
        for name in op.definition.attrs.keys() & op.attributes.keys() - {"values"}:
            op.set_attr(name, scaled(op.attr(name)))
    verify_module(module)
    return module


def _scale_loss(module: ModuleOp, micro_batches: int) -> None:
    """The update averages the micro-batches, which then gives their sum."""
    block = module.body.block
    output = find_loss(body_ops(block), "loss")
    scaled = Term(Emitter().like(output), output.operand_values[0]) * micro_batches
    output.set_operand(0, scaled.value)
    block.insert_ops_before(scaled.b.ops, output)


class Traced(Program):
    """`is_whole` says which weights may not be declared in parts. `outputs` are as for `read_model`."""

    is_shallow = True
    merging: dict[str, Merging]

    def __init__(
        self,
        model: Any,
        example: Mapping[str, Any],
        cluster: Cluster,
        global_batch: int,
        optimizer: Pass,
        is_whole: Callable[[str], bool] = lambda _: False,
        outputs: Collection[str] | None = (),
    ) -> None:
        require(any(torch.is_tensor(x) and x.ndim for x in example.values()), "the example has no tensor with rows")
        self.model, self.example, self.is_whole, self.outputs = model, example, is_whole, outputs
        sizes = {
            size
            for x in (*model.parameters(), *model.buffers(), *filter(torch.is_tensor, example.values()))
            for size in x.shape
        }
        self.prime = next((prime for prime in _PRIMES if all(size % prime for size in sizes if size)), _PRIMES[0])
        self.own_styles, self.samples = own_styles(model), dict[int, ModuleOp]()
        self.sampled, skipped = self._shallow(self.prime)
        super().__init__(self.sampled, None, cluster, global_batch, optimizer)
        layers = layers_of(body_ops(self.sampled.body.block))
        if layers != self.fused_layers:
            # The loss has taken in a head that counts as a layer, so the model is priced whole.
            self.is_shallow, layers = False, []
            self.sampled = self._shallow(self.prime)[0]
            super().__init__(self.sampled, None, cluster, global_batch, optimizer)
        self.batch, self.has_free_rows = DYNAMIC, True
        self.mixes_rows, self.merging = row_sums(self.sampled, self.prime)
        if "sum" in self.merging.values() and not self._has_same_constants():
            self.merging = {name: "none" if way == "sum" else way for name, way in self.merging.items()}
        if self.mixes_rows:
            self.why_uncut = "the model mixes the rows of a batch"
        elif self.merging.get("loss") == "none":
            self.why_uncut = "the loss is not a sum over the rows, nor a mean by one count"
        stand_ins = list[tuple[Layer, Layer]]()
        for layer in layers:
            following = ((layer.family, number) for number in itertools.count(layer.number + 1))
            stand_ins += [(layer, layer)]
            stand_ins += [
                (Layer(*key), Layer(key[0], skipped[key]))
                for key in itertools.takewhile(skipped.__contains__, following)
            ]
        self.stand_ins, self.layers = stand_ins, len(stand_ins) or self.layers
        self.budget = max(self.budget // 2, 8)

    def _has_same_constants(self) -> bool:
        """A factor such as `0.5 / rows` makes a mean look like a sum."""
        return float_constants(self._shallow(self.prime + 1)[0]) == float_constants(self.sampled)

    def read(self, batch: Mapping[str, Any], loads: bool = True, micro_batches: int = 1) -> Imported:
        imported = read_model(self.model, batch, self.outputs, widens=True, loads=loads)
        if micro_batches > 1 and self.merging.get("loss") == "sum":
            _scale_loss(imported.module, micro_batches)
        fuse_attention(imported.module.body.block, finds_written_out=False)
        declare_parts(imported.module.body.block, self.is_whole)
        return imported

    def _shallow(self, rows: int) -> tuple[ModuleOp, dict[tuple[str, int], int]]:
        with without_warnings():
            try:
                with layers_skipped(self.model) if self.is_shallow else nullcontext({}) as skipped:
                    module = self.read(with_rows(self.example, rows), loads=False).module
            except PirError:
                # A layer may read what another has left for it.
                return self.read(with_rows(self.example, rows), loads=False).module, {}
        prefixes = tuple(f"{path}.{number}." for path, number in skipped)
        block = module.body.block
        set_body(
            block,
            [
                op
                for op in body_ops(block)
                if not (is_weight(op) and name_of(op).startswith(prefixes) and not op.results[0].first_use)
            ],
        )
        return module, skipped

    def fewest_rows(self) -> int:
        return 2

    def _with_rows(self, batch: int, is_sample: bool) -> ModuleOp:
        if not is_sample:
            return self.read(with_rows(self.example, batch), micro_batches=self.global_batch // batch).module
        with suppress(PirError):
            return _rescaled(self.sampled, self.prime, batch)
        if batch not in self.samples:
            self.samples[batch] = self._shallow(batch)[0]
        return self.samples[batch]

    def price(self, layout: Layout) -> Price:
        if self.stand_ins:
            return super().price(layout)
        with without_warnings():
            step = self.trained(self.forward(layout, is_sample=True), layout)
            return self.price_of(lowered(step, layout, layout.micro_batches(self.global_batch)))
