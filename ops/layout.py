"""Bring tensors into the layouts that kernels read, copying only those that are in another."""

import math
from typing import overload

import torch
from torch import Tensor

VECTOR_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def is_symbolic(*sizes: int) -> bool:
    return not all(isinstance(size, int) for size in sizes)


def has_aligned_strides(tensor: Tensor) -> bool:
    """Whether rows are contiguous, and whole vectors apart."""
    *outer, (_, innermost) = zip(tensor.shape, tensor.stride(), strict=True)
    elements = VECTOR_BYTES // tensor.element_size()
    return innermost == 1 and all(
        size == 1 or (stride > 0 and stride % elements == 0) for size, stride in outer
    )


def aligned_rows(tensor: Tensor) -> Tensor:
    is_aligned = has_aligned_strides(tensor) and tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def matrix(tensor: Tensor) -> Tensor:
    """The tensor as rows of its last dimension."""
    return aligned_rows(tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1]))


@overload
def dense(tensor: Tensor) -> Tensor: ...
@overload
def dense(tensor: None) -> None: ...
def dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
