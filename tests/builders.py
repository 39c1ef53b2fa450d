"""Build a call of any op, at any size, on random operands."""

import dataclasses
import itertools
import math

import torch

from encfuse.ops import fp8
from encfuse.ops.attention import Attention
from encfuse.ops.attention_quantise import AttentionQuantise
from encfuse.ops.gated_linear import GatedLinear
from encfuse.ops.linear import Linear
from encfuse.ops.linear_norm import LinearNorm
from encfuse.ops.linear_quantise import LinearQuantise
from encfuse.ops.mlp import Mlp
from encfuse.ops.parallel_linear import ParallelLinear
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.ops.qkv_heads import QkvHeads
from encfuse.ops.sandwich_norm import SandwichNorm
from encfuse.ops.self_attention import SelfAttention
from encfuse.ops.self_attention_quantise import SelfAttentionQuantise
from encfuse.ops.window_attention import WindowAttention
from encfuse.ops.window_self_attention import WindowSelfAttention

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


class Random:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype

    def __call__(self, *shape, scale=1.0, mean=0.0, dtype=None):
        return (torch.randn(shape, device=self.device) * scale + mean).to(dtype or self.dtype)

    def weight(self, *shape):
        return self(*shape, scale=math.prod(shape[1:]) ** -0.5)

    def norm(self, width):
        return self(width, scale=0.3, mean=1.0), self(width)

    def bounds(self, pairs):
        return [self(scale=0.2, mean=mean) for _ in range(pairs) for mean in (-1.0, 1.2)]

    def unaligned(self, *shape):
        return self(math.prod(shape) + 1)[1:].view(shape)

    def key_mask(self, batch, keys, dtype=torch.bool):
        """Right padding, left padding, holes and nothing at all, in turn."""
        positions = torch.arange(keys, device=self.device)
        kinds = [
            positions < keys // 3 + 1,
            positions >= keys - keys // 4 - 1,
            positions % 5 != 2,
            positions < 0,
        ]
        return torch.stack([kinds[row % 4] for row in range(batch)]).to(dtype)


def linear(r, rows, columns, depth, activation="none", bias=True, residual=False):
    rows = rows if isinstance(rows, tuple) else (rows,)
    extras = r(columns) if bias else None, activation, r(*rows, columns) if residual else None
    return Linear(r(*rows, depth), r.weight(columns, depth), *extras)


def linear_norm(r, rows, columns, depth, mean=0.0):
    operands = r(rows, depth), r.weight(columns, depth), r(columns), r(rows, columns, mean=mean)
    return LinearNorm(*operands, *r.norm(columns), 1e-5)


def with_gain(r, call):
    return dataclasses.replace(call, gain=r(len(call.weight), dtype=call.residual.dtype))


def parallel_linear(r, rows, columns, depth, count=3):
    biases = [None if index == 1 else r(columns) for index in range(count)]
    return ParallelLinear(r(rows, depth), [r.weight(columns, depth) for _ in range(count)], biases)


def attention(r, batch, heads, queries, keys, size, **options):
    query = r(batch, queries, heads, size, scale=2.0).transpose(1, 2)
    key, value = r(batch, keys, 2, heads, size).permute(2, 0, 3, 1, 4)
    return Attention(query, key, value, **options)


