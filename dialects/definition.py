"""`OpDef` and its parts, under a path that users' code may have. `pir_opt.api` offers them too."""

from .opdef.definition import OpDef, define
from .opdef.schema import DEFINITIONS, REQUIRED, Attr, Call, Inferred, NotConstant, Port

__all__ = ["DEFINITIONS", "REQUIRED", "Attr", "Call", "Inferred", "NotConstant", "OpDef", "Port", "define"]
