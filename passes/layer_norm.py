"""`F.layer_norm(x, (width,), weight, bias, eps)` -> `layer_norm(x, weight, bias, eps)`."""

from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.passes.nodes import constant, value
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.spellings import match


def recognise_layer_norm(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "layer_norm")):
        return
    if len(value(call.normalized_shape)) != 1:
        raise Decline("it normalises more than the last dimension")
    if (eps := constant(call.eps)) is None:
        raise Decline("its epsilon depends on data")
    rewriter.replace(
        node, rewriter.emit(LayerNorm, input=call.input, weight=call.weight, bias=call.bias, eps=eps)
    )
