import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
from commands import ROOT, pir

from pir_opt import api
from pir_opt.transforms import pass_named, pass_names

EXAMPLE = ROOT / "examples" / "mlp.mlir"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed_elsewhere(source, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **{"cwd": tmp_path} | options).stdout

    copy, pip = tmp_path / "copy", [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, copy)
    else:
        for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm all"):
            run("git", *words.split(), cwd=copy)
    run(*pip, "install", *offline, "--target", tmp_path / "site", next(tmp_path.glob("*.whl"), f"git+{copy.as_uri()}"))
    # Without `site`, the editable install is out of sight, and only the dependencies remain.
    paths = [str(tmp_path / "site"), *(path for path in sys.path if path.endswith("site-packages"))]
    isolated = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(paths)}}
    assert "pd_op.all_reduce" in run(
        sys.executable, "-S", tmp_path / "site/bin/pir-opt", "--dist-to-dense", EXAMPLE, **isolated
    )
    run(sys.executable, "-S", tmp_path / "site/bin/pir-report", EXAMPLE, "--html", "page.html", **isolated)
    assert {path.name for path in (tmp_path / "site").iterdir() if "-info" not in path.name} == {"bin", "pir_opt"}


def test_lowering_imports_nothing_heavy():
    code = "import sys; from pir_opt.tools.opt import main; main(sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, "--backward", "--dist-to-dense", EXAMPLE], text=True
    ).split()
    assert "xdsl" in loaded and not {"numpy", "mpi4py", "paddle", "highspy"} & set(loaded)


def test_every_pass_is_in_the_api_and_has_a_lit_test():
    for found in map(pass_named, pass_names()):
        assert getattr(api, found.__name__) is found
        assert all(field.metadata["help"] for field in dataclasses.fields(found))
        assert (ROOT / "tests/filecheck/transforms" / f"{found.name.replace('-', '_')}.mlir").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--dist-to-dens", "--dist-to-dense"),
        ("--zero=stage=4", "stage is 1, 2 or 3"),
        ("--gradient-merge=step=2", "it has steps, avg"),
        ("--gradient-merge=steps=two", "needs a value of type int"),
        ("--pipeline=schedule=1f2b", "1f1b"),
        ("--pipeline=micro-batches=0", "micro-batches lies from 1"),
        ("--recompute=budget=lots", "not a size in bytes"),
        ("--auto-shard=mesh=dp", "write the mesh as"),
        ("--emit=onnx", "invalid choice"),
    ],
)
def test_wrong_usage_exits_with_2(flag, message):
    assert message in pir("opt", flag, EXAMPLE, status=2).err


def test_a_builder_error_points_at_the_users_line():
    x = api.Builder().input("x", [2, 3])
    with pytest.raises(api.PirError, match="mismatched shapes") as fault:
        x @ x
    assert __file__.endswith(fault.value.position.file) and fault.value.position.line == fault.tb.tb_lineno
