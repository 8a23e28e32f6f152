"""The bytes that our reshards move, against DTensor's and XLA's and the lower bound."""

import csv
from collections import Counter

from common import SHARED, finish, need_shared, ratio

from pir_opt import api
from pir_opt.dialects.pir.module import specs_in


def lowered_reshard(row):
    b = api.Builder({f"d{axis}": int(size) for axis, size in enumerate(row["mesh"].split("x"))})
    b.output("y", b.input("x", [64, 64, 64], row["src"].split()).reshard(row["dst"].split()))
    return api.lower(b.build())


def largest_buffer(module):
    """As a multiple of the larger of the two tiles."""
    ops = api.ops(module)
    tiles = [op.attr("layout").largest_tile.nbytes for op in ops if op.attr("layout")]
    return max(spec.nbytes for op in ops for spec in specs_in(op.results) if spec) / max(tiles)


def main():
    need_shared()
    totals, worst, buffers = {}, 0, 0
    for row in csv.DictReader((SHARED / "reshard_peers.csv").open()):
        module, peers = (
            lowered_reshard(row),
            {name[:-6]: float(size) for name, size in row.items() if name.endswith("_bytes") and size},
        )
        ours, best = api.report(module).recv_bytes, min(peers.values())
        worst = max(worst, ours / best if best else float(ours > 0) * 1e9)
        buffers = max(buffers, largest_buffer(module) if row["lower_bound"] else 0)
        figures = {"pir-opt": ours, "best peer": best, **peers, "bound": float(row["lower_bound"] or 0)}
        totals.setdefault((row["mesh"], "no partial" if row["lower_bound"] else "partial"), Counter()).update(figures)
    names = list(next(iter(totals.values())))
    print(f"{'MB received':<20}", *(f"{name:>16}" for name in names))
    for (mesh, kind), total in totals.items():
        print(f"{mesh:<8}{kind:<12}", *(f"{total[name] / 1e6:16.2f}" if total[name] else " " * 16 for name in names))
    bounded = [total for total in totals.values() if total["bound"]]
    ratio(
        "total without partials / lower bound",
        *(sum(t[key] for t in bounded) / 1e6 for key in ("pir-opt", "bound")),
        1.02,
        "MB",
    )
    ratio(
        "total / best peer, row by row",
        *(sum(t[key] for t in totals.values()) / 1e6 for key in ("pir-opt", "best peer")),
        1,
        "MB",
    )
    ratio("worst row / its best peer", worst, 1, 1, "")
    ratio("largest buffer / larger tile", buffers, 1, 1, "")
    finish()


if __name__ == "__main__":
    main()
