"""What only a GPU would run. Fake CUDA tensors check each call's arguments and shapes, though not its numbers."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
from exporting import exported, torch
from tiny_models import TRAINING, causal_model, planned
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pir_opt import api
from pir_opt.torch_runtime import collectives
from pir_opt.torch_runtime.operations import attention, attention_kernels
from pir_opt.torch_runtime.operations.attention import Scores


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        result = op(*arguments, **named or {})
        self.calls.append((op, arguments, named or {}, result))
        return result

    @property
    def names(self):
        return Counter(str(op).removeprefix("aten.").removesuffix(".default") for op, *_ in self.calls)


def unguarded(method):
    """Some methods ask for a device guard, which a CPU build lacks. Meanwhile the tensors pass for a CPU's."""

    def call(*arguments, **named):
        on_gpu = [x for x in tree_leaves(arguments) if isinstance(x, FakeTensor) and x.fake_device.type == "cuda"]
        for x in on_gpu:
            x.fake_device = torch.device("cpu")
        result = method(*arguments, **named)
        for x in [*on_gpu, result] if on_gpu and result is not None else on_gpu:
            x.fake_device = torch.device("cuda:0")
        return result

    return call


@pytest.fixture
def gpu(monkeypatch):
    """A Hopper without cuDNN, unless the test changes that."""
    device, generator = SimpleNamespace(generation=9, has_cudnn=False), torch.Generator()
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (device.generation, 0))
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda asked: device.has_cudnn)
    # A fake tensor has no memory to share.
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: tensor)
    # Nor has this op a shape function. Its numbers are checked on a CPU.
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, **_: None)
    for name in ("__getitem__", "__setitem__", "__invert__", "contiguous", "copy_"):
        monkeypatch.setattr(FakeTensor, name, unguarded(getattr(torch.Tensor, name)))
    return device


def fake_step(module, folder, monkeypatch):
    """The ops of one step. One that needed a number on the host would raise an error."""
    kind = exported(module, folder)
    runtime = sys.modules[kind.__base__.__module__]
    monkeypatch.setattr(runtime.Rank, "note_powers", lambda self: setattr(self, "counts_steps", True))
    monkeypatch.setattr(runtime.Rank, "random", lambda *_: torch.Generator())
    monkeypatch.setattr(type(kind.plan.stages[0]), "startup", lambda *_: None)
    with FakeTensorMode():
        program = kind("cuda:0")
        program.unset.clear()
        count = kind.plan.micro_batches
        feeds = {name: torch.zeros(count, *v.layout.shape, dtype=v.layout.dtype) for name, v in kind.plan.feeds.items()}
        with Recording() as recording:
            loss = program.step(feeds)["loss"]
    assert loss.is_cuda and loss.shape == (count,)
    return recording


@pytest.mark.parametrize("has_cudnn", [False, True])
def test_a_planned_llama(has_cudnn, gpu, tmp_path, monkeypatch):
    gpu.has_cudnn = has_cudnn
    recording = fake_step(planned("dp=1", 2, 2, "bfloat16")[1], tmp_path, monkeypatch)
    kernels = ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward")
    for name in kernels if has_cudnn else ("_flash_attention_forward", "_flash_attention_backward"):
        assert recording.names[name] == 4
    # Each layer's four products, and the head's, sum their gradients in float32.
    assert recording.names["addmm.dtype_out"] == 2 * (2 * 4 + 1) and recording.names["_fused_rms_norm_backward"] == 10
    uploads = [named for op, (x, *_), named, y in recording.calls if "_to_copy" in str(op) and x.is_cpu and y.is_cuda]
    assert len(uploads) == 4 and all(named["non_blocking"] for named in uploads)


def test_experts_and_a_window(gpu, tmp_path, monkeypatch):
    config = {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5}
    recording = fake_step(planned("dp=1", 1, 1, "bfloat16", **config)[1], tmp_path, monkeypatch)
    (window,) = (named for op, _, named, _ in recording.calls if "_flash_attention_forward" in str(op))
    assert recording.names["_grouped_mm"] == 7 and (window["window_size_left"], window["window_size_right"]) == (4, 0)


def test_products_in_8_bits(gpu, tmp_path, monkeypatch):
    recording = fake_step(planned("fp8=1", 2, 1, "bfloat16")[1], tmp_path, monkeypatch)
    products = [arguments for op, arguments, *_ in recording.calls if "_scaled_mm" in str(op)]
    # cuBLASLt takes rows on the left and columns on the right.
    assert len(products) == 2 * 7 * 3 and all(x.stride(1) == y.stride(0) == 1 for x, y, *_ in products)


def test_padding_and_layer_norms(gpu, tmp_path, monkeypatch):
    module, _ = api.from_torch(*causal_model("phi", 1, seq=20, padded=True))
    names = fake_step(api.transform(module, api.Fuse(), TRAINING, "master-weights"), tmp_path, monkeypatch).names
    assert names["_scaled_dot_product_efficient_attention_backward"] == 1 and names["native_layer_norm_backward"] == 2


