import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from commands import ROOT, pir
from corpus import is_single_step, over_cases, traffic
from llama import SIZES, llama

from pir_opt import api
from pir_opt.api import Mesh, Replicate, Shard

EXAMPLE = ROOT / "examples" / "mlp.mlir"


@pytest.mark.sweep(7)
@over_cases("train.pir", where=is_single_step)
def test_bytes_and_memory_are_the_real_ones(case, tmp_path):
    lowered = api.lower(case.load())
    api.export_paddle(lowered, tmp_path)
    ranks, held = api.report(lowered).to_dict()["ranks"], case.run(lowered, steps=1).peak_bytes
    assert [rank["recv_bytes"] for rank in ranks] == pytest.approx(
        [traffic().rank_traffic(p)[0] for p in traffic().rank_programs(tmp_path)]
    )
    assert [rank["peak_bytes"] for rank in ranks] == pytest.approx(list(held.values()), rel=0.05)


@over_cases("paddle", where=lambda case: case.name in ("mlp_3d", "llama_sp"))
def test_paddles_own_folder_is_priced_too(case):
    assert api.report(api.load(case.folder / "paddle")).recv_bytes == traffic().busiest(case.folder / "paddle")[0]


def test_a_tensor_parallel_layer_has_megatrons_four_all_reduces():
    def activation_traffic(layers):
        step = api.transform(
            llama(replace(SIZES["7b"], layers=layers), 2, 128, dp=1, tp=8), api.Backward(), api.Optimizer()
        )
        return sorted((c.kind, c.role, c.tensor) for c in api.report(step).classes[0].collectives)

    one, two = activation_traffic(1), activation_traffic(2)
    added = [("all_reduce", role, "2x128x4096xf32") for role in ("forward", "backward")] * 2
    assert two == sorted(one + added)


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("stage", "weights", "gradients", "state"),
    [(0, 2, 2, 12), (1, 2, 2, 12 / 8), (2, 2, 4 / 8, 12 / 8), (3, 2 / 8, 4 / 8, 12 / 8)],
)
def test_bytes_for_each_parameter_of_llama_2_7b(stage, weights, gradients, state):
    passes = [
        api.Backward(),
        api.Optimizer(kind="adam"),
        api.MasterWeights(),
        *([api.Zero(stage=stage)] if stage else []),
    ]
    most, count = api.report(api.transform(llama(SIZES["7b"], 8, 16, dp=8), *passes)).classes[0].most, 6_738_415_616
    assert (most["weights"] / count, most["optimizer"] / count) == pytest.approx((weights, state), rel=1e-4)
    # On top come the float32 copies of the one gradient that is being reduced.
    assert 0 <= most["gradients"] - gradients * count <= 2 * 4 * 32000 * 4096


def test_times_follow_the_cluster(tmp_path):
    b = api.Builder({"mp": 4})
    b.output("y", b.input("x", [100, 400], [Shard(1)]) @ b.parameter("w", [400, 50], [Shard(0)]))
    (tmp_path / "slow.toml").write_text(
        '[device]\nflops = 1e6\nmemory = "1 kB"\n[node]\ndevices = 2\n[network]\nbandwidth = "1kB/s"\nlatency = 0.25\n'
    )
    report = api.report(b.build(), tmp_path / "slow.toml")
    # A product of depth 100 at the A100's share for float32, and a ring all-reduce of 20 kB over two network cards.
    assert report.compute_seconds == pytest.approx(2 * 100 * 50 * (100 + 64) / (1e6 * 19.5 / 312), rel=1e-4)
    assert report.communication_seconds == pytest.approx(1.5 * 20_000 / 2000 + 4 * 0.25, rel=1e-4)
    assert report.step_seconds == pytest.approx(report.compute_seconds + report.communication_seconds)
    assert "does not fit in 1 kB" in str(report) and "estimate" in str(report)
    assert api.report(b.build(), "H100").step_seconds < api.report(b.build()).step_seconds


@pytest.mark.parametrize(("name", "share"), [("gpipe", 1), ("1f1b", 1), ("zero-bubble", 1 / 3)])
def test_idle_time_of_a_pipeline_on_free_links(name, share):
    b = api.Builder()
    x = b.input("x", [512, 512], stop_gradient=False)
    for i in range(4):
        x = x @ b.parameter(f"w{i}", [512, 512])
    b.output("loss", x.sum())
    staged = api.transform(
        b.build(),
        f"split-stages{{stages=4}},backward,optimizer{{kind=sgd}},pipeline{{schedule={name} micro-batches=8}}",
    )
    free = api.Cluster("free", 2 * 512**3, 10**9, 8, api.Link(1e20, 0), api.Link(1e20, 0))
    assert api.report(staged, free).idle_seconds == pytest.approx(3 * 3 * share, rel=0.02)


def test_a_collective_is_explained():
    (reduction,) = json.loads(pir("report", "--json", EXAMPLE).out)["classes"][0]["collectives"]
    assert (
        reduction["cause"]
        == "pd_op.subtract needs x: a result of matmul, 8x4xf32, from [shard(0), partial(sum)] to [shard(0), replicate]"
    )
    assert reduction["source"].startswith(f"{EXAMPLE}:13:")
    assert reduction["annotations"][0].startswith(f"'w1' is [replicate, shard(0)] at {EXAMPLE}:8:")


def test_two_programs_side_by_side(tmp_path):
    pir("opt", "--backward", "--optimizer", EXAMPLE, "-o", tmp_path / "step.mlir")
    assert re.search(r"received +64 B +1.34 kB +21.00", pir("report", EXAMPLE, tmp_path / "step.mlir").out)


# Runs in a page of its own around the report, whose policy lets no other script in.
DRIVER = """<iframe src="report.html"></iframe><script>onload = () => {
  const page = frames[0].document;
  const sizes = () => [...page.querySelector("tbody").rows].map(row => +row.cells[6].dataset.value);
  const head = page.querySelectorAll("th button")[6], found = {};
  head.click(); found.up = sizes(); head.click(); found.down = sizes();
  found.injected = page.querySelectorAll("img, marquee").length;
  found.text = page.body.textContent.includes("<img src=x");
  found.heights = [...page.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().height);
  found.headings = page.querySelectorAll("h1").length;
  document.body.textContent = JSON.stringify(found); };</script>"""


def test_the_page_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    name, b = '"><img src=x onerror=alert(1)></script><marquee>', api.Builder(Mesh.of({"<marquee>": 2}))
    b.output(
        "loss",
        (b.input("x", [4, 8], [Shard(0)]) @ b.parameter(name, [8, 6], [Replicate()]) @ b.parameter("v", [6, 2])).sum()
        ** 2,
    )
    report = api.report(api.transform(b.build(), api.Backward(), api.Optimizer()), name=name)
    (tmp_path / "report.html").write_text(report.to_html(api.report(api.load(EXAMPLE))))
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    flags += " --allow-file-access-from-files --dump-dom" + (" --no-sandbox" if os.geteuid() == 0 else "")
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", (tmp_path / "driver.html").as_uri()]
    found = json.loads(
        re.search(
            r"<body>(\{.*\})</body>", subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        )[1]
    )
    assert found["up"] == sorted(found["up"]) == found["down"][::-1] and len(set(found["up"])) > 2
    assert (found["injected"], found["text"], found["headings"]) == (0, True, 2) and min(found["heights"]) > 0
    assert not re.search(r"(src|href)=\"|url\(|@import", (tmp_path / "report.html").read_text())
