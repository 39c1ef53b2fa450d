"""Take apart the scores of Swin's attention: a product, a bias gathered from a table, and constant masks."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.fx import Node

from encfuse.passes import constants
from encfuse.passes.masked_softmax import softmax_input, unscaled
from encfuse.passes.nodes import constant, hint, is_tensor, read_once, value
from encfuse.passes.probe import Probe, ravel, sample, shape_of
from encfuse.passes.spellings import either_order, match


@dataclass
class Bias:
    table: Node
    index: Node
    steps: list[SimpleNamespace]  # applied to the gathered entries, and so to the table instead


@dataclass
class Scores:
    """Of shape (windows of all images, heads, tokens, tokens)."""

    query: Node
    key: Node
    key_is_transposed: bool
    value: Node
    scale: float
    head_scales: Node | None = None
    bias: Bias | None = None
    masks: list[tuple[list[Node], Probe]] = field(default_factory=list)


def _terms(probe: Probe) -> list[Probe]:
    probe = probe.origin()
    call = match(probe.node, "add")
    if not (call and is_tensor(call.input) and is_tensor(call.other)) or bool((probe.index < 0).any()):
        return [probe]
    return [term for x in (call.input, call.other) for term in _terms(Probe.at(x, *probe.coordinates()))]


def _match_bias(term: Probe, head: Tensor, pair: Tensor, pairs: int) -> Bias | None:
    steps: list[SimpleNamespace] = []
    while call := match(term.node, "sigmoid", "mul"):
        operands = [node for node in call.node.all_input_nodes if is_tensor(node)]
        if (
            len(operands) != 1
            or len(call.node.all_input_nodes) != 1
            or call.node.args.count(operands[0]) != 1
        ):
            return None
        steps.insert(0, call)
        term = Probe(operands[0], term.index).origin()
    gather = match(term.node, "getitem")
    if not gather or not is_tensor(gather.index) or value(gather.input).dim() != 2:
        return None
    is_by_pair = math.prod(shape_of(gather.index)) == pairs and term.is_at(
        pair * shape_of(gather.input)[1] + head
    )
    return Bias(gather.input, gather.index, steps) if is_by_pair else None


def _match_product(term: Probe, values: Node, at: list[Tensor], shape: tuple[int, ...]) -> Scores | None:
    if shape_of(term.node) != shape or not term.is_at(ravel(at, shape)):
        return None
    product, scale = unscaled(term.node)
    head_scales = None
    if call := match(product, "mul"):
        for candidate, factor in either_order(call):
            if match(candidate, "matmul") and is_tensor(factor) and Probe.at(factor, *at).is_at(at[1]):
                product, head_scales = candidate, factor
    if not (call := match(product, "matmul")):
        return None
    query, query_scale = unscaled(call.input)
    return Scores(query, call.other, True, values, scale * query_scale, head_scales)


def match_scores(node: Node) -> tuple[Scores, list[Tensor]] | None:
    """For attention with a gathered bias: its scores, and the coordinates that were sampled."""
    builtin, weighted = match(node, "scaled_dot_product_attention"), match(node, "matmul")
    logits = builtin.attn_mask if builtin else weighted and softmax_input(weighted.input)
    if not logits or value(node).dim() != 4 or not value(logits).is_floating_point():
        return None
    *_, tokens, head_size = shape_of(node)
    shape = (*shape_of(node)[:3], tokens)
    if math.isqrt(tokens) ** 2 != tokens or 0 in shape or hint(value(logits).shape[-1]) != tokens:
        return None

    at = sample(shape)
    scores = None
    if builtin:
        scale = head_size**-0.5 if builtin.scale is None else constant(builtin.scale)
        if scale is None or builtin.is_causal is not False or constant(builtin.dropout_p) != 0:
            return None
        scores = Scores(builtin.query, builtin.key, False, builtin.value, scale)
    elif not weighted or not read_once(weighted.input):
        return None

    bias, masks = None, []
    for term in _terms(Probe.at(logits, *at)):
        if not scores and weighted and (scores := _match_product(term, weighted.other, at, shape)):
            continue
        if not bias and (bias := _match_bias(term, at[1], at[2] * tokens + at[3], tokens**2)):
            continue
        if not (steps := constants.recipe(term.node)):
            return None
        masks.append((steps, term))
    if (
        not scores
        or not bias
        or shape_of(bias.table)[1] != shape[1]
        or value(bias.index).dtype != torch.int64
    ):
        return None
    scores.bias, scores.masks = bias, masks
    return scores, at
