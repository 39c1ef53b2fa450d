"""Read how a dense attention mask was built, so that a causal flag and a mask of keys can stand for it."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from encfuse.ops.attention import KEY_MASK_TYPES
from encfuse.passes.nodes import axis, constant, is_tensor, value
from encfuse.passes.spellings import either_order, match, spelled

_BATCH, _QUERY, _KEY = -4, -2, -1


@dataclass(frozen=True)
class Visibility:
    """Which keys a query may see. `key_mask` has shape (batch, keys)."""

    causal: bool = False
    key_mask: Node | None = None


def _moved_axes(call: SimpleNamespace) -> list[int] | None:
    """If the call only inserts dimensions of one element, where each old dimension ends up."""
    rank, new_rank = value(call.input).dim(), value(call.node).dim()
    if call.name == "unsqueeze":
        return [dim for dim in range(-new_rank, 0) if dim != axis(call.dim, call.node)]
    index = call.index if isinstance(call.index, tuple) else (call.index,)
    if not all(item is None or item == slice(None) for item in index):
        return None
    inserted = {position - new_rank for position, item in enumerate(index) if item is None}
    return [dim for dim in range(-new_rank, 0) if dim not in inserted] if rank else None


class MaskReader:
    """Reads masks for scores of one shape: (batch, heads, queries, keys)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def _counting_axis(self, node: Any) -> int | None:
        """The dimension along which the node counts 0, 1, 2..., if that is all it does."""
        call = spelled(node)
        if not call or not is_tensor(node) or value(node).dtype not in (torch.int64, torch.int32):
            return None
        if call.name == "arange":
            return -1
        if call.name == "add":
            offsets = ((x, value(offset)) for x, offset in either_order(call))
            return next((self._counting_axis(x) for x, n in offsets if isinstance(n, int) and n == 0), None)
        if call.name in ("getitem", "unsqueeze") and (inner := self._counting_axis(call.input)) is not None:
            moved = _moved_axes(call)
            return moved[inner] if moved else None
        return None

    def _counts(self, node: Any, dim: int) -> bool:
        return self._counting_axis(node) == dim and bool(value(node).shape[dim] == self._shape[dim])

    def _key_mask(self, node: Node) -> Visibility | None:
        if value(node).dim() != 2 or value(node).shape != (self._shape[_BATCH], self._shape[_KEY]):
            return None
        # The kernel reads integers too, which saves the kernel that would cast them.
        cast = match(node, "to", "bool")
        if (
            cast
            and value(cast.input).dtype in KEY_MASK_TYPES
            and value(cast.input).device == value(node).device
        ):
            node = cast.input
        return Visibility(key_mask=node)

    def _indexed(self, call: SimpleNamespace) -> Visibility | None:
        index = getattr(call, "index", None)
        is_pair = isinstance(index, tuple) and len(index) == 2
        if index and is_pair and self._counts(index[0], _BATCH) and self._counts(index[1], _KEY):
            return self._key_mask(call.input)
        return self._key_mask(call.input) if _moved_axes(call) == [_BATCH, _KEY] else None

    def boolean(self, node: Any) -> Visibility | None:
        call = spelled(node)
        if not call or not is_tensor(node) or value(node).dtype != torch.bool:
            return None
        if call.name in ("expand", "to"):
            return self.boolean(call.input)
        if call.name == "new_ones":
            return Visibility()
        if call.name in ("getitem", "unsqueeze"):
            return self._indexed(call)
        if call.name in ("le", "ge"):
            low, high = (call.input, call.other) if call.name == "le" else (call.other, call.input)
            if isinstance(low, int) and low <= 0 and self._counting_axis(high) is not None:
                return Visibility()
            return Visibility(causal=True) if self._counts(low, _KEY) and self._counts(high, _QUERY) else None
        if call.name == "and":
            a, b = self.boolean(call.input), self.boolean(call.other)
            if a and b and None in (a.key_mask, b.key_mask):
                return Visibility(a.causal or b.causal, a.key_mask or b.key_mask)
        return None

    def additive(self, node: Any) -> tuple[Visibility, float] | None:
        """Read `where(visible, 0, fill)`, if no score can outweigh the fill."""
        call = match(node, "where")
        if not call or not _is_zero(call.input) or not value(node).is_floating_point():
            return None
        fill, visibility = constant(call.other), self.boolean(call.condition)
        if visibility and fill in (-math.inf, torch.finfo(value(node).dtype).min):
            assert fill is not None
            return visibility, fill
        return None


def _is_zero(argument: Any) -> bool:
    if call := match(argument, "tensor"):
        argument = call.data
    return bool(match(argument, "zeros")) or (isinstance(argument, int | float) and argument == 0)
