"""The commands, code and IR in the docs are run.

A `console` block's lines after a `$` command must appear in its output, in order; `...` stands for anything.
A block under `<!-- file: NAME -->` is added to that file.
"""

import os
import re
import subprocess
import sys

import pytest
from commands import BIN, ROOT
from tiny_models import causal_model

from pir_opt import api

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What each release's manual told its users must keep working.
RELEASED = sorted((ROOT / "tests" / "stored").glob("*/manual/**/*.md"))
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


def run(command, folder):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def distinct_pages():
    """A released page runs unless a later one has the same blocks, and the examples that they name are the same."""
    found = {}
    for page in PAGES + RELEASED[::-1]:
        blocks = tuple(BLOCK.findall(page.read_text()))
        named = sorted(set(re.findall(r"examples/([\w.]+)", "".join(text for *_, text in blocks))))
        files = (examples_for(page) / name for name in named)
        found.setdefault((blocks, *(file.read_bytes() for file in files if file.is_file())), page)
    return [page for (blocks, *_), page in found.items() if blocks]


def examples_for(page):
    return next(folder / "examples" for folder in page.parents if (folder / "examples").is_dir())


def save_stand_in(folder):
    """A tiny Llama, whose tokens are bytes."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    transformers.GPT2Tokenizer({letter: index for index, letter in enumerate(letters)}, []).save_pretrained(folder)
    causal_model("llama", layers=1, vocab_size=257, tie_word_embeddings=True)[0].save_pretrained(folder)


@pytest.mark.parametrize("page", distinct_pages(), ids=lambda page: str(page.relative_to(ROOT)))
def test_blocks_run(page, tmp_path):
    if "examples/fine_tune.py\npir-opt" in page.read_text():
        # A folder of that name comes before the hub's model.
        save_stand_in(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    run_blocks(page, tmp_path)


@pytest.mark.sweep
def test_the_readme_with_the_hubs_model(tmp_path):
    run_blocks(ROOT / "README.md", tmp_path)


def run_blocks(page, tmp_path):
    (tmp_path / "examples").symlink_to(examples_for(page))
    code, blocks = "", BLOCK.findall(page.read_text())
    for index, (file, language, text) in enumerate(blocks):
        if file:
            with (tmp_path / file).open("a") as stream:
                stream.write(text)
        if language == "mlir":
            assert api.ops(api.parse(text))
        elif language == "python":
            code += text
            # Each run repeats the code so far, so the last one before a command stands for the others.
            if next((later for _, later, _ in blocks[index + 1 :] if later in ("python", "console")), "") != "python":
                run([sys.executable, "-c", code], tmp_path)
        elif language == "console":
            for command, *expected in (entry.splitlines() for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]):
                # The first release's checker ran two updates.
                expected = [line.replace("over 2 micro-batches", "over ... micro-batches") for line in expected]
                pattern = r"[\s\S]*?".join(".*".join(map(re.escape, line.strip().split("..."))) for line in expected)
                output = run(["bash", "-c", command], tmp_path)
                assert re.search(pattern, output), output


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            assert not anchor or f"#-{anchor}\n" in (page.parent / target).read_text().lower().replace(
                " ", "-"
            ).replace("'", "")


def test_the_reference_is_up_to_date():
    fresh = run([sys.executable, "-c", "import generate_reference as g; print(g.reference(), end='')"], ROOT / "docs")
    assert fresh == (ROOT / "docs" / "reference.md").read_text(), "run make reference"


@pytest.mark.parametrize("dialect", ["dist", "pd_op", "pir"])
def test_the_stubs_are_up_to_date(dialect):
    fresh = run(
        [sys.executable, "-c", f"import generate_stubs as g; print(g.stub('{dialect}'), end='')"], ROOT / "docs"
    )
    assert fresh == (ROOT / "dialects" / dialect / "__init__.pyi").read_text(), "run make reference"
