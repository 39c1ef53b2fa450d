"""Load and launch kernels through the CUDA driver."""

import contextlib
import contextvars
import ctypes
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from encfuse.ops import build
from encfuse.ops.kernel import Kernel, TensorMap
from encfuse.ops.operand import Operand

MAX_SHARED_BYTES = 227 * 1024
EXCLUSIVE_SHARED_BYTES = 114 * 1024
"""More than half a multiprocessor's. A kernel that starts early is placed wherever there is room, and
two of its blocks on one multiprocessor would take twice as long while others stand idle."""
_H100_MULTIPROCESSORS = 132

MAX_STAGES = 16
BARRIER_BYTES = 1024  # at the start of a pipelined kernel's shared memory


class DriverError(RuntimeError):
    pass


def call(function: Any, *arguments: Any) -> Any:
    """Call a driver function, and return its first result if it has one."""
    results = function(*arguments)
    if results[0]:
        raise DriverError(f"{function.__name__} failed: {results[0].name}")
    return results[1] if len(results) > 1 else None


def blocks_that_fit(shared_bytes: int) -> int:
    """On one multiprocessor. The system takes a kilobyte for each."""
    return (MAX_SHARED_BYTES + 1024) // (shared_bytes + 1024)


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether our kernels run on a device. For a GPU on which they do not, warns once."""
    if device.type != "cuda":
        return False
    if torch.cuda.get_device_capability(device) != (9, 0):
        name = torch.cuda.get_device_name(device)
        reason = f"its kernels need a Hopper GPU (H100, H200), and {device} is a {name}"
    elif missing := build.missing_compiler():
        reason = missing
    else:
        return True
    warnings.warn(f"encfuse falls back to PyTorch's kernels: {reason}.", stacklevel=1)
    return False


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Without a GPU, kernels are chosen as for an H100."""
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    return _H100_MULTIPROCESSORS


@functools.cache
def context(device_index: int) -> Any:
    return call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, device_index))


class OnDevice:
    """Makes a device current for the driver, also in a thread that has never used CUDA."""

    def __init__(self, device_index: int) -> None:
        self._index, self._context = device_index, context(device_index)

    def is_current(self) -> bool:
        """For PyTorch too."""
        return bool(cu.cuCtxGetCurrent()[1] == self._context and torch._C._cuda_getDevice() == self._index)

    def __enter__(self) -> None:
        call(cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()


def empty(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device_index: int
) -> torch.Tensor:
    """Inductor's way to allocate takes a third of the time, and knows only PyTorch's current device."""
    if torch._C._cuda_getDevice() != device_index:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_index)
    tensor: torch.Tensor = _empty_strided_cuda(shape, strides, dtype)
    return tensor


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


@functools.cache
def load(kernel: Kernel, device_index: int) -> tuple[Any, int]:
    """Return the function, and its threads per block."""
    module = call(cu.cuModuleLoadData, build.cubin(kernel))
    function = call(cu.cuModuleGetFunction, module, kernel.name.encode())
    attribute = cu.CUfunction_attribute
    static = call(cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    dynamic = MAX_SHARED_BYTES - static
    call(cu.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    # Kernels overlap on a multiprocessor only if they agree on how it splits its L1 from its shared memory.
    call(cu.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    return function, call(cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)


@functools.lru_cache(maxsize=1024)
def _configuration(sizes: tuple[int, int, int], stream: int) -> Any:
    blocks, threads, shared_bytes = sizes
    dependent = cu.CUlaunchAttribute()
    dependent.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cu.CUstream(stream)
    config.attrs, config.numAttrs = [dependent], 1
    return config


class Launch:
    """A kernel and its arguments. `params` is read at each start."""

    def __init__(
        self, kernel: Kernel, params: ctypes.Structure, device_index: int, blocks: int, shared_bytes: int
    ) -> None:
        self.kernel = kernel
        self._function, threads = load(kernel, device_index)
        self._sizes = blocks, threads, shared_bytes
        self._stream, self._config = -1, None
        self._argument = ctypes.c_void_p()
        self._arguments = ctypes.addressof(self._argument)
        self.use(params)

    def use(self, params: ctypes.Structure) -> None:
        self.params, self._argument.value = params, ctypes.addressof(params)

    def start(self, stream: int) -> None:
        if stream != self._stream:  # quicker than the cache, for a launch that is repeated
            self._stream, self._config = stream, _configuration(self._sizes, stream)
        if status := cu.cuLaunchKernelEx(self._config, self._function, self._arguments, 0)[0]:
            raise DriverError(f"launching {self.kernel.name} failed: {status.name}")


@dataclass
class Journal:
    """What one call of an op has done."""

    steps: list[torch.Tensor | Launch] = field(default_factory=list)
    """Scratch tensors and launches, in order."""
    leads: dict[bytes, int] = field(default_factory=dict)
    """For a tensor map that starts before its tensor, by how many bytes."""


_journal: contextvars.ContextVar[Journal | None] = contextvars.ContextVar("journal", default=None)


@contextlib.contextmanager
def keeping_journal() -> Iterator[Journal]:
    token = _journal.set(journal := Journal())
    try:
        yield journal
    finally:
        _journal.reset(token)


def scratch(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Memory that an op's kernels pass between them."""
    tensor = like.new_empty(shape, dtype=dtype)
    if journal := _journal.get():
        journal.steps.append(tensor)
    return tensor


def launch(
    kernel: Kernel, params: ctypes.Structure, device: torch.device, blocks: int, shared_bytes: int = 0
) -> None:
    """Launch on PyTorch's current stream. The device must be current: see `OnDevice`."""
    step = Launch(kernel, params, device.index, blocks, shared_bytes)
    step.start(current_stream(device.index))
    if journal := _journal.get():
        journal.steps.append(step)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@functools.lru_cache(maxsize=4096)
def _encode(
    start: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], operand: Operand
) -> Any:
    rank, types = len(shape), cu.CUtensorMapDataType
    as_bits = getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * operand.element_bytes}")
    # The stride of a dimension of one element is arbitrary in PyTorch, and must be aligned here.
    byte_strides = [
        operand.element_bytes * stride if size > 1 else 16
        for size, stride in zip(shape, strides, strict=True)
    ]
    encoded = call(
        cu.cuTensorMapEncodeTiled,
        # The copy engine rounds to TF32, where the tensor cores would truncate.
        types.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if operand is Operand.TF32 else as_bits,
        rank,
        start,
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride) for stride in reversed(byte_strides[:-1])],
        [cu.cuuint32_t(size) for size in (operand.panel_columns, *reversed(box), 1, 1, 1)[:rank]],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(TensorMap)))


def panel_map(tensor: torch.Tensor, box: tuple[int, ...], operand: Operand) -> Any:
    """The tensor map that loads panels, whose rows span `box` of the dimensions before the last."""
    return _encode(tensor.data_ptr(), tensor.shape, tensor.stride(), box, operand)


def packed_panel_map(tensor: torch.Tensor, box: tuple[int, ...], operand: Operand) -> Any:
    """For packed (batch, heads, length, head size), as csrc/attention.cuh describes it.

    The map starts before the tensor, at rows that are never asked for.
    """
    (batch, *sizes), (_, *strides) = tensor.shape, tensor.stride()
    lead, shape = sizes[1] * strides[1] * operand.element_bytes, (batch * sizes[1] + 1, *sizes)
    encoded = _encode(tensor.data_ptr() - lead, shape, (strides[1], *strides), box, operand)
    if journal := _journal.get():
        journal.leads[bytes(encoded)] = lead
    return encoded
