"""Seeded random encoder-like graphs: the passes must never change a result. RANDOM_GRAPHS sets how many."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from models import rewritten

from encfuse.passes.nodes import tensors_in
from encfuse.testing import worst_row_error

BATCH, LENGTH, HEADS, WIDTH = 2, 16, 2, 32


def heads(x):
    return x.reshape(x.shape[0], LENGTH, HEADS, -1).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).reshape(x.shape[0], LENGTH, WIDTH)


def rms(x):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 0.01).rsqrt()).type_as(x)


def written_out(a, b, c, p):
    weights = (heads(a) @ heads(b).transpose(-1, -2) * 0.1 + p["bias"]).softmax(-1)
    return joined(weights @ heads(c))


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
    *[lambda a, b, c, p: F.layer_norm(a, (WIDTH,), p["g"], p["b"], 0.01)] * 2,
    *[lambda a, b, c, p: rms(a)] * 2,
    lambda a, b, c, p: F.linear(a, weight=p["w"].T),
    lambda a, b, c, p: a + F.linear(F.gelu(F.linear(F.layer_norm(a, (WIDTH,), eps=0.01), p["w"])), p["w"]),
    lambda a, b, c, p: F.layer_norm(a, (WIDTH,), b[0, 0], eps=0.01),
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
    lambda a, b, c, p: a.transpose(1, 2).contiguous().transpose(1, 2),
    lambda a, b, c, p: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b, c, p: a.contiguous(),
    lambda a, b, c, p: a.contiguous().view(-1, WIDTH).view(a.shape),
    lambda a, b, c, p: a[:, :, :],
    lambda a, b, c, p: a.to(torch.float16),
    lambda a, b, c, p: a.float().half(),
    lambda a, b, c, p: F.dropout(a, 0.5, training=False),
    lambda a, b, c, p: a.add_(b * 0.5),
    lambda a, b, c, p: F.relu(a, inplace=True),
    lambda a, b, c, p: a.mul_(0.5),
    no_grad_linear,
    assign,
    augment,
    overwrite_weight,
]


def program(seed):
    rng = random.Random(seed)
    steps = []
    for count in range(1, rng.randint(4, 16)):
        operands = [
            count - 1 if rng.random() < 0.8 else rng.randrange(count),
            *rng.choices(range(count), k=2),
        ]
        steps.append((rng.choice(STEPS), *operands, rng.randrange(2)))
    outputs = {len(steps), *rng.choices(range(len(steps) + 1), k=rng.randrange(3))}

    def run(x, parameters):
        values = [x]
        for step, a, b, c, which in steps:
            values.append(step(values[a], values[b], values[c], parameters[which]))
        return [values[index] for index in outputs]

    return run


def operands(seed):
    torch.manual_seed(seed)

    def random(*shape, scale=1.0, mean=0.0):
        return (torch.randn(shape) * scale + mean).half()

    def parameters():
        made = {
            "w": random(WIDTH, WIDTH, scale=WIDTH**-0.5),
            "b": random(WIDTH),
            "g": random(WIDTH, scale=0.2, mean=1),
        }
        made |= {
            "low": random(scale=0.1, mean=-1),
            "high": random(scale=0.1, mean=1),
            "bias": random(LENGTH, LENGTH),
        }
        return made | {"keys": torch.arange(LENGTH) < torch.tensor([[LENGTH], [5]])}

    return random(BATCH, LENGTH, WIDTH), [parameters(), parameters()]


def aliasing(tensors):
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [memory.index(address) for address in memory]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", "150"))))
def test_passes_change_no_result(seed):
    run = program(seed)
    inputs = [operands(seed) for _ in range(2)]
    if seed % 4 == 0:
        torch._dynamo.maybe_mark_dynamic(inputs[0][0], 0)
    # The inputs are compared too, since steps may write to them.
    ours, eager = (
        tensors_in([f(*given), given]) for f, given in zip((rewritten(run), run), inputs, strict=True)
    )
    assert aliasing(ours) == aliasing(eager)
    for actual, expected in zip(ours, eager, strict=True):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert worst_row_error(actual.flatten(), expected.flatten()) < 0.01
