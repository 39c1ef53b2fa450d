"""The benchmark's rows: stock models with seeded random weights, and their inputs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from encfuse.testing import gemma_patches, randomise

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
type Inputs = dict[str, Tensor]


class TextEmbeddings(torch.nn.Module):
    """CLIP's text tower and projection, without the hidden states."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        unused = tower(64, 1, 1, 64)
        self.clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=config, vision_config=unused))

    def forward(self, **inputs: Tensor) -> Any:
        return self.clip.get_text_features(**inputs).pooler_output


@dataclass(frozen=True)
class Family:
    model_class: str
    config: dict[str, Any]
    inputs: Callable[[int, torch.dtype], Inputs]

    def model(self) -> torch.nn.Module:
        if self.model_class == "CLIPEncoderLayer":
            config = transformers.CLIPTextConfig(**self.config, attn_implementation="sdpa")
            return transformers.models.clip.modeling_clip.CLIPEncoderLayer(config)
        if self.model_class == "TextEmbeddings":
            return TextEmbeddings(self.config)
        model_class = getattr(transformers, self.model_class)
        return model_class(model_class.config_class(**self.config))


@dataclass(frozen=True)
class Row:
    family: Family
    batch: int
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    allows_tf32: bool = False

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Every contender runs under these."""
        torch.set_float32_matmul_precision("high" if self.allows_tf32 else "highest")
        with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None, cache_enabled=False):
            yield
        torch.set_float32_matmul_precision("highest")

    def build(self) -> tuple[torch.nn.Module, Inputs]:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = randomise(self.family.model())
            for name, parameter in model.named_parameters():
                if name.endswith("q_norm.weight"):  # Gemma's scale is 1, and scores of size 8 make it chaotic
                    parameter.data /= len(parameter) ** 0.5
            return model.eval().to(self.dtype), self.family.inputs(self.batch, self.dtype)


def _captions(shortest: int, longest: int, padded: int) -> Callable[[int, torch.dtype], Inputs]:
    def inputs(batch: int, _: torch.dtype) -> Inputs:
        lengths, positions = torch.randint(shortest, longest + 1, (batch, 1)), torch.arange(padded)
        ids = torch.randint(0, 49406, (batch, padded)).masked_fill(positions >= lengths - 1, 49407)
        return {"input_ids": ids, "attention_mask": (positions < lengths).long()}

    return inputs


def _masked_states(batch: int, dtype: torch.dtype) -> Inputs:
    mask = torch.full((batch, 1, 77, 77), torch.finfo(dtype).min, dtype=dtype).triu(1)
    return {"hidden_states": torch.randn(batch, 77, 768, dtype=dtype), "attention_mask": mask}


def _images(height: int, width: int) -> Callable[[int, torch.dtype], Inputs]:
    return lambda batch, dtype: {"pixel_values": torch.randn(batch, 3, height, width, dtype=dtype)}


def tower(width: int, layers: int, heads: int, mlp: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {**sizes, "intermediate_size": mlp, **more}


def _swin(
    model_class: str, width: int, depths: list[int], window: int, size: tuple[int, int], **more: Any
) -> Family:
    heads = [width // 32 * 2**stage for stage in range(4)]
    config = {"embed_dim": width, "depths": depths, "num_heads": heads, "window_size": window}
    return Family(model_class, {**config, "image_size": min(size), **more}, _images(*size))


def _gemma(width: int, layers: int, heads: int, mlp: int, budget: int, **more: Any) -> Family:
    def inputs(batch: int, dtype: torch.dtype) -> Inputs:
        # The largest grids of whole 3 x 3 blocks in the budget, as the image processor makes them.
        aspects = [(4 / 3, 3 / 2, 3 / 4, 16 / 9)[row % 4] for row in range(batch)]
        grids = [tuple(int((budget * x) ** 0.5) // 3 * 3 for x in (1 / aspect, aspect)) for aspect in aspects]
        patches = gemma_patches(grids, budget)
        return patches | {"pixel_values": patches["pixel_values"].to(dtype)}

    config = tower(width, layers, heads, mlp, num_key_value_heads=heads, head_dim=width // heads, **more)
    return Family("Gemma4VisionModel", config, inputs)


TEXT_L = Family("CLIPTextModel", tower(768, 12, 12, 3072), _captions(6, 77, 77))
VIT_B32 = Family("CLIPVisionModel", tower(768, 12, 12, 3072, patch_size=32), _images(224, 224))
TEXT_LAYER = Family("CLIPEncoderLayer", TEXT_L.config, _masked_states)
VIT_B16 = Family("CLIPVisionModel", tower(768, 12, 12, 3072, patch_size=16), _images(224, 224))
VIT_L14 = Family("CLIPVisionModel", tower(1024, 24, 16, 4096, patch_size=14), _images(224, 224))

SWIN_T = _swin("SwinModel", 96, [2, 2, 6, 2], 7, (224, 224))
SWIN_B = _swin("SwinModel", 128, [2, 2, 18, 2], 12, (384, 384))
DONUT = _swin("DonutSwinModel", 128, [2, 2, 14, 2], 10, (2560, 1920))
SWIN_L_BACKBONE = _swin("SwinBackbone", 192, [2, 2, 18, 2], 12, (800, 1333), out_indices=[1, 2, 3, 4])
SWINV2_B = _swin("Swinv2Model", 128, [2, 2, 18, 2], 16, (256, 256))

SIGLIP_SO400M = Family(
    "SiglipVisionModel", tower(1152, 27, 16, 4304, patch_size=14, image_size=384), _images(384, 384)
)

GEMMA_S = _gemma(768, 16, 12, 3072, 2520, use_clipped_linears=True)
GEMMA_L = _gemma(1152, 27, 16, 4304, 2520, standardize=True)

PUBLISHED = {
    "text-1-fp32": Row(TEXT_L, 1, F32),
    "text-1": Row(TEXT_L, 1, F16),
    "text-256": Row(TEXT_L, 256, F16),
    "b32-1": Row(VIT_B32, 1, F16),
    "b32-256": Row(VIT_B32, 256, F16),
    "b16-64-fp32": Row(VIT_B16, 64, F32),
    "l14-1": Row(VIT_L14, 1, F16),
    "l14-64": Row(VIT_L14, 64, F16),
    "swin-t-1": Row(SWIN_T, 1, F16),
    "swin-t-128": Row(SWIN_T, 128, F16),
    "swin-b-32": Row(SWIN_B, 32, BF16),
    "gemma-s-1": Row(GEMMA_S, 1, BF16),
    "gemma-l-8": Row(GEMMA_L, 8, BF16),
    "gemma-s-630": Row(_gemma(768, 16, 12, 3072, 630, use_clipped_linears=True), 1, BF16),
    "gemma-s-10080": Row(_gemma(768, 16, 12, 3072, 10080, use_clipped_linears=True), 1, BF16),
    "so400m-16": Row(SIGLIP_SO400M, 16, BF16),
    "donut-1": Row(DONUT, 1, BF16),
    "swin-l-2": Row(SWIN_L_BACKBONE, 2, F16),
    "swinv2-b-32": Row(SWINV2_B, 32, BF16),
    "layer-1-fp32": Row(TEXT_LAYER, 1, F32),
    "swin-t-1-fp32": Row(SWIN_T, 1, F32),
    "swin-t-64-fp32": Row(SWIN_T, 64, F32),
    "b16-64-tf32": Row(VIT_B16, 64, F32, allows_tf32=True),
    "b16-64-auto": Row(VIT_B16, 64, F32, autocast=F16),
    "swin-t-64-auto": Row(SWIN_T, 64, F32, autocast=F16),
    "captions-256": Row(Family("TextEmbeddings", TEXT_L.config, _captions(8, 24, 77)), 256, F16),
}

_SHORT_TEXT = Family("CLIPTextModel", TEXT_L.config, _captions(4, 16, 16))
_TEXT_B = Family("CLIPTextModel", tower(512, 12, 8, 2048), TEXT_L.inputs)
_TEXT_G = Family("CLIPTextModel", tower(1280, 32, 20, 5120, hidden_act="gelu"), TEXT_L.inputs)
_VIT_L336 = Family("CLIPVisionModel", VIT_L14.config | {"image_size": 336}, _images(336, 336))
_VIT_H14 = Family("CLIPVisionModel", tower(1280, 32, 16, 5120, patch_size=14), _images(224, 224))
_SIGLIP_B = Family("SiglipVisionModel", tower(768, 12, 12, 3072, image_size=256), _images(256, 256))
_DINOV2_S = Family("Dinov2Model", {"hidden_size": 384, "num_attention_heads": 6}, _images(224, 224))
_SWIN_S = _swin("SwinModel", 96, [2, 2, 18, 2], 7, (250, 330))
_SWINV2_T = _swin("Swinv2Model", 96, [2, 2, 6, 2], 8, (256, 256))

# Other batches, models and dtypes. The last two are at ten times a published batch.
SWEEP = {
    "text-3": Row(TEXT_L, 3, F16),
    "text-17-bf16": Row(TEXT_L, 17, BF16),
    "text-32-fp32": Row(TEXT_L, 32, F32),
    "text-short-2": Row(_SHORT_TEXT, 2, F16),
    "text-short-100": Row(_SHORT_TEXT, 100, F16),
    "text-b-8-auto": Row(_TEXT_B, 8, F32, autocast=BF16),
    "text-g-2": Row(_TEXT_G, 2, F16),
    "b32-8": Row(VIT_B32, 8, F16),
    "b32-17-fp32": Row(VIT_B32, 17, F32),
    "b16-3": Row(VIT_B16, 3, F16),
    "b16-100-bf16": Row(VIT_B16, 100, BF16),
    "l14-2": Row(VIT_L14, 2, F16),
    "l14-8-auto": Row(VIT_L14, 8, F32, autocast=F16),
    "l14-336-3": Row(_VIT_L336, 3, BF16),
    "h14-17": Row(_VIT_H14, 17, F16),
    "siglip-b-32": Row(_SIGLIP_B, 32, BF16),
    "so400m-2": Row(SIGLIP_SO400M, 2, BF16),
    "dinov2-s-100": Row(_DINOV2_S, 100, F16),
    "swin-t-3": Row(SWIN_T, 3, F16),
    "swin-t-17-bf16": Row(SWIN_T, 17, BF16),
    "swin-t-8-fp32": Row(SWIN_T, 8, F32),
    "swin-s-32": Row(_SWIN_S, 32, F16),
    "swin-b-2": Row(SWIN_B, 2, BF16),
    "swin-b-8-auto": Row(SWIN_B, 8, F32, autocast=BF16),
    "swinv2-t-100": Row(_SWINV2_T, 100, F16),
    "gemma-s-3": Row(GEMMA_S, 3, BF16),
    "gemma-s-1260-17": Row(_gemma(768, 16, 12, 3072, 1260, use_clipped_linears=True), 17, BF16),
    "gemma-l-2": Row(GEMMA_L, 2, BF16),
    "text-2560": Row(TEXT_L, 2560, F16),
    "swin-t-1280": Row(SWIN_T, 1280, F16),
}

ROWS = PUBLISHED | SWEEP
