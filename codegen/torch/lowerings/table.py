"""The table of lowerings, with those that are one expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..arguments import Arguments
from ..syntax import Code, call, code


class InPlace(list[Code]):
    """Statements that put a result straight into its persistent buffer."""


Lowered = Code | list[Code | InPlace | None]
Function = TypeVar("Function", bound=Callable[[Arguments], Lowered])

LOWERINGS: dict[str, str | Callable[[Arguments], Lowered]] = {
    **{name: f"{{x}}.{name}()" for name in ("isfinite", "isnan", "isinf", "logical_not")},
    **{name: f"{{x}}.{name}({{y}})" for name in ("maximum", "minimum", "logical_and", "logical_or", "logical_xor")},
    **dict.fromkeys(("assign", "memcpy"), "{x}"),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "unsqueeze"), "{x}.reshape({shape})"),
    **{f"{name}_grad": "{out_grad}.reshape({shape})" for name in ("reshape", "flatten", "squeeze", "unsqueeze")},
    **dict.fromkeys(("split_grad", "split_with_num_grad"), "torch.cat({out_grad}, {axis})"),
    **{name: f"{{x}}.{name}({{diagonal}})" for name in ("tril", "triu")},
    **{f"{name}_grad": f"{{out_grad}}.{name}({{diagonal}})" for name in ("tril", "triu")},
    **{f"bitwise_{name}": f"{{x}}.bitwise_{name}({{y}})" for name in ("and", "or", "xor", "left_shift")},
    "bitwise_not": "~{x}",
    "equal": "{x} == {y}",
    "not_equal": "{x} != {y}",
    "less_than": "{x} < {y}",
    "less_equal": "{x} <= {y}",
    "greater_than": "{x} > {y}",
    "greater_equal": "{x} >= {y}",
    "where": "torch.where({condition}, {x}, {y})",
    "relu": "torch.where({x} > 0, {x}, 0)",
    "silu": "F.silu({x})",
    "softmax": "{x}.softmax({axis})",
    "log_softmax": "{x}.log_softmax({axis})",
    "argsort": "{x}.sort(dim={axis}, descending={descending}, stable=True)",
    "one_hot": "torch.zeros({shape}, device={device}).scatter_(-1, {x}[..., None].long(), 1.0)",
    "transpose": "{x}.permute({perm})",
    "expand": "{x}.expand({shape})",
    "tile": "torch.tile({x}, {repeat_times}).reshape({shape})",
    "concat": "torch.cat({x}, {axis})",
    "stack": "torch.stack({x}, {axis})",
    "full_with_tensor": "{value}.reshape(()).to({dtype}).expand({shape})",
    "assign_grad": "{out_grad}",
    "softmax_grad": "torch.ops.aten._softmax_backward_data({out_grad}, {out}, {axis}, {dtype})",
    "log_softmax_grad": "torch.ops.aten._log_softmax_backward_data({out_grad}, {out}, {axis}, {dtype})",
    "argsort_grad": "take_along_axis_grad({indices}, {out_grad}, {axis}, {shape})",
    "squared_l2_norm_grad": "{x} * (2 * {out_grad}.reshape(()))",
    "expand_grad": "{out_grad}.sum_to_size({shape})",
    "stack_grad": "{out_grad}.unbind({axis})",
    "fused_rotary_position_embedding": "rotated([{q}, {k}, {v}], ({sin}, {cos}), {position_ids}, "
    "{use_neox_rotary_style}, {time_major}, {rotary_emb_base}, back=False)",
    "fused_rotary_position_embedding_grad": "rotated([{out_q_grad}, {out_k_grad}, {out_v_grad}], ({sin}, {cos}), "
    "{position_ids}, {use_neox_rotary_style}, {time_major}, {rotary_emb_base}, back=True)",
}


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def method(x: object, name: str, *arguments: object, **named: object) -> Code:
    return code("{x}.{call}", x=x, call=call(name, *arguments, **named))
