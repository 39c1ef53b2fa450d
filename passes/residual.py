"""`residual + linear(...) * gain` -> `linear(..., residual, gain)`, and without a gain for `layer_norm`."""

from typing import Any

from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.linear import Linear
from encfuse.passes.layer_norm import emit_norm
from encfuse.passes.nodes import is_tensor, read_once, same_sizes, value
from encfuse.passes.reshapes import reshaped, row_sources
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import either_order, match, match_op


def _without_gain(branch: Any) -> tuple[Any, dict[str, Node]]:
    """A layer scale has one factor for each channel."""
    product = match(branch, "mul")
    for rows, gain in either_order(product) if product and read_once(branch) else ():
        is_gain = is_tensor(gain) and same_sizes(value(gain).shape, value(branch).shape[-1:])
        if is_gain and is_tensor(rows) and same_sizes(value(rows).shape, value(branch).shape):
            return rows, {"gain": gain}
    return branch, {}


def fuse_residual(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "add")) or call.input is call.other:
        return
    for op in (Linear, LayerNorm):
        for branch, residual in either_order(call):
            rows, gain = _without_gain(branch) if op is Linear else (branch, {})
            sources = row_sources(rows)
            arguments = match_op(sources[-1], op)
            if not arguments or arguments["residual"] is not None or not read_once(*sources):
                continue
            if is_tensor(residual) and same_sizes(value(residual).shape, value(branch).shape):
                arguments["residual"] = reshaped(residual, value(sources[-1]).shape, rewriter)
                is_norm = op is LayerNorm
                fused = (
                    emit_norm(node, rewriter, **arguments)
                    if is_norm
                    else rewriter.emit(op, **arguments | gain)
                )
                rewriter.replace(node, reshaped(fused, value(node).shape, rewriter))
                return
