"""FP8 operands: E4M3 values with fp32 scales. These references round as csrc/fp8.cuh does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks
from encfuse.ops.layout import ceil_div

DTYPE = torch.float8_e4m3fn
BLOCKS = (128, 64)
"""The channels that may share a scale, where a whole row does not: a stage of a product, or half of one."""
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


def quantise_blocks(rows: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The values, and the scales as (..., blocks)."""
    width = rows.shape[-1]
    blocks = F.pad(rows, (0, -width % block)).unflatten(-1, (ceil_div(width, block), block))
    values, scales = quantise_rows(blocks)
    return values.flatten(-2)[..., :width].contiguous(), scales.squeeze(-1)


def block_of(values: Tensor, scales: Tensor) -> int:
    """By the number of a row's scales. 0 if there is one, or a number that fits no block."""
    count = int(scales.shape[-1]) if scales.dim() else 1
    return next((block for block in BLOCKS if 1 < count == ceil_div(values.shape[-1], block)), 0)


def dequantise(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if block := block_of(values, scales):
        scales = scales.repeat_interleave(block, -1)[..., : values.shape[-1]]
    return values.to(dtype) * scales.to(dtype)


def check_narrow(name: str, operand: Tensor) -> None:
    if operand.element_size() != 2:
        raise checks.Unsupported(f"`{name}` is {operand.dtype}; beside FP8 the kernel takes fp16 and bf16")


def check_head_size(size: int) -> None:
    if size not in BLOCKS:
        raise checks.Unsupported(f"the head size is {size}; for an FP8 result the kernel takes 64 and 128")


def linear(values: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Not yet rounded to the weight's dtype."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    operands = dequantise(values, scales, wide), dequantise(*quantise_rows(weight), wide)
    return F.linear(*operands, None if bias is None else bias.to(wide))


def check(values: Tensor, scales: Tensor, may_have_blocks: bool) -> None:
    checks.typed("input", values, values.shape, [DTYPE], values)
    shape = (*values.shape[:-1], scales.shape[-1] if may_have_blocks and block_of(values, scales) else 1)
    checks.typed("scales", scales, shape, [torch.float32], values)
