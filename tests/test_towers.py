"""Discovery needs no weights, so these are published sizes on the meta device."""

import types

import pytest
import torch
import transformers
from torch import nn

from encfuse import towers

MASK2FORMER = "Mask2FormerForUniversalSegmentation"


@pytest.fixture(autouse=True)
def _no_weights():
    with torch.device("meta"):
        yield


def stock(name):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class())


def found(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[tower] for tower, *_ in towers.find(model)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CLIPModel", ["text_model", "vision_model"]),
        ("CLIPTextModelWithProjection", [""]),
        ("SiglipModel", ["text_model", "vision_model"]),
        ("SwinBackbone", [""]),
        ("LlavaForConditionalGeneration", ["model.vision_tower"]),
        (MASK2FORMER, ["model.pixel_level_module.encoder"]),
        ("BertModel", [""]),
        ("T5ForConditionalGeneration", ["encoder"]),
        ("WhisperForConditionalGeneration", ["model.encoder"]),
        ("GPT2LMHeadModel", []),
        ("LlamaForCausalLM", []),
        ("ConvNextModel", []),
    ],
)
def test_transformers(name, expected):
    assert found(stock(name)) == expected


def test_bert_as_a_decoder_is_left():
    assert not found(transformers.BertModel(transformers.BertConfig(is_decoder=True)))


def test_other_libraries():
    timm, open_clip = pytest.importorskip("timm"), pytest.importorskip("open_clip")
    assert found(timm.create_model("vit_tiny_patch16_224")) == [""]
    assert found(open_clip.CLIP(512, {}, {})) == ["visual", "transformer"]
    assert found(nn.Transformer(batch_first=True)) == ["encoder"]


def test_denoisers_and_autoencoders_are_left():
    diffusers = pytest.importorskip("diffusers")
    flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    assert not towers.find([diffusers.UNet2DConditionModel(), diffusers.AutoencoderKL(), flux])


def test_a_list_of_models_is_not_a_stack():
    swin = pytest.importorskip("torchvision").models.swin_t
    models = nn.Sequential(stock("CLIPVisionModel"), swin(), nn.Linear(4, 4))
    assert found(models) == ["0", "1.features"]


def test_models_in_plain_objects_are_found_once():
    model = stock("CLIPVisionModel")
    service = types.SimpleNamespace(by_name={"clip": [model]}, default=model)
    service.itself = service
    assert [tower for tower, *_ in towers.find(service)] == [model]