@pytest.mark.parametrize(
    ("dtype", "scores", "dropout", "kernel"),
    [
        (torch.bfloat16, Scores(8, None, 0, 1.0, None, None), 0.5, "_flash_attention_backward"),
        (torch.float32, Scores(4, 3, 0, 1.0, None, None), 0.0, "_scaled_dot_product_efficient_attention_backward"),
        (torch.float64, Scores(0, None, 0, 1.0, None, None), 0.0, "bmm"),
        (torch.bfloat16, Scores(0, None, 0, 1.0, 5.0, -1e30), 0.0, "tanh_"),
    ],
)
def test_the_other_kernels_of_attention(dtype, scores, dropout, kernel, gpu):
    with FakeTensorMode(), Recording() as recording:
        q, k = (torch.empty(2, length, heads, 16, dtype=dtype, device="cuda:0") for length, heads in ((12, 4), (20, 2)))
        more = {"dropout": dropout, "compiled": lambda function: function}
        out, _, lse, seed = attention.flash_attn(
            q, k, k, None, scores, random=torch.Generator() if dropout else None, **more
        )
        grads = attention.flash_attn_grad(
            q, k, k, out, lse, None, out, scores, seed_offset=seed if dropout else None, **more
        )
    assert [x.shape for x in (out, *grads)] == [q.shape, q.shape, k.shape, k.shape] and lse.shape == (2, 4, 12)
    assert recording.names[kernel]


@pytest.mark.parametrize("first", range(-2, 9))
@pytest.mark.parametrize(("left", "right"), [(None, 0), (2, 0), (0, None), (1, 3), (None, None)])
def test_the_windows_that_flash_attention_is_told_are_the_band(first, left, right, monkeypatch):
    monkeypatch.setattr(attention_kernels, "capability", lambda _: 9)
    q, k = (torch.empty(1, length, 1, 8, dtype=torch.bfloat16) for length in (4, 10))
    use = attention.Attention(q, k, k, None, Scores(first, left, right, 1.0, None, None), 0.0)
    options = use.flash_options()

    def band(offset, left, right, keys):
        return {
            (i, j)
            for i in range(4)
            for j in keys
            if -(99 if left is None else left) <= j - i - offset <= (99 if right is None else right)
        }

    assert options or first < 0 or first > 6 or (left, right) == (1, 3)
    if options:
        told = use.seen.stop - 4, options["window_size_left"], options["window_size_right"], range(10)[use.seen]
        assert band(*told) == band(first, left, right, range(10))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "mask", [None, torch.arange(20) // 7, torch.arange(20) % 5 > 0], ids=["none", "packed", "padded"]
)
def test_flex_attention_gives_the_numbers_of_the_blocks(mask):
    """Its forward pass runs on a CPU."""
    q, k, v = (torch.randn(2, length, heads, 16) for length, heads in ((12, 4), (20, 2), (20, 2)))
    use = attention.Attention(
        q, k, v, mask if mask is None else mask.view(1, 1, 1, 20), Scores(8, 9, 0, 0.3, 2.0, None), 0.0
    )
    flexed = attention.flexed(use.q, use.k, use.v, use.mask, use.scores)
    torch.testing.assert_close(flexed, use.forward(None, None)[:2], atol=1e-5, rtol=1e-4)


def test_packed_rows_go_to_flex_attention_and_its_gradient(monkeypatch):
    asked = []

    def compiled(function, always):
        asked.append((function, always))
        return lambda q, k, v, *_: (q + (k + v).sum(), q[..., 0].float())

    # Autograd cannot follow a fake CUDA tensor in a CPU build.
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with FakeTensorMode():
        q, ids = torch.empty(2, 12, 4, 16), torch.empty(2, 1, 1, 12, dtype=torch.long)
        scores = Scores(0, None, 0, 1.0, None, None)
        out, _, lse, _ = attention.flash_attn(q, q, q, ids, scores, compiled=compiled)
        grads = attention.flash_attn_grad(q, q, q, out, lse, ids, out, scores, compiled=compiled)
    assert asked == [(attention.flexed, True)] * 2 and [grad.shape for grad in grads] == [q.shape] * 3


def test_a_gpu_has_its_own_reduce_scatter(gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.distributed, "reduce_scatter_single", lambda *tensors, **_: calls.append(tensors))
    with FakeTensorMode():
        group = collectives.Communicator("handle", [1, 0], 0, torch.device("cuda:0"), "dp")
        out = group.reduce_scatter(torch.empty(6, 2, device="cuda:0")).wait()
    assert [x.shape for x in calls[0]] == [(3, 2), (6, 2)] and out is calls[0][0]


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


def test_a_step_that_needs_the_host_is_not_captured(gpu, tmp_path):
    kind = exported(planned("dp=1", 1, 1, attention_dropout=0.1)[1], tmp_path)
    with pytest.raises(ValueError, match=r"cannot hold pd_op\.flash_attn"):
        kind("cuda:0", cuda_graph=True)
