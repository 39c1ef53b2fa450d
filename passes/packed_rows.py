"""Where the end of each sequence cannot reach an output, pack the tokens before it, and compute only those.

before: layers(x)[arange(batch), last]
after:  unpack(layers(pack(x), live_rows, offsets))[arange(batch), last]

Shapes stay as they are: the packed tokens are the first of a tensor's batch * length rows. Their count
stays on the device, so one CUDA graph serves all lengths.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from encfuse.ops.layout import is_symbolic
from encfuse.ops.pool_tokens import PoolTokens
from encfuse.passes.nodes import is_tensor, same_sizes, value
from encfuse.passes.picked_token import Pick, match_pick
from encfuse.passes.rewriter import Rewriter, Rule
from encfuse.passes.row_cone import PACKING_ARGUMENTS, TOKENS, Cone
from encfuse.passes.spellings import match, match_op

FEWEST_ROWS = 2048  # fewer leave multiprocessors idle as it is
FEWEST_PADDED_ROWS = 8192  # counting costs a layer 10 us, and padding is only a twentieth of an image


@dataclass(frozen=True)
class _Reading:
    """How a node reads the tokens of `root`."""

    root: Node
    is_blind_to_the_end: Callable[[dict[str, Any]], bool]
    """From attention's arguments, whether the tokens that are read may be able to do without later ones."""
    lengths: Callable[[Cone, Rewriter], Node]
    """How many tokens of each sequence are needed."""
    fewest_rows: int


def _is_causal(attention: dict[str, Any]) -> bool:
    """A bias that all sequences share may be a causal mask, which only its values tell."""
    bias = attention["bias"]
    is_square = bias and same_sizes(value(bias).shape, [value(attention["key"]).shape[2]] * 2)
    return bool((attention["causal"] or is_square) and not (bias and attention["empty_rows"] == "mean"))


def _up_to_pick(pick: Pick, cone: Cone, rewriter: Rewriter) -> Node:
    call, attentions, (_, length), conditions = rewriter.call, cone.attentions(), cone.sizes(rewriter), []
    for bias in dict.fromkeys(x["bias"] for x in attentions if not x["causal"]):
        seen_later = call(torch.triu, call(torch.ne, bias, -torch.inf), 1)
        conditions.append(call(torch.logical_not, call(torch.any, seen_later)))
    # A query that sees no key averages all values. Causal queries all see the first key, if it is visible.
    for mask in dict.fromkeys(x["key_mask"] for x in attentions if x["empty_rows"] == "mean"):
        conditions += [call(torch.ne, call(operator.getitem, mask, (slice(None), 0)), 0)] if mask else []
    lengths = call(operator.add, pick.positions(length, rewriter), 1)
    for condition in conditions:
        lengths = call(torch.where, condition, lengths, length)
    return lengths


def _hides(ignored: Node, attention: dict[str, Any]) -> bool:
    """Each token that is not ignored then sees itself, so no row that matters is empty."""
    visible = match(attention["key_mask"], "invert")
    return bool(visible and visible.input is ignored and not attention["bias"])


def _up_to_padding(ignored: Node, _: Cone, rewriter: Rewriter) -> Node:
    call = rewriter.call
    positions = rewriter.arange(rewriter.size(ignored, 1), ignored)
    return call(torch.amax, call(torch.where, ignored, 0, call(operator.add, positions, 1)), 1)


def _reading(node: Node) -> _Reading | None:
    if (pick := match_pick(node)) and is_tensor(pick.position):
        return _Reading(pick.tokens, _is_causal, partial(_up_to_pick, pick), FEWEST_ROWS)
    if (pooling := match_op(node, PoolTokens)) and (ignored := pooling["ignored"]):
        lengths = partial(_up_to_padding, ignored)
        return _Reading(pooling["input"], partial(_hides, ignored), lengths, FEWEST_PADDED_ROWS)
    return None


def _cone(node: Node, reading: _Reading) -> Cone | None:
    def attended(attention: dict[str, Any]) -> tuple[str, ...]:
        query, key = (value(attention[name]) for name in ("query", "key"))
        # In fp32, whatever lies in the dead rows could send a product down its slow path.
        can_pack = query.itemsize == 2 and same_sizes(query.shape, key.shape)
        return ("query", "key", "value") if can_pack and reading.is_blind_to_the_end(attention) else ()

    cone, (batch, length, _) = Cone(reading.root, node, attended), value(reading.root).shape
    is_whole_layers = len(cone.attentions()) > 1 and all(at == TOKENS for _, at in cone.edge())
    is_large = is_symbolic(batch, length) or batch * length >= reading.fewest_rows
    return cone if is_whole_layers and is_large else None


def unless_packed(rule: Rule) -> Rule:
    """For an earlier rule that would stand in the way."""

    def guarded(node: Node, rewriter: Rewriter) -> None:
        if not (rewriter.settings.packs_rows and (reading := _reading(node)) and _cone(node, reading)):
            rule(node, rewriter)

    return guarded


class _Packing:
    """Indices between the two layouts. A dead row, in either, repeats some row that exists."""

    def __init__(self, cone: Cone, lengths: Node, rewriter: Rewriter) -> None:
        self._call = call = rewriter.call
        batch, length = cone.sizes(rewriter)
        ends = call(torch.cumsum, lengths, 0)
        starts = call(operator.sub, ends, lengths)
        self.offsets = call("to", call(F.pad, ends, (1, 0)), torch.int32)
        self.live_rows = call("to", call(torch.sum, lengths), torch.int32)

        positions = rewriter.arange(length, lengths)
        firsts = call(operator.mul, rewriter.arange(batch, lengths), length)
        rows = call(operator.add, call("unsqueeze", firsts, 1), positions)
        live = call(torch.where, call(operator.lt, rows, self.live_rows), rows, 0)
        owners = call(operator.mod, call(torch.searchsorted, ends, live, right=True), batch)
        shifts = call(operator.getitem, call(operator.sub, firsts, starts), owners)
        self._sources = call(operator.add, live, shifts)

        is_live = call(operator.lt, positions, call("unsqueeze", lengths, 1))
        self._places = call(
            torch.where, is_live, call(operator.add, call("unsqueeze", starts, 1), positions), 0
        )

    def _gather(self, tokens: Node, rows: Node) -> Node:
        return self._call(operator.getitem, self._call("flatten", tokens, 0, 1), rows)

    def pack(self, tokens: Node) -> Node:
        return self._gather(tokens, self._sources)

    def unpack(self, tokens: Node) -> Node:
        return self._gather(tokens, self._places)

    def arguments(self, of_op: dict[str, Any]) -> dict[str, Any]:
        """An op that takes no count computes the dead rows too, which does no harm."""
        return {name: getattr(self, name) for name in PACKING_ARGUMENTS if name in of_op}


def pack_rows(node: Node, rewriter: Rewriter) -> None:
    reading = _reading(node) if rewriter.settings.packs_rows else None
    if not reading or not (cone := _cone(node, reading)):
        return
    packing = _Packing(cone, reading.lengths(cone, rewriter), rewriter)
    rewriter.replace(reading.root, packing.unpack(cone.rebuild(packing.pack, packing.arguments, rewriter)))
    rewriter.note_skipped(f"the tokens after the last that is read, in {len(cone.attentions())} layers")
