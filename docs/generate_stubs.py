"""Writes each dialect's `__init__.pyi`, which tells editors and type checkers about the op classes."""

import inspect
import subprocess
import sys
from pathlib import Path

from pir_opt.dialects.opdef.catalog import known_definitions
from pir_opt.dialects.opdef.classes import attribute_names, class_name, field_name
from pir_opt.dialects.opdef.schema import REQUIRED, Attr

DIALECTS = Path(__file__).parents[1] / "dialects"
TYPES = {"bool": "bool", "i32": "int", "i64": "int", "f32": "float", "f64": "float", "scalar": "float", "any": "object"}
SETTINGS = {"ints": "Sequence[int]", "int": "int", "int64": "int", "float": "float"}
HEAD = """# `make reference` writes this file from the ops' definitions.
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from ..opdef.classes import Attributes, DefinedOp, Operand, ResultTypes
"""


def attribute_type(attr, sequence):
    kind = "i64[]" if attr.kind == "int_array" else attr.kind
    element = TYPES.get(kind.removesuffix("[]"), "str")
    return (sequence.format(element) if kind.endswith("[]") else element) + (" | None" if attr.default is None else "")


def operand_parameters(definition):
    if definition.variadic:
        return ["*inputs: Operand | Sequence[Operand]"]
    parameters, has_default = [], False
    for port in definition.operands:
        kinds = ["Operand", SETTINGS.get(port.mark), "Sequence[Operand]" if port.is_list else None]
        has_default |= port.optional
        spelt = " | ".join(filter(None, [*kinds, "None" if port.optional else None]))
        parameters.append(f"{port.name}: {spelt}" + (" = ..." if has_default else ""))
    return [*parameters, *(["to: TensorDistAttr | DistTensorType = ..."] if definition.is_reshard else []), "*"]


def class_lines(definition):
    attrs = {name: definition.attrs.get(name, Attr("str")) for name in attribute_names(definition)}
    fields = {name: attribute_type(attr, "tuple[{}, ...]") for name, attr in attrs.items()}
    fields |= {port.name: "OpResult" for port in definition.results}
    fields |= {port.name: "SSAValue | None" if port.optional else "SSAValue" for port in definition.operands}
    parameters = ["self", *operand_parameters(definition)]
    for name, attr in attrs.items():
        parameters.append(
            f"{name}: {attribute_type(attr, 'Sequence[{}]')}" + ("" if attr.default is REQUIRED else " = ...")
        )
    if definition.communicates and definition.dialect == "pd_op":
        parameters.append("group: Group = ...")
    parameters += ["results: ResultTypes = ...", "attributes: Attributes = ..."]
    return [
        f"class {class_name(definition)}(DefinedOp):",
        f'    """{inspect.cleandoc(type(definition).__doc__).splitlines()[0]}"""',
        *(f"    {field_name(name)}: {kind}" for name, kind in fields.items()),
        f"    def __init__({', '.join(parameters)}) -> None: ...",
    ]


def stub(dialect):
    exports = [line for line in (DIALECTS / dialect / "__init__.py").read_text().splitlines() if " as " in line]
    imports = [line for line in exports if line.startswith("from .")]
    imports += ["from ..dist import Group"] if dialect == "pd_op" else []
    classes = [line for found in known_definitions() if found.dialect == dialect for line in class_lines(found)]
    text = "\n".join([HEAD, *imports, *classes])
    for step in (["check", "--fix-only", "-q"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--stdin-filename", DIALECTS / dialect / "__init__.pyi"]
        text = subprocess.run(command, input=text, capture_output=True, text=True, check=True, cwd=DIALECTS).stdout
    return text


if __name__ == "__main__":
    for name in ("dist", "pd_op", "pir"):
        (DIALECTS / name / "__init__.pyi").write_text(stub(name), encoding="utf-8")
