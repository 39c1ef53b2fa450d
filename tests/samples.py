"""Calls of every op. One list feeds opcheck, the accuracy tests, the sanitizer and the build test."""

import re

import torch
from builders import (
    BF16,
    F16,
    F32,
    Random,
    after_attention,
    attention,
    counted,
    gated_linear,
    in_fp8,
    in_fp8_blocks,
    in_fp8_heads,
    linear,
    linear_norm,
    linear_quantise,
    lowest_where_zero,
    mlp,
    packed_attention,
    parallel_linear,
    patch_embed,
    qkv_heads,
    quantising,
    sandwich_norm,
    self_attention,
    under_autocast,
    window_attention,
    window_self_attention,
    with_gain,
)

from encfuse.ops.attention import Attention
from encfuse.ops.cast import Cast
from encfuse.ops.geglu import Geglu
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.linear import Linear
from encfuse.ops.linear_norm import LinearNorm
from encfuse.ops.masked_softmax import MaskedSoftmax
from encfuse.ops.mlp import Mlp
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.ops.patch_merge import PatchMerge
from encfuse.ops.pool_tokens import PoolTokens
from encfuse.ops.quantise import Quantise
from encfuse.ops.quick_gelu import QuickGelu
from encfuse.ops.sandwich_norm import SandwichNorm
from encfuse.ops.window_attention import WindowAttention

