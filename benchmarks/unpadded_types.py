"""A step of each causal model on a padded batch, against PyTorch: python unpadded_types.py [TYPE ...]"""

import collections
import copy
import os
import signal
import sys
import tempfile
import warnings

import torch
from common import SHARED

from pir_opt import api

sys.path.append(str(SHARED))
import causal_models


def padded(batch):
    """Two rows are padded on the right and one on the left, and each begins with a prompt."""
    places = torch.arange(13)
    starts = torch.tensor([0, 0, 0, 4])[:, None]
    ends = torch.tensor([13, 9, 5, 13])[:, None]
    mask = (places >= starts) & (places < ends)
    ids = batch["input_ids"][:, :13]
    labels = ids.masked_fill(~mask | (places < starts + 2), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def outcome(model, batch):
    plain = copy.deepcopy(model)
    plain.zero_grad()
    loss = plain(**batch).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters() if weight.grad is not None])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = api.parallelize(model, optimizer, batch, 4, "micro-batch=4", dtype=torch.float32)
    got = trainer.step(batch)
    if not (torch.isclose(got["loss"], loss, rtol=1e-4) and torch.isclose(got["grad_norm"], norm, rtol=1e-3)):
        return "WRONG"
    (program,) = trainer._programs.all
    if not program.unpadding:
        return "padded"
    if program.unpadding.is_complete:
        return "unpadded throughout"
    return "unpadded in part"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    causal_models.hf.logging.set_verbosity_error()
    signal.signal(signal.SIGALRM, causal_models.too_slow)
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PIR_OPT_CACHE"] = folder
        for kind in sys.argv[1:] or sorted(causal_models.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            signal.alarm(240)
            try:
                model, batch, _ = causal_models.build(kind)
            except Exception:
                continue
            try:
                found = outcome(model, padded(batch))
            except Exception as error:
                found = f"failed: {type(error).__name__}: {str(error)[:200]}"
            print(f"{kind}: {found}", flush=True)
            counts[found.partition(":")[0]] += 1
    print(dict(counts))
    sys.exit("WRONG" in counts)
