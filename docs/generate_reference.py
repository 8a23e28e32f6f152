"""Writes docs/reference.md from the definitions of the passes, types and ops."""

import dataclasses
import inspect
import textwrap
from pathlib import Path

from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.dialects.opdef.schema import REQUIRED
from pir_opt.dialects.registry import DIALECT_ATTRIBUTES
from pir_opt.transforms import pass_named, pass_names
from pir_opt.transforms.decompose.table import DECOMPOSITIONS, load_decompositions
from pir_opt.transforms.framework.base import type_name

TARGET = Path(__file__).with_name("reference.md")


def row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def table(*heads):
    return [row(*heads), "|---" * len(heads) + "|"]


def pass_lines(found):
    lines = [f"### `--{found.name}`", "", f"`api.{found.__name__}`. {inspect.cleandoc(found.__doc__)}", ""]
    rows = [
        row(
            f"`{field.name.replace('_', '-')}`",
            type_name(field.type),
            ""
            if field.default in (None, "")
            else f"`{str(field.default).replace('True', 'true').replace('False', 'false')}`",
            field.metadata["help"],
        )
        for field in dataclasses.fields(found)
    ]
    return lines + ([*table("Option", "Type", "Default", "Meaning"), *rows, ""] if rows else [])


def op_row(definition, siblings):
    attrs = (f"`{name}`" + ("*" if attr.default is REQUIRED else "") for name, attr in definition.attrs.items())
    also = [other.short_name for other in siblings if definition in (other.forward, other.pure_form)]
    signature = "any" if definition.variadic else f"`{definition.signature}`"
    return row(
        f"`{definition.short_name}`",
        signature,
        " ".join(attrs),
        type(definition).__doc__,
        ", ".join(f"`{n}`" for n in also),
    )


def reference():
    lines = ["# Reference", "", "`make reference` writes this page from the definitions.", "", "## Passes", ""]
    lines += [line for name in pass_names() for line in pass_lines(pass_named(name))]
    lines += ["## Types and attributes", "", *table("Name", "Meaning")]
    lines += [row(f"`{kind.name}`", kind.__doc__) for kinds in DIALECT_ATTRIBUTES.values() for kind in kinds]
    lines += [
        "",
        "## Ops",
        "",
        "In a signature, `x[]` is a list, `x?` may be null, and `x:shape` is read only for its shape.",
    ]
    lines += [
        "`x:ints`, `x:int` and `x:float` are settings that Paddle passes as small tensors.",
        "An attribute with * is required.",
    ]
    for dialect in DIALECT_ATTRIBUTES:
        own = [d for d in known_definitions() if d.name.startswith(f"{dialect}.")]
        lines += ["", f"### `{dialect}`", "", *table("Op", "Signature", "Attributes", "Meaning", "Also")]
        lines += [op_row(definition, own) for definition in own if not definition.forward and not definition.pure_form]
    load_decompositions()
    spelt = ", ".join(f"`{name.removeprefix('pd_op.')}`" for name in sorted(DECOMPOSITIONS))
    lines += [
        "",
        "### Decomposed",
        "",
        "These take the generic form, and `--decompose` spells them in the ops above.",
        "",
    ]
    return "\n".join([*lines, *textwrap.wrap(spelt, 120), ""])


if __name__ == "__main__":
    TARGET.write_text(reference(), encoding="utf-8")
