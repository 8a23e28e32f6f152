"""Reads a user's file as text, however it was saved."""

from __future__ import annotations

import json
import re
import sys
from os import PathLike

from .diagnostics import PirError, Position, source_named

MAX_FILE_BYTES = 512 << 20
STDIN = "<stdin>"
_CHUNK = 1 << 20
# What a copy from a terminal or from Markdown brings along.
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$", re.MULTILINE)


def read_text(path: str | PathLike[str]) -> tuple[str, str]:
    """Returns the name to use in messages, and the text with plain line ends. `-` is standard input."""
    name = STDIN if path == "-" else str(path)
    too_large = PirError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", Position(name))
    data = bytearray()
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            if file.seekable() and path != "-":
                if file.seek(0, 2) > MAX_FILE_BYTES:
                    raise too_large
                file.seek(0)
            while chunk := file.read(_CHUNK):
                data += chunk
                if len(data) > MAX_FILE_BYTES:
                    raise too_large
                if b"\0" * 8 in chunk:
                    raise PirError("this is a binary file, not text", Position(name, 1, 1))
    except OSError as error:
        raise PirError(f"cannot read the file: {error.strerror}", Position(name)) from None
    return cleaned(name, decode(data, name))


def decode(data: bytes | bytearray, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        at = Position(name, data.count(b"\n", 0, error.start) + 1, 1)
        raise PirError(f"the file is not {error.encoding.upper()} text", at, "save it as UTF-8") from None


def cleaned(name: str, text: str) -> tuple[str, str]:
    """Returns the name to use in messages, which lets them quote the text, and the text with plain line ends."""
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b[" in text:
        text = _COLOUR.sub("", text)
    if text.lstrip().startswith("```"):
        text = _FENCE.sub("", text)
    text = text.removesuffix("\x1a")
    return source_named(name, text), text
