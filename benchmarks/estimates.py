"""Estimate over measurement for every run on real GPUs, and the fit of the devices' constants.

The fit is least squares on logarithms. A prior holds each constant near what single kernels reach.
"""

from dataclasses import replace
from statistics import mean

import numpy as np
from common import finish, need_shared, ratio
from measured_runs import h200_runs, published_runs

from pir_opt import api

FITTED = ("efficiency", "attention_efficiency", "contention", "element_rate")
# From single kernels: the best product less a tenth for other shapes, attention at 8,192 tokens, a guess, and the
# H200's rate for indexed elements, by cores and clock. The H100 with HBM2e has 500 W where the others have 700.
PRIORS = {
    "a100": (0.9 * 271 / 312, 180 / 312, 0.2, 215e9),
    "h100": (0.9 * 795 / 989, 328 / 989, 0.2, 370e9),
    "h100-hbm2e": (0.9 * 795 / 989 * 5 / 7, 328 / 989 * 5 / 7, 0.2, 370e9),
    "h200": (0.9 * 790 / 989, 600 / 989, 0.2, 370e9),
}
# How much a prior counts against one run.
WEIGHTS = np.array([0.4, 0.2, 0.07, 0.15])


def with_constants(device, values):
    cluster = api.Cluster.load(device)
    return replace(cluster, rates=replace(cluster.rates, **dict(zip(FITTED, map(float, values)))))


def linearised(run):
    """The error's logarithm at the preset, and its slope in each constant's."""
    values = np.array([getattr(api.Cluster.load(run.device).rates, name) for name in FITTED])
    nudged = [values, *(values * (1 + 0.05 * row) for row in np.eye(len(FITTED)))]
    here, *others = (np.log(run.estimate(with_constants(run.device, one))[0] / run.seconds) for one in nudged)
    slopes = (np.array(others) - here) / np.log(1.05)
    return here + slopes @ np.log(PRIORS[run.device] / values), slopes


def fitted(device, lines):
    errors, slopes = [error for error, _ in lines], [row for _, row in lines]
    steps = np.linalg.lstsq(np.array([*slopes, *np.diag(WEIGHTS)]), -np.array([*errors, *0 * WEIGHTS]))[0]
    # No product is faster than the best single one.
    return PRIORS[device] * np.exp(np.minimum(steps, [-np.log(0.9), np.inf, np.inf, np.inf]))


def errors_of(label, ratios, target, worst=None):
    errors = [abs(one - 1) for one in ratios]
    ratio(f"{label}: mean error", mean(errors), 1, target, "")
    if worst:
        ratio(f"{label}: largest error", max(errors), 1, worst, "")


if __name__ == "__main__":
    need_shared()
    sets = {"published": list(published_runs()), "H200": list(h200_runs())}
    runs = [run for own in sets.values() for run in own]
    lines = {run.name: linearised(run) for run in runs}

    def fit(device, without=None):
        return fitted(device, [lines[run.name] for run in runs if run.device == device and run.source != without])

    for device in PRIORS:
        preset = [getattr(api.Cluster.load(device).rates, name) for name in FITTED]
        for name, found, own in zip(FITTED, fit(device), preset):
            print(f"{device} {name}: the fit gives {found:.3g}, and the preset has {own:.3g}")
    print(f"{'run':<28}{'time':>6}{'unseen':>8}{'memory':>8}")
    times, unseen, memory = {}, {}, {}
    for run in runs:
        cluster = api.Cluster.load(run.device)
        seconds, peak = run.estimate(cluster)
        times[run.name], memory[run.name] = seconds / run.seconds, peak / (run.peak_bytes or cluster.usable_memory)
        unseen[run.name] = run.estimate(with_constants(run.device, fit(run.device, run.source)))[0] / run.seconds
        limit = "" if run.peak_bytes else f" of the limit{run.remark}"
        print(f"{run.name:<28}{times[run.name]:6.2f}{unseen[run.name]:8.2f}{memory[run.name]:8.2f}{limit}", flush=True)
    for label, own in sets.items():
        errors_of(f"{label}, time", [times[run.name] for run in own], 0.1, 0.25)
    errors_of("H200, memory", [memory[run.name] for run in sets["H200"]], 0.1)
    ratio("published, the fullest against the limit", max(memory[run.name] for run in sets["published"]), 1, 1, "")
    for source in dict.fromkeys(run.source for run in runs):
        errors = [abs(unseen[run.name] - 1) for run in runs if run.source == source]
        print(f"{source} left out of the fit: mean error {mean(errors):.1%}, largest {max(errors):.1%}")
    print(f"each source left out in turn: mean error {mean(abs(one - 1) for one in unseen.values()):.1%}")
    finish()
