"""Launch the row kernel of csrc/layer_norm.cuh, which normalises rows and adds up split products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import (
    Bounds,
    Divisor,
    Int,
    Kernel,
    Long,
    Pointer,
    RowNorm,
    divisor,
    instance,
    parameters,
)
from encfuse.ops.layout import ceil_div, dense, is_symbolic, row_count

MAX_WIDTH = 16384
MAX_COPIES = 3
_BLOCK_THREADS = 128
_FEW_ROWS = 1024

_Params = parameters(
    input=Pointer,
    residual=Pointer,
    kept=Pointer,
    output=Pointer,
    norm=RowNorm,
    input_stride=Long,
    rows=Int,
    width=Int,
    splits=Int,
    image_height=Int,
    image_width=Int,
    merged_height=Divisor,
    merged_width=Divisor,
    centred=Int,
    next_norm=RowNorm,
    has_next_norm=Int,
    input_bounds=Bounds,
    copy_bounds=Bounds * MAX_COPIES,
    copies=Pointer * MAX_COPIES,
)


@dataclass
class Norm:
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool = True

    def check(self, prefix: str, width: int, like: Tensor) -> None:
        checks.operand(f"{prefix}weight", self.weight, (width,), like)
        checks.operand(f"{prefix}bias", self.bias, (width,), like)

    @classmethod
    def optional(
        cls, prefix: str, weight: Tensor | None, bias: Tensor | None, eps: float | None, centred: bool = True
    ) -> "Norm | None":
        """For ops in which giving `eps` asks for a norm."""
        if eps is None and (weight is not None or bias is not None):
            raise ValueError(f"`{prefix}weight` and `{prefix}bias` need their norm's `eps`")
        return None if eps is None else cls(weight, bias, eps, centred)

    def reference(self, rows: Tensor) -> Tensor:
        if self.centred:
            return torch.nn.functional.layer_norm(rows, rows.shape[-1:], self.weight, self.bias, self.eps)
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        wide = wide if self.weight is None else wide * self.weight
        return (wide if self.bias is None else wide + self.bias).to(rows.dtype)


@functools.cache
def _specialise(dtype: torch.dtype, width: int, few_rows: bool, source: str) -> tuple[Kernel, int]:
    """Return the kernel and its rows per block. Few rows are bound by latency, so they spread further."""
    vectors = width // 8
    wanted = ceil_div(vectors, 1 if few_rows else 4)
    row_threads = min(1 << (wanted - 1).bit_length(), 256)
    type_name = instance("LayerNorm", dtype, row_threads, ceil_div(vectors, row_threads), source)
    return Kernel("layer_norm.cuh", type_name, _Params), max(_BLOCK_THREADS // row_threads, 1)


def _kernels(dtype: torch.dtype, rows: int, width: int, source: str) -> set[Kernel]:
    forms = (True, False) if is_symbolic(rows) else (rows <= _FEW_ROWS,)
    return {_specialise(dtype, int(width), few_rows, source)[0] for few_rows in forms}


norm_kernels = functools.partial(_kernels, source="PlainRows")
split_kernels = functools.partial(_kernels, source="Splits")
sandwich_kernels = functools.partial(_kernels, source="Sandwich")
merge_kernels = functools.partial(_kernels, source="MergedPatches")


def _launch(
    source: str,
    input: Tensor,
    residual: Tensor | None,
    kept: Tensor | None,
    norm: Norm | None,
    normed: Tensor | None,
    **source_fields: Any,
) -> None:
    like = input if source == "Sandwich" else normed if kept is None else kept
    assert like is not None
    rows, width = row_count(like), like.shape[-1]
    kernel, rows_per_block = _specialise(like.dtype, width, rows <= _FEW_ROWS, source)
    weight, bias = (dense(norm.weight), dense(norm.bias)) if norm else (None, None)
    params = _Params(
        *map(driver.address, (input, residual, kept, normed)),
        norm=(driver.address(weight), driver.address(bias), norm.eps if norm else 0.0),
        input_stride=input.stride(0),
        rows=rows,
        width=width,
        centred=bool(norm and norm.centred),
        **source_fields,
    )
    driver.launch(kernel, params, input.device, ceil_div(rows, rows_per_block))


def normalise(matrix: Tensor, norm: Norm, normed: Tensor, residual: Tensor | None = None) -> None:
    """`normed = norm(matrix) + residual`."""
    _launch("PlainRows", matrix, dense(residual), None, norm, normed)


def add_splits(
    splits: Tensor, residual: Tensor | None, total: Tensor, norm: Norm | None, normed: Tensor | None
) -> None:
    """`total = splits.sum(0) + residual`, and `normed = norm(total)`."""
    _launch("Splits", splits, residual, total, norm, normed, splits=len(splits))


def sandwich(
    matrix: Tensor,
    norm: Norm,
    residual: Tensor | None,
    total: Tensor | None,
    next_norm: Norm | None,
    copies: Sequence[Tensor],
    **bounds: Any,
) -> None:
    weight = dense(next_norm.weight) if next_norm else None
    _launch(
        "Sandwich",
        matrix,
        dense(residual),
        None,
        norm,
        total,
        next_norm=(driver.address(weight), None, next_norm.eps if next_norm else 0.0),
        has_next_norm=next_norm is not None,
        copies=tuple(map(driver.address, copies)),
        **bounds,
    )


def merge_patches(matrix: Tensor, height: int, width: int, norm: Norm | None, output: Tensor) -> None:
    kept, normed = (None, output) if norm else (output, None)
    merged = {"merged_height": divisor(ceil_div(height, 2)), "merged_width": divisor(ceil_div(width, 2))}
    _launch(
        "MergedPatches", matrix, None, kept, norm, normed, image_height=height, image_width=width, **merged
    )
