"""What a matrix product inside one of our CUDA graphs may know about its weights and those that follow.

A graph starts only after all earlier work, and never writes its weights. So a kernel in it may load its own
before the dependency wait, may bring later kernels' into L2, and may start on their casts. Anywhere else it
does none of that.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from encfuse.ops.casting import Casting, allocate_copies
from encfuse.ops.layout import VECTOR_BYTES

MAX_SPANS = 4
_MOST_PREFETCHED_BYTES = 16 * 2**20  # a third of L2

type Span = tuple[int, int]
"""An address and a size in bytes."""

type _CastKey = tuple[torch.dtype, tuple[object, ...]]


def _cast_key(inputs: Sequence[Tensor], dtype: torch.dtype) -> _CastKey:
    return dtype, tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in inputs)


def _size(spans: Sequence[Span]) -> int:
    return sum(size for _, size in spans)


class Lookahead:
    """Learns the order of products and casts from one direct call, and then serves that call's capture."""

    def __init__(self, constant_addresses: frozenset[int]) -> None:
        self._constants = constant_addresses
        self._products: list[list[Span]] = []
        self._casts: dict[_CastKey, Sequence[Tensor]] = {}  # of fp32 weights, in order, until reached
        self._begun: dict[_CastKey, Casting] = {}
        self._capturing = False
        self._position = self._prefetched = 0

    @contextlib.contextmanager
    def active(self, capturing: bool) -> Iterator[None]:
        self._capturing = capturing
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _is_whole_weight(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return address in self._constants and tensor.is_contiguous() and address % VECTOR_BYTES == 0

    def _visit(self, weights: Sequence[Tensor]) -> list[Span]:
        if not self._capturing:
            whole = filter(self._is_whole_weight, weights)
            self._products.append([(x.data_ptr(), x.nbytes) for x in whole])
            return []
        own, *later = self._products[self._position : self._position + 3] or [[]]
        self._position += 1
        # A kernel does not finish before its prefetches do, so a short one hands its share to this one.
        wanted = later if later and 2 * _size(later[0]) < _size(own) else later[:1]
        spans = [span for product in wanted[max(self._prefetched - self._position, 0) :] for span in product]
        self._prefetched = max(self._prefetched, self._position + len(wanted))
        return spans[:MAX_SPANS] if _size(spans) <= _MOST_PREFETCHED_BYTES else []

    def _next_cast(self, dtype: torch.dtype) -> Casting | None:
        key = next(iter(self._casts), None)
        if not self._capturing or not key or key[0] != dtype:
            return None
        if key not in self._begun:
            self._begun[key] = Casting(self._casts[key], allocate_copies(self._casts[key], dtype))
        return self._begun[key]

    def _arrive_at_cast(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> Casting | None:
        key = _cast_key(inputs, dtype)
        if self._capturing:
            self._casts.pop(key, None)
            return self._begun.pop(key, None)
        if all(self._is_whole_weight(x) and x.dtype == torch.float32 for x in inputs):
            self._casts[key] = inputs
        return None


_current: contextvars.ContextVar[Lookahead | None] = contextvars.ContextVar("lookahead", default=None)


def is_active() -> bool:
    return _current.get() is not None


def are_ready(*tensors: Tensor | None) -> bool:
    """Whether no kernel in flight can be writing these."""
    current = _current.get()
    if current is None or not current._capturing:
        return False
    return all(tensor is None or tensor.data_ptr() in current._constants for tensor in tensors)


def spans_after(weights: Sequence[Tensor]) -> list[Span]:
    """What the product of these weights should prefetch. Call once for each product, in order."""
    current = _current.get()
    return current._visit(weights) if current else []


def next_cast(dtype: torch.dtype) -> Casting | None:
    """For a product with warps to spare: the next cast of fp32 weights, if that is to this dtype."""
    current = _current.get()
    return current._next_cast(dtype) if current else None


def cast_begun(inputs: Sequence[Tensor], dtype: torch.dtype) -> Casting | None:
    """This cast, if a product has started on it."""
    current = _current.get()
    return current._begun.get(_cast_key(inputs, dtype)) if current else None


def arrive_at_cast(inputs: Sequence[Tensor], dtype: torch.dtype) -> Casting | None:
    """As `cast_begun`, for the op's launch, which must finish it."""
    current = _current.get()
    return current._arrive_at_cast(inputs, dtype) if current else None