# Small enough for the CPU.
SMALL = {
    "linear-plain": (F16, lambda r: linear(r, (2, 33), 72, 40, bias=False)),
    "linear-one-row": (BF16, lambda r: linear(r, (), 8, 8)),
    "linear-empty": (F16, lambda r: linear(r, (0, 5), 16, 24, residual=True)),
    "linear-strided": (
        F16,
        lambda r: Linear(r(70, 3, 64)[:, 1], r.weight(64, 88).T, r(176)[::2], "none", r(88, 70).T),
    ),
    "linear-unaligned": (F16, lambda r: Linear(r.unaligned(70, 64), r.unaligned(24, 64), r.unaligned(24))),
    **{
        f"linear-{kind}": (F16, lambda r, kind=kind: linear(r, 77, 136, 200, kind, residual=kind == "silu"))
        for kind in ("relu", "silu", "quick_gelu", "gelu_tanh", "gelu")
    },
    "linear_norm-small": (BF16, lambda r: linear_norm(r, 65, 200, 520)),
    "linear-gain": (F16, lambda r: with_gain(r, linear(r, 77, 136, 72, residual=True))),
    "linear_norm-gain": (BF16, lambda r: with_gain(r, linear_norm(r, 65, 200, 2000))),
    "linear_norm-bare": (F16, lambda r: LinearNorm(r(2, 40, 24), r.weight(96, 24))),
    "linear_norm-empty": (F16, lambda r: linear_norm(r, 0, 16, 16)),
    "parallel_linear-three": (F16, lambda r: parallel_linear(r, 67, 104, 72)),
    "parallel_linear-two": (BF16, lambda r: parallel_linear(r, 130, 40, 136, count=2)),
    "layer_norm-affine": (F16, lambda r: LayerNorm(r(3, 23, 200), *r.norm(200), 1e-6)),
    "layer_norm-bare": (BF16, lambda r: LayerNorm(r(70, 5, 8)[:, 0])),
    "layer_norm-large-mean": (F16, lambda r: LayerNorm(r(64, 768, mean=500.0), *r.norm(768))),
    "layer_norm-transposed": (F16, lambda r: LayerNorm(r(2, 48, 35).transpose(1, 2), *r.norm(48))),
    "layer_norm-empty": (F16, lambda r: LayerNorm(r(0, 16))),
    "attention-plain": (F16, lambda r: attention(r, 2, 3, 50, 50, 64)),
    "attention-cross": (BF16, lambda r: attention(r, 3, 2, 1, 196, 32, scale=0.3)),
    "attention-causal": (F16, lambda r: attention(r, 1, 2, 200, 200, 40, causal=True)),
    "attention-padded": (
        F16,
        lambda r: attention(r, 4, 2, 77, 77, 64, causal=True, key_mask=r.key_mask(4, 77, torch.int64)),
    ),
    "attention-mean-rows": (
        BF16,
        lambda r: attention(
            r, 4, 1, 150, 150, 72, causal=True, key_mask=r.key_mask(4, 150), empty_rows="mean"
        ),
    ),
    "attention-bias": (F16, lambda r: attention(r, 2, 3, 49, 49, 32, bias=r(3, 49, 49, scale=3.0))),
    "attention-lowest-bias": (
        BF16,
        lambda r: attention(
            r, 3, 2, 70, 170, 64, bias=lowest_where_zero(r.key_mask(3, 170), r.dtype)[:, None, None]
        ),
    ),
    "attention-fp32-bias": (F16, lambda r: attention(r, 1, 2, 65, 33, 48, bias=r(33, 65, dtype=F32).T)),
    "attention-shared-keys": (
        F16,
        lambda r: Attention(r(2, 4, 20, 32), *r(2, 2, 1, 30, 32).expand(2, 2, 4, 30, 32)),
    ),
    "attention-empty": (F16, lambda r: Attention(*(r(0, 2, 5, 32) for _ in range(3)))),
    "patch_embed-14": (F16, lambda r: patch_embed(r, 3, 70, 98, 14, 72, norm=True, dtype=F32)),
    "patch_embed-16": (BF16, lambda r: patch_embed(r, 2, 96, 96, 16, 64, class_token=False, bias=True)),
    "patch_embed-ragged": (F16, lambda r: patch_embed(r, 2, 51, 67, 8, 40, bias=True)),
    "patch_embed-channels-last": (
        F16,
        lambda r: PatchEmbed(r(2, 32, 32, 3).permute(0, 3, 1, 2), r.weight(96, 3, 4, 4), r(96)),
    ),
    "patch_embed-padded": (
        F16,
        lambda r: PatchEmbed(r(2, 3, 30, 33), r.weight(96, 3, 4, 4), r(96), pad=True),
    ),
    "patch_embed-empty": (F16, lambda r: patch_embed(r, 0, 32, 32, 16, 16)),
    "layer_norm-residual": (BF16, lambda r: LayerNorm(r(70, 96), *r.norm(96), 1e-5, r(70, 96))),
    "patch_merge-odd": (F16, lambda r: PatchMerge(r(3, 9 * 11, 24), 9, 11, *r.norm(96), 1e-5)),
    "patch_merge-no-norm": (BF16, lambda r: PatchMerge(r(2, 6, 7, 48)[..., 8:], 6, 7)),
    "patch_merge-empty": (F16, lambda r: PatchMerge(r(0, 16, 8), 4, 4)),
    "mlp-96": (F16, lambda r: mlp(r, 200, 96, 384)),
    "mlp-after-attention": (F16, lambda r: after_attention(r, mlp(r, 200, 96, 136))),
    "mlp-ragged": (BF16, lambda r: mlp(r, 67, 48, 72, "quick_gelu", next_norm=False)),
    "mlp-bare": (
        F16,
        lambda r: Mlp(r(16, 2, 40).permute(1, 2, 0), r.weight(8, 16), None, "relu", r.weight(16, 8)),
    ),
    "mlp-empty": (F16, lambda r: mlp(r, 0, 32, 64)),
    "window_attention-plain": (F16, lambda r: window_attention(r, 2, 14, 7, 7, (0, 0))),
    "window_attention-padded": (BF16, lambda r: window_attention(r, 2, 16, 10, 7, (3, 3), key_padding=r(96))),
    "window_attention-one-window": (F16, lambda r: window_attention(r, 9, 3, 3, 4, (2, 1), heads=2, size=8)),
    "window_attention-weak-mask": (F16, lambda r: window_attention(r, 1, 14, 14, 7, (3, 0), mask_value=-2.0)),
    "window_attention-cosine": (
        F16,
        lambda r: window_attention(
            r, 1, 17, 16, 8, (4, 4), cosine=True, scale=1.0, head_scales=r(3, mean=8.0)
        ),
    ),
    "window_attention-empty": (
        F16,
        lambda r: WindowAttention(
            *(r(0, 4, 8) for _ in range(3)), r(9, 1), r(16).long() * 0, 2, 2, 2, (0, 0)
        ),
    ),
    "self_attention-plain": (F16, lambda r: self_attention(r, 7, 50, 2, 72, scale=0.2)),
    "self_attention-padded": (
        BF16,
        lambda r: self_attention(r, 6, 77, 2, 136, causal=True, key_mask=r.key_mask(6, 77, torch.int64)),
    ),
    "self_attention-packed": (F16, lambda r: self_attention(r, 2, 90, 3, 40, size=32, packed=True)),
    "self_attention-empty": (F16, lambda r: self_attention(r, 0, 16, 1, 8)),
    "window_self_attention-padded": (F16, lambda r: window_self_attention(r, 2, 16, 10, 7, (3, 3))),
    "window_self_attention-cosine": (
        BF16,
        lambda r: window_self_attention(
            r, 1, 17, 16, 8, (4, 4), 2, 192, True, cosine=True, scale=1.0, head_scales=r(2, mean=8.0)
        ),
    ),
    "window_self_attention-small-window": (
        F16,
        lambda r: window_self_attention(r, 2, 9, 9, 4, (2, 2), depth=40),
    ),
    "window_self_attention-empty": (F16, lambda r: window_self_attention(r, 0, 7, 7, 7, (0, 0))),
    "layer_norm-rms": (BF16, lambda r: LayerNorm(r(70, 72, mean=1.0), r(72), None, 1e-6, None, False)),
    "attention-clipped": (
        BF16,
        lambda r: attention(r, 2, 2, 60, 60, 72, lower=r(scale=0, mean=-0.3), upper=r(scale=0, mean=0.2)),
    ),
    "gated_linear-gelu": (F16, lambda r: gated_linear(r, 70, 104, 72, "gelu")),
    "gated_linear-clipped": (BF16, lambda r: gated_linear(r, 130, 200, 64, "silu", clipped=True)),
    "gated_linear-two-inputs": (BF16, lambda r: gated_linear(r, 77, 136, 200, one_input=False, clipped=True)),
    "gated_linear-empty": (F16, lambda r: gated_linear(r, 0, 8, 8)),
    "qkv_heads-64": (BF16, lambda r: qkv_heads(r, (2, 63), 3, 64, 192)),
    "qkv_heads-72": (F16, lambda r: qkv_heads(r, (70,), 2, 72, 40, clipped=False)),
    "qkv_heads-empty": (BF16, lambda r: qkv_heads(r, (0, 4), 1, 64, 8)),
    "sandwich_norm-copies": (BF16, lambda r: sandwich_norm(r, 70, 768, 3)),
    "sandwich_norm-plain": (F16, lambda r: sandwich_norm(r, 70, 200, 0)),
    "sandwich_norm-one-norm": (BF16, lambda r: SandwichNorm(r(70, 768), [], r.bounds(2))),
    "sandwich_norm-empty": (F16, lambda r: sandwich_norm(r, 0, 200, 1)),
    "geglu-fp16": (F16, lambda r: Geglu(r(3, 23, 400, scale=2.0))),
    "geglu-ragged": (BF16, lambda r: Geglu(r(106, 70).T, "none")),
    "geglu-fp32": (F32, lambda r: Geglu(r(67, 128, scale=2.0))),
    "geglu-empty": (F32, lambda r: Geglu(r(3, 0))),
    "pool_tokens-ragged": (
        BF16,
        lambda r: PoolTokens(
            r(3, 700, 264), torch.randint(37, (3, 700), device=r.device), 40, 0.1, r(3, 700) > 1
        ),
    ),
    "pool_tokens-empty": (F16, lambda r: PoolTokens(r(0, 9, 8), r(0, 9).long(), 1)),
    "linear_norm-autocast": (F16, lambda r: under_autocast(r, 65, 200, 72)),
    "layer_norm-narrowed": (F32, lambda r: LayerNorm(r(70, 200), *r.norm(200), dtype=BF16)),
    "layer_norm-widened": (
        F32,
        lambda r: LayerNorm(r(70, 96, dtype=F16), *r.norm(96), 1e-5, r(70, 96), dtype=F32),
    ),
    "patch_merge-autocast": (F32, lambda r: PatchMerge(r(3, 9 * 11, 24), 9, 11, *r.norm(96), 1e-5, F16)),
    "cast-ragged": (F32, lambda r: Cast([r(0), r(70, 33), r(24, 100).T, r.unaligned(9), r(4100)], F16)),
    "cast-empty": (F32, lambda r: Cast([r(0, 3)], BF16)),
    "quick_gelu-fp16": (F16, lambda r: QuickGelu(r(65, 333, scale=3.0))),
    "quick_gelu-strided": (BF16, lambda r: QuickGelu(r(101, 64, scale=3.0).T)),
    "quick_gelu-fp32": (F32, lambda r: QuickGelu(r(67, 129, scale=3.0))),
    "quick_gelu-empty": (F32, lambda r: QuickGelu(r(0, 3))),
    "masked_softmax-fp16": (F16, lambda r: MaskedSoftmax(r(2, 3, 20, 77, scale=9.0), r(2, 1, 20, 77), 0.125)),
    "masked_softmax-long": (BF16, lambda r: MaskedSoftmax(r(701, 70).T, r(701, dtype=F32), 2.0)),
    "masked_softmax-fp32": (F32, lambda r: MaskedSoftmax(r(2, 2, 3, 9, 50), r(2, 1, 3, 1, 50), 0.7)),
    "masked_softmax-no-mask": (F32, lambda r: MaskedSoftmax(r(64, 5))),
    "masked_softmax-empty": (F16, lambda r: MaskedSoftmax(r(0, 4, 4), r(4, 4))),
}

