"""`F.layer_norm(x, (width,), weight, bias, eps)` -> `layer_norm(x, weight, bias, eps)`."""

from typing import Any

import torch
from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.op import Op
from encfuse.passes.nodes import constant, read_once, value
from encfuse.passes.reshapes import reshaped, row_sources
from encfuse.passes.rewriter import Decline, Rewriter, Rule
from encfuse.passes.spellings import match, match_cast, match_op


def match_plain_norm(node: Any, centred: bool = True) -> dict[str, Any] | None:
    norm = match_op(node, LayerNorm)
    is_plain = (
        norm and norm["residual"] is None and norm["centred"] == centred and (centred or norm["bias"] is None)
    )
    return norm if is_plain else None


def next_norm(node: Node, centred: bool = True) -> tuple[Node, dict[str, Any]] | None:
    """The first plain norm of the node's value, and its arguments."""
    norms = ((reader, match_plain_norm(reader, centred)) for reader in sorted(node.users))
    return next(((reader, norm) for reader, norm in norms if norm and norm["input"] is node), None)


def norm_arguments(norm: dict[str, Any]) -> dict[str, Any]:
    """As the ops that take a norm in name them."""
    return {"norm_weight": norm["weight"], "norm_bias": norm["bias"], "eps": norm["eps"]}


def fuse_into_producer(op: type[Op[Any]]) -> Rule:
    """The rule `layer_norm(op(...))` -> `op(..., norm_weight, norm_bias, eps)`."""

    def rule(node: Node, rewriter: Rewriter) -> None:
        if not (norm := match_plain_norm(node)):
            return
        sources = row_sources(norm["input"])
        if read_once(*sources) and (producer := match_op(sources[-1], op)) and producer["eps"] is None:
            if norm["dtype"] and "dtype" not in producer:
                return
            dtype = {"dtype": norm["dtype"]} if norm["dtype"] else {}
            fused = rewriter.emit(op, **producer | norm_arguments(norm) | dtype)
            rewriter.replace(node, reshaped(fused, value(node).shape, rewriter))

    return rule


def recognise_layer_norm(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "layer_norm")):
        return
    if len(value(call.normalized_shape)) != 1:
        raise Decline("it normalises more than the last dimension")
    if (eps := constant(call.eps)) is None:
        raise Decline("its epsilon depends on data")
    # On CUDA, autocast returns fp32 whatever the operands are. The op widens its rows itself.
    rows, weight, bias = call.input, call.weight, call.bias
    if value(node).dtype == torch.float32:
        weight, bias = (rewriter.cast(x, torch.float32) for x in (weight, bias))
        rows = narrow if (narrow := match_cast(rows)) and value(narrow).dtype.itemsize == 2 else rows
    rewriter.replace(node, emit_norm(node, rewriter, input=rows, weight=weight, bias=bias, eps=eps))


def emit_norm(like: Node, rewriter: Rewriter, **arguments: Any) -> Node:
    """A norm whose result has the dtype of this node. Its `dtype` is None if that is also its input's."""
    dtype = value(like).dtype
    return rewriter.emit(
        LayerNorm, **arguments | {"dtype": None if dtype == value(arguments["input"]).dtype else dtype}
    )


def fuse_cast(node: Node, rewriter: Rewriter) -> None:
    """`layer_norm(x).to(dtype)` -> `layer_norm(x, dtype=dtype)`."""
    source = match_cast(node)
    norm = source and read_once(source) and match_op(source, LayerNorm)
    if norm and norm["residual"] is None:
        rewriter.replace(node, emit_norm(node, rewriter, **norm))
