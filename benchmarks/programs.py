"""What people run, through each library's own call, on models with seeded random weights and no download.

`benchmarks.workflows` times these at published sizes, and the tests check them at tiny ones.
"""

import json
import string
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from benchmarks import rows
from benchmarks.rows import tower
from encfuse.testing import gemma_patches, randomise

_PIECES = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
_START, _END = len(_PIECES), len(_PIECES) + 1
_IMAGE_TOKEN = 60
_LABELS = [
    f"{size} {thing}" for size in ("a", "a big", "no", "one tiny") for thing in ("cat", "cup", "rocket")
]
_TINY = tower(64, 2, 2, 128)


class Program(NamedTuple):
    model: Any
    """What a user would pass to `accelerate`."""
    run: Callable[[], Tensor]


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    is_tiny: bool = False

    def pick[T](self, published: T, tiny: T) -> T:
        return tiny if self.is_tiny else published

    def model(self, make: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Any:
        """The weights are the same in every dtype, since they are rounded to bf16."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model = randomise(make(*args, **kwargs))
        return model.eval().bfloat16().to(self.device, self.dtype)

    def stock(self, name: str, **config: Any) -> Any:
        model_class = getattr(transformers, name)
        return self.model(model_class, model_class.config_class(**config))

    def pixels(self, batch: int, height: int, width: int) -> Tensor:
        return torch.randn(batch, 3, height, width).bfloat16().to(self.device, self.dtype)

    def text_tower(self, **published: Any) -> dict[str, Any]:
        tokens = {"bos_token_id": _START, "eos_token_id": _END, "pad_token_id": _END}
        return tokens | self.pick(rows.TEXT_L.config | published, _TINY | {"vocab_size": 64})

    def vision_tower(self, published: dict[str, Any]) -> dict[str, Any]:
        return self.pick(published, _TINY | {"patch_size": 32, "image_size": 224})

    def swin(self, published: rows.Family) -> dict[str, Any]:
        return published.config | self.pick({}, {"embed_dim": 32, "depths": [2, 1], "num_heads": [1, 2]})

    def clip(self) -> Any:
        text, vision = self.text_tower(**tower(512, 12, 8, 2048)), self.vision_tower(rows.VIT_B32.config)
        return self.stock("CLIPModel", text_config=text, vision_config=vision)


def tokenizer() -> Any:
    """CLIP's, with a letter for each token."""
    with tempfile.TemporaryDirectory() as folder:
        pieces = [*_PIECES, "<|startoftext|>", "<|endoftext|>"]
        Path(folder, "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(pieces)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def _photos(count: int) -> list[Image.Image]:
    return [Image.fromarray(x.numpy()) for x in torch.randint(256, (count, 240, 320, 3), dtype=torch.uint8)]


def _log_scores(answers: list[list[dict[str, Any]]]) -> Tensor:
    by_label = (sorted(answer, key=lambda guess: guess["label"]) for answer in answers)
    return torch.tensor([[guess["score"] for guess in answer] for answer in by_label]).log()


def _joined(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _generating(model: Any, **inputs: Tensor) -> Program:
    """Only the first step's logits are returned: with random weights, a near tie would change the rest."""
    settings = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return Program(model, lambda: model.generate(**inputs, **settings).logits[0])


def zero_shot(setup: Setup) -> Program:
    parts = {"tokenizer": tokenizer(), "image_processor": transformers.CLIPImageProcessor()}
    pipeline = transformers.pipeline(
        "zero-shot-image-classification", setup.clip(), device=setup.device, **parts
    )
    photos, options = _photos(8), {"candidate_labels": _LABELS, "hypothesis_template": "a photo of {}"}
    return Program(pipeline, lambda: _log_scores(pipeline(photos, **options)))


def classification(setup: Setup) -> Program:
    model = setup.stock("SwinForImageClassification", **setup.swin(rows.SWIN_T), num_labels=100)
    processor = transformers.ViTImageProcessor()
    pipeline = transformers.pipeline(
        "image-classification", model, image_processor=processor, device=setup.device
    )
    photos = _photos(8)
    return Program(pipeline, lambda: _log_scores(pipeline(photos, top_k=100, batch_size=4)))


def features(setup: Setup) -> Program:
    model, tokenize, batches = setup.clip(), tokenizer(), (2, 1, 12, 5)
    texts = [
        tokenize(_LABELS[:count], padding=True, return_tensors="pt").to(setup.device) for count in batches
    ]
    images = [setup.pixels(count, 224, 224) for count in batches]

    def run() -> Tensor:
        outputs = [model.get_text_features(**x) for x in texts] + [
            model.get_image_features(x) for x in images
        ]
        return _joined(*(output.pooler_output for output in outputs))

    return Program(model, run)


def sentence_transformers(setup: Setup) -> Program:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import CLIPModel

    with tempfile.TemporaryDirectory() as folder:
        setup.clip().save_pretrained(folder)
        transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer()).save_pretrained(folder)
        model = SentenceTransformer(modules=[CLIPModel(folder)], device=setup.device).to(setup.dtype)
    inputs = (_LABELS, _photos(8))
    return Program(
        model, lambda: _joined(*(model.encode(x, batch_size=5, convert_to_tensor=True) for x in inputs))
    )


def sdxl(setup: Setup) -> Program:
    import diffusers

    big_g = setup.text_tower(**tower(1280, 32, 20, 5120)) | {"hidden_act": "gelu", "projection_dim": 1280}
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    pipeline = diffusers.StableDiffusionXLPipeline(
        text_encoder=setup.stock("CLIPTextModel", **setup.text_tower()),
        text_encoder_2=setup.stock("CLIPTextModelWithProjection", **big_g),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=setup.model(diffusers.UNet2DConditionModel, sample_size=8, block_out_channels=[32], **blocks),
        vae=setup.model(diffusers.AutoencoderKL),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )

    def run() -> Tensor:
        prompts = {"prompt": _LABELS[:2], "negative_prompt": ["blur", "grain"], "device": setup.device}
        return _joined(*pipeline.encode_prompt(**prompts), *pipeline.encode_prompt(**prompts, clip_skip=1))

    return Program(pipeline, run)


def llava(setup: Setup) -> Program:
    """The language model is tiny at any size, here and below: `accelerate` leaves it alone."""
    vision = setup.vision_tower(rows.VIT_L14.config | {"image_size": 336})
    model = setup.stock(
        "LlavaForConditionalGeneration",
        vision_config=vision | {"model_type": "clip_vision_model"},
        text_config=_TINY | {"model_type": "llama", "vocab_size": 512},
        image_token_index=_IMAGE_TOKEN,
    )
    size = vision["image_size"]
    ids = torch.tensor([[1] + [_IMAGE_TOKEN] * (size // vision["patch_size"]) ** 2 + [5]])
    return _generating(model, input_ids=ids, pixel_values=setup.pixels(1, size, size))


def gemma(setup: Setup) -> Program:
    vision = rows.ROWS["gemma-s-1"].family.config | setup.pick(
        {}, _TINY | {"num_key_value_heads": 2, "head_dim": 32}
    )
    text = _TINY | {"num_key_value_heads": 2, "vocab_size": 512, "vocab_size_per_layer_input": 512}
    model = setup.stock(
        "Gemma4ForConditionalGeneration", vision_config=vision, text_config=text, image_token_id=_IMAGE_TOKEN
    )
    (height, width), budget = setup.pick(((42, 57), 2520), ((6, 9), 63))
    pixels, positions = gemma_patches([(height, width)], budget).values()
    ids = torch.tensor([[2] + [_IMAGE_TOKEN] * (height * width // 9) + [5]])
    return _generating(model, input_ids=ids, pixel_values=pixels, image_position_ids=positions)


def donut(setup: Setup) -> Program:
    height, width = setup.pick((2560, 1920), (160, 120))
    encoder = transformers.DonutSwinConfig(**setup.swin(rows.DONUT) | {"image_size": [height, width]})
    decoder = transformers.MBartConfig(
        vocab_size=512, d_model=64, decoder_layers=1, decoder_attention_heads=2
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = setup.model(transformers.VisionEncoderDecoderModel, config)
    return _generating(
        model, pixel_values=setup.pixels(1, height, width), decoder_input_ids=torch.tensor([[0]])
    )


def mask2former(setup: Setup) -> Program:
    swin = rows.SWIN_T.config | setup.pick(
        {}, {"embed_dim": 32, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8]}
    )
    model = setup.stock(
        "Mask2FormerForUniversalSegmentation",
        backbone_config=transformers.SwinConfig(**swin, out_indices=[1, 2, 3, 4]),
        **setup.pick({}, {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 4}),
    )
    pixels = setup.pixels(1, *setup.pick((800, 1216), (64, 96)))
    return Program(model, lambda: model(pixel_values=pixels).pixel_decoder_last_hidden_state)


def timm(setup: Setup) -> Program:
    from timm import create_model

    model = setup.model(create_model, "vit_base_patch16_224", **setup.pick({}, {"embed_dim": 96, "depth": 2}))
    pixels = setup.pixels(1, 224, 224)
    return Program(model, lambda: model(pixels))


def open_clip(setup: Setup) -> Program:
    from open_clip import CLIP

    towers = setup.pick([{"patch_size": 32}, {}], [{"width": 64, "layers": 2}] * 2)
    model = setup.model(CLIP, 512, *towers)
    pixels, ids = setup.pixels(4, 224, 224), torch.randint(49408, (4, 77)).to(setup.device)
    return Program(model, lambda: _joined(model.encode_image(pixels), model.encode_text(ids)))


_ALL = (zero_shot, classification, features, sentence_transformers, sdxl, llava, gemma, donut, mask2former)
PROGRAMS = {make.__name__.replace("_", "-"): make for make in (*_ALL, timm, open_clip)}
