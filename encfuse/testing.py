"""The same-answer promise as a check, for the tests, the benchmarks and users' own models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from encfuse.passes.nodes import tensors_in

ERROR_RATIO = 2.0
"""Our worst row may err this many times as much as the uncompiled model's."""
MIN_ROWS = 64
"""Over fewer rows the worst of them is too much a matter of chance."""


def worst_row_error(actual: Tensor, reference: Tensor) -> float:
    """The largest relative L2 error of a row of the last dimension. A NaN gives infinity."""
    if not actual.numel():
        return 0.0
    reference = reference.double()
    errors = (actual.double() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same_answer(ours: Any, eager: Any, wide: Any) -> None:
    """Compare the outputs of one call: ours, the uncompiled model's, and the latter's in a wider dtype."""
    assert type(ours) is type(eager), f"got a {type(ours)}, expected a {type(eager)}"
    triples = list(zip(tensors_in(ours), tensors_in(eager), tensors_in(wide), strict=True))
    worst = max(worst_row_error(plain, exact) for _, plain, exact in triples if plain.is_floating_point())
    for index, (actual, plain, exact) in enumerate(triples):
        layouts = [(x.dtype, x.device, x.shape, _strides(x)) for x in (actual, plain)]
        assert layouts[0] == layouts[1], f"output {index} is {layouts[0]}, expected {layouts[1]}"
        if not actual.is_floating_point():
            assert torch.equal(actual, plain), f"output {index} differs"
            continue
        # An output of few rows is held to the worst row of any output.
        allowed = worst_row_error(plain, exact) if actual.shape[:-1].numel() >= MIN_ROWS else worst
        error = worst_row_error(actual, exact)
        assert error <= ERROR_RATIO * allowed, (
            f"output {index} errs by {error:.2e}, and eager by {allowed:.2e}"
        )


@torch.no_grad()
def randomise(model: nn.Module) -> nn.Module:
    """Fresh models hide dropped terms: biases are 0, norm weights 1, and attention is nearly uniform."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "weight" and parameter.dim() == 1:
                parameter.normal_(1, 0.2)
            elif name.endswith("weight") and not isinstance(module, nn.Embedding):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.2)
            elif "scale" not in name:
                parameter.normal_(0, 0.5)
        for name, buffer in module.named_buffers(recurse=False):
            if name.endswith(("_min", "_max")):  # clipping bounds, which start infinite
                buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
            elif name.startswith("std_"):
                buffer.normal_(1, 0.2)
    return model


def gemma_patches(grids: Sequence[tuple[int, int]], budget: int, patch_size: int = 16) -> dict[str, Tensor]:
    """Inputs for Gemma 4's tower: an image for each (height, width) in patches, padded to the budget."""
    positions = torch.full((len(grids), budget, 2), -1)
    for row, (height, width) in zip(positions, grids, strict=True):
        row[: height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    pixels = torch.rand(len(grids), budget, 3 * patch_size**2) * (positions[..., :1] >= 0)
    return {"pixel_values": pixels, "pixel_position_ids": positions}
