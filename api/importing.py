"""Taking a model from PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from ..formats.torch.models import read_model
from ..transforms.fuse_attention import fuse_attention


def from_torch(model: Any, batch: Mapping[str, Any]) -> tuple[ModuleOp, dict[str, NDArray[Any]]]:
    """Returns the program and its weights and buffers by name. A model on the `meta` device has none.

    `batch` holds the keyword arguments of `forward`. Each tensor becomes an input, of which only the type counts. The
    output is `loss` if the model returns a scalar or has that field.
    """
    module, weights = read_model(model, batch)
    # While it is exported, a model spells out the masks that it would otherwise leave to the kernel.
    fuse_attention(module.body.block, finds_written_out=False)
    return module, weights
