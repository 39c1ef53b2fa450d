"""Launch the row kernel of csrc/layer_norm.cuh, which normalises rows and adds up split products."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from encfuse.ops import checks, driver, lookahead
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
_MAX_WEIGHTS = 3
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
    scales=Pointer,
    has_norm=Int,
    weights=Pointer * _MAX_WEIGHTS,
    weight_strides=Long * _MAX_WEIGHTS,
    weight_rows=Divisor,
    weights_are_ready=Int,
    live_rows=Pointer,
    gain=Pointer,
)


@dataclass
class Norm:
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool = True
    dtype: torch.dtype | None = None  # of the result; by default that of the rows

    def _weight_dtype(self, rows_dtype: torch.dtype) -> torch.dtype:
        return next((x.dtype for x in (self.weight, self.bias) if x is not None), rows_dtype)

    def types(self, rows_dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """Of the rows, the weights and the result."""
        return rows_dtype, self._weight_dtype(rows_dtype), self.dtype or rows_dtype

    def check(self, prefix: str, width: int, like: Tensor, rows_dtype: torch.dtype | None = None) -> None:
        """The weights are as `like`. Ops that give `rows_dtype` also take them in fp32."""
        allowed = checks.own_or_fp32(rows_dtype) if rows_dtype else (like.dtype,)
        checks.typed(f"{prefix}weight", self.weight, (width,), allowed, like)
        allowed = allowed if self.weight is None else (self.weight.dtype,)
        checks.typed(f"{prefix}bias", self.bias, (width,), allowed, like)
        checks.floating_dtype("dtype", self.dtype)

    def dense(self) -> "Norm":
        return dataclasses.replace(self, weight=dense(self.weight), bias=dense(self.bias))

    def packed(self) -> RowNorm:
        """Of a norm that is dense, and that outlives the launch."""
        return RowNorm(driver.address(self.weight), driver.address(self.bias), self.eps)

    @classmethod
    def optional(
        cls,
        prefix: str,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        centred: bool = True,
        dtype: torch.dtype | None = None,
    ) -> "Norm | None":
        """For ops in which giving `eps` asks for a norm."""
        if eps is None and any(x is not None for x in (weight, bias, dtype)):
            raise ValueError(f"`{prefix}weight`, `{prefix}bias` and a norm's dtype need that norm's `eps`")
        return None if eps is None else cls(weight, bias, eps, centred, dtype)

    def reference(self, rows: Tensor) -> Tensor:
        if self.centred and len(set(self.types(rows.dtype))) == 1:
            return torch.nn.functional.layer_norm(rows, rows.shape[-1:], self.weight, self.bias, self.eps)
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        wide = wide - wide.mean(-1, keepdim=True) if self.centred else wide
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        wide = wide if self.weight is None else wide * self.weight
        return (wide if self.bias is None else wide + self.bias).to(self.dtype or rows.dtype)


NO_NORM = Norm(None, None, 0.0)


def spread(vectors: int, wanted_per_thread: int) -> tuple[int, int, int]:
    """A row's threads, the vectors that each holds, and the rows of a block."""
    threads = min(1 << (ceil_div(vectors, wanted_per_thread) - 1).bit_length(), 256)
    return threads, ceil_div(vectors, threads), max(_BLOCK_THREADS // threads, 1)


@functools.cache
def _specialise(
    types: tuple[torch.dtype, ...], width: int, few_rows: bool, source: str, is_counted: bool
) -> tuple[Kernel, int]:
    """Return the kernel and its rows per block. Few rows are bound by latency, so they spread further."""
    threads, _, rows_per_block = spread(width // 8, 1 if few_rows else 8 // types[0].itemsize)
    name = instance("LayerNorm", *types, width, threads, source)
    return Kernel(
        "layer_norm.cuh", instance("Counted", name) if is_counted else name, _Params
    ), rows_per_block


def _kernels(
    dtype: torch.dtype,
    norm: Norm | None,
    rows: int,
    width: int,
    live_rows: Tensor | None = None,
    *,
    source: str,
) -> set[Kernel]:
    forms = (True, False) if is_symbolic(rows) else (rows <= _FEW_ROWS,)
    types = (norm or NO_NORM).types(dtype)
    return {_specialise(types, int(width), few_rows, source, live_rows is not None)[0] for few_rows in forms}


norm_kernels = functools.partial(_kernels, source="PlainRows")
split_kernels = functools.partial(_kernels, source="Splits")
sandwich_kernels = functools.partial(_kernels, source="Sandwich")
merge_kernels = functools.partial(_kernels, source="MergedPatches")


def _unrounded(norm: Norm | None) -> Norm:
    return dataclasses.replace(norm or NO_NORM, dtype=torch.float32)


def quantise_kernels(
    dtype: torch.dtype, norm: Norm | None, rows: int, width: int, live_rows: Tensor | None = None
) -> set[Kernel]:
    return _kernels(dtype, _unrounded(norm), rows, width, live_rows, source="ToFp8")


def weight_kernels(dtype: torch.dtype, rows: int, width: int) -> set[Kernel]:
    return _kernels(dtype, _unrounded(None), rows, width, source="WeightsToFp8")


def _launch(
    source: str,
    input: Tensor,
    residual: Tensor | None,
    kept: Tensor | None,
    norm: Norm | None,
    normed: Tensor | None,
    live_rows: Tensor | None = None,
    /,
    **source_fields: Any,
) -> None:
    like = input if source == "Sandwich" else normed if kept is None else kept
    assert like is not None
    rows, width, norm = row_count(like), like.shape[-1], (norm or NO_NORM).dense()
    types = norm.types((like if source == "Splits" else input).dtype)
    kernel, rows_per_block = _specialise(types, width, rows <= _FEW_ROWS, source, live_rows is not None)
    params = _Params(
        *map(driver.address, (input, residual, kept, normed)),
        norm=norm.packed(),
        input_stride=input.stride(0),
        rows=rows,
        centred=norm.centred,
        live_rows=driver.address(live_rows),
        **source_fields,
    )
    driver.launch(kernel, params, input.device, ceil_div(rows, rows_per_block))


def normalise(
    matrix: Tensor,
    norm: Norm,
    normed: Tensor,
    residual: Tensor | None = None,
    live_rows: Tensor | None = None,
) -> None:
    """`normed = norm(matrix) + residual`."""
    _launch("PlainRows", matrix, dense(residual), None, norm, normed, live_rows)


def quantise(
    matrix: Tensor, norm: Norm | None, values: Tensor, scales: Tensor, live_rows: Tensor | None = None
) -> None:
    """`values * scales` is `norm(matrix)`, rounded to FP8."""
    fields = {"scales": scales.data_ptr(), "has_norm": norm is not None}
    _launch("ToFp8", matrix, None, None, _unrounded(norm), values, live_rows, **fields)


def quantise_weights(weights: Sequence[Tensor], values: Tensor, scales: Tensor) -> None:
    """`values[i] * scales[i]` is `weights[i]`, rounded to FP8."""
    _launch(
        "WeightsToFp8",
        weights[0],
        None,
        None,
        _unrounded(None),
        values,
        scales=scales.data_ptr(),
        weights=tuple(map(Tensor.data_ptr, weights)),
        weight_strides=tuple(weight.stride(0) for weight in weights),
        weight_rows=divisor(len(weights[0])),
        weights_are_ready=lookahead.are_ready(*weights),
    )


def add_splits(
    splits: Tensor,
    gain: Tensor | None,
    residual: Tensor | None,
    total: Tensor,
    norm: Norm | None,
    normed: Tensor | None,
) -> None:
    """`total = splits.sum(0) * gain + residual`, and `normed = norm(total)`."""
    _launch("Splits", splits, residual, total, norm, normed, splits=len(splits), gain=driver.address(gain))


def sandwich(
    matrix: Tensor,
    norm: Norm,
    residual: Tensor | None,
    total: Tensor | None,
    next_norm: Norm | None,
    copies: Sequence[Tensor],
    live_rows: Tensor | None,
    **bounds: Any,
) -> None:
    next_weights = (next_norm or NO_NORM).dense()
    _launch(
        "Sandwich",
        matrix,
        dense(residual),
        None,
        norm,
        total,
        live_rows,
        next_norm=next_weights.packed(),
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
