"""Where one token of each sequence is read, compute only that one, from the last keys and values on.

before: mlp(attention(q(x), k(x), v(x)))[:, 0]
after:  mlp(attention(q(x[:, :1]), k(x), v(x)))[:, 0]
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from encfuse.ops.op import OPS
from encfuse.passes.nodes import is_tensor, same_sizes, storage, tensors_in, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.row_cone import Cone
from encfuse.passes.spellings import VIEWS, match

FEWEST_ROWS = 256  # fewer take a product no longer than one does


@dataclass(frozen=True)
class Pick:
    """`tokens[batch, position]`: one position for all, or a tensor that has one for each."""

    tokens: Node
    batch: Node | slice
    position: Node | int

    def of(self, tokens: Node, rewriter: Rewriter) -> Node:
        return rewriter.call(operator.getitem, tokens, (self.batch, self.position))

    def positions(self, length: Node | int, rewriter: Rewriter) -> Any:
        """Counted from the start."""
        if isinstance(self.position, int) and isinstance(length, int):
            return self.position % length
        positions = rewriter.call(operator.mod, self.position, length)
        return (
            rewriter.call("to", positions, value(self.tokens).device) if is_tensor(positions) else positions
        )


def match_pick(node: Node) -> Pick | None:
    call = match(node, "getitem")
    if not call or not is_tensor(call.input) or value(call.input).dim() != 3 or type(call.index) is not tuple:
        return None
    index: Any = (slice(None), *call.index[1:]) if call.index[::2] == (..., slice(None)) else call.index
    if len(index) < 2 or index[2:] not in ((), (slice(None),), (...,)):
        return None
    batch, position = index[:2]
    if batch == slice(None) and type(position) is int:
        return Pick(call.input, batch, position)
    is_one_each = match(batch, "arange") and all(
        is_tensor(x)
        and value(x).dtype in (torch.int32, torch.int64)
        and same_sizes(value(x).shape, value(call.input).shape[:1])
        for x in (batch, position)
    )
    return Pick(call.input, batch, position) if is_one_each else None


def _masks_for(pick: Pick, cone: Cone, attention: dict[str, Any], rewriter: Rewriter) -> dict[str, Any]:
    """The picked query's row of the bias, and causality as a mask of the keys."""
    changed: dict[str, Any] = {}
    (batch, length), keys = cone.sizes(rewriter), rewriter.size(attention["key"], 2)
    if bias := attention["bias"]:
        sizes = batch, rewriter.size(attention["key"], 1), length, keys
        by_query = rewriter.call("transpose", rewriter.call("expand", bias, sizes), 1, 2)
        changed["bias"] = rewriter.call("unsqueeze", pick.of(by_query, rewriter), 2)
    if attention["causal"]:
        last = pick.positions(length, rewriter)
        last = rewriter.call("unsqueeze", last, 1) if is_tensor(last) else last
        visible = rewriter.call(operator.le, rewriter.arange(keys, pick.tokens), last)
        if mask := attention["key_mask"]:
            visible = rewriter.call(torch.logical_and, visible, mask)
        changed |= {"causal": False, "key_mask": rewriter.call("expand", visible, (batch, keys))}
    return changed


def _shows_its_strides(view: Node) -> bool:
    """To the caller, or to a reader that copies or not as they say."""
    outputs = tensors_in(value(view.graph.output_node().args))
    is_returned = storage(value(view)) in map(storage, outputs)
    return is_returned or any(match(reader, *VIEWS, "contiguous") for reader in view.users)


def compute_picked_token(node: Node, rewriter: Rewriter) -> None:
    if not (pick := match_pick(node)):
        return
    batch, length, _ = value(pick.tokens).shape
    if statically_known_true(batch * length < FEWEST_ROWS) or statically_known_true(length == 1):
        return
    cone = Cone(pick.tokens, node, lambda _: ("query",))
    if not (ops := [x for x in cone.steps if x.target in OPS]):
        return
    token = cone.rebuild(
        lambda x: rewriter.call("unsqueeze", pick.of(x, rewriter), 1),
        lambda arguments: _masks_for(pick, cone, arguments, rewriter) if "query" in arguments else {},
        rewriter,
    )
    if isinstance(pick.position, int) and _shows_its_strides(node):
        spread = rewriter.call("expand", token, (*cone.sizes(rewriter), -1))
        picked = pick.of(rewriter.laid_out_as(pick.tokens, spread), rewriter)
    else:
        picked = rewriter.call("squeeze", token, 1)
    rewriter.replace(node, picked)
    rewriter.note_skipped(f"every token but the one that is read, in the last {len(ops)} ops")
