"""`activation(F.linear(x, weight, bias))` -> `linear(x, weight, bias, activation)`."""

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.passes.activation import match_activation
from encfuse.passes.nodes import read_only_by
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match, match_op


def recognise_linear(node: Node, rewriter: Rewriter) -> None:
    if call := match(node, "linear"):
        rewriter.replace(node, rewriter.emit(Linear, input=call.input, weight=call.weight, bias=call.bias))


def fuse_activation(node: Node, rewriter: Rewriter) -> None:
    activation = match_activation(node)
    if not activation or not read_only_by([activation.input], activation.readers):
        return
    linear = match_op(activation.input, Linear)
    if linear and linear["activation"] == "none" and linear["residual"] is None:
        rewriter.replace(node, rewriter.emit(Linear, **linear | {"activation": activation.kind}))
