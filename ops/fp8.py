"""FP8 operands: E4M3 values with fp32 scales. These references round as csrc/fp8.cuh does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks
from encfuse.ops.layout import ceil_div

DTYPE = torch.float8_e4m3fn
BLOCK = 128
"""The channels that share a scale, where a whole row does not: one stage of a product."""
WIDTH_MULTIPLE = 16  # the copy engine wants rows that start on 16 bytes
_LARGEST = 448
_LEAST_CEILING = 2.0**-100  # gives a row of zeros a scale that has a reciprocal


def allocate(like: Tensor, shape: tuple[int, ...], blocks: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(shape, dtype=DTYPE), like.new_empty((*shape[:-1], blocks), dtype=torch.float32)


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and the scales as (..., 1)."""
    wide = rows.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp(min=_LEAST_CEILING) * (1 / _LARGEST)
    return (wide * scales.reciprocal()).to(DTYPE).contiguous(), scales.contiguous()


def quantise_blocks(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and the scales as (..., blocks)."""
    width = rows.shape[-1]
    blocks = F.pad(rows, (0, -width % BLOCK)).unflatten(-1, (ceil_div(width, BLOCK), BLOCK))
    values, scales = quantise_rows(blocks)
    return values.flatten(-2)[..., :width].contiguous(), scales.squeeze(-1)


def dequantise(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]
    return values.to(dtype) * scales.to(dtype)


def linear(values: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Not yet rounded to the weight's dtype."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    operands = dequantise(values, scales, wide), dequantise(*quantise_rows(weight), wide)
    return F.linear(*operands, None if bias is None else bias.to(wide))


def check(values: Tensor, scales: Tensor, may_have_blocks: bool) -> None:
    checks.typed("input", values, values.shape, [DTYPE], values)
    has_blocks = may_have_blocks and scales.dim() > 0 and scales.shape[-1] != 1
    shape = (*values.shape[:-1], ceil_div(values.shape[-1], BLOCK) if has_blocks else 1)
    checks.typed("scales", scales, shape, [torch.float32], values)
