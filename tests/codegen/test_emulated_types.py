"""Where a CPU has no 16-bit arithmetic, the emitted program's matmuls compute in float32."""

from exporting import torch

from pir_opt.torch_runtime.operations import common, matmuls


def test_an_emulated_product_is_rounded_once(monkeypatch):
    monkeypatch.setattr(common, "EMULATED", {torch.bfloat16})
    x, y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        product = matmuls.linear(x, y)
    assert torch.equal(product, (x.float() @ y.float()).bfloat16())
    assert [event.input_dtypes for event in profile.events() if event.name == "aten::mm"] == [["float", "float"]]
