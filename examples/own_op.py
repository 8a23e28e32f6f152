"""Trains a PyTorch model that uses a `torch.library` op of its own, split over two ranks."""

import tempfile
from pathlib import Path

import torch

from pir_opt import api


class Wave(api.Elementwise):
    """`sin(x * speed)`. The base class gives its type and its sharding rule."""

    name = "mine.wave"
    attrs = {"speed": api.Attr("f64")}
    grad = "x, out_grad -> x_grad"


@api.torch_kernel("mine.wave")
def wave(x, speed):
    return torch.sin(x * speed)


torch.library.define("mine::wave", "(Tensor x, float speed) -> Tensor")
torch.library.register_fake("mine::wave", lambda x, speed: torch.empty_like(x))
api.import_torch_op("mine::wave", "mine.wave")


class Model(torch.nn.Linear):
    def forward(self, x):
        return torch.ops.mine.wave(super().forward(x), 0.5).square().mean()


if __name__ == "__main__":
    x = torch.randn(8, 4)
    module, weights = api.from_torch(Model(4, 6), {"x": x})
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan.toml")
        plan.write_text('[mesh]\ntp = 2\n[tensors]\nweight = ["colwise"]\n')
        step = api.transform(module, api.ShardByPlan(plan=str(plan)), api.Backward(), api.Optimizer(lr=0.01))
    ranks = api.lower(step)
    api.check(step, ranks, prove=True)
    losses = api.run(ranks, weights, {"x": x.expand(20, 8, 4)}, backend="torch")["loss"]
    assert losses[-1] < losses[0]
    print(f"the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}")
