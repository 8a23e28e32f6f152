"""Brings the ranks' batches to one shape, by padding that changes no number."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.diagnostics import PirError, require
from ..formats.torch.python_state import left_as_it_is
from ..formats.torch.stored import pretrained_parts
from ..formats.torch.tracing import named_outputs
from ..torch_runtime.collectives import as_bytes

Shapes = dict[str, tuple[int, ...]]
IGNORED = -100
_SHORTEST = 16
_SAMPLED = 4096
# What comes before one of these names tells the sequences of a batch apart, as in `decoder_input_ids`.
_PER_TOKEN = re.compile(r"(.*?)(input_ids|inputs_embeds|attention_mask|labels|position_ids|token_type_ids)")


class Request(NamedTuple):
    """What the ranks' batches have in common, once they are padded."""

    # Those of each tensor, without its rows.
    sizes: tuple[tuple[str, tuple[int, ...]], ...]
    # The rows on the rank that has the fewest, and on the one that has the most.
    fewest: int
    rows: int
    trains: bool


class Cutting(NamedTuple):
    """How a rank's rows may be cut into micro-batches."""

    micro_batch: int
    usual_rows: int
    # Whether rows with ignored labels may be added, and whether the model needs all rows at once.
    pads: bool
    stays_whole: bool

    def cut(self, request: Request) -> tuple[int, int]:
        """The rows of a micro-batch, and how many there are."""
        rows = request.rows
        if self.pads:
            if request.trains:
                rows = max(rows, self.usual_rows)
            return self.micro_batch, math.ceil(rows / self.micro_batch)
        if request.fewest != rows:
            hint = "give all ranks equally many rows, as with drop_last=True"
            raise PirError("the ranks differ in their rows, and rows of padding would change this loss", hint=hint)
        if self.stays_whole or rows <= self.micro_batch:
            return rows, 1
        size = math.gcd(rows, self.micro_batch)
        return size, rows // size