SMALL_FP8 = {
    "quantise-plain": (F16, lambda r: Quantise(r(3, 23, 2, 208)[:, :, 0])),
    "quantise-norm": (BF16, lambda r: Quantise(r(70, 768, mean=3.0), *r.norm(768), 1e-5)),
    "quantise-rms": (F32, lambda r: Quantise(r(70, 48), r.norm(48)[0], None, 1e-6, False)),
    "quantise-empty": (F16, lambda r: Quantise(r(0, 16))),
    "linear-fp8": (F16, lambda r: in_fp8(linear(r, (2, 67), 136, 208, "gelu", residual=True))),
    "linear-fp8-blocks": (BF16, lambda r: in_fp8_blocks(linear(r, 77, 200, 400, residual=True))),
    "linear-fp8-heads": (F16, lambda r: in_fp8_heads(linear(r, 77, 200, 320, residual=True))),
    "attention_quantise-padded": (
        F16,
        lambda r: quantising(
            attention(r, 4, 3, 77, 77, 64, causal=True, key_mask=r.key_mask(4, 77), empty_rows="mean")
        ),
    ),
    "attention_quantise-clipped": (
        BF16,
        lambda r: quantising(
            attention(r, 2, 2, 60, 200, 128, lower=r(scale=0, mean=-0.3), upper=r(scale=0, mean=0.2))
        ),
    ),
    "attention_quantise-empty": (F16, lambda r: quantising(Attention(*(r(0, 2, 5, 64) for _ in range(3))))),
    "self_attention_quantise-fp8": (
        F16,
        lambda r: quantising(in_fp8(self_attention(r, 6, 77, 2, 144, causal=True))),
    ),
    "self_attention_quantise-empty": (F16, lambda r: quantising(self_attention(r, 0, 16, 1, 8))),
    "parallel_linear-fp8": (F16, lambda r: in_fp8(parallel_linear(r, 67, 104, 144))),
    "self_attention-fp8": (F16, lambda r: in_fp8(self_attention(r, 6, 77, 2, 144, causal=True))),
    "gated_linear-fp8": (BF16, lambda r: in_fp8(gated_linear(r, 70, 104, 144, clipped=True))),
    "qkv_heads-fp8": (BF16, lambda r: in_fp8(qkv_heads(r, (70,), 3, 72, 48, clipped=False))),
    "linear_quantise-from-16-bits": (F16, lambda r: linear_quantise(r, 70, 144, 72, "relu")),
    "linear_quantise-fp8": (F16, lambda r: in_fp8(linear_quantise(r, 150, 272, 144, "quick_gelu"))),
    "linear_quantise-gated": (BF16, lambda r: in_fp8(linear_quantise(r, 150, 272, 144, "gelu_tanh", 2))),
    "linear_quantise-empty": (F16, lambda r: in_fp8(linear_quantise(r, 0, 16, 16, "none"))),
}

