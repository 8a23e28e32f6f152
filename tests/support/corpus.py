"""The real Paddle programs in ../shared, which a user's clone does not have."""

import importlib.util
import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pytest

from pir_opt import api

SHARED = Path(os.environ.get("PIR_OPT_SHARED") or Path(__file__).resolve().parents[3] / "shared")


def need_shared():
    if not (SHARED / "corpus").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the Paddle corpus is not at {SHARED}")


@cache
def traffic():
    spec = importlib.util.spec_from_file_location("traffic", SHARED / "traffic.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return SHARED / "corpus" / self.name

    @cached_property
    def about(self):
        return json.loads((self.folder / "case.json").read_text())

    def has(self, *files):
        return all((self.folder / file).exists() for file in files)

    def load(self, file="train.pir"):
        startup = "startup" + Path(file).suffix
        return api.load(self.folder / file, None if file.startswith("forward") else self.folder / startup)

    def training(self):
        """The passes that turn the forward program into the case's training step."""
        kind, clip = self.about["optimizer"], self.about["clip"]
        settings = {"lr": 0.01, "epsilon": 0.01} if kind == "adamw" else {"lr": 0.1}
        return [api.Backward(), api.Optimizer(kind=kind, clip=clip, **settings)]

    def merging(self):
        count = self.about["micro_batches"]
        return [api.GradientMerge(steps=count)] if count > 1 else []

    def run(self, module, **options):
        params, feeds = (dict(np.load(self.folder / f"{name}.npz")) for name in ("params", "feeds"))
        return api.run(module, params, feeds, **options)

    def assert_matches(self, module, **options):
        result = self.run(module, **options)
        atol, rtol = (1e-2, 2e-2) if self.about["weights"] else (2e-5, 1e-4)
        for name, expected in np.load(self.folder / "expected.npz").items():
            np.testing.assert_allclose(result[name].astype(np.float32), expected, rtol, atol, err_msg=name)
        return result


def all_cases():
    return [Case(folder.name) for folder in sorted((SHARED / "corpus").glob("*/"))]


def case_named(name):
    need_shared()
    return Case(name)


def over_cases(*files, where=lambda case: True):
    """Runs a test on each case that has the files. Without the corpus, one stand-in reports its absence."""
    cases = [case for case in all_cases() if case.has(*files) and where(case)]
    return pytest.mark.parametrize("case", [case.name for case in cases] or ["absent"], indirect=True)


def is_single_step(case):
    return case.about["micro_batches"] == 1


def exported_traffic(module, folder):
    """The bytes and the number of communication ops of the busiest rank."""
    api.export_paddle(module, folder)
    return traffic().busiest(folder)
