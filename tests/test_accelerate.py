import copy
import pickle
import warnings
import weakref

import pytest
import torch
from models import (
    LAYERS,
    build,
    check,
    gemma,
    images,
    inputs_for,
    profiled_kernels,
    swin,
    text,
    window_attentions,
)
from torch import nn
from watch import watch  # noqa: F401

import encfuse
from encfuse.testing import gemma_patches

SHAPES = [(1, 5), (4, 4), (1, 9), (2, 77), (7, 16), (1, 77), (3, 3)]


def check_against_copy(model, *args, **kwargs):
    """A copy is not accelerated."""
    check(model, copy.deepcopy(model), *args, **kwargs)


def test_through_the_real_backend(device):
    model = build("CLIPTextModel", device, num_hidden_layers=1)
    assert encfuse.accelerate(model, graph_memory_mb=512) is model
    torch._dynamo.utils.counters.clear()
    for batch, length in SHAPES if device == "cuda" else SHAPES[3:5]:
        check_against_copy(model, **text(batch, length, device))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == (2 if device == "cuda" else 1)


@pytest.mark.gpu
def test_features_run_on_our_kernels_after_two_compiles():
    model = encfuse.accelerate(build("CLIPModel", "cuda"))
    for number, (batch, length) in enumerate(SHAPES):
        with torch.compiler.set_stance("default" if number < 2 else "fail_on_recompile"):
            for call, inputs in (
                (model.get_text_features, text(batch, length, "cuda")),
                (model.get_image_features, images(batch, "cuda")),
            ):
                call(**inputs)
                kernels = profiled_kernels(lambda: call(**inputs))  # noqa: B023
                assert sum("encfuse" in name for name in kernels) >= 4 * LAYERS


@pytest.mark.parametrize(("shapes", "extra"), [(SHAPES, {}), (SHAPES[::-1], {"output_hidden_states": True})])
def test_batch_and_length_vary_after_two_compiles(watch, shapes, extra):
    model = build("CLIPTextModel")
    plain = copy.deepcopy(model)
    encfuse.accelerate(model)
    for batch, length in shapes:
        check(model, plain, **text(batch, length), **extra)
    assert watch.graphs == 2 and watch.ran["attention"] == 3 * LAYERS * len(shapes)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (
            lambda: swin("SwinBackbone", depths=[2, 1]),
            lambda n: {"pixel_values": torch.randn(n, 3, 64, 64).half()},
        ),
        (lambda: gemma(num_hidden_layers=1), lambda n: gemma_patches([(6, 6)] * n, 45)),
    ],
    ids=["swin", "gemma"],
)
def test_batch_of_images_varies_after_two_compiles(watch, make, inputs):
    model = encfuse.accelerate(make())
    model(**inputs(3)), model(**inputs(1))
    graphs = watch.graphs
    for batch in (2, 1, 5):
        watch.ran.clear()
        model(**inputs(batch))
        assert watch.ran["attention"] or window_attentions(watch.ran)
    assert watch.graphs == graphs


def test_twenty_models_stay_fused_and_leave_dynamo_as_it_was(watch):
    """A hook that breaks the graph leaves Dynamo to compile frames that all the models share."""
    settings = torch._dynamo.config.get_config_copy()
    for number in range(20):
        model = build("CLIPVisionModel", num_hidden_layers=1, intermediate_size=64 + 8 * number)
        if number % 2:
            model.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
        encfuse.accelerate(model)(**images(1))
    assert watch.ran["attention"] == 20
    assert torch._dynamo.config.get_config_copy() == settings
    assert not torch._dynamo.pgo.get_code_state()


