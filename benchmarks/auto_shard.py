"""Automatic plans against data-parallel, ZeRO-3 and Megatron plans, all priced by pir-report on A100s."""

import gc
import sys
import time

from common import finish, paddle_times, ratio
from llama import SIZES, llama

from pir_opt import api

SEQ = 1024
TRAINING = (api.Backward(), api.Optimizer(kind="adamw"))


def by_hand(size, devices):
    """One sequence for each device. Megatron's plans keep tensor parallelism within a node."""
    yield "data parallel", llama(size, devices, SEQ, devices, 1, dtype="bfloat16"), []
    yield "ZeRO-3", llama(size, devices, SEQ, devices, 1, dtype="bfloat16"), [api.Zero(stage=3)]
    for tp in (tp for tp in (2, 4, 8) if size.kv_heads % tp == 0):
        for sp in (False, True):
            yield (
                f"Megatron tp={tp}{' sp' * sp}",
                llama(size, devices, SEQ, devices // tp, tp, sp=sp, dtype="bfloat16"),
                [],
            )


def main():
    gc.disable()
    build_seconds = paddle_times()["build_s"]
    for name in sys.argv[1:] or ("7b", "1b", "70b"):
        for devices in (8, 64):
            model, start = llama(SIZES[name], devices, SEQ, dtype="bfloat16"), time.process_time()
            try:
                planned = api.transform(model, api.AutoShard(devices=devices))
            except api.PirError as error:
                planned = print(f"{name} on {devices}: {error.message}")
            if name == "7b":
                ratio(f"7b on {devices}: search / Paddle's build_s", time.process_time() - start, build_seconds, 1)
            fitting = {}
            for label, module, passes in by_hand(SIZES[name], devices):
                cost = api.report(api.transform(module, *TRAINING, *passes))
                fits = cost.peak_bytes <= cost.cluster.memory
                fitting |= {label: cost.step_seconds} if fits else {}
                print(
                    f"  {label:<20}{cost.step_seconds:8.3f} s{cost.peak_bytes / 1e9:8.1f} GB",
                    "" if fits else "does not fit",
                )
                gc.collect()
            if fitting:
                best = min(fitting, key=fitting.get)
                ours = api.report(api.transform(planned, *TRAINING)).step_seconds if planned else float("inf")
                ratio(f"{name} on {devices}: automatic step / {best}", ours, fitting[best], 1)
    finish()


if __name__ == "__main__":
    main()
