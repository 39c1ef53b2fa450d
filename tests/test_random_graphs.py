"""Seeded random encoder-like graphs: the passes must never change a result. RANDOM_GRAPHS sets how many."""

import os
from random import Random

import pytest
import torch
import torch.nn.functional as F
from models import rewritten, widen

from encfuse.ops.self_attention import SelfAttention
from encfuse.ops.window_self_attention import WindowSelfAttention
from encfuse.passes import packed_rows, picked_token
from encfuse.passes.nodes import same_layout, tensors_in
from encfuse.testing import worst_row_error

HEADS = 2
# The dtype of the weights, whether autocast is on, and the error allowed.
MODES = [(torch.float16, False, 0.01), (torch.float32, False, 1e-4), (torch.float32, True, 0.01)]


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


def image(x, p):
    return x.unflatten(1, p["grid"])


def norm(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters, eps=0.01)


def rms(x):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 0.01).rsqrt()).type_as(x)


def written_out(a, b, c, p):
    weights = (heads(a) @ heads(b).transpose(-1, -2) * 0.1 + p["bias"]).softmax(-1)
    return joined(weights.to(c.dtype) @ heads(c))


def mask_on_a_view(a, b, c, p):
    scores = heads(a) @ heads(b).transpose(-1, -2) * 0.1
    masked = scores.view(-1, *p["bias"].shape) + p["bias"]
    return joined(masked.view(scores.shape).softmax(-1).to(c.dtype) @ heads(c))


def packed(a, b, c, p):
    q, k, v = (heads(x.contiguous()) for x in F.linear(a, p["qkv"]).chunk(3, -1))
    return joined(F.scaled_dot_product_attention(q, k, v, p["bias"] + p["bias"].T))


def split_weight(a, b, c, p):
    gate, up, _ = (F.linear(a, w) for w in p["qkv"].chunk(3))
    return F.silu(gate) * up


def multi_head(batch_first, need_weights, masked):
    def step(a, b, c, p):
        query, key = (x.transpose(0, 1) if batch_first else x.transpose(0, 1).clone() for x in (a, b))
        masks = {"attn_mask": p["bias"], "key_padding_mask": ~p["keys"] * p["low"] * 5} if masked else {}
        attended, weights = F.multi_head_attention_forward(
            *(query, key, key, a.shape[-1], HEADS, p["qkv"], None, None, None, False, 0.0, p["w"], p["b"]),
            need_weights=need_weights,
            **masks,
        )
        return attended.transpose(0, 1) + (weights @ c if need_weights and masked else c)

    return step


def merge_patches(a, b, c, p):
    padded = F.pad(image(a, p), (0, 0, 0, p["grid"][1] % 2, 0, p["grid"][0] % 2))
    merged = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)
    return norm(merged).reshape(a.shape[0], -1, a.shape[2])[:, : a.shape[1]]


def windows(shift):
    def step(a, b, c, p):
        (height, width), channels = p["grid"], a.shape[-1]
        padded = F.pad(image(norm(a), p), (0, 0, 0, width % 2, 0, height % 2)).roll((-shift, -shift), (1, 2))
        blocks = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
        q, k, v = map(
            heads, F.linear(blocks.reshape(-1, 4, channels), p["qkv"], p["b"].repeat(3)).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, p["table"][p["index"]].permute(2, 0, 1))
        merged = F.linear(joined(attended), p["w"]).view(blocks.shape).transpose(2, 3).reshape(padded.shape)
        return b + merged.roll((shift, shift), (1, 2))[:, :height, :width].flatten(1, 2)

    return step


def projected_mlp(a, b, c, p):
    total = a + F.linear(b, p["w"], p["b"])
    return total + F.linear(F.gelu(F.linear(norm(total), p["w"])), p["w"])


def self_attended(a, b, c, p):
    q, k, v = F.linear(a, p["qkv"]).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    return joined(F.scaled_dot_product_attention(q, k, v, p["keys"][:, None, None]))


def own_autocast(a, b, c, p):
    with torch.autocast("cpu", enabled=False):
        return F.linear(a.to(p["w"].dtype), p["w"])


def no_grad_linear(a, b, c, p):
    with torch.no_grad():
        return F.linear(a, p["w"])


def assign(a, b, c, p):
    a[:, 3] = b[:, 5]
    return a


def augment(a, b, c, p):
    a += b * 0.5
    return a


