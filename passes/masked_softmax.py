"""`softmax(scores * scale + mask + ..., dim=-1).to(dtype)` -> `masked_softmax(scores, mask, scale)`."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from encfuse.ops.masked_softmax import MaskedSoftmax
from encfuse.passes.nodes import axis, constant, is_tensor, read_once, same_sizes, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import beneath_widening, either_order, match


@dataclass
class Softmax:
    scores: Node
    scale: float
    masks: list[Node]


def unscaled(node: Node) -> tuple[Node, float]:
    """Split a node that has one reader into a tensor and the constant that it is multiplied by."""
    call = match(node, "mul", "div")
    if call and read_once(node):
        for tensor, number in either_order(call)[: 2 if call.name == "mul" else 1]:
            if (
                is_tensor(tensor)
                and value(tensor).dtype == value(node).dtype
                and (factor := constant(number))
            ):
                inner, scale = unscaled(tensor)
                return inner, scale * factor if call.name == "mul" else scale / factor
    return node, 1.0


def _terms(node: Node) -> list[Node]:
    call = match(node, "add")
    if call and read_once(node) and is_tensor(call.input) and is_tensor(call.other):
        return _terms(call.input) + _terms(call.other)
    return [node]


def softmax_input(node: Any) -> Node | None:
    """The input of a softmax over the last dimension, which may be computed in fp32 and cast back."""
    cast = match(node, "to")
    call = match(cast.input if cast and read_once(cast.input) else node, "softmax")
    if not call or axis(call.dim, call.input) != -1 or value(node).device != value(call.node).device:
        return None
    logits: Node = beneath_widening(call.input) if read_once(call.input) else call.input
    return logits if value(call.node).dtype in (value(node).dtype, torch.float32) else None


def match_softmax(node: Any) -> Softmax | None:
    """Match a softmax whose result has the dtype of its scores."""
    if not (logits := softmax_input(node)):
        return None
    terms = _terms(logits)
    whole = [term for term in terms if same_sizes(value(term).shape, value(node).shape)]
    if not whole:
        return None
    scaled = next((term for term in whole if match(unscaled(term)[0], "matmul")), whole[0])
    terms.remove(scaled)
    scores, scale = unscaled(scaled)
    return Softmax(scores, scale, terms) if value(scores).dtype == value(node).dtype else None


def sum_of(masks: list[Node], rewriter: Rewriter) -> Node | None:
    return functools.reduce(functools.partial(rewriter.shared, operator.add), masks) if masks else None


def recognise_masked_softmax(node: Node, rewriter: Rewriter) -> None:
    softmax = match_softmax(node)
    if softmax and softmax.masks:
        mask = sum_of(softmax.masks, rewriter)
        rewriter.replace(
            node, rewriter.emit(MaskedSoftmax, scores=softmax.scores, mask=mask, scale=softmax.scale)
        )
