"""The `dist` dialect: meshes, placements, the distributed tensor type, and the ops that move a tensor.

Each op's class is made on first use, and `__init__.pyi` describes them all to editors and type checkers.
"""

from importlib import import_module

from .attributes import DistTensorType as DistTensorType
from .mesh import Group as Group
from .mesh import Mesh as Mesh
from .placement import OpDistAttr as OpDistAttr
from .placement import Open as Open
from .placement import Partial as Partial
from .placement import Placement as Placement
from .placement import Replicate as Replicate
from .placement import Shard as Shard
from .placement import TensorDistAttr as TensorDistAttr
from .placement import to_dim_map as to_dim_map
from .placement import to_placements as to_placements
from .syntax import MeshAttr as MeshAttr


def __getattr__(name: str) -> object:
    if not name.endswith("Op"):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return globals().setdefault(name, import_module("..opdef.classes", __name__).class_in("dist", name))


def __dir__() -> list[str]:
    return [*globals(), *import_module("..opdef.classes", __name__).class_names("dist")]
