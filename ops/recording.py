"""Repeat a direct call's launches on other memory.

Checking a call, choosing its tiles and filling in its parameters takes far longer than launching it. All of
that depends only on shapes, so it is done once, and later calls change just the addresses. Loops over
the arguments would still take as long as the launch, so each call gets two straight-line functions.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cu
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.overrides import has_torch_function

from encfuse.ops import driver, lookahead
from encfuse.ops.kernel import Pointer, TensorMap
from encfuse.ops.layout import VECTOR_BYTES, round_up

_KINDS_KEPT = 256
_CALLS_KEPT_OF_A_KIND = 16
_MAP_ALIGNMENT = 64
_SCRATCH_ALIGNMENT = 512  # as the allocator's

type Matcher = Callable[[Sequence[Any]], Sequence[Tensor] | None]
type Repeater = Callable[..., Any]


class _Source:
    """Writes a function. Values reach it by name, and never as text."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        self._values[name := f"_{len(self._values)}"] = value
        return name

    def function(self, parameters: str, lines: Iterable[str]) -> Any:
        exec("\n ".join([f"def function({parameters}):", *lines]), self._values)
        return self._values["function"]


def _listed(prefix: str, count: int) -> str:
    return "".join(f"{prefix}{index}, " for index in range(count))


def _pattern(argument: Any, tensors: list[Tensor], scalars: list[Any]) -> str:
    """For a `match` statement. What it captures is collected."""
    if argument is None:
        return "None"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(_pattern(item, tensors, scalars) for item in argument)}]"
    prefix, seen = ("t", tensors) if isinstance(argument, Tensor) else ("s", scalars)
    seen.append(argument)
    return f"{prefix}{len(seen) - 1}"


def _matcher(arguments: Sequence[Any]) -> Matcher:
    """Returns the tensors of any call that differs from this one only in their addresses."""
    tensors, scalars, source = list[Tensor](), list[Any](), _Source()
    structure, own = _pattern(arguments, tensors, scalars), _listed("t", len(tensors))
    # This checks layouts, and the dispatch keys of the tensors and of the thread.
    fits = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    conditions = [
        f"{source.name(fits)}({own})",
        f"({_listed('s', len(scalars))}) in {source.name({tuple(scalars)})}",
    ]
    if any(x.dtype == torch.float32 for x in tensors):
        precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
        conditions.append(f"{source.name(precision)}() == {source.name(precision())}")
    lines = ["match arguments:", f" case {structure} if {' and '.join(conditions)}: return {own}"]
    matcher: Matcher = source.function("arguments", lines)
    return matcher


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


class _Address(NamedTuple):
    """A place in a launch's parameters, which holds the address `shift` bytes into an allocation."""

    place: int
    is_map: bool
    allocation: int
    shift: int


def _find_addresses(tensors: list[Tensor], journal: driver.Journal) -> tuple[list[_Address], int]:
    """And the bytes of one more allocation, after the tensors', for all of the scratch.

    Raises KeyError if a launch used undeclared memory, such as a copy of an input.
    """
    memory, scratch_bytes, found = [(x, index, 0) for index, x in enumerate(tensors)], 0, []
    for step in journal.steps:
        if isinstance(step, Tensor):
            memory.append((step, len(tensors), scratch_bytes))
            scratch_bytes += round_up(step.nbytes, _SCRATCH_ALIGNMENT)
            continue
        step.use(params := _aligned_copy(step.params))
        for offset, is_map in _address_fields(type(params)):
            if address := Pointer.from_buffer(params, offset).value:
                lead = journal.leads.get(bytes(TensorMap.from_buffer(params, offset)), 0) if is_map else 0
                allocation, shift = _locate(address + lead, memory)
                found.append(_Address(ctypes.addressof(params) + offset, is_map, allocation, shift - lead))
    return found, scratch_bytes


