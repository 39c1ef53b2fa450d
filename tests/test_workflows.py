"""Each library's own call, accelerated, against its unaccelerated self."""

import pytest
import torch
from models import LAYERS, attentions, build, images, profiled_kernels, text, window_attentions
from watch import watch  # noqa: F401

import encfuse
from benchmarks.programs import PROGRAMS, Setup
from encfuse.testing import ERROR_RATIO, assert_same_answer, worst_row_error

# The library that a workflow needs, and how often one run calls a fused attention.
WORKFLOWS = {
    "zero-shot": ("transformers", 8 * 2 * 2),
    "classification": ("transformers", 2 * 3),
    "features": ("transformers", 8 * 2),
    "sentence-transformers": ("sentence_transformers", 5 * 2),
    "sdxl": ("diffusers", 8 * 2),
    "llava": ("transformers", 2),
    "gemma": ("transformers", 2),
    "donut": ("transformers", 3),
    "mask2former": ("transformers", 5),
    "timm": ("timm", 2),
    "open-clip": ("open_clip", 2 * 2),
}
each_workflow = pytest.mark.parametrize("name", PROGRAMS)


def accelerated_and_checked(name, device):
    """A result counts as one row, since a few scores alone would err by chance."""
    pytest.importorskip(WORKFLOWS[name][0])
    program, wide = (PROGRAMS[name](Setup(device, x, is_tiny=True)) for x in (torch.float16, torch.float32))
    eager, exact = program.run(), wide.run().flatten()
    encfuse.accelerate(program.model)
    for _ in range(3 if device == "cuda" else 1):
        ours = program.run()
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype) and ours.isfinite().all()
        assert worst_row_error(ours.flatten(), exact) <= ERROR_RATIO * worst_row_error(eager.flatten(), exact)
    return program


@each_workflow
def test_same_answer_with_every_layer_fused(name, watch):
    accelerated_and_checked(name, "cpu")
    assert attentions(watch.ran) + window_attentions(watch.ran) == WORKFLOWS[name][1]


@pytest.mark.gpu
@each_workflow
def test_same_answer_on_our_kernels(name):
    kernels = profiled_kernels(accelerated_and_checked(name, "cuda").run)
    assert sum("encfuse" in kernel and "Attention" in kernel for kernel in kernels) >= WORKFLOWS[name][1]


def test_features_of_towers_compiled_with_dynamic_shapes(watch):
    model = build("CLIPModel")
    calls = [(model.get_text_features, text(*shape)) for shape in ((2, 9), (5, 21), (3, 77))]
    calls += [(model.get_image_features, images(batch)) for batch in (2, 5)]
    expected = [call(**inputs) for call, inputs in calls]
    model.float()
    wide = [call(**inputs) for call, inputs in calls]
    model.half()
    for tower in (model.text_model, model.vision_model):
        tower.compile(backend=watch.backend, dynamic=True)
    for (call, inputs), eager, exact in zip(calls, expected, wide, strict=True):
        assert_same_answer(call(**inputs), eager, exact)
    assert watch.graphs == 2 and watch.ran["attention"] == LAYERS * len(calls)


def test_timm_features_are_fused_although_they_bypass_the_models_call(watch):
    pytest.importorskip("timm")
    model = encfuse.accelerate(PROGRAMS["timm"](Setup("cpu", torch.float16, is_tiny=True)).model)
    model.forward_features(torch.randn(2, 3, 224, 224).half())
    assert watch.ran["attention"] == 2
