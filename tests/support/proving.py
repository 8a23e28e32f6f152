"""Sources with their lowerings, for the proof's tests and sweeps."""

import sys

from corpus import SHARED, all_cases

from pir_opt import api
from pir_opt.transforms.framework.driver import make_pass

TRAINING_PASSES = [
    "dist-to-dense",
    "propagate{reset=true},optimize-collectives,overlap",
    "recompute",
    "zero{stage=1},optimize-collectives",
    "zero{stage=2},gradient-merge{steps=3}",
    "zero{stage=3},overlap",
    "gradient-merge{steps=2 avg=false sync-after-accumulate=false}",
    "master-weights,gradient-merge",
    "master-weights{dtype=f16}",
    "pipeline{schedule=zero-bubble micro-batches=4}",
    "split-stages{stages=2 chunks=2},pipeline{schedule=interleaved micro-batches=4},optimize-collectives",
]


def under_each_pass(name, step, passes):
    """Not every pass applies to every program."""
    for one in passes:
        try:
            yield f"{name} under {one}", step, api.lower(api.transform(step, one))
        except api.PirError:
            continue


def corpus_pairs(passes=TRAINING_PASSES, only=""):
    for case in (case for case in all_cases() if case.name.startswith(only)):
        step = case.load() if case.has("train.pir") else api.transform(case.load("forward.pir"), *case.training())
        yield from under_each_pass(case.name, step, passes)


def paddle_pairs():
    for case in (case for case in all_cases() if case.has("paddle")):
        yield case.name, case.load(), api.load(case.folder / "paddle")


def case_pairs(passes=TRAINING_PASSES):
    for folder in sorted(SHARED.glob("cases/*/")):
        flags = [
            line.replace("{case}", str(folder)).partition("=")
            for line in (folder / "flags.txt").read_text().splitlines()
        ]
        startup = next((value for flag, _, value in flags if flag == "--startup"), None)
        module = source = api.load(next(folder.glob("program.*")), startup)
        for flag, _, options in (entry for entry in flags if entry[0] != "--startup"):
            module = api.transform(module, make_pass(flag[2:], options))
            source = module if flag in ("--backward", "--optimizer", "--shard", "--set-shapes") else source
        yield folder.name, source, api.lower(module)
        yield from under_each_pass(folder.name, source, passes)


def fuzz_pair(seed):
    """None where a pass refuses the program."""
    sys.path[:0] = [] if str(SHARED) in sys.path else [str(SHARED)]
    import fuzz

    case = fuzz.random_case(seed)
    module = source = fuzz.build(case, True)
    try:
        for one in case.passes:
            module = api.transform(module, one)
            source = module if one.startswith(("backward", "optimizer")) else source
    except api.PirError:
        return None
    return f"seed {seed} ({','.join(case.passes)})", source, module