LARGE_FP8 = {
    "quantise-many-rows": (F16, lambda r: Quantise(r(5003, 1152), *r.norm(1152), 1e-5)),
    "quantise-widest": (BF16, lambda r: Quantise(r(1501, 16384))),
    "linear-fp8-many-rows": (F16, lambda r: in_fp8(linear(r, 9001, 1024, 1024, residual=True))),
    "linear-fp8-deep": (BF16, lambda r: in_fp8_blocks(linear(r, 9001, 1152, 4304, residual=True))),
    "linear-fp8-wide-residual": (
        BF16,
        lambda r: in_fp8_blocks(Linear(r(7001, 3072), r.weight(768, 3072), residual=r(7001, 768, dtype=F32))),
    ),
    "linear-fp8-many-heads": (F16, lambda r: in_fp8_heads(linear(r, 9001, 1024, 1024, residual=True))),
    "attention_quantise-whole-heads": (F16, lambda r: quantising(attention(r, 23, 16, 257, 257, 64))),
    "self_attention_quantise-many": (
        F16,
        lambda r: quantising(
            in_fp8(self_attention(r, 65, 77, 12, 768, causal=True, key_mask=r.key_mask(65, 77, torch.int64)))
        ),
    ),
    "self_attention_quantise-two-teams": (
        F16,
        lambda r: quantising(in_fp8(self_attention(r, 83, 50, 12, 768))),
    ),
    "self_attention_quantise-from-16-bits": (BF16, lambda r: quantising(self_attention(r, 391, 13, 12, 768))),
    "parallel_linear-fp8-many-rows": (F16, lambda r: in_fp8(parallel_linear(r, 6007, 1152, 1152))),
    "self_attention-fp8-many": (
        F16,
        lambda r: in_fp8(
            self_attention(r, 65, 77, 12, 768, causal=True, key_mask=r.key_mask(65, 77, torch.int64))
        ),
    ),
    "self_attention-fp8-two-teams": (F16, lambda r: in_fp8(self_attention(r, 83, 50, 12, 768))),
    "qkv_heads-fp8-many-rows": (BF16, lambda r: in_fp8(qkv_heads(r, (2, 2520), 12, 64, 768, clipped=False))),
    "linear_quantise-many-rows": (F16, lambda r: in_fp8(linear_quantise(r, 5003, 4096, 1024, "gelu"))),
    "linear_quantise-many-gated": (BF16, lambda r: in_fp8(linear_quantise(r, 5003, 4304, 1152, "silu", 2))),
}

