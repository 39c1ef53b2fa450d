"""`(x * rsqrt(x.pow(2).mean(-1) + eps) * weight).type_as(x)` -> `layer_norm(x, weight, centred=False)`."""

from typing import Any

from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.passes.nodes import axis, constant, is_tensor, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import beneath_widening, either_order, match, match_op


def _epsilon(factor: Any, x: Node) -> float | None:
    """If the factor is one over the root mean square of x."""
    root = match(factor, "rsqrt", "pow")
    total = root and (root.name == "rsqrt" or constant(root.other) == -0.5) and match(root.input, "add")
    for term, eps in either_order(total) if total else ():
        mean = match(term, "mean")
        square = mean and mean.keepdim is True and mean.dtype is None and match(mean.input, "pow", "square")
        if (
            mean
            and square
            and axis(mean.dim, mean.input) == -1
            and beneath_widening(square.input) is beneath_widening(x)
        ):
            return constant(eps) if square.name == "square" or constant(square.other) == 2 else None
    return None


def _match_unweighted(node: Any) -> tuple[Node, float] | None:
    cast = match(node, "to")
    call = match(cast.input if cast else node, "mul")
    for x, factor in either_order(call) if call else ():
        if is_tensor(x) and (eps := _epsilon(factor, x)) is not None:
            return beneath_widening(x), eps
    return None


def _match(node: Node) -> tuple[Node, float, Node | None] | None:
    if (call := match(node, "rms_norm")) and len(value(call.normalized_shape)) == 1:
        eps = constant(call.eps)
        return None if eps is None else (call.input, eps, call.weight)
    cast = match(node, "to")
    weighted = match(cast.input if cast else node, "mul")
    for normed, weight in either_order(weighted) if weighted else ():
        if not is_tensor(weight) or value(weight).dim() != 1:
            continue
        if (made := match_op(normed, LayerNorm)) and not made["centred"] and made["weight"] is None:
            return made["input"], made["eps"], beneath_widening(weight)
        if found := _match_unweighted(normed):
            return *found, beneath_widening(weight)
    found = _match_unweighted(node)
    return (*found, None) if found else None


def recognise_rms_norm(node: Node, rewriter: Rewriter) -> None:
    if not (found := _match(node)):
        return
    x, eps, weight = found
    if value(x).dtype == value(node).dtype:
        rewriter.replace(node, rewriter.emit(LayerNorm, input=x, weight=weight, eps=eps, centred=False))
