"""Takes TRL's head by what it computes. Its own code loops over pieces of the tokens, which would fix their number."""

# pyright: reportPrivateImportUsage=false
from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F
from torch import Tensor


def _per_token(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: None,
    score_ids: None,
    vocab_size: int | None,
) -> tuple[Tensor | None, ...]:
    """Each target's log-probability, and those of TRL's statistics of the distribution that `outputs` names."""
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    logits = logits[:, :vocab_size].float()
    if logit_scale != 1:
        logits = logits * logit_scale
    if final_logit_softcapping is not None:
        logits = (logits / final_logit_softcapping).tanh() * final_logit_softcapping
    if temperature != 1:
        logits = logits / temperature
    logs = logits.log_softmax(-1)
    statistics = {
        "entropy": lambda: -(logs.exp() * logs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * logs.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.detach().argmax(-1) == targets,
    }
    wanted = [compute() if name in outputs else None for name, compute in statistics.items()]
    return logs.gather(1, targets[:, None])[:, 0], *wanted, None


@contextmanager
def head_written_out() -> Iterator[None]:
    """A head with other parameters, or a call that restricts the classes, is traced as it is."""
    head: Any = getattr(sys.modules.get("trl.trainer.utils"), "_ChunkedLogProbFunction", None)
    names = list(inspect.signature(_per_token).parameters)
    if head is None or list(inspect.signature(head.forward).parameters)[1:] != names:
        yield
        return

    def apply(*arguments: Any) -> Any:
        given = dict(zip(names, arguments))
        if len(given) == len(names) and given["support_ids"] is given["score_ids"] is None:
            return _per_token(**given)
        return super(head, head).apply(*arguments)

    with patch.object(head, "apply", apply):
        yield
