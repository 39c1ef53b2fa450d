"""A cast that is under way, and that several kernels may each do a part of."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from encfuse.ops.kernel import Int, Long, Pointer
from encfuse.ops.layout import ceil_div

FEW_TENSORS, MANY_TENSORS = 8, 128
_CHUNK_SIZE = 512
_LEAST_LARGE_SIZE = 2**14


@functools.cache
def casts_struct(tensors: int) -> type[ctypes.Structure]:
    """`Casts` in csrc/cast.cuh."""
    arrays = {"sources": Pointer, "destinations": Pointer, "sizes": Long, "first_chunks": Int}
    fields = [*((name, kind * tensors) for name, kind in arrays.items()), ("chunks", Int)]
    return type("Casts", (ctypes.Structure,), {"_fields_": fields})


def allocate_copies(inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [input.new_empty(input.shape, dtype=dtype) for input in inputs]


class _Piece(NamedTuple):
    source: int
    destination: int
    size: int


class Casting:
    def __init__(self, inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        """The inputs are dense."""
        self.outputs = outputs
        self._inputs = inputs
        pieces = [_Piece(x.data_ptr(), y.data_ptr(), x.numel()) for x, y in zip(inputs, outputs, strict=True)]
        # Taken from the end. The first weights go last, so that L2 is left with those that are needed first.
        self._pieces = sorted((x for x in pieces if x.size), key=lambda x: x.size >= _LEAST_LARGE_SIZE)

    def is_done(self) -> bool:
        return not self._pieces

    def take(self, tensors: int, most_chunks: float = math.inf) -> ctypes.Structure:
        """The next part, which the caller must launch."""
        taken, ends = list[_Piece](), [0]
        while self._pieces and len(taken) < tensors and ends[-1] < most_chunks:
            source, destination, whole = self._pieces.pop()
            size = int(min(whole, (most_chunks - ends[-1]) * _CHUNK_SIZE))
            if size < whole:
                read, written = (size * x[0].element_size() for x in (self._inputs, self.outputs))
                self._pieces.append(_Piece(source + read, destination + written, whole - size))
            taken.append(_Piece(source, destination, size))
            ends.append(ends[-1] + ceil_div(size, _CHUNK_SIZE))
        first_chunks = (*ends, *ends[-1:] * tensors)[:tensors]
        return casts_struct(tensors)(*zip(*taken, strict=True), first_chunks=first_chunks, chunks=ends[-1])
