"""Models and idioms as Paddle's users write them."""

import numpy as np
import pytest
from judging import assert_trains_alike, busiest_share, shared_module, split_batch

from pir_opt import api

paddle = pytest.importorskip("paddle")
idioms, models = shared_module("paddle_idioms"), shared_module("paddle_models")
IDIOMS = idioms.IDIOMS | __import__("paddle_idioms_more").IDIOMS if idioms else {}


def judged(layer, batch, tmp_path):
    module, weights = api.from_paddle(layer, batch)
    loss = layer(**{name: paddle.to_tensor(array) for name, array in batch.items()})
    loss.backward()
    # A tensor with two names is known by its first.
    tensors = [(name, tensor) for name, tensor in layer.state_dict().items() if name in weights]
    expected = {f"{name}@GRAD": tensor.grad.numpy() for name, tensor in tensors if tensor.grad is not None}
    expected |= {name: tensor.numpy() for name, tensor in tensors}
    placed = split_batch(module, batch, tmp_path)
    return module, assert_trains_alike(placed, weights, batch, expected | {"out": loss.numpy()})


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_matches_paddle(name, tmp_path):
    judged(*idioms.build_idiom(name, IDIOMS), tmp_path)


@pytest.mark.parametrize("name", models.MODELS if models else [])
def test_a_model_matches_paddle_and_shares_its_work(name, tmp_path):
    share = busiest_share(*judged(*models.build(name), tmp_path))
    assert share <= 0.65


@pytest.mark.parametrize("cell", ["GRU", "SimpleRNN", "LSTM"])
def test_a_recurrent_layer_in_both_directions_with_lengths(cell, shared, tmp_path):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(paddle.nn, cell)(8, 3, num_layers=2, direction="bidirect")

        def forward(self, x, lengths):
            out, state = self.rnn(x, sequence_length=lengths)
            return out.sin().sum() + state[0].square().sum()

    paddle.seed(0)
    judged(
        Model(),
        {"x": paddle.randn([4, 5, 8]).numpy(), "lengths": paddle.to_tensor([5, 2, 4, 1], "int32").numpy()},
        tmp_path,
    )


class Odd(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(2, 2)

    def forward(self, x):
        y = self.linear(x).i0e() + x.i1e()
        return y.i0e().sum()


def test_all_missing_ops_are_listed_with_the_models_lines():
    module, weights = api.from_paddle(Odd(), {"x": [2, 2]})
    line = Odd.forward.__code__.co_firstlineno + 1
    listed = rf"2 ops.*\n  2 x pd_op.i0e, first at .*test_paddle_models.py:{line}\n  1 x pd_op.i1e"
    with pytest.raises(api.PirError, match=listed):
        api.transform(module, api.Backward())
    with pytest.raises(api.PirError, match=listed):
        api.run(module, weights, {"x": [[[1.0, 2.0]] * 2]})


def test_draws_follow_paddles_distributions(tmp_path):
    class Draws(paddle.nn.Layer):
        def forward(self, x):
            return paddle.bernoulli(x), paddle.randint(-2, 3, x.shape)

    x = np.full((200, 100), 0.3, np.float32)
    placed = split_batch(api.from_paddle(Draws(), {"x": x})[0], ["x"], tmp_path)
    result = api.run(api.lower(placed), {}, {"x": x[None]})
    for ours, theirs in zip(result.outputs.values(), Draws()(paddle.to_tensor(x)), strict=True):
        (values, counts), expected = (np.unique(side, return_counts=True) for side in (ours, theirs.numpy()))
        assert values.tolist() == expected[0].tolist() and counts == pytest.approx(expected[1], rel=0.1)


def hooked(y):
    y.register_hook(lambda gradient: 2 * gradient)
    return y.sum()


def stopped_late(y):
    total = y.sum()
    y.stop_gradient = True
    return total + y.mean()


class Ending(paddle.nn.Layer):
    def __init__(self, ending):
        super().__init__()
        self.linear, self.ending = paddle.nn.Linear(2, 2), ending

    def forward(self, x):
        return self.ending(self.linear(x))


@pytest.mark.parametrize(("ending", "message"), [(hooked, "hook"), (stopped_late, "stop_gradient")])
def test_what_a_trace_gets_wrong_of_autograd_is_refused(ending, message):
    with pytest.raises(api.PirError, match=message):
        api.from_paddle(Ending(ending), {"x": [2, 2]})
