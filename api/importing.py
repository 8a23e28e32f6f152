"""Taking a model from PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import UsageError, require
from ..core.extras import require_extra
from ..dialects.opdef.catalog import definition_named
from ..formats.torch.table import Out, converts
from ..transforms.fuse_attention import fuse_attention


def from_torch(
    model: Any,
    batch: Mapping[str, Any],
    outputs: Collection[str] = (),
    dtype: Any = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
) -> tuple[ModuleOp, dict[str, NDArray[Any]]]:
    """Returns the program and its weights and buffers by name. A model on the `meta` device has only what it computes.

    `batch` holds the keyword arguments of `forward`. Each tensor becomes an input, of which only the type counts. The
    output is `loss` if the model returns a scalar or has that field. `outputs` names other fields to yield beside it.
    With a 16-bit `dtype`, the model is traced in that type, and what it widens itself stays in float32. `dynamic`
    names the dimensions that are symbols, as in `{"input_ids": {0: "rows", 1: "length"}}`.
    """
    require_extra("torch")
    from ..formats.torch.models import as_array, read_model

    varying: dict[str, list[tuple[str, int]]] = {}
    for key, names in (dynamic or {}).items():
        for dim, name in names.items():
            if not name.isidentifier() or not 0 <= dim < getattr(batch.get(key), "ndim", 0):
                raise UsageError(f"dynamic needs a name for a dimension of a tensor, not '{name}' for {key}[{dim}]")
            varying.setdefault(name, []).append((key, dim))
    module, tensors, *_, sizes = read_model(model, batch, outputs, dtype, varying=varying)
    sizes.require_no_guards()
    # While it is exported, a model spells out the masks that it would otherwise leave to the kernel.
    fuse_attention(module.body.block, finds_written_out=False)
    return module, {name: as_array(tensor) for name, tensor in tensors.items()}


def import_torch_op(name: str, to: str | Callable[..., Any]) -> None:
    """Lets `from_torch` take the `torch.library` op of that name, such as "mine::row_dot".

    `to` names our op, whose operands and then attributes get the arguments in the order of the schema. Or it is a
    function of all those arguments, in which tensors are terms as in a formula.
    """

    def convert(out: Out, *arguments: Any) -> Any:
        if callable(to):
            return to(*arguments)
        definition = definition_named(to)
        count, names = len(definition.operands), list(definition.attrs)
        require(definition.is_known, f"there is no op {to}")
        require(len(arguments) <= count + len(names), f"it has more arguments than {to} has operands and attributes")
        return out.term(0).call(to, *arguments[:count], **dict(zip(names, arguments[count:])))

    if not re.fullmatch(r"\w+::[\w.]+", name):
        raise UsageError(f"'{name}' is not a name of the form namespace::op")
    converts(name)(convert)
