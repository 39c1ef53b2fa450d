"""What a matrix product inside one of our CUDA graphs may know about its weights and those that follow.

A graph starts only after all earlier work, and never writes its weights. So a kernel in it may load its own
before the dependency wait, and may bring later kernels' into L2. Anywhere else it does neither.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from torch import Tensor

MAX_SPANS = 4
_MOST_PREFETCHED_BYTES = 16 * 2**20  # a third of L2

Span = tuple[int, int]
"""An address and a size in bytes."""


def _size(spans: Sequence[Span]) -> int:
    return sum(size for _, size in spans)


class Lookahead:
    """Learns the order of the products from one direct call, and then serves the capture of that call."""

    def __init__(self, constant_addresses: frozenset[int]) -> None:
        self._constants = constant_addresses
        self._products: list[list[Span]] = []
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

    def _visit(self, weights: Sequence[Tensor]) -> list[Span]:
        if not self._capturing:
            whole = (x for x in weights if x.data_ptr() in self._constants and x.is_contiguous())
            self._products.append([(x.data_ptr(), x.nbytes) for x in whole])
            return []
        own, *later = self._products[self._position : self._position + 3] or [[]]
        self._position += 1
        # A kernel does not finish before its prefetches do, so a short one hands its share to this one.
        wanted = later if later and 2 * _size(later[0]) < _size(own) else later[:1]
        spans = [span for product in wanted[max(self._prefetched - self._position, 0) :] for span in product]
        self._prefetched = max(self._prefetched, self._position + len(wanted))
        return spans[:MAX_SPANS] if _size(spans) <= _MOST_PREFETCHED_BYTES else []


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
