"""Writes the calls of users' PyTorch kernels, and their source."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...core.diagnostics import PirError, require
from ...dialects.opdef.operation import Op
from ...dialects.opdef.schema import OpSchema
from ...dialects.pir.module import specs_in
from ...kernels.torch_kernels import differentiated_kernel, incoming_names, torch_kernel_for
from .arguments import Arguments
from .syntax import Code, call, dtype_literal, identifier, text

_HINT = "define it at the top level of a file, and let it use only modules, functions and literals"


def plugin_for(definition: OpSchema) -> tuple[str, Callable[..., Any]] | None:
    """The user's kernel for an op, and its name in the program. A gradient op may use that of its forward op."""
    if kernel := torch_kernel_for(definition):
        return f"kernel_of_{identifier(definition.name)}", kernel
    if definition.forward and (kernel := differentiated_kernel(definition)):
        return f"kernel_of_{identifier(definition.forward.name)}", kernel
    return None


def _argument(a: Arguments, parameter: str) -> object:
    definition = a.op.definition
    if parameter in definition.operand_index:
        return a[parameter]
    if parameter in definition.attrs:
        return a.resolved(a.c.arguments[parameter])
    if parameter == "results":
        return [spec and call("ResultType", spec.shape, spec.dtype) for spec in specs_in(a.op.results)]
    require(parameter == "attrs", f"its kernel takes '{parameter}', which the op does not have")
    return {name: a.resolved(a.c.arguments[name]) for name in definition.attrs}


def lowered_plugin(a: Arguments, name: str, function: Callable[..., Any]) -> Code:
    definition = a.op.definition
    specs = specs_in(a.op.results)
    arguments = {parameter: _argument(a, parameter) for parameter in inspect.signature(function).parameters}
    if torch_kernel_for(definition):
        results = call(name, **arguments)
    else:
        wanted = [spec and port.name.removesuffix("_grad") for port, spec in zip(definition.results, specs)]
        gradients = [incoming and a[incoming] for incoming in incoming_names(definition)]
        results = call("by_autograd", text(name), wanted, gradients, **arguments)
    types = [spec and (spec.shape, dtype_literal(spec.dtype)) for spec in specs]
    return call("conformed", definition.name, results, types)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _source_of(function: FunctionType) -> ast.FunctionDef:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        raise PirError(f"the source of {function.__name__} cannot be found", hint=_HINT) from None
    if not isinstance(node, ast.FunctionDef) or node.name != function.__name__:
        raise PirError(f"{function.__name__} is not written with def", hint=_HINT)
    others = [one for one in node.decorator_list if "torch_kernel(" not in ast.unparse(one)]
    require(not others, f"{function.__name__} has a decorator, which would be lost")
    # Defaults and annotations may name what the program lacks.
    positional = function.__defaults__ or ()
    named = function.__kwdefaults__ or {}
    require(all(map(_is_literal, [*positional, *named.values()])), f"a default of {function.__name__} is no literal")
    node.decorator_list = []
    node.args.defaults = list(map(_parsed, positional))
    parsed = {name: _parsed(value) for name, value in named.items()}
    node.args.kw_defaults = [parsed.get(argument.arg) for argument in node.args.kwonlyargs]
    return node


def _parsed(value: object) -> ast.expr:
    return ast.parse(repr(value), mode="eval").body


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


def _definitions(function: FunctionType, found: dict[str, tuple[object, str]]) -> None:
    """Adds a statement for each outer name that the function reads."""
    outer = {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}
    read = {node.id for node in ast.walk(_source_of(function)) if isinstance(node, ast.Name)}
    for name, value in (outer | dict(inspect.getclosurevars(function).nonlocals)).items():
        if name not in read:
            continue
        if name in found:
            require(found[name][0] is value, f"'{name}' stands for two things in what {function.__name__} calls")
        elif isinstance(value, ModuleType):
            found[name] = value, _import_of_module(name, value)
        elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            node = _source_of(value)
            node.name = name
            found[name] = value, ast.unparse(node)
            _definitions(value, found)
        elif _is_literal(value):
            found[name] = value, f"{name} = {value!r}"
        else:
            found[name] = value, _import_of(name, value, function)


def _import_of_module(name: str, module: ModuleType) -> str:
    if name == module.__name__:
        return f"import {name}"
    return f"import {module.__name__} as {name}"


def _import_of(name: str, value: object, reader: FunctionType) -> str:
    """For a function or a class of another module."""
    own = getattr(value, "__name__", "")
    module = inspect.getmodule(value)
    if module is None or vars(module) is reader.__globals__ or getattr(module, own, None) is not value:
        raise PirError(f"'{name}' cannot be written into the program", hint=_HINT)
    return f"from {module.__name__} import {own} as {name}"


def _embedded(name: str, function: Any) -> str:
    """In a scope of its own, since its names may be the program's too."""
    require(isinstance(function, FunctionType), "it is no plain function")
    node = _source_of(function)
    found: dict[str, tuple[object, str]] = {}
    _definitions(function, found)
    found.pop(node.name, None)
    body = "\n".join([*(text for _, text in found.values()), ast.unparse(node), f"return {node.name}"])
    scope: Any = ast.parse(f"def make_{name}(): pass").body[0]
    scope.body = ast.parse(body).body
    return f"{ast.unparse(scope)}\n\n\n{name} = make_{name}()"


def plugin_sources(ops: Iterable[Op]) -> list[str]:
    texts: dict[str, str] = {}
    for op in {op.definition: op for op in ops}.values():
        if (plugin := plugin_for(op.definition)) and plugin[0] not in texts:
            try:
                texts[plugin[0]] = _embedded(*plugin)
            except PirError as error:
                raise PirError(f"the kernel of {op.name} cannot be exported: {error.message}", op, error.hint) from None
    return list(texts.values())
