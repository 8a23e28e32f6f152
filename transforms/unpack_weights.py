from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from .framework.base import Pass, option
from .shard.styles import declare_parts


@dataclass(frozen=True)
class UnpackWeights(Pass):
    """Declares each part of a packed weight by itself, so that tensor parallelism can split it and need move nothing.

    A projection whose result is cut at once, as into queries, keys and values, becomes the weights `<name>:<start>`.
    Experts get a dimension for their gate and their up matrix. Files that hold the packed weight still load.
    """

    name = "unpack-weights"
    accepts_scheduled = False

    keep: str | None = option(None, "the names of weights that stay packed, with commas between")

    def run(self, module: ModuleOp) -> None:
        kept = set((self.keep or "").split(","))
        declare_parts(module.body.block, kept.__contains__)
