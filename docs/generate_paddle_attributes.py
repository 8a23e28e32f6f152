"""Writes what the installed Paddle's headers say of its ops: attributes.json and ports.json in formats/paddle."""

import importlib.util
import json
import re
from pathlib import Path

TARGET = Path(__file__).parents[1] / "formats/paddle/attributes.json"
PORTS = TARGET.with_name("ports.json")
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


def header_text(path):
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    return (paddle / "include/paddle" / path).read_text()


def as_json(ops):
    lines = (f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in sorted(ops.items()))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def generate():
    header = header_text("fluid/pir/dialect/operator/ir/pd_op.h")
    ops = {}
    for text in header.split("\nclass ")[1:]:
        name, count = re.search(r'return "pd_op\.(\w+)"', text), re.search(r"attributes_num = (\d+)", text)
        for signature in re.findall(r"void Build\(.*&argument, (.*)\);", text) if name else ():
            parameters = [p for p in re.split(r", (?![^{(]*[})])", signature) if not p.startswith("pir::Value ")]
            if parameters and len(parameters) == int(count[1]) and "AttributeMap" not in signature:
                ops[name[1]] = dict(map(described, parameters))
    return as_json(ops)


def generate_ports():
    """The operands, the results and the overwritten operands of each op that has a gradient op or an in-place form."""
    header = "".join(header_text(f"fluid/pir/dialect/operator/ir/{name}.h") for name in ("pd_op", "manual_op"))
    written = {
        name: re.findall(r"(?:^|, )(?:paddle::optional<|std::vector<)*Tensor>*& (\w+)", parameters)
        for api in ("api", "fused_api")
        for name, parameters in re.findall(r"PADDLE_API .*? (\w+_)\((.*)\);", header_text(f"phi/api/include/{api}.h"))
    }
    ops = {}
    for text in header.split("\nclass ")[1:]:
        if name := re.search(r'return "pd_op\.(\w+)"', text):
            operands = re.findall(r"pir::Value (\w+)\(\) \{ return operand_source", text)
            results = re.findall(r"pir::Value (\w+)\(\) \{ return result", text)
            ops[name[1]] = [" ".join(names) for names in (operands, results, written.get(name[1], ()))]
    stems = {name.removesuffix("_").removesuffix("_grad") for name in ops if name.endswith(("_", "_grad"))}
    return as_json(
        {name: ports for name, ports in ops.items() if name.removesuffix("_").removesuffix("_grad") in stems}
    )


if __name__ == "__main__":
    TARGET.write_text(generate())
    PORTS.write_text(generate_ports())