def fingerprint(x: Tensor) -> int:
    """Of a sample of its elements."""
    flat = x.detach().flatten()
    return zlib.crc32(as_bytes(flat[:: len(flat) // _SAMPLED + 1].cpu()).numpy().data)


@contextmanager
def in_modes(modes: Mapping[Any, bool]) -> Iterator[None]:
    """Whether each module trains."""
    before = {module: module.training for module in modes}
    try:
        for module, trains in modes.items():
            module.training = trains
        yield
    finally:
        for module, trains in before.items():
            module.training = trains


def bucket_sizes() -> Iterator[int]:
    """16, 24, 32, 48, ..."""
    return (size for power in itertools.count() for size in (_SHORTEST << power, 3 * _SHORTEST << power >> 1))


class Padding:
    """Which dimensions of a model's batches may be padded, and with what."""

    def __init__(self, model: Any, example: Mapping[str, Any]) -> None:
        self.example = example
        # The sequences that may be padded, and whether rows may be added, as `exact_kinds` has found.
        self.exact: Collection[str] = ()
        self.pads_rows = False
        self.tensors = {key: x for key, x in example.items() if torch.is_tensor(x)}
        parts = [part for _, part in pretrained_parts(model)]
        configs = [part.config.get_text_config() for part in parts]
        self.is_pair = any(getattr(part.config, "is_encoder_decoder", False) for part in parts)
        self.longest = min(
            filter(None, (getattr(c, "max_position_embeddings", None) for c in configs)), default=math.inf
        )
        self.token = next((c.pad_token_id for c in configs if getattr(c, "pad_token_id", None) is not None), 0)
        self.sequences: dict[str, list[str]] = {}
        for key, x in self.tensors.items():
            if (found := _PER_TOKEN.fullmatch(key)) and x.ndim > 1 and (x.ndim == 2) != key.endswith("embeds"):
                name = "decoder_" if self.is_pair and key == "labels" else found[1]
                self.sequences.setdefault(name, []).append(key)
        self.sequences = {name: keys for name, keys in self.sequences.items() if self._is_sequence(keys)}

    def _is_sequence(self, keys: Collection[str]) -> bool:
        """Its tensors agree in length, and no other tensor might belong to it."""
        lengths = {self.tensors[key].shape[1] for key in keys}
        others = (
            x
            for key, x in self.tensors.items()
            if not _PER_TOKEN.fullmatch(key) or (x.ndim > 2) != key.endswith("embeds")
        )
        has_floats = any(self.tensors[key].is_floating_point() for key in keys if key.endswith("labels"))
        return len(lengths) == 1 and not has_floats and not any(x.ndim > 1 and x.shape[-1] in lengths for x in others)

    def padded(self, key: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if x.shape == shape:
            return x
        fill = IGNORED if key.endswith("labels") else self.token if key.endswith("input_ids") else 0
        out = x.new_full(shape, fill)
        if key.endswith("position_ids") and x.ndim == 2:
            # As one more packed sequence.
            out[:] = (torch.arange(shape[1], device=x.device) - x.shape[1]).clamp(min=0)
        out[tuple(map(slice, x.shape))] = x
        return out

    def _is_harmless(self, model: Any, keys: Collection[str], dim: int) -> bool:
        """Tries it on the example's first rows."""
        batch = {key: x[:2] if x.ndim else x for key, x in self.tensors.items()}
        if dim and any(batch[key].shape[1] + 1 > self.longest for key in keys):
            batch |= {key: batch[key][:, :-1] for key in keys}
        longer = dict[str, Tensor]()
        for key in keys:
            shape = list(batch[key].shape)
            shape[dim] = int(min(2 * shape[dim], self.longest if dim else math.inf))
            longer[key] = self.padded(key, batch[key], tuple(shape))
        first, second = (self._scalars(model, one) for one in (batch, batch | longer))
        tolerance = 1e-2 if any(weight.itemsize == 2 for weight in model.parameters()) else 1e-5
        return bool(first) and all(
            math.isclose(first[key], second.get(key, math.nan), rel_tol=tolerance) for key in first
        )

    def _scalars(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        """Empty where the model does not take these shapes, as when it joins two sequences along the rows."""
        device = next(model.parameters()).device
        try:
            with (
                torch.no_grad(),
                left_as_it_is(model),
                torch.random.fork_rng([]),
                in_modes(dict.fromkeys(model.modules(), False)),
            ):
                result = model(**{**self.example, **{key: x.to(device) for key, x in tensors.items()}})
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return {}
        return {name: float(x) for name, x in named_outputs(result, "scalars").items() if x.numel() == 1}

    def exact_kinds(self, model: Any) -> tuple[list[str], bool]:
        """The sequences that may be padded, and whether rows with ignored labels may be added.

        A model is tried, if it has its weights. One of `transformers` that has none, or is a decoder and so may be
        large, is taken to keep that library's conventions.
        """
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        has_labels = any(key.endswith("labels") and not x.is_floating_point() for key, x in self.tensors.items())
        is_empty = any(x.is_meta or hasattr(x, "device_mesh") for x in (*model.parameters(), *self.tensors.values()))
        is_known = has_labels and any(part is inner for _, part in pretrained_parts(model))
        if is_known and (is_empty or (inner.can_generate() and not self.is_pair)):
            marks = [module.is_causal for module in inner.modules() if hasattr(module, "is_causal")]
            is_causal = type(inner).__name__.endswith(("CausalLM", "LMHeadModel")) and all(marks)
            is_causal &= getattr(inner.config, "is_causal", True)
            # A balancing loss counts every token that no mask hides.
            if getattr(inner.config, "output_router_logits", False) and "attention_mask" not in self.tensors:
                return [], False
            is_masked = {name: f"{name}attention_mask" in self.tensors for name in self.sequences}
            names = [n for n in self.sequences if is_masked[n] or is_causal or (self.is_pair and n == "decoder_")]
            return names, all(key.endswith("labels") for key in self.tensors if "label" in key)
        if is_empty:
            return [], False
        names = [name for name, keys in self.sequences.items() if self._is_harmless(model, keys, 1)]
        together = [key for keys in self.sequences.values() for key in keys]
        if not names and len(self.sequences) > 1 and self._is_harmless(model, together, 1):
            names = list(self.sequences)
        return names, has_labels and self._is_harmless(model, [key for key, x in self.tensors.items() if x.ndim], 0)

    def bucket(self, name: str, length: int, multiple: int) -> int:
        """The example's own length is one too, so batches of a fixed length are not padded."""
        size = min(next(size for size in bucket_sizes() if size >= length), max(self.longest, length))
        own = self.tensors[self.sequences[name][0]].shape[1]
        size = own if length <= own < size else size
        rounded = -(-size // multiple) * multiple
        return int(rounded if rounded <= self.longest or size > self.longest else size)

    def sizes_of(self, batch: Mapping[str, Any]) -> list[int]:
        """Those of all its tensors in a row, with a scalar's fingerprint. It must have the example's form."""
        if batch.keys() != self.example.keys():
            raise PirError(f"the batch has {', '.join(batch)}, but the example had {', '.join(self.example)}")
        for key, like in self.example.items():
            x = batch[key]
            if key not in self.tensors:
                require(not torch.is_tensor(x) and x == like, f"'{key}' is no tensor, so it must stay {like!r}")
            elif not torch.is_tensor(x) or x.ndim != like.ndim:
                raise PirError(f"'{key}' should be a tensor of {like.ndim} dimensions, as in the example")
        require(
            len({len(batch[key]) for key, x in self.tensors.items() if x.ndim}) == 1,
            "the batch's tensors differ in their rows",
        )
        return [size for key in self.tensors for size in batch[key].shape or [fingerprint(batch[key])]]

    def shapes_from(self, least: Sequence[int], most: Sequence[int]) -> tuple[Shapes, Shapes]:
        """From the least and the largest of the ranks' `sizes_of`."""
        smallest, largest, start = Shapes(), Shapes(), 0
        for key, x in self.tensors.items():
            if not x.ndim and least[start] != most[start]:
                raise PirError(
                    f"'{key}' has no rows, but differs between the ranks", hint="give the whole batch's value"
                )
            smallest[key], largest[key] = (tuple(sizes[start : start + x.ndim]) for sizes in (least, most))
            start += x.ndim or 1
        return smallest, largest

    def common_shapes(self, least: Shapes, most: Shapes, multiple: int) -> Shapes:
        """Without their rows."""
        shapes = {key: shape[1:] for key, shape in most.items()}
        padded = {key: name for name in self.exact for key in self.sequences[name]}
        for key, shape in shapes.items():
            skipped = 2 if key in padded else 1
            if least[key][skipped:] != most[key][skipped:]:
                hint = "pad it to one shape yourself, or give an attention_mask and labels that ignore the padding"
                raise PirError(
                    f"'{key}' has other sizes on other ranks, and padding it might change the loss", hint=hint
                )
            if key in padded:
                lengths = {most[other][1] for other in self.sequences[padded[key]]}
                require(len(lengths) == 1, f"{' and '.join(self.sequences[padded[key]])} differ in their lengths")
                shapes[key] = (self.bucket(padded[key], shape[0], multiple), *shape[1:])
        return shapes

    def _request(self, least: Shapes, most: Shapes, multiple: int, trains: bool) -> Request:
        fewest, rows = (next((shape[0] for shape in shapes.values() if shape), 0) for shapes in (least, most))
        require(rows, "the batch has no rows")
        return Request(tuple(self.common_shapes(least, most, multiple).items()), fewest, rows, trains)

    def request(self, least: Sequence[float], most: Sequence[float], multiple: int, trains: bool) -> Request:
        """From the least and the largest of the ranks' `sizes_of`."""
        return self._request(*self.shapes_from([*map(int, least)], [*map(int, most)]), multiple, trains)

    def example_request(self, multiple: int) -> Request:
        require(any(x.ndim for x in self.tensors.values()), "the example has no tensor with rows")
        own = {key: tuple(x.shape) for key, x in self.tensors.items()}
        return self._request(own, own, multiple, trains=True)

    def blank_batch(self, request: Request) -> dict[str, Any]:
        """For a trace."""
        batch = dict(self.example)
        for key, sizes in request.sizes:
            if self.tensors[key].ndim:
                batch[key] = torch.empty(request.rows, *sizes, dtype=self.tensors[key].dtype, device="meta")
        return batch

    def padded_sequences(self) -> list[list[str]]:
        """The keys of each."""
        return [self.sequences[name] for name in self.exact]


class OwnRows:
    """Stands for a global tensor, of which this rank has, and is asked for, only its rows."""

    def __init__(self, rows: Tensor, data_rank: int, data_ranks: int) -> None:
        self.rows, self.first, self.shape = rows, data_rank * len(rows), (data_ranks * len(rows), *rows.shape[1:])

    def __getitem__(self, box: Any) -> Tensor:
        start, stop = box[0].start - self.first, box[0].stop - self.first
        require(0 <= start <= stop <= len(self.rows), "the plan gives a rank rows that are not its own")
        return self.rows[start:stop, *box[1:]]
