"""How much `pir-check --prove` proves: python proof_sweep.py corpus|paddle|cases|models|random|mutants [FIRST COUNT]"""

import itertools
import random
import sys
import tempfile
import warnings
from pathlib import Path

from common import ROOT, SHARED, need_shared

from pir_opt import api

sys.path[:0] = [str(ROOT / "tests" / "support"), str(SHARED)]

from mutants import mutants, verdict  # noqa: E402
from proving import TRAINING_PASSES, case_pairs, corpus_pairs, fuzz_pair, paddle_pairs, under_each_pass  # noqa: E402


def model_pairs():
    import judging
    import paddle_idioms
    import paddle_models
    import torch_models

    makers = [(name, api.from_torch, torch_models.build) for name in torch_models.MODELS]
    makers += [(name, api.from_paddle, paddle_models.build) for name in paddle_models.MODELS]
    makers += [(name, api.from_paddle, paddle_idioms.build_idiom) for name in paddle_idioms.IDIOMS]
    for name, importer, build in makers:
        model, batch = build(name)
        placed = judging.split_batch(importer(model, batch)[0], batch, Path(tempfile.mkdtemp()))
        step = api.transform(placed, "backward,optimizer{clip=1}")
        yield from under_each_pass(name, step, TRAINING_PASSES)


def judge_mutants(first, count):
    """Ten of each program: the random ones, and for every fifth a small one of the corpus."""
    folder, verdicts = Path(tempfile.mkdtemp()), []
    corpus = list(corpus_pairs(only="mlp"))
    for seed in itertools.count(first):
        pair = fuzz_pair(seed) if seed % 5 else random.Random(seed).choice(corpus)
        if pair is None or verdict(*pair[1:]) != (True, None):
            continue
        for damage, mutant in itertools.islice(mutants(pair[2], seed, folder), 10):
            verdicts.append(verdict(pair[1], mutant))
            if verdicts[-1][1]:
                print(f"PROVED BUT WRONG: seed {seed}, {pair[0]}, {damage}: {verdicts[-1][1]}", flush=True)
        if len(verdicts) >= count:
            break
    proved, wrong = (sum(bool(one[index]) for one in verdicts) for index in (0, 1))
    print(f"of {len(verdicts)} mutants, {proved} are proved, and a run shows {wrong} of those to be wrong")
    return wrong


if __name__ == "__main__":
    need_shared()
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[2:4] or (0, 2000))
    if sys.argv[1] == "mutants":
        sys.exit(bool(judge_mutants(first, count)))
    pairs = {
        "corpus": corpus_pairs,
        "paddle": paddle_pairs,
        "cases": case_pairs,
        "models": model_pairs,
        "random": lambda: filter(None, map(fuzz_pair, range(first, first + count))),
    }[sys.argv[1]]()
    verdicts = []
    for name, source, lowered in pairs:
        try:
            verdicts.append(bool(api.check(source, lowered, prove=True).proved))
        except api.PirError as error:
            verdicts.append(False)
            print(f"{name}: {error.message}", flush=True)
    print(f"proved {sum(verdicts)} of {len(verdicts)}")
