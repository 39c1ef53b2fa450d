"""fp32 models, by themselves and under autocast."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from models import (
    build,
    check,
    compiled,
    gemma,
    images,
    left_in_layers,
    prepare,
    rewritten,
    swin,
    text,
    wide_answer,
)
from torch import nn
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.utils._pytree import tree_map_only

import encfuse
from encfuse.ops.casting import Casting, allocate_copies
from encfuse.testing import assert_same_answer, gemma_patches

FP32 = {"dtype": torch.float32}
ONE_LAYER = FP32 | {"num_hidden_layers": 1}
ONE_STAGE = FP32 | {"depths": [2], "num_heads": [2]}
CLIPPED = {"use_clipped_linears": True}
gpu = pytest.mark.gpu


def patches():
    return gemma_patches([(6, 9), (3, 12)], 63)


def pixels():
    return images(2, size=(66, 80))


# The model, its inputs, and the ops that it needs in any dtype.
LAYER = {"parallel_linear": 1, "attention": 1}
BLOCKS = {"parallel_linear": 2, "window_attention": 2, "patch_embed": 1}
GEMMA = {"qkv_heads": 1, "attention": 1, "gated_linear": 1, "pool_tokens": 1}
MODELS = {
    "clip-text": (lambda: build("CLIPTextModel", attention="eager", **ONE_LAYER), text, LAYER),
    "siglip": (lambda: build("SiglipVisionModel", **ONE_LAYER), images, {"attention": 2, "patch_embed": 1}),
    "swin": (
        lambda: swin("SwinModel", depths=[2, 1], **FP32),
        pixels,
        {"window_attention": 3, "patch_merge": 1},
    ),
    "maskformer": (lambda: swin("MaskFormerSwinModel", **ONE_STAGE), pixels, BLOCKS),
    "gemma": (lambda: gemma(**ONE_LAYER), patches, GEMMA),
    "gemma-clipped": (lambda: gemma(attention="eager", **ONE_LAYER, **CLIPPED), patches, GEMMA),
}
# `sandwich_norm`, which would take these, keeps to one dtype.
LEFT_UNDER_AUTOCAST = {"gemma-clipped": {"clamp": 7}}


def make(name, device="cpu"):
    model, inputs, _ = MODELS[name]
    return model().to(device), {key: x.to(device) for key, x in inputs().items()}


def assert_matched(name, report, autocast):
    ops = MODELS[name][2] | {"cast": int(autocast)}
    made = report.ops + Counter(
        dict.fromkeys(BLOCKS.keys() - {"patch_embed"}, report.ops["window_self_attention"])
    )
    assert {op: made[op] for op in ops} == ops
    assert left_in_layers(report) == (LEFT_UNDER_AUTOCAST.get(name, {}) if autocast else {})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_matched_and_gives_the_same_answer(name, autocast):
    model, inputs = make(name)
    fast = rewritten(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        check(fast, model, **inputs)
        assert_matched(name, fast.report(), autocast)


@pytest.fixture
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_matched_under_cudas_autocast(name, cuda_autocast):
    """It differs from the CPU's: norms and softmax return fp32."""
    model, inputs = make(name)
    with FakeTensorMode():

        def fake(x):
            return torch.empty(x.shape, dtype=x.dtype, device="cuda")

        for module in model.modules():
            for tensors, wrap in ((module._parameters, nn.Parameter), (module._buffers, lambda x: x)):
                tensors.update({key: wrap(fake(x)) for key, x in tensors.items() if x is not None})
        fast = rewritten(model)
        with contextlib.suppress(DynamicOutputShapeException):  # Gemma ends by dropping its padding
            fast(**tree_map_only(torch.Tensor, fake, inputs))
        assert_matched(name, fast.report(), autocast=True)


class Block(nn.Module):
    """Turns autocast on for one product, and off for the next."""

    def __init__(self, norm_is_returned=False):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.norm_is_returned = norm_is_returned

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            normed = self.norm(x)
            hidden = x + self.first(F.pad(normed.transpose(0, 1), (0, 0, 0, 0, 0, 0)).transpose(0, 1))
            gram = torch.einsum("bid,bjd->bij", hidden, x @ self.first.weight)
            with torch.autocast(x.device.type, enabled=False):
                return self.second(hidden), gram, *[normed] * self.norm_is_returned