def patch_embed(r, batch, height, across, patch, width, class_token=True, bias=False, norm=False, dtype=None):
    tokens = (height // patch) * (across // patch) + class_token
    return PatchEmbed(
        r(batch, 3, height, across, dtype=dtype),
        r.weight(width, 3, patch, patch),
        r(width) if bias else None,
        r(width) if class_token else None,
        r(tokens, width),
        *((*r.norm(width), 1e-5) if norm else ()),
    )


def mlp(r, rows, width, hidden, activation="gelu", next_norm=True):
    layers = r.weight(hidden, width), r(hidden), activation, r.weight(width, hidden), r(width)
    return Mlp(
        r(rows, width, mean=0.5),
        *layers,
        *r.norm(width),
        1e-5,
        *((*r.norm(width), 1e-6) if next_norm else ()),
    )


def after_attention(r, call):
    width = call.input.shape[-1]
    return dataclasses.replace(
        call, attended=r(*call.input.shape), out_weight=r.weight(width, width), out_bias=r(width)
    )


def window_attention(r, batch, height, width, window, shift, heads=3, size=32, spread=2.0, **options):
    query, key, value = r(batch, height * width, 3, heads * size).unbind(2)
    entries = (2 * window - 1) ** 2
    index = torch.randint(-entries, entries, (window**2, window**2), device=r.device)
    paddings = {"query_padding": r(heads * size), "value_padding": r(heads * size)}
    geometry = height, width, window, shift
    return WindowAttention(
        query * spread, key, value, r(entries, heads), index, *geometry, **paddings | options
    )


def projections(r, channels, depth, packed):
    if packed:
        return [r.weight(3 * channels, depth)], [r(3 * channels)]
    return [r.weight(channels, depth) for _ in range(3)], [r(channels), None, r(channels)]


def self_attention(r, batch, length, heads, depth, size=64, packed=False, **options):
    return SelfAttention(
        r(batch, length, depth), *projections(r, heads * size, depth, packed), heads, **options
    )


def window_self_attention(r, batch, height, width, window, shift, heads=3, depth=96, packed=False, **options):
    plain = window_attention(r, 0, height, width, window, shift, heads)
    operands = r(batch, height * width, depth), *projections(r, 32 * heads, depth, packed)
    geometry = height, width, window, shift
    return WindowSelfAttention(*operands, plain.bias_table, plain.bias_index, *geometry, **options)


def gated_linear(r, rows, columns, depth, activation="gelu_tanh", one_input=True, clipped=False):
    inputs = [r(rows, depth) for _ in range(1 if one_input else 2)]
    weights = [r.weight(columns, depth) for _ in range(2)]
    return GatedLinear(
        inputs, weights, [r(columns), r(columns, scale=0.5)], r.bounds(3 * clipped), activation
    )


def qkv_heads(r, rows, heads, size, depth, segments=2, clipped=True):
    inputs = [r(*rows, depth) for _ in range(3 if clipped else 1)]
    weights, biases = [r.weight(heads * size, depth) for _ in range(3)], [None, r(heads * size), None]
    angles = r(*rows, size, scale=3.0)
    norms = [r.norm(size)[0], r.norm(size)[0], None]
    return QkvHeads(
        inputs, weights, biases, r.bounds(3 * clipped), norms, 1e-6, angles.cos(), angles.sin(), segments
    )


def sandwich_norm(r, rows, width, copies):
    first = r(rows, width), r.bounds(copies > 0), r.bounds(copies), r.norm(width)[0], 1e-6
    return SandwichNorm(*first, r(rows, width), r.norm(width)[0], 1e-5)


def under_autocast(r, rows, columns, depth):
    wide = Random(r.device, F32)
    operands = r(rows, depth), r.weight(columns, depth), r(columns), wide(rows, columns)
    return LinearNorm(*operands, *wide.norm(columns), 1e-5, r.dtype)


def in_fp8(call, quantise=fp8.quantise_rows):
    """The same product, on its input in FP8. Rows and runs of channels differ in size, as scales must."""
    input = next(call.tensors())
    sizes = torch.rand(*input.shape[:-1], 1, device=input.device) + 0.5
    values, scales = quantise(input * sizes * torch.linspace(0.2, 1.5, input.shape[-1], device=input.device))
    operands = {"inputs": [values]} if hasattr(call, "inputs") else {"input": values}
    return dataclasses.replace(call, **operands, scales=scales)


def in_fp8_blocks(call, block=128):
    return in_fp8(call, lambda rows: fp8.quantise_blocks(rows, block))


def in_fp8_heads(call):
    return in_fp8_blocks(call, 64)


def quantising(attention):
    op = AttentionQuantise if isinstance(attention, Attention) else SelfAttentionQuantise
    return op(*arguments(attention))


def linear_quantise(r, rows, columns, depth, activation, count=1):
    weights, biases = [r.weight(columns, depth) for _ in range(count)], [r(columns) for _ in range(count)]
    return LinearQuantise(r(rows, depth), weights, biases, activation)


def counted(call, live):
    """The same call for its first rows. The others hold NaN."""
    input = next(call.tensors())
    input.flatten(0, -2)[live:] = torch.nan
    return dataclasses.replace(call, live_rows=torch.tensor(live, dtype=torch.int32, device=input.device))


def packed_attention(r, lengths, length, heads, size, **options):
    """Dead rows hold NaN."""
    tokens = r(len(lengths), length, 3, heads, size)
    tokens.flatten(0, 1)[sum(lengths) :] = torch.nan
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=r.device)
    return Attention(*tokens.permute(2, 0, 3, 1, 4), **options, offsets=offsets)


def lowest_where_zero(mask, dtype):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)


def arguments(call):
    return tuple(getattr(call, field.name) for field in dataclasses.fields(call))
