"""A model of PyTorch. The search scales the rows of one shallow trace, and only a plan's program is traced whole."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from ...analysis.layers import Layer
from ...core.diagnostics import PirError, require, without_warnings
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op
from ...dialects.opdef.terms import Term
from ...dialects.pir.module import body_ops, is_weight, name_of, set_body
from ...formats.torch.calling import Calling
from ...formats.torch.changing import Changing
from ...formats.torch.models import Imported, read_model
from ...formats.torch.nesting import flattened
from ...formats.torch.shallow import layers_skipped
from ...formats.torch.sizes import Varying
from ...formats.torch.tracing import Outputs
from ...transforms.backward import find_loss
from ...transforms.editing.resizing import resized
from ...transforms.framework.driver import transform
from ...transforms.fuse import Fuse
from ...transforms.fuse_attention import fuse_attention
from ...transforms.layout.structure import unplaced_forward
from .model import Model
from .row_sums import RowUse, row_use
from .units import StandIns, layers_of

# The proxy has a prime number of rows, so that a size tells whether it counts them.
_PRIMES = (251, 257, 263, 269, 271, 277)
# For each layer that a shallow trace left out, by its stack and its number, the number of its stand-in.
_Skipped = Mapping[tuple[str, int], int]


def _is_ragged(batch: Mapping[str, Any]) -> bool:
    """Whether a first dimension counts something else than the rows. Such a batch can only be taken as it is."""
    return len({len(x) for x in batch.values() if torch.is_tensor(x) and x.ndim}) > 1


def with_rows(batch: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The batch with blank tensors of so many rows. A tensor without dimensions has no rows."""
    blanks = dict(batch)
    if _is_ragged(batch):
        return blanks
    for key, x in batch.items():
        if torch.is_tensor(x) and x.ndim:
            blanks[key] = torch.empty(rows, *x.shape[1:], dtype=x.dtype, device="meta")
    return blanks


def _prime_for(model: torch.nn.Module, example: Mapping[str, Any]) -> int:
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, example.values())]
    sizes = {size for x in tensors for size in x.shape if size}
    return next((prime for prime in _PRIMES if all(size % prime for size in sizes)), _PRIMES[0])


def _scale_loss(module: ModuleOp, micro_batches: int) -> None:
    """The update averages the micro-batches, which then gives their sum."""
    block = module.body.block
    output = find_loss(body_ops(block), "loss")
    scaled = Term(Emitter().like(output), output.operand_values[0]) * micro_batches
    output.set_operand(0, scaled.value)
    block.insert_ops_before(scaled.b.ops, output)


def _drop_weights_of(module: ModuleOp, skipped: _Skipped) -> None:
    prefixes = tuple(f"{path}.{number}." for path, number in skipped)

    def is_left_over(op: Op) -> bool:
        return is_weight(op) and name_of(op).startswith(prefixes) and not op.results[0].first_use

    block = module.body.block
    set_body(block, [op for op in body_ops(block) if not is_left_over(op)])


def _stand_ins(traced: list[Layer], skipped: _Skipped) -> StandIns:
    stand_ins: list[tuple[Layer, Layer]] = []
    for layer in traced:
        if layer in skipped:
            # Only its hooks have run.
            continue
        stand_ins.append((layer, layer))
        for number in itertools.count(layer.number + 1):
            if (layer.family, number) not in skipped:
                break
            stand_ins.append((Layer(layer.family, number), Layer(layer.family, skipped[layer.family, number])))
    return stand_ins


