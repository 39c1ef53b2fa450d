"""Copy a call's inputs from inside its CUDA graph. A launch of its own would cost the host as much again."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu
from torch import Tensor

from encfuse.ops import driver
from encfuse.ops.kernel import Kernel, Long, Pointer, parameters
from encfuse.ops.layout import ceil_div

_PER_NODE = 4
_BYTES_PER_BLOCK = 256 * 16
_Params = parameters(sources=Pointer * _PER_NODE, destinations=Pointer * _PER_NODE, bytes=Long * _PER_NODE)

KERNEL = Kernel("copy_inputs.cuh", "CopyInputs", _Params)


def span_bytes(tensor: Tensor) -> int:
    """From a tensor's first element to the end of its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


class _CopyNode:
    def __init__(self, stand_ins: Sequence[Tensor]) -> None:
        device, sizes = stand_ins[0].device, tuple(map(span_bytes, stand_ins))
        self._sources = tuple(map(Tensor.data_ptr, stand_ins))
        self._params = _Params(self._sources, self._sources, sizes)
        driver.launch(KERNEL, self._params, device, max(ceil_div(max(sizes), _BYTES_PER_BLOCK), 1))
        self._node = cu.CUgraphNode(int(cu.cuStreamGetCaptureInfo(driver.current_stream(device.index))[4][0]))
        self._argument = ctypes.c_void_p(ctypes.addressof(self._params))
        self._launch = driver.call(cu.cuGraphKernelNodeGetParams, self._node)
        self._launch.kernelParams = ctypes.addressof(self._argument)

    def aim(self, executable: Any, sources: tuple[int, ...]) -> None:
        if sources != self._sources:
            self._params.sources = sources
            driver.call(cu.cuGraphExecKernelNodeSetParams, executable, self._node, self._launch)
            self._sources = sources


class InputCopies:
    """Adds itself to the capture in progress."""

    def __init__(self, stand_ins: Sequence[Tensor]) -> None:
        shares = (slice(first, first + _PER_NODE) for first in range(0, len(stand_ins), _PER_NODE))
        self._nodes = [(_CopyNode(stand_ins[share]), share) for share in shares]

    def aim(self, executable: Any, inputs: Sequence[Tensor]) -> None:
        """Affects later launches only."""
        for node, share in self._nodes:
            node.aim(executable, tuple(map(Tensor.data_ptr, inputs[share])))