def overwrite_weight(a, b, c, p):
    p["w"].mul_(-1)
    return a


# Each takes three earlier values and some parameters, and returns a value of the same shape.
STEPS = [
    *[lambda a, b, c, p: F.linear(a, p["w"], p["b"])] * 5,
    *[lambda a, b, c, p: b + a] * 3,
    *[lambda a, b, c, p: norm(a, p["g"], p["b"])] * 2,
    *[lambda a, b, c, p: rms(a)] * 2,
    lambda a, b, c, p: F.linear(a, weight=p["w"].T),
    lambda a, b, c, p: a + F.linear(F.gelu(F.linear(norm(a), p["w"])), p["w"]),
    lambda a, b, c, p: norm(a, b[0, 0].to(a.dtype)),
    lambda a, b, c, p: p["g"] * a,
    lambda a, b, c, p: torch.add(a, b, alpha=0.5),
    lambda a, b, c, p: a + b[:1],
    lambda a, b, c, p: a * torch.sigmoid(1.702 * a),
    lambda a, b, c, p: a * torch.sigmoid(1.702 * b),
    lambda a, b, c, p: F.gelu(a),
    lambda a, b, c, p: F.silu(a) * b.clamp(p["low"], p["high"]),
    lambda a, b, c, p: F.gelu(F.linear(a, p["w"])) * F.linear(b, p["w"], p["b"]),
    lambda a, b, c, p: a.clamp(p["low"], p["high"]),
    lambda a, b, c, p: a.clamp(min=b[0, 0, 0]),
    lambda a, b, c, p: joined(
        F.scaled_dot_product_attention(heads(a), heads(b), heads(c), p["keys"][:, None, None])
    ),
    lambda a, b, c, p: joined(F.scaled_dot_product_attention(heads(a), heads(b), heads(c), is_causal=True)),
    written_out,
    mask_on_a_view,
    packed,
    split_weight,
    multi_head(batch_first=True, need_weights=False, masked=True),
    multi_head(batch_first=True, need_weights=True, masked=True),
    multi_head(batch_first=False, need_weights=True, masked=False),
    merge_patches,
    windows(shift=0),
    windows(shift=1),
    projected_mlp,
    self_attended,
    lambda a, b, c, p: b + F.linear(a, p["w"]) * p["g"],
    own_autocast,
    lambda a, b, c, p: norm(a.float(), p["g"].float()).to(a.dtype),
    lambda a, b, c, p: F.linear(a.reshape(-1, a.shape[2]), p["w"]).view(a.shape),
    lambda a, b, c, p: norm(image(a, p), p["g"]).flatten(1, 2),
    lambda a, b, c, p: (image(a, p) + image(b, p)).reshape(a.shape),
    lambda a, b, c, p: F.linear(a.roll(1, 1).clamp(p["low"], p["high"]), p["w"]),
    lambda a, b, c, p: a.transpose(0, 1).transpose(1, 0),
    lambda a, b, c, p: a.clone(),
    lambda a, b, c, p: a + b.new_zeros(a.shape[1:]),
    lambda a, b, c, p: a.copy_(b * 0.5),
    lambda a, b, c, p: F.linear(a, p["w"]).copy_(b),
    lambda a, b, c, p: a.masked_fill_(~p["keys"][..., None], 0.5),
    lambda a, b, c, p: a.transpose(1, 2).contiguous().transpose(1, 2),
    lambda a, b, c, p: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b, c, p: a.contiguous(),
    lambda a, b, c, p: a.contiguous().view(-1, a.shape[2]).view(a.shape),
    lambda a, b, c, p: a[:, :, :],
    lambda a, b, c, p: a.to(p["narrow"]),
    lambda a, b, c, p: a.float().to(p["narrow"]),
    lambda a, b, c, p: F.dropout(a, 0.5, training=False),
    lambda a, b, c, p: a.add_(b * 0.5),
    lambda a, b, c, p: F.relu(a, inplace=True),
    lambda a, b, c, p: a.mul_(0.5),
    no_grad_linear,
    assign,
    augment,
    overwrite_weight,
]


def self_attention(is_causal, mask):
    def step(a, b, c, p):
        q, k, v = (heads(F.linear(norm(a), w)) for w in p["qkv"].chunk(3))
        attended = F.scaled_dot_product_attention(q, k, v, mask(p), is_causal=is_causal)
        return a + F.linear(joined(attended), p["w"])

    return step


