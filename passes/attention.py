"""`F.scaled_dot_product_attention(...)` and `softmax(q @ k.T * scale + masks) @ v` -> `attention(...)`."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.passes.masked_softmax import match_softmax, sum_of, unscaled
from encfuse.passes.masks import MaskReader
from encfuse.passes.nodes import LEFT_BECAUSE, constant, is_tensor, read_once, value
from encfuse.passes.reshapes import without_copies
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.spellings import before_swap, match


@dataclass
class Found:
    """Attention in any spelling. The spellings differ on a query that may see no key."""

    query: Node
    key: Node
    value: Node
    scale: float | None
    masks: list[Node]
    causal: bool
    empty_rows: str


def _match_builtin(node: Node) -> Found | None:
    if not (call := match(node, "scaled_dot_product_attention")):
        return None
    if constant(call.dropout_p) != 0:
        raise Decline("it uses dropout")
    scale, causal = constant(call.scale), value(call.is_causal)
    if (scale is None and call.scale is not None) or not isinstance(causal, bool):
        raise Decline("its scale or causality depends on data")
    masks = [] if call.attn_mask is None else [call.attn_mask]
    return Found(call.query, call.key, call.value, scale, masks, causal, "zero")


def _match_written_out(node: Node, rewriter: Rewriter) -> Found | None:
    weighted = match(node, "matmul")
    softmax = weighted and match_softmax(weighted.input)
    scores = softmax and match(softmax.scores, "matmul")
    if not weighted or not softmax or not scores or value(scores.other).dim() < 2:
        return None
    if not read_once(weighted.input, softmax.scores):
        scores.node.meta[LEFT_BECAUSE] = reason = "something else reads the attention weights"
        raise Decline(reason)
    if not all(value(mask).is_floating_point() for mask in softmax.masks):
        raise Decline("it adds a mask that is not floating-point")
    query, query_scale = unscaled(scores.input)
    key = before_swap(scores.other, -1, -2) or rewriter.call(torch.transpose, scores.other, -1, -2)
    return Found(query, key, weighted.other, softmax.scale * query_scale, softmax.masks, False, "nan")


def match_attention(node: Node, rewriter: Rewriter) -> Found | None:
    found = _match_builtin(node) or _match_written_out(node, rewriter)
    if found and not all(value(x).dim() == 4 for x in (found.query, found.key, found.value)):
        raise Decline("its operands are not (batch, heads, length, head size)")
    return found


def _mask_arguments(found: Found, rewriter: Rewriter) -> dict[str, Any]:
    arguments: dict[str, Any] = {"causal": found.causal, "empty_rows": found.empty_rows}
    if len(found.masks) != 1:
        return arguments | {"bias": sum_of(found.masks, rewriter)}
    (mask,) = found.masks
    reader = MaskReader((*value(found.query).shape[:3], value(found.key).shape[2]))
    visibility = reader.boolean(mask)
    if additive := reader.additive(mask):
        visibility, fill = additive
        # The lowest finite value swallows every score, so a row that is wholly masked comes out uniform.
        arguments["empty_rows"] = found.empty_rows if fill == -math.inf else "mean"
    if visibility:
        return arguments | {"causal": found.causal or visibility.causal, "key_mask": visibility.key_mask}
    if value(mask).dtype == torch.bool:
        additive_mask = rewriter.shared(torch.where, mask, 0.0, -math.inf)
        mask = rewriter.cast(additive_mask, value(found.query).dtype)
    return arguments | {"bias": mask}


def _swallowing(bias: Node, rewriter: Rewriter) -> Node:
    """Written out in fp16, the lowest value swallows a score. We add in fp32, where that takes fp32's."""
    if value(bias).dtype != torch.float16:
        return bias
    is_lowest = rewriter.shared(torch.eq, bias, torch.finfo(torch.float16).min)
    wide = rewriter.shared("to", bias, torch.float32)
    return rewriter.shared(torch.where, is_lowest, torch.finfo(torch.float32).min, wide)


def share_mask_sum(node: Node, rewriter: Rewriter) -> None:
    """Some models add the same two masks in every layer."""
    call = match(node, "scaled_dot_product_attention")
    if call and (total := match(call.attn_mask, "add")) and is_tensor(total.input) and is_tensor(total.other):
        node.replace_input_with(total.node, rewriter.shared(operator.add, total.input, total.other))
        if not total.node.users:
            rewriter.erase(total.node)


def recognise_attention(node: Node, rewriter: Rewriter) -> None:
    if found := match_attention(node, rewriter):
        operands = {
            name: without_copies(getattr(found, name), rewriter) for name in ("query", "key", "value")
        }
        masks = _mask_arguments(found, rewriter)
        if found.empty_rows == "nan" and masks.get("bias"):
            masks["bias"] = _swallowing(masks["bias"], rewriter)
        rewriter.replace(node, rewriter.emit(Attention, **operands, **masks, scale=found.scale))
