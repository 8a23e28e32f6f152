"""The runs that were measured on real GPUs, each of which can be estimated for any constants."""

import csv
import json
import sys
import warnings
from dataclasses import dataclass

from common import SHARED

from pir_opt import api
from pir_opt.planning.search.pipeline import pipeline_estimate
from pir_opt.transforms.layout.keys import ParallelLayout


@dataclass
class Run:
    name: str
    source: str
    device: str
    seconds: float
    peak_bytes: int | None
    # From a cluster to the seconds and the peak bytes.
    estimate: object
    remark: str = ""


def published_rows():
    with open(SHARED / "published_runs.csv") as file:
        rows = list(csv.DictReader(file))
    rows = [row | {"tp_overlap": str(int("TP overlap on" in row["note"]))} for row in rows]
    return [{key: int(text) if text.isdecimal() else text for key, text in row.items()} for row in rows]


def config_of(row):
    """A model without gates is a GPT-2, with the dropout that its config has by default."""
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = dict(zip(names, (row[key] for key in ("layers", "hidden", "ffn", "heads", "kv_heads"))))
    config |= {"vocab_size": row["vocab"], "tie_word_embeddings": bool(row["tied"]), "n_inner": row["ffn"]}
    return config | {"model_type": "llama" if row["gated"] else "gpt2", "max_position_embeddings": row["seq"]}


def plans_for(row, keys):
    """None of these runs fused its loss."""
    layout = {"fused_loss": 0} | {key: row[key] for key in keys if key in row}
    settings = {"seq": row["seq"], "cluster": row["gpu"], "layout": layout}
    with warnings.catch_warnings(action="ignore", category=api.PirWarning):
        return api.plan(config_of(row), row["devices"], row["global_batch"], **settings)


def published_plan(row):
    return plans_for(row, ParallelLayout._fields)[0]


def published_runs():
    for row in published_rows():
        plan = published_plan(row)
        layout = ParallelLayout.of(plan.layout)
        proxy = plan.estimator.proxy(layout)
        settings = plan.estimator.rough.chunk_layers(layout), layout, layout.micro_batches(row["global_batch"])

        def estimate(cluster, proxy=proxy, settings=settings):
            return pipeline_estimate(proxy.costs(cluster), *settings, cluster)[:2]

        yield Run(
            row["id"],
            row["source"].partition(":")[0],
            row["gpu"],
            float(row["step_seconds"]),
            None,
            estimate,
            ", with accumulate=bf16" * (layout.accumulate == "bf16"),
        )


def h200_runs():
    sys.path.insert(0, str(SHARED / "h200"))
    from measure_steps import build

    for case in json.loads((SHARED / "h200" / "steps.json").read_text()):
        step = api.lower(api.transform(api.from_torch(*build(case, "meta"))[0], api.Backward()))

        def estimate(cluster, step=step, case=case):
            report = api.report(step, cluster, compiled=case.get("compiled", False))
            return report.step_seconds, report.peak_bytes

        yield Run(case["name"], "h200/steps.json", "h200", case["seconds"], case["peak_bytes"], estimate)