# opcheck compares dead rows too, so these have none.
SMALL_PACKED = {
    "linear_norm-all-live": (F16, lambda r: counted(linear_norm(r, 65, 200, 72), 65)),
    "attention-all-live": (F16, lambda r: packed_attention(r, [9, 9], 9, 2, 64, causal=True)),
}

LARGE_PACKED = {
    "linear-counted": (F16, lambda r: counted(linear(r, 9001, 3072, 768, "quick_gelu"), 1900)),
    "linear-none-live": (F16, lambda r: counted(linear(r, 3000, 768, 768), 0)),
    "linear_norm-counted": (F16, lambda r: counted(linear_norm(r, 9001, 768, 3072), 2049)),
    "parallel_linear-counted": (F16, lambda r: counted(parallel_linear(r, 6007, 768, 768), 1)),
    "qkv_heads-counted": (BF16, lambda r: counted(qkv_heads(r, (2, 2520), 16, 72, 1152), 4700)),
    "sandwich_norm-counted": (BF16, lambda r: counted(sandwich_norm(r, 5040, 1152, 2), 4701)),
    "quantise-counted": (F16, lambda r: counted(Quantise(r(5003, 768), *r.norm(768), 1e-5), 999)),
    "attention-packed": (
        F16,
        lambda r: packed_attention(r, [77, 1, 0, 64, 65, 8] * 40, 77, 12, 64, causal=True),
    ),
    "attention-packed-long": (
        BF16,
        lambda r: packed_attention(
            r, [700, 0, 257, 3], 700, 16, 72, key_mask=r.key_mask(4, 700), empty_rows="mean"
        ),
    ),
    "attention_quantise-packed": (
        F16,
        lambda r: quantising(packed_attention(r, [77, 1, 0, 64, 65, 8] * 40, 77, 12, 64, causal=True)),
    ),
    "linear-fp8-counted": (
        F16,
        lambda r: counted(in_fp8_heads(linear(r, 9001, 768, 768, residual=True)), 1900),
    ),
    "attention-packed-bias": (F16, lambda r: packed_attention(r, [5, 77, 30], 77, 2, 64, bias=r(77, 77))),
}

