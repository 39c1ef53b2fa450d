"""Spell out autocast's casts, which Dynamo does not show, and then move them out of the way.

before: linear(pad(layer_norm(x)), weight)
after:  linear(pad(layer_norm(x, dtype=half)), cast([weight, ...], half)[0])

Each call casts the weights as they are then, so nothing is read from autocast's cache.
"""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch.amp.autocast_mode import is_autocast_available
from torch.fx import Graph, Node

from encfuse.ops.cast import Cast
from encfuse.passes.clipping import match_clip
from encfuse.passes.freeze import target_name
from encfuse.passes.nodes import hint, is_tensor, read_once, tensors_in, value
from encfuse.passes.rewriter import GRAD_ENABLED, Rewriter
from encfuse.passes.spellings import RESHAPES, SPLITS, match, match_cast, match_zero_pad, spelled

_ELEMENTS_CAST_AT_ONCE = 13 * 2**20  # in 16 bits, half of L2
_FEW_ELEMENTS = 2**16  # a bias goes with its weight
# These compute in the dtype of their result: the products by autocast, and `clamp` by type promotion.
_CASTING = (
    "linear",
    "conv2d",
    "matmul",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "clamp",
)
_MASKS = ("attn_mask", "key_padding_mask")  # our attention adds these in fp32


def is_used_in(graph: Graph) -> bool:
    """Elsewhere, operands of mixed types are an error, which a cast would hide."""
    devices = {x.device.type for x in tensors_in(value(graph.find_nodes(op="placeholder")))}
    return any(is_autocast_available(x) and torch.is_autocast_enabled(x) for x in devices) or any(
        "autocast" in target_name(node) for node in graph.nodes if node.op == "call_function"
    )


def spell_out_casts(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, *_CASTING)) or not (results := tensors_in(value(node))):
        return
    masks = [getattr(call, name, None) for name in _MASKS]
    for operand in filter(is_tensor, node.all_input_nodes):
        if operand not in masks and value(operand).is_floating_point() and results[0].dtype.itemsize == 2:
            node.replace_input_with(operand, rewriter.cast(operand, results[0].dtype))


def _commutes_with_cast(node: Node) -> SimpleNamespace | None:
    """Moves do, and so does a clip, since rounding is monotonic. A packed weight is cast before its split."""
    if (piece := match(node, "getitem")) and (split := match(piece.input, *SPLITS)):
        return piece if split.input.op == "placeholder" else None
    is_move = match(node, *RESHAPES, "permute", "transpose", "contiguous", "roll") or match_zero_pad(node)
    return (
        spelled(node) if match(node, *SPLITS) or (read_once(node) and (is_move or match_clip(node))) else None
    )


def hoist_cast(node: Node, rewriter: Rewriter) -> None:
    """`cast(move(x))` -> `move(cast(x))`, where a norm can take the cast and no probe meets it."""
    if not (source := match_cast(node)) or not all(match(reader, *_CASTING) for reader in node.users):
        return
    dtype, moves = value(node).dtype, list[SimpleNamespace]()
    while move := _commutes_with_cast(source):
        moves.insert(0, move)
        source = move.input
    if not moves:
        return
    moved = rewriter.cast(source, dtype)
    for move in moves:
        if move.name == "clamp":
            moved = rewriter.call(
                torch.clamp, moved, *(rewriter.cast(x, dtype) for x in (move.min, move.max))
            )
        else:
            moved = rewriter.redo(move, moved)
    rewriter.replace(node, moved)


def _runs(casts: list[Node]) -> Iterator[list[Node]]:
    run, elements = list[Node](), 0
    for cast in casts:
        size = hint(value(cast).numel())
        if run and size > _FEW_ELEMENTS and elements + size > _ELEMENTS_CAST_AT_ONCE:
            yield run
            run, elements = [], 0
        run.append(cast)
        elements += size
    yield from filter(None, [run])


def gather_casts(node: Node, rewriter: Rewriter) -> None:
    """One op casts a few weights, just before they are read, so that few copies are held at a time."""

    def kind(cast: Node) -> tuple[object, ...] | None:
        source = match_cast(cast)
        if not source or source.op != "placeholder":
            return None
        return value(source).dtype, value(cast).dtype, value(cast).device, cast.meta[GRAD_ENABLED]

    if not (own := kind(node)):
        return
    casts = sorted(
        (x for x in node.graph.nodes if x >= node and x.users and kind(x) == own), key=lambda x: min(x.users)
    )
    for group in _runs(casts):
        reader = min(group[0].users)
        rewriter.move_before(reader if reader.meta.get(GRAD_ENABLED) == own[-1] else min(group))
        results = rewriter.emit(Cast, inputs=[match_cast(x) for x in group], dtype=value(group[0]).dtype)
        for old, new in [(old, rewriter.pick(results, index)) for index, old in enumerate(group)]:
            rewriter.replace(old, new)


RULES = (spell_out_casts, hoist_cast, gather_casts)
