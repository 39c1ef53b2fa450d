"""A windowed tower at image sizes that Dynamo has not traced."""

import copy
import random

import pytest
import torch
from models import profiled_kernels, swin, window_kernels
from watch import watch  # noqa: F401

import encfuse
from encfuse.any_size import telling_size
from encfuse.testing import assert_same_answer


def backbone(device="cpu"):
    return swin("SwinBackbone", device, embed_dim=32, num_heads=[1, 2], depths=[2, 1], out_indices=[1, 2])


def rows_of(output):
    """A row is a token's channels."""
    maps = getattr(output, "feature_maps", None)
    return [x.movedim(1, -1) for x in maps] if maps else [output.last_hidden_state]


def check_size(model, size, batch=2):
    """Against fresh copies, since stock Swin remembers a small map."""
    pixels = torch.randn(batch, 3, *size).to(next(model.parameters()))
    eager, wide = copy.deepcopy(model)(pixels), copy.deepcopy(model).float()(pixels.float())
    assert_same_answer(rows_of(model(pixels)), rows_of(eager), rows_of(wide))
    return pixels


def fused_windows(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    events = [event for event in profile.events() if event.name == "encfuse::window_self_attention"]
    return sum(not event.cpu_parent or event.cpu_parent.name != event.name for event in events)


@pytest.mark.parametrize("window", [4, 7, 8, 10, 12, 16, 24])
def test_telling_size_pads_every_stage_and_repeats_no_side(window):
    sides = [-(-side // reduction) for side in telling_size(window) for reduction in (4, 8, 16, 32)]
    assert len(set(sides)) == 8 and all(side > window and side % window and side % 2 for side in sides)


def test_backbone_takes_new_sizes_with_no_further_trace_and_live_weights(watch):
    model = encfuse.accelerate(backbone())
    check_size(model, (64, 64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, *size in [
            (2, 112, 112),
            (1, 75, 131),
            (3, 57, 58),
            (2, 56, 84),
            (2, 128, 32),
            (1, 13, 200),
        ]:
            for weight in model.parameters():
                weight.data *= 1.02
            pixels = check_size(model, size, batch)
            assert fused_windows(lambda: model(pixels)) == 3  # noqa: B023
    assert watch.graphs == 1


def test_size_at_which_the_model_drops_its_shift_is_traced_on_its_own(watch):
    model = encfuse.accelerate(swin("SwinModel", embed_dim=32, num_heads=[1], depths=[2]))
    for size, graphs in (((64, 64), 1), ((45, 70), 1), ((28, 56), 2)):
        check_size(model, size)
        assert watch.graphs == graphs


def test_hook_sees_only_the_callers_images(watch):
    model, seen = swin("SwinModel", embed_dim=32, num_heads=[1], depths=[1]), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    images = [torch.randn(1, 3, side, side).half() for side in (40, 48)]
    for image in images:
        encfuse.accelerate(model)(image)
    assert len(seen) == 2 and all(map(torch.equal, seen, images))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
def test_fifty_sizes_stay_on_our_kernels_with_no_compiler(batch, monkeypatch):
    model, draw = encfuse.accelerate(backbone("cuda")), random.Random(0)
    check_size(model, (224, 224), batch)
    monkeypatch.setattr(encfuse.ops.build, "_compile", lambda *_: pytest.fail("nvcc ran while serving"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(50):
            size = draw.randint(64, 700), draw.randint(64, 700)
            pixels = [check_size(model, size, batch) for _ in range(3)][-1]
            kernels = profiled_kernels(lambda: model(pixels))  # noqa: B023
            assert window_kernels(kernels) == 3