LARGE = {
    "linear-ragged": (F16, lambda r: linear(r, 5003, 4304, 1152, "gelu_tanh")),
    "linear-deep": (BF16, lambda r: linear(r, 9001, 1152, 4304, residual=True)),
    "linear-deep-few-rows": (F16, lambda r: linear(r, 50, 768, 8200, residual=True)),
    "linear-narrow": (F16, lambda r: linear(r, 100_003, 96, 48)),
    "linear_norm-few-rows": (F16, lambda r: linear_norm(r, 257, 1024, 4096)),
    "linear_norm-many-rows": (BF16, lambda r: linear_norm(r, 7001, 768, 768, mean=20.0)),
    "linear_norm-gain-many-rows": (F16, lambda r: with_gain(r, linear_norm(r, 9001, 384, 1536))),
    "linear_norm-autocast-gain": (F16, lambda r: with_gain(r, under_autocast(r, 7001, 768, 768))),
    "parallel_linear-many-rows": (F16, lambda r: parallel_linear(r, 6007, 1152, 1152)),
    **{
        f"layer_norm-{width}": (F16, lambda r, width=width: LayerNorm(r(1501, width), *r.norm(width)))
        for width in (96, 1152, 4304, 16384)
    },
    **{
        f"attention-size-{size}": (BF16, lambda r, size=size: attention(r, 9, 8, 321, 321, size))
        for size in range(32, 129, 8)
    },
    "attention-many-heads": (F16, lambda r: attention(r, 70, 12, 50, 50, 64)),
    "attention-whole-heads": (F16, lambda r: attention(r, 23, 16, 257, 257, 64)),
    "attention-many-padded": (
        F16,
        lambda r: attention(r, 67, 12, 77, 77, 64, causal=True, key_mask=r.key_mask(67, 77, torch.int64)),
    ),
    "attention-long-padded": (
        BF16,
        lambda r: attention(r, 4, 4, 2520, 2520, 72, key_mask=r.key_mask(4, 2520)),
    ),
    **{
        f"self_attention-{length}-many": (
            F16,
            lambda r, n=length: self_attention(r, 5080 // n, n, 12, 768, packed=n == 64),
        )
        for length in (13, 32, 50, 64, 77)
    },
    "self_attention-many-padded": (
        F16,
        lambda r: self_attention(
            r, 65, 77, 12, 768, causal=True, key_mask=r.key_mask(65, 77, torch.int64), empty_rows="mean"
        ),
    ),
    "window_self_attention-many": (F16, lambda r: window_self_attention(r, 40, 61, 55, 7, (3, 3))),
    "window_self_attention-wide": (
        F16,
        lambda r: window_self_attention(r, 40, 28, 28, 7, (0, 0), 6, 192, True),
    ),
    "attention-long-causal": (F16, lambda r: attention(r, 3, 7, 1501, 1501, 64, causal=True)),
    **{
        f"mlp-{width}-many-rows": (F16, lambda r, width=width: mlp(r, 60_001, width, 4 * width))
        for width in (96, 128, 192, 256)
    },
    **{
        f"window_attention-{window}": (
            F16,
            lambda r, w=window: window_attention(r, 9, 61, 83, w, (w // 2, w // 2), heads=4),
        )
        for window in (5, 7, 8, 10, 12, 16, 24)
    },
    **{
        f"mlp-{width}-after-attention": (
            F16,
            lambda r, width=width: after_attention(r, mlp(r, 60_001, width, 4 * width)),
        )
        for width in (128, 256)
    },
    "mlp-ragged-many-rows": (BF16, lambda r: mlp(r, 4001, 48, 72, "quick_gelu", next_norm=False)),
    "window_attention-wide-head": (BF16, lambda r: window_attention(r, 3, 20, 20, 9, (4, 4), size=64)),
    "window_attention-mask-outweighed": (
        F16,
        lambda r: window_attention(r, 4, 14, 14, 7, (3, 3), spread=60.0),
    ),
    "window_attention-many-windows": (F16, lambda r: window_attention(r, 1030, 56, 56, 7, (3, 3), heads=1)),
    "patch_merge-many-rows": (F16, lambda r: PatchMerge(r(9, 63 * 83, 96), 63, 83, *r.norm(384), 1e-5)),
    "gated_linear-many-rows": (BF16, lambda r: gated_linear(r, 5003, 4304, 1152)),
    "gated_linear-many-clipped": (
        BF16,
        lambda r: gated_linear(r, 2520, 3072, 768, one_input=False, clipped=True),
    ),
    "qkv_heads-many-rows": (BF16, lambda r: qkv_heads(r, (2, 2520), 16, 72, 1152)),
    "qkv_heads-one-segment": (F16, lambda r: qkv_heads(r, (3001,), 5, 80, 256, segments=1)),
    "sandwich_norm-many-rows": (BF16, lambda r: sandwich_norm(r, 5040, 1152, 2)),
    "patch_embed-few-rows": (F16, lambda r: patch_embed(r, 1, 224, 224, 32, 768, norm=True)),
    "patch_embed-many-rows": (F16, lambda r: patch_embed(r, 21, 224, 224, 14, 1024, norm=True)),
    "linear_norm-autocast-few-rows": (BF16, lambda r: under_autocast(r, 197, 768, 3072)),
    "linear_norm-autocast-many-rows": (F16, lambda r: under_autocast(r, 7001, 768, 768)),
    "cast-many": (F32, lambda r: Cast([r(37 * count + 64) for count in range(300)], BF16)),
}

_NOT_IN_FP32 = (
    "empty|autocast|fp16|window_attention-24|many-windows|mlp-(128|192|256)|size-(40|56|88|112|120)"
    "|self_attention.*(many|wide|cosine)"
)
IN_FP32 = {
    f"{name}-in-fp32": (F32, make)
    for name, (dtype, make) in (SMALL | LARGE).items()
    if dtype != F32 and not re.search(_NOT_IN_FP32, name)
}

SMALL |= SMALL_FP8 | SMALL_PACKED
ALL = SMALL | LARGE | IN_FP32 | LARGE_FP8 | LARGE_PACKED


def sample(name, device):
    dtype, make = ALL[name]
    return make(Random(device, dtype))
