"""Reads a list of passes, and runs it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_spec
from xdsl.utils.exceptions import ArgSpecParseError

from ...core.caching import without_collection
from ...core.diagnostics import PirError, Position, UsageError, nearest
from ...dialects.pir.adoption import adopt, adopted, each_program
from ...dialects.pir.functions import has_functions
from ...dialects.pir.module import clone_module
from ...dialects.pir.verify import verify_module
from ...dialects.registry import new_context
from .. import pass_named, pass_names
from .base import PASSES, Pass, number_random_ops
from .stages import stage

# MLIR's form nests passes under the kind of op that they run on. Ours run on each program either way.
_NESTED = re.compile(r'(\{(?:[^{}"]|"[^"]*")*+\})|(?:builtin\.module|func\.func|any)\s*\(|\)')
_ENTRY = re.compile(r'\s*([\w-]+)\s*(?:\{((?:[^{}"]|"[^"]*")*+)\})?\s*(?:,|\Z)')


def register_passes(names: Mapping[str, object]) -> None:
    """Makes the plain `ModulePass`es among a file's global names available by their flags."""
    for found in names.values():
        if isinstance(found, type) and issubclass(found, ModulePass) and "name" in vars(found):
            is_imported = found.__module__ != names.get("__name__")
            if not is_imported or pass_named(found.name) is None:
                PASSES[found.name] = found


def make_pass(name: str, options: str = "") -> ModulePass:
    found = pass_named(name)
    if found is None:
        raise UsageError(f"there is no pass --{name}", hint=nearest(name, [*pass_names(), *PASSES]))
    if issubclass(found, Pass):
        return found.from_text(options)
    try:
        return found.from_spec(parse_spec(f"{name}{{{options}}}"))
    except ArgSpecParseError as error:
        raise UsageError(f"--{name}: {error.args[0].splitlines()[-1].strip()}", hint='write a=1 b="text"') from None
    except ValueError as error:
        raise UsageError(f"--{name}: {error}") from None


def parse_pipeline(text: str) -> list[ModulePass]:
    """Reads xDSL's form: `propagate{reset=true},dist-to-dense`. It may be inside MLIR's `builtin.module(...)`."""
    text = _NESTED.sub(r"\1", text).strip()
    passes, position = [], 0
    while position < len(text):
        found = _ENTRY.match(text, position)
        if not found:
            raise UsageError(f"cannot read the pipeline at '{text[position:]}'", hint="write a{x=1 y=2},b")
        passes.append(make_pass(found[1], found[2] or ""))
        position = found.end()
    return passes


def _run_plain_pass(one: ModulePass, module: ModuleOp) -> None:
    if has_functions(module):
        adopt(module)
    number_random_ops(module)
    try:
        one.apply(new_context(), module)
    except (PirError, MemoryError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise PirError(
            f"--{one.name} failed: {type(error).__name__}: {error}", Position(frame.filename, frame.lineno or 0, 1)
        ) from error


def run_passes(
    module: ModuleOp,
    passes: Sequence[ModulePass],
    verify_each: bool = False,
) -> None:
    for index, one in enumerate(passes, 1):
        with stage(one.name, module):
            if isinstance(one, Pass):
                one(module, follows_pass=True)
            else:
                _run_plain_pass(one, module)
            is_built_in = type(one).__module__.startswith(__name__.rsplit(".", 2)[0])
            if not is_built_in:
                adopt(module)
            if verify_each or index == len(passes) or not is_built_in:
                try:
                    verify_module(module)
                except PirError as error:
                    raise PirError(f"after --{one.name}: {error.message}", error.position, error.hint) from None


@without_collection()
def transform(module: ModuleOp, *passes: ModulePass | str) -> ModuleOp:
    """Returns a copy with the passes applied. A string is a pipeline, as in `"propagate{reset=true},partition"`."""
    for given in passes:
        if not isinstance(given, ModulePass | str):
            raise UsageError(f"{given!r} is not a pass", hint="give an instance, as in api.Zero(), or its name")
    copy = clone_module(adopted(module, keeps_calls=True))
    pipeline = [one for given in passes for one in (parse_pipeline(given) if isinstance(given, str) else [given])]
    for program in each_program(copy):
        if has_functions(program):
            adopt(program)
        run_passes(program, pipeline)
    return copy
