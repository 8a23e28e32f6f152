"""What a release stored, and what was written against it, still works. `test_docs.py` runs each release's manual."""

import inspect
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT, pir

from pir_opt import api

STORED = ROOT / "tests" / "stored"
over_releases = pytest.mark.parametrize("release", sorted(STORED.glob("[0-9]*")), ids=lambda path: path.name)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.mlir")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_program_still_opens_whole(path):
    assert api.to_text(api.load(path)) == path.read_text()
    assert not api.check(
        api.load(path.with_name("step.mlir" if path.name == "lowered.mlir" else path.name)), api.lower(api.load(path))
    ).not_made


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_plan_still_applies(path):
    assert (
        "regather = true"
        in pir("opt", "--check-each", f"--shard=plan={path}", "--dist-to-dense", path.with_name("forward.mlir")).out
    )


@over_releases
def test_an_exported_folder_resumes_from_a_state_file(release, tmp_path):
    files = ["--params", release / "state.npz", "--feeds", release / "feeds.npz"]
    pir("run", release / "exported", *files, "-o", tmp_path / "out.npz")
    for name, expected in np.load(release / "resumed.npz").items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], expected, 1e-6)


@over_releases
def test_public_names_keep_their_paths_and_parameters(release):
    for line in (release / "names.txt").read_text().splitlines():
        name, *parameters = line.split()
        found = pkgutil.resolve_name(name)
        if parameters:
            assert [one for one in inspect.signature(found).parameters if one != "self"][
                : len(parameters)
            ] == parameters, name


@over_releases
@pytest.mark.parametrize(
    "command", ["mlp_tutorial.py", "llama.py --pp 2 --recompute --zero 1 --micro-batches 2", "gpt2.py --help"]
)
def test_examples_run(release, command):
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=release / "manual/examples", capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr


def test_the_first_releases_dialect_modules_are_found():
    catalog, definition, values = (
        pkgutil.resolve_name(f"pir_opt.dialects.{name}") for name in ("catalog", "definition", "values")
    )
    assert definition.OpDef is api.OpDef and definition.Attr is api.Attr and values.spec_of is api.spec_of
    assert api.op_class("dist.reshard") in catalog.dialect("dist").operations
