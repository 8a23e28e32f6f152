"""Indexing keeps a split, and PyTorch's indexing ops import with their gradients."""

import numpy as np
import pytest
from judging import assert_trains_alike, split_batch

from pir_opt import api


def largest_message(lowered):
    calls = (op for op in lowered.walk() if isinstance(op, api.Op) and op.definition.communicates)
    return max(api.spec_of(op.results[0]).size for op in calls)


def test_the_log_probabilities_of_labels_leave_the_vocabulary_split():
    b = api.Builder({"mp": 3})
    hidden, labels = b.input("hidden", [8, 4]), b.input("labels", [8, 1], dtype="int64")
    logs = b.log_softmax(hidden @ b.parameter("head", [4, 100], [api.Shard(1)]))
    b.output("loss", b.exp(b.take_along_axis(logs, labels, axis=1)).sum())
    step = api.transform(b.build(), api.Backward())
    lowered = api.lower(step)
    assert not api.check(step, lowered).not_made
    assert largest_message(lowered) <= 8


def torch_idioms(torch, x, y, ids):
    written, columns = x.clone(), ids[..., None].expand(4, 6, 3)
    written[ids == 1] = x[0, 0]
    return [
        written,
        x * ((ids & 3) | (ids << 1) ^ (~ids >> 1))[..., None],
        x.diagonal(1, 1, 2),
        x.diagonal_scatter(x[..., 0].exp(), -1, 2, 1),
        y.masked_scatter(y > 0, x),
        x.unfold(1, 3, 2),
        x.repeat_interleave(torch.tensor([1, 0, 2, 3, 1, 1]), 1, output_size=8),
        x.kthvalue(2).values + torch.var_mean(x, 2)[0],
        x.cumprod(1) + x.logcumsumexp(1) + x.cummax(1).values + x.cummin(2).values,
        x * (torch.searchsorted(y.sort().values, x) + torch.bucketize(y.round(), torch.tensor([0, 1]), right=True)),
        x.atan2(y) + x.fmax(y) + x.copysign(y) + x.exp2() + x.asinh() * y.round(decimals=1),
        # Some factors are zero.
        x.scatter_reduce(2, columns, x[..., 3:6].relu(), "prod"),
        x.scatter_reduce(2, columns, x[..., 3:6], "mean", include_self=False),
    ]


def traced(function, length, tmp_path):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(8) + 0.5)

        def forward(self, x, y, ids):
            parts = function(torch, x * self.weight, y, ids)
            return sum((part * torch.arange(part.numel()).view(part.shape).cos()).sum() for part in parts)

    torch.manual_seed(0)
    model = Model()
    batch = {"x": torch.randn(4, length, 8), "y": torch.randn(4, length, 8), "ids": torch.randint(6, (4, length))}
    module, weights = api.from_torch(model, batch)
    loss = model(**batch)
    loss.backward()
    expected = {"loss": loss.detach().numpy(), "weight@GRAD": model.weight.grad.numpy()}
    return assert_trains_alike(split_batch(module, batch, tmp_path), weights, batch, expected)


def test_indexing_idioms_match_pytorch(tmp_path):
    traced(torch_idioms, 6, tmp_path)


def test_reading_and_writing_one_token_of_each_row_moves_only_those_tokens(tmp_path):
    def idiom(torch, x, y, ids):
        written, rows = x.clone(), torch.arange(4)
        written[rows, ids[:, 0]] = x[rows, ids[:, 1]] * 2
        return [written]

    assert largest_message(traced(idiom, 64, tmp_path)) <= 4 * 8


def test_a_statement_that_paddle_traces_without_its_write_is_refused():
    paddle = pytest.importorskip("paddle")

    class Model(paddle.nn.Layer):
        def forward(self, x):
            y = x * 2
            y.add_(x)
            return y

    with pytest.raises(api.PirError, match=r"add_\(\) without its write"):
        api.from_paddle(Model(), {"x": [4]})


def traced_by_paddle(idiom):
    paddle = pytest.importorskip("paddle")

    class Model(paddle.nn.Layer):
        def forward(self, x):
            return idiom(x * 2)

    return api.from_paddle(Model(), {"x": [3, 4]})[0]


def chained_write(y):
    y[0][1] = 1.0
    return y


def write_to_a_transpose(y):
    z = y.reshape([4, 3]).transpose([1, 0])
    z[0] = 1.0
    return y + z


@pytest.mark.parametrize("idiom", [chained_write, write_to_a_transpose])
def test_a_write_that_paddle_traces_to_a_copy_is_refused(idiom):
    with pytest.raises(api.PirError, match=r"test_indexing.py:\d+.*write to a view"):
        traced_by_paddle(idiom)


def test_a_view_that_misses_a_later_write_is_warned_of():
    def swap(y):
        row = y[0]
        y[0] = y[1]
        return y + row

    with pytest.warns(api.PirWarning, match="keeps its old values"):
        traced_by_paddle(swap)


@pytest.mark.filterwarnings("error::pir_opt.api.PirWarning")
def test_a_write_to_a_view_of_a_tensor_that_is_done_with_is_kept():
    def idiom(y):
        y[1] = y[0] + 1
        row = y[1]
        row[0] = 7.0
        return row * y.numel().astype("float32") / 12

    result = api.run(traced_by_paddle(idiom), feeds={"x": np.ones((1, 3, 4), np.float32)})
    assert result["out"].tolist() == [[7, 3, 3, 3]]
