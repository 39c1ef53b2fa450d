"""Launch the row kernel of csrc/layer_norm.cuh, which normalises rows and adds up split products."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import Float, Int, Kernel, Long, Pointer, instance, parameters
from encfuse.ops.layout import ceil_div, dense, is_symbolic

MAX_WIDTH = 16384
_BLOCK_THREADS = 128
_FEW_ROWS = 1024

_Params = parameters(
    input=Pointer,
    residual=Pointer,
    sum=Pointer,
    weight=Pointer,
    bias=Pointer,
    output=Pointer,
    input_stride=Long,
    rows=Int,
    width=Int,
    splits=Int,
    epsilon=Float,
)


@dataclass
class Norm:
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def check(self, prefix: str, width: int, like: Tensor) -> None:
        checks.operand(f"{prefix}weight", self.weight, (width,), like)
        checks.operand(f"{prefix}bias", self.bias, (width,), like)

    def reference(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(rows, rows.shape[-1:], self.weight, self.bias, self.eps)


@functools.cache
def _specialise(dtype: torch.dtype, width: int, few_rows: bool, adds_splits: bool) -> tuple[Kernel, int]:
    """Return the kernel and its rows per block. Few rows are bound by latency, so they spread further."""
    vectors = width // 8
    wanted = ceil_div(vectors, 1 if few_rows else 4)
    row_threads = min(1 << (wanted - 1).bit_length(), 256)
    type_name = instance("LayerNorm", dtype, row_threads, ceil_div(vectors, row_threads), adds_splits)
    return Kernel("layer_norm.cuh", type_name, _Params), max(_BLOCK_THREADS // row_threads, 1)


def norm_kernels(dtype: torch.dtype, rows: int, width: int) -> set[Kernel]:
    forms = (True, False) if is_symbolic(rows) else (rows <= _FEW_ROWS,)
    return {_specialise(dtype, int(width), few_rows, False)[0] for few_rows in forms}


def split_kernel(dtype: torch.dtype, width: int) -> Kernel:
    return _specialise(dtype, int(width), True, True)[0]


def _launch(
    source: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    norm: Norm | None,
    normed: Tensor | None,
    dtype: torch.dtype,
) -> None:
    *splits, rows, width = source.shape
    kernel, rows_per_block = _specialise(dtype, width, bool(splits) or rows <= _FEW_ROWS, bool(splits))
    weight, bias = (dense(norm.weight), dense(norm.bias)) if norm else (None, None)
    params = _Params(
        *map(driver.address, (source, residual, total, weight, bias, normed)),
        input_stride=source.stride(-2),
        rows=rows,
        width=width,
        splits=splits[0] if splits else 0,
        epsilon=norm.eps if norm else 0.0,
    )
    driver.launch(kernel, params, source.device, ceil_div(rows, rows_per_block))


def normalise(matrix: Tensor, norm: Norm, normed: Tensor) -> None:
    _launch(matrix, None, None, norm, normed, matrix.dtype)


def add_splits(
    splits: Tensor, residual: Tensor | None, total: Tensor, norm: Norm | None, normed: Tensor | None
) -> None:
    _launch(splits, residual, total, norm, normed, total.dtype)
