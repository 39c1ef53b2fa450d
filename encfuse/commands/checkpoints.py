"""Load the towers of a transformers checkpoint, and make inputs for them."""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from encfuse import towers
from encfuse.testing import gemma_patches

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_LONGEST_TEXT = 128
_SOFT_TOKENS = 280  # Gemma 4's default budget for an image


class CheckpointError(Exception):
    pass


def _model(name: str, dtype: str | None, with_weights: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    saved_as = torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16
    kind: Any = getattr(transformers, next(iter(config.architectures or []), ""), transformers.AutoModel)
    if with_weights:
        return kind.from_pretrained(name, dtype=DTYPES.get(dtype or "", saved_as))
    with torch.device("meta"):
        make = getattr(kind, "from_config", None) or kind._from_config
        return make(config, dtype=DTYPES.get(dtype or "", saved_as))


def load_towers(name: str, dtype: str | None, with_weights: bool) -> dict[str, Any]:
    """By their paths in the model. Without weights, only the config is read."""
    try:
        model = _model(name, dtype, with_weights).eval()
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot load {name}: {str(error).strip().splitlines()[0]}") from error
    paths = {module: path or type(model).__name__ for path, module in model.named_modules()}
    found = {}
    for tower, *_ in towers.find(model):
        if inputs_for(tower, 1):
            found[paths[tower]] = tower
        else:
            print(f"Leaving out {paths[tower]}, which takes neither text nor images of a known form.")
    if not found:
        raise CheckpointError(f"{name} has no text or image encoder")
    return found


def _text(config: Any, batch: int) -> dict[str, Tensor]:
    length = min(getattr(config, "max_position_embeddings", _LONGEST_TEXT), _LONGEST_TEXT)
    ids = torch.randint(config.vocab_size, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _patches(config: Any, batch: int) -> dict[str, Tensor]:
    pool = config.pooling_kernel_size
    side = math.isqrt(_SOFT_TOKENS) * pool
    return gemma_patches([(side, side)] * batch, _SOFT_TOKENS * pool**2, config.patch_size)


def _images(config: Any, batch: int) -> dict[str, Tensor]:
    size = config.image_size
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), *sides)}


def inputs_for(tower: nn.Module, batch: int) -> dict[str, Tensor]:
    """Random inputs at the checkpoint's own size, or none if the tower takes something else."""
    takes, config = inspect.signature(tower.forward).parameters, getattr(tower, "config", None)
    if "pixel_position_ids" in takes:
        inputs = _patches(config, batch)
    elif "pixel_values" in takes and hasattr(config, "image_size"):
        inputs = _images(config, batch)
    elif "input_ids" in takes and hasattr(config, "vocab_size"):
        inputs = _text(config, batch)
    else:
        return {}
    weight = next(tower.parameters())
    return {name: x.to(weight if x.is_floating_point() else weight.device) for name, x in inputs.items()}
