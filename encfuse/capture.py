"""Capture calls as CUDA graphs, through the driver.

`torch.cuda.graph` would synchronise, empty the allocator's cache, and make other threads' random ops raise.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from encfuse.ops import driver
from encfuse.ops.driver import call

_BYTES_PER_NODE = 8192  # what the driver keeps for one launch of an instantiated graph, generously

# Capture streams are reused, because cuBLAS keeps a workspace for every stream that it has ever seen.
_idle_streams: defaultdict[int, list[int]] = defaultdict(list)
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_pools_lock = threading.Lock()


def bytes_held(device: torch.device) -> int:
    """By all of a device's graphs."""
    with _pools_lock:
        return sum(pool.bytes_held for pool in _pools if pool.device == device)


def device_frees(device: torch.device) -> int:
    """How often the allocator has given memory back to the driver."""
    return int(torch._C._cuda_memoryStats(device.index)["num_device_free"])


def span_bytes(tensor: Tensor) -> int:
    """From a tensor's first element to the end of its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


@dataclass(frozen=True)
class _View:
    """An output, as a view of one of the call's buffers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Graph:
    """One captured call. It holds addresses and no tensors, so a pool's graphs all share their memory."""

    def __init__(self, executable: Any, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> None:
        self._executable = executable
        weakref.finalize(self, cu.cuGraphExecDestroy, executable).atexit = False
        self._inputs = [(tensor.data_ptr(), span_bytes(tensor)) for tensor in inputs]
        buffers: dict[tuple[int, int], int] = {}
        self._outputs: list[Any] = []
        for output in outputs:
            if isinstance(output, Tensor):
                memory = output.untyped_storage()
                buffer = buffers.setdefault((memory.data_ptr(), memory.nbytes()), len(buffers))
                output = _View(
                    buffer, output.dtype, output.shape, output.stride(), int(output.storage_offset())
                )
            self._outputs.append(output)
        self._buffers = list(buffers)

    def run(self, inputs: Sequence[Tensor], device: torch.device, stream: int) -> list[Any]:
        for tensor, (address, size) in zip(inputs, self._inputs, strict=True):
            call(cu.cuMemcpyDtoDAsync, address, tensor.data_ptr(), size, stream)
        call(cu.cuGraphLaunch, self._executable, stream)
        copies = []
        for address, size in self._buffers:
            copies.append(torch.empty(size, dtype=torch.uint8, device=device).untyped_storage())
            call(cu.cuMemcpyDtoDAsync, copies[-1].data_ptr(), address, size, stream)
        return [
            torch.empty(0, dtype=view.dtype, device=device).set_(
                copies[view.buffer], view.offset, view.shape, view.strides
            )
            if isinstance(view, _View)
            else view
            for view in self._outputs
        ]


def _release(
    device_index: int, pool_id: tuple[int, int], stream: int, last_use: Any, captures: list[None]
) -> None:
    for _ in captures:
        torch._C._cuda_releasePool(device_index, pool_id)
    cu.cuEventDestroy(last_use)
    _idle_streams[device_index].append(stream)


class Pool:
    """The memory of one set of weights' graphs. Their launches are put in order, since they share it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: dict[Any, Graph] = {}
        self.memory_bytes = 0
        self._node_count = 0
        self._id = torch.cuda.graph_pool_handle()
        self._captures: list[None] = []  # the allocator counts each as one use of the pool
        self._lock = threading.Lock()
        self._on_device = driver.OnDevice(device.index)
        self._last_stream: int | None = None
        with self._on_device, _pools_lock:
            self._last_use = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            idle = _idle_streams[device.index]
            self._stream = (
                idle.pop() if idle else int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            )
            _pools.add(self)
        resources = (device.index, self._id, self._stream, self._last_use, self._captures)
        weakref.finalize(self, _release, *resources).atexit = False

    @property
    def bytes_held(self) -> int:
        return self.memory_bytes + self._node_count * _BYTES_PER_NODE

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Any]:
        stream = driver.current_stream(self.device.index)
        with self._lock, self._on_device:
            if stream != self._last_stream:
                call(cu.cuStreamWaitEvent, stream, self._last_use, 0)
            try:
                return graph.run(inputs, self.device, stream)
            finally:
                self._last_stream = stream
                call(cu.cuEventRecord, self._last_use, stream)

    def _record(self, work: Callable[[], Sequence[Any]]) -> tuple[Any, Sequence[Any]]:
        """Return the driver's graph of the work, and the work's outputs."""
        call(
            cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        try:
            outputs = work()
        except BaseException:
            status, unfinished = cu.cuStreamEndCapture(self._stream)
            if not status:
                cu.cuGraphDestroy(unfinished)
            raise
        return call(cu.cuStreamEndCapture, self._stream), outputs

    def capture(
        self,
        key: Any,
        function: Callable[[list[Tensor]], Sequence[Any]],
        inputs: Sequence[Tensor],
    ) -> None:
        """Record `function` on stand-ins for the inputs. Nothing runs."""
        stream = torch.cuda.ExternalStream(self._stream, self.device)
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(stream), self._on_device:
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._id)
            self._captures.append(None)
            try:
                stand_ins = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
                recorded, outputs = self._record(lambda: function(stand_ins))
            finally:
                torch._C._cuda_endAllocateToPool(self.device.index, self._id)
                segments = torch.cuda.memory_snapshot(self._id, include_traces=False)
                self.memory_bytes = sum(segment["total_size"] for segment in segments)
            try:
                self.graphs[key] = Graph(call(cu.cuGraphInstantiate, recorded, 0), stand_ins, outputs)
                self._node_count += cu.cuGraphGetNodes(recorded)[2]
            finally:
                cu.cuGraphDestroy(recorded)
