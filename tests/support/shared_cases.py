"""The small programs in ../shared/cases."""

from commands import pir
from corpus import SHARED

CASES = sorted(path.parent.name for path in SHARED.glob("cases/*/expected.npz"))


def lowered(folder, tmp_path):
    flags = [line.replace("{case}", str(folder)) for line in (folder / "flags.txt").read_text().splitlines()]
    pir("opt", next(folder.glob("program.*")), *flags, "-o", tmp_path / "lowered.mlir")
    return tmp_path / "lowered.mlir"


def given(folder):
    names = [name for name in ("params", "feeds") if (folder / f"{name}.npz").exists()]
    return [word for name in names for word in (f"--{name}", folder / f"{name}.npz")]
