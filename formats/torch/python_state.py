"""Finds what a forward pass changes in Python, which a trace would freeze."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

_PLAIN = (bool, int, float, str, type(None))


def _state_of(value: Any) -> object:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        state: Any = (
            value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False)
        )
        return repr(state), np.asarray(state["state"].get("key", ())).tobytes()
    if isinstance(value, list | tuple | dict) and len(value) < 1000:
        items = value.values() if isinstance(value, dict) else value
        return [repr(item) for item in items if isinstance(item, _PLAIN)]
    return repr(value) if isinstance(value, (*_PLAIN, np.generic)) else None


def python_state(model: Any) -> dict[str, object]:
    """By what a message would call it."""
    found = {
        "Python's random numbers": random.getstate(),
        "NumPy's random numbers": _state_of(np.random.mtrand._rand),  # pyright: ignore[reportAttributeAccessIssue]
    }
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if not key.endswith(("_hooks", "_kwargs", "_called")) and (state := _state_of(value)) is not None:
                is_random = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
                found[f"the {'random numbers of' if is_random else 'Python value'} '{f'{path}.{key}'.lstrip('.')}'"] = (
                    state
                )
    return found


def plain_attributes(model: Any) -> dict[Any, dict[str, object]]:
    return {m: {key: value for key, value in vars(m).items() if isinstance(value, _PLAIN)} for m in model.modules()}


def changes(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [name for name, state in after.items() if before.get(name, state) != state]
