"""A four-layer Llama at 16,384 tokens on a CPU: the activations that a step holds, and its time.

The other side is PyTorch with every layer checkpointed, and a loss in checkpointed chunks. Activations are the peak of
what a step allocates, by the profiler, less the gradients.
"""

import copy
import statistics
import time

import numpy as np
import torch
import transformers
from common import finish, ratio
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pir_opt import api

TOKENS = 16_384
CHUNK = 1024
LAYOUT = "dp=1 tp=1 pp=1 cp=1 vpp=1 micro-batch=1 sp=0 zero=0 recompute=full tiles=8"
CONFIG = transformers.LlamaConfig(
    vocab_size=4000,
    hidden_size=256,
    intermediate_size=896,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    max_position_embeddings=TOKENS,
    use_cache=False,
)


def plain_step(model, ids):
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def loss_of(hidden, labels):
        return functional.cross_entropy(model.lm_head(hidden), labels, reduction="sum")

    def step():
        hidden = model.model(ids).last_hidden_state[0, :-1]
        chunks = zip(hidden.split(CHUNK), ids[0, 1:].split(CHUNK))
        loss = sum(checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks) / (TOKENS - 1)
        del hidden, chunks
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def our_step(model, ids):
    batch = {"input_ids": ids, "labels": ids}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    trainer = api.parallelize(model, optimizer, batch, 1, LAYOUT, dtype=torch.float32, compile=False)
    return lambda: trainer.step(batch)["loss"].item()


def allocated(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]))


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(CONFIG).train()
    ids = torch.randint(CONFIG.vocab_size, (1, TOKENS))
    gradients = sum(weight.nbytes for weight in model.parameters())
    steps = our_step(copy.deepcopy(model), ids), plain_step(model, ids)
    torch.testing.assert_close(*(step() for step in steps), rtol=1e-5, atol=0)
    ratio("activations", *((allocated(step) - gradients) / 1e6 for step in steps), 0.5, "MB")
    times = [[seconds(step) for step in steps] for _ in range(2)]
    ratio("a step", *map(statistics.mean, zip(*times)), 1.15)
    finish()
