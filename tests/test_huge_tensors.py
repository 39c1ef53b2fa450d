"""Tensors past 2**31 elements, where an offset of 32 bits would wrap."""

import copy
import functools

import builders
import pytest
import references
import torch
from models import compiled, images
from serving import assert_way, encoder
from torch.utils._pytree import tree_map_only

import encfuse
from encfuse.ops.attention import Attention
from encfuse.ops.cast import Cast
from encfuse.ops.geglu import Geglu
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.masked_softmax import MaskedSoftmax
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.ops.patch_merge import PatchMerge
from encfuse.ops.pool_tokens import PoolTokens
from encfuse.ops.quantise import Quantise
from encfuse.ops.quick_gelu import QuickGelu
from encfuse.ops.sandwich_norm import SandwichNorm
from encfuse.passes.nodes import tensors_in
from encfuse.testing import ERROR_RATIO, assert_same_answer, worst_row_error

gpu = pytest.mark.gpu

BATCH = 67  # no other size below is the same, and no power of two is a multiple of it
CALLS = {
    "linear": lambda r: builders.linear(r, BATCH, 768, 768, residual=True),
    "linear_norm": lambda r: builders.linear_norm(r, BATCH, 768, 64),
    "parallel_linear": lambda r: builders.parallel_linear(r, BATCH, 1152, 64, count=2),
    "gated_linear": lambda r: builders.gated_linear(r, BATCH, 1152, 64),
    "qkv_heads": lambda r: builders.qkv_heads(r, (BATCH,), 16, 72, 64, clipped=False),
    "mlp": lambda r: builders.mlp(r, BATCH, 96, 64, next_norm=False),
    "layer_norm": lambda r: LayerNorm(r(BATCH, 1152)),
    "sandwich_norm": lambda r: SandwichNorm(r(BATCH, 1152), [], r.bounds(1)),
    "attention": lambda r: Attention(*3 * [r(BATCH, 12, 50, 64)]),
    "window_attention": lambda r: builders.window_attention(r, BATCH, 14, 14, 7, (3, 3)),
    "self_attention": lambda r: builders.self_attention(r, BATCH, 50, 12, 64),
    "window_self_attention": lambda r: builders.window_self_attention(r, BATCH, 14, 14, 7, (3, 3)),
    "patch_embed": lambda r: PatchEmbed(r(BATCH, 3, 56, 56), r.weight(96, 3, 4, 4)),
    "patch_merge": lambda r: PatchMerge(r(BATCH, 6, 6, 96), 6, 6, *r.norm(384), 1e-5),
    "pool_tokens": lambda r: PoolTokens(r(BATCH, 20, 264), (r(BATCH, 20) > 0).long(), 2),
    "masked_softmax": lambda r: MaskedSoftmax(r(BATCH, 3, 20, 77), r(BATCH, 1, 1, 77)),
    "cast": lambda r: Cast([r(BATCH, 333, dtype=torch.float32)], r.dtype),
    "quick_gelu": lambda r: QuickGelu(r(BATCH, 333)),
    "geglu": lambda r: Geglu(r(BATCH, 400)),
    "quantise": lambda r: Quantise(r(BATCH, 1152)),
    "linear_quantise": lambda r: builders.linear_quantise(r, BATCH, 1152, 64, "relu"),
    "attention_quantise": lambda r: builders.quantising(CALLS["attention"](r)),
    "self_attention_quantise": lambda r: builders.quantising(CALLS["self_attention"](r)),
}


def repeated_past_two_billion(call):
    """The call's arguments, with its batch repeated until the largest tensor has over 2**31 elements."""
    batched = [x for x in (*call.tensors(), *tensors_in(call.allocate())) if x.shape[:1] == (BATCH,)]
    times = 2**31 // max(x.numel() for x in batched) + 2
    grow = functools.cache(lambda x: x.repeat(times, *[1] * (x.dim() - 1)) if x.shape[:1] == (BATCH,) else x)
    return tree_map_only(torch.Tensor, grow, builders.arguments(call))


def test_every_op_has_a_call():
    assert {make(builders.Random("meta", torch.float16)).name for make in CALLS.values()} == set(
        encfuse.ops.__all__
    )


@gpu
def test_every_op_past_two_billion_elements(launched):
    """One test for all, so that only one op at a time takes its 20 GB."""
    for name, make in CALLS.items():
        call = make(builders.Random("cuda", torch.float16))
        launched.clear()
        outputs = tensors_in(call.overload(*repeated_past_two_billion(call)))
        ends = [[x[end].clone() for x in outputs] for end in (slice(BATCH), slice(-BATCH, None))]
        del outputs
        torch.cuda.empty_cache()
        assert launched, name
        exact = references.exact_result(call)
        results = (references.defined_values(call, x) for x in (*ends, call.reference(), exact))
        for *both, plain, wide in zip(*results, strict=True):
            allowed = ERROR_RATIO * worst_row_error(plain, wide) + references.fp8_allowance(call)
            assert max(worst_row_error(x, wide) for x in both) <= allowed, name


@gpu
def test_batch_past_two_billion_elements():
    model, few = encoder("clip-vision", "cuda"), images(7, "cuda")["pixel_values"].half()
    pixels = few.repeat(2**31 // few.numel() + 2, 1, 1, 1)
    eager, wide = model(few)[0], copy.deepcopy(model).float()(few.float())[0]
    fast = compiled(model)
    ours = fast(pixels)[0]
    for part in (ours[:7], ours[-7:]):
        assert_same_answer(part, eager, wide)
    del ours, part
    assert_way("direct", fast, pixels)
    del pixels
    torch.cuda.empty_cache()
