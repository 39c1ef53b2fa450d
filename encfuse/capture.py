"""Capture calls as CUDA graphs, through the driver.

`torch.cuda.graph` would synchronise, empty the allocator's cache, and make other threads' random ops raise.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from encfuse.ops import copy_inputs, driver
from encfuse.ops.copy_inputs import InputCopies, span_bytes
from encfuse.ops.driver import call

_BYTES_PER_NODE = 8192  # what the driver keeps for one launch of an instantiated graph, generously
_SEGMENT_BYTES = 22 * 2**20  # the allocator takes 2 MB at a time for small tensors, and 20 MB for others

# Capture streams are reused, because cuBLAS keeps a workspace for every stream that it has ever seen.
_idle_streams: defaultdict[int, list[int]] = defaultdict(list)
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_pools_lock = threading.Lock()


def bytes_held(device: torch.device) -> int:
    """By all of a device's graphs."""
    with _pools_lock:
        return sum(pool.bytes_held for pool in _pools if pool.device == device)


def most_growth(peak_bytes: float) -> float:
    """Of a pool, for a graph whose values take this much. The ops' scratch and gaps take as much again."""
    return 2 * peak_bytes + _SEGMENT_BYTES


def device_frees(device: torch.device) -> int:
    """How often the allocator has given memory back to the driver."""
    return int(torch._C._cuda_memoryStats(device.index)["num_device_free"])


def _release_with(owner: object, release: Callable[..., Any], *resources: Any) -> None:
    def relaxed() -> None:
        """The garbage collector may run during anyone's capture, which a release must not spoil."""
        exchange = cu.cuThreadExchangeStreamCaptureMode
        failed, mode = exchange(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        release(*resources)
        if not failed:
            exchange(mode)

    weakref.finalize(owner, relaxed).atexit = False


class _View(NamedTuple):
    """An output, as a view of one of the call's buffers."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    fills_buffer: bool


class Graph:
    """One captured call. It holds addresses and no tensors, so a pool's graphs all share their memory."""

    def __init__(self, recorded: Any, copies: InputCopies, outputs: Sequence[Any]) -> None:
        _release_with(self, cu.cuGraphDestroy, recorded)  # it owns the copies' nodes
        self._executable = call(cu.cuGraphInstantiate, recorded, 0)
        _release_with(self, cu.cuGraphExecDestroy, self._executable)
        self.node_count: int = cu.cuGraphGetNodes(recorded)[2]
        self._copies = copies
        buffers: dict[tuple[int, int], int] = {}
        self._outputs: list[Any] = []
        for output in outputs:
            if isinstance(output, Tensor):
                memory = output.untyped_storage()
                is_first = (place := (memory.data_ptr(), memory.nbytes())) not in buffers
                layout = int(output.storage_offset()), tuple(output.shape), output.stride()
                fills = is_first and span_bytes(output) == memory.nbytes()
                output = _View(buffers.setdefault(place, len(buffers)), output.dtype, *layout, fills)
            self._outputs.append(output)
        self._buffers = list(buffers)

    def _copy_out(self, view: _View, copies: list[Tensor], device: torch.device, stream: int) -> Tensor:
        if view.buffer == len(copies):
            address, size = self._buffers[view.buffer]
            copies.append(
                driver.empty(view.shape, view.strides, view.dtype, device.index)
                if view.fills_buffer
                else driver.empty((size,), (1,), torch.uint8, device.index)
            )
            call(cu.cuMemcpyDtoDAsync, copies[-1].data_ptr(), address, size, stream)
        if view.fills_buffer:
            return copies[-1]
        memory = copies[view.buffer].untyped_storage()
        return driver.empty((0,), (1,), view.dtype, device.index).set_(
            memory, view.offset, view.shape, view.strides
        )

    def run(self, inputs: Sequence[Tensor], device: torch.device, stream: int) -> list[Any]:
        self._copies.aim(self._executable, inputs)
        call(cu.cuGraphLaunch, self._executable, stream)
        copies: list[Tensor] = []
        return [
            self._copy_out(x, copies, device, stream) if isinstance(x, _View) else x for x in self._outputs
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
        _release_with(self, _release, device.index, self._id, self._stream, self._last_use, self._captures)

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

    def _record(self, function: Callable[[list[Tensor]], Sequence[Any]], stand_ins: list[Tensor]) -> Graph:
        call(
            cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        try:
            copies = InputCopies(stand_ins)
            outputs = function(stand_ins)
        except BaseException:
            status, unfinished = cu.cuStreamEndCapture(self._stream)
            if not status:
                cu.cuGraphDestroy(unfinished)
            raise
        return Graph(call(cu.cuStreamEndCapture, self._stream), copies, outputs)

    def capture(
        self,
        key: Any,
        function: Callable[[list[Tensor]], Sequence[Any]],
        inputs: Sequence[Tensor],
    ) -> None:
        """Record `function` on stand-ins for the inputs. Nothing runs."""
        stream = torch.cuda.ExternalStream(self._stream, self.device)
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(stream), self._on_device:
            driver.load(copy_inputs.KERNEL, self.device.index)
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._id)
            self._captures.append(None)
            try:
                graph = self._record(function, [x.new_empty_strided(x.shape, x.stride()) for x in inputs])
            finally:
                torch._C._cuda_endAllocateToPool(self.device.index, self._id)
                segments = torch.cuda.memory_snapshot(self._id, include_traces=False)
                self.memory_bytes = sum(segment["total_size"] for segment in segments)
            self.graphs[key] = graph
            self._node_count += graph.node_count
