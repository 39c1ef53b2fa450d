"""`nn.MultiheadAttention` is taken apart in each of its forms, or left whole."""

import pytest
import torch
from models import check, prepare, rewritten
from torch import nn

WIDTH, HEADS, BATCH, QUERIES, KEYS = 64, 2, 4, 17, 20
CAUSAL = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1)
PADDING = torch.arange(KEYS) >= torch.tensor([[20], [7], [1], [12]])
BY_HEAD = torch.linspace(0, 500, BATCH * HEADS * QUERIES * KEYS).sin().view(-1, QUERIES, KEYS).half()

# The module's settings, the call's, and the attention op that is made.
CASES = {
    "no weights": ({}, {"need_weights": False}, "attention"),
    "batch second, no bias": ({"batch_first": False, "bias": False}, {}, "attention"),
    "separate weights": ({"kdim": 32, "vdim": 32}, {"key_padding_mask": PADDING}, "attention"),
    "both masks": (
        {},
        {"attn_mask": CAUSAL, "key_padding_mask": PADDING, "need_weights": False},
        "attention",
    ),
    "causal hint": ({}, {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False}, "attention"),
    "mask by head": ({}, {"attn_mask": BY_HEAD}, "attention"),
    "weights are read": ({}, {"attn_mask": BY_HEAD, "need_weights": True}, "masked_softmax"),
    "weights by head": ({}, {"need_weights": True, "average_attn_weights": False}, "linear"),
    "extra key": ({"add_bias_kv": True}, {}, None),
    "zero key": ({"add_zero_attn": True}, {}, None),
}


class Attend(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | settings)

    def forward(self, query, key, **settings):
        results = self.attention(query, key, key, **settings)
        return results if settings.get("need_weights") else results[0]


@pytest.mark.parametrize("case", CASES)
def test_forms(case):
    settings, call, op = CASES[case]
    model = prepare(Attend(**settings))
    inputs = torch.randn(BATCH, QUERIES, WIDTH), torch.randn(BATCH, KEYS, settings.get("kdim", WIDTH))
    fast = rewritten(model)
    check(fast, model, *(x.half().transpose(0, 1 - model.attention.batch_first) for x in inputs), **call)
    assert fast.ops[op] if op else not fast.ops


def test_training_dropout_is_kept():
    fast, x = rewritten(prepare(Attend(dropout=0.5)).train()), torch.randn(BATCH, KEYS, WIDTH).half()
    assert not torch.equal(fast(x, x), fast(x, x))