class TracedModel(Model):
    # With one row, a trace may drop the dimension.
    fewest_rows = 2

    def __init__(
        self,
        module: torch.nn.Module,
        example: Mapping[str, Any],
        dtype: torch.dtype | None,
        packed: Sequence[str] = (),
        trained: Collection[str] | None = None,
        outputs: Outputs = (),
        changing: Changing | None = None,
        has_masters: bool = True,
    ) -> None:
        """The last four are as for `read_model`."""
        example = flattened(example)
        sizes = [len(x) for x in example.values() if torch.is_tensor(x) and x.ndim]
        require(sizes, "the example has no tensor with rows")
        self.module = module
        self.example = example
        self.packed = packed
        self.trained = trained
        self.outputs: Outputs = outputs
        self.changing = changing
        self.has_masters = has_masters
        self.dtype = dtype
        self._skips_layers = True
        self._proxies: dict[int, ModuleOp] = {}

        self.prime = _prime_for(module, example)
        choices_of_rows = [self.prime, max(sizes[0], 2)]
        self.is_ragged = _is_ragged(example)
        is_cut = isinstance(outputs, Calling)
        if self.is_ragged or is_cut:
            choices_of_rows = sizes[:1]
        self.traced_rows, self.shallow, skipped = self._first_trace(choices_of_rows)
        self.is_low = self.dtype != torch.float32
        layers = layers_of(body_ops(self.shallow.body.block))
        fused = transform(self.shallow if is_cut else unplaced_forward(self.shallow), Fuse())
        if layers == layers_of(body_ops(fused.body.block)):
            self.stand_ins = _stand_ins(layers, skipped)
        elif skipped:
            # The fused loss has taken in a head that counts as a layer, so the model is estimated whole.
            self._skips_layers = False
            self.shallow, _ = self._shallow_trace(self.traced_rows)
        if is_cut:
            # The user's loop gives each rank its rows, and cuts the batch itself.
            self.is_per_rank = True
            self.why_uncut = "the loop has its own micro-batches"
            self.fewest_rows = self.traced_rows
            self._proxies[self.traced_rows] = self.shallow
            return

        use = row_use(self.shallow, self.traced_rows, self.traced_rows == self.prime)
        if self.traced_rows != self.prime:
            # It groups its rows, or has something for each of them.
            use = use._replace(mixes=True)
        if self.is_ragged:
            use = use._replace(is_positional=True)
        self._adopt(use)
        if "sum" in use.merging.values() and not self.why_uncut:
            # A factor such as `0.5 / rows` makes a mean look like a sum, and shows only in a trace for other rows.
            self.revise(self._shallow_trace(self.prime + 1)[0], self.prime + 1)

    def _adopt(self, use: RowUse) -> None:
        self.row_use = use
        self.why_uncut = use.why_uncut
        self.is_per_rank = use.is_positional
        if use.is_positional:
            self.fewest_rows = max(len(next(x for x in self.example.values() if torch.is_tensor(x) and x.ndim)), 2)

    def revise(self, module: ModuleOp, rows: int) -> bool:
        """Learns from another trace what the first has missed, as in a layer that it skipped. Says whether it did."""
        known = self.row_use
        found = row_use(module, rows, is_prime=False)
        has_other_floats = not known.floats <= found.floats
        use = known._replace(
            mixes=known.mixes or found.mixes or has_other_floats,
            is_positional=known.is_positional or (found.is_positional and not known.mixes),
        )
        self._adopt(use)
        return use != known

    def _first_trace(self, choices_of_rows: Sequence[int]) -> tuple[int, ModuleOp, _Skipped]:
        """Settles the type of the trace. A model that cannot run in 16 bits is traced in float32, and converted."""
        errors: list[PirError] = []
        for dtype, rows in itertools.product(dict.fromkeys([self.dtype, torch.float32]), choices_of_rows):
            self.dtype = dtype
            self._skips_layers = True
            try:
                return rows, *self._shallow_trace(rows)
            except PirError as error:
                errors.append(error)
        raise errors[-1]

    def _shallow_trace(self, rows: int) -> tuple[ModuleOp, _Skipped]:
        batch = with_rows(self.example, rows)
        with without_warnings():
            if self._skips_layers:
                try:
                    with layers_skipped(self.module) as skipped:
                        module = self.read(batch, loads=False).module
                    _drop_weights_of(module, skipped)
                    return module, skipped
                except PirError:
                    # A layer may read what a skipped one would have left for it.
                    self._skips_layers = False
            return self.read(batch, loads=False).module, {}

    def read(self, batch: Mapping[str, Any], loads: bool = True, varying: Varying | None = None) -> Imported:
        imported = read_model(
            self.module, batch, self.outputs, self.dtype, self.trained, loads, self.changing, varying, self.has_masters
        )
        fuse_attention(imported.module.body.block, finds_written_out=False)
        return imported

    def for_micro_batches(self, module: ModuleOp, micro_batches: int) -> ModuleOp:
        if micro_batches > 1 and not self.is_per_rank and self.row_use.merging.get("loss") == "sum":
            _scale_loss(module, micro_batches)
        return module

    def forward(self, rows: int, micro_batches: int) -> ModuleOp:
        return self.for_micro_batches(self.read(with_rows(self.example, rows)).module, micro_batches)

    def proxy(self, rows: int) -> ModuleOp:
        if rows not in self._proxies and self.traced_rows == self.prime and not self.is_per_rank:
            with suppress(PirError):
                self._proxies[rows] = resized(self.shallow, {self.prime: rows})
        if rows not in self._proxies:
            self._proxies[rows], _ = self._shallow_trace(rows)
        return self._proxies[rows]
