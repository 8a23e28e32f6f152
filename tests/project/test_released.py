"""What a release stored, and what was written against it, still works. `test_docs.py` runs its manual."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from commands import ROOT, pir
from releases import released_manual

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


@pytest.mark.parametrize(
    "command", ["mlp_tutorial.py", "llama.py --pp 2 --recompute --zero 1 --micro-batches 2", "gpt2.py --help"]
)
def test_the_last_releases_examples_run(command, tmp_path):
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=released_manual(tmp_path) / "examples", capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr


@over_releases_with("trainer")
@pytest.mark.parametrize("layout", ["dp=1", "tp=2"])
def test_a_trainers_checkpoint_resumes_whole_with_its_pickled_extra(release, layout, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from exporting import on_ranks

    stored = np.load(release / "trainer.npz")
    batch = dict.fromkeys(("input_ids", "labels"), torch.from_numpy(stored["ids"]))

    def work(rank):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(release)).eval()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        trainer = api.parallelize(model, optimizer, batch, 4, layout, dtype=torch.float32)
        with pytest.raises(ValueError, match="trust=True"):
            trainer.resume(release / "trainer")
        assert trainer.resume(release / "trainer", trust=True).epoch == 3 and trainer.steps == 2
        assert {state["step"].item() for state in optimizer.state.values()} == {2}
        np.testing.assert_allclose([trainer.step(batch)["loss"] for _ in range(2)], stored["loss"], 1e-5)

    on_ranks(int(layout[-1]), tmp_path, work)
