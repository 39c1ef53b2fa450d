"""Label photographs with a real checkpoint, and compare encfuse's speed with eager PyTorch's."""

import argparse
import sys
from pathlib import Path
from typing import Any

import skimage.data
import torch
import transformers
from PIL import Image, ImageOps

import encfuse
from encfuse.timing import median_ms, seconds

SAMPLES = ("astronaut", "chelsea", "coffee", "rocket")
LABELS = [
    "an astronaut",
    "a cat",
    "a dog",
    "a cup of coffee",
    "a rocket",
    "a car",
    "a building",
    "a landscape",
]


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


def load(name: str, images: list[Image.Image], labels: list[str]) -> tuple[Any, Any, list[str]]:
    """Return the model, its inputs and its labels. A classifier such as Swin brings its own labels."""
    config = transformers.AutoConfig.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    if not hasattr(config, "text_config"):
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model, processor(images=images, return_tensors="pt"), list(config.id2label.values())
    captions = [f"a photo of {label}" for label in labels]
    inputs = processor(
        text=captions, images=images, padding="max_length", truncation=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name), inputs, labels


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, help="by default, four that scikit-image ships")
    parser.add_argument("--model", default="google/siglip-base-patch16-224", help="a hub name or a folder")
    parser.add_argument("--labels", nargs="+", default=LABELS, help="for CLIP and SigLIP to choose from")
    options = parser.parse_args()
    names = [str(path) for path in options.images] or SAMPLES
    images = [read_image(path) for path in options.images]
    images = images or [Image.fromarray(getattr(skimage.data, name)()) for name in SAMPLES]
    try:
        model, inputs, labels = load(options.model, images, options.labels)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model}: {str(error).splitlines()[0]}")

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        print("No GPU: the ops run as their PyTorch references, so expect the same answer and no speed-up.")
    device, dtype = ("cuda", torch.float16) if has_gpu else ("cpu", torch.bfloat16)
    model, inputs = model.to(device, dtype).eval(), inputs.to(device, dtype)
    print(f"\nWhat an H100 runs:\n{encfuse.explain(model, **inputs)}\n")

    fast = torch.compile(model, backend="encfuse")
    print(f"The first call, which compiles, took {seconds(lambda: fast(**inputs)):.0f} s.\n")
    ours, eager = (
        x.logits_per_image if "input_ids" in inputs else x.logits for x in (fast(**inputs), model(**inputs))
    )
    for name, scores, eager_scores in zip(names, ours.float().softmax(-1), eager, strict=True):
        best, eager_best = int(scores.argmax()), int(eager_scores.argmax())
        agreement = "as eager" if best == eager_best else f"eager says {labels[eager_best]}"
        print(f"{name}: {labels[best]} ({scores[best]:.0%}, {agreement})")

    eager_ms, our_ms = (median_ms(lambda f=f: f(**inputs)) for f in (model, fast))
    print(f"\neager {eager_ms:.2f} ms, encfuse {our_ms:.2f} ms: {eager_ms / our_ms:.1f}x")


if __name__ == "__main__":
    main()
