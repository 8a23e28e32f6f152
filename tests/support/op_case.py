"""One use of an op, with concrete inputs. Each is compared with Paddle and run on random meshes.

The cases live in `op_cases/`, a module for each family, in a list named CASES.
"""

import importlib
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pir_opt.dialects.opdef.emit import Emitter


@dataclass
class OpCase:
    op: str
    # By name. An array becomes a tensor operand and a list of arrays a list; the rest are settings and attributes.
    arguments: dict
    # Takes the same arguments, as Paddle tensors, and returns the result or a list with an entry for each
    # result (None to skip one). Gradients come from Paddle's autograd. None where Paddle cannot run the case.
    paddle: object = None
    # The tensor operands whose gradients are compared.
    differentiate: tuple = field(default=())

    def build(self, b=None):
        """Returns the emitter, the feeds by name, the op's tensor operands by name, and its results as a list."""
        b = b or Emitter()
        feeds, operands = {}, {}

        def declare(name, array):
            feeds[name] = array
            return b.data(name=name, shape=array.shape, dtype=array.dtype.name)

        for name, value in self.arguments.items():
            if isinstance(value, np.ndarray):
                operands[name] = declare(name, value)
            elif isinstance(value, list) and value and isinstance(value[0], np.ndarray):
                operands[name] = [declare(f"{name}{i}", member) for i, member in enumerate(value)]
        results = b.emit(self.op if "." in self.op else f"pd_op.{self.op}", **(self.arguments | operands))
        return b, feeds, operands, list(results) if isinstance(results, tuple) else [results]


def all_cases():
    folder = Path(__file__).parent / "op_cases"
    modules = [importlib.import_module(f"op_cases.{found.name}") for found in pkgutil.iter_modules([str(folder)])]
    return [case for module in modules for case in module.CASES]


def case_ids(cases):
    seen = {}
    return [f"{case.op}-{seen.setdefault(case.op, []).append(0) or len(seen[case.op])}" for case in cases]
