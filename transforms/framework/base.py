"""The base class of passes, and their options."""

from __future__ import annotations

import dataclasses
import math
import re
from abc import abstractmethod
from typing import Any, ClassVar, Self, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...core.diagnostics import PirError, UsageError, nearest
from ...dialects.pir.adoption import adopt, each_program
from ...dialects.pir.functions import has_functions
from ...dialects.pir.module import body_ops, programs_of, random_ids, schedule_of
from ...dialects.pir.verify import verify_module
from ..editing.sizes import settle_sizes

PASSES: dict[str, type[ModulePass]] = {}
T = TypeVar("T")
_WORD = re.compile(r"""[\w-]+=(?:"[^"]*"|'[^']*')(?!\S)|\S+""")
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def number_random_ops(module: ModuleOp) -> None:
    """A random op then keeps its numbers wherever passes move or copy it."""
    for op, number in random_ids(module).items():
        op.set_attr("rng_id", number)


def option(default: T, help: str) -> T:
    return dataclasses.field(default=default, metadata={"help": help})


@dataclasses.dataclass(frozen=True)
class Pass(ModulePass):
    """A frozen dataclass whose fields are its options. Its docstring is its help."""

    # Whether the pass also accepts per-rank programs.
    accepts_pruned: ClassVar[bool] = False
    # Whether it accepts a program that is split into micro-batches.
    accepts_scheduled: ClassVar[bool] = True
    # Whether it gets a symbol in the place of each `?`.
    names_sizes: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" in cls.__dict__:
            PASSES[cls.name] = cls

    @abstractmethod
    def run(self, module: ModuleOp) -> None: ...

    def __call__(self, module: ModuleOp, follows_pass: bool = False) -> None:
        """Changes `module` in place. `follows_pass` says that nothing has touched it since the last pass."""
        if not follows_pass or has_functions(module):
            adopt(module)
        if programs_of(module) and not self.accepts_pruned:
            message = f"--{self.name} needs the whole program, but this one is split into ranks already"
            raise PirError(message, programs_of(module)[0], "run it before --prune-ranks and --dist-to-dense")
        if not self.accepts_scheduled and schedule_of(module.body.block) is not None:
            message = f"--{self.name} cannot change a program that is split into micro-batches already"
            raise PirError(
                message, next(iter(body_ops(module.body.block)), None), "run it before --gradient-merge and --pipeline"
            )
        number_random_ops(module)
        if self.names_sizes:
            settle_sizes(module)
        self.run(module)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        """The entry for xDSL's own driver."""
        adopt(op, keeps_calls=True)
        verify_module(op)
        for program in each_program(op):
            self(program, follows_pass=True)

    def check(self, condition: object, message: str) -> None:
        """For `__post_init__`: refuses a wrong option."""
        if not condition:
            raise UsageError(f"--{self.name}: {message}")

    def check_float32(self, field: str) -> None:
        """For an option that the program holds as a float32, which must not turn it into infinity or zero."""
        value = getattr(self, field)
        message = f"{field.replace('_', '-')}={value} is outside the range of float32"
        self.check(not value or 1.5e-45 < abs(value) < 3.4e38, message)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Reads options written as `steps=2 avg=true`. xDSL's parser wants quotes around paths, globs and sizes."""
        fields = {field.name.replace("_", "-"): field for field in dataclasses.fields(cls)}
        words: list[str] = []
        for word in _WORD.findall(text):
            previous = fields.get(words[-1].partition("=")[0].replace("_", "-")) if words else None
            # A path or a size may hold a space, and its quotes have often gone to the shell.
            if "=" not in word and word not in fields and previous and type_name(previous.type) in ("file", "bytes"):
                words[-1] += f" {word}"
            else:
                words.append(word)
        values: dict[str, Any] = {}
        for word in words:
            key, equals, value = word.partition("=")
            value = value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value
            field = fields.get(key.replace("_", "-"))
            if field is None:
                hint = f"it has {', '.join(fields)}" if 0 < len(fields) < 9 else nearest(key, fields)
                raise UsageError(f"--{cls.name} has no option '{key}'", hint=hint if fields else None)
            try:
                values[field.name] = _convert(value if equals else "true", field.type)
            except (KeyError, ValueError):
                raise UsageError(f"--{cls.name}: '{word}' needs a value of type {type_name(field.type)}") from None
        return cls(**values)


def type_name(annotation: object) -> str:
    name = getattr(annotation, "__name__", str(annotation)).removesuffix(" | None")
    return "bytes" if name == "int | str" else "file" if name.startswith("str | ") else name


def _convert(text: str, annotation: object) -> Any:
    kind = type_name(annotation)
    if kind == "bool":
        return _BOOLEANS[text.lower()]
    if kind == "float" and not math.isfinite(float(text)):
        raise ValueError(text)
    return {"int": int, "float": float}.get(kind, str)(text)