def _repeater(inputs: list[Tensor], outputs: Any, journal: driver.Journal) -> Repeater:
    """Takes the tensors of another call, and returns its outputs, or None if one of them is not aligned."""
    made, device = [outputs] if isinstance(outputs, Tensor) else list(outputs), inputs[0].get_device()
    addresses, scratch_bytes = _find_addresses([*inputs, *made], journal)
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in made]
    layouts += [((scratch_bytes,), (1,), torch.uint8)] if scratch_bytes else []
    source, on_device, own = _Source(), driver.OnDevice(device), _listed("t", len(inputs))

    lines = [
        f"if not {source.name(on_device.is_current)}():",
        f" with {source.name(torch.cuda.device)}({device}), {source.name(on_device)}: return function({own})",
        *(f"a{index} = t{index}.data_ptr()" for index in range(len(inputs))),
        f"if ({' | '.join(f'a{index}' for index in range(len(inputs)))}) % {VECTOR_BYTES}: return None",
    ]
    for index, layout in enumerate(layouts, len(inputs)):
        lines.append(f"t{index} = {source.name(_empty_strided_cuda)}({', '.join(map(source.name, layout))})")
        lines.append(f"a{index} = t{index}.data_ptr()")
    lines.append(f"stream = {source.name(torch._C._cuda_getCurrentRawStream)}({device})")
    lines.append(f"with {source.name(threading.Lock())}:")
    for place, is_map, allocation, shift in addresses:
        pointer, address = source.name(Pointer.from_address(place)), f"a{allocation} + {shift}"
        if is_map:  # its first word is its address
            replace = functools.partial(driver.call, cu.cuTensorMapReplaceAddress, cu.CUtensorMap(_ptr=place))
            lines.append(f" if {pointer}.value != {address}: {source.name(replace)}({address})")
        else:
            lines.append(f" {pointer}.value = {address}")
    lines += [f" {source.name(x)}.start(stream)" for x in journal.steps if isinstance(x, driver.Launch)]
    results = ", ".join(f"t{len(inputs) + index}" for index in range(len(made)))
    lines.append(f"return [{results}]" if isinstance(outputs, list) else f"return {results}")
    repeater: Repeater = source.function(own, lines)
    return repeater


# By op and first shape. A call that cannot be recorded has no repeater.
_recordings: dict[Any, list[tuple[Matcher, Repeater | None]]] = {}
forget = _recordings.clear


def _find(op: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Tensor], Repeater | None]:
    """The call's kind; and if it is known, its tensors and its repeater."""
    first = arguments[0]
    kind = op, getattr(first[0] if type(first) is list and first else first, "shape", None)
    for matcher, repeater in _recordings.get(kind, ()):
        if tensors := matcher(arguments):
            return kind, tensors, repeater
    return kind, (), None


def repeat(op: Any, arguments: Sequence[Any]) -> Any:
    """The outputs, if the dispatcher has brought just such a call to `call` before. Otherwise None."""
    if lookahead.is_active() or torch._C._autograd._profiler_enabled():
        return None
    try:
        _, tensors, repeater = _find(op, arguments)
    except TypeError:  # a scalar that cannot be hashed; the dispatcher will say so
        return None
    if not repeater or has_torch_function(tensors):
        return None
    return None if torch.is_grad_enabled() and any(x.requires_grad for x in tensors) else repeater(*tensors)


def call(launch: Callable[[Any, Sequence[Any]], Any], op: Any, arguments: Sequence[Any]) -> Any:
    """`launch(op, arguments)`, which must start work on the device only through `driver.launch`."""
    kind, tensors, repeater = _find(op, arguments)
    if tensors:
        repeated = repeater and repeater(*tensors)
        return launch(op, arguments) if repeated is None else repeated
    inputs = list(op(*arguments).tensors())
    addresses = set(map(Tensor.data_ptr, inputs))
    # With two inputs at one address, a parameter could stand for either.
    if len(addresses) < len(inputs) or math.gcd(*addresses) % VECTOR_BYTES:
        return launch(op, arguments)

    with driver.keeping_journal() as journal:
        outputs = launch(op, arguments)
    try:
        repeater = _repeater(inputs, outputs, journal) if journal.steps else None
    except KeyError:
        repeater = None
    if len(_recordings) >= _KINDS_KEPT:
        forget()
    _recordings[kind] = [(_matcher(arguments), repeater), *_recordings.get(kind, ())][:_CALLS_KEPT_OF_A_KIND]
    return outputs
