"""The numbers of what only a GPU would run, as far as a CPU can give them. `tests/null_gpu` makes the real calls."""

import math

import pytest
from exporting import exported, torch
from tiny_models import planned
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pir_opt.torch_runtime.operations import experts
from pir_opt.torch_runtime.operations.attention_blocks import InBlocks
from pir_opt.torch_runtime.operations.attention_flash import Flash, flash_window
from pir_opt.torch_runtime.operations.attention_flex import Flex
from pir_opt.torch_runtime.operations.attention_scores import AttentionUse, Scores

PLACES = torch.arange(20)
MASKS = {
    "none": None,
    "packed": (PLACES // 7).view(1, 1, 1, 20),
    "unpadded": torch.stack([PLACES // 7 - 9 * (PLACES % 4 == 0), PLACES // 7]).view(1, 1, 2, 20),
    "scattered": torch.stack([PLACES % 3 * 2**40 - 5, PLACES // 2]).view(2, 1, 1, 20),
    "queries without keys": torch.stack([PLACES // 7 * 2, PLACES // 4]).view(1, 1, 2, 20),
    # The first queries of the second row see no key.
    "padded": torch.stack([PLACES % 5 > 0, PLACES > 10]).view(2, 1, 1, 20),
}


def assert_attends_as_the_blocks(method, mask, scores):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, length, heads, 16) for length, heads in ((12, 4), (20, 2), (20, 2)))
    use = AttentionUse(q, k, v, mask, scores, 0.0)
    grad = torch.randn_like(use.q)
    results = []
    for one in method(use), InBlocks(use):
        out, lse, _ = one.forward(None)
        sees_a_key = out.abs().sum(3) > 0
        # The second output is as a sink would leave it.
        gradients = [one.backward(given, lse, grad, None) for given in (out, 0.7 * out)]
        results.append([out, lse[sees_a_key], *gradients])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("mask", "cap", "mask_value"),
    [
        ("none", 2.0, None),
        ("packed", None, None),
        ("scattered", None, None),
        ("unpadded", 2.0, None),
        ("padded", None, None),
        ("padded", 2.0, torch.finfo(torch.float32).min),
        ("queries without keys", None, -65504.0),
    ],
)
def test_flex_attention(mask, cap, mask_value, monkeypatch):
    # Its plain form has a gradient on a CPU too.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)

    def compiled(function, dynamic, always):
        return torch.compile(function, dynamic=dynamic, fullgraph=True, backend="eager")

    assert_attends_as_the_blocks(lambda use: Flex(use, compiled), MASKS[mask], Scores(8, 9, 0, 0.3, cap, mask_value))


def band(queries, keys, first, left, right):
    ahead = torch.arange(keys) - torch.arange(first, first + queries)[:, None]
    return (ahead >= -(99 if left is None else left)) & (ahead <= (99 if right is None else right))


def flash_scores(q, k, scale, window_size_left, window_size_right):
    seen = band(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], window_size_left, window_size_right)
    return (torch.einsum("bqhw,bkhw->bhqk", q, k.repeat_interleave(2, 2)) * scale).masked_fill(~seen, -math.inf)


def flash_forward(q, k, v, *_, **options):
    scores = flash_scores(q, k, **options)
    out = torch.einsum("bhqk,bkhw->bqhw", scores.softmax(3), v.repeat_interleave(2, 2))
    return out, scores.logsumexp(3), torch.zeros(2, dtype=torch.uint64)


def flash_backward(grad, q, k, v, out, lse, *_, **options):
    """As the kernel does, it takes the weights from the log-sum-exp."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    weights = (flash_scores(*inputs[:2], **options) - lse[..., None]).exp()
    again = torch.einsum("bhqk,bkhw->bqhw", weights, inputs[2].repeat_interleave(2, 2))
    return torch.autograd.grad(again - out * weights.sum(3).mT[..., None], inputs, grad)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("first", "left"), [(8, None), (6, 3)])
def test_more_channels_hide_keys_from_flash_attention(mask, first, left, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", flash_backward)
    assert_attends_as_the_blocks(Flash, MASKS[mask], Scores(first, left, 0, 0.3, None, None))


@pytest.mark.parametrize("first", range(-2, 9))
@pytest.mark.parametrize(("left", "right"), [(None, 0), (2, 0), (0, None), (1, 3), (None, None)])
def test_the_window_that_flash_attention_is_told_is_the_band(first, left, right):
    q, k = (torch.empty(1, length, 1, 8) for length in (4, 10))
    use = AttentionUse(q, k, k, None, Scores(first, left, right, 1.0, None, None), 0.0)
    window = flash_window(use)
    assert window or first < 0 or first > 6 or (left, right) == (1, 3)
    if window:
        count = use.seen.stop - use.seen.start
        told = torch.zeros(4, 10, dtype=torch.bool)
        told[:, use.seen] = band(4, count, count - 4, *window)
        assert torch.equal(told, band(4, 10, first, left, right))


@pytest.mark.parametrize("seed", range(6))
def test_experts_in_tiles_of_fixed_sizes(seed, monkeypatch):
    torch.manual_seed(seed)
    ids = torch.randint(-1, 1 + seed % 4, (7 + seed, 2))
    x, grad = torch.randn(2, *ids.shape, 5)
    up, down, bias = torch.randn(4, 2, 3, 5), torch.randn(4, 5, 3), torch.randn(4, 2, 3)

    def results():
        rest = (bias, experts.Gate(2, "silu"), 0, lambda function, dynamic: function)
        out, _ = experts.expert_ffn_keeping(x, ids, up, down, *rest)
        return out, experts.expert_ffn_grad_from_kept(x, ids, up, down, grad, None, *rest)

    expected = results()
    monkeypatch.setattr(experts, "is_being_captured", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        result = op(*arguments, **named or {})
        self.calls.append((op, arguments, named or {}, result))
        return result


class ReplayedGraph(Recording):
    """Does as a CUDA graph does: it repeats the ops on the same memory, with no Python around them."""

    def replay(self):
        # Recording ran them once already.
        for op, arguments, named, result in self.calls if self.__dict__.setdefault("has_run", False) else ():
            again = None if op.namespace == "profiler" else op(*arguments, **named)
            for old, new in zip(*map(tree_leaves, (result, again))):
                if torch.is_tensor(new) and old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                    old.copy_(new)
        self.has_run = True


def test_a_replayed_step_takes_new_feeds_and_rates(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", ReplayedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    kind = exported(planned("dp=1", 2, 2)[1], tmp_path)
    with pytest.raises(ValueError, match="cannot hold a step that runs on a CPU"):
        kind(cuda_graph=True)
    plain, captured, losses = kind(), kind(), []
    captured.graphs = {}
    for step in range(4):
        ids = torch.randint(50, (2, 1, 16))
        feeds = {"input_ids": ids, "labels": ids, "learning_rate_0": torch.full((2, 1), 0.01 * (step + 1))}
        losses.append([program.step(feeds)["loss"] for program in (plain, captured)])
    assert all(torch.equal(*pair) for pair in losses) and captured.graphs["learning_rate_0",].graph.has_run
    torch.testing.assert_close(dict(captured.tensors("weight")), dict(plain.tensors("weight")))
