"""Repeat a direct call's launches on other memory.

Checking a call, choosing its tiles and filling in its parameters takes far longer than launching it. All of
that depends only on shapes, so it is done once, and later calls change just the addresses.
"""

import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from encfuse.ops import driver
from encfuse.ops.kernel import Pointer, TensorMap
from encfuse.ops.layout import VECTOR_BYTES

_KINDS_KEPT = 256
_CALLS_KEPT_OF_A_KIND = 8
_MAP_ALIGNMENT = 64
_precision = torch._C._get_fp32_precision_getter


def _skeleton(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """The arguments without their tensors, which are collected."""
    skeleton: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            argument = Tensor
        elif type(argument) is list:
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


def _setter(place: int, is_map: bool) -> Callable[[int], Any]:
    if is_map:
        return functools.partial(driver.call, cu.cuTensorMapReplaceAddress, cu.CUtensorMap(_ptr=place))
    return functools.partial(setattr, Pointer.from_address(place), "value")


class Recording:
    def __init__(
        self, inputs: Sequence[Tensor], outputs: Any, journal: Sequence[Tensor | driver.Launch]
    ) -> None:
        """Raises KeyError if a launch used undeclared memory, such as a copy of an input."""
        self._structure = None if isinstance(outputs, Tensor) else type(outputs)
        made = list(outputs) if self._structure else [outputs]
        self._output_count = len(made)
        tensors = [*inputs, *made]
        self._setters: list[list[Callable[[int], Any]]] = [[] for _ in tensors]
        self._launches: list[driver.Launch] = []
        for entry in journal:
            if isinstance(entry, Tensor):
                tensors.append(entry)
                self._setters.append([])
                continue
            params = entry[1]
            room = ctypes.create_string_buffer(ctypes.sizeof(params) + _MAP_ALIGNMENT)
            own = type(params).from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
            ctypes.memmove(ctypes.addressof(own), ctypes.addressof(params), ctypes.sizeof(params))
            known = {
                tensor.data_ptr(): setters for tensor, setters in zip(tensors, self._setters, strict=True)
            }
            for offset, is_map in _address_fields(type(params)):
                if address := Pointer.from_buffer(own, offset).value:
                    known[address].append(_setter(ctypes.addressof(own) + offset, is_map))
            self._launches.append((entry[0], own, *entry[2:]))
        self._layouts = [
            (tuple(x.shape), x.stride(), x.dtype, x.get_device()) for x in tensors[len(inputs) :]
        ]
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._on_device = driver.OnDevice(inputs[0].get_device())
        self._lock = threading.Lock()

    def _move_to(self, addresses: list[int]) -> None:
        for index, address in enumerate(addresses):
            if address != self._addresses[index]:
                for setter in self._setters[index]:
                    setter(address)
                self._addresses[index] = address

    def run(self, addresses: list[int]) -> Any:
        made = list(itertools.starmap(driver.empty, self._layouts))
        addresses += map(Tensor.data_ptr, made)
        with self._lock, self._on_device:
            if addresses != self._addresses:
                self._move_to(addresses)
            for launch in self._launches:
                driver.launch(*launch)
        return self._structure(made[: self._output_count]) if self._structure else made[0]


# By all but the tensors' layouts, which one C++ call then checks. None marks a call that cannot be recorded.
_recordings: dict[Any, list[tuple[Callable[..., bool], Recording | None]]] = {}
forget = _recordings.clear


def call(launch: Callable[[Any, Sequence[Any]], Any], op: Any, arguments: Sequence[Any]) -> Any:
    """`launch(op, arguments)`, which must start work on the device only through `driver.launch`."""
    tensors: list[Tensor] = []
    kind = op, _skeleton(arguments, tensors), tensors[0].shape, _precision("cuda", "matmul")
    addresses = list(map(Tensor.data_ptr, tensors))
    if functools.reduce(operator.or_, addresses) % VECTOR_BYTES:
        return launch(op, arguments)
    for fits, recording in (known := _recordings.get(kind, [])):
        if fits(*tensors):
            return recording.run(addresses) if recording else launch(op, arguments)
    if len(set(addresses)) < len(addresses):  # a parameter could stand for either of two inputs
        return launch(op, arguments)

    with driver.keeping_journal() as journal:
        outputs = launch(op, arguments)
    try:
        recording = Recording(tensors, outputs, journal) if journal else None
    except KeyError:
        recording = None
    if len(_recordings) >= _KINDS_KEPT:
        forget()
    fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    _recordings[kind] = [(fits, recording), *known][:_CALLS_KEPT_OF_A_KIND]
    return outputs
