"""The form of the emitted program, and what its step does and does not do."""

from collections import Counter

import numpy as np
import pytest
from comparing import assert_same_numbers, inputs_for
from exporting import exported, forked, on_ranks, torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import TRAINING, causal_model, placed, planned
from torch.utils._python_dispatch import TorchDispatchMode

from pir_opt import api
from pir_opt.codegen.torch.export import program_text
from pir_opt.codegen.torch.loops import STATEMENT_VARIABLES, rolled
from pir_opt.codegen.torch.printing import printed
from pir_opt.codegen.torch.syntax import Items, Number, call, literal, numbered

__all__ = ["forked"]
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4}
LAYOUTS = {
    "dp=2": {},
    "dp=2 zero=1": {"tie_word_embeddings": True},
    "dp=2 zero=3 recompute=full": {},
    "tp=2 sp=1 recompute=selective": {},
    "pp=2 vpp=2": {"tie_word_embeddings": True},
    "dp=2 ep=2": EXPERTS,
}


class Watch(TorchDispatchMode):
    """Counts PyTorch's ops, and notes their largest result."""

    def __init__(self):
        super().__init__()
        self.ops, self.largest = Counter(), 0

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        result = op(*arguments, **named or {})
        tensors = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]
        self.ops[op.overloadpacket.__name__] += 1
        self.largest = max([self.largest, *(x.untyped_storage().nbytes() for x in tensors)])
        return result


def feeds_for(program):
    generator, count = torch.Generator().manual_seed(0), program.plan.micro_batches
    ids = torch.randint(50, (count, *program.plan.feeds["labels"].layout.shape), generator=generator)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("keys", LAYOUTS)
def test_a_layout_is_outlined_proved_and_trained_alike(keys, forked):
    step, lowered = planned(keys, **LAYOUTS[keys])
    outlined = api.parse(api.to_text(api.transform(lowered, api.OutlineLayers())))
    assert "func.call" in api.to_text(outlined) and api.check(step, outlined, prove=True).proved
    assert api.report(outlined).step_seconds == api.report(lowered).step_seconds
    assert_same_numbers(api.transform(step, "gradient-merge{steps=2}"), outlined, 4, backend="torch")


@pytest.mark.sweep(3)
@pytest.mark.parametrize("keys", ["dp=2 zero=3 recompute=full", "pp=2 vpp=2", "dp=2 ep=2"])
def test_neither_form_grows_with_the_depth(keys):
    """`benchmarks/emitted_program.py` has more layouts."""
    programs = [planned(keys, layers, **LAYOUTS[keys])[1] for layers in (12, 16)]
    shallow, deep = (api.to_text(api.transform(module, api.OutlineLayers())).count("func.func") for module in programs)
    assert deep == shallow
    shallow, deep = (program_text(module).count("\n") for module in programs)
    assert deep <= shallow + 10


def test_layers_of_two_kinds_and_buckets_of_several_layers_make_nested_loops(tmp_path):
    def length(layers):
        b = api.Builder({"dp": 2})
        x = b.input("x", [4, 8], [api.Shard(0)])
        for i in range(layers):
            with b.layer(f"block_{i}"):
                up, down = (b.parameter(f"linear_{2 * i + n}.w_0", [8, 8], [api.Replicate()]) for n in (0, 1))
                x = x + (b.sin if i % 3 == 2 else b.tanh)(x @ up) @ down
        b.output("loss", x.mean())
        return len(program_text(api.transform(b.build(), TRAINING, "optimize-collectives{bucket-size=2100},overlap")))

    assert length(96) < 1.01 * length(48)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(-3, 3), st.integers(0, 9), st.integers(1, 4)), max_size=6),
    st.integers(1, 4),
)
def test_rolled_loops_run_the_same_lines(runs, repeats):
    rows = [
        (f"w{kind}.{40 + start + step * i}.{outer}", step * i - outer)
        for outer in range(repeats)
        for kind, step, start, count in runs
        for i in range(count)
    ]
    items, found = [(numbered(name), Number(number)) for name, number in rows], []
    exec(printed(rolled([call("found.append", item) for item in items], STATEMENT_VARIABLES)), {"found": found})
    assert found == eval(printed([literal(items)])) == rows


def test_compiling_does_not_grow_with_the_depth_and_nothing_is_patched(tmp_path):
    def run(rank):
        counts = []
        for kind in kinds:
            torch._dynamo.reset()
            torch._dynamo.utils.counters.clear()
            names = dict(kind.plan.stages[0].startup.__globals__)
            compiled, eager = kind(compile=rank == 0 and "eager"), kind()
            for _ in range(2):
                torch.testing.assert_close(compiled.step(feeds_for(eager)), eager.step(feeds_for(eager)))
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
            assert all(kind.plan.stages[0].startup.__globals__[name] is value for name, value in names.items())
        assert rank or 0 < counts[0] == counts[1] < 25

    kinds = [exported(planned("dp=2 zero=3 recompute=full", n)[1], tmp_path / str(n)) for n in (4, 9)]
    on_ranks(2, tmp_path, run)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("source", ["config", "model"])
