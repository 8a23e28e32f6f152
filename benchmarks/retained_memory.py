"""What stays allocated after programs have been compiled and dropped. Caches are bounded, so it levels off."""

import gc
import tracemalloc

from common import finish, ratio

from pir_opt import api


def compile_one(index):
    b = api.Builder({"dp": 2 + index % 3, "mp": 2})
    x = b.input("x", [12 * (index + 1), 16], {"dp": "shard(0)"})
    for layer in range(3):
        x = b.gelu(
            x @ b.parameter(f"w{layer}_{index}", [x.shape[1], 8 * (index + layer + 1)], {"mp": f"shard({layer % 2})"})
        )
    b.output("loss", b.softmax(x).mean())
    text = api.to_text(api.transform(b.build(), api.Backward(), api.Optimizer()))
    api.report(api.transform(api.parse(text, f"program{index}"), "optimize-collectives,dist-to-dense"))


def retained_after(first, last):
    for index in range(first, last):
        compile_one(index)
    gc.collect()
    return tracemalloc.get_traced_memory()[0] / 1e6


if __name__ == "__main__":
    compile_one(0)
    tracemalloc.start()
    few, many = retained_after(1, 201), retained_after(201, 601)
    ratio("retained after 600 programs / after 200", many, few, 1.5, "MB")
    finish()
