"""Recognise `clamp` by scalar tensors, and fuse one that follows attention into it."""

from typing import Any

from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.passes.linear import match_plain_linear
from encfuse.passes.nodes import is_tensor, read_once, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match, match_op

type Bounds = list[Node | None]
NO_BOUNDS: Bounds = [None, None]


def match_clip(node: Any) -> tuple[Node, Bounds] | None:
    call = match(node, "clamp")
    if not call:
        return None
    like = value(call.input)

    def is_scalar(bound: Any) -> bool:
        return is_tensor(bound) and (value(bound).shape, value(bound).dtype, value(bound).device) == (
            (),
            like.dtype,
            like.device,
        )

    bounds = [call.min, call.max]
    return (call.input, bounds) if all(bound is None or is_scalar(bound) for bound in bounds) else None


def before_clip(node: Any) -> tuple[Any, Bounds]:
    """A value before the clip that only one node reads it through, if there is one."""
    return (isinstance(node, Node) and read_once(node) and match_clip(node)) or (node, NO_BOUNDS)


def match_projection(node: Any) -> tuple[dict[str, Any], Bounds] | None:
    """A plain `linear` with one reader, and the bounds of its result."""
    node, bounds = before_clip(node)
    linear = match_plain_linear(node)
    return (linear, bounds) if linear and read_once(node) else None


def projection_arguments(linears: list[dict[str, Any]], bounds: Bounds) -> dict[str, Any]:
    """As ops of several projections take them."""
    inputs = [linear["input"] for linear in linears]
    return {
        "inputs": inputs[:1] if len(set(inputs)) == 1 else inputs,
        "weights": [linear["weight"] for linear in linears],
        "biases": [linear["bias"] for linear in linears],
        "bounds": bounds if any(bounds) else [],
    }


def fuse_attention_clip(node: Node, rewriter: Rewriter) -> None:
    if not (clip := match_clip(node)):
        return
    (source, (lower, upper)), moved = clip, clip[0]
    while read_once(source) and (
        move := match(source, "reshape", "transpose", "permute", "contiguous", "restride")
    ):
        source = move.input
    attention = match_op(source, Attention)
    if attention and read_once(source) and attention["lower"] is None and attention["upper"] is None:
        rewriter.move_before(source)
        clipped = rewriter.emit(Attention, **attention | {"lower": lower, "upper": upper})
        rewriter.move_before(node)
        rewriter.replace(node, moved)
        rewriter.replace(source, clipped)
