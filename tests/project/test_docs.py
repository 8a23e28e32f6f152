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
from releases import released_files, released_manual, released_text
from tiny_models import causal_model

from pir_opt import api

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


def run(command, folder):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def blocks_of(text):
    return BLOCK.findall(text)


def changed_released_pages():
    """What the last release's manual told its users must keep working. A page whose blocks are today's has run."""
    present = [blocks_of(page.read_text()) for page in PAGES]
    examples_differ = any(released_text(name) != text_at(ROOT / name) for name in released_files("examples"))
    found = []
    for name in released_files("README.md", "docs/*.md"):
        blocks = blocks_of(released_text(name))
        if blocks and (blocks not in present or (examples_differ and "examples/" in str(blocks))):
            found.append(name)
    return found


def text_at(path):
    return path.read_text() if path.exists() else None


def save_stand_in(folder):
    """A tiny Llama, whose tokens are bytes."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    transformers.GPT2Tokenizer({letter: index for index, letter in enumerate(letters)}, []).save_pretrained(folder)
    causal_model("llama", layers=1, vocab_size=257, tie_word_embeddings=True)[0].save_pretrained(folder)


def run_with_a_stand_in(page, examples, folder):
    if "examples/fine_tune.py\npir-opt" in page.read_text():
        # A folder of that name comes before the hub's model.
        save_stand_in(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    run_blocks(page, examples, folder)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page.read_text())], ids=lambda page: page.name)
def test_blocks_run(page, tmp_path):
    run_with_a_stand_in(page, ROOT / "examples", tmp_path)


@pytest.mark.parametrize("name", changed_released_pages())
def test_the_last_releases_blocks_run(name, tmp_path):
    manual = released_manual(tmp_path / "manual")
    run_with_a_stand_in(manual / name, manual / "examples", tmp_path)


@pytest.mark.sweep
def test_the_readme_with_the_hubs_model(tmp_path):
    run_blocks(ROOT / "README.md", ROOT / "examples", tmp_path)


def run_blocks(page, examples, tmp_path):
    (tmp_path / "examples").symlink_to(examples)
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
