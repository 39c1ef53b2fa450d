"""`nn.MultiheadAttention`, which reaches the graph as one call -> its projections and its attention."""

import math
import operator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from encfuse.passes.masked_softmax import sum_of
from encfuse.passes.nodes import constant, value
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.spellings import before_swap, match


def _project(call: SimpleNamespace, rewriter: Rewriter) -> list[Node]:
    """Query, key and value as (batch, heads, length, head size)."""

    def thirds(packed: Node | None) -> list[Node | None]:
        pieces = packed and rewriter.call("chunk", packed, 3)
        return [pieces and rewriter.pick(pieces, index) for index in range(3)]

    separate = [call.q_proj_weight, call.k_proj_weight, call.v_proj_weight]
    weights = separate if call.use_separate_proj_weight else thirds(call.in_proj_weight)
    operands = []
    for tokens, *parameters in zip(
        (call.query, call.key, call.value), weights, thirds(call.in_proj_bias), strict=True
    ):
        batch_first = before_swap(tokens, -3, -2)
        projected = rewriter.call(F.linear, batch_first or tokens, *parameters)
        heads = rewriter.call("unflatten", projected, -1, (call.num_heads, -1))
        operands.append(rewriter.call("permute", heads, (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)))
    return operands


def _masks(call: SimpleNamespace, rewriter: Rewriter) -> list[Node]:
    """Each broadcasts to the scores, and is added to them."""
    masks = []
    if mask := call.attn_mask:
        by_head = value(mask).dim() == 3
        masks.append(rewriter.call("unflatten", mask, 0, (-1, call.num_heads)) if by_head else mask)
    if mask := call.key_padding_mask:
        masks.append(rewriter.shared("unsqueeze", rewriter.shared("unsqueeze", mask, 1), 1))
    if not all(value(mask).is_floating_point() for mask in masks):
        raise Decline("it has a mask that is not floating-point")
    return masks


def _attend(call: SimpleNamespace, rewriter: Rewriter) -> tuple[Node, Node | None]:
    """In the spelling that PyTorch would use, since they differ on a query that may see no key."""
    query, key, values = _project(call, rewriter)
    is_causal = bool(call.is_causal) and call.key_padding_mask is None and not call.need_weights
    mask = None if is_causal else sum_of(_masks(call, rewriter), rewriter)
    if not call.need_weights:
        return rewriter.call(F.scaled_dot_product_attention, query, key, values, mask, 0.0, is_causal), None
    scaled = rewriter.call(operator.mul, query, 1 / math.sqrt(int(value(query).shape[-1])))
    scores = rewriter.call(torch.matmul, scaled, rewriter.call("transpose", key, -1, -2))
    scores = rewriter.call(operator.add, scores, mask) if mask else scores
    weights = rewriter.cast(rewriter.call("softmax", scores, -1, dtype=torch.float32), value(values).dtype)
    return rewriter.call(torch.matmul, weights, values), weights


def decompose_multi_head(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "multi_head_attention_forward")):
        return
    extras = (call.bias_k, call.bias_v, call.static_k, call.static_v, call.add_zero_attn)
    if any(extras) or value(call.query).dim() != 3:
        raise Decline("it has extra keys, or no batch")
    if call.training and constant(call.dropout_p) != 0:
        raise Decline("it uses dropout")
    results: list[Any] = [match(reader, "getitem") for reader in node.users]
    if not all(result and result.index in (0, 1) for result in results):
        return

    attended, weights = _attend(call, rewriter)
    batch_first = before_swap(call.query, -3, -2)
    tokens = rewriter.call("permute", attended, (0, 2, 1, 3) if batch_first else (2, 0, 1, 3))
    joined = rewriter.call("flatten", tokens, 2)
    output = rewriter.call(F.linear, joined, call.out_proj_weight, call.out_proj_bias)
    parts = [rewriter.call("transpose", output, 0, 1) if batch_first else output]
    if weights:
        weights = rewriter.cast(weights, value(node)[1].dtype)
        parts.append(rewriter.call("mean", weights, 1) if call.average_attn_weights else weights)
    for result in results:
        rewriter.replace(result.node, parts[result.index])
