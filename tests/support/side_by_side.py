"""`api.parallelize` beside plain PyTorch on the whole batch."""

import copy

from exporting import torch
from tiny_models import causal_model

from pir_opt import api

FIXED = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "vpp": 1, "micro-batch": 1, "sp": 0, "zero": 0, "recompute": "none"}


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2, eps=1e-3)


def trainer_for(model, optimizer, batch, layout=None, **options):
    options = {"clip": 1.0, "dtype": torch.float32} | options
    return api.parallelize(model, optimizer, batch, 4, FIXED | (layout or {}), **options)


def own_rows(trainer, batch):
    return {key: x[trainer.data_rank :: trainer.data_ranks] for key, x in batch.items()}


def plain_step(model, optimizers, batch):
    model.zero_grad()
    loss = model(**batch)["loss"]
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        optimizer.step()
    return {"loss": loss.detach(), "grad_norm": norm}


def assert_steps_agree(trainer, model, optimizer, batches, tolerance=2e-4, schedules=()):
    for batch in batches:
        got, expected = trainer.step(own_rows(trainer, batch)), plain_step(model, optimizer, batch)
        torch.testing.assert_close({key: got[key].float() for key in expected}, expected, rtol=tolerance, atol=0)
        for schedule in schedules:
            schedule.step()


def assert_trains(model, batches, layout=None, optimizer=adamw, tolerance=2e-4, **options):
    plain = copy.deepcopy(model)
    trainer = trainer_for(model, optimizer(model), batches[0], layout, **options)
    assert_steps_agree(trainer, plain, optimizer(plain), batches, tolerance)
    return trainer, plain


def llama(**options):
    model, batch = causal_model("llama", rows=4, **options)
    batch["labels"][0, :9] = -100
    return model, batch
