"""Breaks each rewrite pattern on purpose, in a copy of the source, and requires its lit test to fail.

A pattern is broken in two ways: it never fires, or one of its conditions always lets it fire.
"""

import ast
import copy
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, finish, missed

# What patterns ask before they fire, and the test that covers it.
GUARDS = {
    "may_change": "fold_reshard_chain",
    "drops_stop_gradient": "fold_reshard_chain",
    "comes_before": "reuse_equal_reshard",
    "_may_go": "reuse_equal_reshard",
    "is_needless_copy": "remove_identity_cast",
    "_has_one_rank": "remove_collective_of_one",
    "_may_bypass": "fold_transposes",
    "rank_for": "lower_slice",
}


def rewrites(tree):
    """Each function to break, with the name of its lit test."""
    for node in tree.body:
        if (
            isinstance(node, ast.ClassDef)
            and node.name != "DefinitionPattern"
            and any("Pattern" in ast.unparse(b) and "Rewriter" not in ast.unparse(b) for b in node.bases)
        ):
            test = re.sub(r"(?<!^)([A-Z])", r"_\1", node.name).lower()
            yield from ((f, test) for f in node.body if isinstance(f, ast.FunctionDef) and "rewrite" in f.name)
        elif isinstance(node, ast.FunctionDef) and node.name in GUARDS:
            yield node, GUARDS[node.name]


def faults(function):
    """Changes the function, yields what was done, and changes it back."""
    body = function.body
    for value in (True, False) if function.name in GUARDS else (None,):
        function.body = [ast.Return(ast.Constant(value))]
        yield f"returns {value} at once"
    function.body = body
    for branch in [node for node in ast.walk(function) if isinstance(node, ast.If) and function.name not in GUARDS]:
        test = copy.copy(branch.test)
        refuses = len(branch.body) == 1 and isinstance(
            branch.body[0], ast.Return | ast.Continue | ast.Break | ast.Raise
        )
        branch.test = ast.Constant(not refuses)
        yield f"takes `{ast.unparse(test)[:70]}` as {not refuses}"
        branch.test = test


def passes(test, site):
    command = [Path(sys.executable).with_name("lit"), ROOT / "tests/filecheck/patterns" / f"{test}.mlir"]
    # A broken pattern may loop for ever.
    done = subprocess.run(["timeout", "30", *command], env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True)
    return done.returncode == 0


def main(site):
    for marker in ROOT.glob("*/py.typed"):
        shutil.copytree(marker.parent, site / "pir_opt" / marker.parent.name)
    tried = 0
    for path in sorted((site / "pir_opt" / "transforms").rglob("*.py")):
        source = path.read_text()
        tree = ast.parse(source)
        for function, test in rewrites(tree):
            if not passes(test, site):
                raise SystemExit(f"patterns/{test}.mlir is missing, or fails as it is")
            for fault in faults(function):
                path.write_text(ast.unparse(tree))
                tried += 1
                if passes(test, site):
                    missed.append(f"{test}: {function.name} {fault}")
                    print(f"lit still passes: {missed[-1]}", flush=True)
            path.write_text(source)
    print(f"lit caught {tried - len(missed)} of {tried} faults")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
    finish()
