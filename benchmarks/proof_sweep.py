"""How much `pir-check --prove` proves: python proof_sweep.py corpus|paddle|cases|models|random [FIRST COUNT]"""

import sys
import tempfile
import warnings
from pathlib import Path

from common import ROOT, SHARED, need_shared

from pir_opt import api

sys.path[:0] = [str(ROOT / "tests"), str(SHARED)]

from proving import case_pairs, corpus_pairs, fuzz_pair, paddle_pairs  # noqa: E402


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
        yield name, step, api.transform(step, "zero{stage=3},gradient-merge,optimize-collectives,overlap")


if __name__ == "__main__":
    need_shared()
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[2:4] or (0, 2000))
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
