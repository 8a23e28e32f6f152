"""The last release's manual and examples, from git's history."""

import subprocess
from fnmatch import fnmatch

import pytest
from commands import ROOT

LAST_RELEASE = "5c84b79"


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout


def has_history():
    return subprocess.run(["git", "cat-file", "-e", LAST_RELEASE], cwd=ROOT, capture_output=True).returncode == 0


def released_files(*globs):
    """Without the history, it gives one name, whose test then says that this is missing."""
    if not has_history():
        return ["README.md"]
    names = git("ls-tree", "-r", "--name-only", LAST_RELEASE).decode().splitlines()
    return [name for name in names if any(fnmatch(name, glob) or name.startswith(f"{glob}/") for glob in globs)]


def released_text(name):
    if not has_history():
        return "```console\n```"
    return git("show", f"{LAST_RELEASE}:{name}").decode()


def released_manual(folder):
    if not has_history():
        pytest.skip(f"this copy lacks the commit {LAST_RELEASE}")
    for name in released_files("README.md", "docs/*.md", "examples"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(released_text(name))
    return folder
