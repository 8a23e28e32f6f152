"""Each layer of `torch.nn` as it comes: with its default arguments, in training mode, and with gradients."""

import copy
import inspect
import re

import numpy as np
import pytest

from pir_opt import api

torch = pytest.importorskip("torch")
nn = torch.nn

ROWS, SEQUENCE = (4, 6), (3, 2, 6)
# From names to the arguments that have no default, and to what `forward` takes. A tuple is the shape of a tensor, in
# which ... stands for the axes that the name counts.
CALLS = {
    r"Conv(Transpose)?\dd": ([6, 2, 2], [(2, 6, ...)]),
    r"(Batch|Instance)Norm\dd|SyncBatchNorm": ([6], [(2, 6, ...)]),
    r"LPPool\dd": ([2, 2], [(2, 6, ...)]),
    r"FractionalMaxPool\dd": ([2, 2], [(2, 6, ...)]),
    r"\w+(Pool|Pad)\dd(?<!ConstantPad\dd)|LocalResponseNorm|ChannelShuffle|PixelUnshuffle|Unfold": ([2], [(2, 6, ...)]),
    r"ConstantPad\dd": ([2, 0.5], [(2, 6, ...)]),
    r"MaxUnpool\dd": ([2], [(2, 6, ...), "places"]),
    r"Dropout\dd|Softmax2d|FeatureAlphaDropout|Flatten": ([], [(2, 6, ...)]),
    "PixelShuffle": ([2], [(2, 4, ...)]),
    "Upsample": ([6], [(2, 6, ...)]),
    r"Upsampling\w+": ([6], [(2, 6, ...)]),
    "Fold": ([3, 2], [(2, 8, 4)]),
    "Unflatten": ([1, (2, 3)], [ROWS]),
    "Threshold": ([0.1, 2.0], [ROWS]),
    "GroupNorm": ([2, 6], [ROWS]),
    "(Layer|RMS)Norm": ([6], [ROWS]),
    "Linear|(RNN|GRU|LSTM)Cell": ([6, 3], [ROWS]),
    "Bilinear": ([6, 6, 3], [ROWS, ROWS]),
    "RNN|GRU|LSTM": ([6, 3], [SEQUENCE]),
    "Embedding(Bag)?": ([6, 3], ["ids"]),
    "MultiheadAttention": ([6, 2], [SEQUENCE] * 3),
    "TransformerEncoderLayer": ([6, 2], [SEQUENCE]),
    "TransformerDecoderLayer": ([6, 2], [SEQUENCE] * 2),
    "TransformerEncoder": ([nn.TransformerEncoderLayer(6, 2), 1], [SEQUENCE]),
    "TransformerDecoder": ([nn.TransformerDecoderLayer(6, 2), 1], [SEQUENCE] * 2),
    "Transformer": ([6, 2, 1, 1], [SEQUENCE] * 2),
    "(CrossEntropy|NLL|MultiMargin)Loss": ([], [ROWS, "labels"]),
    "LinearCrossEntropyLoss": ([6, 6], [ROWS, "labels"]),
    "MultiLabelMarginLoss": ([], [ROWS, "ids"]),
    "(HingeEmbedding|SoftMargin)Loss": ([], [ROWS, "signs"]),
    "CosineEmbeddingLoss": ([], [ROWS, ROWS, "sign column"]),
    "MarginRankingLoss": ([], [ROWS, ROWS, "signs"]),
    r"TripletMargin\w+|GaussianNLLLoss": ([], [ROWS] * 3),
    "AdaptiveLogSoftmaxWithLoss": ([6, 6, [3]], [ROWS, "labels"]),
    "CTCLoss": ([], [(8, 4, 6), "ids", [8] * 4, [2] * 4]),
    r"\w+Loss|CosineSimilarity|PairwiseDistance": ([], [ROWS] * 2),
    r"\w+": ([], [ROWS]),
}
# These hold other layers, are deprecated, or become another layer at their first call.
NO_LAYERS = r"Module\w*|Parameter\w+|Sequential|Container|DataParallel|RNN\w*Base|Lazy\w+|NLLLoss2d|CrossMapLRN2d"
# PyTorch's own code for these reads the data, so `torch.export` cannot trace it.
REFUSED = ["AdaptiveLogSoftmaxWithLoss", "CTCLoss", "GaussianNLLLoss"]
NAMES = [
    name
    for name, kind in inspect.getmembers(nn, inspect.isclass)
    if issubclass(kind, nn.Module) and not re.fullmatch(NO_LAYERS, name)
]


class Layer(nn.Module):
    """Its float operands are weights, so that they get gradients."""

    def __init__(self, name):
        super().__init__()
        arguments, self.operands = next(call for pattern, call in CALLS.items() if re.fullmatch(pattern, name))
        self.layer, axes = getattr(nn, name)(*arguments), [4] * int((re.findall(r"(\d)d", name) or [2])[0])
        shapes = [(*x[:-1], *axes) if x[-1] is ... else x for x in self.operands if isinstance(x, tuple)]
        self.floats = nn.ParameterList(torch.rand(shape) * 0.9 + 0.05 for shape in shapes)
        self.register_buffer("places", torch.arange(np.prod(axes)).view(axes).expand(2, 6, *axes) * 2)

    def forward(self, ids):
        signs = ids % 2 * 2.0 - 1
        given = {"ids": ids, "labels": ids[:, 0], "signs": signs, "sign column": signs[:, 0], "places": self.places}
        floats = iter(self.floats)
        operands = [next(floats) if type(x) is tuple else given[x] if type(x) is str else x for x in self.operands]
        results = torch.utils._pytree.tree_leaves(self.layer(*operands))
        return sum((y.flatten() * torch.arange(y.numel()).cos()).sum() for y in results)


class Layers(nn.ModuleDict):
    def __init__(self, names):
        super().__init__({name: Layer(name) for name in names})

    def forward(self, ids):
        losses = {name: layer(ids) for name, layer in self.items()}
        return losses | {"total": sum(losses.values())}


def test_layers_import_and_give_pytorchs_gradients():
    torch.manual_seed(0)
    model, ids = Layers([name for name in NAMES if name not in REFUSED]), torch.randint(6, (4, 6))
    eager = copy.deepcopy(model)
    module, weights = api.from_torch(model, {"ids": ids})
    result = api.run(api.transform(module, api.Backward(loss="total")), weights, {"ids": ids[None].numpy()})
    for name, layer in eager.items():
        state, loss = torch.get_rng_state(), layer(ids)
        loss.backward()
        expected = {f"{name}.{key}@GRAD": p.grad for key, p in layer.named_parameters()} | {name: loss.detach()}
        for key, wanted in expected.items():
            if torch.equal(state, torch.get_rng_state()):
                np.testing.assert_allclose(result[key][0], wanted, 1e-3, 1e-4, err_msg=key)
            else:
                assert np.isfinite(result[key]).all() and (result[key].any() or not wanted.any()), key


@pytest.mark.parametrize("name", REFUSED)
def test_a_layer_that_reads_its_data_is_refused(name):
    with pytest.raises(api.PirError, match="cannot trace"):
        api.from_torch(Layers([name]), {"ids": torch.ones(4, 6, dtype=torch.long)})


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_model_with_its_default_dropout_trains(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).train()
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(50, (2, 8)))
    module, weights = api.from_torch(model, batch)
    feeds = {name: ids.expand(2, -1, -1).numpy() for name, ids in batch.items()}
    first, second = api.run(api.transform(module, api.Backward()), weights, feeds)["loss"]
    assert first != second and first == pytest.approx(model.eval()(**batch).loss.item(), rel=0.05)
