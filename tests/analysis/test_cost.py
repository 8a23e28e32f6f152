"""The cost model against measured kernels and collectives, and the effects that it is meant to show."""

import csv
import json
import statistics
from dataclasses import replace

import pytest
from commands import pir
from llama import SIZES, llama

from pir_opt import api

H200 = api.Cluster.load("h200")


def priced(function, *shapes, dtype="bfloat16", cluster=H200, compiled=False):
    b = api.Builder()
    b.output("y", function(b, *(b.input(f"x{i}", shape, dtype=dtype) for i, shape in enumerate(shapes))))
    return api.report(b.build(), cluster, compiled=compiled)


def product(b, x, y):
    return b.matmul(x, y, transpose_y=True)


def test_kernels_take_what_they_took_on_an_h200(shared):
    errors = {}
    for row in csv.DictReader((shared / "h200" / "ops.csv").read_text().splitlines()):
        n = {key: int(value) for key, value in (pair.split("=") for pair in row["shape"].split())}
        if row["op"] == "matmul":
            case = product, (n["m"], n["k"]), (n["n"], n["k"])
        elif row["op"] == "add":
            case = (lambda b, x, y: x + y), *[(n["rows"], n["columns"])] * 2
        elif row["op"] == "attention":
            shapes = [(n["batch"], n["seq"], n["heads"], n["width"])] * 3
            case = (lambda b, *qkv, n=n: b.flash_attn(*qkv, None, None, causal=bool(n["causal"]))[0]), *shapes
        else:
            continue
        seconds = priced(*case, dtype=row["dtype"]).step_seconds
        errors.setdefault(row["op"], []).append(abs(seconds / float(row["microseconds"]) * 1e6 - 1))
    assert {op: statistics.median(own) < 0.2 for op, own in errors.items()} == dict.fromkeys(
        ["matmul", "attention", "add"], True
    )


@pytest.mark.parametrize(("name", "size", "bus"), [("a100", 1e6, 36), ("a100", 268e6, 214), ("h100", 16e6, 234)])
def test_an_all_reduce_in_a_node_reaches_the_measured_bus_bandwidth(name, size, bus):
    received = 2 * 7 / 8 * size
    assert received / api.Cluster.load(name).seconds("all_reduce", received, range(8)) / 1e9 == pytest.approx(
        bus, rel=0.4
    )


def test_a_small_all_reduce_over_many_nodes_takes_the_tree():
    assert H200.seconds("all_reduce", 8, range(1024)) < 0.2 * H200.seconds("all_gather", 8, range(1024))


def test_a_products_rate_depends_on_its_type_and_its_rows():
    def seconds(width=4096, **options):
        return priced(product, (4096, 4096), (width, 4096), **options).step_seconds

    assert 10 < seconds(dtype="float32") / seconds() < 20 and 5 < seconds(4097) / seconds() < 9


def test_views_are_free_until_a_reshape_has_to_copy():
    shape = (64, 512, 1024)
    viewed = priced(lambda b, x: x.transpose(1, 0, 2)[:8].reshape(8, 64, 32, 32), shape)
    copied = priced(lambda b, x: x.transpose(1, 0, 2).reshape(-1, 1024), shape)
    assert viewed.step_seconds == pytest.approx(3 * H200.rates.host) and viewed.peak_bytes == pytest.approx(
        2 * 64 * 512 * 1024, rel=1e-5
    )
    assert copied.step_seconds > 2 * viewed.step_seconds and copied.peak_bytes == pytest.approx(
        2 * viewed.peak_bytes, rel=1e-5
    )


def test_a_compiled_chain_reads_and_writes_once():
    def chain(b, x):
        return b.tanh(b.sin(b.relu(b.cos(x))))

    eager, compiled = (priced(chain, (8192, 8192), compiled=flag).step_seconds for flag in (False, True))
    assert eager == pytest.approx(4 * compiled)


def test_overlap_hides_communication():
    model = llama(replace(SIZES["7b"], layers=4), 16, 2048, dp=16, dtype="bfloat16")
    step = api.transform(model, "backward,optimizer,zero{stage=3}")
    plain, overlapped = api.report(step, "h100"), api.report(api.transform(step, "overlap"), "h100")
    assert plain.communication_seconds == pytest.approx(sum(c.seconds for c in plain.classes[0].collectives))
    assert overlapped.compute_seconds == pytest.approx(plain.compute_seconds, rel=0.01)
    assert overlapped.communication_seconds < 0.6 * plain.communication_seconds
    assert overlapped.tokens_per_second == pytest.approx(16 * 2048 / overlapped.step_seconds)
    # Six FLOPs for each weight of a product and token, and the written-out attention.
    weights = 4 * (4 * 4096**2 + 3 * 4096 * 11008) + 4096 * 32000
    flops = 2048 * (6 * weights + 4 * 12 * 2048 * 4096)
    assert overlapped.mfu == pytest.approx(flops / 989e12 / overlapped.step_seconds, rel=0.01)


def test_fitting_leaves_room_for_the_runtime():
    def fits(memory):
        return priced(lambda b, x: b.relu(x), (1000,), cluster=replace(H200, memory=memory)).fits

    assert fits(4100) and not fits(4040)


def test_an_unpriced_op_is_named_in_all_that_is_saved(tmp_path):
    (tmp_path / "in.mlir").write_text(
        """%x = pd_op.data() {name = "x"} : tensor<4xf32>
        %y = "pd_op.mystery"(%x) : (tensor<4xf32>) -> tensor<4xf32>
        pir.shadow_output(%y) {output_name = "y"}"""
    )
    saved = json.loads(pir("report", tmp_path / "in.mlir", "--json", "--html", tmp_path / "page.html").out)
    assert saved["unpriced"] == ["pd_op.mystery"]
    assert "not priced: pd_op.mystery" in (tmp_path / "page.html").read_text()
    assert "not priced: pd_op.mystery" in pir("report", tmp_path / "in.mlir").out


def test_a_cluster_file_sets_any_rate(tmp_path):
    (tmp_path / "own.toml").write_text('preset = "h200"\n[device]\nmemory_bandwidth = "2.15TB/s"\nlaunch = 0\n')
    seconds = priced(lambda b, x: b.relu(x), (10**9,), cluster=tmp_path / "own.toml").step_seconds
    assert seconds == pytest.approx(4e9 / 2.15e12)
    (tmp_path / "own.toml").write_text("[device]\nefficiency = 70\n")
    with pytest.raises(api.PirError, match=r"own.toml:2.*efficiency should be a number from 0.001 to 1"):
        api.Cluster.load(tmp_path / "own.toml")
