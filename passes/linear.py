"""`activation(F.linear(x, weight, bias))` -> `linear(x, weight, bias, activation)`."""

from typing import Any

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.passes.activation import match_activation
from encfuse.passes.nodes import read_only_by
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match, match_op


def match_plain_linear(node: Any) -> dict[str, Any] | None:
    """A `linear` that has taken on no activation and no residual."""
    linear = match_op(node, Linear)
    return linear if linear and linear["activation"] == "none" and linear["residual"] is None else None


def recognise_linear(node: Node, rewriter: Rewriter) -> None:
    if call := match(node, "linear"):
        rewriter.replace(node, rewriter.emit(Linear, input=call.input, weight=call.weight, bias=call.bias))


def fuse_activation(node: Node, rewriter: Rewriter) -> None:
    activation = match_activation(node)
    if not activation or not read_only_by([activation.input], activation.readers):
        return
    if linear := match_plain_linear(activation.input):
        rewriter.replace(node, rewriter.emit(Linear, **linear | {"activation": activation.kind}))