def test_model_is_otherwise_as_it_was(watch, tmp_path):
    model, inputs = build("CLIPModel"), inputs_for("CLIPModel")
    kind, keys, printed, expected = type(model), list(model.state_dict()), repr(model), model(**inputs)
    encfuse.accelerate(model)(**inputs)
    assert watch.ran["attention"] == 2 * LAYERS
    assert (type(model), list(model.state_dict()), repr(model)) == (kind, keys, printed)

    watch.ran.clear()
    model.save_pretrained(tmp_path)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), kind.from_pretrained(tmp_path).half()]
    for twin in (*twins, encfuse.restore(model)):
        assert torch.equal(twin(**inputs).logits_per_image, expected.logits_per_image)
    assert not watch.ran and not any("_compiled_call_impl" in vars(x) for x in model.modules())


def test_copy_of_a_parametrised_tower_runs_its_own_weights():
    """PyTorch copies such a module's attributes without asking for its state."""
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", depth=1).eval()
    nn.utils.parametrize.register_parametrization(model, "pos_embed", nn.Identity())
    twin = copy.deepcopy(encfuse.accelerate(model))
    twin.head.weight.zero_()
    assert torch.equal(twin(torch.randn(1, 3, 224, 224))[0], twin.head.bias)


def test_second_call_keeps_the_graphs_unless_the_options_change(watch):
    model, inputs = build("CLIPVisionModel"), images()
    encfuse.accelerate(model)(**inputs)
    encfuse.accelerate(model)(**inputs)
    assert watch.graphs == 1
    encfuse.accelerate(model, cuda_graphs=False)(**inputs)
    encfuse.restore(model)(**inputs)
    assert watch.graphs == 2 and watch.ran["attention"] == 3 * LAYERS


def test_restore_brings_back_the_users_own_compilation():
    model = build("CLIPVisionModel")
    model.compile(backend="eager")
    own = model._compiled_call_impl
    assert encfuse.restore(encfuse.accelerate(model))._compiled_call_impl is own


def test_weights_go_with_the_model():
    model = encfuse.accelerate(build("CLIPVisionModel"))
    weight = weakref.ref(next(model.parameters()))
    del model
    assert weight() is None


def test_gradients_flow_as_before_with_one_warning(watch):
    model, inputs = encfuse.accelerate(build("CLIPModel", dtype=torch.float32)), inputs_for("CLIPModel")
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(**inputs, return_loss=True).loss.backward()
    assert [str(x.message).count("torch.no_grad()") for x in caught] == [1]
    assert all(parameter.grad is not None for parameter in model.parameters()) and not watch.graphs


@pytest.mark.filterwarnings("error:encfuse")
def test_frozen_tower_is_fused_with_gradients_on(watch):
    model = encfuse.accelerate(build("CLIPVisionModel").requires_grad_(False))
    with torch.enable_grad():
        model(**images())
    assert watch.ran["attention"] == LAYERS


def test_hook_that_comes_later_is_called(watch):
    model, inputs = encfuse.accelerate(build("CLIPVisionModel")), images()
    model(**inputs)
    layer = next(module for name, module in model.named_modules() if name.endswith("layers.0.mlp"))
    with layer.register_forward_hook(lambda _module, _inputs, output: 2 * output):
        check_against_copy(model, **inputs)
    check_against_copy(model, **inputs)
    assert watch.ran["attention"] == 7 * LAYERS


def test_explain_sees_through_an_accelerated_model(watch):
    model, inputs = build("CLIPVisionModel"), images()
    model.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    before = encfuse.explain(model, **inputs).ops
    assert encfuse.explain(encfuse.accelerate(model), **inputs).ops == before and not watch.graphs


def test_bad_arguments_get_one_line():
    with pytest.warns(UserWarning, match="found no encoder in this Linear"):
        encfuse.accelerate(nn.Linear(4, 4))
    with pytest.raises(TypeError, match="this str holds no module"):
        encfuse.accelerate("openai/clip-vit-base-patch32")
    with pytest.raises(ValueError, match="no option 'cudagraphs'"):
        encfuse.accelerate(build("CLIPVisionModel"), cudagraphs=True)
