"""Pictures and charts for the notebooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import skimage.data
import torch
from PIL import Image

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def photographs() -> list[Image.Image]:
    """Four that scikit-image ships."""
    return [Image.fromarray(getattr(skimage.data, x)()) for x in ("astronaut", "chelsea", "coffee", "rocket")]


def gallery(images: Sequence[Any], titles: Sequence[str]) -> None:
    _, axes = plt.subplots(1, len(images), figsize=(3 * len(images), 3), squeeze=False, layout="constrained")
    for axis, image, title in zip(axes[0], images, titles, strict=True):
        axis.imshow(image)
        axis.set_title(title, fontsize=10)
        axis.set_axis_off()
    plt.show()


def timing_chart(milliseconds: Mapping[str, float]) -> None:
    _, axis = plt.subplots(figsize=(6, 1.8), layout="constrained")
    axis.bar_label(axis.barh(list(milliseconds), list(milliseconds.values())), fmt="%.2f ms", padding=3)
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU, where encfuse has no kernels"
    axis.set_title(f"One call on {where}", fontsize=10)
    axis.margins(x=0.2)
    axis.invert_yaxis()
    plt.show()
