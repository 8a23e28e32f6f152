"""Writes formats/paddle/attributes.json: each op's attributes with their types, from the installed Paddle's header."""

import importlib.util
import json
import re
from pathlib import Path

TARGET = Path(__file__).parents[1] / "formats/paddle/attributes.json"
KINDS = {"bool": "bool", "int": "i32", "int64_t": "i64", "float": "f32", "double": "f64", "std::string": "str"}
KINDS |= {"phi::DataType": "dtype", "phi::Place": "place", "phi::Scalar": "scalar"}


def described(parameter):
    """The name, and the kind followed by the default where that is a plain literal."""
    declaration, _, default = parameter.partition("=")
    cpp_type, name = declaration.removeprefix("const ").replace("&", "").rsplit(" ", 1)
    element = re.fullmatch(r"std::vector<(.*)>", cpp_type)
    kind = KINDS[element[1]] + "[]" if element else KINDS[cpp_type]
    literal = re.sub(r"(?<=\d)[fL]\b", "", default).replace("{", "[").replace("}", "]")
    try:
        return name, [kind, json.loads(default if kind == "str" else literal)]
    except ValueError:
        return name, [kind]


def generate():
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    header = (paddle / "include/paddle/fluid/pir/dialect/operator/ir/pd_op.h").read_text()
    ops = {}
    for text in header.split("\nclass ")[1:]:
        name, count = re.search(r'return "pd_op\.(\w+)"', text), re.search(r"attributes_num = (\d+)", text)
        for signature in re.findall(r"void Build\(.*&argument, (.*)\);", text) if name else ():
            parameters = [p for p in re.split(r", (?![^{(]*[})])", signature) if not p.startswith("pir::Value ")]
            if parameters and len(parameters) == int(count[1]) and "AttributeMap" not in signature:
                ops[name[1]] = dict(map(described, parameters))
    lines = (f"{json.dumps(name)}:{json.dumps(attrs, separators=(',', ':'))}" for name, attrs in sorted(ops.items()))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TARGET.write_text(generate())
