"""Finds what a layer tells Paddle's autograd, but a trace of it gets wrong."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ...core.diagnostics import PirError
from ..frames import last_frame


@contextmanager
def autograd_followed(paddle: Any) -> Iterator[list[PirError]]:
    """Collects the faults, since Paddle would wrap an error in one of its own."""
    faults, flag = list[PirError](), paddle.pir.Value.stop_gradient

    def refuse(message: str, hint: str) -> None:
        faults.append(PirError(message, last_frame("".join(traceback.format_stack()), outside="paddle"), hint))

    def stop(value: Any, stops: bool) -> None:
        caller = traceback.extract_stack(limit=2)[0].filename
        is_paddles = caller.startswith(paddle.__path__[0])
        if stops and not is_paddles and not value.stop_gradient and not value.use_empty():
            refuse("the layer sets stop_gradient on a tensor that it has used already", "use x = x.detach()")
        flag.__set__(value, stops)

    def hook(*_: Any) -> None:
        refuse("the layer puts a hook on a gradient", "say what the gradient is with detach()")

    with (
        patch.object(paddle.pir.Value, "stop_gradient", property(flag.__get__, stop)),
        patch.object(paddle.pir.Value, "register_hook", hook, create=True),
    ):
        yield faults
