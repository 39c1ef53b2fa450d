"""Launch the kernel of csrc/copies.cuh. Each launch costs the host, so one makes several copies."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from encfuse.ops import driver
from encfuse.ops.kernel import Kernel, Long, Pointer, parameters
from encfuse.ops.layout import ceil_div

_PER_LAUNCH = 4
_BYTES_PER_BLOCK = 256 * 16
_Params = parameters(
    sources=Pointer * _PER_LAUNCH, destinations=Pointer * _PER_LAUNCH, bytes=Long * _PER_LAUNCH
)

KERNEL = Kernel("copies.cuh", "Copies", _Params)


def span_bytes(tensor: Tensor) -> int:
    """From a tensor's first element to the end of its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


def launches(spans: Sequence[tuple[int, int]], device_index: int) -> Iterator[tuple[driver.Launch, slice]]:
    """Each copies its slice of these addresses and sizes onto itself, until either end is aimed elsewhere."""
    for first in range(0, len(spans), _PER_LAUNCH):
        addresses, sizes = zip(*spans[(share := slice(first, first + _PER_LAUNCH))], strict=True)
        blocks = max(ceil_div(max(sizes), _BYTES_PER_BLOCK), 1)
        yield driver.Launch(KERNEL, _Params(addresses, addresses, sizes), device_index, blocks, 0), share
