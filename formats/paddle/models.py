"""Takes a model out of a running Paddle. It needs the extra `paddle`, and no GPU."""

from __future__ import annotations

import copy
import inspect
import math
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import LocationAttr, ModuleOp

from ...core.diagnostics import PirError, UsageError, warn
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, location, spec_of
from ...dialects.opdef.values import to_attribute
from ...dialects.pir import NullOp
from ...dialects.pir.module import body_ops, has_effect, is_variable, is_weight, layout_of, name_of, set_body
from ..detect import parse_text
from ..frames import last_frame
from .autograd import autograd_followed
from .lost_writes import NOT_IN_PLACE, check_written_views, refuse_pure_statements


def import_paddle() -> Any:
    try:
        import paddle
    except ImportError:
        raise PirError("this needs PaddlePaddle", hint="install the extra: pip install '.[paddle]'") from None
    return paddle


def _own_line(op: Any) -> LocationAttr | None:
    """The innermost line that is the model's own, rather than Paddle's."""
    at = last_frame("\n".join(op.callstack) if op.has_attr("op_callstack") else "", outside="paddle")
    return location(to_attribute(at.file), at.line, 1) if at else None


def _read(program: Any) -> ModuleOp:
    """Through JSON, since the text rounds floats."""
    program = program.clone()
    for op in program.global_block().ops:
        if op.name() == "builtin.parameter" and op.has_attr("chunk_id"):
            op.erase_attr("chunk_id")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.json")
        import_paddle().base.core.serialize_pir_program(program, str(path))
        module = parse_text(path.read_text("utf-8"), "<paddle>")
    # Paddle leaves these marks out of its JSON.
    ours = (op for op in body_ops(module.body.block) if not isinstance(op, NullOp))
    for op, theirs in zip(ours, program.global_block().ops, strict=True):
        op.location = _own_line(theirs) or op.location
        for name in ("fwd_recompute_id", "bwd_recompute_id"):
            if theirs.has_attr(name) and not op.definition.declares:
                op.set_attr(name, theirs.attrs()[name])
    return module


def _input_spec(name: str, entry: Any) -> Any:
    paddle = import_paddle()
    if isinstance(entry, paddle.static.InputSpec):
        spec = copy.copy(entry)
        spec.name = entry.name or name
    elif isinstance(entry, paddle.Tensor) and entry.is_dist():
        spec = paddle.distributed.auto_parallel.static.dist_input_spec.DistributedInputSpec.from_dtensor(entry, name)
    elif hasattr(entry, "dtype"):
        spec = paddle.static.InputSpec(list(entry.shape), entry.dtype, name)
    elif isinstance(entry, Sequence) and not isinstance(entry, str):
        shape, dtype = entry if len(entry) == 2 and isinstance(entry[0], Sequence) else (entry, "float32")
        spec = paddle.static.InputSpec(list(shape), dtype, name)
    else:
        raise UsageError(f"cannot tell the shape of the input '{name}' from {entry!r}", hint="write {'x': [4, 16]}")
    spec.stop_gradient = spec.stop_gradient or "float" not in str(spec.dtype).lower()
    return spec


def _arguments(layer: Any, inputs: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
    """A key that names an argument of `forward` goes to it. Other inputs fill the first places, in order."""
    named = dict(inputs) if isinstance(inputs, Mapping) else {f"x{i or ''}": entry for i, entry in enumerate(inputs)}
    specs, signature = (
        {name: _input_spec(name, entry) for name, entry in named.items()},
        inspect.signature(layer.forward),
    )
    by_name = {
        name: spec for name, spec in specs.items() if name in signature.parameters and isinstance(inputs, Mapping)
    }
    try:
        bound = signature.bind(*(spec for name, spec in specs.items() if name not in by_name), **by_name)
    except TypeError as error:
        raise UsageError(f"the inputs do not fit forward{signature}: {error}") from None
    if not by_name:
        return list(bound.args)
    last = max(map(list(signature.parameters).index, bound.arguments))
    bound.apply_defaults()
    if last >= len(bound.args):
        raise UsageError("Paddle cannot trace a keyword-only argument", hint="wrap the layer in one that passes it")
    return list(bound.args[: last + 1])


def _as_array(tensor: Any, dtype: str) -> NDArray[Any]:
    array = np.array(tensor)
    # Paddle hands bfloat16 to NumPy as raw 16-bit words.
    return array.view(ml_dtypes.bfloat16) if dtype == "bfloat16" else array


def _keep_param_attr(op: Op, parameter: Any) -> None:
    """What a `ParamAttr` says, which tracing drops."""
    regularizers, regularizer = import_paddle().regularizer, getattr(parameter, "regularizer", None)
    rate = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1)
    kind = {regularizers.L1Decay: "l1_decay", regularizers.L2Decay: "l2_decay"}.get(type(regularizer))
    if (regularizer is not None and kind is None) or not isinstance(rate, int | float):
        raise PirError(f"the ParamAttr of '{name_of(op)}' needs a plain learning rate, and L1Decay or L2Decay")
    op.set_attr("learning_rate", None if rate == 1 else float(rate))
    op.set_attr("need_clip", (bool(getattr(parameter, "need_clip", True)),))
    if kind and regularizer:
        op.set_attr(kind, float(regularizer._coeff))


