"""What a release stored, and what was written against it, still works. `test_docs.py` runs each release's manual."""

import inspect
import pkgutil
import runpy
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT, pir

from pir_opt import api

STORED = ROOT / "tests" / "stored"


def over_releases_with(name):
    releases = [path.parent for path in sorted(STORED.glob(f"*/{name}"))]
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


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


@over_releases_with("checkpoints")
@pytest.mark.parametrize("is_exported_anew", [False, True])
def test_a_checkpoint_resumes_in_the_stored_folder_and_in_a_new_one(release, is_exported_anew, tmp_path):
    pytest.importorskip("torch")
    api.export_torch(api.load(release / "lowered.mlir"), tmp_path)
    program = runpy.run_path(str((tmp_path if is_exported_anew else release / "torch") / "program.py"))["Program"]()
    assert program.resume(release / "checkpoints") and program.done == 2
    feeds, expected = np.load(release / "feeds.npz")["x"], np.load(release / "resumed.npz")
    losses = [program.step({"x": feeds[start : start + 2]})["loss"].tolist() for start in (2, 4)]
    np.testing.assert_allclose(np.ravel(losses), expected["loss"], 1e-2)
    for name, weight in program.tensors("weight"):
        np.testing.assert_allclose(weight.float(), expected[name], 1e-2, 2e-3)


@over_releases_with("exported")
def test_an_exported_folder_resumes_from_a_state_file(release, tmp_path):
    files = ["--params", release / "state.npz", "--feeds", release / "feeds.npz"]
    pir("run", release / "exported", *files, "-o", tmp_path / "out.npz")
    for name, expected in np.load(release / "resumed.npz").items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], expected, 1e-6)


@over_releases_with("names.txt")
def test_public_names_keep_their_paths_and_parameters(release):
    for line in (release / "names.txt").read_text().splitlines():
        name, *parameters = line.split()
        found = pkgutil.resolve_name(name)
        if parameters:
            assert [one for one in inspect.signature(found).parameters if one != "self"][
                : len(parameters)
            ] == parameters, name


@over_releases_with("manual")
@pytest.mark.parametrize(
    "command", ["mlp_tutorial.py", "llama.py --pp 2 --recompute --zero 1 --micro-batches 2", "gpt2.py --help"]
)
def test_examples_run(release, command):
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=release / "manual/examples", capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr


def test_the_module_that_the_first_manual_named_is_found():
    definition = pkgutil.resolve_name("pir_opt.dialects.definition")
    assert definition.OpDef is api.OpDef and definition.Attr is api.Attr
