"""Files as people have them, broken files, and outputs that must not be lost."""

import json
import os
import random
import re
import resource
import signal
import subprocess

import numpy as np
import pytest
from commands import BIN, ROOT, attempt, pir
from safetensors.numpy import save_file

from pir_opt import api
from pir_opt.core import replacing

EXAMPLE, PLAN = ROOT / "examples" / "mlp.mlir", ROOT / "examples" / "mlp.toml"
STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each kind of file: its text, and the command that reads it."""
    folder = tmp_path_factory.mktemp("samples")
    (folder / "named.mlir").write_text(EXAMPLE.read_text().replace('"x"', '"entrée_输入"'), "utf-8")
    step = ["--backward", "--optimizer", folder / "named.mlir"]
    pir("opt", *step, "--dist-to-dense", "--rank", 0, "--emit", "paddle", "-o", folder / "a.json")
    cluster = '[device]\nflops = 1e9\nmemory = "1 GiB"\n[node]\ndevices = 2\n'
    return {
        "mlir": ((folder / "named.mlir").read_text("utf-8"), ["opt", "--dist-to-dense", "{}"]),
        "lowered": ((STORED / "1" / "lowered.mlir").read_text(), ["report", "--json", "{}"]),
        "pir": (pir("opt", *step, "--propagate", "--emit", "paddle").out, ["opt", "--dist-to-dense", "{}"]),
        "json": (
            json.dumps(json.loads((folder / "a.json").read_text()), indent="\t", ensure_ascii=False),
            ["opt", "{}"],
        ),
        "plan": (PLAN.read_text(), ["opt", "--shard=plan={}", "--dist-to-dense", EXAMPLE]),
        "cluster": (cluster, ["report", "--cluster={}", EXAMPLE]),
    }


def read(sample, data, path):
    path.write_bytes(data)
    return attempt(*(str(word).replace("{}", str(path)) for word in sample[1]))


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: re.sub(r"(?m)^ *(?=\S)", "\t", text).replace(" = ", "\t=\t").encode(),
    "trailing spaces and blank lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "terminal colours": lambda text: text.replace("=", "\x1b[1;32m=\x1b[0m").encode(),
    "markdown fence": lambda text: f"```text\n{text}\n```\n".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("kind", ["mlir", "pir", "json", "plan", "cluster"])
@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(samples, kind, variant, tmp_path):
    text = samples[kind][0]
    clean, saved = (
        read(samples[kind], data, tmp_path / "Ann's file") for data in (text.encode(), SAVED_AS[variant](text))
    )
    assert clean.status == 0 and saved == clean
    assert kind in ("plan", "cluster") or "entrée_输入" in clean.out


def test_a_paddle_dump_within_a_log(samples, tmp_path):
    text, noise = samples["pir"][0], "I1225 10:00:00 engine.cc:12] step {3} (done)\n[INFO] program:\n"
    clean = read(samples["pir"], text.encode(), tmp_path / "in")
    assert read(samples["pir"], (noise + text + noise).encode(), tmp_path / "in") == clean
    several = read(samples["pir"], (noise + text + noise + text).encode(), tmp_path / "in")
    assert several.status == 1 and "holds 2 programs" in several.err and "2: lines" in several.err
    assert pir("opt", "--dist-to-dense", "--program", 2, tmp_path / "in").out == clean.out


def test_a_plan_takes_any_spelling_of_a_placement(samples, tmp_path):
    text = samples["plan"][0]
    respelt = (
        text.replace("shard(0)", "Shard(dim=0)", 1)
        .replace("shard(0)", "SHARD( 0 )")
        .replace("replicate", "Replicate()")
    )
    assert read(samples["plan"], respelt.encode(), tmp_path / "in") == read(
        samples["plan"], text.encode(), tmp_path / "in"
    )


def mutated(rng, text):
    words = re.findall(r"\w+|\s+|.", text, re.DOTALL)
    odd = [
        "-1",
        "0",
        "99999999999999999999",
        "1e999",
        "[]",
        "{}",
        '""',
        "null",
        "true",
        "none",
        "[" * 2000,
        "\x00",
        "%0",
        "2.5",
    ]
    for _ in range(rng.choice([1, 1, 2])):
        index = rng.choice([i for i, word in enumerate(words) if word.isalnum() or rng.random() < 0.1] or [0])
        alike = [word for word in words if word.isdigit() == words[index].isdigit() and word.strip()]
        words[index] = rng.choice(["", rng.choice(odd), rng.choice(alike), rng.choice(alike)])
    lines = "".join(words).split("\n")
    if rng.random() < 0.2:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    return "\n".join(lines)[: rng.randrange(len(text)) if rng.random() < 0.1 else None]


@pytest.mark.parametrize("kind", ["mlir", "lowered", "pir", "json", "plan", "cluster"])
def test_a_broken_file_gives_a_program_or_a_located_error(samples, kind, tmp_path):
    refused = 0
    for seed in range(round(60 * float(os.environ.get("PIR_OPT_TEST_SCALE", 1)))):
        outcome = read(samples[kind], mutated(random.Random(seed), samples[kind][0]).encode(), tmp_path / "in")
        refused += outcome.status
        assert outcome.status == 0 or (outcome.status == 1 and re.search(r"(?m)^\S+:\d+:\d+: error: ", outcome.err)), (
            seed,
            outcome.err,
        )
    assert refused


def limited(kind, size):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(kind, (size, size))

    return {"preexec_fn": limit, "capture_output": True, "text": True, "timeout": 120}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#m = #dist.mesh<[a = 65536, b = 65536]>", "the limit is"),
        ('"a.b"() ({\n' * 5000, "too deeply"),
        ('"a.b"() ({\n' * 40 + "}) : () -> ()\n" * 40, "32 deep"),
        ('{"base_code":' + "[" * 100_000, "too deeply"),
        ('"' + "a" * 200 + "\n", "closing string"),
        (None, "larger than the limit"),
    ],
    ids=["mesh", "unclosed", "regions", "json", "string", "size"],
)
def test_beyond_a_limit_it_refuses_within_little_memory(text, message, tmp_path):
    with (tmp_path / "in").open("w") as file:
        file.write(text) if text else file.truncate(1 << 32)
    done = subprocess.run([BIN / "pir-opt", tmp_path / "in"], **limited(resource.RLIMIT_AS, 400 << 20))
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("emit", ["mlir", "paddle"])
def test_a_full_disk_leaves_the_old_output_whole(emit, tmp_path):
    def content():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    command = ["--dist-to-dense", EXAMPLE, "--emit", emit, "-o", tmp_path / "out"]
    pir("opt", *command)
    before = content()
    done = subprocess.run([BIN / "pir-opt", "--backward", *command], **limited(resource.RLIMIT_FSIZE, 1000))
    assert done.returncode == 1 and "cannot write the output" in done.stderr and content() == before


def test_ctrl_c_or_a_fault_leaves_the_old_output_whole(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "out.mlir").write_text("kept")
    pir("opt", "--recompute", EXAMPLE, "-o", tmp_path / "out.mlir", status=1)
    monkeypatch.setattr(replacing.os, "chmod", interrupt)
    pir("opt", EXAMPLE, "-o", tmp_path / "out.mlir", status=130)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.mlir", "kept")]


def test_a_folder_of_the_users_is_never_emptied(tmp_path):
    (tmp_path / "rank0.pir").write_text("mine")
    assert "did not write" in pir("opt", "--dist-to-dense", EXAMPLE, "--emit", "paddle", "-o", tmp_path, status=1).err
    assert (tmp_path / "rank0.pir").read_text() == "mine"


def test_names_never_become_paths(tmp_path):
    name = "../../escaped; touch x"
    (tmp_path / "in.mlir").write_text(
        f'%0 = pd_op.full() {{value = 2.0}} : tensor<1xf32>\npir.shadow_output(%0) {{output_name = "{name}"}}'
    )
    (tmp_path / "a" / "b").mkdir(parents=True)
    pir("opt", "--dist-to-dense", tmp_path / "in.mlir", "--emit", "paddle", "-o", tmp_path / "a" / "b")
    pir("run", tmp_path / "a" / "b", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")[name] == 2 and {path.name for path in tmp_path.iterdir()} == {
        "a",
        "in.mlir",
        "out.npz",
    }


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([BIN / "pir-opt", EXAMPLE], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_output_does_not_depend_on_the_hash_seed():
    passes = "auto-shard,split-stages,backward,optimizer{clip=1},master-weights{dtype=f16},"
    passes += "recompute{segments=block*},zero{stage=3}"
    command = [
        BIN / "pir-opt",
        "-p",
        passes,
        "--pipeline=schedule=zero-bubble micro-batches=3",
        "--optimize-collectives",
        "--dist-to-dense",
    ]
    runs = (
        subprocess.check_output([*command, STORED / "1" / "forward.mlir"], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "123"
    )
    assert len(set(runs)) == 1


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"id": np.zeros((1, 3), int)}, r"needs the feed 'ids'(?s:.*)nearest names are id"),
        ({"ids": np.zeros((1, 4), int)}, r"has shape \[1, 4\], but the program declares \[3\]"),
        ({"ids": np.zeros((1, 3))}, "holds float64, but the program declares int64"),
        ({"ids": np.array([[{}, {}, {}]], object)}, "pickle"),
    ],
)
def test_wrong_arrays_name_both_sides(feeds, message, tmp_path):
    b = api.Builder()
    b.output("y", b.parameter("w", [5, 2], dtype="bfloat16")[b.input("ids", [3], dtype="int64")])
    api.save(b.build(), tmp_path / "in.mlir")
    save_file({"w": np.full((5, 2), 1.5, np.float32)}, tmp_path / "params.safetensors")
    command = [
        "run",
        tmp_path / "in.mlir",
        "--params",
        tmp_path / "params.safetensors",
        "--feeds",
        tmp_path / "feeds.npz",
        "-o",
        tmp_path / "out.npz",
    ]
    np.savez(tmp_path / "feeds.npz", ids=[[0, 4, 2]])
    pir(*command)
    np.savez(tmp_path / "feeds.npz", **feeds)
    assert re.search(message, pir(*command, status=1).err)
    assert (np.load(tmp_path / "out.npz")["y"] == np.full((1, 3, 2), 1.5, np.float32)).all()
