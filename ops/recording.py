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

from encfuse.ops import driver
from encfuse.ops.kernel import Pointer, TensorMap
from encfuse.ops.layout import VECTOR_BYTES

_CALLS_KEPT = 1024
_MAP_ALIGNMENT = 64


def describe(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """All about a call but its addresses. Collects its tensors."""
    description: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
            argument = argument.shape, argument.stride(), argument.dtype, argument.get_device()
        elif type(argument) is list:
            argument = describe(argument, tensors)
        description.append(argument)
    return tuple(description)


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


_recordings: dict[Any, Recording | None] = {}
forget = _recordings.clear


def call(launch: Callable[..., Any], *arguments: Any) -> Any:
    """`launch(*arguments)`, which must start work on the device only through `driver.launch`."""
    tensors: list[Tensor] = []
    key = describe(arguments, tensors), torch.backends.cuda.matmul.fp32_precision
    addresses = list(map(Tensor.data_ptr, tensors))
    is_aligned = not functools.reduce(operator.or_, addresses) % VECTOR_BYTES
    if is_aligned and (recording := _recordings.get(key)):
        return recording.run(addresses)
    # Where two inputs share an address, a parameter could stand for either.
    if key in _recordings or not is_aligned or len(set(addresses)) < len(addresses):
        return launch(*arguments)

    with driver.keeping_journal() as journal:
        outputs = launch(*arguments)
    if len(_recordings) >= _CALLS_KEPT:
        forget()
    try:
        _recordings[key] = Recording(tensors, outputs, journal)
    except KeyError:
        _recordings[key] = None
    return outputs
