"""PyTorch's own FP8, as a peer: `_scaled_mm` with a scale for each token and each output channel."""

import torch
from torch import Tensor, nn

from encfuse.ops import fp8


class ScaledLinear(nn.Module):
    """The weight is quantised once, which encfuse's live weights do not allow."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        values, scales = fp8.quantise_rows(linear.weight)
        self.values, self.scales, self.bias = nn.Buffer(values), nn.Buffer(scales.view(1, -1)), linear.bias

    def forward(self, input: Tensor) -> Tensor:
        values, scales = fp8.quantise_rows(input.flatten(0, -2))
        product = torch._scaled_mm(
            values, self.values.T, scales, self.scales, self.bias, out_dtype=input.dtype, use_fast_accum=True
        )
        return product.unflatten(0, input.shape[:-1])


def convert(model: nn.Module) -> nn.Module:
    """The products of the layers, in place."""
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and any(map(str.isdigit, path.split("."))):
            model.set_submodule(path, ScaledLinear(module))
    return model
