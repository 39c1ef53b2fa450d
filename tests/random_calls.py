"""Seeded random calls of every op.

Whatever a kernel is specialised for comes from a short list for each dtype, since each kernel takes seconds
to build. All else is drawn freely.
"""

import dataclasses
import math
import os
import random

import builders
import torch
from builders import BF16, F16, F32, arguments
from torch.utils._pytree import tree_map_only

from encfuse import ops
from encfuse.ops.cast import Cast
from encfuse.ops.geglu import Geglu
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.masked_softmax import MaskedSoftmax
from encfuse.ops.patch_merge import PatchMerge
from encfuse.ops.pool_tokens import PoolTokens
from encfuse.ops.quantise import Quantise
from encfuse.ops.quick_gelu import QuickGelu

COUNT = int(os.environ.get("RANDOM_KERNELS", 2000))
DTYPES = (F16, BF16, F32)
_MOST_ROWS = 12_000


class Draw(builders.Random):
    """The seed fixes every shape and option. Values come from PyTorch's generator."""

    def __init__(self, seed, device):
        self._random = random.Random(seed)
        super().__init__(device, self.one_of(*DTYPES))

    def one_of(self, *choices):
        return self._random.choice(choices)

    def chance(self, probability=0.5):
        return self._random.random() < probability

    def maybe(self, operand):
        return operand if self.chance(0.7) else None

    def by_dtype(self, *choices):
        return choices[DTYPES.index(self.dtype) % len(choices)]

    def size(self, most, least=1, multiple=1):
        """Every order of magnitude is as likely, and so often is the neighbourhood of a tile's edge."""
        size = int(least * (max(most + 1, least) / least) ** self._random.random())
        if size > 64 and self.chance(0.3):
            size = size // 64 * 64 + multiple * self.one_of(-1, 0, 1)
        return max(size // multiple * multiple, least)

    def rows(self):
        return self.size(_MOST_ROWS, least=self.one_of(1, 64, 64))

    def batch_of_rows(self):
        batch = self.size(9)
        return (self.rows(),) if self.chance() else (batch, -(-self.rows() // batch))

    def width(self, most=1600):
        """The error of a narrower row is too much a matter of chance."""
        return self.size(most, least=32, multiple=8)

    def depth(self):
        return self.size(3000, least=8, multiple=8)

    def norm_width(self):
        return self.one_of(*self.by_dtype((96, 1152), (200, 768), (96,)))

    def activation(self):
        return self.by_dtype("gelu", "gelu_tanh", "quick_gelu")

    def without_some(self, call, *names):
        return dataclasses.replace(call, **{name: self.maybe(getattr(call, name)) for name in names})

    def scatter(self, tensor):
        """The same values, perhaps unaligned, strided or transposed, with NaN all around them."""
        order = list(range(tensor.dim()))
        if self.chance(0.1):
            self._random.shuffle(order)
        gaps = [self.one_of(1, 8, 8) if self.chance(0.1) else 0 for _ in order]
        strides, span = [0] * len(order), 2 if self.chance(0.03) else 1
        for dim, gap in zip(reversed(order), gaps, strict=True):
            strides[dim], span = span, span * (tensor.shape[dim] + gap)
        margin = 65 if self.chance(0.1) else 64
        memory = tensor.new_full((span + 2 * margin,), math.nan if tensor.is_floating_point() else 1)
        return memory.as_strided(tensor.shape, strides, margin).copy_(tensor)


def linear(r):
    activation, residual = r.one_of((r.activation(), False), ("none", False), ("none", True))
    return builders.linear(r, r.batch_of_rows(), r.width(), r.depth(), activation, r.chance(0.8), residual)


def linear_norm(r):
    if r.dtype == F16 and r.chance(0.3):
        return builders.under_autocast(r, r.rows(), 200, r.depth())
    call = builders.linear_norm(r, r.rows(), r.norm_width(), r.depth(), mean=r.one_of(0.0, 20.0))
    if r.dtype == BF16 and r.chance(0.3):
        return builders.with_gain(r, call)
    return r.without_some(call, "bias", "residual", "norm_weight", "norm_bias")


def parallel_linear(r):
    return builders.parallel_linear(r, r.rows(), r.width(), r.depth(), count=r.one_of(1, 2, 3, 3))


def gated_linear(r):
    clipped = r.by_dtype(False, True)
    one_input = not clipped or r.chance(0.3)
    return builders.gated_linear(r, r.rows(), r.width(), r.depth(), r.activation(), one_input, clipped)


def qkv_heads(r):
    size, segments = r.one_of(*r.by_dtype([(72, 2), (80, 1)], [(64, 2), (72, 2)], [(64, 2)]))
    return builders.qkv_heads(r, r.batch_of_rows(), r.size(16), size, r.depth(), segments, r.chance())


def mlp(r):
    width = r.one_of(*r.by_dtype((96, 256), (48, 192), (96,)))
    call = builders.mlp(r, r.size(40_000, least=16), width, r.width(1024), r.activation(), r.chance())
    call = r.without_some(builders.after_attention(r, call), "out_bias") if r.chance() else call
    return r.without_some(
        call, "up_bias", "down_bias", "norm_weight", "norm_bias", "next_weight", "next_bias"
    )


def layer_norm(r):
    shape = *r.batch_of_rows(), r.norm_width()
    centred = r.chance()
    input = r(*shape, mean=r.one_of(0.0, 30.0), scale=r.one_of(0.1, 1.0, 100.0))
    weight, bias = map(r.maybe, r.norm(shape[-1]))
    return LayerNorm(input, weight, bias if centred else None, 1e-5, r.maybe(r(*shape)), centred)


def sandwich_norm(r):
    call = builders.sandwich_norm(r, r.rows(), r.norm_width(), r.one_of(0, 1, 2, 3))
    if r.chance(0.3):
        call = dataclasses.replace(call, next_weight=None, next_eps=None)
    return r.without_some(call, "weight", "residual", "next_weight")


def attention(r):
    forms = [(64, "key_mask"), (128, None)], [(72, "key_mask"), (32, "bias")], [(64, "key_mask")]
    size, mask = r.one_of(*r.by_dtype(*forms))
    queries = r.size(1500)
    keys = queries if r.chance(0.7) else r.size(1500)
    heads = r.size(12)
    batch = r.size(min(20_000_000 // (heads * queries * keys), 40_000 // (heads * max(queries, keys)), 90))
    options = {"causal": r.chance(0.3), "scale": r.one_of(None, 0.05), "empty_rows": r.one_of("zero", "mean")}
    if mask == "key_mask":
        holes = torch.rand(batch, keys, device=r.device) < r.one_of(0.6, 2, 2)
        options["key_mask"] = r.key_mask(batch, keys) & holes
    elif mask == "bias":
        options["bias"] = r(r.one_of(1, batch), r.one_of(1, heads), r.one_of(1, queries), keys, scale=2.0)
    if r.chance(0.2):
        options["lower"], options["upper"] = r.bounds(1)
    return builders.attention(r, batch, heads, queries, keys, size, **options)


def window_attention(r):
    forms = (
        [(7, 32, False), (12, 32, False), (8, 32, True)],
        [(7, 32, False), (9, 64, False)],
        [(7, 32, False)],
    )
    window, size, cosine = r.one_of(*r.by_dtype(*forms))
    height, width, heads = r.size(70), r.size(70), r.size(6)
    shift = [r.one_of(0, window // 2, r.size(window - 1)) for _ in range(2)]
    options = {"mask_value": r.one_of(-100.0, -2.0), "key_padding": r(heads * size)}
    if cosine:
        options |= {"cosine": True, "scale": 1.0, "head_scales": r(heads, mean=8.0)}
    batch = r.size(min(20_000 // (height * width), 100))
    call = builders.window_attention(r, batch, height, width, window, shift, heads, size, **options)
    return r.without_some(call, "query_padding", "key_padding", "value_padding")


def self_attention(r):
    length = r.one_of(*r.by_dtype((12, 50, 77), (30, 40, 75), (50,))) + r.size(4) - 1
    heads, batch = r.size(12, least=4), r.size(_MOST_ROWS // length, least=r.one_of(1, 40, 40))
    options = {"causal": r.chance(), "scale": r.one_of(None, 0.05), "empty_rows": r.one_of("zero", "mean")}
    mask = r.key_mask(batch, length) if r.dtype != F16 else None
    return builders.self_attention(
        r, batch, length, heads, r.depth(), 64, r.chance(), key_mask=mask, **options
    )


def window_self_attention(r):
    window, depth = r.one_of(*r.by_dtype([(7, 96), (8, 128)], [(7, 192), (7, 32)], [(7, 96)]))
    height, width = r.size(70), r.size(70)
    shift = [r.one_of(0, window // 2, r.size(window - 1)) for _ in range(2)]
    sizes = r.size(min(20_000 // (height * width), 100)), height, width, window, shift, r.size(6), depth
    return builders.window_self_attention(r, *sizes, r.chance(), mask_value=r.one_of(-100.0, -2.0))


def patch_embed(r):
    patch = r.one_of(*r.by_dtype((4, 14), (16,), (14,)))
    height, width = (r.size(260, least=patch, multiple=r.one_of(1, patch)) for _ in range(2))
    norm, pixel_dtype = r.chance(), r.one_of(r.dtype, F32)
    channels = r.norm_width() if norm else r.width(800)
    call = builders.patch_embed(
        r, r.size(8), height, width, patch, channels, r.chance(), r.chance(), norm, pixel_dtype
    )
    return call if r.chance() else dataclasses.replace(call, positions=None, pad=r.chance())


def patch_merge(r):
    height, width, channels = r.size(90), r.size(90), r.by_dtype(96, 40)
    image = r(r.size(9), *r.one_of((height, width), (height * width,)), channels)
    return PatchMerge(image, height, width, *((*r.norm(4 * channels), 1e-5) if r.chance(0.7) else ()))


def pool_tokens(r):
    shape, pools = (r.size(6), r.size(3000)), r.size(300)
    index = torch.randint(pools, shape, device=r.device)
    return PoolTokens(r(*shape, r.width(1200)), index, pools, r.one_of(1.0, 1 / 9), r.maybe(r(*shape) > 1))


def masked_softmax(r):
    shape = *(r.size(most) for most in (5, 6, 80)[r.one_of(0, 0, 1, 2) :]), r.size(2000, least=32)
    mask = r(*(r.one_of(1, size) for size in shape[:-1]), shape[-1], dtype=r.one_of(r.dtype, F32))
    return MaskedSoftmax(r(*shape, scale=4.0), r.maybe(mask), r.one_of(1.0, 0.125))


def quick_gelu(r):
    return QuickGelu(r(*r.batch_of_rows(), r.size(700, least=32), scale=2.0))


def geglu(r):
    return Geglu(r(*r.batch_of_rows(), 2 * r.size(500, least=32), scale=2.0), r.one_of("tanh", "none"))


def cast(r):
    shapes = [(r.size(200, least=64), r.size(500)) for _ in range(r.size(8))]
    return Cast([r(*shape) for shape in shapes], r.by_dtype(F32, F32, F16))


def _perhaps_counted(r, call):
    rows = next(call.tensors()).shape[:-1].numel()
    return builders.counted(call, r.size(rows + 9)) if r.chance() else call


def quantise(r):
    width = r.one_of(*r.by_dtype((96, 1152), (208, 768), (96,)))
    norm = (*r.norm(width), 1e-5, r.chance()) if r.chance(0.7) else ()
    return _perhaps_counted(r, Quantise(r(*r.batch_of_rows(), width, scale=r.one_of(0.1, 100.0)), *norm))


def _in_16_bits(r):
    r.dtype = BF16 if r.dtype == F32 else r.dtype
    return r.one_of(48, 208, 1152)  # a depth, for which the weight's pass is specialised


def linear_quantise(r):
    depth, columns = _in_16_bits(r), r.size(1600, least=32, multiple=16)
    call = builders.linear_quantise(r, r.rows(), columns, depth, r.activation(), r.one_of(1, 2))
    return _perhaps_counted(r, builders.in_fp8(call) if r.chance(0.8) else call)


def product_in_fp8(r):
    depth = _in_16_bits(r)
    call = r.one_of(
        lambda: builders.in_fp8(builders.linear(r, r.batch_of_rows(), r.width(), depth, residual=r.chance())),
        lambda: builders.in_fp8_blocks(
            builders.linear(r, r.rows(), r.width(), depth, residual=True), r.one_of(64, 128)
        ),
        lambda: builders.in_fp8(builders.parallel_linear(r, r.rows(), r.width(), depth)),
        lambda: builders.in_fp8(builders.gated_linear(r, r.rows(), r.width(), depth)),
        lambda: builders.in_fp8(
            builders.qkv_heads(r, r.batch_of_rows(), r.size(16), 72, depth, clipped=False)
        ),
    )()
    return _perhaps_counted(r, call)


def counted(r):
    _in_16_bits(r)
    make = r.one_of(linear, linear_norm, parallel_linear, gated_linear, qkv_heads, layer_norm, sandwich_norm)
    return _perhaps_counted(r, make(r))


def packed_attention(r):
    _in_16_bits(r)
    length, heads = r.size(700), r.size(12)
    lengths = [length] + [r.size(length + 1) - 1 for _ in range(r.size(min(4000 // length, 90)) - 1)]
    mask = r.key_mask(len(lengths), length) if r.dtype == BF16 else None
    options = {"causal": r.chance(), "key_mask": mask, "empty_rows": r.one_of("zero", "mean")}
    return builders.packed_attention(r, lengths[::-1], length, heads, r.by_dtype(64, 72), **options)


def attention_quantise(r):
    r.dtype = F16
    return builders.quantising(r.one_of(attention, self_attention, packed_attention)(r))


_FP8_AND_PACKED = [quantise, linear_quantise, attention_quantise, product_in_fp8, counted, packed_attention]
_OPS = [globals()[name] for name in ops.__all__ if "quantise" not in name]
_OPS += [linear, attention, attention, window_attention]


def seeds(count=COUNT):
    """Negative ones give calls in FP8 or on packed rows."""
    return range(-count // 4, count)


def random_call(seed, device):
    """A call, and its arguments again in the layouts in which the kernel is to get them."""
    r = Draw(seed, device)
    makers = _OPS if seed >= 0 else _FP8_AND_PACKED
    call = makers[seed % len(makers)](r)
    return call, tree_map_only(torch.Tensor, r.scatter, arguments(call))


def meta_calls(count=COUNT):
    """To build their kernels ahead: `build.build(k for call in meta_calls() for k in call.kernels())`."""
    return [random_call(seed, "meta")[0] for seed in seeds(count)]
