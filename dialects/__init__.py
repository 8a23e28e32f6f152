"""The IR: the dialects `dist`, `pd_op` and `pir`, and in `opdef` how ops are defined."""

import sys

from .moved import MovedModules

sys.meta_path.append(MovedModules())
