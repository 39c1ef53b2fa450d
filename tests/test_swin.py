import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import (
    check,
    compiled,
    images,
    prepare,
    profiled_kernels,
    rewritten,
    swin,
    window_attentions,
    window_kernels,
)
from torch import nn

import encfuse
from encfuse.testing import assert_same_answer

BLOCKS = 4
VARIANTS = {
    "sdpa": ("SwinModel", {"attention": "sdpa"}),
    "eager-classifier": (
        "SwinForImageClassification",
        {"attention": "eager", "qkv_bias": False, "num_labels": 16},
    ),
    "backbone": ("SwinBackbone", {"out_indices": [1, 2], "window_size": 12}),
    "donut": ("DonutSwinModel", {"window_size": 10}),
    "v2": ("Swinv2Model", {"window_size": 8}),
    "maskformer": ("MaskFormerSwinModel", {}),
}
gpu = pytest.mark.gpu


def build(variant, device="cpu", **overrides):
    name, settings = VARIANTS[variant]
    # In fp16, Swinv2 itself divides a padded key's zero length by zero.
    # Some releases of MaskFormer build their mask in fp32, and run in no other dtype.
    dtype = {"v2": torch.bfloat16, "maskformer": torch.float32}.get(variant, torch.float16)
    return swin(name, device, dtype, **settings | overrides)


