"""Has `torch.export` trace a model, and refuses what the trace would freeze."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from traceback import format_tb
from typing import Any, Literal, NamedTuple

import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from ...core.diagnostics import PirError, nearest
from ..frames import last_frame
from .autograd import autograd_kept
from .calling import Calling, refuse_stored_activations
from .changing import Changing
from .decompositions import decomposition_table
from .experts import experts_kept_whole
from .log_probabilities import head_written_out
from .nesting import nested
from .numbers import Dependence, Numbers
from .precision import computing_in
from .python_state import Change, is_plain, left_as_it_is
from .sizes import Dim

# The outputs beside a loss: those with these names, those that are one number, or all. Or else how to call the model.
Outputs = Collection[str] | Literal["scalars", "all"] | Calling


@contextmanager
def _assignments_kept(model: Any) -> Iterator[None]:
    """Export sees a buffer change only in place, so `self.buffer = new` becomes a last `copy_`."""
    before = [(layer, name, old) for layer in model.modules() for name, old in layer.named_buffers(recurse=False)]
    yield
    updates = []
    for layer, name, old in before:
        if (new := getattr(layer, name)) is not old:
            setattr(layer, name, old)
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise PirError(f"{type(layer).__name__} gives its buffer '{name}' another shape or dtype")
            updates.append((old, new.detach().clone()))
    for old, new in updates:
        old.copy_(new)


def _tensors_in(name: str, value: Any) -> dict[str, Any]:
    """The items of a tuple are `<name>.0` and so on."""
    if torch.is_tensor(value):
        return {name: value}
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    return {inner: x for key, item in items for inner, x in _tensors_in(f"{name}.{key}", item).items()}


def named_outputs(model: Any, arguments: Mapping[str, Any], others: Outputs) -> dict[str, Any]:
    if isinstance(others, Calling):
        return others.outputs(arguments)
    result = model(**arguments)
    if hasattr(result, "loss") and not isinstance(result, Mapping):
        fields = getattr(result, "_fields", None) or vars(result)
        result = {name: getattr(result, name) for name in (*fields, "loss")}
    if isinstance(result, Mapping) and others == "all":
        found = {name: x for key, value in result.items() for name, x in _tensors_in(key, value).items()}
    elif isinstance(result, Mapping):
        found = {key: value for key, value in result.items() if torch.is_tensor(value)}
    elif torch.is_tensor(result) and result.ndim == 0:
        found = {"loss": result}
    else:
        leaves = filter(torch.is_tensor, tree_leaves(result))
        found = {f"out{index or ''}": leaf for index, leaf in enumerate(leaves)}

    if others == "all":
        return found
    if others == "scalars":
        others = [name for name, x in found.items() if x.ndim == 0]
    for name in others:
        if name not in found:
            raise PirError(f"the model has no output '{name}'", hint=nearest(name, found))
    if "loss" not in found or found["loss"].ndim:
        return found
    return {name: found[name] for name in ("loss", *others)}


class Trace(NamedTuple):
    program: Any
    inputs: list[str]
    outputs: list[str]
    dependence: Dependence
    # What the call has changed in Python, which is undone, and the generators that it has drawn from.
    changes: list[Change]
    drawn_from: list[str]


class _Wrapper(torch.nn.Module):
    """Export takes only a module."""

    def __init__(self, model: Any, call: Any) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, tensors: Any) -> Any:
        return self.call(tensors)


def _trace(
    model: Any,
    batch: Mapping[str, Any],
    others: Outputs,
    dtype: Any,
    changing: Changing,
    earlier: Sequence[Change],
    symbols: Sequence[Dim],
) -> Trace:
    """The call begins with the changes that an `earlier` one has left."""
    numbers = Numbers(changing.values())
    number_feeds = numbers.blank_feeds()
    # New ones, since export takes two arguments that are one tensor for one input.
    feeds = {key: torch.empty(x.shape, dtype=x.dtype) for key, x in batch.items() if torch.is_tensor(x)}
    traces: list[Trace] = []

    def call(given: Sequence[Any]) -> Any:
        tensors = dict(zip([*feeds, *number_feeds], given))
        arguments = nested({**batch, **{key: tensors[key] for key in feeds}})
        with ExitStack() as stack:
            stack.enter_context(changing.taken_out(numbers))
            state = stack.enter_context(left_as_it_is(model))
            if earlier:
                for change in earlier:
                    change.repeat()
                state = stack.enter_context(left_as_it_is(model))
            spare_feeds = {name: tensors[name] for name in number_feeds}
            with _assignments_kept(model), autograd_kept(), computing_in(dtype), numbers.tracing(spare_feeds):
                found = named_outputs(model, arguments, others)
            inputs = [*feeds, *number_feeds]
            traces.append(Trace(None, inputs, list(found), numbers.dependence, state.changes(), state.drawn_from()))
            if isinstance(others, Calling):
                refuse_stored_activations(traces[-1].changes, (tensors[key] for key in feeds))
        return tuple(found.values())

    # Export replaces each list and dict of the model by a copy. Without the lazy module, it would also write the whole
    # graph's code anew for each `no_grad` in it.
    with left_as_it_is(model), torch.enable_grad(), preserve_node_meta(), _use_lazy_graph_module(True):
        shapes: Any = torch.export.ShapesCollection()
        for key in dict(symbols):
            shapes[feeds[key]] = {dim: torch.export.Dim.AUTO for other, dim in symbols if other == key}
        inputs = tuple((feeds | number_feeds).values())
        program = torch.export.export(
            _Wrapper(model, call), (inputs,), dynamic_shapes=shapes if symbols else None, strict=False
        )
    return traces[-1]._replace(program=program)


def _computation(trace: Trace) -> list[str]:
    """The nodes that the outputs need, without their names."""
    graph = trace.program.graph
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed or str(node.target).partition(".")[2].partition(".")[0].endswith("_"):
            needed.update([node, *node.all_input_nodes])
    numbers = {node: number for number, node in enumerate(node for node in graph.nodes if node in needed)}
    return [f"{node.target} {torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__)}" for node in numbers]


def _frozen(first: Trace, second: Trace) -> list[str]:
    """What a trace would freeze. A setting that the first call makes is harmless, as is a cache or an unread tensor."""
    is_different = _computation(first) != _computation(second)
    frozen = [change for change in second.changes if is_plain(change.new) or is_different]
    if is_different and not any(change.has_tensors for change in first.changes):
        frozen += first.changes
    return [f"the Python value '{label}'" for label in dict.fromkeys(change.label for change in frozen)]


def exported(
    model: Any, batch: Mapping[str, Any], others: Outputs, dtype: Any, changing: Changing, symbols: Sequence[Dim]
) -> Trace:
    """Those dimensions of the batch are symbols, unless the model's code fixes them."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            experts_kept_whole(torch, model, changing),
            head_written_out(),
            # Otherwise PyTorch takes each symbol to be at least 2, and a rank could not have just one image.
            fx_config.patch(backed_size_oblivious=True),  # pyright: ignore[reportAttributeAccessIssue]
        ):
            trace = _trace(model, batch, others, dtype, changing, (), symbols)
            frozen = trace.drawn_from
            if trace.changes and not frozen:
                frozen = _frozen(trace, _trace(model, batch, others, dtype, changing, trace.changes, symbols))
            if frozen:
                message = f"each forward pass changes {' and '.join(frozen[:3])}, which a trace would freeze"
                raise PirError(message, hint="draw with torch.rand, and count in a buffer")
            # With them, PyTorch also traces its own checks of the sizes, whose `min` narrows the bounds.
            trace.program.example_inputs = None
            return trace._replace(program=trace.program.run_decompositions(decomposition_table(torch)))
    except PirError:
        raise
    except GuardOnDataDependentSymNode as error:
        message = "torch.export cannot trace the model: its Python code depends on a tensor's values"
        hint = "use torch.cond or torch.where; for transformers, set a layerdrop to 0"
        raise PirError(message, last_frame("".join(format_tb(error.__traceback__)), outside="torch"), hint) from error
    except Exception as error:
        raise PirError(f"torch.export cannot trace the model: {str(error).strip()[:2000]}") from error
