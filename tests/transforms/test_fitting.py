"""`--tile`, `--offload` and `recompute=auto`: the same numbers, in less memory, and proved."""

import pytest
from comparing import assert_same_numbers
from tiny_models import planned

from pir_opt import api

EVERYTHING = "offload=activations+optimizer+weights"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("base", "keys", "options"),
    [
        ("", "tiles=4", {"seq": 128}),
        ("recompute=full micro-batch=2", "tiles=3", {"seq": 131, "micro_batches": 1}),
        ("recompute=full fused-attention=0", "tiles=2", {"seq": 128}),
        ("", "recompute=auto keep=40", {}),
        ("", "offload=activations", {}),
        ("", "offload=optimizer", {"micro_batches": 1}),
        ("", "offload=optimizer offload-share=40", {}),
        ("", "offload=weights", {}),
        ("dp=2", f"tiles=2 {EVERYTHING}", {"micro_batches": 1}),
        ("dp=2 zero=1", f"tiles=2 {EVERYTHING}", {}),
        ("dp=2 zero=3 compiled=1", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", {"micro_batches": 1}),
        ("tp=2 sp=1", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", {}),
        ("tp=2 tp-overlap=1 recompute=selective", f"tiles=2 {EVERYTHING}", {}),
        ("cp=2 recompute=full", f"tiles=2 {EVERYTHING}", {}),
        ("pp=2 schedule=zero-bubble", f"tiles=2 {EVERYTHING}", {"micro_batches": 3}),
        ("dp=2 ep=2", f"tiles=2 recompute=auto keep=30 {EVERYTHING}", EXPERTS),
    ],
)
def test_each_key_keeps_the_numbers_and_is_proved(base, keys, options):
    _, plain = planned(base, **options)
    step, fitted = planned(f"{base} {keys}", **options)
    api.check(step, fitted, prove=True)
    result = assert_same_numbers(plain, fitted, 2 * options.get("micro_batches", 2))
    assert api.report(fitted).peak_bytes < api.report(plain).peak_bytes
    if "ep=" not in base and "compiled" not in base:
        assert max(result.peak_bytes.values()) == api.report(fitted).peak_bytes
