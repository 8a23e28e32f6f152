"""A run's checkpoints, through `Program` and through `train.py`."""

import runpy
import sys

import numpy as np
import pytest
from exporting import exported, on_ranks, torch

from pir_opt import api

ROWS = torch.arange(72.0).view(24, 3).sin()


def step_of(rows=2, passes="optimizer{lr=0.1}", ranks=1):
    b = api.Builder({"dp": ranks})
    y = b.input("x", [rows, 3], [api.Shard(0)]) @ b.parameter("w", [3, 2], [api.Replicate()]) - 1
    b.output("loss", (y * y).mean())
    return api.transform(b.build(), "backward", passes)


def started(folder, *arguments):
    program = exported(step_of(*arguments), folder)()
    program.load({"w": torch.ones(3, 2)})
    return program


def test_the_position_is_in_rows_and_the_rate_is_the_new_programs(tmp_path):
    first = started(tmp_path / "a", 2, "optimizer{lr=0.1},gradient-merge{steps=2}")
    first.step({"x": ROWS[:4].view(2, 2, 3)})
    first.save(tmp_path / "run")
    second = started(tmp_path / "b", 4, "optimizer{lr=0 weight-decay=0}")
    assert second.resume(tmp_path / "run") and (second.updates, second.rows, second.done) == (1, 4, 1)
    second.step({"x": ROWS[None, 4:8]})
    assert second.whole("w").equal(first.whole("w"))


def test_a_bad_checkpoint_is_neither_written_nor_loaded(tmp_path):
    program, run = started(tmp_path / "a"), tmp_path / "run"
    for start in (0, 2):
        program.step({"x": ROWS[None, start : start + 2]})
        program.save(run)
    program.step({"x": ROWS[None, :2] * torch.nan})
    with pytest.raises(FloatingPointError, match="not finite: w"):
        program.save(run)
    file = next((run / "checkpoint-2").glob("*.distcp"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match=r"checkpoint-2 is damaged.*resume from .*checkpoint-1"):
        program.resume(run)
    assert program.resume(run / "checkpoint-1") and program.updates == 1
    with pytest.raises(ValueError, match="another model, optimizer or precision"):
        started(tmp_path / "b", 2, "optimizer{kind=momentum}").resume(run / "checkpoint-1")


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    kind = exported(step_of(ranks=2), tmp_path / "ranks")

    def work(rank):
        program = kind()
        program.load({"w": torch.ones(3, 2)})
        with pytest.raises(ValueError, match="must share the folder"):
            program.save(tmp_path / f"own{rank}")

    on_ranks(2, tmp_path, work)


def test_the_script_checks_its_output_first_and_keeps_a_finished_one(tmp_path, monkeypatch, capsys):
    def train(output):
        files = ["--params", "w.npz", "--feeds", "x.npz", "--checkpoint", "run", "-o", output]
        monkeypatch.setattr(sys, "argv", ["train.py", *files])
        runpy.run_path("ranks/train.py", run_name="__main__")

    monkeypatch.chdir(tmp_path)
    api.export_torch(step_of(), "ranks")
    np.savez("w", w=np.ones((3, 2), "f"))
    np.savez("x", x=ROWS.view(12, 2, 3))
    with pytest.raises(SystemExit, match="cannot be written"):
        train("nowhere/out.npz")
    assert not (tmp_path / "run").exists()
    train("out.npz")
    assert "1 of 12 micro-batches, loss" in capsys.readouterr().err
    train("out.npz")
    assert len(np.load("out.npz")["loss"]) == 12


def saved(program, folder, times, **options):
    for _ in range(times):
        program.save(folder, **options)
    return sorted(path.name.removeprefix("checkpoint-") for path in folder.iterdir())


def test_save_deletes_only_this_jobs_own_checkpoints(tmp_path):
    ours, theirs, run = started(tmp_path / "a"), started(tmp_path / "b"), tmp_path / "run"
    (run / "checkpoint-500").mkdir(parents=True)
    (run / "checkpoint-500" / "model.safetensors").write_text("another tool's")
    assert saved(theirs, run, 1) == ["500", "501"]
    assert saved(ours, run, 3, keep=-1) == ["500", "501", "502", "503", "504"]
    assert saved(ours, run, 1, keep=1) == ["500", "501", "505"]


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    program, run = started(tmp_path / "a"), tmp_path / "run"
    saved(program, run, 2, extra={"epoch": 1})
    (run / "checkpoint-2" / "extra.pt").unlink()
    with pytest.raises(ValueError, match="checkpoint-2 is damaged"):
        program.resume(run)
    assert "1" in saved(program, run, 1)


def test_a_failed_save_in_the_background_is_raised_and_leaves_no_checkpoint(tmp_path, monkeypatch):
    from torch.distributed.checkpoint import FileSystemWriter

    def full(*_):
        raise OSError("no space left")

    program = started(tmp_path / "a")
    monkeypatch.setattr(FileSystemWriter, "write_data", full)
    program.save(tmp_path / "run", wait=False)
    with pytest.raises(OSError, match="no space left"):
        program.wait()
    assert not program.resume(tmp_path / "run")
