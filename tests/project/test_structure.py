"""The rules of the house that `lint-imports` does not cover."""

import gc
import graphlib
import subprocess
import sys
import tomllib
import weakref

import grimp
from commands import ROOT

from pir_opt import api

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*PROJECT["importlinter"]["root_packages"], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_every_package_is_installed():
    found = [
        path.parent
        for folder in PROJECT["setuptools"]["package-dir"].values()
        for path in (ROOT / folder).rglob("__init__.py")
    ]
    assert {".".join(["pir_opt", *path.relative_to(ROOT).parts]) for path in found} == set(
        PROJECT["setuptools"]["packages"]
    )


def test_xdsl_is_not_patched():
    code = """
import inspect
from xdsl import ir, irdl, pattern_rewriter, rewriter
from xdsl.dialects import builtin
modules = [ir, irdl, builtin, pattern_rewriter, rewriter]
owners = modules + [found for module in modules for _, found in inspect.getmembers(module, inspect.isclass)]
before = [dict(vars(owner)) for owner in owners]
from pir_opt import api
api.lower(api.load("examples/mlp.mlir"))
for owner, old in zip(owners, before):
    # A package gains the modules that are imported later.
    names = old if owner in modules else {*old, *vars(owner)}
    assert [name for name in names if vars(owner).get(name) is not old.get(name)] == [], owner
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_dropped_program_is_freed_with_its_text():
    module = api.parse((ROOT / "examples" / "mlp.mlir").read_text(), "dropped.mlir")
    lowered = api.lower(api.transform(module, api.Backward()))
    held = [weakref.ref(one) for one in (module, lowered, api.ops(lowered)[0].location.filename.data)]
    del module, lowered
    gc.collect()
    assert [one() for one in held] == [None] * 3
