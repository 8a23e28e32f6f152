"""Tells a program's format from its content, and reads it."""

from __future__ import annotations

import re
from os import PathLike

from xdsl.dialects.builtin import ModuleOp

from ..core.diagnostics import PirError, Position
from ..core.reading import cleaned, read_text
from ..dialects.pir import StartupOp
from ..dialects.pir.module import body_ops, holder, programs_of, set_header, startup_of
from ..dialects.pir.verify import verify_module

_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"\d\]])')
_PADDLE_TEXT = re.compile(r'^[ \t]*\([^()"\n]*\)[ \t]*=[ \t]*"|\A\s*\{\s*(?:\}\s*\Z|\Z|[(^])', re.MULTILINE)


def parse_program(text: str, file: str, program: int | None = None, keeps_function: bool = False) -> ModuleOp:
    """Reads and verifies a program. `program` picks one of several in a Paddle log. The rest is as for `read_mlir`."""
    if _JSON.match(text) and not _PADDLE_TEXT.search(text):
        from .paddle.json_reader import read_paddle_json

        module = read_paddle_json(text, file)
    elif _PADDLE_TEXT.search(text):
        from .paddle.text_reader import read_paddle_text

        module = read_paddle_text(text, file, program)
    else:
        from .mlir.reader import read_mlir

        module = read_mlir(text, file, keeps_function)
    verify_module(module)
    return module


def parse_text(text: str, name: str) -> ModuleOp:
    file, text = cleaned(name, text)
    return parse_program(text, file)


def read_program(path: str | PathLike[str], program: int | None = None) -> ModuleOp:
    file, text = read_text(path)
    if not text.strip():
        raise PirError("the file is empty", Position(file, 1, 1), "give .mlir, Paddle's text or Paddle's JSON")
    return parse_program(text, file, program)


def attach_startup(module: ModuleOp, path: str | PathLike[str]) -> None:
    startup = read_program(path)
    if programs_of(module) or startup_of(module.body.block) is not None:
        message = "the program is lowered" if programs_of(module) else "the program has a startup program"
        raise PirError(f"{message} already", Position(str(path)), "leave --startup out, or give it before lowering")
    if programs_of(startup) or startup_of(startup.body.block) is not None:
        raise PirError("a startup program holds only plain ops", Position(str(path)))
    set_header(module.body.block, holder(StartupOp, body_ops(startup.body.block)))