def test_a_compiled_step_has_pytorchs_losses(source, tmp_path):
    from torch._inductor import config

    model, batch = causal_model("llama", layers=1, rows=4, padded=source == "model")
    if source == "config":
        lowered = planned("dp=2 micro-batch=2", 1, 1)[1]
    else:
        module = api.transform(api.from_torch(model, batch)[0], api.Fuse())
        split = placed(module, tmp_path, dict.fromkeys(batch, "shard(0)"))
        lowered = api.transform(split, TRAINING, "optimize-collectives,overlap")
    kind, feeds = exported(lowered, tmp_path / "ranks"), {name: tensor[None] for name, tensor in batch.items()}

    # Vector code takes most of the C++ compiler's time.
    @config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": False})
    def run(rank):
        program, optimizer = kind(compile=True), torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
        program.load(dict([*model.named_parameters(), *(model.named_buffers() if source == "model" else ())]))
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            torch.testing.assert_close(program.step(feeds)["loss"][0], loss, rtol=1e-4, atol=0)

    on_ranks(2, tmp_path, run)


def test_no_tensor_is_larger_than_a_quarter_of_the_logits(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 16_000}
    lowered = planned("micro-batch=64", 1, 1, seq=256, **sizes)[1]
    program, logits = exported(lowered, tmp_path)(), 16_384 * 16_000 * 4
    with Watch() as watch:
        assert program.step(feeds_for(program))["loss"].isfinite()
    assert watch.largest <= logits / 4 and watch.largest < api.report(lowered).peak_bytes < logits / 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 300, "padded": True}),
        ("llama", {"packed": True}),
        ("gemma2", {"padded": True, "attn_implementation": "eager", "sliding_window": 300}),
    ],
)
def test_attention_holds_a_block_of_queries_at_most(kind, options, tmp_path):
    model, batch = causal_model(kind, 1, 1, 2048, num_attention_heads=2, num_key_value_heads=1, **options)
    module, weights = api.from_torch(model, batch)
    program = exported(api.transform(module, api.Fuse(), api.Backward()), tmp_path)()
    program.load(weights)
    with Watch() as watch:
        found = program.step({name: tensor[None] for name, tensor in batch.items()})
    assert watch.largest <= 2 * 256 * 2048 * 4
    model(**batch).loss.backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(
            found[f"{name}@GRAD"][0], weight.grad, rtol=1e-3, atol=1e-3 * weight.grad.abs().max()
        )


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_step_joins_no_bucket_and_reads_nothing_back(micro_batches, tmp_path):
    kind = exported(planned("dp=2", 3, micro_batches, "bfloat16")[1], tmp_path / "ranks")

    def run(rank):
        program = kind()
        feeds = feeds_for(program)
        (bucket,) = {place[0] for place in program.rank.memory.places.values() if place[0].dtype == torch.float32}
        assert bucket.numel() >= sum(x.numel() for name, x in program.tensors("weight") if "embed" not in name)
        with Watch() as watch, torch.profiler.profile() as profile:
            program.step(feeds)
        assert not watch.ops.keys() & {"_local_scalar_dense", "lift_fresh", "nonzero"}
        assert watch.ops["cat"] <= 7 * 3 * micro_batches + 6 and bucket.any() == (micro_batches == 1)
        # Four products in each layer and one in the head, each with its two gradients.
        assert watch.ops["mm"] + watch.ops["addmm_"] == 3 * (4 * 3 + 1) * micro_batches
        names = {event.name for event in profile.events()}
        assert {
            "layers.0",
            "layers.2",
            *(["main"] if micro_batches == 1 else ["forward", "backward", "optimizer"]),
        } <= names
        assert program.rank.groups["dp"].handle.group_desc == "dp"

    on_ranks(2, tmp_path, run)


def test_masters_follow_loaded_weights_that_startup_fills_with_a_constant(tmp_path):
    step, lowered = planned("dp=1", 2, 1, "bfloat16")
    program, (weights, _) = exported(lowered, tmp_path)(), inputs_for(step, 1)
    program.load({name: array.astype(np.float32) for name, array in weights.items()})
    state = program.state_dict()
    assert all(torch.equal(state[f"{name}_fp32_master_0"], state[name].float()) for name in weights)


def test_powers_that_count_no_steps_are_still_honoured(forked):
    step = planned("dp=1", 1, 1)[0]
    params, feeds = inputs_for(step, 2)
    params["lm_head.weight_beta1_pow_acc_0"] = np.float32([0.3])
    expected, actual = (api.run(step, params, feeds, backend=backend) for backend in ("sim", "torch"))
    np.testing.assert_allclose(actual["lm_head.weight"], expected["lm_head.weight"], 1e-4, 1e-6)


def test_experts_use_a_grouped_product_and_wait_once_in_each_layer(tmp_path, monkeypatch):
    kind, waits = exported(planned("dp=2 ep=2", 3, 1, **EXPERTS)[1], tmp_path / "ranks"), []

    def run(rank):
        program, as_list = kind(), torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda self: waits.append(self) or as_list(self))
        with Watch() as watch:
            program.step(feeds_for(program))
        assert len(waits) == 3 and not watch.ops["_local_scalar_dense"] and watch.ops["_grouped_mm"] == 3 * 6

    on_ranks(2, tmp_path, run)
    assert kind.plan.stages[0].needs_host == "pir.all_to_all_v"


def test_a_list_in_a_rolled_list_has_a_variable_of_its_own():
    names = [[f"{layer}.gradient_{index}" for index in range(9)] for layer in range(4, -1, -1)]
    found = []
    text = printed([call("found.extend", Items(Items(map(numbered, own)) for own in names))])
    exec(text, {"found": found})
    assert found == names and text.count("for") == 2