# Layers in which much can be skipped, if one token is read.
LAYERS = [
    *[self_attention(True, lambda p: None)] * 3,
    self_attention(False, lambda p: p["bias"] + torch.full_like(p["bias"], -torch.inf).triu(1)),
    self_attention(False, lambda p: p["bias"]),
    self_attention(False, lambda p: p["keys"][:, None, None]),
]
PICKS = [
    lambda x, p: x[:, 0],
    lambda x, p: x[:, -2, :].tanh(),
    *[lambda x, p: x[torch.arange(x.shape[0]), p["at"]]] * 3,
]


def program(seed):
    """Every other one ends by picking a token."""
    rng = Random(seed)
    choices = STEPS + LAYERS * 20 * (seed % 2)
    pick, steps = rng.choice(PICKS) if seed % 2 else lambda x, p: x, []
    for count in range(1, rng.randint(4, 16)):
        operands = [
            count - 1 if rng.random() < 0.8 else rng.randrange(count),
            *rng.choices(range(count), k=2),
        ]
        steps.append((rng.choice(choices), *operands, rng.randrange(2)))
    outputs = set(rng.choices(range(len(steps) + 1), k=rng.randrange(3 - seed % 2)))

    def run(x, parameters):
        values = [x]
        for step, a, b, c, which in steps:
            values.append(step(values[a], values[b], values[c], parameters[which]))
        return [pick(values[-1], parameters[0]), *(values[index] for index in outputs)]

    return run


def operands(seed, dtype, autocast):
    torch.manual_seed(seed)
    rng = Random(-seed)
    batch, width = rng.choice([1, 2, 3]), rng.choice([16, 32, 48, 24, 20])
    grid = rng.choice([(4, 4), (2, 6), (3, 5), (4, 7)])
    length = grid[0] * grid[1]

    def random(*shape, scale=1.0, mean=0.0):
        return (torch.randn(shape) * scale + mean).to(dtype)

    def parameters():
        made = {
            "w": random(width, width, scale=width**-0.5),
            "b": random(width),
            "g": random(width, scale=0.2, mean=1),
        }
        made |= {
            "low": random(scale=0.1, mean=-1),
            "high": random(scale=0.1, mean=1),
            "bias": random(length, length),
        }
        made |= {"qkv": random(3 * width, width, scale=width**-0.5), "table": random(9, HEADS)}
        made |= {
            "index": torch.randint(9, (4, 4)),
            "at": torch.randint(-length, length, (batch,)),
            "keys": torch.arange(length) < torch.tensor([[5], [length], [9]])[:batch],
        }
        return made | {"grid": grid, "narrow": torch.float16 if autocast else dtype}

    return random(batch, length, width), [parameters(), parameters()]


def error(actual, expected):
    return worst_row_error(actual.flatten(), expected.flatten())


def aliasing(tensors):
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [memory.index(address) for address in memory]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "150"))))
def test_passes_change_no_result(seed, monkeypatch):
    for rule in (picked_token, packed_rows):
        monkeypatch.setattr(rule, "FEWEST_ROWS", 1)
    for op in (SelfAttention, WindowSelfAttention):
        monkeypatch.setattr(op, "may_be_one_kernel", lambda _: seed % 7 > 1)
    run, (dtype, autocast, allowed) = program(seed), MODES[seed % len(MODES)]
    inputs = [operands(seed, dtype, autocast) for _ in range(2)]
    fast = rewritten(run, packs_rows=seed % 8 < 6)
    if seed % 5 == 0:
        torch._dynamo.maybe_mark_dynamic(inputs[0][0], 0)
    # The inputs are compared too, since steps may write to them. Autocast's cache would miss those writes.
    with torch.autocast("cpu", torch.float16, enabled=autocast, cache_enabled=False):
        ours, eager = (tensors_in([f(*given), given]) for f, given in zip((fast, run), inputs, strict=True))
    assert aliasing(ours) == aliasing(eager)
    x, parameters = widen(operands(seed, dtype, autocast))
    given = x, [p | {"narrow": torch.float32} for p in parameters]
    for actual, expected, wide in zip(ours, eager, tensors_in([run(*given), given]), strict=True):
        assert actual.dtype == expected.dtype and same_layout(actual, expected)
        # A chain of sharp softmaxes magnifies eager's own rounding. Then ours must be nearer to fp32.
        assert error(actual, expected) < allowed or error(actual, wide) < error(expected, wide)
