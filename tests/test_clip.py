import pytest
import torch
import transformers
from models import LAYERS, build, check, compiled, images, inputs_for, ops_of, profiled_kernels, text

import encfuse

MODELS = [
    "CLIPModel",
    "CLIPTextModel",
    "CLIPVisionModel",
    "CLIPTextModelWithProjection",
    "CLIPVisionModelWithProjection",
    "SiglipTextModel",
    "SiglipVisionModel",
]
gpu = pytest.mark.gpu


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_matched(name, attention):
    report = encfuse.explain(build(name, attention=attention), **inputs_for(name))
    layers = LAYERS * (2 if name == "CLIPModel" else 1) + (name == "SiglipVisionModel")  # its pooling head
    assert report.ops["attention"] == report.ops["parallel_linear"] == layers
    assert report.ops["patch_embed"] == ("Text" not in name)
    assert not [left for left in report.unfused if ".layers." in left.module]


@pytest.mark.parametrize("padded", [True, False])
def test_text_tower_ops(padded):
    assert ops_of(build("CLIPTextModel"), **text(padded=padded)) == {
        "layer_norm": 1,
        "parallel_linear": LAYERS,
        "attention": LAYERS,
        "linear_norm": 2 * LAYERS,
        "linear": LAYERS,
    }


@pytest.mark.parametrize(("name", "floor"), [("CLIPModel", 0.99), ("SiglipModel", 0.97)])
def test_coverage_at_the_published_size(name, floor):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        model = model_class(model_class.config_class()).eval().half()
        inputs = {
            "input_ids": torch.ones(2, 64, dtype=torch.long),
            "pixel_values": torch.empty(2, 3, 224, 224),
        }
    assert floor <= encfuse.explain(model, **inputs).coverage <= 1


@pytest.mark.parametrize(
    ("name", "attention"), [("CLIPModel", "sdpa"), ("CLIPTextModel", "eager"), ("SiglipVisionModel", "sdpa")]
)
def test_same_answer_through_the_references(name, attention):
    model = build(name, attention=attention)
    check(compiled(model), model, **inputs_for(name), output_hidden_states=name != "CLIPModel")


@gpu
@pytest.mark.parametrize(("attention", "dtype"), [("sdpa", torch.float16), ("eager", torch.bfloat16)])
@pytest.mark.parametrize("name", MODELS)
def test_same_answer(name, attention, dtype, launched):
    model = build(name, "cuda", dtype, attention)
    check(compiled(model), model, **inputs_for(name, "cuda"))
    assert any("Attention" in kernel.name for kernel in launched)


@gpu
@pytest.mark.parametrize("name", ["CLIPTextModel", "SiglipVisionModel"])
@pytest.mark.parametrize("extra", ["output_hidden_states", "output_attentions"])
def test_same_answer_with_inner_values(name, extra, launched):
    model = build(name, "cuda", attention="eager")
    check(compiled(model), model, **inputs_for(name, "cuda"), **{extra: True})
    assert any("Linear" in kernel.name for kernel in launched)


@pytest.mark.parametrize("dynamic", [None, True])
def test_symbolic_batch_and_length(dynamic, device, monkeypatch):
    model = build("CLIPTextModel", device)
    fast = compiled(model, dynamic=dynamic)
    check(fast, model, **text(5, 21, device))
    check(fast, model, **text(7, 13, device))
    monkeypatch.setattr(encfuse.ops.build, "_compile", lambda *_: pytest.fail("nvcc ran while serving"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in [(2, 77), (33, 2), (9, 40)] + [(700, 77)] * (device == "cuda"):
            check(fast, model, **text(batch, length, device))


@gpu
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_left_padding_follows_the_configured_attention(attention):
    model, inputs = build("CLIPTextModel", "cuda", attention=attention), text(8, 21, "cuda")
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    # cuDNN's SDPA has its own idea of a row that sees no key.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        eager = model(**inputs)
    ours = compiled(model)(**inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        encfuse.testing.assert_same_answer(ours, eager, model.float()(**inputs))


@gpu
@pytest.mark.parametrize("name", ["CLIPTextModel", "CLIPVisionModel"])
def test_only_our_kernels_run_inside_the_layers(name):
    fast, inputs = (
        compiled(build(name, "cuda")),
        text(device="cuda") if "Text" in name else images(device="cuda"),
    )
    for _ in range(3):
        fast(**inputs)
    names = profiled_kernels(lambda: fast(**inputs))
    is_ours = ["encfuse" in name for name in names if "Copies" not in name]
    inside = is_ours[is_ours.index(True) : len(is_ours) - is_ours[::-1].index(True)]
    assert all(inside) and len(inside) >= 7 * LAYERS
