"""Attention on a CPU takes the sequences of one row one by one."""

import random

import pytest
from exporting import torch

from pir_opt.torch_runtime.operations.attention import flash_attn, flash_attn_grad
from pir_opt.torch_runtime.operations.attention_scores import Scores


def written_out(q, k, v, mask, scores):
    ahead = torch.arange(k.shape[1]) - (scores.first + torch.arange(q.shape[1]))[:, None]
    is_seen = mask[0, 0, 0, : k.shape[1]] == mask[0, 0, 1, scores.first :][: q.shape[1], None]
    if scores.left is not None:
        is_seen &= ahead >= -scores.left
    if scores.right is not None:
        is_seen &= ahead <= scores.right
    weights = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(~is_seen, -1e9).softmax(-1) * is_seen
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def drawn_row(draw, length, other):
    numbers = sorted(2 * draw.randrange(4) for _ in range(length))
    return [other if draw.random() < 0.1 else number for number in numbers]


@pytest.mark.parametrize("seed", range(40))
def test_any_segments_and_bands_give_the_numbers_of_written_out_attention(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    queries = draw.randint(2, 20)
    keys = draw.randint(2, 20)
    length = queries + keys
    of_keys = drawn_row(draw, length, 1)
    of_queries = draw.choice([[number - number % 2 for number in of_keys], drawn_row(draw, length, 3)])
    mask = torch.tensor([of_keys, of_queries]).view(1, 1, 2, length)
    band = draw.choice([(None, 0), (0, None), (3, 0), (0, 3), (None, None)])
    scores = Scores(draw.choice([0, draw.randint(0, keys)]), *band, 1.0, None, None)
    q, k, v = (torch.randn(1, count, 2, 8, requires_grad=True) for count in (queries, keys, keys))
    expected = written_out(q, k, v, mask, scores)
    grad = torch.randn_like(expected)

    with torch.no_grad():
        # Under context parallelism, forward and backward may split the queries differently.
        half = queries // 2
        early = flash_attn(q[:, :half], k, v, mask, scores)
        late = flash_attn(q[:, half:], k, v, mask, scores._replace(first=scores.first + half))
        out = torch.cat([early[0], late[0]], 1)
        found = flash_attn_grad(q, k, v, out, torch.cat([early[2], late[2]], 2), mask, grad, scores)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(found, torch.autograd.grad(expected, (q, k, v), grad), rtol=1e-4, atol=1e-4)
