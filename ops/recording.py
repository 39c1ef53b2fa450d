"""Repeat a direct call's launches on other memory.

Checking a call, choosing its tiles and filling in its parameters takes far longer than launching it. All of
that depends only on shapes, so it is done once, and later calls change just the addresses.
"""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.overrides import has_torch_function

from encfuse.ops import driver, lookahead
from encfuse.ops.kernel import Pointer, TensorMap
from encfuse.ops.layout import VECTOR_BYTES, round_up

_KINDS_KEPT = 256
_CALLS_KEPT_OF_A_KIND = 8
_MAP_ALIGNMENT = 64
_SCRATCH_ALIGNMENT = 512  # as the allocator's
_SEQUENCES = (list, tuple)
_precision = torch._C._get_fp32_precision_getter


def _skeleton(arguments: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """The arguments without their tensors, which are collected."""
    skeleton: list[Any] = []
    for argument in arguments:
        if argument is None:
            pass
        elif isinstance(argument, Tensor):
            tensors.append(argument)
            argument = Tensor
        elif isinstance(argument, _SEQUENCES):
            argument = _skeleton(argument, tensors)
        skeleton.append(argument)
    return tuple(skeleton)


@functools.cache
def _address_fields(kind: Any) -> list[tuple[int, bool]]:
    """The offset of each address in a C type, and whether a tensor map holds it."""
    if kind in (Pointer, TensorMap):
        return [(0, kind is TensorMap)]
    if issubclass(kind, ctypes.Array):
        members = [(index * ctypes.sizeof(kind._type_), kind._type_) for index in range(kind._length_)]
    else:
        members = [(getattr(kind, name).offset, member) for name, member in getattr(kind, "_fields_", ())]
    return [
        (start + offset, is_map) for start, member in members for offset, is_map in _address_fields(member)
    ]


def _setter(place: int, is_map: bool, shift: int) -> Callable[[int], Any]:
    """Takes the address of an allocation, and writes that of the place `shift` bytes into it."""
    if is_map:
        tensor_map = cu.CUtensorMap(_ptr=place)
        return lambda address: driver.call(cu.cuTensorMapReplaceAddress, tensor_map, address + shift)
    pointer = Pointer.from_address(place)
    return lambda address: setattr(pointer, "value", address + shift)


def _aligned_copy(params: ctypes.Structure) -> ctypes.Structure:
    room = ctypes.create_string_buffer(ctypes.sizeof(params) + _MAP_ALIGNMENT)
    copy = type(params).from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
    ctypes.memmove(ctypes.addressof(copy), ctypes.addressof(params), ctypes.sizeof(params))
    return copy


def _locate(address: int, memory: list[tuple[Tensor, int, int]]) -> tuple[int, int]:
    """From tensors with the index of their allocation and their offset in it, the same for an address."""
    places = {
        (index, start + offset)
        for tensor, index, start in memory
        if 0 <= (offset := address - tensor.data_ptr()) < (tensor.nbytes if tensor.is_contiguous() else 1)
    }
    if len(places) != 1:
        raise KeyError(address)
    return places.pop()


class Recording:
    """A call's memory is its inputs, its outputs, and one allocation for all of its scratch."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Any, journal: driver.Journal) -> None:
        """Raises KeyError if a launch used undeclared memory, such as a copy of an input."""
        self._structure = None if isinstance(outputs, Tensor) else type(outputs)
        made = list(outputs) if self._structure else [outputs]
        self._output_count, self._device = len(made), inputs[0].get_device()
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype, self._device) for x in made]
        memory = [(x, index, 0) for index, x in enumerate([*inputs, *made])]
        scratch_index, scratch_bytes = len(inputs) + len(made), 0
        self._setters: list[list[Callable[[int], Any]]] = [[] for _ in range(scratch_index + 1)]
        self._launches: list[driver.Launch] = []
        for step in journal.steps:
            if isinstance(step, Tensor):
                memory.append((step, scratch_index, scratch_bytes))
                scratch_bytes += round_up(step.nbytes, _SCRATCH_ALIGNMENT)
                continue
            step.use(params := _aligned_copy(step.params))
            self._launches.append(step)
            for offset, is_map in _address_fields(type(params)):
                if address := Pointer.from_buffer(params, offset).value:
                    lead = journal.leads.get(bytes(TensorMap.from_buffer(params, offset)), 0) if is_map else 0
                    index, shift = _locate(address + lead, memory)
                    setter = _setter(ctypes.addressof(params) + offset, is_map, shift - lead)
                    self._setters[index].append(setter)
        if scratch_bytes:
            self._layouts.append(((scratch_bytes,), (1,), torch.uint8, self._device))
        self._addresses = [-1] * (len(inputs) + len(self._layouts))
        self._on_device = driver.OnDevice(self._device)
        self._lock = threading.Lock()

    def _move_to(self, addresses: list[int]) -> None:
        for index, address in enumerate(addresses):
            if address != self._addresses[index]:
                for setter in self._setters[index]:
                    setter(address)
                self._addresses[index] = address

    def _start(self, addresses: list[int], stream: int) -> None:
        with self._lock:
            if addresses != self._addresses:
                self._move_to(addresses)
            for launch in self._launches:
                launch.start(stream)

    def run(self, addresses: list[int]) -> Any:
        made = list(itertools.starmap(driver.empty, self._layouts))
        addresses += map(Tensor.data_ptr, made)
        stream = driver.current_stream(self._device)
        if self._on_device.is_current():
            self._start(addresses, stream)
        else:
            with self._on_device:
                self._start(addresses, stream)
        return self._structure(made[: self._output_count]) if self._structure else made[0]


# By all but the tensors' layouts, which one C++ call then checks. None marks a call that cannot be recorded.
_recordings: dict[Any, list[tuple[Callable[..., bool], Recording | None]]] = {}
forget = _recordings.clear


def _kind(op: Any, arguments: Iterable[Any], tensors: list[Tensor]) -> Any:
    return op, _skeleton(arguments, tensors), tensors[0].shape, _precision("cuda", "matmul")


def _aligned_addresses(tensors: list[Tensor]) -> list[int] | None:
    addresses = list(map(Tensor.data_ptr, tensors))
    return None if math.gcd(*addresses) % VECTOR_BYTES else addresses


def repeat(op: Any, arguments: Iterable[Any]) -> Any:
    """The outputs, if the dispatcher has brought just such a call to `call` before. Otherwise None.

    A recording's check includes the tensors' dispatch keys and the thread's.
    """
    if lookahead.is_active() or torch.compiler.is_compiling() or torch._C._autograd._profiler_enabled():
        return None
    tensors: list[Tensor] = []
    try:
        known = _recordings.get(_kind(op, arguments, tensors), ())
    except (IndexError, TypeError):  # the dispatcher will say what is wrong
        return None
    if has_torch_function(tensors) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return None
    for fits, recording in known:
        if recording and fits(*tensors) and (addresses := _aligned_addresses(tensors)):
            return recording.run(addresses)
    return None


def call(launch: Callable[[Any, Sequence[Any]], Any], op: Any, arguments: Sequence[Any]) -> Any:
    """`launch(op, arguments)`, which must start work on the device only through `driver.launch`."""
    tensors: list[Tensor] = []
    known = _recordings.get(kind := _kind(op, arguments, tensors), [])
    if not (addresses := _aligned_addresses(tensors)):
        return launch(op, arguments)
    for fits, recording in known:
        if fits(*tensors):
            return recording.run(addresses) if recording else launch(op, arguments)
    if len(set(addresses)) < len(addresses):  # a parameter could stand for either of two inputs
        return launch(op, arguments)

    with driver.keeping_journal() as journal:
        outputs = launch(op, arguments)
    try:
        recording = Recording(tensors, outputs, journal) if journal.steps else None
    except KeyError:
        recording = None
    if len(_recordings) >= _KINDS_KEPT:
        forget()
    fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    _recordings[kind] = [(fits, recording), *known][:_CALLS_KEPT_OF_A_KIND]
    return outputs
