"""Recognise `x * cos + cat([-second_half, first_half]) * sin`, on a head or on equal runs of its channels."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from encfuse.passes.nodes import axis, is_tensor, value
from encfuse.passes.probe import Probe, ravel, sample, shape_of
from encfuse.passes.spellings import either_order, match


@dataclass(frozen=True)
class Rotary:
    heads: Node
    cos: Node
    sin: Node
    segments: int


def _source(node: Any, at: list[Tensor], wanted: list[Tensor], shape: tuple[int, ...]) -> Node | None:
    """The tensor of this shape whose elements at `wanted` the node has at `at`."""
    history = Probe.at(node, *at).history() if is_tensor(node) else ()
    index = ravel(wanted, shape)
    found = [x.node for x in history if shape_of(x.node) == shape and x.is_at(index)]
    return found[-1] if found else None


def _match_segment(node: Node, index: int, count: int, shape: tuple[int, ...]) -> Rotary | None:
    size, total = shape[-1] // count, match(node, "add")
    if not total or size % 2 or shape_of(node) != (*shape[:-1], size):
        return None
    *rows, channel = at = sample(shape_of(node))
    first, low, half = index * size, channel % (size // 2), size // 2

    def angles(factor: Any) -> Node | None:
        return _source(factor, at, [*rows[:-1], first + channel], (*shape[:-2], shape[-1]))

    def halves_swapped(factor: Any) -> Node | None:
        joined = match(factor, "cat")
        if not joined or axis(joined.dim, factor) != -1 or len(joined.tensors) != 2:
            return None
        negated = match(joined.tensors[0], "neg")
        if not negated or any(shape_of(part) != (*shape[:-1], half) for part in joined.tensors):
            return None
        second = _source(negated.input, [*rows, low], [*rows, first + half + low], shape)
        return (
            second
            if second is _source(joined.tensors[1], [*rows, low], [*rows, first + low], shape)
            else None
        )

    for straight, turned in either_order(total):
        terms = match(straight, "mul"), match(turned, "mul")
        if not (terms[0] and terms[1]):
            return None
        for swapped, sine in either_order(terms[1]):
            if not (heads := halves_swapped(swapped)) or not (sin := angles(sine)):
                continue
            for x, cosine in either_order(terms[0]):
                if _source(x, at, [*rows, first + channel], shape) is heads and (cos := angles(cosine)):
                    return Rotary(heads, cos, sin, count)
    return None


def match_rotary(node: Node) -> Rotary | None:
    """`node` is (..., heads, head size); cos and sin are (..., head size)."""
    joined = match(node, "cat")
    if value(node).dim() < 3 or 0 in (shape := shape_of(node)) or (joined and axis(joined.dim, node) != -1):
        return None
    pieces = joined.tensors if joined else [node]
    found = {_match_segment(piece, index, len(pieces), shape) for index, piece in enumerate(pieces)}
    return found.pop() if len(found) == 1 else None
