"""A Llama of any size, with data, tensor, sequence and pipeline parallelism. No weight is allocated.

python examples/llama.py --size tiny --dp 2 --tp 2 --pp 2 --sp --check
python examples/llama.py --size 70b --dp 16 --tp 8 --pp 8 --batch 16 --micro-batches 16 --recompute
"""

import argparse
from dataclasses import dataclass

from pir_opt import api
from pir_opt.api import Builder, Mesh, Replicate, Shard


@dataclass
class Size:
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int


SIZES = {
    "tiny": Size(4, 32, 4, 2, 64, 50),
    "1b": Size(22, 2048, 32, 4, 5632, 32000),
    "7b": Size(32, 4096, 32, 32, 11008, 32000),
    "70b": Size(80, 8192, 64, 8, 28672, 32000),
}
WHOLE, ROWS, COLUMNS = [Replicate(), Replicate()], [Replicate(), Shard(0)], [Replicate(), Shard(1)]
BATCH, SEQUENCE = [Shard(0), Replicate()], [Shard(0), Shard(1)]


def llama(size, batch, seq, dp=None, tp=None, pp=1, sp=False, dtype="float32"):
    """The forward pass and the loss. Without `dp` and `tp`, it has no placements."""
    b, head, group = Builder(), size.width // size.heads, size.heads // size.kv_heads
    is_placed = bool(dp or tp)
    stages = [Mesh.of({"dp": dp or 1, "mp": tp or 1}).shifted(i * (dp or 1) * (tp or 1)) for i in range(pp)]

    def weight(name, shape, placements, **initial):
        return b.parameter(name, shape, placements if is_placed else None, dtype, **initial)

    def placed(x, placements):
        return x.reshard(placements) if is_placed else x

    def norm(x, name):
        wide = x.astype("float32")
        scaled = (wide * b.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(dtype)
        return placed(scaled * weight(name, [size.width], WHOLE, fill=1), BATCH)

    def rotated(x, angles):
        first, second = x.split(2, -1)
        return x * b.cos(angles).astype(dtype) + b.concat([-second, first], -1) * b.sin(angles).astype(dtype)

    def attention(x, name):
        def heads(letter, count):
            y = x @ weight(f"{name}.{letter}", [size.width, size.kv_heads * count * head], COLUMNS)
            return y.reshape(batch, seq, size.kv_heads, count, head).transpose(0, 2, 3, 1, 4)

        speeds = b.constant([1e4 ** (-2 * (i % (head // 2)) / head) for i in range(head)])
        angles = b.arange(0, seq, 1, dtype="float32")[:, None] * speeds
        q, k, v = rotated(heads("q", group), angles), rotated(heads("k", 1), angles), heads("v", 1)
        mask = b.triu(b.full(shape=[seq, seq], value=-1e4, dtype=dtype), diagonal=1)
        mixed = b.softmax(b.matmul(q, k, transpose_y=True) * head**-0.5 + mask) @ v
        return mixed.transpose(0, 3, 1, 2, 4).reshape(batch, seq, -1) @ weight(f"{name}.o", [size.width] * 2, ROWS)

    def feed_forward(x, name):
        gate, up = (x @ weight(f"{name}.{part}", [size.width, size.ffn], COLUMNS) for part in ("gate", "up"))
        return (b.silu(gate) * up) @ weight(f"{name}.down", [size.ffn, size.width], ROWS)

    residual = SEQUENCE if sp else BATCH
    b.mesh = stages[0]
    tokens = b.input("tokens", [batch, seq], BATCH if is_placed else None, "int64")
    x = weight("embedding", [size.vocab, size.width], ROWS)[tokens]
    for i in range(size.layers):
        b.mesh = stages[i * pp // size.layers]
        x = placed(x, residual)
        with b.layer(f"block_{i}", recompute=True):
            x = x + placed(attention(norm(x, f"block_{i}.norm1"), f"block_{i}"), residual)
            x = x + placed(feed_forward(norm(x, f"block_{i}.norm2"), f"block_{i}"), residual)
    logits = norm(x, "norm") @ weight("head", [size.width, size.vocab], COLUMNS)
    labels = b.input("labels", [batch, seq], BATCH if is_placed else None, "int64")
    b.output("loss", b.cross_entropy(logits.astype("float32"), labels).mean())
    return b.build()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    for name, default in {"dp": 2, "tp": 2, "pp": 1, "batch": 4, "seq": 0, "micro-batches": 4, "zero": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sp", action="store_true", help="sequence parallelism")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--check", action="store_true", help="compare the ranks' programs with one device")
    parser.add_argument("-o", "--output", help="write the lowered program to this .mlir file")
    given = parser.parse_args()

    seq, dtype = (given.seq or 8, "float32") if given.size == "tiny" else (given.seq or 2048, "bfloat16")
    model = llama(SIZES[given.size], given.batch, seq, given.dp, given.tp, given.pp, given.sp, dtype)
    step = api.transform(model, api.Backward(), api.Optimizer(kind="adamw", clip=1.0))
    passes = [api.Recompute()] * given.recompute + ([api.Zero(stage=given.zero)] if given.zero else [])
    passes += [api.Pipeline(schedule="1f1b", micro_batches=given.micro_batches), api.OptimizeCollectives()]
    lowered = api.transform(step, *passes, api.DistToDense())
    print(api.report(lowered))
    if given.check:
        print(api.check(step, lowered))
    if given.output:
        api.save(lowered, given.output)


if __name__ == "__main__":
    try:
        main()
    except api.PirError as error:
        raise SystemExit(str(error)) from None
