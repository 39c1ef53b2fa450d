"""`residual + activation(F.linear(x, weight, bias))` -> `linear(x, weight, bias, activation, residual)`."""

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.passes.activation import match_activation
from encfuse.passes.nodes import is_tensor, read_once, read_only_by, same_sizes, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import either_order, match, match_op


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


def fuse_residual(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "add")):
        return
    for branch, residual in either_order(call):
        linear = match_op(branch, Linear)
        if not linear or linear["residual"] is not None or not read_once(branch) or residual is branch:
            continue
        if is_tensor(residual) and same_sizes(value(residual).shape, value(branch).shape):
            rewriter.replace(node, rewriter.emit(Linear, **linear | {"residual": residual}))
            return