def pixels(model, batch, size):
    return {name: x.to(model.dtype) for name, x in images(batch, model.device, size).items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_block_is_matched_and_gives_the_same_answer(variant):
    model = build(variant)
    inputs = pixels(model, 2, (98, 125))
    report = encfuse.explain(model, **inputs)
    fused = BLOCKS * (variant in ("sdpa", "eager-classifier", "v2"))  # 16 bits, and a window of 7 or 8
    assert report.ops["window_self_attention"] == fused
    assert report.ops["window_attention"] == report.ops["parallel_linear"] == BLOCKS - fused
    assert report.ops["patch_embed"] == report.ops["patch_merge"] == 1
    assert report.ops["mlp"] == (0 if variant == "v2" else BLOCKS)
    assert not {"roll", "pad", "masked_fill", "arange"} & {left.operator for left in report.unfused}
    assert not report.not_replayed
    check(rewritten(model), model, **inputs)


def test_coverage_of_swin_t():
    model = transformers.SwinModel(transformers.SwinConfig()).eval().half()
    assert encfuse.explain(model, **pixels(model, 1, (224, 224))).coverage >= 0.99


@pytest.mark.parametrize("variant", ["sdpa", "donut"])
def test_symbolic_batch(variant):
    model = build(variant, depths=[2, 1])
    fast = rewritten(model)
    first = pixels(model, 3, (90, 90))
    torch._dynamo.mark_dynamic(first["pixel_values"], 0)
    check(fast, model, **first)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(fast, model, **pixels(model, 5, (90, 90)))
    assert window_attentions(fast.ops) == fast.ops["mlp"] == 3


def test_symbolic_image_size_is_fixed_with_a_warning():
    model = build("sdpa", depths=[2], num_heads=[2])
    fast, inputs = rewritten(model), pixels(model, 2, (60, 80))
    for dim in (2, 3):
        torch._dynamo.maybe_mark_dynamic(inputs["pixel_values"], dim)
    with pytest.warns(UserWarning, match="dynamic=False"):
        check(fast, model, **inputs)
    assert window_attentions(fast.ops) == fast.ops["mlp"] == 2 and fast.ops["patch_embed"] == 1


class PackedBlock(nn.Module):
    """Another spelling: one QKV projection, a scaled query, and a mask that is filled in place."""

    def __init__(self, unshift=2, mask_shift=2, transposed_bias=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.table = nn.Parameter(torch.zeros(49, 2))
        self.register_buffer("index", torch.randint(49, (16, 16)))
        self.unshift, self.mask_shift, self.transposed_bias = unshift, mask_shift, transposed_bias

    @staticmethod
    def cut(x):
        return (
            x.unflatten(2, (-1, 4))
            .unflatten(1, (-1, 4))
            .permute(0, 1, 3, 2, 4, 5)
            .reshape(-1, 16, x.shape[-1])
        )

    def forward(self, x):
        windows = self.cut(torch.roll(F.pad(x, (0, 0, 0, 1, 0, 2)), (-2, -2), (1, 2)))
        q, k, v = self.qkv(windows).reshape(-1, 16, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)
        bias = self.table[self.index].permute((2, 1, 0) if self.transposed_bias else (2, 0, 1))
        regions = torch.zeros(1, 8, 12, 1, dtype=x.dtype, device=x.device)
        regions[:, -self.mask_shift :] = 1
        regions[:, :, -self.mask_shift :] += 2
        regions = self.cut(regions)
        mask = (regions != regions.transpose(1, 2)).to(x.dtype) * -50
        scores = ((q * 0.25) @ k.transpose(-2, -1) + bias).view(-1, 6, 2, 16, 16) + mask[:, None]
        attended = self.out((scores.view(-1, 2, 16, 16).softmax(-1) @ v).transpose(1, 2).reshape(-1, 16, 32))
        image = attended.view(-1, 2, 3, 4, 4, 32).transpose(2, 3).reshape(-1, 8, 12, 32)
        return x + image.roll((self.unshift, self.unshift), (1, 2))[:, :6, :11]


@pytest.mark.parametrize(
    "near_miss", [{}, {"unshift": 1}, {"mask_shift": 1}, {"transposed_bias": True}], ids=str
)
def test_packed_projection_and_near_misses(near_miss):
    block = prepare(PackedBlock(**near_miss))
    fast = rewritten(block)
    check(fast, block, torch.randn(2, 6, 11, 32).half())
    assert fast.ops["window_attention"] == (not near_miss)


@gpu
@pytest.mark.parametrize(
    ("variant", "size"),
    [
        *((name, (250, 330)) for name in VARIANTS),
        ("sdpa", (112, 112)),
        ("sdpa", (56, 56)),
        ("sdpa", (56, 140)),
        ("backbone", (20, 40)),
    ],
)
def test_same_answer(variant, size, launched):
    model = build(variant, "cuda")
    check(compiled(model), model, **pixels(model, 3, size))
    assert window_kernels(kernel.name for kernel in launched) >= BLOCKS


@gpu
def test_always_partition(launched):
    model = build("sdpa", "cuda")
    inputs = pixels(model, 2, (20, 44))

    def call(m):
        embedded, size = m.embeddings(inputs["pixel_values"].to(m.dtype))
        return m.encoder(embedded, size, always_partition=True).last_hidden_state

    assert_same_answer(compiled(call)(model), call(model), call(copy.deepcopy(model).float()))
    assert window_kernels(kernel.name for kernel in launched) == BLOCKS


@gpu
def test_scores_that_outweigh_the_mask():
    model = build("sdpa", "cuda")
    for name, parameter in model.named_parameters():
        if "table" in name:
            parameter *= 100
    check(compiled(model), model, **pixels(model, 3, (112, 112)))


@gpu
@pytest.mark.parametrize("extra", ["output_hidden_states", "output_attentions"])
def test_same_answer_with_inner_values(extra):
    model = build("sdpa", "cuda", attention="eager")
    check(compiled(model), model, **pixels(model, 2, (100, 112)), **{extra: True})


@gpu
def test_only_our_kernels_run_inside_the_layers():
    model = build("sdpa", "cuda")
    fast, inputs = compiled(model), pixels(model, 2, (250, 330))
    for _ in range(3):
        fast(**inputs)
    others = [
        name
        for name in profiled_kernels(lambda: fast(**inputs))
        if not name.startswith(("encfuse", "Memcpy"))
    ]
    assert all("mean" in name for name in others), others
