"""Find out what a chain of views, rolls and pads does, whatever its spelling, by following elements back.

Only a sample of the elements is followed, so the cost does not grow with the batch or the image.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from encfuse.passes.nodes import evaluate, hint, is_tensor, tensors_in, value
from encfuse.passes.spellings import SPLITS, VIEWS, match, match_zero_pad, spelled

PADDING = -1
_SAMPLES = 2**15


def shape_of(node: Node) -> tuple[int, ...]:
    """At the sizes that were traced."""
    return tuple(map(hint, value(node).shape))


def _quotient(index: Tensor, divisor: int) -> Tensor:
    """Division is most of what a probe costs. In fp64 it is as exact, and quicker."""
    return index.double().div_(divisor).long()


def unravel(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    coordinates = list[Tensor]()
    for size in reversed(shape):
        rest = _quotient(index, size)
        coordinates.insert(0, index.sub(rest, alpha=size))
        index = rest
    return coordinates


def _in_storage(index: Tensor, view: Tensor) -> Tensor:
    """Where a view's elements lie. Only a dimension that does not continue the next costs a division."""
    places, span, reach = torch.full_like(index, int(view.storage_offset())), 1, 0
    for size, stride in zip(reversed(view.shape), reversed(view.stride()), strict=True):
        if size > 1:
            if stride != reach:
                places.add_(_quotient(index, span) if span > 1 else index, alpha=stride - reach)
            span, reach = span * size, stride * size
    return places


def ravel(coordinates: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    index = torch.zeros_like(coordinates[0])
    for coordinate, size in zip(coordinates, shape, strict=True):
        index = coordinate.add(index, alpha=size)
    return index


@functools.lru_cache(maxsize=4)  # layer after layer asks for the same few
def sample(shape: tuple[int, ...]) -> list[Tensor]:
    """Coordinates of every element of a small tensor, or of many of a large one. Do not change them."""
    count = math.prod(shape)
    if count <= _SAMPLES:
        return unravel(torch.arange(count, device="cpu"), shape)
    generator = torch.Generator().manual_seed(0)
    return unravel(torch.randint(count, (_SAMPLES,), generator=generator, device="cpu"), shape)


def _wrapped(coordinate: Tensor, size: int) -> Tensor:
    fits = not coordinate.numel() or coordinate.max() < size
    return coordinate if fits else coordinate.sub(_quotient(coordinate, size), alpha=size)


def _hinted(arguments: Any) -> Any:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, slice):
            return slice(*map(resolve, (argument.start, argument.stop, argument.step)))
        return hint(argument) if isinstance(argument, torch.SymInt) else argument

    return tree_map_only((torch.SymInt, slice), resolve, value(arguments))


def _as_view(node: Node, source: Node) -> Tensor | None:
    """Redo a view on a contiguous stand-in for its source. Its strides then say where each element lies."""
    if node is source:
        return torch.empty(shape_of(source), device="meta")
    rest = _hinted((node.args[1:], dict(node.kwargs)))
    if not node.args or not isinstance(node.args[0], Node) or tensors_in(rest):
        return None
    inner = _as_view(node.args[0], source)
    return None if inner is None else evaluate(node.target, (inner, *rest[0]), rest[1])


def _unrolled(call: SimpleNamespace, coordinates: list[Tensor]) -> list[Tensor] | None:
    shifts, dims = (x if isinstance(x, list | tuple) else [x] for x in _hinted((call.shifts, call.dims)))
    if len(shifts) != len(dims) or None in dims:
        return None
    for shift, dim in zip(shifts, dims, strict=True):
        coordinates[dim] = (coordinates[dim] - shift) % shape_of(call.node)[dim]
    return coordinates


@dataclass(frozen=True)
class Probe:
    """Some elements of a node's tensor, by their row-major positions."""

    node: Node
    index: Tensor

    @classmethod
    def at(cls, node: Node, *coordinates: Tensor) -> "Probe":
        """Coordinates may be those of a larger tensor to which the node's broadcasts."""
        shape = shape_of(node)
        last = zip(coordinates[len(coordinates) - len(shape) :], shape, strict=True)
        own = [_wrapped(x, size) for x, size in last]
        return cls(node, ravel(own, shape) if shape else coordinates[0] * 0)

    @classmethod
    def of_nothing(cls, node: Node) -> "Probe":
        """To learn only which nodes the elements would pass."""
        return cls(node, torch.zeros(0, dtype=torch.int64, device="cpu"))

    def coordinates(self) -> list[Tensor]:
        return unravel(self.index, shape_of(self.node))

    def _moved_to(self, source: Node, index: Tensor) -> "Probe":
        return Probe(source, index.where(self.index != PADDING, PADDING))

    def _before_pad(self, call: SimpleNamespace) -> "Probe":
        margins, shape = _hinted(call.pad), shape_of(call.input)
        if not any(margins):
            return Probe(call.input, self.index)
        coordinates, inside = self.coordinates(), torch.ones_like(self.index, dtype=torch.bool)
        for dim, before in enumerate(margins[::2], 1):
            coordinates[-dim] = coordinates[-dim] - before
            inside &= (coordinates[-dim] >= 0) & (coordinates[-dim] < shape[-dim])
        return self._moved_to(call.input, ravel(coordinates, shape).where(inside, PADDING))

    def before(self) -> "Probe | None":
        """The same elements one node earlier, if this node only moves elements."""
        call = spelled(self.node)
        if not call or not is_tensor(self.node):
            return None
        if call.name in ("contiguous", "restride"):
            return Probe(call.input, self.index)
        if match_zero_pad(self.node):
            return self._before_pad(call)
        if call.name == "roll":
            coordinates = _unrolled(call, self.coordinates())
            return (
                self._moved_to(call.input, ravel(coordinates, shape_of(self.node))) if coordinates else None
            )
        if call.name not in VIEWS:
            return None
        pieces = match(call.input, *SPLITS)
        source = pieces.input if pieces else call.input
        is_comparable = is_tensor(source) and value(source).dtype == value(self.node).dtype
        view = _as_view(self.node, source) if is_comparable else None
        if view is None or not view._is_view():
            return None
        if view.is_contiguous() and not view.storage_offset():
            return Probe(source, self.index)
        return self._moved_to(source, _in_storage(self.index, view))

    def history(self) -> Iterator["Probe"]:
        probe: Probe | None = self
        while probe:
            yield probe
            probe = probe.before()

    def origin(self) -> "Probe":
        *_, last = self.history()
        return last

    def is_at(self, index: Tensor) -> bool:
        return torch.equal(self.index, index)


def image_behind(probe: Probe) -> Iterator[tuple[Probe, int, int]]:
    """Each (batch, height, width, channels) tensor that the elements came through, earliest first.

    Yields it from before any reshape that only gave it those dimensions, and its height and width. Those
    may be symbolic: a caller that relies on them fixes them with `int`, which installs a guard.
    """
    history = list(probe.history())
    for position in reversed(range(len(history))):
        image = history[position]
        if len(shape := shape_of(image.node)) == 4:
            batch, height, width, channels = shape
            sizes = value(image.node).shape[1:3]
            flat = history[position + 1 : position + 2]
            if (
                flat
                and flat[0].is_at(image.index)
                and shape_of(flat[0].node) == (batch, height * width, channels)
            ):
                image = flat[0]
            yield image, sizes[0], sizes[1]
