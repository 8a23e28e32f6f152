"""Builds a sharded MLP, shows the IR after each pass, then checks, trains and prices the result."""

import numpy as np

from pir_opt import api
from pir_opt.api import Replicate, Shard

b = api.Builder({"dp": 2, "mp": 2})
x = b.input("x", [8, 16], [Shard(0), Replicate()])
y = b.input("y", [8, 4], [Shard(0), Replicate()])
w0 = b.parameter("w0", [16, 32], [Replicate(), Shard(1)])
w1 = b.parameter("w1", [32, 4], [Replicate(), Shard(0)])
b.output("loss", ((b.relu(x @ w0) @ w1 - y) ** 2).mean())
module = b.build()
print(f"// As built: only the inputs and the weights are placed.\n{api.to_text(module)}")

stages = {}
for one, what in [
    (api.Backward(), "the gradient ops, and an output for each weight's gradient"),
    (api.Optimizer(kind="sgd", lr=0.1), "an update for each weight, and the learning rate in startup"),
    (api.Propagate(), "every value is placed; the second product and the gradients are partial"),
    (api.Partition(), "a reshard stands wherever an op needs other placements"),
    (api.LowerReshard(), "each reshard has become its collectives"),
    (api.PruneRanks(), "all four ranks do the same work, so they share one program"),
    (api.DistToDense(), "local shapes, and Paddle's communication ops"),
]:
    module = stages[one.name] = api.transform(module, one)
    print(f"// After --{one.name}: {what}.\n{api.to_text(module)}")

print(api.check(stages["optimizer"], module))

inputs = np.random.default_rng(0).standard_normal((50, 8, 16))
losses = api.run(module, feeds={"x": inputs, "y": inputs[..., :4]})["loss"]
print(f"\nIn 50 steps on 4 simulated ranks, the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.\n")
print(api.report(module))