@pytest.mark.parametrize("norm_is_returned", [False, True])
def test_regions_inside_the_graph(norm_is_returned):
    model, x = prepare(Block(norm_is_returned), **FP32), torch.randn(4, 20, 64)
    fast = rewritten(model)
    check(fast, model, x)
    calls = [call for call in encfuse.analysis.op_calls(fast.graphs[0]) if call.name != "cast"]
    assert [call.allocate().dtype for call in calls if call.name == "layer_norm"] == [
        torch.float32 if norm_is_returned else torch.bfloat16
    ]
    assert [call.weight.dtype for call in calls if call.name == "linear"] == [torch.bfloat16, torch.float32]
    assert 0.5 < fast.report().coverage < 1


def test_mixed_operands_are_still_refused_without_autocast():
    with pytest.raises(RuntimeError, match=r"type|dtype"):
        rewritten(lambda x, w: F.conv2d(x, w, stride=8).flatten(2).transpose(1, 2))(
            torch.randn(1, 3, 16, 16), torch.randn(8, 3, 8, 8).half()
        )


def test_autocast_comes_and_goes_and_weights_stay_live(device):
    model = prepare(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU()), device, torch.float32)
    fast, x = (rewritten if device == "cpu" else compiled)(model), torch.randn(70, 64, device=device)
    for dtype in (torch.bfloat16, None, torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            check(fast, model, x)
            model[1].weight.data.neg_()  # autocast's cache, which eager has filled, misses this
            ours = fast(x)
            torch.clear_autocast_cache()
            assert_same_answer(ours, model(x), wide_answer(model, x))


@gpu
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_same_answer(name, dtype, launched):
    model, inputs = make(name, "cuda")
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        check(compiled(model), model, **inputs)
    assert any("Attention" in kernel.name for kernel in launched)
    assert any("Cast" in kernel.name for kernel in launched) == (dtype is not None)


@pytest.mark.parametrize("most_chunks", [1, 7, 10**6])
def test_parts_of_a_cast_cover_it_once(most_chunks):
    inputs = [torch.randn(size) for size in (0, 5, 512, 20_000, 513, *range(1, 12))]
    casting = Casting(inputs, allocate_copies(inputs, torch.float16))
    pairs = []
    while not casting.is_done():
        part = casting.take(8, most_chunks)
        assert 0 < part.chunks == sum(-(-size // 512) for size in part.sizes) <= most_chunks
        for source, destination, size in zip(part.sources, part.destinations, part.sizes, strict=True):
            pairs += [(source + 4 * i, destination + 2 * i) for i in range(size)]
    wanted = zip(inputs, casting.outputs, strict=True)
    assert sorted(pairs) == sorted(
        (x.data_ptr() + 4 * i, y.data_ptr() + 2 * i) for x, y in wanted for i in range(len(x))
    )


@gpu
@pytest.mark.parametrize("rows", [2056, 20_000])
def test_products_of_a_replay_cast_the_next_weights(rows, launched, monkeypatch):
    monkeypatch.setattr(encfuse.passes.autocast, "_ELEMENTS_CAST_AT_ONCE", 1)
    layers = (nn.Linear(*sizes) for sizes in [(1000, 4000), (4000, 1032), (1032, 4000), (4000, 264)])
    model, x = prepare(nn.Sequential(*layers), "cuda", torch.float32), torch.randn(rows, 1000, device="cuda")
    fast = compiled(model)
    with torch.autocast("cuda", torch.float16):
        direct = fast(x)
        casts = sum("Cast" in kernel.name for kernel in launched)
        fast(x)  # launches once more, and captures
        assert sum("Cast" in kernel.name for kernel in launched) < 3 * casts
        assert torch.equal(fast(x), direct)
        for parameter in model.parameters():
            parameter.data.neg_()
        check(fast, model, x)
