"""Capture calls as CUDA graphs, through the driver.

`torch.cuda.graph` would synchronise, empty the allocator's cache, and make other threads' random ops raise.
"""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from encfuse.ops import copies, driver
from encfuse.ops.driver import call
from encfuse.ops.graph_inputs import GraphInputs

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


def mappings_of(memory: torch.UntypedStorage) -> tuple[int, ...]:
    """Where the driver's mappings start that hold its first and its last byte."""
    ends = memory.data_ptr(), memory.data_ptr() + memory.nbytes() - 1
    with driver.OnDevice(memory.device.index):
        return tuple(int(call(cu.cuMemGetAddressRange, address)) for address in ends if memory.nbytes())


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

    def __init__(self, recorded: Any, inputs: GraphInputs, outputs: Sequence[Any], device_index: int) -> None:
        _release_with(self, cu.cuGraphDestroy, recorded)  # it owns the nodes that read the inputs
        self._executable = call(cu.cuGraphInstantiate, recorded, 0)
        _release_with(self, cu.cuGraphExecDestroy, self._executable)
        self.node_count: int = cu.cuGraphGetNodes(recorded)[2]
        self._inputs, self._device_index = inputs, device_index
        buffers: dict[tuple[int, int], int] = {}
        self._layouts: list[tuple[Any, ...]] = []  # of the buffers' copies
        self._outputs: list[Any] = []
        for output in outputs:
            if isinstance(output, Tensor):
                memory, layout = output.untyped_storage(), (tuple(output.shape), output.stride())
                is_first = (place := (memory.data_ptr(), memory.nbytes())) not in buffers
                fills = is_first and copies.span_bytes(output) == memory.nbytes()
                if is_first:
                    whole = (*layout, output.dtype) if fills else ((memory.nbytes(),), (1,), torch.uint8)
                    self._layouts.append((*whole, device_index))
                buffer = buffers.setdefault(place, len(buffers))
                output = _View(buffer, output.dtype, int(output.storage_offset()), *layout, fills)
            self._outputs.append(output)
        self._copies_out = list(copies.launches(list(buffers), device_index))

    def _take(self, view: _View, buffers: list[Tensor]) -> Tensor:
        if view.fills_buffer:
            return buffers[view.buffer]
        blank = driver.empty((0,), (1,), view.dtype, self._device_index)
        return blank.set_(buffers[view.buffer].untyped_storage(), view.offset, view.shape, view.strides)

    def run(self, inputs: Sequence[Tensor], stream: int) -> list[Any]:
        self._inputs.aim(self._executable, inputs)
        call(cu.cuGraphLaunch, self._executable, stream)
        buffers = list(itertools.starmap(driver.empty, self._layouts))
        for launch, share in self._copies_out:
            launch.params.destinations = tuple(map(Tensor.data_ptr, buffers[share]))
            launch.start(stream)
        return [self._take(x, buffers) if isinstance(x, _View) else x for x in self._outputs]


def _release(
    device_index: int, pool_id: tuple[int, int], stream: int, last_use: Any, captures: list[None]
) -> None:
    for _ in captures:
        torch._C._cuda_releasePool(device_index, pool_id)
    cu.cuEventDestroy(last_use)
    _idle_streams[device_index].append(stream)


def _stand_in(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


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
                return graph.run(inputs, stream)
            finally:
                self._last_stream = stream
                call(cu.cuEventRecord, self._last_use, stream)

    def _record(
        self,
        function: Callable[[list[Tensor]], Sequence[Any]],
        stand_ins: list[Tensor],
        uncopied: Collection[int],
    ) -> Graph:
        call(
            cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        try:
            with (inputs := GraphInputs(stand_ins, uncopied, self._stream)).finding_readers():
                outputs = function(stand_ins)
        except BaseException:
            status, unfinished = cu.cuStreamEndCapture(self._stream)
            if not status:
                cu.cuGraphDestroy(unfinished)
            raise
        return Graph(call(cu.cuStreamEndCapture, self._stream), inputs, outputs, self.device.index)

    def capture(
        self,
        key: Any,
        function: Callable[[list[Tensor]], Sequence[Any]],
        inputs: Sequence[Tensor],
        uncopied: Collection[int],
    ) -> None:
        """Record `function` on stand-ins for the inputs. Nothing runs."""
        outside_pool = {index: _stand_in(inputs[index]) for index in uncopied}
        stream = torch.cuda.ExternalStream(self._stream, self.device)
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(stream), self._on_device:
            driver.load(copies.KERNEL, self.device.index)
            torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._id)
            self._captures.append(None)
            try:
                stand_ins = [
                    outside_pool[at] if at in uncopied else _stand_in(x) for at, x in enumerate(inputs)
                ]
                graph = self._record(function, stand_ins, uncopied)
            finally:
                torch._C._cuda_endAllocateToPool(self.device.index, self._id)
                segments = torch.cuda.memory_snapshot(self._id, include_traces=False)
                self.memory_bytes = sum(segment["total_size"] for segment in segments)
            self.graphs[key] = graph
            self._node_count += graph.node_count
