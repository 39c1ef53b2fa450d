"""What FP8 costs real checkpoints in accuracy: `python -m benchmarks.accuracy`. Needs no GPU."""

import argparse
from collections.abc import Callable
from typing import Any

import skimage.data
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor
from torchvision.transforms import RandomResizedCrop  # type: ignore[import-untyped]

CHECKPOINTS = {
    "siglip": "google/siglip-base-patch16-224",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "swin": "microsoft/swin-tiny-patch4-window7-224",
}
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "hubble_deep_field")
_CROPS_OF_EACH = 25
_BATCH = 100  # gives Swin's last stage enough rows for FP8


def crops() -> list[Image.Image]:
    """Of the photographs that scikit-image ships."""
    arrays = [getattr(skimage.data, name)() for name in _PHOTOGRAPHS] + [skimage.data.stereo_motorcycle()[0]]
    torch.manual_seed(0)
    crop = RandomResizedCrop(256, scale=(0.2, 1.0))
    return [crop(Image.fromarray(array).convert("RGB")) for array in arrays for _ in range(_CROPS_OF_EACH)]


def _load(name: str) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The tower, and a function from embeddings to each crop's ImageNet label, or else its nearest crop."""
    if transformers.AutoConfig.from_pretrained(name).architectures[0].endswith("ForImageClassification"):
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model.base_model, lambda embeddings: model.classifier(embeddings).argmax(-1)

    def nearest(embeddings: Tensor) -> Tensor:
        units = F.normalize(embeddings)
        return (units @ units.T).fill_diagonal_(-1).argmax(-1)

    model = transformers.AutoModel.from_pretrained(name)
    if not hasattr(model, "text_model"):
        return model, nearest
    labels = transformers.AutoConfig.from_pretrained(CHECKPOINTS["vit"]).id2label.values()
    captions = [f"a photo of a {label.partition(',')[0]}" for label in labels]
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        captions, padding="max_length", return_tensors="pt"
    )
    texts = torch.cat([model.text_model(batch).pooler_output for batch in ids.input_ids.split(_BATCH)])
    return model.vision_model, lambda embeddings: (embeddings @ F.normalize(texts).T).argmax(-1)


def _embed(tower: Any, pixels: Tensor) -> Tensor:
    outputs = (tower(pixel_values=batch) for batch in pixels.split(_BATCH))
    pooled = [x.last_hidden_state[:, 0] if x.pooler_output is None else x.pooler_output for x in outputs]
    return torch.cat(pooled).float().cpu()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CHECKPOINTS, default=list(CHECKPOINTS))
    chosen, images = parser.parse_args().models, crops()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    print("| Checkpoint | Mean cosine | Worst | Top-1 agreement |\n|---|--:|--:|--:|")
    for name in map(CHECKPOINTS.__getitem__, chosen):
        tower, top_one = _load(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        pixels = processor(images, return_tensors="pt").pixel_values.to(device)
        exact = _embed(tower.to(device), pixels)
        torch.compiler.reset()
        fast = torch.compile(tower.half(), backend="encfuse", options={"precision": "fp8"})
        ours = _embed(fast, pixels.half())
        cosines, agreement = (
            F.cosine_similarity(ours, exact),
            (top_one(ours) == top_one(exact)).float().mean(),
        )
        print(f"| {name} | {cosines.mean():.4f} | {cosines.min():.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