def _whole(tensor: Any) -> Any:
    """The tensor with all its values, if this process can have them."""
    distributed = import_paddle().distributed
    if not tensor.is_dist() or distributed.get_world_size() > 1:
        return tensor
    local = tensor._local_value()
    is_whole = local._is_initialized() and list(local.shape) == list(tensor.shape)
    return local if is_whole and distributed.get_rank() in tensor.process_mesh.process_ids else None


def _name_outputs(module: ModuleOp) -> None:
    """A bare `Program` names no outputs, so they are the values that nothing uses."""
    b = Emitter(body_ops(module.body.block))
    ends = [op for op in b.ops if op.operand_values and not has_effect(op) and not any(r.first_use for r in op.results)]
    for index, op in enumerate(op for op in ends if op.results and isinstance(spec_of(op.results[0]), Spec)):
        b.like(op).raw("pir.shadow_output", op.results[:1], [], {"output_name": f"out{index or ''}"})
    set_body(module.body.block, b.ops)


def from_paddle(
    model: Any, inputs: Mapping[str, Any] | Sequence[Any] | None = None
) -> tuple[ModuleOp, dict[str, NDArray[Any]]]:
    """Returns the program and its weights by name.

    `model` is a `paddle.nn.Layer` or a `Program`. For a layer, `inputs` gives each argument of `forward` as a shape,
    a (shape, dtype) pair or an `InputSpec`, with None for a dynamic size. Its weights get their `state_dict` names,
    and its outputs are `out`, `out1`, ... A program's weights come from Paddle's global scope.
    """
    paddle = import_paddle()
    if not isinstance(model, paddle.nn.Layer):
        if not hasattr(model, "global_block"):
            raise UsageError(f"from_paddle takes a paddle.nn.Layer or a Program, not {type(model).__name__}")
        module, scope = _read(model), paddle.static.global_scope()
        if not any(op.definition.publishes for op in body_ops(module.body.block)):
            _name_outputs(module)
        held = ((op, scope.find_var(name_of(op))) for op in body_ops(module.body.block) if is_variable(op))
        tensors = ((op, variable.get_tensor()) for op, variable in held if variable is not None)
        # A distributed program's scope holds tiles.
        whole = ((op, t) for op, t in tensors if t._is_initialized() and math.prod(t.shape()) == layout_of(op).size)
        return module, {name_of(op): _as_array(tensor, layout_of(op).dtype) for op, tensor in whole}
    if inputs is None:
        raise UsageError("a layer needs the shapes of its inputs", hint="write from_paddle(layer, {'x': [4, 16]})")
    specs = _arguments(model, inputs)
    try:
        # A copy, because tracing rewrites each `forward`. It shares the tensors, since a copy loses its placements.
        model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
        with warnings.catch_warnings(record=True) as caught, autograd_followed(paddle) as faults:
            warnings.filterwarnings("always", f".*{NOT_IN_PLACE.pattern}")
            traced = paddle.jit.to_static(model, input_spec=specs, full_graph=True).forward.concrete_program
    except Exception as error:
        raise PirError(f"Paddle cannot trace the layer: {str(error).strip()}") from error
    for fault in faults:
        raise fault
    with paddle.pir_utils.IrGuard():
        program = traced.main_program
        for index, output in enumerate(paddle.utils.flatten(traced.outputs)):
            with paddle.static.program_guard(program):
                paddle._pir_ops.set_persistable_value(output, f"out{index or ''}")
        module = _read(program)
    ops = body_ops(module.body.block)
    refuse_pure_statements(ops, caught or [])
    check_written_views(ops)
    keys = {tensor.name: (key, tensor) for key, tensor in reversed(model.state_dict().items())}
    others = [tensor for tensor in (*model.buffers(), *traced.parameters[0]) if tensor.name not in keys]
    keys = {tensor.name: (f"constant_{index}", tensor) for index, tensor in enumerate(others)} | keys
    weights: dict[str, NDArray[Any]] = {}
    elsewhere: list[str] = []
    for op in ops:
        if op.definition.declares and name_of(op) in keys:
            key, tensor = keys[name_of(op)]
            op.set_attr(op.definition.declares, key)
            if is_weight(op):
                _keep_param_attr(op, tensor)
            # Under LazyGuard a weight has no memory. Nor has an RNN's dropout state, whose content nothing reads.
            if not tensor._is_initialized() and "dropout_state" in tensor.name:
                weights[key] = np.zeros(layout_of(op).shape, layout_of(op).dtype)
            elif tensor._is_initialized():
                whole = _whole(tensor)
                elsewhere += [key] if whole is None else []
                weights |= {} if whole is None else {key: _as_array(whole.numpy(), layout_of(op).dtype)}
    if elsewhere:
        message = f"this process holds only a part of {', '.join(elsewhere)}, so the weights lack them"
        warn(message, hint="take the state_dict before sharding, or call this in every rank of a launch")
    return module, weights
