import copy

import pytest
import skimage.data
import torch
import transformers
from models import LAYERS, check, compiled, gemma, prepare, profiled_kernels, rewritten

import encfuse
from encfuse.testing import assert_same_answer, gemma_patches

TOWERS = {
    "small": {"use_clipped_linears": True},
    "large": {"head_size": 72, "standardize": True},
    "eager": {"head_size": 72, "use_clipped_linears": True, "attention": "eager"},
}
gpu = pytest.mark.gpu


def patches(grids, budget, device="cpu"):
    return {name: x.to(device) for name, x in gemma_patches(grids, budget).items()}


@pytest.mark.parametrize("tower", TOWERS)
def test_every_layer_is_matched_and_gives_the_same_answer(tower):
    model, inputs = gemma(**TOWERS[tower]), patches([(6, 9), (3, 12)], 63)
    report = encfuse.explain(model, **inputs)
    assert report.ops["qkv_heads"] == report.ops["attention"] == report.ops["gated_linear"] == LAYERS
    assert report.ops["sandwich_norm"] + report.ops["layer_norm"] == 2 * LAYERS + 1
    assert report.ops["pool_tokens"] == 1
    assert report.coverage >= 0.99 and not [left for left in report.unfused if ".layers." in left.module]
    assert not report.not_replayed
    check(rewritten(model), model, **inputs)


@gpu
@pytest.mark.parametrize("tower", TOWERS)
def test_same_answer_as_the_padding_changes(tower, launched):
    model = gemma("cuda", **TOWERS[tower])
    fast = compiled(model)
    for grids in ([(21, 30), (9, 12)], [(3, 3), (24, 24)], [(30, 18), (15, 42)]):
        check(fast, model, **patches(grids, 630, "cuda"))
    assert any("NormedHeads" in kernel.name for kernel in launched)


@gpu
@pytest.mark.parametrize("tower", ["small", "large"])
def test_same_answer_for_every_budget(tower):
    model = gemma("cuda", num_hidden_layers=1, **TOWERS[tower])
    fast = compiled(model, dynamic=False)
    for budget, grid in [(1260, (30, 39)), (2520, (42, 57)), (5040, (60, 81)), (10080, (84, 117))]:
        check(fast, model, **patches([grid], budget, "cuda"))


@gpu
def test_only_our_kernels_run_inside_the_layers():
    fast, inputs = compiled(gemma("cuda", **TOWERS["small"])), patches([(21, 27)], 630, "cuda")
    for _ in range(3):
        fast(**inputs)
    names = profiled_kernels(lambda: fast(**inputs))
    sandwiches = [index for index, name in enumerate(names) if "Sandwich" in name]
    assert len(sandwiches) == 2 * LAYERS + 1
    assert all("encfuse" in name for name in names[sandwiches[0] : sandwiches[-1]])


def test_image_features_of_photographs(device):
    text = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 64,
        "head_dim": 32,
    }
    text |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    vision = gemma(**TOWERS["small"]).config
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, audio_config=None)
    model = prepare(transformers.Gemma4ForConditionalGeneration(config), device, torch.bfloat16)
    processor = transformers.Gemma4ImageProcessor(max_soft_tokens=70)
    inputs = processor([skimage.data.chelsea(), skimage.data.astronaut()], return_tensors="pt").to(device)
    arguments = inputs["pixel_values"], inputs["image_position_ids"]

    wide, eager = (m.get_image_features(*arguments) for m in (copy.deepcopy(model).float(), model))
    fast = (rewritten if device == "cpu" else compiled)(model.get_image_features)
    assert_same_answer(fast(*arguments), eager, wide)
