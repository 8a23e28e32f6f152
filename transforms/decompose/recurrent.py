"""Paddle's `rnn`, unrolled over time."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.diagnostics import require
from ...dialects.opdef.terms import Term
from .table import decomposition


def _cell(mode: str, fed: Term, recurrent: Term, state: Sequence[Term]) -> list[Term]:
    """The next state, from the products with the input and with the hidden state."""
    if mode == "LSTM":
        enter, forget, fresh, leave = (fed + recurrent).split_with_num(1, num=4)
        memory = forget.sigmoid() * state[1] + enter.sigmoid() * fresh.tanh()
        return [leave.sigmoid() * memory.tanh(), memory]
    if mode == "GRU":
        ours, theirs = fed.split_with_num(1, num=3), recurrent.split_with_num(1, num=3)
        reset, keep = ((ours[gate] + theirs[gate]).sigmoid() for gate in (0, 1))
        return [keep * state[0] + (1 - keep) * (ours[2] + reset * theirs[2]).tanh()]
    require(mode in ("RNN_TANH", "RNN_RELU"), f"the mode '{mode}' is unknown")
    return [(fed + recurrent).tanh() if mode == "RNN_TANH" else (fed + recurrent).relu()]


@decomposition("rnn", "rnn_")
def rnn(
    x: Term,
    initial: Sequence[Term],
    weights: Sequence[Term],
    lengths: Term | None,
    _dropout_state: Term | None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    is_test: bool,
) -> list[Term | list[Term] | None]:
    """`x` is time-major. `weights` holds two matrices for each layer and direction, and then their biases."""
    (steps, batch, _), directions, finals = x.shape, 1 + is_bidirec, []
    require(len(weights) == 4 * num_layers * directions, "it lacks its biases, or has a projection")
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    for layer in range(num_layers):
        if layer and dropout_prob and not is_test:
            x = x.dropout(None, dropout_prob, mode="upscale_in_train")[0]
        sides = []
        for cell in range(layer * directions, (layer + 1) * directions):
            state = [part.part(0, cell, 1).view(batch, -1) for part in initial]
            fed = (x.matmul(matrices[2 * cell], transpose_y=True) + biases[2 * cell]).split_with_num(0, num=steps)
            outputs: dict[int, Term] = {}
            for time in range(steps)[:: -1 if cell % directions else 1]:
                recurrent = state[0].matmul(matrices[2 * cell + 1], transpose_y=True) + biases[2 * cell + 1]
                fresh = _cell(mode, fed[time].view(batch, -1), recurrent, state)
                is_live = lengths and (lengths > time).view(batch, 1)
                state = [is_live.choose(*pair) for pair in zip(fresh, state)] if is_live else fresh
                outputs[time] = is_live.choose(fresh[0], 0) if is_live else fresh[0]
            sides.append(x.call("stack", [outputs[time] for time in range(steps)], axis=0))
            finals.append(state)
        x = x.call("concat", sides, 2) if is_bidirec else sides[0]
    return [x, None, [x.call("stack", list(parts), axis=0) for parts in zip(*finals)]]
