"""Run an fp32 model's products in 16 bits, or a 16-bit model's residual stream in fp32.

before: linear(x, weight)                        linear(x, weight, residual=r)
after:  linear(x.half(), weight.half()).float()  linear(x, weight, residual=r.float()).half()

Each op takes its operands from before the casts that its predecessors have left, and those then fall away.
"""

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from encfuse.ops.attention import Attention
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.linear import Linear
from encfuse.ops.op import OPS
from encfuse.passes.groups import ATTENTIONS, PRODUCTS
from encfuse.passes.layer_norm import emit_norm, fuse_cast
from encfuse.passes.nodes import GROUP, is_tensor, same_sizes, tensors_in, value
from encfuse.passes.reshapes import row_sources
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import SPLITS, VIEWS, match, match_cast, match_op, op_arguments

_WITH_RESIDUAL = ("residual", "gain")


def _behind_moves(node: Node) -> tuple[Node, list[SimpleNamespace]]:
    moves: list[SimpleNamespace] = []
    while (move := match(node, *VIEWS, *SPLITS, "contiguous", "restride")) and (
        (is_tensor(move.input) or match(move.input, *SPLITS))
        and not any(map(is_tensor, node.all_input_nodes[1:]))
    ):
        moves.insert(0, move)
        node = move.input
    return node, moves


def _was(node: Node, dtype: torch.dtype) -> Node | None:
    """The value, in this dtype, that the node is a cast of."""
    origin = match_cast(node)
    return origin if origin and value(origin).dtype == dtype else None


def _in_type(node: Any, dtype: torch.dtype, rewriter: Rewriter) -> Any:
    """A packed weight is cast before its split, so that one op can cast all the weights."""
    if not is_tensor(node) or not value(node).is_floating_point() or value(node).dtype == dtype:
        return node
    source, moves = _behind_moves(node)
    moved = rewriter.cast(source, dtype) if source.op == "placeholder" else _was(source, dtype)
    if not moved:
        return rewriter.cast(node, dtype)
    with rewriter.keeping_place():
        for move in moves:
            # Early, since Q, K and V merge only if all their operands come first.
            rewriter.move_before(max(move.node, moved.next))
            moved = rewriter.redo(move, moved)
    return moved


def narrow_product(node: Node, rewriter: Rewriter) -> None:
    op, group = OPS.get(node.target), node.meta.get(GROUP)
    if not op or op not in PRODUCTS + ATTENTIONS * bool(group):
        return
    dtype = rewriter.settings.precision.half_types.get(group)
    if not dtype or value(node.all_input_nodes[0]).dtype != torch.float32:
        return
    kept = ("bias",) if op is Attention else _WITH_RESIDUAL  # the kernels add these in fp32
    arguments = {
        name: argument if name in kept else map_arg(argument, lambda x: _in_type(x, dtype, rewriter))
        for name, argument in op_arguments(node).items()
    }
    for old, new in rewriter.paired_results(node, rewriter.emit(op, **arguments)):
        rewriter.replace(old, rewriter.cast(new, torch.float32))


def narrow_norm(node: Node, rewriter: Rewriter) -> None:
    """Norms take in the casts that `narrow_product` has put on either side of them."""
    norm = match_op(node, LayerNorm)
    if norm and (rows := match_cast(norm["input"])) and value(norm["input"]).dtype == torch.float32:
        if value(rows).itemsize == 2:
            rewriter.replace(node, emit_norm(node, rewriter, **norm | {"input": rows}))
    else:
        fuse_cast(node, rewriter)


def _is_stream(node: Any) -> bool:
    """The residual stream is what the layers' norms read."""
    sources = row_sources(node)
    sources += filter(None, [_was(sources[-1], torch.float32)])
    return any(match_op(reader, LayerNorm) for source in sources for reader in source.users)


def _widened_sum(node: Node, rewriter: Rewriter) -> Node | None:
    if (linear := match_op(node, Linear)) and linear["residual"]:
        widened = {name: _in_type(linear[name], torch.float32, rewriter) for name in _WITH_RESIDUAL}
        return rewriter.emit(Linear, **linear | widened)
    if norm := match_op(node, LayerNorm):
        if _was(_behind_moves(norm["input"])[0], torch.float32):
            norm |= {
                name: _in_type(norm[name], torch.float32, rewriter) for name in ("input", "weight", "bias")
            }
            norm["dtype"] = value(node).dtype
        if norm["residual"]:
            norm |= {"residual": _in_type(norm["residual"], torch.float32, rewriter), "dtype": torch.float32}
        return rewriter.emit(LayerNorm, **norm)
    total = match(node, "add")
    terms = [total.input, total.other] if total else []
    is_whole = all(is_tensor(x) and same_sizes(value(x).shape, value(node).shape) for x in terms)
    if is_whole and any(map(_is_stream, terms)):
        return rewriter.call(operator.add, *(_in_type(x, torch.float32, rewriter) for x in terms))
    return None


def widen_residual(node: Node, rewriter: Rewriter) -> None:
    types = {x.dtype for x in tensors_in(value(node))}
    is_wanted = rewriter.settings.precision.has_fp32_residual and types & {torch.float16, torch.bfloat16}
    if is_wanted and (widened := _widened_sum(node, rewriter)):
        rewriter.replace(node, rewriter.cast(widened, value(node).dtype))
